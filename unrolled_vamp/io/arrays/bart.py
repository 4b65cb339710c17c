"""BART's arrays: complex64 in column-major order in a ``.cfl``, and their sizes in a ``.hdr``."""

import glob
import math
import re
from pathlib import Path

import numpy as np

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays.variables import describe_shape, read_raw

_AXES, _TYPE = 16, np.dtype("<c8")


def find_in_any_case(stem: str | Path, suffix: str) -> Path:
    """The file with this stem and the suffix in any letter case. If there is none, lower case."""
    pattern = glob.escape(str(stem)) + "".join(f"[{letter}{letter.upper()}]" for letter in suffix)
    return Path(max(glob.glob(pattern), default=f"{stem}{suffix}"))  # noqa: PTH207


def read_cfl(path: Path) -> np.ndarray:
    """The array with BART's axes, without the last ones of length 1. A large one is mapped."""
    header = find_in_any_case(path.with_suffix(""), ".hdr")
    if not header.is_file():
        raise InputError(f"{path} needs {header.name} beside it, which holds its sizes.")
    text = header.read_text(encoding="utf-8-sig", errors="replace")
    if not (found := re.search(r"^# *Dimensions\s*\n[ \t]*(\d[\d \t]*)$", text, re.MULTILINE)):
        raise InputError(f"{header} has no line of sizes below '# Dimensions'. Copy it again.")
    shape = tuple(map(int, found[1].split()))
    while len(shape) > 1 and shape[-1] == 1:
        shape = shape[:-1]
    held, declared = path.stat().st_size, math.prod(shape) * _TYPE.itemsize
    if held != declared:
        raise InputError(
            f"{path} holds {held:,} bytes, but {header.name} declares {describe_shape(shape)}, "
            f"which is {declared:,}. Copy both again."
        )
    return read_raw(path, _TYPE, shape, order="F")


def write_cfl(path: Path, array: np.ndarray) -> None:
    """Write the array and its header."""
    if array.ndim > _AXES:
        raise InputError(f"{path.name} can hold {_AXES} axes, not {array.ndim}.")
    sizes = " ".join(map(str, array.shape + (1,) * (_AXES - array.ndim)))
    path.with_suffix(".hdr").write_bytes(f"# Dimensions\n{sizes}\n".encode())
    path.write_bytes(np.ascontiguousarray(array.T, _TYPE).data)
