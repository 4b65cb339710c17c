"""From a CT scan's counts or line integrals to one problem for each slice."""

import itertools
import logging
import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.shapes import broadcasts_to
from unrolled_vamp.evaluation.verdict import Verdict
from unrolled_vamp.io.arrays.variables import describe_shape
from unrolled_vamp.io.conventions import SINOGRAM, Axes
from unrolled_vamp.tasks.imaging.scans.geometry import find_centre, find_fan
from unrolled_vamp.tasks.imaging.scans.pieces import (
    OnDemand,
    Piece,
    Scan,
    count_of,
    single_precision,
)
from unrolled_vamp.tasks.imaging.scans.rings import RadonWithOffsets, trust_in_means
from unrolled_vamp.tasks.imaging.scans.sinogram import (
    AIR,
    Views,
    end_readings,
    end_shadows,
    mended,
    prepare_views,
)

_FEWEST_DETECTORS = 8
_SAMPLED_SLICES = 9  # What all slices share is found from this many of them.
_MOST_WIDENING = 1.6  # A wider object's outer parts end up at the rim, which is cut off anyway.
# Keeping every layer's estimate at 0 or more fills in a missing wedge of angles, but turns phase
# contrast into streaks. So without a wedge of this many degrees, only the result is clipped.
_WEDGE = 45
_ADVICE = (
    "Check the geometry: a fan beam needs --source-distance, and its angles negated if it turns "
    "the other way. Views over less than half a turn leave some edges unmeasured."
)


