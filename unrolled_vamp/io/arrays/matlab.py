"""The reader of MATLAB's files: versions 4 to 7 through SciPy, version 7.3 through HDF5."""

import contextlib
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io
import scipy.sparse

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays.hdf5 import read_dataset
from unrolled_vamp.io.arrays.variables import Variable, Variables, densify

NUMERIC_CLASSES = {"double", "single", "logical", "sparse"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


@contextlib.contextmanager
def open_mat(path: Path) -> Iterator[Variables]:
    """The numeric variables of a ``.mat`` file, oriented as MATLAB shows them."""
    with path.open("rb") as stream:
        if re.fullmatch(rb"# Created by Octave.|[-+.\deE\s]+", stream.read(20)):
            raise InputError(f"{path} was saved as text. Save it again with save -v7.")
    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            yield {
                name: Variable(shape, partial(_load_hdf5, path, node, shape))
                for name, node in file.items()
                if (shape := _hdf5_shape(node)) is not None
            }
    else:
        yield {
            name: Variable(tuple(shape), partial(_load_classic, path, name))
            for name, shape, kind in scipy.io.whosmat(path, appendmat=False)
            if kind in NUMERIC_CLASSES and not name.startswith("__")
        }


def _load_classic(path: Path, name: str) -> np.ndarray:
    value = scipy.io.loadmat(path, appendmat=False, variable_names=[name])[name]
    return densify(value) if scipy.sparse.issparse(value) else value


def _hdf5_shape(node: Any) -> tuple[int, ...] | None:
    """MATLAB's shape of a numeric variable; None for text, cells and structs."""
    kind = node.attrs.get("MATLAB_class", "double")
    if (kind.decode() if isinstance(kind, bytes) else kind) not in NUMERIC_CLASSES:
        return None
    if "MATLAB_sparse" in node.attrs:
        return int(node.attrs["MATLAB_sparse"]), node["jc"].size - 1
    if not isinstance(node, h5py.Dataset):
        return None
    # An empty variable stores its dimensions in place of data.
    return (0, 0) if node.attrs.get("MATLAB_empty") else node.shape[::-1]


def _load_hdf5(path: Path, node: Any, shape: tuple[int, ...]) -> np.ndarray:
    if "MATLAB_sparse" not in node.attrs:
        return read_dataset(path, node).T  # MATLAB stores its arrays in column-major order.
    if "data" not in node:  # A sparse matrix of zeros stores no values.
        return np.zeros(shape)
    values, rows, starts = (read_dataset(path, node[part]).ravel() for part in ("data", "ir", "jc"))
    return densify(scipy.sparse.csc_array((values, rows.astype(int), starts.astype(int)), shape))
