"""Read and write arrays in the formats that users have."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays.binary import list_npz, list_pt, list_safetensors, read_npy
from unrolled_vamp.io.arrays.matlab import list_mat
from unrolled_vamp.io.arrays.text import read_text
from unrolled_vamp.io.arrays.variables import Variables, check_size, describe_shape
from unrolled_vamp.io.atomic import atomic_write, check_unused
from unrolled_vamp.io.layout import Layout

PathLike = str | os.PathLike[str]

TEXT_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": " "}
SINGLE_READERS = {".npy": read_npy} | dict.fromkeys([*TEXT_SEPARATORS, ".dat"], read_text)
CONTAINER_READERS: dict[str, Callable[[Path], Variables]] = {
    ".npz": list_npz,
    ".mat": list_mat,
    ".pt": list_pt,
    ".pth": list_pt,
    ".safetensors": list_safetensors,
}
WRITTEN_FORMATS = (".npy", ".npz", ".mat", *TEXT_SEPARATORS)


def read_array(spec: PathLike) -> np.ndarray:
    """Read the array in a file; ``file.mat:name`` picks one of several.

    The result is dense and real or complex floating point: integers and booleans become float64.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "y.csv").write_text("left;right\\n1,5;2\\n")
    ...     read_array(Path(folder, "y.csv"))
    array([[1.5, 2. ]])
    """
    path, name = _split_spec(spec)
    suffix = path.suffix.lower()
    if suffix not in SINGLE_READERS | CONTAINER_READERS:
        known = ", ".join([*SINGLE_READERS, *CONTAINER_READERS])
        raise InputError(f"{path} is not of a known type. Save it as one of {known}.")
    if name is not None and suffix in SINGLE_READERS:
        raise InputError(f"{path} holds one unnamed array. Leave out ':{name}'.")
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty.")
    try:
        if suffix in SINGLE_READERS:
            return _as_floating(path, SINGLE_READERS[suffix](path))
        return _as_floating(path, _pick(path, CONTAINER_READERS[suffix](path), name))
    except (InputError, PermissionError, Warning):
        raise
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Split it, or save it as .npy.") from None
    except Exception as error:  # each library has its own many ways to report a damaged file
        cause = str(error).partition("\n")[0][:160] or type(error).__name__
        raise InputError(
            f"{path} is truncated, damaged or not a {suffix} file ({cause}). Copy or save it again."
        ) from error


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


def read_signals(spec: PathLike, length: int, layout: str | None = None) -> np.ndarray:
    """Read signals of ``length`` entries, stored as rows or as columns, as ``(count, length)``."""
    return orient(read_array(spec), length, layout, source=str(spec)).reshape(-1, length)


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


def check_writable(path: PathLike, overwrite: bool = False) -> None:
    """Raise now what writing to ``path`` would raise after a long computation."""
    path = Path(path)
    if path.suffix.lower() not in WRITTEN_FORMATS:
        raise InputError(f"Cannot write {path}. End its name in {', '.join(WRITTEN_FORMATS)}.")
    if not overwrite:
        check_unused(path)


def write_array(path: PathLike, array: ArrayLike, name: str = "x", overwrite: bool = False) -> None:
    """Write an array, whole or not at all. ``name`` is its name in a ``.npz`` or ``.mat``."""
    path, array = Path(path), np.asarray(array)
    suffix = path.suffix.lower()
    if suffix in CONTAINER_READERS:
        write_arrays(path, {name: array}, overwrite)
        return
    check_writable(path, overwrite)
    with atomic_write(path, overwrite=overwrite) as temporary, temporary.open("wb") as stream:
        if suffix == ".npy":
            np.save(stream, array, allow_pickle=False)
            return
        digits = 9 if array.dtype in (np.float32, np.complex64) else 17
        table = array.reshape(-1, array.shape[-1]) if array.ndim > 2 else np.atleast_1d(array)
        # '#' keeps the decimal point, so that no row of values reads as a header.
        np.savetxt(stream, table, fmt=f"%#.{digits}g", delimiter=TEXT_SEPARATORS[suffix])


def write_arrays(path: PathLike, arrays: Mapping[str, ArrayLike], overwrite: bool = False) -> None:
    """Write named arrays to one ``.npz`` or ``.mat`` file, whole or not at all."""
    import scipy.io

    path, suffix = Path(path), Path(path).suffix.lower()
    if suffix not in (".npz", ".mat"):
        raise InputError(f"Cannot write named arrays to {path}. End its name in .npz or .mat.")
    check_writable(path, overwrite)
    named = {name: np.asarray(array) for name, array in arrays.items()}
    if suffix == ".mat" and any(array.nbytes >= 2**31 for array in named.values()):
        raise InputError(f"{path}: a variable in a .mat file is limited to 2 GiB. Use .npz.")
    with atomic_write(path, overwrite=overwrite) as temporary, temporary.open("wb") as stream:
        if suffix == ".mat":
            scipy.io.savemat(stream, named, oned_as="column")
        else:
            np.savez(stream, **named)  # type: ignore[arg-type]


def _split_spec(spec: PathLike) -> tuple[Path, str | None]:
    """Split ``file:name``. A file whose own name holds the colon comes first."""
    text = str(Path(spec).expanduser())
    file, _, name = text.rpartition(":")
    if Path(text).is_file():
        return Path(text), None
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
    if name is None or name not in variables:
        held = [f"{key} ({describe_shape(value.shape)})" for key, value in variables.items()]
        listing = ", ".join(held[:30]) + (", …" if len(held) > 30 else "")
        problem = "holds several arrays:" if name is None else f"has no array {name!r}. It holds"
        raise InputError(
            f"{path} {problem} {listing}. Pick one, as in {path}:{next(iter(variables))}"
        )
    shape, load = variables[name]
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
