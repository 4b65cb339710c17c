"""Read and write arrays in the formats that users have."""

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays.bart import find_in_any_case, read_cfl
from unrolled_vamp.io.arrays.binary import open_npz, open_pt, open_safetensors, read_npy
from unrolled_vamp.io.arrays.gaps import TableWithGaps
from unrolled_vamp.io.arrays.hdf5 import open_hdf5
from unrolled_vamp.io.arrays.matlab import open_mat
from unrolled_vamp.io.arrays.text import TextTable, read_text
from unrolled_vamp.io.arrays.variables import Variables, check_size, describe_shape, pick
from unrolled_vamp.io.arrays.wav import read_wav
from unrolled_vamp.io.arrays.writing import (
    TEXT_SEPARATORS,
    check_writable,
    write_array,
    write_arrays,
)
from unrolled_vamp.io.atomic import PathLike
from unrolled_vamp.io.layout import Layout
from unrolled_vamp.operators.streamed import is_streamed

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

TEXT_FORMATS = (*TEXT_SEPARATORS, ".dat")
_SINGLE_READERS = {".npy": read_npy, ".cfl": read_cfl, ".wav": read_wav}
_SINGLE_FORMATS = (*_SINGLE_READERS, *TEXT_FORMATS)
"""The formats that hold one array, which has no name."""
_OPENERS = {
    ".npz": open_npz,
    ".mat": open_mat,
    ".pt": open_pt,
    ".pth": open_pt,
    ".safetensors": open_safetensors,
}
FORMATS = (*_SINGLE_FORMATS, *_OPENERS, ".h5", ".hdf5", ".nxs", ".nx")
"""The suffixes of array files. An HDF5 file is also read under any suffix that is not listed."""


def read_array(spec: PathLike, usual: Sequence[str] = ()) -> np.ndarray:
    """Read the array in a file; ``file.mat:name`` picks one of several.

    If ``spec`` names no array, the first that has one of the ``usual`` names is picked.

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
    """Find an array in the file of ``spec`` that has one of these names, in any letter case.

    The result is ``file:name``, or None. If several HDF5 groups hold different arrays of that name,
    it is the one in the same group as the array that ``spec`` names.
    """
    path, named = split_spec(spec)
    if not names or path.suffix.lower() in _SINGLE_FORMATS:
        return None
    group = (named or "").lstrip("/").rpartition("/")[0]
    with _reading(path), _open_variables(path, named) as variables:
        for name in names:
            found = [key for key in variables if key.lower().rpartition("/")[2] == name]
            if len({variables[key] for key in found}) > 1:
                found = [key for key in found if key.rpartition("/")[0] == group]
            if found:
                return f"{path}:{found[0]}"
    return None


def read_described(
    spec: PathLike, length: int | None = None, gaps: bool = False
) -> tuple[np.ndarray, str]:
    """The array, and what to call it in a message: the file's name, with any lines it skipped.

    ``length`` is the number of entries in a signal, if that is known. A text file is refused if
    it can be read in two ways and signals of this length make the less usual way plausible. With
    ``gaps``, its empty cells are NaN and no error.
    """
    path, name = split_spec(spec)
    suffix = path.suffix.lower()
    if name is not None and suffix in _SINGLE_FORMATS:
        raise InputError(f"{path} holds one unnamed array. Leave out ':{name}'.")
    with _reading(path):
        if suffix in TEXT_FORMATS:
            return read_text(path, length, TableWithGaps if gaps else TextTable)
        if suffix in _SINGLE_READERS:
            return _as_floating(path, _SINGLE_READERS[suffix](path)), str(spec)
        with _open_variables(path, name) as variables:
            if not (variable := pick(path, variables, name)).is_mapped:
                check_size(path, variable.shape)
            array = np.empty(variable.shape) if 0 in variable.shape else variable.load()
            return _as_floating(path, array), str(spec)


def _open_variables(path: Path, name: str | None) -> contextlib.AbstractContextManager[Variables]:
    """Open a file of named arrays. Each is read only when it is asked for."""
    if (suffix := path.suffix.lower()) in _OPENERS:
        return _OPENERS[suffix](path)
    if suffix in FORMATS or h5py.is_hdf5(path):
        return open_hdf5(path, name or "")
    raise InputError(f"{path} is not of a known type. Save it as one of {', '.join(FORMATS)}.")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn whatever a format's library raises into an `InputError` that names the file."""
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty.")
    try:
        yield
    except (InputError, PermissionError, Warning):
        raise
    except Exception as error:  # Each library has many ways of its own to report a damaged file.
        cause = str(error).partition("\n")[0][:160] or type(error).__name__
        # PyTorch reports a lack of memory as a RuntimeError that quotes the operating system.
        if isinstance(error, MemoryError) or os.strerror(errno.ENOMEM) in str(error):
            raise InputError(
                f"{path} does not fit in memory. Split it, or save it as .npy."
            ) from None
        # An error of the operating system, such as another program's lock, says nothing about the
        # contents. The exception is EINVAL, which a seek to a damaged offset raises. HDF5 also has
        # a lock of its own, which is a flag in the file.
        is_system = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
        if is_system or "already open for write" in cause:
            raise InputError(f"{path} cannot be read: {cause}") from error
        raise InputError(
            f"{path} is truncated, damaged or not a {path.suffix.lower()} file ({cause}). Copy or "
            "save it again."
        ) from error


