"""What a file declares, known before any of its data is read."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unrolled_vamp.core.errors import InputError

MAX_ENTRIES = 2**28
LIMIT = f"the limit is {MAX_ENTRIES:,} entries (2 GiB in float64)"


class Variable(NamedTuple):
    """A numeric array in a file: its declared shape, and how to load it."""

    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]
    is_mapped: bool = False


Variables = dict[str, Variable]


def describe_shape(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def check_size(path: Path, shape: tuple[int, ...]) -> None:
    """Refuse an array that is too large to hold in memory."""
    if math.prod(map(int, shape)) > MAX_ENTRIES:
        raise InputError(
            f"{path} declares an array of shape {describe_shape(shape)}, but {LIMIT}. Split the "
            "data, or save it as a whole .npy file, which is read from disk piece by piece."
        )


def densify(matrix: Any) -> np.ndarray:
    """Make a SciPy sparse matrix dense; ``toarray`` itself trusts the stored indices."""
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)
    return np.asarray(matrix.toarray())
