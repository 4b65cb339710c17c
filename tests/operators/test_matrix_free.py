"""Conjugate gradients against exact solves."""

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.transforms import patterns
from unrolled_vamp.operators.workspace import solutions_in, warm_started

PRIOR = uvamp.BernoulliGaussian(0.1)
A = uvamp.IIDGaussian(100, 200).sample()
SPARSE = scipy.sparse.csr_array((A * (A.abs() > 0.1)).numpy())


def error_db(operator, y, x, noise=1e-4):
    estimate = uvamp.VAMP(operator, PRIOR, noise, depth=12)(y)
    return float(10 * ((estimate - x).abs().square().sum() / x.abs().square().sum()).log10())


def functions(matrix, **options):
    return uvamp.MatrixFree(lambda x: x @ matrix.T, lambda y: y @ matrix.conj(), 200, **options)


def pylops_matrix():
    return uvamp.MatrixFree.wrap(pytest.importorskip("pylops").MatrixMult(A.numpy()))


@pytest.mark.parametrize(
    ("make", "matrix"),
    [
        (lambda: functions(A, dtype=torch.float64), A),
        (lambda: functions(A + 1j * A.flip(0), dtype=torch.complex128), A + 1j * A.flip(0)),
        (lambda: uvamp.MatrixFree.wrap(scipy.sparse.linalg.aslinearoperator(A.numpy())), A),
        (pylops_matrix, A),
        (lambda: uvamp.Sparse(SPARSE), SPARSE.toarray()),
        (lambda: SPARSE, SPARSE.toarray()),
    ],
    ids=["functions", "complex", "scipy", "pylops", "sparse", "small sparse"],
)
def test_vamp_does_as_well_as_with_exact_solves(make, matrix):
    x, exact = PRIOR.sample((2, 200), generator=0), uvamp.Dense(matrix)
    y = exact(x) + 0.01 * torch.randn(2, 100, generator=torch.Generator().manual_seed(1))
    assert error_db(make(), y, x) == pytest.approx(error_db(exact, y, x), abs=0.3)


def test_no_noise_is_an_ordinary_case():
    x, operator = PRIOR.sample((2, 200), generator=0), functions(A.float())
    assert error_db(operator, operator(x), x, noise=0.0) < -70


@pytest.mark.parametrize(
    "exact",
    [
        uvamp.Blockwise(A[:20, :64], 8, (16, 24)),
        uvamp.MaskedFourier(patterns.random_mask((16, 24), 0.3), real=True),
    ],
)
def test_solve_equals_the_exact_one_group_by_group(exact):
    x, r, spread = torch.randn(3, 16, 24, generator=torch.Generator().manual_seed(0))
    message = uvamp.Message(r, exact.groups.mean((4 * spread).exp().sqrt()), exact.groups)
    free, y, noise = uvamp.MatrixFree.wrap(exact, tolerance=1e-5), exact(x), torch.tensor([0.5])
    wanted, got = (each.solve(message, each.prepare(y), noise) for each in (exact, free))
    torch.testing.assert_close(got.step, wanted.step, atol=1e-3, rtol=0)
    torch.testing.assert_close(got.divergence, wanted.divergence, atol=0.05, rtol=0)


def test_a_second_solve_starts_from_the_first():
    calls, matrix = [], A.float()
    operator = uvamp.MatrixFree(
        lambda x: calls.append(1) or x @ matrix.T, lambda y: y @ matrix, 200, tolerance=1e-5
    )
    y, one, solutions, counts = torch.ones(100), torch.ones(1), None, []
    for _ in range(2):
        calls.clear()
        problem = warm_started(Problem(operator, y, operator.prepare(y), one, one), solutions)
        operator.solve(uvamp.Message(torch.zeros(200), one), problem.prepared, one)
        solutions = solutions_in(problem)
        counts.append(len(calls))
    assert counts[1] < counts[0] / 2


