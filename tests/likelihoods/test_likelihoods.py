import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import norm, poisson, rice

import unrolled_vamp as uvamp
from unrolled_vamp.likelihoods.truncation import truncate

S = 0.3  # the noise's deviation


def blurred(density):
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    return lambda z: density(z + S * nodes) @ weights[:, None]


DENSITIES = [
    (uvamp.GaussianNoise(S**2), 0.7, lambda z: norm.pdf(0.7, z, S)),
    (uvamp.Sign(S**2), -1.0, lambda z: norm.cdf(-z / S)),
    (uvamp.Probit(), 1.0, norm.cdf),
    (uvamp.Logistic(), 0.0, lambda z: expit(-z)),
    (uvamp.Logistic(S**2), 1.0, blurred(expit)),
    (uvamp.Magnitude(S**2), 0.7, lambda z: norm.pdf(0.7, z, S) + norm.pdf(-0.7, z, S)),
    (uvamp.Quantizer(2, 0.5, S**2), -0.25, lambda z: norm.cdf(0, z, S) - norm.cdf(-0.5, z, S)),
    (uvamp.Quantizer(2, 0.5, S**2), 0.75, lambda z: norm.sf(0.5, z, S)),
    (uvamp.Quantizer(16, 1e-4, S**2), 5e-5, lambda z: norm.pdf(5e-5, z, S)),
    (uvamp.Clipping(1.0, 0.0, S**2), 0.4, lambda z: norm.pdf(0.4, z, S)),
    (uvamp.Clipping(1.0, 0.0, S**2), 0.0, lambda z: norm.cdf(0, z, S)),
    (
        uvamp.Outliers(S**2, 0.1, 4 - S**2),
        1.5,
        lambda z: 0.9 * norm.pdf(1.5, z, S) + 0.1 * norm.pdf(1.5, z, 2),
    ),
]


COUNTS = [
    (uvamp.Poisson(), 3.0, lambda z: poisson.pmf(3, np.exp(z))),
    (uvamp.Poisson("log", S**2), 0.0, blurred(lambda z: np.exp(-np.exp(z)))),
    (uvamp.Poisson("identity"), 4.0, lambda z: poisson.pmf(4, z.clip(0))),
]


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize(("likelihood", "y", "density"), DENSITIES + COUNTS)
def test_moments_equal_numerical_integration(likelihood, y, density):
    p, v, z = np.array([-1.0, 0.2, 2.0]), 0.4, np.linspace(-10, 10, 4001)[:, None]
    weights = density(z) * norm.pdf(z, p, v**0.5)
    mean = (weights * z).sum(0) / weights.sum(0)
    variance = (weights * (z - mean) ** 2).sum(0) / weights.sum(0)
    belief = uvamp.Message(double(*p), double(v))
    result = likelihood.correct(double(y, y, y), belief, double(likelihood.noise_variance))
    for found, expected in zip(result, (mean - p, variance / v, 1 - variance / v), strict=True):
        np.testing.assert_allclose(found.expand(3), expected, atol=1e-7)


def test_complex_magnitudes_equal_integration_over_the_plane():
    axis = np.linspace(-5, 5, 201)
    z, p, v = axis + 1j * axis[:, None], 0.5 - 0.3j, 0.4
    weights = rice.pdf(0.7, abs(z) / (S / 2**0.5), scale=S / 2**0.5) * np.exp(
        -(abs(z - p) ** 2) / v
    )
    mean = np.average(z, weights=weights)
    share = np.average(abs(z - mean) ** 2, weights=weights) / v
    belief = uvamp.Message(torch.tensor([p], dtype=torch.complex128), double(v))
    result = uvamp.Magnitude().correct(double(0.7), belief, double(S**2))
    assert [field.item() for field in result] == pytest.approx([mean - p, share, 1 - share])


@pytest.mark.parametrize(
    ("likelihood", "dtype"),
    [(row[0], dtype) for row in DENSITIES for dtype in (torch.float32, torch.complex64)]
    + [(row[0], torch.float32) for row in COUNTS],
)
def test_samples_have_the_posterior_that_it_claims(likelihood, dtype):
    z = 0.2 + uvamp.Gaussian(0, 0.4).sample(40_000, 0, dtype)
    y = likelihood.check(likelihood.sample(z, 0))
    belief = uvamp.Message(torch.full_like(z, 0.2), torch.tensor([0.4]))
    step, alpha, _ = likelihood.correct(y, belief, torch.tensor([likelihood.noise_variance]))
    error = float((0.2 + step - z).abs().square().mean())
    assert error == pytest.approx(0.4 * float(alpha.mean()), rel=0.03)


