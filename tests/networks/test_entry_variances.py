"""AMP with a variance for each entry."""

import functools
from typing import NamedTuple

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from benchmarks.uneven_matrices import coupled_matrix, measured, sparse_matrix
from tests.problems import NOISE, SPARSE, draw, error_db, perturb
from tests.reference.message_passing import amp_by_entry
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.io import checkpoint
from unrolled_vamp.layers.amp import AMPLayer
from unrolled_vamp.layers.tuning import Tuning
from unrolled_vamp.operators.matrices.dense import PlainMatrix
from unrolled_vamp.operators.squares import entries_per_column

GAUSSIAN = uvamp.IIDGaussian(100, 200).sample()
THIN = torch.tensor(sparse_matrix(100, 200, 6).toarray())
UNEVEN = {
    "rows": GAUSSIAN * torch.logspace(-1, 0, 100)[:, None],
    "columns": GAUSSIAN * torch.logspace(-0.5, 0.5, 200),
    "signs": GAUSSIAN.sign() * torch.logspace(-1.5, -0.5, 200),
    "complex": torch.complex(GAUSSIAN, GAUSSIAN.roll(1, 0)) * torch.logspace(-0.5, 0.5, 200),
    "coupled": torch.tensor(coupled_matrix(5, 20, 40)),
    "thin": THIN,
}


@pytest.mark.parametrize("name", UNEVEN)
@pytest.mark.parametrize(("noise", "damping"), [(None, None), (NOISE, 0.7)])
def test_the_iterates_are_rangans(name, noise, damping):
    A, _, y = draw(UNEVEN[name], 2)
    usual = 0.5 if name == "thin" else 1.0
    expected = amp_by_entry(A.numpy(), y[1].numpy(), 0.1, noise, 8, damping or usual)
    for operator in (A, uvamp.Sparse(A.to_sparse()), uvamp.Dense(A).balanced()):
        states = uvamp.AMP(None, SPARSE, 8, damping=damping).trace(y, operator, noise).states
        np.testing.assert_allclose([state.denoised[1] for state in states], expected, atol=1e-7)


@pytest.mark.parametrize("shape", [(3, 5), (20, 40), (10, 1000), (300, 100)])
def test_a_gaussian_matrix_is_even(shape):
    for seed in range(10):
        A = uvamp.IIDGaussian(*shape, is_complex=seed < 3).sample(seed)
        assert PlainMatrix(A).squared() is PlainMatrix(A.sgn()).squared() is None


@pytest.mark.parametrize("count", [4, 20, 60])
def test_the_non_zeros_of_a_column_are_counted(count):
    squares = uvamp.Sparse(sparse_matrix(2000, 3000, count)).squared()
    assert isinstance(squares, uvamp.Sparse) and squares.is_thin == (count < 30)
    assert entries_per_column(squares).item() == pytest.approx(count, rel=0.15)


def test_a_sparse_matrix_needs_no_settings_and_gets_true_error_bars():
    A = sparse_matrix(1500, 3000, 6)
    x, y = measured(A, SPARSE, NOISE, 4)
    result = uvamp.assess(uvamp.AMP(A, SPARSE, 50), y)
    assert result.reliable.all() and error_db(result.estimate, x).max() < -38
    assert 0.4 < (result.estimate - x).square().sum() / result.variance.sum() < 1.5
    assert result.noise_variance.mean().item() == pytest.approx(NOISE, rel=0.2)


def test_a_coupled_matrix_needs_no_settings():
    prior, A = uvamp.BernoulliGaussian(0.35), coupled_matrix(10, 38, 80)
    x, y = measured(A, prior, 1e-6, 5)
    assert error_db(uvamp.AMP(A, prior)(y), x).median() < -50


@pytest.mark.parametrize("A", [GAUSSIAN, UNEVEN["coupled"]])
def test_each_signals_weights_act_as_its_own_rows_would(A):
    _, _, y = draw(A, 2)
    weights = torch.logspace(-2, 0, len(A), dtype=y.dtype).repeat(2, 1)
    weights[0, :10] = weights[1, ::7] = 0
    net = uvamp.AMP(A, SPARSE, 6)
    found = net.trace(y.where(weights > 0, torch.nan), weights=weights).estimates[:, 1]
    gains, kept = weights[1].sqrt(), weights[1] > 0
    rows, values = (gains[:, None] * A)[kept].numpy(), (gains * y[1])[kept].numpy()
    np.testing.assert_allclose(found, amp_by_entry(rows, values, 0.1, None, 6), atol=1e-7)


