"""Conversion of whatever a user passes as A into an operator or a dense matrix."""

import math
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_matrix
from unrolled_vamp.core.tensors import as_tensor, may_be_differentiated
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.matrices.dense import Dense, PlainMatrix
from unrolled_vamp.operators.matrices.matrix import Matrix
from unrolled_vamp.operators.matrices.sparse import Sparse
from unrolled_vamp.operators.matrix_free import MatrixFree
from unrolled_vamp.operators.random.ensembles import Ensemble
from unrolled_vamp.operators.streamed import Streamed, is_streamed

# A sparse matrix or LinearOperator with up to this many entries is made dense, since an SVD then
# takes seconds and gives exact solves. A larger one is solved by conjugate gradients.
_LARGEST_TO_FORM = 2**22


def as_matrix(A: Any) -> Tensor:
    """The (M, N) entries of an array, frame, sparse matrix, ensemble or operator, with no gradient.

    They are finite and not all zero. A matrix that is too large is refused before it is formed.

    >>> from scipy.sparse.linalg import LinearOperator
    >>> as_matrix(LinearOperator((1, 2), lambda x: x[:1] - x[1:], dtype=float)).tolist()
    [[1.0, -1.0]]
    """
    return check_matrix(A).detach()


def as_operator(matrix: Any, solves: bool = True) -> Operator:
    """An operator for an array, a sparse matrix, a ``LinearOperator``, an ensemble or an operator.

    ``solves`` says whether the LMMSE solve is needed. If it is not, a dense matrix is not
    factorized.
    """
    if isinstance(matrix, Operator):
        return Dense(matrix.matrix()) if solves and isinstance(matrix, PlainMatrix) else matrix
    if is_streamed(matrix):
        return Streamed(matrix)
    if hasattr(matrix, "rmatvec") and not _is_small_matrix(matrix):
        return MatrixFree.wrap(matrix)
    is_torch_sparse = isinstance(matrix, Tensor) and matrix.layout != torch.strided
    if (is_torch_sparse or hasattr(matrix, "tocoo")) and not _is_small_matrix(matrix):
        return Sparse(matrix)
    tensor = as_tensor(matrix, "The matrix A")
    if tensor.ndim > 2 or may_be_differentiated(tensor):
        return Matrix(tensor)
    operator = Dense(tensor) if solves else PlainMatrix(tensor)
    operator.isotropic = isinstance(matrix, Ensemble)
    return operator


def _is_small_matrix(matrix: Any) -> bool:
    """Whether it is small, and loses nothing by becoming a dense matrix.

    A PyLops operator would lose the shapes of its signals, or that it is linear only over the
    reals.
    """
    is_flat = all(len(getattr(matrix, axes, ())) <= 1 for axes in ("dims", "dimsd"))
    is_complex_linear = getattr(matrix, "clinear", True)
    return is_flat and is_complex_linear and math.prod(matrix.shape) <= _LARGEST_TO_FORM


def is_same_map(own: Operator, other: Operator) -> bool:
    """Whether two operators agree on a random signal, and ``other`` needs no gradient."""
    shapes = [(o.batch_shape, o.input_shape, o.output_shape) for o in (own, other)]
    if shapes[0] != shapes[1]:
        return False
    probe = torch.randn(own.input_shape, generator=torch.Generator().manual_seed(0))
    with torch.enable_grad():
        mine, theirs = (o.product(probe.to(o.device)).cpu() for o in (own, other))
    return not theirs.requires_grad and bool((mine - theirs).norm() <= 1e-4 * mine.norm())
