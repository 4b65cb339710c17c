"""Accuracy and honesty on matrices that break the textbook algorithm."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import unrolled_vamp as uvamp
from benchmarks.hard_problems import PROBLEMS, Problem, decibels, gaussian, nmse
from tests.reference.self_tuning import self_tuning_vamp
from unrolled_vamp import Verdict


def solve(name, count):
    A, x, y = PROBLEMS[name].draw(count, seed=1)
    result = uvamp.reconstruct(A, y)
    return result, nmse(result.estimate, x)


@pytest.mark.parametrize(
    "name",
    [
        "standard",
        "80 dB",
        "condition number 1e3",
        "0/1, half ones",
        "0/1, 3% ones",
        "column norms span 10",
        "columns correlated 0.9",
        "rank 150",
    ],
)
def test_as_accurate_as_a_hundred_damped_iterations(name):
    A, x, y = PROBLEMS[name].draw(16, seed=1)
    result, error = solve(name, 16)
    reference = nmse(self_tuning_vamp(A, y, 100), x)
    for average in (np.mean, np.median):
        assert decibels(average(error)) < min(decibels(average(reference)) + 0.3, -33)
    assert result.reliable.all()


@pytest.mark.parametrize(
    ("name", "wanted_db"),
    [("no noise", -120), ("rank 150", -40), ("20% ones", -40), ("300×100, dense x", -40)],
)
def test_accuracy(name, wanted_db):
    result, error = solve(name, 12)
    assert decibels(error.mean()) < wanted_db and result.reliable.all()


def test_it_tries_harder_than_vamp_that_knows_the_prior():
    A, x, y = PROBLEMS["rank 150"].draw(200, seed=20)
    densest = np.argsort((x != 0).sum(1))[-6:]
    x, y = x[densest], y[densest]
    matched = uvamp.VAMP(A, uvamp.BernoulliGaussian(0.1), 2e-5, depth=100)
    assert (
        nmse(matched(y), x).max() > 0.1 and nmse(uvamp.reconstruct(A, y).estimate, x).max() < 1e-3
    )


def test_small_problems_fail_rarely_and_are_flagged():
    result, error = solve("N = 64", 400)
    assert (error > 0.1).mean() < 0.02
    assert not result.reliable[error > 0.1].any()
    assert result.reliable[error < 0.01].float().mean() > 0.98


@pytest.mark.parametrize(
    ("name", "verdicts"),
    [
        ("condition number 1e6", {Verdict.TOO_DENSE, Verdict.AMBIGUOUS}),
        ("0 dB", {Verdict.NOISY}),
        ("density 0.45", {Verdict.TOO_DENSE}),
        ("blur of width 2", {Verdict.AMBIGUOUS}),
        ("box blur, subsampled", {Verdict.AMBIGUOUS}),
        ("column norms span 1e3", {Verdict.WEAK_COLUMNS}),
        ("spikes on a dense floor", {Verdict.TOO_DENSE, Verdict.NOISY}),
    ],
)
@pytest.mark.filterwarnings("ignore:Columns")
@pytest.mark.filterwarnings("ignore:Columns")  # The box blur repeats some.
def test_failures_are_finite_and_flagged_with_their_cause(name, verdicts):
    result, error = solve(name, 8)
    assert (error > 0.1).any() and error.max() < 1.5
    assert not result.reliable[error > 0.1].any()
    assert Verdict(int(result.verdict.mode().values)) in verdicts
    assert all(np.array(result.advice)[error > 0.1])


@pytest.mark.parametrize(
    ("name", "hidden"), [("10 duplicate columns", 20), ("10 zero columns", 10)]
)
def test_unknowns_that_cannot_be_determined_are_named(name, hidden):
    A, x, y = PROBLEMS[name].draw(100, seed=1)
    with pytest.warns(UserWarning, match="Columns 0, 1, 2, .* cannot be determined"):
        result = uvamp.reconstruct(A, y)
    assert result.undetermined.nonzero().flatten().tolist() == list(range(hidden))
    assert decibels(nmse(result.estimate[:, hidden:], x[:, hidden:]).mean()) < -44
    assert (
        abs(decibels(result.variance.sum().item() / np.square(result.estimate.numpy() - x).sum()))
        < 1.5
    )
    assert hidden > 10 or not result.reliable.any()
    lower, upper = (end.numpy() for end in result.interval())
    assert ((lower <= x) & (x <= upper))[:, :hidden].mean() > 0.93


def test_a_signal_that_lies_on_a_duplicate_column_is_unreliable():
    A = gaussian(np.random.default_rng(0), 60, 100)
    A[:, 7] = -3 * A[:, 2]
    result = uvamp.Reconstructor(A)(A[:, [2, 5]].T)
    assert result.verdict.tolist() == [Verdict.UNDETERMINED, Verdict.RELIABLE]
    assert result.estimate[0, [2, 7]].tolist() == pytest.approx([1 / 2, -1 / 6])
    assert result.inclusion[0, [2, 7]].tolist() == pytest.approx([1 / 2, 1 / 2])


def test_noise_that_a_square_matrix_absorbs_is_not_trusted():
    """A dense estimate fits y exactly here, while its error is a tenth of the signal."""
    A, x, y = PROBLEMS["running sum"].draw(200, seed=100)
    weakest = np.argsort((x**2).sum(1))[:20]
    result = uvamp.reconstruct(A, y[weakest])
    assert nmse(result.estimate, x[weakest])[result.reliable].max() < 0.1


def test_intervals_cover_and_probabilities_are_calibrated():
    A, x, y = Problem(lambda rng: gaussian(rng, 1000, 2000), noise_variance=2e-3).draw(20)
    result = uvamp.reconstruct(A, y)
    lower, upper = (end.numpy() for end in result.interval())
    assert 0.93 < ((lower <= x) & (x <= upper)).mean() < 0.97
    unsure = (result.inclusion > 0.1) & (result.inclusion < 0.9)
    assert result.inclusion[unsure].mean() == pytest.approx((x != 0)[unsure].mean(), abs=0.06)
    assert result.noise_variance.mean() == pytest.approx(2e-3, rel=0.05)
    squared_error = (result.estimate - torch.tensor(x)).square().mean().item()
    assert result.variance.mean() == pytest.approx(squared_error, rel=0.1)


def test_predicted_error_is_within_a_decibel():
    result, error = solve("standard", 300)
    assert np.median(abs(decibels(result.predicted_nmse.numpy() / error))) < 1


@pytest.mark.parametrize("name", ["density 0.45", "0 dB"])
def test_a_hopeless_signal_is_given_up_early(name):
    assert solve(name, 4)[0].iterations.sum() < 12 * solve("standard", 4)[0].iterations.sum()


@pytest.mark.parametrize("gap", [1e-2, 1e-3, 1e-5])
@pytest.mark.parametrize("shape", [(150, 8), (90, 50)])
def test_the_difference_of_nearly_equal_columns_is_not_taken_for_noise(shape, gap):
    rng = np.random.default_rng(3)
    A, x = rng.standard_normal(shape), np.zeros(shape[1])
    A[:, 4] = A[:, 1] + gap * A[:, 4]
    x[[1, 4, 6]] = -1 / gap, 1 / gap, 2
    result = uvamp.reconstruct(A, A @ x + 0.05 * rng.standard_normal(len(A)))
    assert np.std(A @ (result.estimate.numpy() - x)) < 0.05
    assert result.noise_variance == pytest.approx(0.05**2, rel=0.5) and result.reliable


@pytest.mark.parametrize(
    ("likelihood", "peer", "offset"),
    [
        (uvamp.Poisson(), PoissonRegressor(alpha=0, solver="newton-cholesky"), 2.5),
        (uvamp.Logistic(), LogisticRegression(C=np.inf, solver="newton-cholesky"), 0.0),
    ],
)
def test_a_column_far_from_zero_beside_an_intercept_gets_its_coefficient(likelihood, peer, offset):
    rng = np.random.default_rng(4)
    A = np.column_stack([np.ones(400), rng.normal(15, 1, 400), rng.standard_normal((400, 6))])
    y = likelihood.sample(A[:, :3] @ [offset - 15, 1, 0.5], generator=0).numpy()
    expected = peer.fit(A[:, 1:3], y).coef_.ravel()
    found = uvamp.reconstruct(A, y, likelihood=likelihood).estimate[1:3]
    assert found.numpy() == pytest.approx(expected, rel=0.02 if offset else 0.1)


def test_an_unknown_that_only_a_missing_measurement_shows_is_put_down_to_it():
    y = uvamp.BernoulliGaussian(0.1).sample(100, generator=0)
    y[7] = torch.nan
    with pytest.warns(UserWarning, match=r"Measurements \W?7\W? .* are missing.* unknowns \W?7"):
        result = uvamp.reconstruct(torch.eye(100), y)
    assert "are missing" in repr(result) and "zero or duplicates" not in repr(result)


def test_a_coupled_matrix_recovers_signals_too_dense_for_a_gaussian_one():
    rng, band = np.random.default_rng(0), sum(np.eye(12, 10, -shift) for shift in range(3))
    A = np.kron(band, np.ones((38, 80))) * rng.standard_normal((456, 800)) / 114**0.5
    x = rng.standard_normal((3, 800)) * (rng.random((3, 800)) < 0.35)
    result = uvamp.reconstruct(A, x @ A.T + 1e-3 * rng.standard_normal((3, 456)))
    assert decibels(nmse(result.estimate, x).max()) < -45 and result.reliable.all()
