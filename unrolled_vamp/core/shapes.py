"""Checks on the shapes and masks that structured operators are built from."""

import math
import numbers
from collections.abc import Sequence

from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_detached, check_finite
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import TensorLike, as_tensor

MAX_SIGNAL_ENTRIES = 2**26  # a picture of 8192 × 8192
Shape = int | Sequence[int]


def check_shape(name: str, shape: Shape) -> tuple[int, ...]:
    """The lengths of a signal's axes. One number is a 1-D signal."""
    lengths = [shape] if isinstance(shape, numbers.Number) else shape
    if not isinstance(lengths, Sequence) or not lengths:
        raise InputError(f"{name} must be a length or a tuple such as (256, 256), not {shape!r}.")
    checked = tuple(check_count(f"Each length in {name}", length) for length in lengths)
    if math.prod(checked) > MAX_SIGNAL_ENTRIES:
        raise InputError(f"{name} {checked} is over the limit of {MAX_SIGNAL_ENTRIES:,} entries.")
    return checked


def check_mask(mask: TensorLike) -> Tensor:
    """An array of zeros and ones, with at least one 1."""
    values = check_finite("mask", check_detached("mask", mask))
    check_shape("the mask's shape", values.shape)
    if values.is_complex() or not ((values == 0) | (values == 1)).all():
        raise InputError("mask must hold only 0 and 1, or False and True. Pass mask > 0.")
    if not values.any():
        raise InputError("mask is all zero, so nothing is measured. Mark measured entries with 1.")
    return values


def broadcasts_to(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    """Whether an array of this shape can be expanded to the ``wanted`` one."""
    # torch.compile gets `in` wrong when a length is symbolic.
    pairs = zip(reversed(shape), reversed(wanted), strict=False)
    return len(shape) <= len(wanted) and all(own == other or own == 1 for own, other in pairs)


def check_operand(name: str, array: TensorLike, shape: tuple[int, ...], side: str) -> Tensor:
    """x or y as a tensor that ends in ``shape``, which holds the matrix's rows or columns."""
    tensor = as_tensor(array, name)
    if tuple(tensor.shape[-len(shape) :]) == shape:
        return tensor
    if len(shape) > 1 or tensor.ndim == 0:
        raise InputError(f"{name} has shape {tuple(tensor.shape)}, but it must end in {shape}.")
    transposed = tensor.ndim == 2 and len(tensor) == shape[0]
    raise InputError(
        f"{name} has {tensor.shape[-1]} entries per signal, but the matrix has {shape[0]} {side}."
        + (f" If each signal is a column, pass {name}.T." if transposed else "")
    )
