"""Which axis of an array of k-space is which, and whether it is laid out as scanners do it."""

import itertools
import logging
import math
import warnings

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import abs2, to_double
from unrolled_vamp.io.arrays.variables import describe_shape
from unrolled_vamp.tasks.imaging.operators.calibration import (
    low_resolution,
    middle_and_corners,
    sampled_centre,
)
from unrolled_vamp.tasks.imaging.scans.pieces import single

_BART_COILS = 3  # BART's axis for the coils.
_SMALLEST_CENTRE = 8  # A smaller one blurs the coils' pictures too much to judge by.
_MOST_UNEXPLAINED = 0.15  # Simulated coils' own maps leave under 0.04, and turned ones over 0.25.


def find_axes(kspace: np.ndarray) -> list[int]:
    """The order of axes that gives (*slices, coils, H, W). The array has at least three."""
    shape, plane = kspace.shape, _plane(kspace)
    others = [axis for axis in range(len(shape)) if axis not in plane]
    usual = _BART_COILS if _BART_COILS in others else others[-1]
    orders = {coil: [*(a for a in others if a != coil), coil, *plane] for coil in others}
    scores = {
        axis: _unlike_coils(kspace.transpose(order)) * (1 if axis == usual else 2)
        for axis, order in orders.items()
        if shape[axis] > 1 or axis == usual
    }
    coil = min(scores, key=scores.__getitem__)
    if scores[coil] > 0.1 and shape[coil] > 1:
        warnings.warn(
            f"Axis {coil} of the k-space, of length {shape[coil]}, is taken for the coils, but it "
            "does not look so. If it holds slices from one coil, save them as (slices, 1, H, W).",
            stacklevel=2,
        )
    return orders[coil]


