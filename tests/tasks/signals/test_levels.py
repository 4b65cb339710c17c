"""A learned prior rescales the signals that are beyond its examples, and no others."""

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.evaluation.measured import nmse_db
from unrolled_vamp.tasks.signals.levels import levels_of
from unrolled_vamp.theory.baselines import best_linear

N = 60
PLACES = np.arange(N)


def bumps(centres, width):
    return np.exp(-0.5 * ((PLACES - centres[:, None]) / width) ** 2)


def matrix(kind):
    normal = np.random.default_rng(0).normal(size=(30, N))
    matrices = {
        "broad filters": bumps(np.arange(5, N, 10), 3),
        "no mean": normal - normal.mean(1, keepdims=True),
        "zeros and ones": 1.0 * (normal > 0),
        "unequal columns": normal * np.logspace(-0.7, 0.7, N),
        "Gaussian": normal,
    }
    return torch.tensor(matrices[kind])


def spectra(count, baseline):
    """Smooth signals that vary by very different amounts around one baseline."""
    rng = np.random.default_rng(1)
    heights = rng.normal(size=(count, 8)) * rng.uniform(0.02, 0.2, size=(count, 1))
    x = baseline * (1 + PLACES / N) + heights @ bumps(np.linspace(0, N, 8), 8)
    x = x if baseline else x / np.linalg.norm(x, axis=1, keepdims=True)
    return torch.tensor(x)


def measured(A, x, snr=1e4):
    clean = x @ A.T
    noise = float(clean.square().mean()) / snr
    return uvamp.GaussianNoise(noise).sample(clean, torch.manual_seed(0)), noise


def gaussian_prior(examples):
    model = uvamp.VectorMixture.from_covariances(
        [1], examples.mean(0)[None], examples.T.cov()[None]
    )
    return uvamp.LearnedPrior(model, N, levels_of(examples))


@pytest.mark.parametrize("baseline", [0, 1])
@pytest.mark.parametrize("kind", ["broad filters", "no mean", "zeros and ones"])
def test_ordinary_signals_get_the_wiener_estimate(kind, baseline):
    A, (examples, x) = matrix(kind), spectra(400, baseline).split(300)
    y, noise = measured(A, x)
    prior, wiener = gaussian_prior(examples), nmse_db(best_linear(A, y, noise, examples), x)
    assert nmse_db(uvamp.VAMP(A, prior, noise)(y), x) == pytest.approx(wiener, abs=0.1)
    # With the noise unknown too, they are treated as by a prior that never rescales.
    found, unscaled = (
        uvamp.reconstruct(A, y, prior=each) for each in (prior, uvamp.LearnedPrior(prior.model))
    )
    torch.testing.assert_close(found.estimate, unscaled.estimate)


@pytest.mark.parametrize("gain", [1e-2, 1e2])
@pytest.mark.parametrize("kind", ["broad filters", "zeros and ones", "Gaussian"])
def test_a_strong_mean_is_rescaled_with_its_signal(kind, gain):
    A, (examples, x) = matrix(kind), spectra(400, 1).split(300)
    y, noise = measured(A, x)
    estimate = uvamp.VAMP(A, gaussian_prior(examples), gain**2 * noise)(gain * y) / gain
    assert nmse_db(estimate, x) < nmse_db(best_linear(A, y, noise, examples), x) + 3


@pytest.mark.parametrize("snr", [1e4, 0.1])
@pytest.mark.parametrize(
    "kind", ["broad filters", "no mean", "zeros and ones", "unequal columns", "Gaussian"]
)
def test_a_scalar_prior_with_a_strong_mean_finds_the_gain(kind, snr):
    model = uvamp.GaussianMixture([0.8, 0.2], [5.0, 6.0], [0.0, 0.3])
    A, x = matrix(kind), model.sample((200, N), 0, torch.float64)
    net, (y, noise) = uvamp.VAMP(A, uvamp.LearnedPrior(model, N, levels_of(x))), measured(A, x, snr)
    assert (net.make_problem(y, None, noise).side == 1).all()
    for gain in (1e-2, 1e2) if snr > 1 and kind != "no mean" else ():
        found = net.make_problem(gain * y, None, gain**2 * noise).side
        torch.testing.assert_close(found, torch.full_like(found, gain), rtol=0.15, atol=0)


def test_sparse_signals_that_miss_the_long_columns_are_not_taken_for_quiet_ones():
    model, A = uvamp.BernoulliGaussian(0.1), matrix("unequal columns")
    x = model.sample((300, N), 0, torch.float64)
    x = x[(x != 0).sum(1) > 3]
    net = uvamp.VAMP(A, uvamp.LearnedPrior(model, N, levels_of(x)), 0.0)
    assert (net.make_problem(x @ A.T).side >= 1).all()


def test_the_start_leaves_nothing_in_a_checkpoint(tmp_path):
    net = uvamp.VAMP(matrix("Gaussian"), gaussian_prior(spectra(100, 1)), 1e-3)
    uvamp.save(net, tmp_path / "net.safetensors")
    assert b"own_start" not in (tmp_path / "net.safetensors").read_bytes()
