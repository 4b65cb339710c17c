"""``reconstruct`` from products alone, against its own results with a factorization."""

import pickle

import numpy as np
import pytest
import scipy.fft
import scipy.sparse
import torch
from scipy.sparse.linalg import aslinearoperator

import unrolled_vamp as uvamp
from benchmarks.hard_problems import PROBLEMS, Problem, decibels, gaussian, nmse, sparse
from unrolled_vamp.tasks.regression import regressor
from unrolled_vamp.tasks.sparse import bases, cost, named_prior
from unrolled_vamp.tasks.sparse.design import Design
from unrolled_vamp.tasks.sparse.equations import Equations

A, X, Y = Problem(lambda rng: gaussian(rng, 160, 256)).draw(2)
EXACT = uvamp.reconstruct(A, Y)


@pytest.fixture(autouse=True)
def never_factorize(monkeypatch):
    monkeypatch.setattr(named_prior, "is_small", lambda *_: False)
    monkeypatch.setattr(named_prior, "repays_factorization", lambda *_: False)


def error_db(result, x=X):
    return decibels(nmse(result.estimate, x).mean())


def thin(rng, rows, columns, count):
    places = rng.integers(rows, size=columns * count), np.arange(columns).repeat(count)
    return scipy.sparse.csr_array((rng.standard_normal(columns * count), places), (rows, columns))


@pytest.mark.parametrize(
    "form",
    [np.asarray, scipy.sparse.csr_array, aslinearoperator, lambda a: torch.tensor(a).to_sparse()],
)
def test_every_form_gives_the_result_of_the_factorization(form):
    result = pickle.loads(pickle.dumps(uvamp.reconstruct(form(A), Y)))
    assert abs(error_db(result) - error_db(EXACT)) < 0.5 and result.reliable.all()
    assert torch.allclose(result.predicted_nmse, EXACT.predicted_nmse, rtol=0.3)
    assert (result.inclusion - EXACT.inclusion).abs().mean() < 0.005
    assert torch.allclose(result.standard_error, EXACT.standard_error, rtol=0.25)


def test_gaps_weights_and_outliers():
    y, weights = Y.copy(), np.where(np.arange(160) % 2, 1, 0.25)
    y[0, :9], y[1, 20:24] = np.nan, 3
    result = uvamp.reconstruct(A, y, weights=weights)
    assert result.missing.tolist() == [9, 0] and not result.weights[1, 20:24].any()
    assert error_db(result) < error_db(EXACT) + 3 and result.reliable.all()


def test_a_likelihood():
    sensor = uvamp.Clipping(0.6, -0.6, noise_variance=2e-5)
    result = uvamp.reconstruct(A, Y.clip(-0.6, 0.6), likelihood=sensor)
    assert error_db(result) < -40 and result.reliable.all()


def test_a_basis_that_is_never_formed(monkeypatch):
    x = scipy.fft.idctn(X.reshape(2, 16, 16), axes=(1, 2), norm="ortho")
    operator = uvamp.ScrambledHadamard((16, 16), 0.6)
    y = operator(x) + 0.003 * torch.randn(2, operator.rows, generator=torch.manual_seed(0))
    formed = uvamp.reconstruct(operator, y, basis="dct")
    monkeypatch.setattr(bases, "_LONGEST_TO_FORM", 0)
    result = uvamp.reconstruct(operator, y, basis="dct")
    error = np.square(result.estimate.numpy() - x)
    assert decibels(error.sum() / np.square(x).sum()) < -40 and result.reliable.all()
    assert (result.variance / formed.variance).log().square().mean().sqrt() < 0.25
    lower, upper = (end.numpy() for end in result.interval())
    assert ((lower <= x) & (x <= upper)).mean() > 0.9


@pytest.mark.parametrize("real", [True, False])
def test_a_masked_complex_operator(real):
    mask = torch.rand(256, generator=torch.manual_seed(0)) < 0.6
    operator = uvamp.MaskedFourier(mask & (torch.arange(256) < 128) if real else mask, real=real)
    result = uvamp.reconstruct(operator, operator(X))
    assert result.estimate.is_complex() != real and error_db(result) < -60


