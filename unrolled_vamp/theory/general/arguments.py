"""The matrix, the start and the side information of a general recursion, made ready for use."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_finite
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import as_tensor
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.theory.general.functions import Function

SAMPLES = 2**18


class Products(NamedTuple):
    """A matrix as its two products."""

    forward: Function
    adjoint: Function
    rows: int
    columns: int


def products(matrix: Any, start: Tensor, *, square: bool, symmetric: bool = False) -> Products:
    """The products of an array or an operator whose columns match ``start``.

    A function stands for the product with a symmetric matrix.
    """
    forward: Function
    adjoint: Function
    if isinstance(matrix, Operator):
        shape = (*matrix.output_shape, *matrix.input_shape)
        forward, adjoint = matrix.forward, matrix.adjoint
    elif symmetric and callable(matrix):
        shape, forward, adjoint = (start.shape[-1],) * 2, matrix, matrix
    else:
        dense = _real("matrix", matrix).to(start)
        shape = tuple(dense.shape)
        forward, adjoint = (lambda x: x @ dense.T), (lambda y: y @ dense)
    size = start.shape[-1]
    if len(shape) != 2 or shape[1] != size or (square and shape[0] != size):
        wanted = f"({size if square else 'rows'}, {size})"
        raise InputError(f"start has {size} entries, so the matrix must be {wanted}, not {shape}.")
    return Products(forward, adjoint, *shape)


def vector(start: Any, name: str = "start") -> Tensor:
    """``start`` as a real tensor (*batch, N)."""
    values = _real(name, start)
    if values.ndim == 0 or values.numel() == 0:
        raise InputError(f"{name} must be a vector, but its shape is {tuple(values.shape)}.")
    return values


def side_information(side: Any) -> Any:
    """``side`` with its NumPy arrays as tensors; anything else is the user's own business."""
    if type(side) in (tuple, list):
        return type(side)(map(side_information, side))
    return as_tensor(side) if isinstance(side, np.ndarray) else side


def repeated(start: Any, samples: int) -> Tensor:
    """Copies of ``start`` along a new first axis, each to meet its own Gaussians."""
    values = vector(start)
    check_count("samples", samples, low=2**10, high=2**26)
    return values.double().expand(math.ceil(samples / values.numel()), *values.shape)


def signal_mean(field: Tensor) -> Tensor:
    """⟨·⟩ over each signal's own entries."""
    return field.mean(-1, keepdim=True)


def _real(name: str, values: Any) -> Tensor:
    tensor = check_finite(name, values)
    if tensor.is_complex():
        raise InputError(f"The general recursions are real, but {name} is complex.")
    return tensor
