"""From what a user passes as A to an operator."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_matrix
from unrolled_vamp.core.tensors import as_tensor, may_be_differentiated
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.operators.matrices.matrix import Matrix
from unrolled_vamp.operators.matrices.plain import PlainMatrix
from unrolled_vamp.operators.matrices.sparse import Sparse
from unrolled_vamp.operators.matrix_free import MatrixFree
from unrolled_vamp.operators.random.ensembles import Ensemble

_LARGEST_TO_FORM = 2**22


def as_matrix(A: Any) -> Tensor:
    """The (M, N) entries of an array, frame, sparse matrix, ensemble or operator, with no gradient.

    They are finite and not all zero. A matrix that is too large is refused before it is formed.

    >>> from scipy.sparse.linalg import LinearOperator
    >>> as_matrix(LinearOperator((1, 2), lambda x: x[:1] - x[1:], dtype=float)).tolist()
    [[1.0, -1.0]]
    """
    return check_matrix(A).detach()


@functools.singledispatch
def as_operator(matrix: Any, solves: bool = True) -> Operator:
    """An operator for an array, an ensemble or an operator. Only ``solves`` factorizes."""
    if hasattr(matrix, "rmatvec") and not _is_small_matrix(matrix):
        return MatrixFree.wrap(matrix)
    is_torch_sparse = isinstance(matrix, Tensor) and matrix.layout != torch.strided
    if (is_torch_sparse or hasattr(matrix, "tocoo")) and not _is_small_matrix(matrix):
        return Sparse(matrix)
    tensor = as_tensor(matrix, "The matrix A")
    if tensor.ndim > 2 or may_be_differentiated(tensor):
        return Matrix(tensor)
    return Dense(tensor) if solves else PlainMatrix(tensor)


def _is_small_matrix(matrix: Any) -> bool:
    """Whether it is quick to form, and says no more than its entries. PyLops' operators may."""
    is_flat = all(len(getattr(matrix, axes, ())) <= 1 for axes in ("dims", "dimsd"))
    is_complex_linear = getattr(matrix, "clinear", True)
    return is_flat and is_complex_linear and math.prod(matrix.shape) <= _LARGEST_TO_FORM


@as_operator.register
def _(matrix: Operator, solves: bool = True) -> Operator:
    if solves and isinstance(matrix, PlainMatrix):
        return Dense(matrix.matrix())
    return matrix


@as_operator.register
def _(matrix: Ensemble, solves: bool = True) -> Operator:
    return as_operator(matrix.sample(), solves)