def test_zero_and_repeated_columns_are_named_and_a_near_copy_is_doubted():
    matrix = np.column_stack([A, 0 * A[:, 0], -2 * A[:, 3], A[:, 5] + 1e-3 * np.sin(A[:, 6] * 1e3)])
    recover = uvamp.Reconstructor(aslinearoperator(matrix))
    assert recover.undetermined.nonzero().flatten().tolist() == [3, 256, 257]
    y = A[:, [5, 9]].T + 0.005 * np.random.default_rng(0).standard_normal((2, 160))
    result = uvamp.reconstruct(np.delete(matrix, [256, 257], 1), y)
    assert result.reliable.tolist() == [False, True]


@pytest.mark.parametrize("name", ["column norms span 1e3", "every other entry"])
@pytest.mark.filterwarnings("ignore:Columns")
def test_no_failure_is_called_reliable(name):
    A, x, y = PROBLEMS[name].draw(3)
    result = uvamp.reconstruct(A, y)
    failed = nmse(result.estimate, x) > 0.1
    assert failed.any() and not result.reliable[failed].any()


def test_a_matrix_with_five_entries_a_column():
    rng = np.random.default_rng(0)
    matrix, x = thin(rng, 1000, 2000, 5), sparse(0.1)(rng, (2, 2000))
    result = uvamp.reconstruct(matrix, x @ matrix.T + 0.01 * rng.standard_normal((2, 1000)))
    assert error_db(result, x) < -36 and result.reliable.all() and not result.set_aside.any()
    assert abs(decibels(result.predicted_nmse.mean().item()) - error_db(result, x)) < 4


def test_outliers_under_such_a_matrix():
    rng = np.random.default_rng(0)
    matrix, x, is_hit = thin(rng, 500, 1000, 6), sparse(0.1)(rng, 1000), rng.random(500) < 0.02
    result = uvamp.reconstruct(matrix, matrix @ x + 0.01 * rng.standard_normal(500) + 7 * is_hit)
    assert error_db(result, x) < -36 and not result.weights[is_hit].any()


def test_the_choice_to_factorize_follows_the_cost():
    def repays(operator, signals):
        design = Design(Equations(operator, torch.ones(operator.rows, dtype=torch.float64)))
        return cost.repays_factorization(operator, design, signals)

    assert cost.is_small(1000, 2000) and not cost.is_small(4000, 16000)
    assert repays(uvamp.Dense(A), 1000) and not repays(uvamp.Dense(A), 1)
    assert repays(uvamp.Dense(A * np.geomspace(1, 1e-3, 160)[:, None] @ A.T @ A), 1)
    assert not repays(uvamp.ScrambledHadamard(2**13, 0.5), 10**6)


def test_a_sparse_table_stays_sparse(monkeypatch):
    monkeypatch.setattr(regressor, "is_small", lambda *_: False)
    monkeypatch.delattr(regressor, "dense")
    rng = np.random.default_rng(0)
    table = scipy.sparse.random_array((1400, 1500), density=0.04, rng=rng, format="lil")
    table[:, 0], beta = 0.3, sparse(0.02)(rng, 1500) * (np.arange(1500) > 0)
    table = table.tocsr()
    y = table @ beta + 7 + 0.1 * rng.standard_normal(1400)
    model = uvamp.VAMPRegressor().fit(table[:1000], y[:1000])
    mean, deviation = model.predict(table[1000:], return_std=True)
    assert nmse(model.coef_, beta) < 0.01 and model.intercept_ == pytest.approx(7, abs=0.05)
    assert model.loo_error_ == pytest.approx(np.mean((mean - y[1000:]) ** 2), rel=0.4)
    assert np.mean(abs(mean - y[1000:]) < 1.96 * deviation) == pytest.approx(0.95, abs=0.04)
    assert model.reliable_ and model.undetermined_.nonzero()[0].tolist() == [0]
    assert all(beta[each].all() for each in model.credible_sets_)
