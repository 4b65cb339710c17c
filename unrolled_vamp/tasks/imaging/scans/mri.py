"""From k-space to one problem for each slice: the mask, the coils' maps, and white noise."""

import functools
import itertools
import logging
import math

import numpy as np
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays.variables import describe_shape
from unrolled_vamp.io.conventions import KSPACE, Axes
from unrolled_vamp.tasks.imaging.operators.calibration import coil_maps, fold_phase, whiten_coils
from unrolled_vamp.tasks.imaging.operators.coils import MultiCoil
from unrolled_vamp.tasks.imaging.scans.kspace import check_axes, check_centre, check_pictures
from unrolled_vamp.tasks.imaging.scans.pieces import Piece, Scan, count_of, single_precision


def mri_scan(kspace: np.ndarray, axes: Axes, maps: np.ndarray | None = None) -> Scan:
    """The scan for complex, centred Cartesian k-space that is 0 where it was not sampled.

    The picture has the phase and the scale of ``maps``. Without them it is nearly real, and has
    the size of the coils' root sum of squares.
    """
    stack = axes.arrange(kspace, KSPACE)
    slices, coils, shape = stack.shape[:-3], stack.shape[-3], stack.shape[-2:]
    peaks = {index: abs(stack[index]).max() for index in np.ndindex(slices)}
    strongest = max(peaks, key=peaks.__getitem__)  # The checks look at this slice.
    sample = single_precision(stack[strongest])
    check_centre(sample)
    check_axes(kspace, axes)
    if maps is not None or coils == 1:
        maps = np.broadcast_to(1 + 0j if maps is None else _arrange_maps(maps, axes), stack.shape)

    @functools.lru_cache(1)  # A scan of one slice finds its maps only once.
    def maps_of(index: tuple[int, ...]) -> Tensor:
        if maps is None:
            return coil_maps(single_precision(stack[index]))
        return single_precision(maps[index])

    check_pictures(sample, maps_of(strongest))
    filled = [index for index, peak in peaks.items() if peak]
    pieces = (
        _piece(index, single_precision(stack[index]), maps_of(index))
        for index in filled
        if maps_of(index).any()
    )
    text = (
        f"{count_of(math.prod(slices), 'slice')} of {describe_shape(shape)} from "
        f"{count_of(coils, 'coil')}, {float(sample.any(0).float().mean()):.1%} sampled"
        f"{', with maps from the centre of k-space' if maps is None else ''}"
    )
    return Scan(slices, shape, True, len(filled), pieces, text, axes)


def _piece(index: tuple[int, ...], y: Tensor, maps: Tensor) -> Piece:
    """One slice with whitened coils, and with the picture's smooth phase moved into the maps."""
    white = whiten_coils(y, maps)
    # Whitening shades the picture by a gain. The network does worse on a shaded picture, so the
    # gain is moved into the maps too.
    mixed = white.maps * white.gain
    folded = fold_phase(white.kspace, mixed)
    phase = (mixed.conj() * folded).sum(0).sgn()
    operator = MultiCoil(folded, y.any(0))
    return Piece(index, white.kspace, operator, lambda x, variance: (phase * x, variance))


def _arrange_maps(maps: np.ndarray, axes: Axes) -> np.ndarray:
    """Complex maps that broadcast against the k-space, once that is (*slices, coils, H, W)."""
    maps = np.asarray(maps, np.result_type(maps, np.complex64))
    if maps.shape[:5] == (*axes.shape[:4], 2) != axes.shape[:5]:
        logging.getLogger(__name__).info("Of BART's two sets of maps, the first is used.")
        maps = maps[:, :, :, :, :1] if len(axes.shape) > 4 else maps[:, :, :, :, 0]
    # The maps may lie as the k-space does, and be shared along any axes of slices.
    padded = maps.shape + (1,) * (len(axes.shape) - maps.ndim)  # BART omits trailing axes of 1.
    if len(padded) == len(axes.shape) and all(
        length == needed or (length == 1 and name == "slice")
        for length, needed, name in zip(padded, axes.shape, axes.names, strict=True)
    ):
        return axes.arrange(np.broadcast_to(maps.reshape(padded), axes.shape), KSPACE)
    # Otherwise their lengths must tell. `check_pictures` refuses maps that end up transposed.
    maps, needed = maps.squeeze(), tuple(axes.shape[a] for a in axes.positions(KSPACE))
    has_coils = "coil" in axes.names
    for order in itertools.permutations(range(maps.ndim)):
        if (moved := maps.transpose(order)).shape in (needed, needed[-3 if has_coils else -2 :]):
            return moved if has_coils else moved[..., None, :, :]
    raise InputError(
        f"The maps have shape {describe_shape(maps.shape)}, which does not fit k-space of shape "
        f"{describe_shape(axes.shape)}. Give a map for each coil, or for each slice and coil, or "
        "leave them out to have them found."
    )
