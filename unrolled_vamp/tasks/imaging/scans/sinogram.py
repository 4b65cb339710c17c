"""From one slice's raw views to line integrals, with a weight for each ray."""

from typing import NamedTuple

import numpy as np
import scipy.ndimage
import scipy.special

# A ray counts as passing through air if it reads less than this share of the peak. The value was
# chosen by experiment.
AIR = 0.05
# A detector is faulty if it stands out by this share of the peak, and by these multiples of the
# second differences near it: with a steady offset, or in any way. The values were chosen on
# simulated discs, so that the edges of objects do not count.
_LEAST_FAULT, _STEADY_FACTOR, _ERRATIC_FACTOR = 0.005, 2, 2
_WINDOW = 7  # A median over this many detectors ignores three faulty ones in a row.


class Views(NamedTuple):
    """One slice's sinogram. Where a weight is 0, the integral is interpolated from its view."""

    integrals: np.ndarray
    weights: np.ndarray
    air: float
    """What the air read, which has been subtracted."""


@np.errstate(divide="ignore", invalid="ignore")  # What is not finite gets the weight 0.
def prepare_views(
    values: np.ndarray, white: np.ndarray | None, dark: np.ndarray, centre: float | None
) -> Views:
    """Clean a sinogram of counts, or of line integrals if there is no ``white``.

    The line integral from a count n has the variance 1/n. Its weight is the count that its
    neighbours suggest, because its own count would favour the rays whose noise is positive.
    """
    values, dark = values.astype(float), dark.astype(float)
    if white is not None:
        beam = np.where(white > dark, white - dark, np.nan)
        photon = _photon(values - dark, beam)
        # Half a photon removes the logarithm's bias to second order, and keeps a count of 0 finite.
        values = np.log(beam / ((values - dark).clip(0) + photon / 2))
    is_sound = np.isfinite(values)
    is_sound &= ~_faulty_detectors(_mended(values, is_sound), centre)
    integrals, weights = _mended(values, is_sound), is_sound.astype(float)
    if white is not None:
        nearby = scipy.ndimage.convolve1d(integrals, np.array([1, 1, 0, 1, 1]) / 4)
        weights = np.where(is_sound, beam * np.exp(-nearby), 0)
    air = _air_level(integrals)
    return Views(
        integrals - air, weights / (weights[is_sound].mean() if is_sound.any() else 1), air
    )


def _photon(counts: np.ndarray, beam: np.ndarray) -> float:
    """What one photon adds to counts in any unit: the ratio of their variance to their mean."""
    shares = counts.clip(0) / beam
    sums = shares[:, :-2] + 4 * shares[:, 1:-1] + shares[:, 2:]
    ratios = np.diff(shares, 2) ** 2 * beam[:, 1:-1] / np.where(sums > 0, sums, np.nan)
    # Each ratio is the photon times a χ² variable, whose median this divides out.
    return max(np.nanmedian(ratios) / scipy.special.chdtri(1, 0.5), 1e-9 * np.nanmean(beam))


def _mended(sinogram: np.ndarray, is_sound: np.ndarray) -> np.ndarray:
    """The sinogram, with the other entries interpolated from the sound ones of their view."""
    places, mended = np.arange(sinogram.shape[1]), np.where(is_sound, sinogram, 0)
    for view, sound in zip(mended, is_sound, strict=True):
        if sound.any():
            view[:] = np.interp(places, places[sound], view[sound])
    return mended


def _faulty_detectors(sinogram: np.ndarray, centre: float | None) -> np.ndarray:
    """Which detectors stand out from their neighbours in view after view.

    The residual of a reconstruction cannot show them, since a ring in the picture explains each.
    Where the axis is known, a shadow that has a mirror image about it is kept as a thin tube's.
    """

    def limit(factor: float, views: np.ndarray) -> np.ndarray:
        bends = np.pad(abs(np.diff(views, 2)).mean(0), 1, "edge")
        return least + factor * scipy.ndimage.median_filter(bends, 3 * _WINDOW, mode="mirror")

    least, excess = _LEAST_FAULT * np.ptp(np.quantile(sinogram, [0.01, 0.99])), _excess(sinogram)
    excess[:, np.r_[:4, -4:0]] /= 3  # With few neighbours on one side, sound ends stand out too.
    offsets, sizes = np.median(excess, 0), abs(excess).mean(0)
    steady = abs(offsets) - np.median(abs(excess - offsets), 0)
    is_faulty = steady > limit(_STEADY_FACTOR, sinogram.mean(0, keepdims=True))
    is_faulty |= sizes > limit(_ERRATIC_FACTOR, sinogram)
    if centre is not None:
        places = np.arange(len(offsets))
        shadows = scipy.ndimage.maximum_filter1d(offsets, 3)
        mirrored = np.interp(2 * centre - places, places, shadows, left=0, right=0)
        is_faulty &= (offsets < sizes / 2) | (mirrored < offsets / 2)
    return is_faulty


def _excess(sinogram: np.ndarray) -> np.ndarray:
    """How far each entry lies above the median of its neighbours in the view."""

    def less_median(values: np.ndarray) -> np.ndarray:
        return values - scipy.ndimage.median_filter(values, (1, _WINDOW), mode="mirror")

    # On a slope a fault would shift its neighbours' medians, so the slope is removed first.
    return less_median(np.pad(less_median(np.diff(sinogram)), ((0, 0), (1, 0))).cumsum(1))


def end_readings(sinogram: np.ndarray, inset: int = 0) -> np.ndarray:
    """Each view's mean over the outermost 64th of the detector at both ends, shaped (views, 2).

    With an ``inset``, the mean is taken that many such parts further in.
    """
    edge = max(sinogram.shape[1] // 64, 1)
    part = slice(inset * edge, (inset + 1) * edge)
    return np.stack([sinogram[:, part].mean(1), sinogram[:, ::-1][:, part].mean(1)], 1)


def end_shadows(sinogram: np.ndarray) -> np.ndarray:
    """How much of the peak each end of the detector reads, in the views where it reads most.

    A true shadow is also there a little further in, which noise seldom is.
    """
    readings = np.minimum(end_readings(sinogram), end_readings(sinogram, 1))
    return np.quantile(readings, 0.9, axis=0) / abs(np.quantile(sinogram, 0.99)).clip(1e-30)


def _air_level(sinogram: np.ndarray) -> float:
    """What the air reads, or 0 if the object covers both ends of the detector.

    An end sees air if nothing reads less, and if its readings do not rise inwards. A level
    within the scatter from one detector to the next counts as 0.
    """
    outer, inner, profile = end_readings(sinogram), end_readings(sinogram, 2), sinogram.mean(0)
    levels, rises = np.median(outer, 0), abs(np.median(inner - outer, 0))
    is_air = np.maximum(levels - profile.min(), rises) < AIR / 2 * np.ptp(profile)
    scatter = np.median(abs(np.diff(profile, 2)))
    is_air |= np.ptp(profile) < 5 * scatter  # The slice is empty: this is 8 standard deviations.
    air = float(levels[is_air].mean()) if is_air.any() else 0.0
    return air if abs(air) > scatter else 0.0
