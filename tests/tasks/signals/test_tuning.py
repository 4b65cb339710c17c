"""A network is tuned to its matrix where that pays, and is the untuned one everywhere else."""

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.evaluation.measured import nmse_db
from unrolled_vamp.tasks.signals.training.examples import Examples
from unrolled_vamp.tasks.signals.training.gaussians import fit_gaussian
from unrolled_vamp.tasks.signals.training.tuning import tune
from unrolled_vamp.tasks.signals.tuned import TunedReadout
from unrolled_vamp.theory.baselines import best_linear

NOISE = 1e-3


def normal(*shape, is_complex=False, seed=0):
    dtype = torch.complex64 if is_complex else torch.float32
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def curved(count, length, seed=0):
    """Signals with two degrees of freedom, which span every dimension, and a little of the rest."""
    x = torch.sin(normal(count, 2, seed=seed) @ normal(2, length, seed=9) + torch.arange(length))
    return x + 0.05 * normal(count, length, seed=seed + 1)


def measured(A, x, noise=NOISE):
    return uvamp.GaussianNoise(noise).sample(x.to(A.dtype) @ A.T, torch.manual_seed(0))


def tuned_network(A, x, steps):
    """The linear estimator, tuned."""
    examples = Examples(A, x, NOISE)
    prior = examples.as_prior(fit_gaussian(examples))
    net = uvamp.VAMP(A, prior, NOISE)
    tune(net, examples, prior.model, steps, None, lambda _: None)
    return net


@pytest.fixture(scope="module")
def problem():
    A, examples, x = normal(4, 12, seed=5) / 2, curved(1500, 12), curved(300, 12, seed=2)
    return tuned_network(A, examples, 120), A, examples, x


def test_tuning_beats_wiener_with_true_error_bars(problem):
    net, A, examples, x = problem
    y = measured(A, x)
    result = uvamp.assess(net, y)
    assert nmse_db(result.estimate, x) < nmse_db(best_linear(A, y, NOISE, examples), x) - 3
    squares = (result.estimate - x).square()
    assert 0.92 < (squares < 3.84 * result.variance).float().mean() < 0.99
    assert 0.5 < result.variance.sum() / squares.sum() < 2
    assert (y - result.estimate @ A.T).square().mean() < 2 * NOISE


def test_gaussian_signals_are_left_untuned():
    x = normal(400, 12) @ normal(12, 12, seed=1)
    assert tuned_network(normal(4, 12, seed=5), x, 30).readout is None


def test_the_same_matrix_given_again_is_tuned_and_another_is_not(problem):
    net, A, _, x = problem
    torch.testing.assert_close(net(measured(A, x), A.numpy()), net(measured(A, x)))
    for other in (normal(4, 12, seed=6), A[:3], normal(4, 12, is_complex=True)):
        y = measured(other, x)
        torch.testing.assert_close(net(y, other), net.untuned()(y, other))
        torch.testing.assert_close(net.for_operator(other)(y), net.untuned()(y, other))


def test_only_the_signal_that_has_a_gap_or_a_strange_size_is_left_untuned(problem):
    net, A, _, x = problem
    y = measured(A, x[:4])
    plain = net(y)
    y[0, 1], y[1] = torch.nan, 30 * y[1]
    result, untuned = (uvamp.assess(each, y) for each in (net, net.untuned()))
    torch.testing.assert_close(result.estimate[:2], untuned.estimate[:2])
    torch.testing.assert_close(result.variance[:2], untuned.variance[:2])
    torch.testing.assert_close(result.estimate[2:], plain[2:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("noise", [0.0, 1e-2, 1e-1, 1.0])
def test_tuning_does_no_harm_under_another_noise(problem, noise):
    net, A, _, x = problem
    y = measured(A, x, noise)
    assert nmse_db(net(y, None, noise), x) < nmse_db(net.untuned()(y, None, noise), x) + 0.2


@pytest.mark.parametrize("grid", [None, (1, 24), (2, 12), (2, 3, 4), (1, 2, 3, 4)])
@pytest.mark.parametrize(("complex_x", "complex_a"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_an_untrained_readout_changes_nothing_and_holds_wiener(grid, complex_x, complex_a):
    A, x = normal(8, 24, is_complex=complex_a), normal(2, 3, 24, is_complex=complex_x, seed=1)
    white = uvamp.VectorMixture.from_covariances([1], 0 * x[0, :1], torch.eye(24).to(x)[None])
    net = uvamp.VAMP(A, uvamp.LearnedPrior(white), 0.1)
    y = net.operator(x)
    wiener = net(y)
    net.readout = TunedReadout(net.operator, white, 0.1, 8, grid, sizes=(0, 100))
    assert net(y).equal(wiener)
    net.readout.share = 1.0
    torch.testing.assert_close(net(y), wiener, atol=1e-4, rtol=0)


def test_state_evolution_predicts_the_layers_and_evaluate_shows_both():
    prior, operator = uvamp.BernoulliGaussian(0.1), uvamp.Dense(normal(60, 100) / 8)
    white = uvamp.VectorMixture.from_covariances([1], torch.zeros(1, 100), torch.eye(100)[None])
    readout = TunedReadout(operator, white, NOISE, 8, share=0.5, sizes=(0, 100))
    nets = (uvamp.VAMP(operator, prior, NOISE, 3, readout=each) for each in (None, readout))
    plain, tuned = (uvamp.evaluate(net, prior.sample((30, 100), 0)) for net in nets)
    assert plain.predicted_nmse_db and tuned.predicted_nmse_db == plain.predicted_nmse_db
    assert tuned.baselines_db["untuned"] == pytest.approx(plain.nmse_db, abs=0.01)
    assert tuned.nmse_db[-1] > plain.nmse_db[-1] + 1  # Half of that answer is Wiener's.


def test_a_run_saves_the_tuned_network_and_resumes_to_it(tmp_path):
    A, x = np.eye(12)[:6], curved(300, 12).numpy()
    options = {"steps": 80, "depth": 1, "folder": tmp_path, "progress": False}
    run = uvamp.train_automatically(A, x, NOISE, **options)
    assert run.nmse_db[-1] < run.untrained_nmse_db[-1] - 0.1
    y, saved = torch.tensor(x[:9, :6]), uvamp.load(tmp_path)
    assert saved(y).equal(run.network(y)) and saved.recipe["result"]["nmse_db"] == run.nmse_db
    uvamp.train_automatically(A, x, NOISE, resume=True, **options)
    assert uvamp.load(tmp_path)(y).equal(saved(y))
