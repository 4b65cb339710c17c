"""Covariances, damping, losses, noise and sampled signals, against runs on lazy matrices."""

import math

import pytest
import torch
from scipy import stats

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, perturb
from unrolled_vamp.layers.onsager import Onsager
from unrolled_vamp.operators.random.lazy import LazyGaussian, LazyHaar
from unrolled_vamp.theory import innovation_variances, simulate, stopping_depth
from unrolled_vamp.theory.evolution.covariances import second_moments

N = 2**17
ILL = uvamp.Haar(N // 2, N, condition_number=100)
IID = uvamp.IIDGaussian(N // 2, N)
SOFT = uvamp.SoftThreshold()


def run(net, x, noise_variance):
    """The trace on a fresh lazy matrix of the kind that the network's theory assumes."""
    size = x.shape[-1]
    spectrum = uvamp.Haar(size // 2, size, condition_number=100).values
    options = {"is_complex": x.is_complex(), "matrices": len(x)}
    A = (
        LazyHaar(spectrum, size, **options)
        if net.solves
        else LazyGaussian(size // 2, size, **options)
    )
    y = A(x)
    noise = torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(5))
    return net.trace(y + noise_variance**0.5 * noise, A)


def typical(prior, size, dtype=torch.float64):
    """One signal with exactly the prior's share of non-zeros and power, so less scatter."""
    x = torch.zeros(1, size, dtype=dtype)
    count = round(float(prior.density) * size)
    slab = torch.randn(count, dtype=dtype, generator=torch.Generator().manual_seed(3))
    x[0, :count] = slab / slab.abs().square().mean().sqrt()
    return x


def relative_gap(measured, predicted):
    deviations = predicted.diagonal().sqrt()
    return ((measured - predicted) / deviations / deviations[:, None]).abs().max()


NETWORKS = {
    "vamp": lambda: uvamp.VAMP(None, SPARSE, 1e-3, depth=5),
    "damped vamp": lambda: uvamp.VAMP(None, SPARSE, 1e-3, depth=5, damping=0.6),
    "measured, final": lambda: uvamp.VAMP(
        None, SOFT, 3e-3, depth=4, damping=0.8, measure_variance=True, final_lmmse=True
    ),
    "amp": lambda: uvamp.AMP(None, SOFT, depth=5),
    "damped amp": lambda: uvamp.AMP(None, SPARSE, depth=5, damping=0.6),
}


@pytest.mark.parametrize(
    ("name", "is_complex"), [*((name, False) for name in NETWORKS), ("damped vamp", True)]
)
def test_covariances_match_a_run(name, is_complex):
    net = NETWORKS[name]()
    matrix = ILL if net.solves else IID
    prediction = uvamp.state_evolution(net, SPARSE, 1e-3, matrix, is_complex=is_complex)
    x = typical(SPARSE, N, torch.complex128 if is_complex else torch.float64)
    trace = run(net, x, 1e-3)
    assert relative_gap(second_moments(trace.messages - x), prediction.input_covariance) < 0.05
    assert relative_gap(second_moments(trace.estimates - x), prediction.error_covariance) < 0.05
    assert torch.allclose(prediction.error_covariance.diagonal(), prediction.mse, rtol=0.01)
    assert torch.allclose(trace.variances[:, 0], prediction.assumed_variances, rtol=0.05)
    absolute = prediction.expectation(lambda estimate, x: (estimate - x).abs())
    assert torch.allclose((trace.estimates - x).abs().mean((1, 2)), absolute, rtol=0.04)


def test_matched_vamp_has_nested_errors():
    """A Bayes-optimal iterate is a sufficient statistic for all earlier ones: Σⱼₖ = τ_max(j,k)."""
    prediction = uvamp.state_evolution(uvamp.VAMP(None, SPARSE, NOISE, depth=8), SPARSE, matrix=ILL)
    tau = prediction.true_variances
    assert relative_gap(prediction.input_covariance, torch.minimum(tau, tau[:, None])) < 0.02
    expected = tau[1:] * (1 - tau[1:] / tau[:-1])
    assert torch.allclose(prediction.innovations[1:], expected, rtol=0.05)
    assert prediction.stopping_depth(1e-12) is None


def test_the_rule_stops_on_a_small_innovation_before_the_error_is_small():
    prediction = uvamp.state_evolution(uvamp.VAMP(None, SPARSE, 1e-2, depth=30), SPARSE, matrix=IID)
    depth = prediction.stopping_depth(1e-6)
    assert prediction.mse.min() > 1e-3 and 3 < depth < 20
    assert (
        prediction.mse[depth] / prediction.mse[-1] < 1.001 < prediction.mse[2] / prediction.mse[-1]
    )
    with pytest.raises(uvamp.InputError, match=r"singular.*depth of at most"):
        _ = prediction.innovations


def test_innovations_are_conditional_variances():
    factor = torch.randn(5, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    covariance = factor @ factor.T
    expected = [1 / torch.linalg.inv(covariance[:k, :k])[-1, -1] for k in range(1, 6)]
    assert torch.allclose(innovation_variances(covariance), torch.stack(expected))
    assert stopping_depth(torch.ones(3, 3), tolerance=1e-9) == 2
    for bad, reason in (
        ([[1, 2, 3]], "square"),
        ([[1, 0], [1, 1]], "symmetric"),
        ([[0]], "singular"),
    ):
        with pytest.raises(uvamp.InputError, match=reason):
            innovation_variances(bad)


def test_expectations_have_their_closed_forms():
    def predict(prior, variance):
        net = uvamp.VAMP(None, prior, NOISE, depth=1)
        return uvamp.state_evolution(net, prior, matrix=IID, start=(variance, variance))

    absolute = predict(uvamp.Gaussian(), 1.0).expectation(lambda estimate, x: (estimate - x).abs())
    assert absolute.item() == pytest.approx(math.sqrt(1 / math.pi), rel=1e-3)
    bit_errors = predict(uvamp.Discrete([-1, 1]), 0.04).expectation(lambda e, x: e * x < 0)
    assert bit_errors.item() == pytest.approx(stats.norm.cdf(-5), rel=0.02)
    sparse = predict(SPARSE, 1e-5)
    assert sparse.expectation(lambda e, x: (e - x) ** 2).item() == pytest.approx(1.054406e-6, 5e-3)
    with pytest.raises(uvamp.InputError, match="one real value for each entry"):
        sparse.expectation(torch.nn.functional.mse_loss)


def test_a_prediction_does_not_outlive_its_weights():
    net = uvamp.VAMP(None, SPARSE, NOISE, depth=2, learn=True)
    prediction = uvamp.state_evolution(net, SPARSE, matrix=IID)
    perturb(net)
    with pytest.raises(uvamp.InputError, match="weights have changed"):
        _ = prediction.error_covariance


def test_learned_damping_has_the_right_gradient():
    net = uvamp.VAMP(None, SPARSE, NOISE, depth=3, learn="damping", damping=0.7).double()
    before = uvamp.state_evolution(net, SPARSE, matrix=IID).mse[-1].log()
    before.backward()
    theta = net.layers[0].rule.damping.theta
    with torch.no_grad():
        theta += 1e-6
        after = uvamp.state_evolution(net, SPARSE, matrix=IID).mse[-1].log()
    assert (after - before).item() == pytest.approx(1e-6 * theta.grad.item(), rel=1e-3)


@pytest.mark.parametrize(
    "noise", [torch.distributions.Laplace(0.0, 0.05), uvamp.BernoulliGaussian(0.25, 0.02)]
)
@pytest.mark.parametrize("net", [uvamp.VAMP(None, SPARSE, 5e-3, 6), uvamp.AMP(None, SPARSE, 6)])
def test_only_the_noise_power_matters(net, noise):
    predicted = uvamp.state_evolution(net, SPARSE, noise, IID).mse
    assert torch.allclose(predicted, uvamp.state_evolution(net, SPARSE, 5e-3, IID).mse)
    measured = simulate(net, SPARSE, noise, IID, size=2**14, trials=4).mean(0)
    assert torch.allclose(measured, predicted, rtol=0.12)


def test_sampled_signals_agree_with_quadrature():
    net = uvamp.VAMP(None, SPARSE, 1e-3, depth=6, damping=0.8)
    x = typical(SPARSE, 2**16)
    sampled, exact = (uvamp.state_evolution(net, source, matrix=ILL) for source in (x, SPARSE))
    assert (sampled.nmse_db - exact.nmse_db).abs().max() < 0.2
    assert relative_gap(sampled.error_covariance, exact.error_covariance) < 0.05


@pytest.mark.parametrize("lengths", [1.0, torch.logspace(0, 1, 200)], ids=["even", "uneven"])
def test_adaptive_damping_leaves_a_steady_prediction_alone(lengths):
    A, x = uvamp.IIDGaussian(100, 200).sample() * lengths, SPARSE.sample((3, 200), 0)
    plain, adaptive = (
        uvamp.state_evolution(uvamp.VAMP(A, SPARSE, 1e-3, 4, rule=Onsager(adaptive=flag)), x).mse
        for flag in (False, True)
    )
    assert torch.allclose(adaptive, plain, rtol=1e-6)


def test_a_white_vector_mixture_is_predicted_as_the_scalar_gaussian():
    mixture = uvamp.VectorMixture.from_covariances([1.0], torch.zeros(1, 16), torch.eye(16)[None])
    x, matrix = uvamp.Gaussian().sample((3, 16), 0), uvamp.IIDGaussian(8, 16)
    vector, scalar = (
        uvamp.state_evolution(uvamp.VAMP(matrix, prior, 0.01, depth=3), x).mse
        for prior in (mixture, uvamp.Gaussian())
    )
    assert torch.allclose(vector, scalar, rtol=1e-3)


def blocks(r, variance):
    """Shrinks groups of four entries together."""
    groups = r.unflatten(-1, (-1, 4))
    keep = torch.sigmoid(groups.square().sum(-1, keepdim=True) / variance[..., None] / 2 - 6)
    return (groups * keep).flatten(-2)


@pytest.mark.parametrize("kind", [uvamp.VAMP, uvamp.AMP])
def test_each_sampled_signal_follows_its_own_curve_under_a_block_denoiser(kind):
    net = kind(None, blocks, depth=5) if kind is uvamp.AMP else kind(None, blocks, 1e-3, 5)
    x = torch.randn(2, 2**15, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x[0, 2**11 :], x[1, 2**13 :] = 0, 0
    prediction = uvamp.state_evolution(net, x, 1e-3, ILL if net.solves else IID)
    measured = (run(net, x, 1e-3).estimates - x).square().mean(-1)
    assert (10 * (measured / prediction.signal_mse).log10()).abs().max() < 0.6
    assert prediction.signal_mse[-1, 1] > 5 * prediction.signal_mse[-1, 0]


def test_signals_that_favour_the_matrixs_modes_are_refused():
    x = 1 + torch.randn(50, 200, generator=torch.Generator().manual_seed(0))
    A = uvamp.IIDGaussian(100, 200).sample()
    prediction = uvamp.state_evolution(uvamp.VAMP(A, uvamp.Gaussian(), 0.0, depth=1), x)
    assert prediction.nmse.item() == pytest.approx(0.5, abs=0.02)
    with pytest.raises(uvamp.OutsideTheory, match="line up with the signals"):
        uvamp.state_evolution(uvamp.VAMP(A > 0, uvamp.Gaussian(), 0.0, depth=1), x)


def test_unusable_signals_are_named():
    net = uvamp.VAMP(uvamp.IIDGaussian(20, 40), SPARSE, NOISE)
    for signals in (torch.ones(3, 39), torch.zeros(40), "sparse", torch.full((40,), math.nan)):
        with pytest.raises(uvamp.InputError, match="signals"):
            uvamp.state_evolution(net, signals)