@np.errstate(invalid="ignore")  # NaN and infinity are missing rays.
def ct_scan(
    sinogram: np.ndarray,
    axes: Axes,
    angles: np.ndarray,
    centre: float | None = None,
    source_distance: float | None = None,
    white: np.ndarray | Literal["air"] | None = None,
    dark: np.ndarray | None = None,
    weights: np.ndarray | None = None,
) -> Scan:
    """The scan for line integrals, or for counts beside those of the open beam, ``white``.

    With "air", those are read at the detector's ends. There is one of ``angles`` for each view.
    Each picture has the axis of rotation at [W // 2, W // 2]. It is as wide as the detector, or as
    what an offset one sees in a full turn. ``weights`` are shaped as the sinogram, and multiply
    those that the counts give to the line integrals.
    """
    if any(np.iscomplexobj(np.asarray(each)) for each in (sinogram, angles, white, dark)):
        raise InputError("A sinogram and its angles must be real, but complex numbers were given.")
    degrees = _degrees(angles)
    _check_axes(sinogram, axes, len(degrees))
    stack = axes.arrange(sinogram, SINOGRAM)
    slices, width, count = stack.shape[:-2], stack.shape[-1], math.prod(stack.shape[:-2])
    sampled = list(np.ndindex(slices))[:: math.ceil(count / _SAMPLED_SLICES)]
    typical = sampled[len(sampled) // 2]
    if isinstance(white, str):
        white = np.array(np.nanmedian(end_readings(stack[typical]), 0).max())
    whites = None if white is None else _for_each_ray("white", white, axes)
    darks = _for_each_ray("dark", np.zeros(()) if dark is None else dark, axes)
    given = _for_each_ray("weights", np.ones(()) if weights is None else weights, axes)

    def views(index: tuple[int, ...]) -> Views:
        beam = None if whites is None else whites[index]
        return prepare_views(stack[index], beam, darks[index], centre, given[index])

    some = {index: views(index) for index in sampled}
    samples = np.stack([mended(each.integrals, each.is_clear) for each in some.values()])
    is_sound, air = some[typical].is_sound, some[typical].air
    if white is None:
        _check_line_integrals(samples.mean(0) + np.mean([each.air for each in some.values()]))
    if centre is None:
        centre = find_centre(samples.mean(0), degrees, source_distance is not None)
    side, shown = _picture_sides(samples.max(0), degrees, centre)
    profile = samples.mean((0, 1))
    is_signed = np.quantile(samples, 0.02) < -4 * AIR * profile.max()
    folded = np.sort(degrees % 180)
    radon = RadonWithOffsets(
        float(np.median([trust_in_means(each) for each in samples])),
        (side, side),
        degrees,
        centre,
        detectors=width,
        source_distance=source_distance,
        pixels="means",
        nonnegative=not is_signed and bool(np.diff(folded, append=folded[0] + 180).max() > _WEDGE),
    )
    middle = (slice(side // 2 - shown // 2, side // 2 - shown // 2 + shown),) * 2

    def finish(x: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        return (x if is_signed else x.relu())[middle], variance[middle]

    def piece(index: tuple[int, ...]) -> Piece:
        integrals, weights, is_sound, is_clear, _ = views(index)

        def y_from(is_kept: ArrayLike) -> Tensor:
            """The whitened views. Their means leave out spikes, which would spread to all views."""
            clear = single_precision(mended(integrals, is_clear & np.asarray(is_kept).squeeze()))
            return single_precision(integrals) + radon.whiten(clear) - clear

        y, own, filled = y_from(True), single_precision(weights), weights[~is_sound] > 0
        return Piece(index, y, radon, finish, own, interpolated=int(filled.sum()), y_from=y_from)

    faulty = np.flatnonzero(~is_sound.any(0) & given[typical].any(0))
    findings = {
        f"the axis of rotation at detector {centre:.1f}": True,
        "a parallel beam": source_distance is None,
        f"a fan beam from {source_distance} pixels away": source_distance is not None,
        f"air that reads {air:.2g}": abs(air) > AIR / 5 * profile.max(),
        f"faulty detectors ({', '.join(map(str, faulty))})": len(faulty) > 0,
        "uneven detectors, whose rings are removed": radon.trust < 0.3,
        "an object that reaches past the detector's ends": side > width,
        "negative values, which are kept": is_signed,
    }
    text = (
        f"{count_of(count, 'slice')} of {len(degrees):,} views by {width:,} detectors"
        f"{'' if white is None else ', as counts'}, with "
        f"{'; '.join(finding for finding, holds in findings.items() if holds)}"
    )
    scan = Scan(slices, (shown, shown), False, OnDemand(piece, np.ndindex(slices)), text)
    fan = find_fan(samples.mean(0), degrees, centre)
    if fan is None or (fan > 0 and source_distance):
        return scan._replace(advice=_ADVICE)
    advice = (
        f"The geometry is wrong: the views fit a fan beam from roughly {abs(fan):.0f} pixels away. "
        f"Give the scanner's --source-distance{', and negate the angles' * (fan < 0)}."
    )
    return scan._replace(advice=advice, verdict=Verdict.WRONG_OPERATOR)


def _for_each_ray(name: str, field: np.ndarray, axes: Axes) -> np.ndarray:
    """A white or dark field, arranged as the counts are.

    It has their axes, with frames to be averaged in place of the angles, or with no such axis. Or
    it is one number, or one for each detector.
    """
    *_, angle, detector = axes.positions(SINOGRAM)
    given, rank = field.shape, len(axes.shape)
    if field.ndim < 2:
        field = field.reshape([-1 if axis == detector else 1 for axis in range(rank)])
    elif field.ndim == rank - 1:
        field = np.expand_dims(field, angle)
    if field.ndim == rank and field.shape[angle] != axes.shape[angle]:
        field = field.mean(angle, keepdims=True)
    if field.ndim != rank or not broadcasts_to(field.shape, axes.shape):
        raise InputError(
            f"{axes}, but the {name} field has shape {describe_shape(given)}. It needs the same "
            "axes, with any number of frames in place of the angles."
        )
    return axes.arrange(np.broadcast_to(field, axes.shape), SINOGRAM)


def _picture_sides(sinogram: np.ndarray, degrees: np.ndarray, centre: float) -> tuple[int, int]:
    """The side of a picture that holds the whole object, and of the part that the views determine.

    A uniform disc of radius R has the shadow √(1 − s²/R²) at s, relative to its peak. So what an
    end of the detector reads tells roughly how far the object reaches past it.
    """
    width, ends = sinogram.shape[1], end_shadows(sinogram)
    if ends.max() < AIR:
        return width, width
    arms = np.array([centre, width - 1 - centre])
    widening = (1 + 2 * AIR) / np.sqrt(1 - ends.clip(0, 0.99) ** 2)
    reach = np.where(ends < AIR, 1, widening.clip(max=_MOST_WIDENING)) * arms
    is_full_turn = np.ptp(degrees) * (1 + 2 / len(degrees)) >= 360
    shown = max(width, round(2 * arms.max())) if is_full_turn else width
    return max(shown, math.ceil(2 * reach.max())), shown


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
            "integrals. Give the open beam's counts as --white FILE, or --white air to take them "
            "from the detector's ends."
        )
