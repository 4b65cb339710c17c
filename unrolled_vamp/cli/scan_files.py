"""From the options of ``reconstruct`` that name an instrument's files, to a scan."""

import logging
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.shapes import broadcasts_to
from unrolled_vamp.io.arrays import find_array, read_array, read_described, split_spec
from unrolled_vamp.io.arrays.variables import describe_shape
from unrolled_vamp.io.conventions import KSPACE, PICTURE, SINOGRAM, USUAL_NAMES, Axes, name_axes
from unrolled_vamp.io.pictures import compression_noise, is_picture, read_picture
from unrolled_vamp.networks.base import Network
from unrolled_vamp.tasks.imaging.scans.camera import patterns_scan
from unrolled_vamp.tasks.imaging.scans.ct import ct_scan
from unrolled_vamp.tasks.imaging.scans.mri import mri_scan
from unrolled_vamp.tasks.imaging.scans.photograph import Camera, photo_scan
from unrolled_vamp.tasks.imaging.scans.pieces import Scan

_MAY_HAVE_GAPS = ("mri", "blur", "noise", "readings")  # Here NaN is a missing measurement.


def read_scan(options: Mapping[str, Any], network: Network) -> Scan:
    """Read the measurements, and the other arrays that their instrument needs."""
    kind = str(options["operator"] or "readings")
    spec = _pick(options["measurements"], kind)
    if kind == "readings":
        if not re.fullmatch(r"\s*[1-9]\d*\s*[xX×,]\s*[1-9]\d*\s*", options["shape"]):
            raise InputError(
                f"--shape must be the rows and columns, as in 64x64, not {options['shape']}."
            )
        rows, columns = map(int, re.findall(r"\d+", options["shape"]))
        patterns = read_values(_file_of("matrix", options), "matrix")
        length = math.ceil(patterns.size / (rows * columns))
        y = read_values(spec, kind, length)
        weights = _read_weights(options["weights"], y.shape, length)
        return patterns_scan(y, patterns, (rows, columns), options["layout"], weights)
    y = read_values(spec, kind)
    weights = _read_weights(options["weights"], y.shape)
    order = {"mri": KSPACE, "ct": SINOGRAM}.get(kind, PICTURE)
    axes = name_axes(spec, y.shape, order, options["axes"])
    if order == PICTURE:
        return photo_scan(y, axes, _camera(spec, options), network, weights)
    if kind == "mri":
        # K-space that is picked by name may be one of several, so the file's maps may be another's.
        is_named = split_spec(options["measurements"])[1] is not None
        maps = options["maps"] if is_named else _file_of("maps", options, is_needed=False)
        y = _without_gaps(
            y if weights is None or weights.all() else np.where(weights, y, np.nan), axes
        )
        return mri_scan(y, axes, read_values(maps, "maps") if maps else None, weights)
    angles, distance = (
        read_values(_file_of("angles", options), "angles"),
        options["source_distance"],
    )
    if distance is None and (stored := _file_of("source_distance", options, is_needed=False)):
        distance = float(read_array(stored).mean())
    white, dark = _white_and_dark(spec, y, options)
    return ct_scan(y, axes, angles, options["centre"], distance, white, dark, weights)


def _read_weights(
    spec: str | None, shape: tuple[int, ...], length: int | None = None
) -> np.ndarray | None:
    """The weights in this file, broadcast to the ``shape`` in which the measurements are stored."""
    if spec is None:
        return None
    weights = stored = read_values(spec, "weights", length)
    if np.iscomplexobj(weights) or weights.min() < 0:
        raise InputError(f"The weights in {spec} must be real and at least 0.")
    if weights.squeeze().shape == tuple(n for n in shape if n > 1):
        weights = weights.reshape(shape)
    elif split_spec(spec)[0].suffix.lower() in (".cfl", ".mat"):  # These omit trailing axes of 1.
        weights = weights.reshape(weights.shape + (1,) * (len(shape) - weights.ndim))
    if not broadcasts_to(weights.shape, shape):
        raise InputError(
            f"The weights have shape {describe_shape(stored.shape)}, but the measurements "
            f"{describe_shape(shape)}. Give them the same axes, with the length 1 where they are "
            "shared."
        )
    return np.broadcast_to(weights, shape)


def _without_gaps(kspace: np.ndarray, axes: Axes) -> np.ndarray:
    """K-space that is 0, and so not sampled, in all coils wherever one of them holds NaN."""
    if not np.isnan(kspace.sum(dtype=np.complex128)):
        return kspace
    coils = tuple(axis for axis, name in enumerate(axes.names) if name == "coil")
    is_gap = np.isnan(kspace).any(coils, keepdims=True)
    logging.getLogger(__name__).info("Missing samples of k-space: %d.", is_gap.sum())
    return np.where(is_gap, 0, kspace)


