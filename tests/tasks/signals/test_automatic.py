import numpy as np
import pytest
import scipy.fft
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.cli.app import main
from unrolled_vamp.evaluation.measured import nmse_db
from unrolled_vamp.tasks.signals.training.learning import train_automatically
from unrolled_vamp.theory.baselines import best_linear
from unrolled_vamp.training.scalar_priors import fit_prior

TEST_SIGNALS = 200


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def sparse(rng, count, length, density=0.1):
    shape = (count + TEST_SIGNALS, length)
    return rng.normal(size=shape) * (rng.random(shape) < density)


def outcome(rng, x, rows, noise, is_complex=False, steps=1, **options):
    """The choice, and its gain in dB over the best linear estimator on signals it never saw."""

    def normal(*shape):
        parts = rng.normal(size=(2, *shape))
        return (parts[0] + 1j * parts[1]) / 2**0.5 if is_complex else parts[0]

    A, seen, unseen = normal(rows, x.shape[1]) / rows**0.5, x[:-TEST_SIGNALS], x[-TEST_SIGNALS:]
    y = unseen @ A.T + noise**0.5 * normal(TEST_SIGNALS, rows)
    net = train_automatically(A, seen, noise, steps=steps, progress=False, **options).network
    A, y, seen, unseen = (torch.tensor(array) for array in (A, y, seen, unseen))
    with torch.no_grad():
        estimate = net(y)
    assert estimate.dtype == unseen.dtype
    linear = best_linear(A, y, noise, seen)
    return net.recipe["choice"], nmse_db(linear, unseen) - nmse_db(estimate, unseen)


@pytest.mark.parametrize(("unit", "baseline"), [(1.0, 0.0), (1e-12, 0.0), (1e3, 1e8)])
def test_sparse_signals_get_a_scalar_prior_in_any_units(rng, unit, baseline):
    x = unit * sparse(rng, 60, 96) + baseline * rng.normal(size=96)
    choice, gain = outcome(rng, x, 56, 1e-4 * unit**2)
    assert choice == "scalar prior"
    assert gain > 20


@pytest.mark.parametrize("phases", [1, np.exp(1j * np.arange(96))])
def test_complex_matrix_with_real_or_complex_signals(rng, phases):
    choice, gain = outcome(rng, sparse(rng, 30, 96) * phases, 48, 1e-4, is_complex=True)
    assert choice == "scalar prior"
    assert gain > 20


def test_columns_of_very_unequal_length_do_no_harm(rng, tmp_path):
    A, x = rng.normal(size=(56, 96)) * np.logspace(-1, 1, 96), sparse(rng, 40, 96)
    net = train_automatically(A, x[:40], 0.0, steps=1, progress=False, folder=tmp_path).network
    y, x = torch.tensor(x[40:] @ A.T), torch.tensor(x[40:])
    torch.testing.assert_close(net.operator(x), y)
    torch.testing.assert_close(net.operator.adjoint(y), y @ torch.tensor(A))
    assert nmse_db(uvamp.load(tmp_path)(y).detach(), x) < -60
    assert uvamp.assess(net, y).reliable.float().mean() > 0.9


def test_a_few_cosines_are_found_in_their_basis(rng):
    x = scipy.fft.idct(sparse(rng, 40, 96), norm="ortho")
    choice, gain = outcome(rng, x, 56, 1e-4)
    assert "cosine" in choice
    assert gain > 20


def test_short_signals_from_several_subspaces_get_a_mixture(rng):
    bases = rng.normal(size=(3, 2, 12))
    x = np.einsum("nd,ndm->nm", rng.normal(size=(500, 2)), bases[rng.integers(3, size=500)])
    choice, gain = outcome(rng, x, 4, 1e-4)
    assert "mixture" in choice
    assert gain > 10


def test_examples_sorted_by_class_train_as_shuffled_ones_do(rng):
    bases = rng.normal(size=(6, 2, 14))
    x, unseen = (np.concatenate([rng.normal(size=(n, 2)) @ b for b in bases]) for n in (50, 20))
    A = rng.normal(size=(5, 14)) / 5**0.5
    y = unseen @ A.T + 0.01 * rng.normal(size=(len(unseen), 5))
    net = train_automatically(A, x, 1e-4, steps=1, depth=1, progress=False).network
    # A class that training never saw would alone leave -10 dB.
    assert nmse_db(net(y).detach(), torch.tensor(unseen)) < -25