def _plane(kspace: np.ndarray) -> list[int]:
    """The two axes along which the energy peaks in the middle, or else the two longest."""
    axes, peaks, sharp = list(range(kspace.ndim)), {}, []
    for axis, length in enumerate(kspace.shape):
        if length < _SMALLEST_CENTRE:
            continue
        parts = (kspace.real, kspace.imag)
        energy = np.add(*(np.einsum(part, axes, part, axes, [axis], dtype=float) for part in parts))
        middle = energy[length // 2 - 1 : length // 2 + 2].sum()
        if (peak := middle / 3 / np.median(energy[energy > 0])) > 10:
            peaks[axis] = peak
            sharp += [axis] * bool(length >= 16 and middle > energy.sum() / 3)
    if len(sharp) > 2:
        raise InputError(
            f"The k-space, of shape {describe_shape(kspace.shape)}, is a volume's: three axes are "
            "frequencies. Make slices of it by an inverse FFT along the readout, as "
            "`bart fft -iu 1` does."
        )
    ranks = peaks if len(peaks) > 1 else dict(enumerate(kspace.shape))
    plane = sorted(sorted(ranks, key=ranks.__getitem__)[-2:])
    if min(kspace.shape[axis] for axis in plane) < _SMALLEST_CENTRE:
        raise InputError(
            f"The k-space needs two axes of {_SMALLEST_CENTRE} samples or more, on a Cartesian "
            "grid, with zeros where it was not sampled."
        )
    return plane


def _unlike_coils(kspace: np.ndarray) -> float:
    """Coils' pictures are nearly proportional in each small region, and not over the whole.

    This is the ratio of the two misfits: about 0.02 for coils, and more for slices.
    """
    y = single(kspace[tuple(length // 2 for length in kspace.shape[:-3])][:16])
    if len(y) == 1:
        return 0.1
    sampled = y[y.flatten(1).any(1)] != 0
    if (sampled != sampled.any(0)).sum() > 0.3 * sampled.sum():  # Coils share their samples.
        return math.inf
    if not _has_centre(y):
        return 0.02
    pictures = low_resolution(y / y.abs().max())
    products = (pictures[:, None] * pictures.conj()).flatten(0, 1)
    parts = (functional.adaptive_avg_pool2d(part, 16) for part in (products.real, products.imag))
    regions = torch.complex(*parts).reshape(len(y), len(y), -1).movedim(-1, 0)
    # Equal slices leave a matrix so singular that its eigenvalues would underflow to NaN.
    regions = to_double(regions) + 1e-9 * regions.abs().mean() * torch.eye(len(y))
    local, whole = (torch.linalg.eigvalsh(each) for each in (regions, regions.sum(0)))
    misfits = [float(powers[..., :-1].sum() / powers.sum()) + 1e-3 for powers in (local, whole)]
    return misfits[0] / misfits[1]


def _has_centre(y: Tensor) -> bool:
    return all(part.stop - part.start >= _SMALLEST_CENTRE for part in sampled_centre(y))


def arrange_maps(maps: np.ndarray, shape: tuple[int, ...], order: list[int]) -> np.ndarray:
    """The maps, to broadcast against k-space that had this shape before it was put in order."""
    arranged = tuple(shape[axis] for axis in order)
    if maps.shape[:4] == shape[:4] and maps.shape[4:5] == (2,) != shape[4:5]:
        logging.getLogger(__name__).info("Of BART's two sets of maps, the first is used.")
        maps = maps[:, :, :, :, :1] if len(shape) > 4 else maps[:, :, :, :, 0]
    padded = maps.shape + (1,) * (len(shape) - maps.ndim)  # BART leaves out its last axes.
    if len(padded) == len(shape) and all(
        padded[axis] == shape[axis] or (padded[axis] == 1 and axis in order[:-3]) for axis in order
    ):
        return maps.reshape(padded).transpose(order)
    maps = np.squeeze(maps)
    for wanted in (arranged[-3:], arranged):
        sides = tuple(length for length in wanted if length > 1)
        if sorted(sides) == sorted(maps.shape):
            for axes in itertools.permutations(range(maps.ndim)):
                if maps.transpose(axes).shape == sides:
                    return maps.transpose(axes).reshape(wanted)
    raise InputError(
        f"The maps have shape {describe_shape(maps.shape)}, but the k-space needs "
        f"{describe_shape(arranged[-3:])}, or one such for each slice. Leave them out to have them "
        "found."
    )


def check_slice(y: Tensor, maps: Tensor | None) -> None:
    """Refuse a slice, (coils, H, W), that is not centred or does not belong to the maps."""
    power = abs2(y / y.abs().max()).sum(0)
    if _is_in_corners(power):
        raise InputError(
            "The k-space has its energy in the corners, but its centre must be in the middle. Save "
            "fftshift(fft2(ifftshift(x))), with the shifts on the picture's two axes."
        )
    if not power[*(slice(n // 2 - 2, n // 2 + 3) for n in power.shape)].any():
        raise InputError(
            "The centre of k-space was not sampled, so the picture's brightness and contrast are "
            "unknown. Add the calibration lines, if the scanner stored them apart."
        )
    if not _has_centre(y):
        return
    pictures = low_resolution(y / y.abs().max())
    if _is_in_corners(abs2(pictures).sum(0), 100):
        raise InputError(
            "The object lies in the picture's corners, so a shift is missing. The k-space must be "
            "fftshift(fft2(ifftshift(x))): negate every other row and every other column."
        )
    if maps is not None:
        directions = functional.normalize(maps, dim=0, eps=1e-30)
        share = 1 - float(abs2((directions.conj() * pictures).sum(0)).sum() / abs2(pictures).sum())
        if share > _MOST_UNEXPLAINED:
            raise InputError(
                f"The maps leave {share:.0%} of the centre of k-space unexplained. Are they "
                "transposed, flipped, conjugated or another scan's? Leave them out to have them "
                "found."
            )


def _is_in_corners(power: Tensor, times: float = 10) -> bool:
    middle, corners = middle_and_corners(power)
    return bool(corners > times * middle and corners > power.sum() / 10)