def test_gradients_reach_y_and_the_functions_weights():
    def loss(scale, y):
        matrix = A[:10, :16] * (1 + scale * torch.arange(16))
        operator = uvamp.MatrixFree(
            lambda x: x @ matrix.T, lambda y: y @ matrix, 16, dtype=torch.float64, tolerance=1e-12
        )
        message = uvamp.Message(A[0, :16], torch.ones(1, dtype=torch.float64))
        step, divergence, _ = operator.solve(message, operator.prepare(y), message.variance / 10)
        return step.square().sum() + divergence

    inputs = torch.tensor(0.1, dtype=torch.float64), A[1, :10].clone()
    assert torch.autograd.gradcheck(loss, [t.requires_grad_() for t in inputs], fast_mode=True)


def test_the_gradient_of_a_numpy_operator_is_its_adjoint():
    x = torch.ones(200, dtype=torch.float64, requires_grad=True)
    uvamp.MatrixFree.wrap(scipy.sparse.linalg.aslinearoperator(A.numpy()))(x).sum().backward()
    torch.testing.assert_close(x.grad, A.sum(0))


def test_a_sparse_matrix_is_saved_with_its_network(tmp_path):
    net = uvamp.VAMP(uvamp.Sparse(SPARSE), PRIOR, 1e-3, depth=2)
    uvamp.save(net, tmp_path / "model.safetensors")
    assert torch.equal(uvamp.load(tmp_path)(A[:, 0]), net(A[:, 0]))


@pytest.mark.filterwarnings("ignore:.*diverged")  # That follows from the short solve.
def test_a_solve_that_is_cut_short_warns():
    with pytest.warns(UserWarning, match="did not converge in 2 iterations"):
        uvamp.VAMP(functions(A.float(), iterations=2), PRIOR, 1e-6, depth=1)(torch.ones(100))


@pytest.mark.parametrize(
    ("forward", "adjoint", "message"),
    [
        (lambda x: 2 * x, lambda y: y / 2, "not the adjoint"),
        (lambda x: x, lambda y: 1.02 * y, "not the adjoint"),
        (lambda x: x.roll(1, -1), lambda y: y.roll(1, -1), "not the adjoint"),
        (torch.fft.fft, torch.fft.ifft, "not the adjoint"),
        (lambda x: 1j * x, lambda y: 1j * y, "not the adjoint"),
        (lambda x: x * (torch.arange(200) < 50), lambda y: y, "not the adjoint"),
        (lambda x: x[:, :50], lambda y: y, r"must return the shape \(2, 200\)"),
        (lambda x: A.float() @ x, lambda y: y, r"batch of shape \(2, 200\)"),
        (lambda x: np.asarray(x), lambda y: y, "return a tensor"),
        (lambda x: 0 * x, lambda y: 0 * y, "only zeros"),
    ],
)
def test_wrong_functions_are_refused(forward, adjoint, message):
    with pytest.raises(uvamp.InputError, match=message):
        uvamp.MatrixFree(forward, adjoint, 200)


def test_a_solve_stops_once_the_noise_hides_its_error():
    calls, matrix = [], uvamp.Haar(100, 200, 100).sample().float()
    x = torch.randn(2, 200, generator=torch.Generator().manual_seed(0))
    y, noise = x @ matrix.T, torch.full((2, 1), 0.01)
    message, solves, counts = uvamp.Message(0 * x, torch.ones(2, 1)), [], []
    for tolerance in (None, 1e-5):
        operator = uvamp.MatrixFree(
            lambda x: calls.append(1) or x @ matrix.T,
            lambda y: y @ matrix,
            200,
            tolerance=tolerance,
        )
        calls.clear()
        solves.append(operator.solve(message, operator.prepare(y), noise))
        counts.append(len(calls))
    quick, exact = solves
    assert counts[0] < 0.6 * counts[1]
    assert (quick.step - exact.step).norm() < 0.03 * (exact.step - x).norm()
    torch.testing.assert_close(quick.divergence, exact.divergence, rtol=0.01, atol=0)


@pytest.mark.filterwarnings("error")
def test_a_sparse_matrix_keeps_scipys_products_and_passes_gradients():
    matrix = SPARSE + 1j * SPARSE[::-1]
    operator, x = uvamp.Sparse(matrix), A[:3].clone().requires_grad_()
    np.testing.assert_allclose(operator(x).detach(), (matrix @ A[:3].T.numpy()).T)
    assert torch.autograd.gradcheck(operator, x, fast_mode=True)
    exported = torch.export.export(operator, (A[:3],)).module()
    torch.testing.assert_close(exported(A[:3]), operator(A[:3]))
