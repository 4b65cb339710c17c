"""Priors on signals of several axes or channels, and under an operator for each signal."""

import numpy as np
import pytest
import scipy.ndimage
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.cli.app import main
from unrolled_vamp.core.messages import Message
from unrolled_vamp.evaluation.measured import nmse_db
from unrolled_vamp.tasks.signals import learned
from unrolled_vamp.tasks.signals.neural import NeuralDenoiser
from unrolled_vamp.tasks.signals.stationary import StationaryGaussian, periodogram

NOISE = 1e-4


def smooth(count, shape, seed, width=1.5):
    white = np.random.default_rng(seed).normal(size=(count, *shape))
    x = scipy.ndimage.gaussian_filter(white, (0, *[width] * len(shape)), mode="wrap")
    return torch.tensor(x / x.std()).float()


def lagging(count, length, seed, dtype=torch.float64):
    """Two periodic channels. The second is the first, three samples later, and a little noise."""
    first, own = torch.randn(2, count, length, generator=torch.manual_seed(seed), dtype=dtype)
    first = first + first.roll(1, 1)
    return torch.stack([first, first.roll(3, 1) + 0.1 * own], 1)


def stationary(x, basis="Fourier"):
    return StationaryGaussian(x.new_zeros(x[0].numel()), periodogram(x, basis), basis)


def covariance(gaussian):
    return gaussian.covariances_times(torch.eye(gaussian.length, dtype=torch.float64))[0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_stationary_gaussian_has_the_covariance_of_its_signals(dtype):
    x = lagging(20_000, 8, 0, dtype)
    gaussian, flat = stationary(x), x.flatten(1)
    C = covariance(gaussian)
    torch.testing.assert_close(C, flat.T @ flat.conj() / len(x), atol=0.08, rtol=0)
    draws = gaussian.sample(20_000, 0).to(dtype)
    torch.testing.assert_close(C, draws.T @ draws.conj() / len(x), atol=0.08, rtol=0)
    gain = C @ torch.linalg.inv(C + 0.5 * torch.eye(16))
    value, divergence = gaussian(Message(flat[:3], torch.full((3, 1), 0.5).double()))
    torch.testing.assert_close(value, flat[:3] @ gain.T)
    assert float(divergence[0]) == pytest.approx(float(gain.trace().real) / 16)


@pytest.mark.parametrize("factorizes", [True, False])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_each_signals_own_matrix_gives_its_wiener_estimate(dtype, factorizes, monkeypatch):
    monkeypatch.setattr(learned, "_MAX_FORMED_EACH_CALL", 1024 * factorizes)
    gaussian, x = stationary(lagging(500, 8, 0, dtype)), lagging(40, 8, 1, dtype).flatten(1)
    A = torch.randn(40, 6, 16, generator=torch.manual_seed(0), dtype=dtype)
    y, C = (A @ x[..., None])[..., 0], covariance(gaussian)
    gains = C @ A.mH @ torch.linalg.inv(A @ C @ A.mH + 0.01 * torch.eye(6))
    result = uvamp.assess(uvamp.VAMP(None, uvamp.LearnedPrior(gaussian), 0.01), y, A)
    expected = (gains @ y[..., None])[..., 0]
    torch.testing.assert_close(result.estimate, expected, atol=1e-6 if factorizes else 0.05, rtol=0)
    variance = (C - gains @ A @ C).diagonal(dim1=1, dim2=2).real
    assert float(result.variance.mean()) == pytest.approx(float(variance.mean()), rel=0.3)


def test_a_mixture_under_each_signals_own_matrix_is_as_under_each_alone():
    covariances = torch.stack([torch.eye(6), torch.ones(6, 6) + 0.01 * torch.eye(6)])
    mixture = uvamp.VectorMixture.from_covariances([0.5, 0.5], torch.zeros(2, 6), covariances)
    net = uvamp.VAMP(None, uvamp.LearnedPrior(mixture), NOISE)
    A = torch.randn(4, 3, 6, generator=torch.manual_seed(0))
    y = (A @ mixture.sample(4, 0)[..., None])[..., 0]
    together, alone = uvamp.assess(net, y, A), [*map(uvamp.assess, [net] * 4, y, A)]
    for name in ("estimate", "variance"):
        expected = torch.stack([getattr(each, name) for each in alone])
        torch.testing.assert_close(getattr(together, name), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("shape", [(2, 9), (1, 6, 5), (3, 4, 3, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_the_cnn_takes_any_axes_and_each_channel_sees_the_others(shape, dtype):
    x = torch.randn(9, *shape, generator=torch.manual_seed(0), dtype=dtype)
    cnn = NeuralDenoiser(stationary(x, "cosine"), shape=shape)
    message = Message(x.flatten(1), torch.ones(9, 1))
    untrained = cnn.posterior(message)
    for weight in cnn.parameters():
        torch.nn.init.normal_(weight, std=0.05)
    mean, variance = cnn.posterior(message)
    assert mean.shape == variance.shape == message.value.shape and (variance > 0).all()
    assert (mean != untrained.mean).all()
    assert uvamp.LearnedPrior(cnn, x[0].numel(), shape=shape).sample(2, 0).shape == (2, *shape)


def test_a_volume_needs_no_square_matrix(tmp_path):
    shape = (14, 13, 12)
    prior, x = uvamp.learn_prior(smooth(12, shape, 0), steps=1, progress=False), smooth(1, shape, 1)
    uvamp.save(prior, tmp_path / "prior.safetensors")
    assert (tmp_path / "prior.safetensors").stat().st_size < 500 * x.numel()
    mask = uvamp.Mask(torch.rand(shape, generator=torch.manual_seed(0)) < 0.3)
    net = uvamp.VAMP(mask, uvamp.load(tmp_path / "prior.safetensors"), NOISE, depth=1)
    assert nmse_db(net(mask(x)).detach().flatten(1), x.flatten(1)) < -20


def test_the_command_learns_channels_and_the_prior_takes_shaped_or_flat_operators(tmp_path):
    np.save(tmp_path / "x.npy", lagging(200, 12, 0).numpy())
    with pytest.raises(SystemExit, match="0"):
        main(f"train --signals {tmp_path}/x.npy --channels --out {tmp_path}/prior".split())
    prior, x = uvamp.load(tmp_path / "prior"), lagging(20, 12, 1).float()
    assert prior.shape == (2, 12) and prior.channels
    first_alone = uvamp.Mask(torch.tensor([[1.0], [0.0]]).expand(2, 12))
    shaped = uvamp.reconstruct(first_alone, first_alone(x), prior=prior, noise_variance=NOISE)
    assert nmse_db(shaped.estimate[:, 1], x[:, 1]) < -20
    flat = uvamp.VAMP(torch.eye(24)[:12], prior, NOISE)(x[:, 0])
    torch.testing.assert_close(flat, shaped.estimate.flatten(1), atol=1e-3, rtol=0)
    with pytest.raises(uvamp.InputError, match=r"shape \(2, 12\)"):
        uvamp.VAMP(uvamp.Mask(torch.ones(12, 2)), prior, NOISE)


def test_sparse_pictures_get_a_scalar_prior():
    x = uvamp.BernoulliGaussian(0.1).sample((104, 8, 8), generator=0)
    prior, A = uvamp.learn_prior(x[4:], progress=False), uvamp.ScrambledHadamard((8, 8), 0.6)
    assert prior.recipe["choice"] == "scalar prior" and prior.sample(3).shape == (3, 8, 8)
    assert nmse_db(uvamp.VAMP(A, prior, 1e-8)(A(x[:4])).flatten(1), x[:4].flatten(1)) < -40