def test_a_mixture_stays_with_wiener_on_signals_that_left_its_clusters(rng):
    centres = rng.normal(size=(30, 12))
    x = centres[rng.integers(30, size=600)] + 0.1 * rng.normal(size=(600, 12))
    A, later = torch.tensor(rng.normal(size=(6, 12))), torch.tensor(rng.normal(size=(200, 12)))
    prior = uvamp.learn_prior(x, progress=False)
    y = later @ A.T + 0.03 * torch.tensor(rng.normal(size=(200, 6)))
    linear = nmse_db(best_linear(A, y, 1e-3, torch.tensor(x)), later)
    assert "mixture" in prior.recipe["choice"]
    assert nmse_db(uvamp.VAMP(A, prior, 1e-3)(y), later) < linear + 0.2


def test_steps_get_a_cnn(rng):
    choice, gain = outcome(rng, sparse(rng, 200, 48, 0.06).cumsum(1), 16, 1e-4, steps=100, depth=4)
    assert choice == "CNN"
    assert gain > 1


@pytest.mark.parametrize(("count", "noise"), [(5, 0.0), (40, 0.0), (40, 1.0), (400, 1e-3)])
@pytest.mark.filterwarnings("ignore:.*diverged")  # One short signal in 200 does.
def test_gaussian_signals_lose_nothing_to_the_linear_estimator(rng, count, noise):
    gains = []
    for _ in range(4):  # With a few held-out signals, one draw's gain deviates by 0.2 dB.
        x = 3 + sparse(rng, count, 14, 1.0) @ (rng.normal(size=(14, 14)) * np.logspace(0, -2, 14)).T
        gains.append(outcome(rng, x, 6, noise)[1])
    assert np.mean(gains) > -0.3


def test_measured_pairs_give_the_noise_variance(rng):
    A, x = rng.normal(size=(8, 12)), sparse(rng, 100, 12, 1.0)
    y = x @ A.T + 0.5 * rng.normal(size=(len(x), 8))
    run = train_automatically(A, x, None, y, steps=1, progress=False)
    assert run.network.noise_variance == pytest.approx(0.25, rel=0.1)


def test_the_command_saves_resumes_and_never_overwrites(rng, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("A.npy", rng.normal(size=(6, 10)))
    np.save("x.npy", sparse(rng, 0, 10, 1.0))
    command = "train --matrix A.npy --signals x.npy --noise-variance 0.1 --steps 1 --out run"
    for words, code in [(command, "0"), (command + " --resume", "0"), (command, "[12]")]:
        with pytest.raises(SystemExit, match=code):
            main(words.split())
    assert "already holds a run" in capsys.readouterr().err
    assert uvamp.load("run")(torch.ones(6)).shape == (10,)


@pytest.mark.parametrize(
    ("signals", "noise", "words"),
    [
        (np.ones((9, 4)), 0.1, "all the same"),
        (np.eye(4)[:2], 0.1, "at least 3"),
        (np.ones((4, 9)), 0.1, "transpose"),
        (np.full((9, 4), np.nan), 0.1, "nan"),
        (np.ma.masked_greater(np.eye(4), 0.5), 0.1, "masked"),
        (np.eye(4), -1, "noise_variance"),
        (np.eye(4), None, "noise_variance"),
    ],
)
def test_mistakes_are_named(signals, noise, words):
    with pytest.raises(uvamp.InputError, match=words):
        train_automatically(np.eye(4), signals, noise, progress=False)


def test_a_fitted_prior_finds_the_true_one():
    truth = uvamp.GaussianMixture([0.7, 0.2, 0.1], [0.0, -3.0, 5.0], [0.0, 1.0, 0.25])
    fitted = fit_prior(truth.sample(20_000, generator=0))
    for found, true in zip(fitted.components(), truth.components(), strict=True):
        torch.testing.assert_close(found, true, rtol=0.1, atol=0)
