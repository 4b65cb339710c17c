"""Checks on the shapes and masks that structured operators are built from."""

import math
import numbers
from collections.abc import Sequence

from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_detached, check_finite
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import TensorLike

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
    pairs = zip(reversed(shape), reversed(wanted), strict=False)
    return len(shape) <= len(wanted) and all(own in (1, other) for own, other in pairs)
