import numpy as np
import pandas as pd
import pylops
import pytest
import scipy.fft
import scipy.sparse
import torch
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import unrolled_vamp as uvamp
from unrolled_vamp.operators.convert import as_matrix, as_operator
from unrolled_vamp.operators.matrices.matrix import Matrix

FORMS = {
    "frame": pd.DataFrame,
    "SciPy sparse": scipy.sparse.csr_matrix,
    "torch sparse": lambda A: torch.tensor(A).to_sparse(),
    "SciPy operator": aslinearoperator,
    "no adjoint": lambda A: LinearOperator(A.shape, lambda x: A @ x, dtype=A.dtype),
    "PyLops": lambda A: pylops.MatrixMult(A, dtype=A.dtype),
    "Dense": uvamp.Dense,
    "Sparse": lambda A: uvamp.Sparse(scipy.sparse.csr_array(A)),
}
ENSEMBLE = uvamp.IIDGaussian(9, 16)
A = ENSEMBLE.sample().numpy()


@pytest.mark.parametrize("form", [*FORMS.values(), uvamp.RealDense], ids=[*FORMS, "RealDense"])
@pytest.mark.parametrize("matrix", [A, A.T, A + 1j * A[::-1]], ids=["wide", "tall", "complex"])
def test_every_form_gives_its_entries(form, matrix):
    matrix = matrix * (np.arange(matrix.shape[1]) != 2)
    found = as_matrix(form(matrix)).numpy()
    np.testing.assert_allclose(found, matrix, atol=1e-13)
    assert not found[:, 2].any()


@pytest.mark.parametrize("form", [*FORMS.values(), lambda _: ENSEMBLE], ids=[*FORMS, "ensemble"])
def test_every_form_works_wherever_a_matrix_does(form):
    x = uvamp.BernoulliGaussian(0.1).sample((12, 16), 0, torch.float64)
    y = x @ torch.tensor(A).T
    for use in (
        lambda A: uvamp.Dense(A)(x),
        lambda A: uvamp.RealDense(A)(x),
        lambda A: Matrix(A)(x),
        lambda A: uvamp.Blockwise(A, 4, (12, 16))(x),
        lambda A: uvamp.reconstruct(np.eye(9), y[0], basis=A).estimate,
        lambda A: uvamp.train_automatically(A, x, 0.1, depth=1, steps=1, progress=False)[0](y),
    ):
        torch.testing.assert_close(use(form(A)), use(A), atol=1e-4, rtol=0)


def test_a_matvec_for_flat_vectors_and_a_wrong_adjoint_still_give_the_matrix():
    def first_rows(x):
        return scipy.fft.dct(x, norm="ortho")[:5]

    operator = LinearOperator((5, 8), first_rows, lambda y: np.resize(y, 8), dtype=float)
    expected = scipy.fft.dct(np.eye(8), norm="ortho", axis=0)[:5]
    np.testing.assert_allclose(as_matrix(operator), expected, atol=1e-15)


def test_an_operator_keeps_single_precision():
    assert as_matrix(aslinearoperator(A.astype(np.float32))).dtype == torch.float32


def never(_):
    raise AssertionError("The size comes first.")


@pytest.mark.parametrize(
    ("matrix", "words"),
    [
        (LinearOperator((10**6, 10**6), never, dtype=float), "over the limit"),
        (scipy.sparse.eye_array(10**6), "over the limit"),
        (torch.zeros(10**6, 10**6, layout=torch.sparse_coo), "over the limit"),
        (uvamp.IIDGaussian(10**6, 10**6), "over the limit"),
        (uvamp.Mask(np.ones((300, 300), bool)), "over the limit"),
        (Matrix(np.ones((2, 3, 4))), "one matrix for each signal"),
        (LinearOperator((8, 8), np.abs, dtype=float), "not linear"),
        (aslinearoperator(A * np.nan), "holds nan"),
        (aslinearoperator(A * 0), "all zero"),
    ],
)
def test_what_cannot_be_a_matrix_is_refused(matrix, words):
    with pytest.raises(uvamp.InputError, match=words):
        as_matrix(matrix)


def test_only_a_small_operator_on_plain_vectors_is_factorized():
    assert isinstance(as_operator(aslinearoperator(A)), uvamp.Dense)
    assert isinstance(as_operator(pylops.Identity(3000)), uvamp.MatrixFree)
    assert as_operator(pylops.FirstDerivative((4, 5))).input_shape == (4, 5)
