"""Blurred photographs, and the readings of a single-pixel camera."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays import orient
from unrolled_vamp.io.arrays.variables import describe_shape
from unrolled_vamp.operators.transforms.blockwise import Blockwise
from unrolled_vamp.operators.transforms.fast import dct
from unrolled_vamp.tasks.imaging.operators.blur import Blur
from unrolled_vamp.tasks.imaging.scans.pieces import (
    TILE,
    Piece,
    Scan,
    check_values,
    count_of,
    single,
    tiles,
)

_HALO = 16  # Pixels by which tiles overlap, beside the kernel's length.


def blurred_scan(photo: np.ndarray, kernel: np.ndarray) -> Scan:
    """A picture (H, W), (3, H, W) or (H, W, 3), or a stack. Colours come first in the result."""
    kernel = np.atleast_2d(kernel)
    given = describe_shape(photo.shape)
    if photo.ndim > 2 and photo.shape[-1] in (1, 3):
        photo = np.moveaxis(photo, -1, -3) if photo.shape[-1] == 3 else photo[..., 0]
    if photo.ndim < 2 or min(photo.shape[-2:]) <= 4:
        raise InputError(
            f"The photograph has shape {given}, but it must be H×W, 3×H×W or H×W×3, with sides "
            "over 4 pixels. Leave out any channel for opacity."
        )
    check_values(photo, "The photograph")
    axes = 3 if photo.shape[-3:-2] == (3,) else 2
    stack, size = photo.shape[:-axes], photo.shape[-2:]
    if kernel.size > math.prod(size):
        raise InputError(
            f"The kernel, {describe_shape(kernel.shape)}, is larger than the photograph, "
            f"{describe_shape(size)}. Are the two swapped?"
        )
    Blur(kernel, (1, 1))  # Checks the kernel.
    halos = [_HALO + length for length in kernel.shape]
    places = tiles(size, max(TILE, 4 * max(halos)))

    def pieces() -> Iterator[Piece]:
        for index, tile in itertools.product(np.ndindex(stack), places):
            starts = [max(s.start - halo, 0) for s, halo in zip(tile, halos, strict=True)]
            seen = [slice(a, s.stop + h) for a, s, h in zip(starts, tile, halos, strict=True)]
            kept = [slice(s.start - a, s.stop - a) for a, s in zip(starts, tile, strict=True)]
            y = single(photo[*index, ..., *seen])
            blur = Blur(kernel, y.shape[-2:])
            y = _mixed(_opponents(), y) if axes == 3 else y
            yield Piece((*index, ..., *tile), y, blur, partial(_finish, blur, kept))

    what = count_of(math.prod(stack), "colour picture" if axes == 3 else "picture")
    text = f"{what} of {describe_shape(size)}, under a kernel of {describe_shape(kernel.shape)}"
    count = math.prod(stack) * len(places)
    return Scan(stack, photo.shape[-axes:], np.iscomplexobj(photo), count, pieces(), text)


def _opponents() -> Tensor:
    """The rotation to brightness and two colour differences, which are far smoother."""
    return dct(torch.eye(3)).T


def _mixed(matrix: Tensor, channels: Tensor) -> Tensor:
    return torch.tensordot(matrix.to(channels.dtype), channels, 1)


def _finish(blur: Blur, kept: list[slice], x: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    if x.ndim == 3:
        x, variance = _mixed(_opponents().T, x), _mixed(_opponents().T.square(), variance)
    return blur.crop(x)[..., kept[0], kept[1]], blur.crop(variance)[..., kept[0], kept[1]]


def patterns_scan(
    y: np.ndarray, patterns: np.ndarray, shape: tuple[int, int], layout: str | None = None
) -> Scan:
    """Readings y_m = Σ pattern_m · x. A pattern is a picture, or one flattened row by row."""
    check_values(y, "The file of readings")
    pixels, given = math.prod(shape), describe_shape(patterns.shape)
    if patterns.ndim == 3 and shape in (patterns.shape[1:], patterns.shape[:2]):
        patterns = patterns if patterns.shape[1:] == shape else np.moveaxis(patterns, 2, 0)
        patterns = patterns.reshape(-1, pixels)
    elif patterns.ndim == 2 and pixels in patterns.shape:
        patterns = patterns if patterns.shape[1] == pixels else patterns.T
    else:
        raise InputError(
            f"The patterns have shape {given}, but pictures of {describe_shape(shape)} need "
            f"M×{pixels} or M×{describe_shape(shape)}."
        )
    y = orient(y, len(patterns), layout, "The file of readings")
    y = y.reshape(-1) if y.size == len(patterns) else y
    _check_rows(patterns, y[(0,) * (y.ndim - 1)], shape)
    operator, stack = Blockwise(patterns, shape, shape), y.shape[:-1]
    pieces = (Piece(index, single(y[index])[None], operator) for index in np.ndindex(stack))
    count, is_complex = math.prod(stack), np.iscomplexobj(y) or np.iscomplexobj(patterns)
    text = (
        f"{count_of(count, 'picture')} of {describe_shape(shape)}, from {len(patterns):,} patterns"
    )
    return Scan(stack, shape, is_complex, count, pieces, text)


def _check_rows(patterns: np.ndarray, y: np.ndarray, shape: tuple[int, int]) -> None:
    """Refuse a shape whose transpose fits far better: a pixel is like the one a row below it."""
    flat = patterns.sum(1)
    y = y - flat * (np.vdot(flat, y) / (np.vdot(flat, flat) or 1))
    rough = (y - y.mean()) @ patterns.conj()
    rough = rough - rough.mean()
    swapped, given = (np.vdot(rough[lag:], rough[:-lag]).real for lag in shape)
    if min(shape) >= 8 and swapped - given > 5 * np.vdot(rough, rough).real / len(rough) ** 0.5:
        raise InputError(
            f"The readings show a picture with rows of {shape[0]} pixels, not {shape[1]}. Give "
            f"--shape {shape[1]}x{shape[0]}. If the patterns were flattened column by column, as "
            "in MATLAB, that gives the picture's transpose."
        )
