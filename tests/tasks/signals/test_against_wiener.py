"""A learned prior does not end far behind the Wiener estimate from the same examples."""

import numpy as np
import pytest
import scipy.fft
import scipy.signal
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.evaluation.measured import nmse_db
from unrolled_vamp.theory.baselines import best_linear


def gaussian_prior(examples):
    mean, covariance = examples.mean(0)[None], examples.T.cov()[None]
    return uvamp.LearnedPrior(uvamp.VectorMixture.from_covariances([1], mean, covariance))


def measured(A, x, snr):
    clean = x @ A.T
    noise = float(clean.square().mean()) / snr
    return uvamp.GaussianNoise(noise).sample(clean, torch.manual_seed(0)), noise


def loads(count, roughness, rng):
    """A daily cycle, and a correlated disturbance of this size."""
    cycle = rng.normal(2, 0.5, (count, 1)) * np.cos(np.arange(72) * np.pi / 12)
    rest = scipy.signal.lfilter([roughness], [1, -0.6], rng.normal(size=(count, 72)))
    return torch.tensor(5 + cycle + rest)


def test_filling_a_gap_keeps_the_samples_of_signals_rougher_than_the_examples():
    rng, kept = np.random.default_rng(0), np.r_[:30, 42:72]
    examples, x, A = loads(2000, 0.3, rng), loads(40, 0.5, rng), torch.eye(72).double()[kept]
    y, _ = measured(A, x, 1e4)
    estimate = uvamp.reconstruct(A, y, prior=gaussian_prior(examples)).estimate
    assert nmse_db(estimate[:, kept], x[:, kept]) < nmse_db(y, x[:, kept]) + 1


def test_under_a_few_filters_an_unknown_noise_costs_little():
    rng, places = np.random.default_rng(0), np.arange(60)
    shapes = np.exp(-0.5 * ((places - np.linspace(0, 60, 8)[:, None]) / 8) ** 2)
    heights = rng.normal(size=(400, 8)) * rng.uniform(0.02, 0.2, size=(400, 1))
    examples, x = torch.tensor(1 + heights @ shapes).split(300)
    A = torch.tensor(np.exp(-0.5 * ((places - np.arange(5, 60, 10)[:, None]) / 3) ** 2))
    y, noise = measured(A, x, 1e5)
    result = uvamp.reconstruct(A, y, prior=gaussian_prior(examples))
    assert nmse_db(result.estimate, x) < nmse_db(best_linear(A, y, noise, examples), x) + 1
    assert ((result.estimate - x).square() < 3.84 * result.variance).double().mean() > 0.9
    assert result.set_aside.double().mean() < 0.1


@pytest.mark.parametrize("seed", [0, 1])
@torch.no_grad()
def test_a_run_that_runs_away_ends_at_its_start(seed, shared_data):
    x = torch.from_numpy(np.load(shared_data / "ecg" / "train.npz")["x"][-900::30]).float()
    rows = np.random.default_rng(seed).permutation(np.arange(2, 256))[:96]
    A = torch.tensor(scipy.fft.dct(np.eye(256), norm="ortho", axis=0)[rows]).float()
    y, noise = measured(A, x, 1e3)
    net = uvamp.VAMP(A, uvamp.load("ecg").denoiser, noise)
    last = net(y)
    start = net.start(net.make_problem(y)).estimate
    assert nmse_db(last, x) < nmse_db(start, x) + 0.2
