"""What the readers share: a file's named arrays, the limit on their size, and memory mapping."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from unrolled_vamp.core.errors import InputError

MAX_ENTRIES = 2**28
LIMIT = f"the limit is {MAX_ENTRIES:,} entries (2 GiB in float64)"
MAP_ABOVE_BYTES = 2**26
"""An array of more than 64 MiB is mapped from disk, where its format allows that."""


class Variable(NamedTuple):
    """An array in a file, as it is known before its data is read."""

    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]
    is_mapped: bool = False
    """Whether `load` maps the array from disk if it is large, so that it may have any size."""
    obstacle: str = ""
    """Why the array cannot be read, if it cannot: a phrase that completes "It is ..."."""
    open: Callable[[], Any] | None = None
    """Gives the array as something that reads only what is sliced, if the format allows that."""


Variables = dict[str, Variable]


def pick(path: Path, variables: Variables, name: str | None) -> Variable:
    """The named variable, or the file's only one. One variable may have several names."""
    if not variables:
        raise InputError(
            f"{path} holds no array of numbers. Save the array by itself, not in a struct, "
            "a cell or a list."
        )
    if name is None and len(set(variables.values())) == 1:
        name = next(iter(variables))
    # An HDF5 path may be given with its leading slash.
    variable = None if name is None else variables.get(name, variables.get(name.lstrip("/")))
    if variable is None:
        held = [f"{key} ({v.obstacle or describe_shape(v.shape)})" for key, v in variables.items()]
        listing = ", ".join(held[:30]) + (", …" if len(held) > 30 else "")
        problem = "holds several arrays:" if name is None else f"has no array {name!r}. It holds"
        example = min(variables, key=lambda key: bool(variables[key].obstacle))
        raise InputError(f"{path} {problem} {listing}. Pick one, as in {path}:{example}")
    if variable.obstacle:
        raise InputError(f"{path}:{name} is {variable.obstacle}.")
    return variable


def describe_shape(shape: tuple[int, ...]) -> str:
    """A shape as messages show it, such as 3×5."""
    return "×".join(map(str, shape)) or "scalar"


def check_size(path: Path, shape: tuple[int, ...]) -> None:
    """Refuse an array that is too large to hold in memory."""
    if math.prod(map(int, shape)) > MAX_ENTRIES:
        raise InputError(
            f"{path} declares an array of shape {describe_shape(shape)}, but {LIMIT}. Split the "
            "data, or save it in floating point as a .npy file, which is read from disk piece by "
            "piece."
        )


def read_raw(
    path: Path | str,
    dtype: np.dtype,
    shape: tuple[int, ...],
    offset: int = 0,
    order: Literal["C", "F"] = "C",
) -> np.ndarray:
    """The array whose bytes begin at ``offset``. A large one is read from disk as it is needed.

    A change to the array never reaches the file.
    """
    if math.prod(shape) * dtype.itemsize <= MAP_ABOVE_BYTES:
        return np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape, order=order)
    try:
        return np.memmap(path, dtype, "c", offset, shape, order)
    except OSError:
        # The system reserves memory for every page of a copy-on-write map, and so refuses one that
        # is larger than the memory. A read-only map needs no such reserve.
        return np.memmap(path, dtype, "r", offset, shape, order)


def densify(matrix: Any) -> np.ndarray:
    """Make a SciPy sparse matrix dense, after checking the indices that ``toarray`` would trust."""
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)
    return np.asarray(matrix.toarray())