def _white_and_dark(spec: str, y: np.ndarray, options: Mapping[str, Any]) -> tuple[Any, Any]:
    """The fields that go with counts, or None twice for line integrals."""
    white = options["white"] or _find(spec, "white")
    if white is None and (split_spec(spec)[1] or "").lower().endswith("counts"):
        white = "air"
    # Line integrals are logarithms, and so are far smaller than the counts of the open beam.
    elif white and not options["white"] and np.nanmax(y) < read_array(white).mean() / 20:
        white = None
    if white is None:
        if options["dark"]:
            raise InputError("--dark goes with counts, which also need --white FILE.")
        return None, None
    if white != options["white"]:
        logging.getLogger(__name__).info("Using --white %s", white)
    dark = _file_of("dark", options, is_needed=False)
    return (
        white if white == "air" else read_values(white, "white"),
        dark and read_values(dark, "dark"),
    )


def _camera(spec: str, options: Mapping[str, Any]) -> Camera:
    """What the options and the file say of a photograph. An array holds linear values."""
    kernel, is_file = None, is_picture(spec)
    if options["operator"] == "blur":
        kernel = np.atleast_2d(read_kernel(_file_of("kernel", options), is_file))
        kernel = np.flip(kernel).copy() if options["correlate"] else kernel
    encoding = options["encoding"] or (None if is_file else "linear")
    is_srgb = None if encoding is None else encoding == "srgb"
    least_noise = compression_noise(spec) if is_file else 0.0
    return Camera(
        kernel, is_srgb, options["correlate"] is None, least_noise, options["noise_variance"]
    )


def _find(spec: str, kind: str) -> str | None:
    """``file:name`` for the array in the file of ``spec`` that has a usual name for this kind."""
    return None if is_picture(spec) else find_array(spec, USUAL_NAMES[kind])


def _pick(spec: str, kind: str) -> str:
    """``spec`` itself if it names an array, or else with the usual name that the file holds."""
    return spec if split_spec(spec)[1] is not None else _find(spec, kind) or spec


def _file_of(name: str, options: Mapping[str, Any], is_needed: bool = True) -> Any:
    """The file of the option ``name``, or else the array of that kind beside the measurements."""
    spec = options[name] or _find(options["measurements"], name)
    if spec is None and is_needed:
        owner = f"--operator {options['operator']}" if options["operator"] else "--shape"
        raise InputError(f"{owner} needs --{name} FILE.")
    if spec != options[name]:
        logging.getLogger(__name__).info("Using --%s %s", name.replace("_", "-"), spec)
    return spec


def read_values(spec: str, kind: str, length: int | None = None) -> np.ndarray:
    """An array of a kind in ``USUAL_NAMES``, whose values are finite, but for gaps, and not all 0.

    A picture file is read as grey, unless it is the photograph. ``length`` is the number of
    readings of one picture, which settles an ambiguous text file. The checks make no copy of the
    array, which may be larger than memory.
    """
    if is_picture(spec):
        array: np.ndarray = read_picture(spec, grey=kind not in ("blur", "noise"), keep_zero=True)
    else:
        array = np.atleast_1d(read_described(_pick(spec, kind), length)[0])
    # In CT infinity is a missing ray too, since it is the line integral of a count of 0.
    if kind not in ("ct", "white") and not np.isfinite(array.sum(dtype=np.complex128)):
        for row, part in enumerate(array):
            is_bad = np.isinf(part) if kind in _MAY_HAVE_GAPS else ~np.isfinite(part)
            if is_bad.any():
                place = [row, *map(int, np.argwhere(is_bad)[0])]
                raise InputError(f"{spec} holds {array[*place]}, first at {place}. Repair it.")
    if kind != "dark" and not array.any():
        raise InputError(f"{spec} is all zero.")
    if np.iscomplexobj(array):  # BART's files hold even real arrays as complex ones.
        return array if kind in ("mri", "maps") or array.imag.any() else array.real
    if kind in ("mri", "maps") and array.ndim > 2 and array.shape[-1] == 2:
        return np.ascontiguousarray(array).view(np.result_type(array, np.complex64))[..., 0]
    if kind == "mri":
        raise InputError(
            f"The k-space holds real numbers, of shape {describe_shape(array.shape)}. It must be "
            "complex, or have its real and imaginary parts along a last axis of length 2."
        )
    return array


def read_kernel(spec: str, keeps_brightness: bool = False) -> np.ndarray:
    """A blur's kernel. Its sum is made 1 if asked, or if it is a picture, which has no scale."""
    kernel = read_values(spec, "kernel")
    if not (keeps_brightness or is_picture(spec)):
        return kernel
    if not abs(kernel.sum()) > 1e-3 * abs(kernel).sum():
        raise InputError(f"The weights in {spec} add up to 0, which a blur's never do.")
    return kernel / kernel.sum()
