"""From k-space to one problem for each slice: the mask, the coils' maps, and white noise."""

import functools
import itertools
import math

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.io.arrays.variables import describe_shape
from unrolled_vamp.io.conventions import KSPACE, Axes
from unrolled_vamp.tasks.imaging.operators.calibration import (
    coil_maps,
    fold_phase,
    low_resolution,
    whiten_coils,
)
from unrolled_vamp.tasks.imaging.operators.coils import MultiCoil
from unrolled_vamp.tasks.imaging.scans.kspace import check_axes, check_centre, check_pictures
from unrolled_vamp.tasks.imaging.scans.pieces import (
    OnDemand,
    Piece,
    Scan,
    count_of,
    shared_weights,
    single_precision,
)

# A second set of maps doubles the work. It is used only if its low-resolution picture peaks above
# this share of the first one's power. Simulated folds gave over 0.01, and noise under 0.005.
_LEAST_FOLD = 0.005


def mri_scan(
    kspace: np.ndarray,
    axes: Axes,
    maps: np.ndarray | None = None,
    weights: np.ndarray | None = None,
) -> Scan:
    """The scan for complex, centred Cartesian k-space that is 0 where it was not sampled.

    The picture has the phase and the scale of ``maps``. Without them it is nearly real, and has
    the size of the coils' root sum of squares. A slice that folds over gets two sets of maps.
    ``weights`` are shaped as the k-space.
    """
    stack = axes.arrange(kspace, KSPACE)
    weights = None if weights is None else shared_weights(weights, axes, KSPACE)
    slices, coils, shape = stack.shape[:-3], stack.shape[-3], stack.shape[-2:]
    peaks = {index: abs(stack[index]).max() for index in np.ndindex(slices)}
    strongest = max(peaks, key=peaks.__getitem__)  # The checks look at this slice.
    sample = single_precision(stack[strongest])
    check_centre(sample)
    check_axes(kspace, axes)
    given: list = [1 + 0j] if coils == 1 else []
    if maps is not None:
        given = [_arrange_maps(each, axes) for each in _split_sets(maps, axes)]

    @functools.lru_cache(1)  # A scan of one slice finds its maps only once.
    def maps_of(index: tuple[int, ...]) -> Tensor:
        y = single_precision(stack[index])
        own = [single_precision(np.broadcast_to(each, stack.shape)[index]) for each in given]
        return _needed_sets(y, torch.stack(own) if own else coil_maps(y, sets=2))

    check_pictures(sample, maps_of(strongest))

    def piece(index: tuple[int, ...]) -> Piece | None:
        y, own = single_precision(stack[index]), maps_of(index)
        return _piece(index, y, own, weights) if own.any() else None

    pieces = OnDemand(piece, [index for index, peak in peaks.items() if peak])
    text = (
        f"{count_of(math.prod(slices), 'slice')} of {describe_shape(shape)} from "
        f"{count_of(coils, 'coil')}, {float(sample.any(0).float().mean()):.1%} sampled"
        f"{'' if given else ', with maps from the centre of k-space'}"
        f"{', in two sets for what folds over' if len(maps_of(strongest)) > 1 else ''}"
    )
    return Scan(slices, shape, True, pieces, text, axes)


def _needed_sets(y: Tensor, maps: Tensor) -> Tensor:
    """The maps, (sets, coils, H, W), without a second set that would show nearly nothing."""
    peaks = abs2((maps.conj() * low_resolution(y / y.abs().max())).sum(1)).amax((1, 2))
    return maps if peaks[-1] > _LEAST_FOLD * peaks[0] else maps[:1]


def _piece(index: tuple[int, ...], y: Tensor, maps: Tensor, weights: np.ndarray | None) -> Piece:
    """One slice with whitened coils, and with the picture's smooth phase moved into the maps."""
    folded = torch.stack([fold_phase(y, each) for each in maps])
    phase = (maps[0].conj() * folded[0]).sum(0).sgn()
    white = [whiten_coils(y, each) for each in folded]
    # Whitening shades the picture by a gain. The network does worse on a shaded picture, so the
    # gain is moved into the maps too.
    mixed = torch.stack([each.maps * each.gain for each in white])

    def finish(x: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        if len(maps) > 1:  # The root sum of squares, with the phase of the first set's picture.
            # An error in a set counts by that set's share of the expected sum of squares.
            energies = abs2(x) + variance
            variance = (variance * energies / energies.sum(0)).nan_to_num().sum(0)
            x = x[0].sgn() * torch.linalg.vector_norm(x, dim=0)
        return phase * x, variance

    operator = MultiCoil(mixed.squeeze(0), y.any(0), sets=len(maps))
    own = None if weights is None else single_precision(weights[index])
    return Piece(index, white[0].kspace, operator, finish, own)


def _split_sets(maps: np.ndarray, axes: Axes) -> list[np.ndarray]:
    """Each set of maps. Two lie along BART's dimension 4, or as ``coil_maps`` gives them."""
    if maps.shape[:5] == (*axes.shape[:4], 2) != axes.shape[:5]:
        return [each if len(axes.shape) > 4 else each.squeeze(4) for each in np.split(maps, 2, 4)]
    has_two = maps.shape == (*axes.shape[:-3], 2, *axes.shape[-3:]) and "coil" in axes.names
    return list(np.moveaxis(maps, -4, 0)) if has_two else [maps]


def _arrange_maps(maps: np.ndarray, axes: Axes) -> np.ndarray:
    """Complex maps that broadcast against the k-space, once that is (*slices, coils, H, W)."""
    maps = np.asarray(maps, np.result_type(maps, np.complex64))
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