def _as_floating(path: Path, array: np.ndarray) -> np.ndarray:
    """The array in single or double precision. A mapped one stays mapped if it needs no change."""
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


def open_matrix(spec: PathLike) -> Any:
    """As :func:`read_matrix`, but a large ``.npy`` or HDF5 matrix stays on disk, in its own type.

    Its entries are checked by the operator that reads them.
    """
    path, name = split_spec(spec)
    stored, suffix = None, path.suffix.lower()
    with _reading(path):
        if suffix == ".npy" and name is None:
            stored = read_npy(path, partial(np.memmap, mode="r"))
        elif suffix not in (*_SINGLE_FORMATS, *_OPENERS):
            with _open_variables(path, name) as variables:
                opener = pick(path, variables, name).open
                stored = opener and opener()
    return stored if is_streamed(stored) else read_matrix(spec)


def read_signals(spec: PathLike, length: int | None, layout: str | None = None) -> np.ndarray:
    """Read signals of ``length`` entries, stored as rows or as columns, as ``(count, length)``.

    If ``length`` is None, the signals are rows unless ``layout`` says otherwise.
    """
    array, source = read_described(spec, length)
    if length is None:
        array = np.atleast_1d(array)
        length, layout = array.shape[0 if layout == Layout.columns else -1], layout or Layout.rows
    return orient(array, length, layout, source).reshape(-1, length)


def orient(array: np.ndarray, length: int, layout: str | None, source: str) -> np.ndarray:
    """Put the axis of ``length`` entries last. ``source`` names the array in messages.

    ``layout`` decides only if both the first and the last axis have that length.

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
    """Split ``file:name`` into an existing file and the array's name, which may be None.

    Either part may hold colons of its own: the longest beginning that names a file is the file.
    BART's pair of files may be named by either file or by their stem, and gives the ``.cfl``.
    """
    # On Windows a Path turns slashes into backslashes, which would change a dataset's name.
    text = os.path.expanduser(spec if isinstance(spec, str) else Path(spec).as_posix())  # noqa: PTH111
    if text.lower().endswith(".hdr"):
        text = str(find_in_any_case(text[: -len(".hdr")], ".cfl"))
    for whole in (Path(text), find_in_any_case(text, ".cfl")):
        if whole.is_file():
            return whole, None
    for colon in reversed(range(len(text))):
        if text[colon] == ":" and Path(text[:colon]).is_file():
            return Path(text[:colon]), text[colon + 1 :]
    if Path(text).is_dir():
        raise InputError(f"{text} is a folder. Name a file in it.")
    file = text.rpartition(":")[0]
    raise InputError(f"{file if Path(file).suffix else text} does not exist. Check the path.")