@given(st.floats(-1e9, 1e9), st.floats(0, np.inf), st.floats(1e-9, 1e9))
def test_truncation_stays_inside_with_finite_gradients(lower, width, deviation):
    shift, scale = double(0.0).requires_grad_(), double(deviation).requires_grad_()
    mean, variance, _ = truncate(lower + shift, lower + width + shift, scale)
    slack = 1e-6 * (1 + abs(lower) / deviation)
    assert lower / deviation - slack <= mean <= (lower + width) / deviation + slack
    assert 0 <= variance <= 1
    assert torch.cat(torch.autograd.grad(mean + variance, (shift, scale))).isfinite().all()


def test_the_best_steps_are_those_of_max():
    steps = [uvamp.Quantizer.for_variance(bits, 4.0).step / 2 for bits in (1, 2, 3, 4)]
    assert steps == pytest.approx([1.596, 0.9957, 0.5860, 0.3352], rel=1e-3)


@pytest.mark.parametrize(
    ("likelihood", "y", "words"),
    [
        (uvamp.Sign(), [1, 0.3], "0.3 at index"),
        (uvamp.Sign(), [1, 0, -1], "all ±1 or all 0/1"),
        (uvamp.Sign(), [1 + 1j, 1 + 2j], "both parts"),
        (uvamp.Quantizer(3, 0.5), [0, 7], r"levels\[codes\]"),
        (uvamp.Quantizer(3, 0.5), [0.25, 2.25], "-1.75 to 1.75"),
        (uvamp.Clipping(1), [0.5, 1.1], "between -1 and 1"),
        (uvamp.Logistic(), [0, 2], "all ±1 or all 0/1"),
        (uvamp.Poisson(), [3, -1], r"-1 at index \[1\], but counts are whole"),
        (uvamp.Poisson("identity"), [3, 0.5], "0.5 at index"),
        (uvamp.Poisson(), [3, 1j], "real"),
        (uvamp.Magnitude(), [1, -0.1], "at least 0"),
        (uvamp.Magnitude(), [1, 1j], r"y.abs\(\)"),
    ],
)
def test_measurements_outside_the_alphabet(likelihood, y, words):
    with pytest.raises(uvamp.InputError, match=words):
        uvamp.GeneralizedVAMP(np.eye(len(y)), uvamp.Gaussian(), likelihood)(y)


@pytest.mark.parametrize("self_tuning", [False, True])
@pytest.mark.parametrize(
    "likelihood",
    [
        uvamp.GaussianNoise(0.01),
        uvamp.Outliers(0.01, 0.1, 1.0),
        uvamp.Sign(),
        uvamp.Quantizer(3, 0.5),
        uvamp.Clipping(1.0),
        uvamp.Logistic(),
        uvamp.Poisson(),
        uvamp.Poisson("identity"),
        uvamp.Magnitude(1e-4),
    ],
    ids=lambda likelihood: type(likelihood).__name__,
)
@pytest.mark.filterwarnings("ignore:VAMP diverged")
def test_signals_that_are_not_finite_leave_the_rest_of_the_batch_alone(likelihood, self_tuning):
    prior, options = uvamp.Gaussian(), {"likelihood": likelihood, "self_tuning": self_tuning}
    net = uvamp.VAMP(uvamp.IIDGaussian(40, 10), prior, depth=3, **options)
    y = likelihood.sample(net.operator(prior.sample((4, 10), 0, torch.float64)), generator=1)
    expected = net(y[:2])
    y[2, 5], y[3, 0] = np.nan, np.inf
    estimate = net(y)
    torch.testing.assert_close(estimate[:2], expected)
    assert estimate[2:].isnan().all()
    assert net(y[:0]).shape == (0, 10)
    expected = net(y[:2].float())
    with torch.autocast("cpu"):
        assert torch.equal(net(y[:2].float()), expected)
