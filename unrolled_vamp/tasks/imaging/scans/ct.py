"""From a sinogram to one problem for each slice, with the axis of rotation found from the views."""

import itertools
import logging
import math
import warnings

import numpy as np
import scipy.signal

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays.variables import describe_shape
from unrolled_vamp.io.conventions import SINOGRAM, Axes
from unrolled_vamp.tasks.imaging.operators.radon import Radon
from unrolled_vamp.tasks.imaging.scans.pieces import Piece, Scan, count_of, single_precision

_FEWEST_DETECTORS = 8
# A projection lies wholly on the detector if its ends stay below this share of its peak. The value
# was chosen by experiment.
_AIR = 0.05


def ct_scan(
    sinogram: np.ndarray, axes: Axes, angles: np.ndarray, centre: float | None = None
) -> Scan:
    """The scan for line integrals, with one of ``angles`` for each view.

    Each picture is as wide as the detector, and has the axis of rotation at [W // 2, W // 2].
    """
    if np.iscomplexobj(sinogram) or np.iscomplexobj(angles):
        raise InputError("A sinogram and its angles must be real, but complex numbers were given.")
    degrees = _degrees(angles)
    _check_axes(sinogram, axes, len(degrees))
    stack = axes.arrange(sinogram, SINOGRAM)
    slices, width = stack.shape[:-2], stack.shape[-1]
    mean = stack.mean(tuple(range(len(slices))), np.float64)  # The mean slice's sinogram.
    _check_line_integrals(mean)
    centre = find_centre(mean, degrees) if centre is None else centre
    radon, count = Radon((width, width), degrees, centre, pixels="means"), math.prod(slices)
    pieces = (Piece(index, single_precision(stack[index]), radon) for index in np.ndindex(slices))
    text = (
        f"{count_of(count, 'slice')} of {len(degrees):,} views by {width:,} detectors, with the "
        f"axis of rotation at detector {centre:.1f}"
    )
    return Scan(slices, (width, width), False, count, pieces, text)


def _degrees(angles: np.ndarray) -> np.ndarray:
    """The angles in degrees. If they span at most 2π, they are radians, and a note says so."""
    if angles.size < 2 or angles.size != max(angles.shape):
        raise InputError(
            f"The angles have shape {describe_shape(angles.shape)}, but they must be one row or "
            "one column, with an angle for each view."
        )
    angles = angles.ravel().astype(float)
    if np.ptp(angles) < 2.01 * math.pi and abs(angles).max() < 4 * math.pi:
        logging.getLogger(__name__).info(
            "The angles span only %.3g, so they are read as radians.", np.ptp(angles)
        )
        return np.rad2deg(angles)
    return angles


def _check_axes(sinogram: np.ndarray, axes: Axes, views: int) -> None:
    """Refuse axes of the wrong lengths, and doubt them if another pair fits the data far better.

    Every view of an object has the same sum over the detectors, which tells the pairs apart.
    """
    misfits = {}
    for angle, detector in itertools.permutations(range(sinogram.ndim), 2):
        if axes.shape[angle] == views and axes.shape[detector] >= _FEWEST_DETECTORS:
            sums = sinogram.sum(detector, np.float64, keepdims=True)
            misfits[angle, detector] = sums.var(angle).mean() / (np.square(sums).mean() or 1) + 1e-6
    if not misfits:
        raise InputError(
            f"The sinogram has shape {describe_shape(axes.shape)}, but it needs an axis for the "
            f"{views:,} angles, and one for {_FEWEST_DETECTORS} detectors or more. Give one angle "
            "for each view."
        )
    named, best = tuple(axes.positions(SINOGRAM)[-2:]), min(misfits, key=misfits.__getitem__)
    roles = dict(zip(best, SINOGRAM, strict=True))
    likely = axes.spell([roles.get(axis, "slice") for axis in range(sinogram.ndim)])
    if named not in misfits:
        raise InputError(
            f"{axes}, but there are {views:,} angles, and {_FEWEST_DETECTORS} detectors or more "
            f"are needed. Try --axes {likely}."
        )
    # An object wider than the detector has uneven sums too, so a close rival proves nothing.
    if misfits[named] > 10 * misfits[best]:
        axes.doubt(
            f"its views add up to different sums, whereas under --axes {likely} they agree. "
            f"Give that, or --axes {axes.spell(axes.names)} to keep this reading."
        )


def _check_line_integrals(sinogram: np.ndarray) -> None:
    """Refuse intensities: an object makes the detector's middle darker than both of its ends."""
    profile = np.median(sinogram, 0)
    ends, middle = profile[[0, -1]].min(), profile[len(profile) // 4 : -len(profile) // 4]
    if sinogram.min() >= 0 and ends > max(middle.mean(), 1.1 * middle.min()):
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
    air = np.median(ends)
    is_whole = np.quantile(abs(ends - air), 0.9) < _AIR * (sinogram.max() - air)
    if is_whole and abs(air) < 4 * _AIR * sinogram.max():
        centre, margin = _from_centres_of_mass(sinogram - ends.mean(0).min(), degrees)
    else:
        centre, margin = _from_opposite_views(sinogram, degrees)
    return centre if abs(centre - width // 2) > margin and 0 <= centre <= width - 1 else width // 2


def _from_centres_of_mass(views: np.ndarray, degrees: np.ndarray) -> tuple[float, float]:
    """The axis and its margin of error, where every view holds the whole object.

    A view's centre of mass is then c + a cos θ + b sin θ, and least squares gives the axis c.
    """
    centres, radians = views @ np.arange(views.shape[1]) / views.sum(1), np.deg2rad(degrees)
    design = np.stack([np.ones_like(radians), np.cos(radians), np.sin(radians)], 1)
    inverse = np.linalg.pinv(design)
    residual = centres - design @ (inverse @ centres)
    deviation = np.linalg.norm(residual) / max(len(centres) - 3, 1e-9) ** 0.5
    # The margin is three standard errors, and a tenth of a detector for the discretization.
    return float(inverse[0] @ centres), 0.1 + 3 * float(deviation * np.linalg.norm(inverse[0]))


def _from_opposite_views(sinogram: np.ndarray, degrees: np.ndarray) -> tuple[float, float]:
    """The axis and its margin of error, which is 0 or infinite, for an object of any width.

    Two views half a turn apart are mirror images about the axis.
    """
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
    # The two views miss half a turn by the gap, so each is extrapolated over half of it.
    first, opposite = (
        sinogram[k] + (sinogram[k] - sinogram[near]) * min(gap / 2 / (step or math.inf), 1)
        for k, near, step in (
            (0, 1, degrees[1]),
            (last, last - 1, degrees[last] - degrees[last - 1]),
        )
    )
    # Misfit k is the mean of (first[j] − opposite[k − j])², which is least for an axis at k / 2.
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
    # Features that move during the gap can look like a small offset of the axis, so a small offset
    # must beat the middle by a larger factor. Both factors were chosen by experiment.
    is_small = abs(best / 2 - width // 2) < width / 2 * abs(math.radians(gap))
    is_clear = misfits[2 * (width // 2)] > (8 if is_small else 2) * misfits[best]
    return best / 2, 0.0 if is_clear else math.inf
