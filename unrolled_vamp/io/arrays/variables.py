"""What the readers share: a file's named arrays, the limit on their size, and memory mapping."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from unrolled_vamp.core.errors import InputError

MAX_ENTRIES = 2**28
LIMIT = f"the limit is {MAX_ENTRIES:,} entries (2 GiB in float64)"


class Variable(NamedTuple):
    """An array in a file, as it is known before its data is read."""

    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]
    is_mapped: bool = False
    """Whether `load` maps the array from disk, in which case it may have any size."""
    obstacle: str = ""
    """Why the array cannot be read, if it cannot: a phrase that completes "It is ..."."""


Variables = dict[str, Variable]


def pick(path: Path, variables: Variables, name: str | None) -> np.ndarray:
    """Load the named variable, or the file's only one. One variable may have several names."""
    if not variables:
        raise InputError(
            f"{path} holds no array of numbers. Save the array by itself, not in a struct, "
            "a cell or a list."
        )
    if name is None and len(set(variables.values())) == 1:
        name = next(iter(variables))
    if name is not None and name not in variables:
        name = name.lstrip("/")
    if name is None or name not in variables:
        held = [f"{key} ({v.obstacle or describe_shape(v.shape)})" for key, v in variables.items()]
        listing = ", ".join(held[:30]) + (", …" if len(held) > 30 else "")
        problem = "holds several arrays:" if name is None else f"has no array {name!r}. It holds"
        example = min(variables, key=lambda key: bool(variables[key].obstacle))
        raise InputError(f"{path} {problem} {listing}. Pick one, as in {path}:{example}")
    shape, load, is_mapped, obstacle = variables[name]
    if obstacle:
        raise InputError(f"{path}:{name} is {obstacle}.")
    if not is_mapped:
        check_size(path, shape)
    return np.empty(shape) if 0 in shape else load()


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


def map_file(
    path: Path | str,
    dtype: np.dtype,
    shape: tuple[int, ...],
    offset: int = 0,
    order: Literal["C", "F"] = "C",
) -> np.ndarray:
    """An array that is read from disk as needed. A change to it never reaches the file."""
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
