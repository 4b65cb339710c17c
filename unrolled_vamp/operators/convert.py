"""From what a user passes as A to an operator."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import as_tensor, may_be_differentiated
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.operators.matrices.matrix import Matrix
from unrolled_vamp.operators.matrices.plain import PlainMatrix
from unrolled_vamp.operators.matrices.sparse import Sparse
from unrolled_vamp.operators.matrix_free import MatrixFree
from unrolled_vamp.operators.random.ensembles import Ensemble

_LARGEST_SPARSE_TO_FACTORIZE = 2**22


@functools.singledispatch
def as_operator(matrix: Any, solves: bool = True) -> Operator:
    """An operator for an array, an ensemble or an operator. Only ``solves`` factorizes."""
    if hasattr(matrix, "rmatvec"):  # A LinearOperator of SciPy or PyLops.
        return MatrixFree.wrap(matrix)
    is_scipy_sparse = hasattr(matrix, "tocoo")
    if is_scipy_sparse or (isinstance(matrix, Tensor) and matrix.layout != torch.strided):
        if math.prod(matrix.shape) > _LARGEST_SPARSE_TO_FACTORIZE:
            return Sparse(matrix)
        matrix = matrix.toarray() if is_scipy_sparse else matrix.to_dense()
    tensor = as_tensor(matrix, "The matrix A")
    if tensor.ndim > 2 or may_be_differentiated(tensor):
        return Matrix(tensor)
    return Dense(tensor) if solves else PlainMatrix(tensor)


@as_operator.register
def _(matrix: Operator, solves: bool = True) -> Operator:
    if solves and isinstance(matrix, PlainMatrix):
        return Dense(matrix.matrix())
    return matrix


@as_operator.register
def _(matrix: Ensemble, solves: bool = True) -> Operator:
    return as_operator(matrix.sample(), solves)
