"""Read and write arrays in the formats that users have."""

import contextlib
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays.bart import read_cfl
from unrolled_vamp.io.arrays.binary import list_npz, list_pt, list_safetensors, read_npy
from unrolled_vamp.io.arrays.hdf5 import list_hdf5
from unrolled_vamp.io.arrays.matlab import list_mat
from unrolled_vamp.io.arrays.text import TextTable
from unrolled_vamp.io.arrays.variables import Variables, check_size, describe_shape
from unrolled_vamp.io.arrays.writing import (
    TEXT_SEPARATORS,
    check_writable,
    write_array,
    write_arrays,
)
from unrolled_vamp.io.atomic import PathLike
from unrolled_vamp.io.layout import Layout

__all__ = [
    "check_writable",
    "find_array",
    "orient",
    "read_array",
    "read_described",
    "read_matrix",
    "read_signals",
    "split_spec",
    "write_array",
    "write_arrays",
]

MAX_TEXT_BYTES = 2**30
TEXT_FORMATS = (*TEXT_SEPARATORS, ".dat")
SINGLE_READERS = {".npy": read_npy, ".cfl": read_cfl}
SINGLE_FORMATS = (*SINGLE_READERS, *TEXT_FORMATS)
CONTAINER_READERS: dict[str, Callable[[Path], Variables]] = {
    ".npz": list_npz,
    ".mat": list_mat,
    ".h5": list_hdf5,
    ".hdf5": list_hdf5,
    ".pt": list_pt,
    ".pth": list_pt,
    ".safetensors": list_safetensors,
}


def read_array(spec: PathLike, usual: Sequence[str] = ()) -> np.ndarray:
    """Read the array in a file; ``file.mat:name`` picks one of several.

    Without a name, the first that has one of the ``usual`` names is picked.

    The result is dense and real or complex floating point: integers and booleans become float64.
    What is skipped in a text file is logged, or raises a warning if it may have been data.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "y.csv").write_text("left;right\\n1,5;2\\n")
    ...     read_array(Path(folder, "y.csv"))
    array([[1.5, 2. ]])
    """
    is_named = split_spec(spec)[1] is not None
    return read_described(spec if is_named else find_array(spec, usual) or spec)[0]


def find_array(spec: PathLike, names: Sequence[str]) -> str | None:
    """``file:name`` of the array in the same file that has one of these names, in any letter case.

    If several groups hold one, it is that in the group of the array that ``spec`` names.
    """
    path, named = split_spec(spec)
    if not names or path.suffix.lower() not in CONTAINER_READERS:
        return None
    with _reading(path):
        held = CONTAINER_READERS[path.suffix.lower()](path)
    group = (named or "").lstrip("/").rpartition("/")[0]
    for name in names:
        found = [key for key in held if key.lower().rpartition("/")[2] == name]
        found = [key for key in found if len(found) == 1 or key.rpartition("/")[0] == group]
        if found:
            return f"{path}:{found[0]}"
    return None


def read_described(spec: PathLike) -> tuple[np.ndarray, str]:
    """The array, and a name for it in messages that says what was skipped in a text file."""
    path, name = split_spec(spec)
    suffix = path.suffix.lower()
    if suffix not in (*SINGLE_FORMATS, *CONTAINER_READERS):
        known = ", ".join([*SINGLE_FORMATS, *CONTAINER_READERS])
        raise InputError(f"{path} is not of a known type. Save it as one of {known}.")
    if name is not None and suffix in SINGLE_FORMATS:
        raise InputError(f"{path} holds one unnamed array. Leave out ':{name}'.")
    with _reading(path):
        if suffix in TEXT_FORMATS:
            return _read_text(path)
        if suffix in SINGLE_READERS:
            return _as_floating(path, SINGLE_READERS[suffix](path)), str(spec)
        return _as_floating(path, _pick(path, CONTAINER_READERS[suffix](path), name)), str(spec)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    suffix = path.suffix.lower()
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty.")
    try:
        yield
    except (InputError, PermissionError, Warning):
        raise
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Split it, or save it as .npy.") from None
    except Exception as error:  # each library has its own many ways to report a damaged file
        cause = str(error).partition("\n")[0][:160] or type(error).__name__
        raise InputError(
            f"{path} is truncated, damaged or not a {suffix} file ({cause}). Copy or save it again."
        ) from error


def _read_text(path: Path) -> tuple[np.ndarray, str]:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the limit of 1 GiB for text. Save it as a .npy file.")
    table = TextTable(path)
    check_size(path, (max(table.tail) - table.top + 1, table.stop - table.first))
    array = table.values()
    if not (skipped := _describe_skipped(table)):
        return array, str(path)
    if table.is_doubtful or "empty" in table.skipped:
        warnings.warn(f"{path}: skipped {skipped}.", stacklevel=4)
    else:
        logging.getLogger(__name__).info("%s: skipped %s.", path, skipped)
    return array, f"{path}, without {skipped},"


