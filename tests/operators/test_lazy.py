import numpy as np
import pytest
import torch
from scipy import stats

import unrolled_vamp as uvamp
from tests.problems import SPARSE
from unrolled_vamp.operators.matrices.matrix import Matrix
from unrolled_vamp.operators.random import conditioning
from unrolled_vamp.operators.random.lazy import LazyGaussian, LazyGOE, LazyHaar

VALUES = torch.tensor([3.0, 2.0, 0.5], dtype=torch.float64)
KINDS = {
    "haar": lambda **options: LazyHaar(VALUES, 5, rows=4, **options),
    "complex haar": lambda **options: LazyHaar(VALUES, 5, is_complex=True, **options),
    "gaussian": lambda **options: LazyGaussian(3, 5, **options),
    "complex gaussian": lambda **options: LazyGaussian(3, 5, is_complex=True, **options),
    "goe": lambda **options: LazyGOE(5, **options),
}


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape))


def revealed(operator, *batch):
    """The matrices, (*batch, M, N), after products that depend on earlier ones."""
    x = torch.ones(*batch, operator.columns, dtype=torch.float64)
    operator(operator.adjoint(operator(x).abs()).abs())
    identity = torch.eye(operator.columns, dtype=torch.float64)
    return torch.stack([operator(unit.expand_as(x)) for unit in identity], -1)


@pytest.mark.parametrize("kind", KINDS)
def test_every_product_is_with_one_matrix(kind):
    operator = KINDS[kind]()
    x, y = torch.complex(*normal(2, 5)), normal(2, operator.rows, seed=1)
    first, second = operator(x), operator.adjoint(y)
    A = revealed(operator).to(x.dtype)
    assert torch.allclose(first, A @ x, atol=1e-12)
    assert torch.allclose(second.to(x.dtype), y.to(x.dtype) @ A.conj(), atol=1e-12)
    if "haar" in kind:
        assert torch.allclose(torch.linalg.svdvals(A)[:3], VALUES)
    assert operator(torch.ones(0, 5)).shape == (0, operator.rows)
    assert operator(torch.ones(5)).real.dtype == torch.float32


@pytest.mark.parametrize("kind", KINDS)
def test_entries_have_the_ensembles_covariance(kind):
    entries = revealed(KINDS[kind](matrices=12_000), 12_000).flatten(1)
    size = entries.shape[1]
    expected = torch.eye(size, dtype=torch.float64)
    if kind == "goe":
        expected = (expected + expected.reshape(5, 5, size).transpose(0, 1).flatten(0, 1)) / 5
    else:
        expected *= VALUES.square().sum() / size if "haar" in kind else 1 / 3
    assert (entries.mH @ entries / len(entries) - expected).abs().max() < 0.05 * expected.max()
    assert entries.mean(0).abs().max() < 0.04 * expected.max().sqrt()


def test_gradients_are_products_with_the_adjoint():
    operator = LazyGaussian(30, 50)
    x, y = normal(50).requires_grad_(), normal(30, seed=1)
    (operator(x) @ y).backward()
    assert torch.allclose(x.grad, y @ revealed(operator))


def test_zero_and_nan_leave_the_matrix_whole():
    operator = LazyHaar(VALUES, 50)
    y = operator(torch.stack([torch.zeros(50), torch.full((50,), torch.nan), torch.ones(50)]))
    assert not y[0].any() and y[1].isnan().all()
    assert torch.allclose(y[2], revealed(operator).sum(1).float())


def test_the_seed_fixes_the_matrix_and_differs_from_the_signals():
    x = normal(4000)
    first, again, other = (LazyGOE(4000, seed)(x) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert max(abs(first @ other), abs(first @ x)) < 0.1 * 4000


def test_too_many_products_are_refused_and_lose_nothing():
    operator = LazyGaussian(100, 1000, memory_limit=10 * 1100 * 8)
    x = normal(11, 1000)
    before = operator(x[:8])
    with pytest.raises(uvamp.InputError, match="memory_limit"):
        operator(x[8:])
    assert torch.allclose(operator(x[0]), before[0])
    with pytest.raises(uvamp.InputError, match="limit of 4 GiB"):
        LazyHaar(torch.ones(8), 2**20)(torch.ones(1, 2**20).expand(10_000, -1))


def test_misuse_is_named():
    with pytest.raises(uvamp.InputError, match="LazyHaar"):
        uvamp.VAMP(LazyGaussian(3, 5), SPARSE, 0.1)(torch.ones(3))
    with pytest.raises(uvamp.InputError, match="cannot have 3"):
        LazyHaar(VALUES, 2)
    with pytest.raises(uvamp.InputError, match="must hold 4 signals"):
        LazyGOE(5, matrices=4)(torch.ones(3, 5))


TRIALS = 200


def errors(net, operator, seed):
    """Each trial's MSE at the last layer, for signals of one energy, so that A's law shows."""
    x = torch.zeros(TRIALS, 256, dtype=torch.float64)
    x[:, :26] = normal(26)
    y = operator(x) + 0.01 * normal(TRIALS, 128, seed=seed)
    return (net(y, operator) - x).square().mean(-1)


@pytest.mark.parametrize("is_vamp", [True, False])
@pytest.mark.filterwarnings("ignore:.*diverged")  # The planted error must do harm.
def test_lazy_and_dense_runs_agree_and_a_planted_error_is_caught(is_vamp, monkeypatch):
    net = uvamp.VAMP(None, SPARSE, 1e-4, depth=4) if is_vamp else uvamp.AMP(None, SPARSE, depth=4)
    ensemble = uvamp.Haar(128, 256, 100) if is_vamp else uvamp.IIDGaussian(128, 256)
    matrices = torch.stack([ensemble.sample(seed) for seed in range(TRIALS)])
    dense = errors(net, Matrix(matrices), seed=1)

    def p_value():
        options = {"matrices": TRIALS}
        lazy = (
            LazyHaar(ensemble.values, 256, **options)
            if is_vamp
            else LazyGaussian(128, 256, **options)
        )
        return stats.ks_2samp(dense, errors(net, lazy, seed=2)).pvalue

    def unconditioned(self, direction, adjoint):
        length = self.known[adjoint][1].length
        return self._normal(length, direction.device) / self.rows**0.5

    assert p_value() > 0.01
    for kind in (conditioning.HaarMatrix, LazyGaussian):
        monkeypatch.setattr(kind, "draw_image", unconditioned)
    assert p_value() < 1e-6
