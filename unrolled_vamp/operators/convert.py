"""From what a user passes as A to an operator."""

import functools
from typing import Any

from unrolled_vamp.core.tensors import as_tensor, is_concrete
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.dense import Dense
from unrolled_vamp.operators.ensembles import Ensemble
from unrolled_vamp.operators.matrix import Matrix
from unrolled_vamp.operators.plain import PlainMatrix


@functools.singledispatch
def as_operator(matrix: Any, solves: bool = True) -> Operator:
    """An operator for an array, an ensemble or an operator. Only ``solves`` factorizes."""
    tensor = as_tensor(matrix, "The matrix A")
    if tensor.ndim > 2 or tensor.requires_grad or not is_concrete(tensor):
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
