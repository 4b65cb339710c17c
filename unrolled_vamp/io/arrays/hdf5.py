"""The datasets of an HDF5 file. Links and datasets that lead out of the file are not followed."""

from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from unrolled_vamp.io.arrays.binary import MAP_ABOVE_BYTES
from unrolled_vamp.io.arrays.variables import Variable, Variables, check_size


def list_hdf5(path: Path) -> Variables:
    """Every dataset of numbers, by its path. A large, plainly stored one is mapped."""
    variables = {}

    def add(name: str, node: Any) -> None:
        if not isinstance(node, h5py.Dataset) or node.shape is None or not _holds_numbers(node):
            return
        offset = node.id.get_offset()
        if node.nbytes > MAP_ABOVE_BYTES and offset and not node.dtype.names:
            mapped = partial(np.memmap, path, node.dtype, "c", offset, node.shape)
            variables[name] = Variable(node.shape, mapped, is_mapped=True)
        else:
            variables[name] = Variable(node.shape, partial(load, name))

    def load(name: str) -> np.ndarray:
        with h5py.File(path, "r") as file:
            return read_dataset(path, file, file[name])

    with h5py.File(path, "r") as file:
        file.visititems(add)
    return variables


def _holds_numbers(dataset: Any) -> bool:
    return dataset.dtype.kind in "biufc" or dataset.dtype.names == ("real", "imag")


def read_dataset(path: Path, file: Any, dataset: Any) -> np.ndarray:
    """The values of a dataset of this open file."""
    check_size(path, dataset.shape)
    if dataset.external or dataset.is_virtual or dataset.file != file:
        raise ValueError(f"{dataset.name} keeps its data in another file")
    if not _holds_numbers(dataset):
        raise ValueError(f"{dataset.name} does not hold numbers")
    values = np.asarray(dataset[()])
    return values["real"] + 1j * values["imag"] if values.dtype.names else values
