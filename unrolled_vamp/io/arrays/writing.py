"""The writers of arrays. Each writes a file whole or not at all."""

from collections.abc import Mapping
from pathlib import Path

import h5py
import numpy as np
import scipy.io
from numpy.typing import ArrayLike

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays.bart import write_cfl
from unrolled_vamp.io.arrays.binary import to_numpy
from unrolled_vamp.io.atomic import PathLike, atomic_write, check_destination, check_unused

TEXT_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": " "}
WRITTEN_FORMATS = (".npy", ".npz", ".mat", ".h5", ".hdf5", ".cfl", *TEXT_SEPARATORS)


def check_writable(path: PathLike, overwrite: bool = False) -> Path:
    """Return the path, if an array can be written there. Call it before long work."""
    if Path(path).suffix.lower() not in WRITTEN_FORMATS:
        raise InputError(f"Cannot write {path}. End its name in {', '.join(WRITTEN_FORMATS)}.")
    return check_destination(path) if overwrite else check_unused(path)


def check_fits(path: Path, size_in_bytes: int) -> None:
    """Refuse an array that is too large for the file's format."""
    if path.suffix.lower() == ".mat" and size_in_bytes >= 2**31:
        raise InputError(f"{path}: a variable in a .mat file is limited to 2 GiB. Use .npz.")


def write_array(path: PathLike, array: ArrayLike, name: str = "x", overwrite: bool = False) -> None:
    """Write an array, whole or not at all. ``name`` is used in the formats that name arrays."""
    _write(check_writable(path, overwrite), {name: to_numpy(array)}, overwrite)


def write_arrays(path: PathLike, arrays: Mapping[str, ArrayLike], overwrite: bool = False) -> None:
    """Write named arrays to one ``.npz`` or ``.mat`` file, whole or not at all."""
    if Path(path).suffix.lower() not in (".npz", ".mat"):
        raise InputError(f"Cannot write named arrays to {path}. End its name in .npz or .mat.")
    named = {name: to_numpy(array) for name, array in arrays.items()}
    _write(check_writable(path, overwrite), named, overwrite)


def _write(path: Path, named: dict[str, np.ndarray], overwrite: bool) -> None:
    suffix, arrays = path.suffix.lower(), list(named.values())
    check_fits(path, max((array.nbytes for array in arrays), default=0))
    # The libraries get a stream: given a name, NumPy would turn x.NPY into x.NPY.npy.
    with atomic_write(path, overwrite) as temporary, temporary.open("wb+") as stream:
        if suffix == ".mat":
            scipy.io.savemat(stream, named, oned_as="column")
        elif suffix == ".npz":
            np.savez(stream, **named)  # type: ignore[arg-type]
        elif suffix in (".h5", ".hdf5"):
            with h5py.File(stream, "w") as file:
                file.update(named)
        elif suffix == ".npy":
            np.save(stream, arrays[0], allow_pickle=False)
        elif suffix == ".cfl":
            write_cfl(temporary, arrays[0])
        else:
            table = np.atleast_1d(arrays[0])
            table = table.reshape(-1, table.shape[-1]) if table.ndim > 2 else table
            # These many digits give each number back exactly. The '#' keeps the decimal point, so
            # that a row of whole numbers cannot be taken for a header.
            digits = 9 if table.dtype in (np.float32, np.complex64) else 17
            np.savetxt(stream, table, fmt=f"%#.{digits}g", delimiter=TEXT_SEPARATORS[suffix])
