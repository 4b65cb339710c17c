"""A learned prior does not end far behind the Wiener estimate from the same examples."""

import numpy as np
import pytest
import scipy.fft
import scipy.signal
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.evaluation.measured import nmse_db
from unrolled_vamp.layers.shaped import Shaping
from unrolled_vamp.layers.starts import LinearEstimate, fall_back
from unrolled_vamp.tasks.signals import learned
from unrolled_vamp.tasks.signals.levels import levels_of
from unrolled_vamp.tasks.signals.neural import NeuralDenoiser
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


def untrained_cnn(examples):
    """A CNN that is still the Wiener filter, so that its run must end at the Wiener estimate."""
    cnn = NeuralDenoiser(gaussian_prior(examples).model, 8, 8).requires_grad_(False)
    return uvamp.LearnedPrior(cnn, examples.shape[1], levels_of(examples))


def without_a_gap():
    return torch.eye(72).double()[np.r_[:30, 42:72]]


@pytest.mark.parametrize("gain", [1e-3, 1, 1e3])
@pytest.mark.parametrize("is_formed", [True, False])
@pytest.mark.parametrize("is_neural", [False, True])
def test_any_weights_in_any_units_give_the_wiener_estimate(is_neural, is_formed, gain, monkeypatch):
    monkeypatch.setattr(learned, "_MAX_FORMED_EACH_CALL", 1024 * is_formed)
    rng = np.random.default_rng(0)
    examples, x, A = loads(2000, 0.3, rng), loads(6, 0.3, rng), without_a_gap()
    weights = torch.tensor(rng.uniform(0.1, 1, (6, 60)) * (rng.random((6, 60)) < 0.8))
    y = x @ A.T + torch.tensor(rng.normal(size=(6, 60))) * (0.01 / weights).sqrt()
    wiener = torch.cat(
        [
            best_linear(
                (w.sqrt()[:, None] * A)[w > 0], (w.sqrt() * own)[None, w > 0], 0.01, examples
            )
            for own, w in zip(y, weights, strict=True)
        ]
    )
    model = gaussian_prior(examples).model
    prior = (
        untrained_cnn(examples) if is_neural else uvamp.LearnedPrior(model, 72, levels_of(examples))
    )
    net = uvamp.VAMP(A, prior, 0.01 * gain**2, depth=3 if is_neural else None)
    estimate = net(gain * y, weights=weights) / gain
    assert nmse_db(estimate, x) < nmse_db(wiener, x) + (0.2 if gain == 1 else 1)


def test_both_solves_find_the_same_noise(monkeypatch):
    rng, found = np.random.default_rng(0), []
    examples, x = loads(2000, 0.05, rng), loads(8, 0.05, rng)
    y, weights = x + 0.3 * torch.tensor(rng.normal(size=x.shape)), rng.random(x.shape) < 0.8
    net = uvamp.VAMP(torch.eye(72).double(), gaussian_prior(examples), self_tuning=True)
    for limit in (1024, 0):
        monkeypatch.setattr(learned, "_MAX_FORMED_EACH_CALL", limit)
        found.append(net.run(net.make_problem(y, weights=weights)).state.noise_variance)
    torch.testing.assert_close(*found, rtol=0.2, atol=0)
    assert float(found[0].mean()) == pytest.approx(0.09, rel=0.2)


@pytest.mark.parametrize("noise", [0.0, 1e-2])
@pytest.mark.parametrize("kind", ["gap", "Fourier"])
def test_shaped_messages_keep_the_wiener_estimate_and_pass_gradients(kind, noise):
    rng = np.random.default_rng(0)
    examples, x = loads(2000, 0.3, rng), loads(8, 0.3, rng).float()
    A = without_a_gap() if kind == "gap" else uvamp.MaskedFourier(torch.arange(72) < 12)
    net, exact = (uvamp.VAMP(A, f(examples), noise) for f in (untrained_cnn, gaussian_prior))
    y = uvamp.GaussianNoise(noise).sample(net.operator(x), torch.manual_seed(0)).requires_grad_()
    state = net.run(net.make_problem(y)).state
    assert state.find(Shaping) and not state.estimate.equal(state.get(LinearEstimate).value)
    assert nmse_db(state.estimate.detach(), x) == pytest.approx(
        nmse_db(exact(y.detach()), x), abs=0.2
    )
    assert torch.autograd.grad(state.estimate.sum(), y)[0].isfinite().all()


@torch.no_grad()
def test_shaped_messages_fill_a_gap_better_than_the_wiener_estimate(shared_data):
    examples = torch.from_numpy(np.load(shared_data / "ecg" / "train.npz")["x"]).float()
    x, A = examples[-2000::40], torch.eye(256)[np.r_[:120, 136:256]]
    y, noise = measured(A, x, 1e3)
    estimate = uvamp.VAMP(A, uvamp.load("ecg").denoiser, noise)(y)
    assert nmse_db(estimate, x) < nmse_db(best_linear(A, y, noise, examples), x) - 1


def test_a_run_that_ends_noisier_than_its_start_falls_back():
    rng = np.random.default_rng(0)
    examples, x, A = loads(2000, 0.3, rng), loads(2, 0.3, rng), without_a_gap()
    net = uvamp.VAMP(A, untrained_cnn(examples), 1e-2, depth=2)
    run = net.run(net.make_problem(measured(A, x, 1e3)[0]))
    state, linear = run.state, run.state.get(LinearEstimate).value
    noisy = state.noisy._replace(value=state.noisy.value + torch.tensor([[0.0], [1.0]]))
    result = fall_back(run._replace(state=state._replace(noisy=noisy)), ()).state.estimate
    assert result[0].equal(state.estimate[0]) and result[1].equal(linear[1])
    assert not state.estimate[1].equal(linear[1])


def test_an_empty_batch_with_weights_gives_no_estimates():
    prior = gaussian_prior(loads(200, 0.3, np.random.default_rng(0)))
    y = torch.zeros(0, 60)
    assert uvamp.VAMP(without_a_gap(), prior, 1e-2)(y, weights=y).shape == (0, 72)
