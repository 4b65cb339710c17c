"""Checks that refuse k-space which would give a wrong picture. None of them changes the data."""

import numpy as np
from torch import Tensor, linalg
from torch.nn import functional

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import abs2, to_double
from unrolled_vamp.io.conventions import KSPACE, Axes
from unrolled_vamp.tasks.imaging.operators.calibration import (
    SMALLEST_CENTRE,
    check_shift,
    is_in_corners,
    low_resolution,
    sampled_centre,
    strongest_sample,
)
from unrolled_vamp.tasks.imaging.scans.pieces import single_precision

# A linear phase moves the peak of k-space. It is looked for this many samples about the middle.
_FARTHEST_ECHO = 16
# The thresholds below were chosen by experiment, on simulated scans and two real ones.
# Along an axis of frequencies, the peak has this many times the energy of any outer sample.
_LEAST_PEAK_RATIO = 10
# The local misfit of `_are_coils` as a share of the global one. Coils give about 0.02.
_MOST_LOCAL_MISFIT = 0.1
# A scan's own maps leave under 0.04 of its centre unexplained, and rotated maps over 0.25.
_MOST_UNEXPLAINED = 0.15


def check_axes(kspace: np.ndarray, axes: Axes) -> None:
    """Doubt the names unless y and x alone are frequencies, and the coils behave as coils."""
    names = ["slice" if name == "z" else name for name in axes.names]
    plane = [axis for axis in range(kspace.ndim) if _holds_frequencies(kspace, axis)]
    likely = _likely_names(kspace, names, plane) if len(plane) == 2 else names
    if len(plane) > 2 or "z" in axes.names:
        axes.doubt(
            "it is a volume's: three axes are frequencies, and 3-D MRI is not supported. Make "
            "slices by an inverse FFT along the readout, as `bart fft -iu 1` does, and call that "
            f"axis slice in --axes. If it is no volume, give --axes {axes.spell(likely)}."
        )
    elif len(plane) < 2:
        axes.doubt(
            "its energy does not peak in the middle of two axes, as Cartesian k-space's does. "
            "Radial spokes and other trajectories are not supported, and pictures need an FFT "
            f"first. If it is centred Cartesian k-space, give --axes {axes.spell(names)}."
        )
    elif likely != names:
        axes.doubt(
            f"its frequencies and coils seem to lie as in --axes {axes.spell(likely)}. Give "
            f"that, or --axes {axes.spell(names)} to keep this reading."
        )


