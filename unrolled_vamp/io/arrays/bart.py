"""BART's arrays: complex64 in column order in a ``.cfl``, and their sizes in a ``.hdr``."""

import math
import re
from pathlib import Path

import numpy as np

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays.binary import MAP_ABOVE_BYTES
from unrolled_vamp.io.arrays.variables import describe_shape

_AXES, _TYPE = 16, np.dtype("<c8")


def read_cfl(path: Path) -> np.ndarray:
    """The array with BART's axes, less the last ones of length 1. A large one is mapped."""
    header = path.with_suffix(".hdr")
    if not header.is_file():
        raise InputError(f"{path} needs {header.name} beside it, which holds its sizes.")
    with header.open(encoding="utf-8-sig", errors="replace") as stream:
        found = re.search(r"^# *Dimensions\s*\n([\d \t]+)$", stream.read(2**16), re.MULTILINE)
    if not found or not (shape := [int(size) for size in found[1].split()]):
        raise InputError(f"{header} has no line of sizes below '# Dimensions'. Copy it again.")
    while len(shape) > 1 and shape[-1] == 1:
        shape.pop()
    held, declared = path.stat().st_size, math.prod(shape) * _TYPE.itemsize
    if held != declared:
        raise InputError(
            f"{path} holds {held:,} bytes, but {header.name} declares "
            f"{describe_shape(tuple(shape))}, which is {declared:,}. Copy both again."
        )
    values = np.memmap(path, _TYPE, "c") if held > MAP_ABOVE_BYTES else np.fromfile(path, _TYPE)
    return values.reshape(shape, order="F")


def write_cfl(path: Path, array: np.ndarray) -> None:
    """Write the array and its header."""
    if array.ndim > _AXES:
        raise InputError(f"{path.name} can hold {_AXES} axes, not {array.ndim}.")
    sizes = " ".join(map(str, array.shape + (1,) * (_AXES - array.ndim)))
    path.with_suffix(".hdr").write_bytes(f"# Dimensions\n{sizes}\n".encode())
    np.ascontiguousarray(array.T, _TYPE).tofile(path)
