"""From one slice's raw views to line integrals, with a weight for each ray."""

from typing import NamedTuple

import numpy as np
import scipy.ndimage
import scipy.special
import scipy.stats

# A ray counts as passing through air if it reads less than this share of the peak. The value was
# chosen by experiment.
AIR = 0.05
# A detector is faulty if it stands out by this share of the peak, and by these multiples of the
# second differences near it: with a steady offset, or in any way. The values were chosen on
# simulated discs, so that the edges of objects do not count.
_LEAST_FAULT, _STEADY_FACTOR, _ERRATIC_FACTOR = 0.005, 2, 2
_WINDOW = 7  # A median over this many detectors ignores three faulty ones in a row.
_NEIGHBOURS = [[1, 1, 0, 1, 1]]
# A ray with under this share of its neighbours' weight adds more noise to a mean than 50 of them.
_FAINT = 0.02


class Views(NamedTuple):
    """One slice's sinogram. A ray that is not sound is interpolated from its neighbours."""

    integrals: np.ndarray
    weights: np.ndarray
    is_sound: np.ndarray
    is_clear: np.ndarray
    """Whether a ray is sound, and was not given so low a weight that it would spoil a mean."""
    air: float
    """What the air read, which has been subtracted."""


@np.errstate(divide="ignore", invalid="ignore")  # What is not finite gets the weight 0.
def prepare_views(
    values: np.ndarray,
    white: np.ndarray | None,
    dark: np.ndarray,
    centre: float | None,
    given: np.ndarray,
) -> Views:
    """Clean a sinogram of counts, or of line integrals if there is no ``white``.

    The line integral from a count n has the variance 1/n. Its weight is the count that its
    neighbours suggest, because its own count would favour the rays whose noise is positive.
    These weights have the mean 1, and are multiplied by the ``given`` ones.
    """
    values, dark, given = (each.astype(float) for each in (values, dark, given))
    values[given == 0] = np.nan
    if white is not None:
        beam = np.where(white > dark, white - dark, np.nan)
        photon = _photon(values - dark, beam)
        # Half a photon removes the logarithm's bias to second order, and keeps a count of 0 finite.
        values = np.log(beam / ((values - dark).clip(0) + photon / 2))
    # Weights that fall smoothly inside the object, as those from counts do, make no ray faint.
    usual = scipy.ndimage.median_filter(given, (1, _WINDOW))
    is_faint = (given < _FAINT * usual) | (given.max(1, keepdims=True) < _FAINT * given.mean())
    is_clear = np.isfinite(values) & ~is_faint
    works = ~_faulty_detectors(mended(values, is_clear), centre)
    is_sound, is_clear = np.isfinite(values) & works, is_clear & works
    integrals, weights = mended(values, is_clear), np.ones(values.shape)
    if white is not None:
        # The median of the four neighbours keeps a spike out of their weights.
        middle = [scipy.ndimage.rank_filter(integrals, k, footprint=_NEIGHBOURS) for k in (1, 2)]
        weights = beam * np.exp(-np.mean(middle, 0))
    weights = mended(given * weights / weights[is_sound].sum() * is_sound.sum(), is_sound)
    weights *= np.where(is_sound, 1, _trust_in_interpolation(integrals, is_sound.any(0)))
    air = _air_level(integrals)
    return Views(np.where(is_sound, values, integrals) - air, weights, is_sound, is_clear, air)


def _trust_in_interpolation(sinogram: np.ndarray, works: np.ndarray) -> np.ndarray:
    """A factor on the weights of the detectors that do not work, or 0 where the gap is too wide.

    Beam hardening and scatter make the views' sums differ. Under the weight 0, a fit would put the
    differences into the missing rays, and draw a bright arc for each detector. So an interpolated
    ray has the factor σ²/(σ² + e²), for the noise σ that the sums show and its own error e.
    """
    noise = scipy.stats.median_abs_deviation(sinogram.sum(1), scale="normal") ** 2 / len(works)
    # A line that bridges a bend is off by a third of the second differences at its ends.
    errors = scipy.ndimage.maximum_filter1d(abs(scipy.ndimage.convolve1d(sinogram, [1, -2, 1])), 3)
    is_bridged = scipy.ndimage.binary_closing(works, np.ones(_WINDOW // 2 + 1)) & ~works
    return is_bridged * np.nan_to_num(noise / (noise + (errors / 3) ** 2))


def _photon(counts: np.ndarray, beam: np.ndarray) -> float:
    """What one photon adds to counts in any unit: the ratio of their variance to their mean."""
    shares = counts.clip(0) / beam
    sums = shares[:, :-2] + 4 * shares[:, 1:-1] + shares[:, 2:]
    ratios = np.diff(shares, 2) ** 2 * beam[:, 1:-1] / np.where(sums > 0, sums, np.nan)
    # Each ratio is the photon times a χ² variable, whose median this divides out.
    return max(np.nanmedian(ratios) / scipy.special.chdtri(1, 0.5), 1e-9 * np.nanmean(beam))


def mended(sinogram: np.ndarray, is_sound: np.ndarray) -> np.ndarray:
    """The sinogram, with the other entries interpolated along their view, or else between views."""
    result = np.where(is_sound, sinogram, np.nan)
    for line in (*result, *result.T):
        places, is_known = np.arange(len(line)), ~np.isnan(line)
        if is_known.any():
            line[:] = np.interp(places, places[is_known], line[is_known])
    return np.nan_to_num(result)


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

    A true shadow is also there a little further in, and exceeds the scatter between the two places.
    """
    outer, inner = end_readings(sinogram), end_readings(sinogram, 1)
    readings = np.minimum(outer, inner) - np.median(abs(outer - inner), 0)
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