def _holds_frequencies(kspace: np.ndarray, axis: int) -> bool:
    """Whether the energy along an axis peaks near its middle, as a picture's spectrum does.

    Slices through a small object peak there too. But their Fourier transform has a sharper peak
    still, whereas that of a spectrum is a picture, which is flatter.
    """
    length = kspace.shape[axis]
    # The lines through the peak have the most signal, and are little to read from a mapped file.
    starts = [max(n // 2 - _FARTHEST_ECHO, 0) for n in kspace.shape]
    middle = abs(kspace[*(slice(start, start + 2 * _FARTHEST_ECHO + 1) for start in starts)])
    peak = np.add(starts, np.unravel_index(middle.argmax(), middle.shape))
    block = [slice(max(place - 4, 0), place + 4) for place in peak]
    block[axis] = slice(None)
    lines = np.moveaxis(kspace[*block], axis, 0).reshape(length, -1).astype(complex)
    energy, transformed = (
        np.square(abs(part)).sum(1) for part in (lines, np.fft.fft(lines, axis=0, norm="ortho"))
    )
    centre = np.clip(peak[axis], length // 4, 3 * length // 4)
    is_outer = abs(np.arange(length) - centre) >= length / 4
    rival = max(_LEAST_PEAK_RATIO * energy[is_outer].max(initial=0), transformed.max())
    return length > 5 and energy.max() > rival  # Of fewer coils, one may dominate by chance.


def _likely_names(kspace: np.ndarray, names: list[str], plane: list[int]) -> list[str]:
    """The names that the data suggest, where ``plane`` holds the two axes of frequencies."""
    named = [names[axis] for axis in plane]
    roles = dict(zip(plane, named if set(named) == {"y", "x"} else "yx", strict=True))
    without_coils = [roles.get(axis, "slice") for axis in range(kspace.ndim)]
    others = [axis for axis, length in enumerate(kspace.shape) if length > 1 and axis not in plane]
    # Names that agree on the plane and claim no coils are taken at their word.
    for coil in sorted(others, key=lambda a: names[a] != "coil") if without_coils != names else ():
        trial = [*without_coils[:coil], "coil", *without_coils[coil + 1 :]]
        stack = Axes(trial, kspace.shape).arrange(kspace, KSPACE)
        if _are_coils(single_precision(stack[*(n // 2 for n in stack.shape[:-3])])):
            return trial
    return without_coils


def _are_coils(y: Tensor) -> bool:
    """Whether y, (count, H, W), could be one slice as several coils see it.

    Coils share their sampling pattern, and their pictures are nearly proportional within each
    small region but not over the whole. Slices differ within small regions too.
    """
    sampled = y[y.flatten(1).any(1)] != 0
    if (sampled != sampled.any(0)).sum() > 0.3 * sampled.sum():
        return False
    if not _has_centre(y):
        return True
    pictures, (rows, columns) = low_resolution(to_double(y)), (max(n // 16, 2) for n in y.shape[1:])
    regions = pictures.unfold(1, rows, rows).unfold(2, columns, columns).flatten(3).movedim(0, 2)
    # The misfit is the share of the energy that lies outside the first principal component.
    powers = (linalg.svdvals(matrix).square() for matrix in (regions, pictures.flatten(1)))
    local, whole = (float(power[..., 1:].sum() / power.sum()) for power in powers)
    # Pictures that are proportional over the whole lose nothing by being merged.
    return whole < 1e-3 or local + 1e-3 < _MOST_LOCAL_MISFIT * (whole + 1e-3)


def _has_centre(y: Tensor) -> bool:
    return all(part.stop - part.start >= SMALLEST_CENTRE for part in sampled_centre(y))


def check_centre(y: Tensor) -> None:
    """Refuse a slice, (coils, H, W), whose centre is not in the middle or was not sampled."""
    check_shift(y)
    if not y[:, *(slice(max(n // 2 - 2, 0), n // 2 + 3) for n in y.shape[1:])].any():
        raise InputError(
            "The centre of k-space was not sampled, so the picture's brightness and contrast are "
            "unknown. Add the calibration lines, if the scanner stored them apart."
        )


def check_pictures(y: Tensor, maps: Tensor) -> None:
    """Refuse a slice whose low-resolution pictures are shifted, or do not fit the sets of maps."""
    if not _has_centre(y):
        return
    peak = strongest_sample(y)
    if not all(s.start <= n < s.stop for n, s in zip(peak, sampled_centre(y), strict=True)):
        raise InputError(
            f"The echo peaks at {list(peak)}, outside the fully sampled centre of k-space, so the "
            "strongest samples are missing. Are the lines in their right places?"
        )
    pictures = low_resolution(y / y.abs().max())
    if is_in_corners(pictures, times=100):
        raise InputError(
            "The object lies in the picture's corners, so a shift is missing. The k-space must be "
            "fftshift(fft2(ifftshift(x))): negate every other row and every other column."
        )
    combined = (functional.normalize(maps, dim=1, eps=1e-30).conj() * pictures).sum(1)
    if (share := 1 - float(abs2(combined).sum() / abs2(pictures).sum())) > _MOST_UNEXPLAINED:
        raise InputError(
            f"The maps leave {share:.0%} of the centre of k-space unexplained. If you gave them, "
            "are they transposed, flipped, conjugated or another scan's? If you did not, the "
            "centre is too noisy to find them from, so give --maps."
        )
