"""What every entry-by-entry denoiser promises, and what a probe finds of any other."""

import numpy as np
import pytest
import torch
from scipy import stats

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, draw, perturb
from unrolled_vamp.core.registry import build, describe, registered_types
from unrolled_vamp.networks.baselines.proximal import L1Proximal

MIXTURE = uvamp.GaussianMixture([0.5, 0.3, 0.2], [0.0, 1.0, -2.0], [0.0, 0.5, 2.0])
PRIORS = [SPARSE, MIXTURE, uvamp.Gaussian(1.0, 2.0), uvamp.Discrete([-1, 0, 3], [1, 2, 1])]
SEPARABLE = [
    *PRIORS,
    uvamp.BernoulliGaussian(1.0),
    uvamp.QAM(16),
    uvamp.PSK(8),
    uvamp.SoftThreshold(),
    uvamp.PiecewiseLinear(),
    uvamp.Exponential(),
    uvamp.Spline(),
    L1Proximal(0.5),
]


def name(denoiser):
    return type(denoiser).__name__


def message(dtype, columns=50):
    r = 2 * torch.randn(3, columns, dtype=dtype, generator=torch.Generator().manual_seed(0))
    return uvamp.Message(r, torch.tensor([[0.05], [0.5], [3.0]], dtype=dtype.to_real()))


def test_every_registered_separable_denoiser_is_here():
    names = {key for key, cls in registered_types().items() if getattr(cls, "separable", False)}
    assert names - set(map(name, SEPARABLE)) <= {"Constellation"}  # QAM's and PSK's base


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("denoiser", SEPARABLE, ids=name)
def test_divergence_is_the_mean_derivative(denoiser, dtype):
    if name(denoiser) in registered_types():
        denoiser = perturb(build(describe(denoiser)).requires_grad_())
    r, t, _ = noisy = message(torch.complex128 if denoiser.is_complex else dtype)

    def slope(step):
        ahead, behind = (denoiser(uvamp.Message(r + s, t)).value for s in (step, -step))
        return ((ahead - behind) / (2 * step)).real.mean(-1, keepdim=True)

    expected = (slope(1e-6) + slope(1e-6j)) / 2 if r.is_complex() else slope(1e-6)
    torch.testing.assert_close(denoiser(noisy).divergence, expected)


@pytest.mark.parametrize("variance", [1e-14, 1.0, 1e12])
@pytest.mark.parametrize("denoiser", SEPARABLE, ids=name)
def test_extremes_stay_finite_in_single_precision(denoiser, variance):
    dtype = torch.complex64 if denoiser.is_complex else torch.float32
    r = torch.tensor([0.0, 1e-20, 1.0, -1e4], dtype=dtype, requires_grad=True)
    value, divergence = denoiser(uvamp.Message(r, torch.tensor([variance])))
    (value.real.sum() + divergence.sum()).backward()
    assert value.dtype == dtype and divergence.dtype == torch.float32
    assert value.isfinite().all() and divergence.isfinite().all() and r.grad.isfinite().all()


@pytest.mark.parametrize("prior", PRIORS, ids=name)
def test_posterior_and_samples_match_the_distribution(prior):
    x = prior.sample(400_000, generator=0, dtype=torch.float64)
    np.testing.assert_allclose([x.mean(), x.var()], prior.moments(), atol=0.02)
    r, t = torch.tensor([-1.0, 0.3, 1.5], dtype=torch.float64), 0.5
    weights = torch.from_numpy(stats.norm.pdf(r[:, None] - x, scale=t**0.5))
    weights /= weights.sum(1, keepdim=True)
    mean, variance = prior.posterior(uvamp.Message(r, torch.tensor([t], dtype=torch.float64)))
    np.testing.assert_allclose(mean, weights @ x, atol=0.01)
    np.testing.assert_allclose(variance, weights @ x**2 - (weights @ x) ** 2, atol=0.01)


def test_soft_threshold_of_zero_is_the_identity():
    r = torch.tensor([0.0, 1.0, -2.0], requires_grad=True)
    value = uvamp.SoftThreshold(0.0)(uvamp.Message(r, torch.ones(1))).value
    value.sum().backward()
    assert value.tolist() == [0, 1, -2] and r.grad.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_the_probe_finds_a_matrix_trace(dtype):
    generator = torch.Generator().manual_seed(1)
    matrix = 0.4 * torch.eye(1000) + 0.01 * torch.randn(
        1000, 1000, dtype=dtype, generator=generator
    )
    divergence = uvamp.ModuleDenoiser(lambda r: r @ matrix)(message(dtype, 1000)).divergence
    np.testing.assert_allclose(divergence, matrix.diagonal().mean().real, atol=0.03)


def test_a_users_function_runs_as_the_built_in_denoiser_does():
    A, _, y = draw(uvamp.IIDGaussian(100, 200))

    def posterior_mean(r, variance):
        return SPARSE(uvamp.Message(r, variance)).value

    with torch.inference_mode():
        probed = uvamp.AMP(A, posterior_mean, depth=5)(y)
    torch.testing.assert_close(probed, uvamp.AMP(A, SPARSE, depth=5)(y), atol=1e-5, rtol=0)


def test_a_users_module_shares_nothing_across_the_batch():
    A, _, y = draw(uvamp.IIDGaussian(10, 20))
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(20), torch.nn.Dropout(), torch.nn.ReLU(True))
    net = uvamp.VAMP(A, module.double(), NOISE, depth=2, learn=True).train()
    torch.testing.assert_close(net(y)[0], net(y[0]))
    with pytest.raises(uvamp.InputError, match="weights are"):
        net(y.float())


ROTATION = uvamp.RowOrthogonal(8, 8).sample()
OF_LENGTH_8 = [
    *SEPARABLE,
    uvamp.WaveletShrinkage(),
    uvamp.TransformedPrior(SPARSE, torch.zeros(8), ROTATION),
    uvamp.VectorMixture([1, 1], ROTATION[:2], ROTATION.view(2, 4, 8), torch.ones(2, 4), [0.1, 0.2]),
    uvamp.ModuleDenoiser(lambda r: r.view(len(r), -1) @ ROTATION.to(r)),
]


@pytest.mark.parametrize("denoiser", OF_LENGTH_8, ids=name)
def test_an_empty_batch_gives_an_empty_estimate(denoiser):
    value, divergence = denoiser(uvamp.Message(torch.zeros(0, 8), torch.ones(0, 1)))
    assert value.shape == (0, 8) and divergence.shape == (0, 1)


@pytest.mark.parametrize("denoiser", OF_LENGTH_8, ids=name)
def test_autocast_costs_no_precision(denoiser):
    message = uvamp.Message(3 * ROTATION[:3].float(), torch.full((3, 1), 0.3))
    with torch.autocast("cpu"):
        found = denoiser(message), denoiser.denoise(message)
    expected = denoiser(message), denoiser.denoise(message)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
