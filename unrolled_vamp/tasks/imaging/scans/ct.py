"""Sinograms: which axis is which, the angles' unit, and where the axis of rotation lies."""

import itertools
import logging
import math
import warnings

import numpy as np
import scipy.signal

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays.variables import describe_shape
from unrolled_vamp.tasks.imaging.operators.radon import Radon
from unrolled_vamp.tasks.imaging.scans.pieces import Piece, Scan, check_values, count_of, single

_NARROWEST = 8  # detectors
_AIR = 0.05  # The most that a shadow may hold at the detector's ends, of its peak, and be whole.


def ct_scan(sinogram: np.ndarray, angles: np.ndarray, centre: float | None = None) -> Scan:
    """Line integrals with an axis for the angles, one for the detectors, and any for slices.

    Each picture is as wide as the detector, and has the axis of rotation at [W // 2, W // 2].
    """
    degrees = _degrees(angles)
    check_values(sinogram, "The sinogram")
    sinogram = _arranged(np.squeeze(_real(sinogram)), len(degrees))
    stack, width = sinogram.shape[:-2], sinogram.shape[-1]
    mean = sinogram.mean(tuple(range(len(stack))), np.float64)  # It is a sinogram too.
    _check_logarithm(mean)
    centre = find_centre(mean, degrees) if centre is None else centre
    radon = Radon((width, width), degrees, centre)
    pieces = (Piece(index, single(sinogram[index]), radon) for index in np.ndindex(stack))
    text = (
        f"{count_of(math.prod(stack), 'slice')} of {len(degrees):,} views by {width:,} detectors, "
        f"with the axis of rotation at detector {centre:.1f}"
    )
    return Scan(stack, (width, width), False, math.prod(stack), pieces, text)


def _real(array: np.ndarray) -> np.ndarray:
    if np.iscomplexobj(array) and array.imag.any():
        raise InputError("A sinogram and its angles must be real, but complex numbers were given.")
    return array.real


def _degrees(angles: np.ndarray) -> np.ndarray:
    if angles.size < 2 or angles.size != max(angles.shape):
        raise InputError(
            f"The angles have shape {describe_shape(angles.shape)}, but they must be one row or "
            "one column, with an angle for each view."
        )
    angles = _real(angles).ravel().astype(float)
    check_values(angles, "The list of angles")
    if np.ptp(angles) < 2.01 * math.pi and abs(angles).max() < 4 * math.pi:
        logging.getLogger(__name__).info(
            "The angles span only %.3g, so they are read as radians.", np.ptp(angles)
        )
        return np.rad2deg(angles)
    return angles


def _arranged(sinogram: np.ndarray, views: int) -> np.ndarray:
    """The array as (*slices, views, detectors). Each view holds the same sum, which tells how."""
    shape = sinogram.shape
    pairs = [
        (view, detector)
        for detector, view in itertools.permutations(reversed(range(len(shape))), 2)
        if shape[view] == views and shape[detector] >= _NARROWEST
    ]
    if not pairs:
        raise InputError(
            f"The sinogram has shape {describe_shape(shape)}, but it needs an axis for the "
            f"{views:,} angles, and one for {_NARROWEST} detectors or more. Give one angle for "
            "each view."
        )

    def unevenness(pair: tuple[int, int]) -> float:
        sums = sinogram.sum(pair[1], np.float64, keepdims=True)
        share = sums.var(pair[0]).mean() / (np.square(sums).mean() or 1)
        return share + 1e-6 if pair == pairs[0] else 2 * (share + 1e-6)

    return np.moveaxis(sinogram, min(pairs, key=unevenness), (-2, -1))


def _check_logarithm(sinogram: np.ndarray) -> None:
    ends, brightest = np.median(sinogram[:, [0, -1]], 0), np.quantile(sinogram, 0.9)
    if sinogram.min() >= 0 and ends.min() > 0.9 * brightest > sinogram.mean(0).min():
        raise InputError(
            "The sinogram is brightest at the detector's ends, so it holds intensities, not line "
            "integrals. Give -log((data - dark) / (white - dark))."
        )


def find_centre(sinogram: np.ndarray, degrees: np.ndarray) -> float:
    """The detector under the axis of rotation: the middle one, unless the views show another.

    >>> degrees = np.arange(0, 180, 10)
    >>> places = 12.5 + 4 * np.cos(np.deg2rad(degrees))
    >>> round(find_centre(np.exp(-((np.arange(32) - places[:, None]) ** 2) / 4), degrees), 2)
    12.5
    """
    width = sinogram.shape[1]
    edge = max(width // 64, 1)
    ends = np.stack([sinogram[:, :edge].mean(1), sinogram[:, -edge:].mean(1)], 1)
    level = np.median(ends)
    is_whole = np.quantile(abs(ends - level), 0.9) < _AIR * (sinogram.max() - level)
    if is_whole and abs(level) < 4 * _AIR * sinogram.max():
        centre, doubt = _from_masses(sinogram - ends.mean(0).min(), degrees)
    else:
        centre, doubt = _from_opposites(sinogram, degrees)
    return centre if abs(centre - width // 2) > doubt and 0 <= centre <= width - 1 else width // 2


def _from_masses(shadows: np.ndarray, degrees: np.ndarray) -> tuple[float, float]:
    """A whole shadow's centre of mass swings about the axis as a sinusoid."""
    masses = shadows @ np.arange(shadows.shape[1]) / shadows.sum(1)
    radians = np.deg2rad(degrees)
    waves = np.stack([np.ones_like(radians), np.cos(radians), np.sin(radians)], 1)
    weights = np.linalg.pinv(waves)
    scatter = (
        np.linalg.norm(masses - waves @ (weights @ masses)) / max(len(masses) - 3, 1e-9) ** 0.5
    )
    return float(weights[0] @ masses), 0.1 + 3 * float(scatter * np.linalg.norm(weights[0]))


def _from_opposites(sinogram: np.ndarray, degrees: np.ndarray) -> tuple[float, float]:
    """Views half a turn apart are mirror images about the axis, even of a part of the object."""
    order = np.argsort(degrees)
    degrees, sinogram, width = degrees[order] - degrees.min(), sinogram[order], sinogram.shape[1]
    last = int(abs(degrees - 180).argmin())
    gap = 180 - degrees[last]
    if abs(gap) > 20:
        warnings.warn(
            "The shadow reaches the detector's ends and no two views are opposite, so the axis of "
            "rotation cannot be found. If it is not in the middle, give --centre.",
            stacklevel=2,
        )
        return width // 2, 0.0
    # Each view is carried on to the middle of the gap between them.
    first, opposite = (
        sinogram[k] + (sinogram[k] - sinogram[near]) * min(gap / 2 / (step or math.inf), 1)
        for k, near, step in (
            (0, 1, degrees[1]),
            (last, last - 1, degrees[last] - degrees[last - 1]),
        )
    )
    # Entry k compares first[j] with opposite[k - j], as an axis at k / 2 asks.
    overlap, squares, products = (
        scipy.signal.convolve(a, b)
        for a, b in (
            (np.ones(width),) * 2,
            (first**2 + opposite**2, np.ones(width)),
            (first, opposite),
        )
    )
    misfits = np.where(overlap > width / 3, (squares - 2 * products) / overlap, np.inf)
    best = int(misfits.argmin())
    # Features that move in the gap can feign a small offset, which so needs more proof.
    is_small = abs(best / 2 - width // 2) < width / 2 * abs(math.radians(gap))
    is_clear = misfits[2 * (width // 2)] > (8 if is_small else 2) * misfits[best]
    return best / 2, 0.0 if is_clear else math.inf
