"""Argument checks. Each returns the argument in plain form or raises an error that names it."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.entries import MAX_MATRIX_ENTRIES as MAX_MATRIX_ENTRIES
from unrolled_vamp.core.entries import check_size
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import as_tensor, is_concrete, needs_gradient


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """A finite real number in [low, high]."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be one real number, not {value!r}.") from None
    if not -math.inf < number < math.inf:  # torch.compile cannot trace math.isfinite.
        raise InputError(f"{name} must be finite, not {number}.")
    if not low <= number <= high:
        wanted = f"at least {low:g}" if number < low else f"at most {high:g}"
        raise InputError(f"{name} must be {wanted}, not {number:g}.")
    return number


def check_positive(name: str, value: Any, high: float = math.inf) -> float:
    """A finite real number in (0, high]."""
    number = check_number(name, value, high=high)
    if number <= 0:
        raise InputError(f"{name} must be above 0, not {number:g}.")
    return number


def check_count(name: str, value: Any, low: int = 1, high: int = 2**31) -> int:
    """A whole number in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{name} must be a whole number, not {value!r}.")
    if not low <= int(value) <= high:
        raise InputError(f"{name} must be between {low} and {high:,}, not {value}.")
    return int(value)


def check_flag(name: str, value: Any) -> bool:
    """True or False. Text is refused, because even the word 'false' would count as true."""
    if value not in (True, False):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_interval(name: str, value: Any, high: float = math.inf) -> tuple[float, float]:
    """A pair (lower, upper) with 0 <= lower <= upper <= high."""
    try:
        lower, upper = (float(end) for end in value)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a pair (lower, upper), not {value!r}.") from None
    if not (0 <= lower <= upper <= high and upper > 0 and math.isfinite(lower)):
        raise InputError(f"{name} must satisfy 0 <= lower <= upper <= {high:g}, not {value!r}.")
    return lower, upper


def check_names(name: str, value: Any, known: Collection[str]) -> tuple[str, ...]:
    """One or several of the ``known`` names, as a tuple in the order of ``known``."""
    chosen = [value] if isinstance(value, str) or not isinstance(value, Collection) else value
    for item in chosen:
        if not isinstance(item, str) or item not in known:
            raise InputError(f"{name} names {item!r:.60}, but the choices are: {', '.join(known)}.")
    return tuple(item for item in known if item in chosen)


def check_finite(name: str, array: Any) -> Tensor:
    """A tensor with no NaN and no infinity."""
    tensor = as_tensor(array, name)
    # If the sum is finite then every entry is, and a sum is much faster than a test of each.
    if is_concrete(tensor) and not (tensor.detach().sum().isfinite() or tensor.isfinite().all()):
        place = (~tensor.isfinite()).nonzero()[0].tolist()
        raise InputError(f"{name} holds {tensor[tuple(place)].item()} at index {place}.")
    return tensor


def check_nonzero(name: str, array: Any) -> Tensor:
    """The finite entries of a measurement operator, which must not all be zero."""
    tensor = check_finite(name, array)
    if not tensor.any():
        raise InputError(f"{name} is all zero, so y says nothing about x.")
    return tensor


def check_detached(name: str, array: Any) -> Tensor:
    """A tensor in which no derivative is wanted, for an operator that keeps a fixed copy of it."""
    tensor = as_tensor(array, name)
    if needs_gradient(tensor) or (
        getattr(array, "has_gradient", False) and torch.is_grad_enabled()
    ):
        raise InputError(
            f"{name} requires a gradient, but this operator keeps a fixed copy that no gradient "
            "can reach. To hold it fixed, call .detach() on it. To learn it, give the network a "
            "dense tensor as its matrix, or write the product as a function for MatrixFree."
        )
    return tensor


def check_vector(name: str, array: Any, low: float = -math.inf) -> Tensor:
    """A non-empty list of finite numbers; with ``low``, real ones that are at least that."""
    vector = check_finite(name, array)
    if vector.ndim != 1 or len(vector) == 0:
        raise InputError(f"{name} must be a list of numbers, not of shape {tuple(vector.shape)}.")
    if low > -math.inf and (vector.is_complex() or vector.min() < low):
        raise InputError(f"{name} must be real and at least {low:g}.")
    return vector


def check_matrix_size(rows: Any, columns: Any) -> tuple[int, int]:
    """The shape of a matrix that is small enough to form."""
    rows, columns = check_count("rows", rows), check_count("columns", columns)
    check_size((rows, columns))
    return rows, columns


def check_matrix(array: Any) -> Tensor:
    """One finite matrix that is not all zero."""
    matrix = as_tensor(array, "The matrix A")
    if matrix.ndim != 2 or matrix.numel() == 0:
        raise InputError(f"The matrix A must have shape (M, N), not {tuple(matrix.shape)}.")
    check_matrix_size(*matrix.shape)
    return check_nonzero("The matrix A", matrix)


def check_fixed_matrix(array: Any) -> Tensor:
    """As :func:`check_matrix`, for an operator that cannot pass a gradient on to the matrix."""
    return check_matrix(check_detached("The matrix A", array))
