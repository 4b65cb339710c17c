"""The readings of a single-pixel camera."""

import math

import numpy as np

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays import orient
from unrolled_vamp.io.arrays.variables import describe_shape
from unrolled_vamp.operators.transforms.blockwise import Blockwise
from unrolled_vamp.tasks.imaging.scans.pieces import (
    OnDemand,
    Piece,
    Scan,
    count_of,
    single_precision,
)


def patterns_scan(
    y: np.ndarray,
    patterns: np.ndarray,
    shape: tuple[int, int],
    layout: str | None = None,
    weights: np.ndarray | None = None,
) -> Scan:
    """The scan for readings y_m = Σ pattern_m · x.

    Each pattern is a picture of this shape, or is flattened row by row. The patterns lie along the
    first or the last axis, whichever the shape leaves. ``weights`` are shaped as y.
    """
    forms = (shape, (math.prod(shape),))
    if patterns.shape[1:] not in forms:
        if patterns.shape[:-1] not in forms:
            raise InputError(
                f"The patterns have shape {describe_shape(patterns.shape)}, but pictures of "
                f"{describe_shape(shape)} need M×{math.prod(shape)} or M×{describe_shape(shape)}."
            )
        patterns = np.moveaxis(patterns, -1, 0)
    matrix = patterns.reshape(len(patterns), -1)
    weights = np.ones(y.shape) if weights is None else weights
    y, weights = (
        orient(each, len(matrix), layout, "The file of readings") for each in (y, weights)
    )
    y = y.reshape(-1) if y.size == len(matrix) else y
    _check_row_length(matrix, y[(0,) * (y.ndim - 1)], shape)
    operator, stack = Blockwise(matrix, shape, shape), y.shape[:-1]
    readings, own = (single_precision(each.reshape(*stack, 1, -1)) for each in (y, weights))
    pieces = OnDemand(lambda i: Piece(i, readings[i], operator, weights=own[i]), np.ndindex(stack))
    count, is_complex = math.prod(stack), np.iscomplexobj(y) or np.iscomplexobj(matrix)
    text = f"{count_of(count, 'picture')} of {describe_shape(shape)}, from {len(matrix):,} patterns"
    return Scan(stack, shape, is_complex, pieces, text)


def _check_row_length(matrix: np.ndarray, y: np.ndarray, shape: tuple[int, int]) -> None:
    """Refuse a shape whose sides are swapped.

    A pixel resembles the one below it, so the flattened back-projection Aᴴy correlates with itself
    at a lag of one row. The test is whether the other side, as that lag, wins by five standard
    errors. The picture's mean is projected out of y first.
    """
    flat = matrix.sum(1)  # The readings of a picture that is 1 everywhere.
    y = y - flat * (np.vdot(flat, y) / (np.vdot(flat, flat) or 1))
    rough = (y - y.mean()) @ matrix.conj()
    rough = rough - rough.mean()
    swapped, given = (np.vdot(rough[lag:], rough[:-lag]).real for lag in shape)
    if min(shape) >= 8 and swapped - given > 5 * np.vdot(rough, rough).real / len(rough) ** 0.5:
        raise InputError(
            f"The readings show a picture with rows of {shape[0]} pixels, not {shape[1]}. Give "
            f"--shape {shape[1]}x{shape[0]}. If the patterns were flattened column by column, as "
            "in MATLAB, that gives the picture's transpose."
        )
