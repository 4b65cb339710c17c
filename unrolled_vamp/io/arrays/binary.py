"""Readers of NumPy's, SciPy's, PyTorch's and safetensors' files. None runs code from a file."""

import contextlib
import math
import pickle
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import safetensors
import scipy.sparse
import torch
from numpy.lib import format as npy
from numpy.typing import ArrayLike

from unrolled_vamp.core.entries import check_unmasked
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import to_precision
from unrolled_vamp.io.arrays.variables import (
    LIMIT,
    Variable,
    Variables,
    check_size,
    densify,
    read_raw,
)


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape of a ``.npy`` array, whether it is in Fortran order, and its type."""
    is_version_1 = npy.read_magic(stream) == (1, 0)
    read = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    return read(stream, max_header_size=2**17)  # The default refuses a table of 500 named columns.


def _not_numbers(place: str, dtype: np.dtype) -> InputError:
    held = (
        "pickled Python objects, which are never loaded"
        if dtype.hasobject
        else f"type {dtype!s:.80}"
    )
    return InputError(f"{place} holds {held}. Save it as one array of numbers.")


def read_npy(path: Path, load: Callable[..., np.ndarray] = read_raw) -> np.ndarray:
    """Read a ``.npy`` file. A large one is mapped, so that it need not fit in memory.

    ``load`` gets the path, and the data's dtype, shape, offset and order.
    """
    with path.open("rb") as stream:
        (shape, is_fortran, dtype), offset = _read_header(stream), stream.tell()
    if dtype.kind not in "biufc":
        raise _not_numbers(str(path), dtype)
    held, declared = path.stat().st_size - offset, math.prod(shape) * dtype.itemsize
    if held < declared:
        check_size(path, shape)
        raise InputError(
            f"{path} is truncated: its data ends after {held:,} of {declared:,} bytes. "
            "Copy or save it again."
        )
    return load(path, dtype=dtype, shape=shape, offset=offset, order="F" if is_fortran else "C")


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Variables]:
    """The arrays of ``numpy.savez``, or the one matrix of ``scipy.sparse.save_npz``."""
    with zipfile.ZipFile(path) as archive:
        headers = {
            member.removesuffix(".npy"): _read_header(archive.open(member))
            for member in archive.namelist()
            if member.endswith(".npy") and not member.startswith("__MACOSX/")
        }
    numeric = {name: shape for name, (shape, _, dtype) in headers.items() if dtype.kind in "biufc"}
    if headers and not numeric:
        name, (_, _, dtype) = next(iter(headers.items()))
        raise _not_numbers(f"{path}:{name}", dtype)
    with np.load(path, allow_pickle=False) as arrays:
        if {"format", "shape", "data"} <= headers.keys() and headers["format"][2].kind in "SU":
            for name, (shape, _, dtype) in headers.items():  # SciPy loads every member.
                check_size(path, shape if name in numeric else (*shape, dtype.itemsize))
            shape = tuple(arrays["shape"][:32].tolist())
            yield {"matrix": Variable(shape, lambda: densify(scipy.sparse.load_npz(path)))}
        else:
            yield {name: Variable(numeric[name], partial(arrays.get, name)) for name in numeric}


def to_numpy(array: ArrayLike | torch.Tensor) -> np.ndarray:
    """The values of an array, or of a tensor on any device and with or without a gradient."""
    check_unmasked(array, "The array")
    if not isinstance(array, torch.Tensor):
        return np.asarray(array)
    tensor = array.detach().dequantize() if array.is_quantized else array.detach().to_dense()
    # NumPy has no bfloat16, no 8-bit floats and no complex numbers of half precision.
    if tensor.dtype == torch.complex32 or (tensor.is_floating_point() and tensor.itemsize < 4):
        tensor = to_precision(tensor, tensor)
    return tensor.numpy(force=True)


@contextlib.contextmanager
def open_pt(path: Path) -> Iterator[Variables]:
    """A tensor, or a dictionary of tensors, saved by ``torch.save``."""
    if zipfile.is_zipfile(path):  # torch.load unpacks the whole archive at once.
        with zipfile.ZipFile(path) as archive:
            check_size(path, (sum(member.file_size for member in archive.infolist()) // 8,))
    try:
        with path.open("rb") as stream, torch.sparse.check_sparse_tensor_invariants():
            held = torch.load(stream, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        # A TorchScript program is healthy too, but torch refuses it with a RuntimeError.
        if isinstance(error, RuntimeError) and "TorchScript" not in str(error):
            raise
        raise InputError(
            f"{path} holds something other than tensors, and other pickled objects are never "
            "loaded. Save a tensor or a dictionary of tensors."
        ) from None
    named = held if isinstance(held, dict) else {"tensor": held}
    yield {
        str(name): Variable(tuple(tensor.shape), partial(to_numpy, tensor))
        for name, tensor in named.items()
        if isinstance(tensor, torch.Tensor)
    }


@contextlib.contextmanager
def open_safetensors(path: Path) -> Iterator[Variables]:
    """The tensors of a ``.safetensors`` file."""

    def load(name: str) -> np.ndarray:
        return to_numpy(tensors.get_tensor(name)).copy()  # The tensor is a view of the file.

    try:
        with safetensors.safe_open(path, framework="pt") as tensors:
            yield {
                name: Variable(tuple(tensors.get_slice(name).get_shape()), partial(load, name))
                for name in list(tensors.keys())
            }
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is truncated, or its header declares more than it holds ({error}); {LIMIT}. "
            "Copy or save it again."
        ) from None
