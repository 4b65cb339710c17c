"""The writers of arrays. Each writes a file whole or not at all."""

from collections.abc import Mapping
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import ArrayLike

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays.bart import write_cfl
from unrolled_vamp.io.arrays.binary import to_numpy
from unrolled_vamp.io.atomic import PathLike, atomic_write, check_destination, check_unused

TEXT_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": " "}
WRITTEN_FORMATS = (".npy", ".npz", ".mat", ".h5", ".hdf5", ".cfl", *TEXT_SEPARATORS)


def check_writable(path: PathLike, overwrite: bool = False) -> Path:
    """The path, if an array can be written there. Call it before long work."""
    if Path(path).suffix.lower() not in WRITTEN_FORMATS:
        raise InputError(f"Cannot write {path}. End its name in {', '.join(WRITTEN_FORMATS)}.")
    return check_destination(path) if overwrite else check_unused(path)


def check_fits(path: Path, size_in_bytes: int) -> None:
    """Refuse an array that is too large for the file's format."""
    if path.suffix.lower() == ".mat" and size_in_bytes >= 2**31:
        raise InputError(f"{path}: a variable in a .mat file is limited to 2 GiB. Use .npz.")


def write_array(path: PathLike, array: ArrayLike, name: str = "x", overwrite: bool = False) -> None:
    """Write an array, whole or not at all. ``name`` is its name in a file that names it."""
    path, array = Path(path), to_numpy(array)
    suffix = path.suffix.lower()
    if suffix in (".npz", ".mat"):
        write_arrays(path, {name: array}, overwrite)
        return
    check_writable(path, overwrite)
    with atomic_write(path, overwrite=overwrite) as temporary:
        if suffix == ".cfl":
            write_cfl(temporary, array)
        elif suffix in (".h5", ".hdf5"):
            with h5py.File(temporary, "w") as file:
                file[name] = array
        elif suffix == ".npy":
            with temporary.open("wb") as stream:  # Given a name, NumPy would add to .NPY.
                np.save(stream, array, allow_pickle=False)
        else:
            digits = 9 if array.dtype in (np.float32, np.complex64) else 17
            table = array.reshape(-1, array.shape[-1]) if array.ndim > 2 else np.atleast_1d(array)
            # '#' keeps the decimal point, so that no row of values reads as a header.
            np.savetxt(temporary, table, fmt=f"%#.{digits}g", delimiter=TEXT_SEPARATORS[suffix])


def write_arrays(path: PathLike, arrays: Mapping[str, ArrayLike], overwrite: bool = False) -> None:
    """Write named arrays to one ``.npz`` or ``.mat`` file, whole or not at all."""
    import scipy.io

    path, suffix = Path(path), Path(path).suffix.lower()
    if suffix not in (".npz", ".mat"):
        raise InputError(f"Cannot write named arrays to {path}. End its name in .npz or .mat.")
    check_writable(path, overwrite)
    named = {name: to_numpy(array) for name, array in arrays.items()}
    for array in named.values():
        check_fits(path, array.nbytes)
    with atomic_write(path, overwrite=overwrite) as temporary, temporary.open("wb") as stream:
        if suffix == ".mat":
            scipy.io.savemat(stream, named, oned_as="column")
        else:
            np.savez(stream, **named)  # type: ignore[arg-type]
