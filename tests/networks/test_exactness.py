import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, draw, error_db
from tests.reference import message_passing as reference

DENOISERS = {
    "posterior": (SPARSE, reference.bernoulli_gaussian(0.1, 1.0)),
    "threshold": (uvamp.SoftThreshold(1.14), reference.soft_threshold(1.14)),
}
MATRICES = {
    "wide": lambda c: uvamp.IIDGaussian(60, 120, is_complex=c),
    "square": lambda c: uvamp.IIDGaussian(80, 80, is_complex=c),
    "tall": lambda c: uvamp.IIDGaussian(120, 80, is_complex=c),
    "ill-conditioned": lambda c: uvamp.Haar(60, 120, 100, is_complex=c),
    "deficient": lambda c: uvamp.Haar(80, 100, singular_values=[1.3] * 60, is_complex=c),
}


def assert_layers_match(trace, expected):
    assert not trace.clipped.any()
    np.testing.assert_allclose(trace.estimates.detach(), np.stack(expected, 1), rtol=0, atol=1e-10)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("name", DENOISERS)
@pytest.mark.parametrize("matrix", MATRICES)
def test_vamp_is_the_textbook_algorithm(matrix, name, is_complex):
    A, _, y = (part.numpy() for part in draw(MATRICES[matrix](is_complex), 2, 1e-3))
    denoiser, plain = DENOISERS[name]
    starts = [0.1, 0.1] if name == "posterior" else (abs(y) ** 2).sum(1) / (abs(A) ** 2).sum()
    expected = [reference.vamp(A, v, plain, 1e-3, 6, t) for v, t in zip(y, starts, strict=True)]
    assert_layers_match(uvamp.VAMP(A, denoiser, 1e-3, depth=6).trace(y), expected)


@pytest.mark.parametrize("learn", [False, True, ("denoiser", "damping", "matrices")])
@pytest.mark.parametrize("damping", [1.0, 0.7])
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("name", DENOISERS)
def test_amp_is_the_textbook_algorithm(name, is_complex, damping, learn):
    A, _, y = (part.numpy() for part in draw(MATRICES["wide"](is_complex), 2))
    denoiser, plain = DENOISERS[name]
    net = uvamp.AMP(A, denoiser, depth=8, damping=damping, learn=learn)
    assert_layers_match(net.trace(y), [reference.amp(A, v, plain, 8, damping) for v in y])


@pytest.mark.parametrize("learn", [False, True, ("gains", "damping", "matrices")])
@pytest.mark.parametrize("is_complex", [False, True])
def test_untrained_damped_vamp_is_classical(learn, is_complex):
    A, _, y = (part.numpy() for part in draw(MATRICES["wide"](is_complex), 2))
    net = uvamp.VAMP(A, SPARSE, NOISE, depth=6, damping=0.7, learn=learn)
    plain = DENOISERS["posterior"][1]
    expected = [reference.vamp(A, v, plain, NOISE, 6, 0.1, damping=0.7) for v in y]
    assert_layers_match(net.trace(y), expected)
    assert any(weight.requires_grad for weight in net.parameters()) == bool(learn)


def test_start_at_the_denoiser():
    A, _, y = (part.numpy() for part in draw(MATRICES["wide"](False), 2))
    r, t = y @ A, np.array([0.2, 0.3])
    plain = DENOISERS["posterior"][1]
    expected = [reference.vamp(A, y[i], plain, NOISE, 5, start=(r[i], t[i])) for i in range(2)]
    net = uvamp.VAMP(A, SPARSE, NOISE, depth=5)
    assert_layers_match(net.trace(y, start=uvamp.Message(r, t)), expected)


def test_vampyre_iterates(shared_data):
    data = np.load(shared_data / "vampyre-iterates.npz")
    net = uvamp.VAMP(data["A"], SPARSE, data["noise_variance"], depth=8)
    np.testing.assert_allclose(
        net.trace(data["y"]).estimates, data["estimates"], rtol=0, atol=1e-10
    )


def test_float32_matrix_stays_exact_after_double():
    A = uvamp.IIDGaussian(60, 120).sample().float()
    _, _, y = draw(A.double(), 1)
    plain = DENOISERS["posterior"][1]
    expected = [reference.vamp(A.double().numpy(), y[0].numpy(), plain, NOISE, 6, 0.1)]
    assert_layers_match(uvamp.VAMP(A, SPARSE, NOISE, depth=6).double().trace(y), expected)


def test_gaussian_prior_gives_ridge_regression():
    A, _, y = draw(uvamp.IIDGaussian(30, 50))
    ridge = torch.linalg.solve(A.T @ A + 0.05 * torch.eye(50).double(), A.T @ y.T).T
    torch.testing.assert_close(uvamp.VAMP(A, uvamp.Gaussian(0, 2), 0.1, depth=2)(y), ridge)


@pytest.mark.parametrize(("dtype", "wanted"), [(torch.float32, -110), (torch.float64, -220)])
@pytest.mark.parametrize("shape", [(250, 500), (100, 100), (150, 100)])
def test_zero_noise_reaches_rounding_and_stays(shape, dtype, wanted):
    A, x, y = draw(uvamp.IIDGaussian(*shape), 20, 0.0)
    trace = uvamp.VAMP(A, SPARSE, 0.0, depth=100).trace(y.to(dtype))
    assert error_db(trace.estimates[80:], x).max() < wanted


@given(st.integers(-9, 9), st.integers(-6, 6), st.sampled_from(["amp", "vamp"]))
def test_units_do_not_matter(signal_exponent, matrix_exponent, algorithm):
    A, _, y = draw(uvamp.IIDGaussian(60, 120))
    A = A / A.square().sum(0).mean().sqrt()

    def solve(c, a):
        prior = uvamp.BernoulliGaussian(0.1, c**2)
        if algorithm == "amp":
            return uvamp.AMP(a * A, prior, depth=4)((c * a * y).float()) / c
        return uvamp.VAMP(a * A, prior, NOISE * (c * a) ** 2, depth=4)((c * a * y).float()) / c

    scaled = solve(10.0**signal_exponent, 10.0**matrix_exponent)
    torch.testing.assert_close(scaled, solve(1.0, 1.0), atol=1e-3, rtol=0)
