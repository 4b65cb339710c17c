"""The axis of rotation and the beam's shape, found from a sinogram in which air reads 0."""

import math
import warnings

import numpy as np
import scipy.interpolate
import scipy.signal

from unrolled_vamp.tasks.imaging.scans.sinogram import AIR, end_shadows

_LEAST_OVERLAP = 8  # Fewer detectors of two opposite views can agree by chance.
# A fan must explain this share of what is inconsistent in the views' first few moments. Over a
# shorter arc than this, beam hardening can pass for a fan. The numbers were chosen on simulations.
_FAN_SHARE, _MOMENTS, _LEAST_ARC = 0.3, 8, 100


def find_centre(sinogram: np.ndarray, degrees: np.ndarray, is_fan: bool = False) -> float:
    """The detector under the axis of rotation: the middle one, unless the views show another.

    >>> degrees = np.arange(0, 180, 10)
    >>> places = 12.5 + 4 * np.cos(np.deg2rad(degrees))
    >>> round(find_centre(np.exp(-((np.arange(32) - places[:, None]) ** 2) / 4), degrees), 2)
    12.5
    """
    width = sinogram.shape[1]
    if end_shadows(sinogram).max() < AIR:
        # A fan adds a second harmonic, which a short arc cannot tell from an offset of the axis.
        harmonics = 2 if is_fan and np.ptp(degrees) > 150 else 1
        centre, margin = _from_centres_of_mass(sinogram, degrees, harmonics)
    else:
        centre, margin = _from_opposite_views(sinogram, degrees)
    return centre if abs(centre - width // 2) > margin and 0 <= centre <= width - 1 else width // 2


def _from_centres_of_mass(
    views: np.ndarray, degrees: np.ndarray, harmonics: int
) -> tuple[float, float]:
    """The axis and its margin of error, where every view holds the whole object.

    A view's centre of mass is then c + a cos θ + b sin θ, and least squares gives the axis c.
    """
    centres = views @ np.arange(views.shape[1]) / views.sum(1)
    phases = np.outer(np.deg2rad(degrees), np.arange(1, harmonics + 1))
    design = np.c_[np.ones(len(views)), np.cos(phases), np.sin(phases)]
    inverse = np.linalg.pinv(design)
    residual = centres - design @ (inverse @ centres)
    deviation = np.linalg.norm(residual) / max(len(centres) - len(inverse), 1e-9) ** 0.5
    # The margin is three standard errors, and a tenth of a detector for the discretization.
    return float(inverse[0] @ centres), 0.1 + 3 * float(deviation * np.linalg.norm(inverse[0]))


def _from_opposite_views(sinogram: np.ndarray, degrees: np.ndarray) -> tuple[float, float]:
    """The axis and its margin of error, which is 0 or infinite, for an object of any width.

    Two views half a turn apart are mirror images about the axis, where they overlap.
    """
    degrees, order = np.unique(degrees - degrees.min(), return_index=True)
    gap, width = max(180 - degrees[-1], 0), sinogram.shape[1]
    if gap > 20:
        warnings.warn(
            "The shadow reaches the detector's ends and no two views are opposite, so the axis of "
            "rotation cannot be found. If it is not in the middle, give --centre.",
            stacklevel=2,
        )
        return width // 2, 0.0
    # If the views miss half a turn by a gap, the first and the last are extrapolated over half of
    # it, but by no more than one step.
    starts = degrees[degrees + 180 <= degrees[-1] + gap] - gap / 2
    view_at = scipy.interpolate.make_interp_spline(degrees, sinogram[order], k=1)
    first, opposite = (
        view_at(angles.clip(-degrees[1], 2 * degrees[-1] - degrees[-2]))
        for angles in (starts, starts + 180)
    )
    # Entry k sums over the pairs (first[j], opposite[k − j]), which agree for an axis at k / 2.
    ones = np.ones_like(first)
    count, sums, squares, products = (
        scipy.signal.fftconvolve(a, b, axes=1).sum(0)
        for a, b in (
            (ones, ones),
            (first + opposite, ones),
            (first**2 + opposite**2, ones),
            (first, opposite),
        )
    )
    # Air matches air wherever the axis is, so a misfit counts against the overlap's own variance.
    spread = squares - sums**2 / (2 * count) + 1e-9 * squares.max()
    misfits = 1 - (2 * products - sums**2 / (2 * count)) / spread
    # Only many pairs of views, as from a full turn, can show an axis near the detector's end.
    misfits[count < max(width / 3, _LEAST_OVERLAP * len(starts)) - 0.5] = np.inf
    best = int(misfits.argmin())
    # Features that move during the gap can look like a small offset of the axis, so a small offset
    # must beat the middle by a larger factor. Both factors were chosen by experiment.
    is_small = abs(best / 2 - width // 2) < width / 2 * math.radians(gap)
    is_clear = misfits[2 * (width // 2)] > (8 if is_small else 2) * misfits[best]
    return best / 2, 0.0 if is_clear else math.inf


def find_fan(sinogram: np.ndarray, degrees: np.ndarray, centre: float) -> float | None:
    """Roughly the distance of a fan's source, if the views clearly show one.

    It is negative if the scan turns the other way. In a parallel beam, a view's k-th moment M_k
    holds only the harmonics k, k − 2, ... of the angle (Helgason and Ludwig). To first order, a fan
    adds −M′ₖ₊₁/d. So the other harmonics are regressed on that, and on the flaws of real scans.
    """
    radians, width = np.deg2rad(degrees)[:, None], sinogram.shape[1]
    if (
        len(degrees) < _MOMENTS
        or np.ptp(degrees) < _LEAST_ARC
        or end_shadows(sinogram).max() >= AIR
    ):
        return None
    u, misfits = np.arange(width) - centre, []
    for k in range(min(_MOMENTS, len(degrees) // 3)):
        power = np.polynomial.Legendre.basis(k, [-abs(u).max(), abs(u).max()])
        own, next_ones = np.arange(-k, k + 1, 2), np.arange(-k - 1, k + 2, 2)
        waves = np.exp(1j * next_ones * radians)
        slope = 1j * next_ones * waves @ np.linalg.lstsq(waves, sinogram @ (u * power(u)))[0]
        # The flaws are a wrong axis, beam hardening, and a source that drifts.
        flaws = sinogram @ power.deriv()(u), sinogram**2 @ power(u), radians * power(u).sum()
        terms, waves = np.c_[sinogram @ power(u), -slope, *flaws], np.exp(1j * own * radians)
        misfits.append((terms - waves @ np.linalg.lstsq(waves, terms)[0]).real)
    seen, others = np.split(np.concatenate(misfits), [2], axis=1)
    misfit, fan = (seen - others @ np.linalg.lstsq(others, seen)[0]).T
    # The fit must also be five standard errors from 0, and move the rim by over a pixel. A source
    # that is nearer than 0.9 widths would give a fan wider than any scanner's.
    least = max(_FAN_SHARE, 25 / len(fan)) * (misfit @ misfit) * (fan @ fan)
    distance = float(fan @ fan / (misfit @ fan)) if (misfit @ fan) ** 2 > least else 0
    return distance if 0.9 * width < abs(distance) < width**2 / 8 else None
