"""From the options of ``reconstruct`` that name an instrument's files, to a scan."""

import enum
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from unrolled_vamp.core.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from unrolled_vamp.tasks.imaging.scans.pieces import Scan

# What each array is usually called, in a file that holds several.
_NAMES = {
    "mri": ("kspace", "k_space", "ksp", "kdata", "data", "y"),
    "ct": ("sinogram", "sino", "projections", "data", "y"),
    "blur": ("blurred", "photo", "y"),
    "maps": ("maps", "sens", "smaps", "mps", "sensitivities"),
    "angles": ("angles", "theta"),
    "kernel": ("kernel", "psf"),
    "matrix": ("patterns", "matrix", "a", "phi"),
    "readings": ("measurements", "readings", "y"),
}
_OWNERS = {"maps": "mri", "angles": "ct", "centre": "ct", "kernel": "blur"}


class Instrument(enum.StrEnum):
    """What took the measurements."""

    mri = "mri"
    ct = "ct"
    blur = "blur"


class Source(NamedTuple):
    """The options that say where y and its operator are."""

    measurements: str
    operator: Instrument | None
    maps: str | None
    angles: str | None
    centre: float | None
    kernel: str | None
    matrix: str | None
    shape: str | None
    layout: str | None

    def check(self, for_signals: Mapping[str, Any], error_map: Path | None) -> None:
        """Refuse an option that would have no effect."""
        for name, owner in _OWNERS.items():
            if getattr(self, name) is not None and self.operator != owner:
                raise InputError(f"--{name} goes with --operator {owner}.")
        if not self.operator and self.shape is None:
            if error_map is not None:
                raise InputError("--error-map goes with --operator or --shape. Use --details.")
            return
        unused = dict(for_signals)
        if self.operator:
            unused |= {"matrix": self.matrix, "shape": self.shape, "layout": self.layout}
        for name in (name for name, value in unused.items() if value is not None):
            raise InputError(
                f"--{name} does not go with {'--operator' if self.operator else '--shape'}."
            )

    def scan(self) -> "Scan":
        """Read the files."""
        from unrolled_vamp.io.arrays import find_array, split_spec
        from unrolled_vamp.tasks.imaging.scans import camera, ct, mri

        y = read_values(self.measurements, self.operator or "readings")
        if self.operator == Instrument.ct:
            return ct.ct_scan(y, read_values(self._needed("angles"), "angles"), self.centre)
        if self.operator == Instrument.blur:
            kernel = read_kernel(self._needed("kernel"), is_picture(self.measurements))
            return camera.blurred_scan(y, kernel)
        if self.operator == Instrument.mri:
            maps = self.maps
            if maps is None and split_spec(self.measurements)[1] is None:
                maps = _noted("maps", find_array(self.measurements, _NAMES["maps"]))
            return mri.mri_scan(y, None if maps is None else read_values(maps, "maps"))
        sides = re.fullmatch(r"\s*([1-9]\d*)\s*[xX×,]\s*([1-9]\d*)\s*", self.shape or "")
        if sides is None:
            raise InputError(
                f"--shape must be the rows and columns, as in 64x64, not {self.shape}."
            )
        patterns = read_values(self._needed("matrix"), "matrix")
        return camera.patterns_scan(y, patterns, (int(sides[1]), int(sides[2])), self.layout)

    def _needed(self, option: str) -> str:
        """The option's file, or else the array of that kind beside the measurements."""
        from unrolled_vamp.io.arrays import find_array

        spec = getattr(self, option) or _noted(
            option, find_array(self.measurements, _NAMES[option])
        )
        if spec is None:
            owner = f"--operator {self.operator}" if self.operator else "--shape"
            raise InputError(f"{owner} needs --{option} FILE.")
        return spec


def _noted(option: str, spec: str | None) -> str | None:
    if spec is not None:
        logging.getLogger(__name__).info("Using --%s %s", option, spec)
    return spec


def is_picture(file: str | Path) -> bool:
    from unrolled_vamp.io.pictures import SUFFIXES

    return str(file).lower().endswith(SUFFIXES)


def read_values(spec: str, kind: str = "") -> "np.ndarray":
    """A picture, which is grey unless it is a blurred photograph, or an array of this kind."""
    from unrolled_vamp.io.arrays import read_array
    from unrolled_vamp.io.pictures import read_picture

    if is_picture(spec):
        return read_picture(spec, grey=kind != "blur")
    return read_array(spec, _NAMES.get(kind, ()))


def read_kernel(spec: str, keeps_brightness: bool = False) -> "np.ndarray":
    """A picture of a kernel gives its shape but not its scale, so its sum is made 1."""
    kernel = read_values(spec, "kernel")
    if kernel.dtype.kind == "c" and not kernel.imag.any():  # BART's files hold no real arrays.
        kernel = kernel.real
    if not (keeps_brightness or is_picture(spec)) or not abs(kernel).sum() < float("inf"):
        return kernel
    if not abs(kernel.sum()) > 1e-3 * abs(kernel).sum():
        raise InputError(f"The weights in {spec} add up to 0, so they are no blur's.")
    return kernel / kernel.sum()