def _describe_skipped(table: TextTable) -> str:
    parts = []
    for kind, lines in table.skipped.items():
        more = len(np.unique(lines)) - 1
        parts.append(f"line {lines[0]}" + (f" and {more:,} more" if more else "") + f" ({kind})")
    rows = table.tail.values()
    columns = (*range(table.first), *range(table.stop, table.width))
    labels = [
        str(c + 1) for c in columns if c >= table.stop or any(any(r[c : c + 1]) for r in rows)
    ]
    return ", ".join(parts + [f"column {column} (labels)" for column in labels])


def read_matrix(spec: PathLike) -> np.ndarray:
    """Read a two-dimensional array whose entries are all finite."""
    matrix = read_array(spec)
    if matrix.ndim != 2:
        raise InputError(f"{spec} has shape {describe_shape(matrix.shape)}; a matrix has two axes.")
    if not np.isfinite(matrix).all():
        row, column = np.argwhere(~np.isfinite(matrix))[0]
        raise InputError(
            f"{spec} holds {matrix[row, column]} in row {row + 1}, column {column + 1}. "
            "Every entry of a matrix must be finite."
        )
    return matrix


def read_signals(spec: PathLike, length: int | None, layout: str | None = None) -> np.ndarray:
    """Read signals of ``length`` entries, stored as rows or as columns, as ``(count, length)``.

    With no length to go by, they are rows unless ``layout`` says otherwise.
    """
    array, source = read_described(spec)
    if length is None:
        array = np.atleast_1d(array)
        length, layout = array.shape[0 if layout == Layout.columns else -1], layout or Layout.rows
    return orient(array, length, layout, source).reshape(-1, length)


def orient(array: np.ndarray, length: int, layout: str | None, source: str) -> np.ndarray:
    """Put the axis of ``length`` entries last. ``layout`` decides only where both ends fit.

    >>> orient(np.zeros((5, 2)), 5, None, "y.npy").shape
    (2, 5)
    """
    if layout not in (None, *Layout):
        raise InputError(f"layout must be 'rows' or 'columns', not {layout!r}.")
    shape = describe_shape(array.shape)
    as_rows, as_columns = array.shape[-1:] == (length,), array.shape[:1] == (length,)
    if as_rows and as_columns and array.size > length and layout is None:
        raise InputError(
            f"{source} has shape {shape}, so its signals of {length} entries may be rows or "
            "columns. Say which with --layout rows or --layout columns."
        )
    if as_rows and not (as_columns and layout == Layout.columns):
        return array
    if as_columns:
        return np.moveaxis(array, 0, -1)
    raise InputError(
        f"{source} has shape {shape}, but each signal must have {length} entries, as a row or a "
        "column. Check that the file belongs to this matrix or model."
    )


def split_spec(spec: PathLike) -> tuple[Path, str | None]:
    """Split ``file:name``. A file whose own name holds the colon comes first."""
    # The name must not pass through a Path, which on Windows turns its slashes into backslashes.
    text = os.path.expanduser(spec)  # noqa: PTH111
    file, _, name = text.rpartition(":")
    if Path(text).is_file() and not text.endswith(".hdr"):
        return Path(text), None
    if (pair := Path(text.removesuffix(".hdr") + ".cfl")).is_file():  # BART names it by its stem.
        return pair, None
    if text.endswith(".hdr"):
        text = str(pair)
    if Path(file).is_file():
        return Path(file), name
    if Path(text).is_dir():
        raise InputError(f"{text} is a folder. Name a file in it.")
    raise InputError(f"{file if Path(file).suffix else text} does not exist. Check the path.")


def _pick(path: Path, variables: Variables, name: str | None) -> np.ndarray:
    if not variables:
        raise InputError(
            f"{path} holds no array of numbers. Save the array by itself, not in a struct, "
            "a cell or a list."
        )
    if name is None and len(variables) == 1:
        (name,) = variables
    if name is not None and name not in variables:
        name = name.lstrip("/")
    if name is None or name not in variables:
        held = [f"{key} ({describe_shape(value.shape)})" for key, value in variables.items()]
        listing = ", ".join(held[:30]) + (", …" if len(held) > 30 else "")
        problem = "holds several arrays:" if name is None else f"has no array {name!r}. It holds"
        raise InputError(
            f"{path} {problem} {listing}. Pick one, as in {path}:{next(iter(variables))}"
        )
    shape, load, is_mapped = variables[name]
    if not is_mapped:
        check_size(path, shape)
    return np.empty(shape) if 0 in shape else load()


def _as_floating(path: Path, array: np.ndarray) -> np.ndarray:
    if array.size == 0:
        raise InputError(f"{path} holds an empty array, of shape {describe_shape(array.shape)}.")
    if array.dtype.kind == "c":
        dtype: type = np.complex64 if array.itemsize <= 8 else np.complex128
    else:
        dtype = np.float32 if array.dtype.kind == "f" and array.itemsize <= 4 else np.float64
    if isinstance(array, np.memmap) and array.dtype == dtype:
        return np.asarray(array)
    check_size(path, array.shape)
    return np.asarray(array, dtype=dtype, order="C")