@pytest.mark.filterwarnings("ignore")  # Three layers do not converge.
@pytest.mark.parametrize("A", [GAUSSIAN, uvamp.Sparse(THIN.to_sparse())])
@pytest.mark.parametrize("decades", [0, 2])
def test_weights_give_one_result_however_the_call_runs(A, decades, monkeypatch):
    net = uvamp.AMP(A, SPARSE, 3)
    y = net.operator(SPARSE.sample((2, 200), 0, torch.float64))
    weights = torch.logspace(-decades, 0, 100, dtype=y.dtype).repeat(2, 1)
    weights[0, :10] = weights[1, ::7] = 0
    each, shared = net(y, weights=weights), net(y, weights=weights[0])
    torch.testing.assert_close(torch.vmap(lambda y, w: net(y, weights=w))(y, weights), each)
    # Only here would a guess choose the other form. Torch 2.11 fails at a break in the graph.
    if A is GAUSSIAN and not decades and torch.__version__ >= "2.13":
        compiled = torch.compile(net, backend="eager")
        torch.testing.assert_close(compiled(y, weights=weights[0]), shared)
    monkeypatch.setattr("unrolled_vamp.networks.weights.is_eager_on_cpu", lambda _: False)  # A GPU
    torch.testing.assert_close(net(y, weights=weights[0]), shared)


@pytest.mark.parametrize("scale", [0.0, 1e-9, 1e9])
def test_empty_columns_no_noise_and_any_units_stay_finite(scale):
    A = UNEVEN["rows"] * (torch.arange(200) > 4)
    x = SPARSE.sample((2, 200), 0) * (torch.arange(200) > 4) * scale
    for denoiser in (uvamp.BernoulliGaussian(0.1, scale**2 or 1), uvamp.SoftThreshold()):
        estimate = uvamp.AMP(A, denoiser, 100)(x @ A.float().T)
        assert (estimate - x).abs().max() <= 1e-3 * scale


class Still(NamedTuple):
    def update(self, before, after, problem, iteration):
        claim = (after.divergence * after.noisy.variance).mean(1)
        return self, (after.estimate - before.estimate).square().mean(1) < 1e-3 * claim


@pytest.mark.parametrize(
    "A", [uvamp.IIDGaussian(300, 600).sample().numpy(), sparse_matrix(300, 600, 10)]
)
def test_it_tunes_itself_while_signals_stop(A):
    x, y = measured(A, uvamp.BernoulliGaussian(0.1, 100.0), 1e-3, 6)
    problem = uvamp.AMP(None, SPARSE).make_problem(y, A)
    layer = AMPLayer(uvamp.BernoulliGaussian(0.3), Tunable(1.0), tuning=Tuning())
    start = functools.partial(AMPLayer.start_with, problem.operator.squared())
    run = uvamp.iterate([layer] * 100, problem, start, Still())
    assert len(run.iterations.unique()) > 1 and error_db(run.state.estimate, x).max() < -40
    assert run.state.noise_variance.mean().item() == pytest.approx(1e-3, rel=0.2)
    assert run.state.tuned.prior.density.mean().item() == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("A", [UNEVEN["coupled"], uvamp.Sparse(THIN.to_sparse())])
def test_it_is_trained_saved_compiled_and_exported(A, tmp_path):
    net = perturb(uvamp.AMP(A, SPARSE, 2, learn=("denoiser", "noise", "damping")))
    x = SPARSE.sample((3, 200), 0)
    estimate = net(y := net.operator(x))
    (estimate - x).square().sum().backward()
    assert all(weight.grad.isfinite() and weight.grad != 0 for weight in net.parameters())
    assert not any("squares" in key for key in net.state_dict())
    uvamp.save(net, tmp_path / "net.safetensors")
    loaded = uvamp.load(tmp_path / "net.safetensors")
    uvamp.export(loaded, tmp_path / "net.pt2")
    compiled = torch.compile(loaded, fullgraph=True, backend="eager")
    for each in (loaded, torch.export.load(tmp_path / "net.pt2").module(), compiled):
        torch.testing.assert_close(each(y), estimate, atol=1e-4, rtol=0)


def test_a_learned_matrix_gets_the_same_iterates_and_their_gradient():
    A, _, y = draw(UNEVEN["coupled"], 1)
    net, learned = uvamp.AMP(None, SPARSE, 3), A.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(net(y, learned).sum(), learned)
    step = 1e-6 * A * A.roll(1, 1)
    change = (net(y, A + step) - net(y, A - step)).sum() / 2
    assert (gradient * step).sum().item() == pytest.approx(change.item(), rel=1e-4)


def test_loading_another_matrix_replaces_its_squares():
    net, other = (uvamp.AMP(UNEVEN[name], SPARSE, 10) for name in ("rows", "columns"))
    net.load_state_dict(other.state_dict())
    y = draw(UNEVEN["columns"])[2]
    assert torch.equal(net(y), other(y))


@pytest.mark.filterwarnings("ignore:.*AMP")
def test_a_checkpoint_that_names_no_balance_keeps_the_textbook(tmp_path, monkeypatch):
    textbook = uvamp.AMP(THIN, SPARSE, 3, balance=False)
    describe = checkpoint.describe

    def without_balance(*arguments):
        return {key: value for key, value in describe(*arguments).items() if key != "balance"}

    monkeypatch.setattr(checkpoint, "describe", without_balance)
    uvamp.save(textbook, tmp_path / "old.safetensors")
    y = draw(THIN)[2]
    assert torch.equal(uvamp.load(tmp_path / "old.safetensors")(y), textbook(y))
    assert not torch.allclose(uvamp.AMP(THIN, SPARSE, 3)(y), textbook(y))
