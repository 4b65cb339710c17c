"""A matrix that is read in blocks at every product, and never copied whole."""

import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_detached
from unrolled_vamp.core.chunks import chunk_size
from unrolled_vamp.core.entries import Map, entries
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import abs2, matmul, real_dtype, to_precision
from unrolled_vamp.operators.adjoints import LinearMap
from unrolled_vamp.operators.iterative import IterativeOperator

LARGEST_TO_LOAD = 2**22
"""A matrix of up to this many entries is loaded wherever it is, since its SVD takes seconds."""
# A matrix of 8 or 16 bits in memory is made floats up to this size, which then take 128 MiB. That
# keeps its exact solve, and a network that has it can be saved.
_LARGEST_TO_INFLATE = 2**24
# A block is converted to floating point and multiplied while it is still in the cache. Of the sizes
# that were timed, 2²⁰ entries in rows of this length were the fastest.
_BLOCK_WIDTH = 2**14
_MOST_STEPS = 200  # Of conjugate gradients in one solve, as for any matrix-free operator.


def is_streamed(matrix: Any) -> bool:
    """Whether it is a large matrix on disk, or one of small numbers that floats would inflate."""
    if isinstance(matrix, np.memmap) or _is_dataset(matrix):
        return matrix.ndim == 2 and matrix.size > LARGEST_TO_LOAD
    is_dense = type(matrix) is np.ndarray or getattr(matrix, "layout", None) == torch.strided
    is_compact = is_dense and matrix.ndim == 2 and matrix.itemsize <= 2
    is_fixed = not getattr(matrix, "requires_grad", False)
    return is_compact and is_fixed and math.prod(matrix.shape) > _LARGEST_TO_INFLATE


class LargeMatrix(IterativeOperator):
    """An M×N matrix whose products are costly passes, which autograd cannot see into.

    It is complex if ``like`` is, and computes on that device. A subclass gives ‖A‖_F² and defines
    :meth:`multiply`.
    """

    def __init__(self, shape: tuple[int, int], squared_norm: float, like: Tensor) -> None:
        super().__init__(shape[1:], shape[:1], _MOST_STEPS, None)
        if not squared_norm > 0:
            raise InputError("The matrix A is all zero, so y says nothing about x.")
        self._energy = torch.tensor([squared_norm], dtype=torch.float64)
        self.is_complex = like.is_complex()
        self.to(like.device)

    def multiply(self, values: Tensor, is_adjoint: bool) -> Tensor:
        """A or Aᴴ times the values, in one pass. A long job wraps this, to store its results."""
        raise NotImplementedError

    def product(self, x: Tensor) -> Tensor:
        return self._differentiable(x, False)

    def adjoint_product(self, y: Tensor) -> Tensor:
        return self._differentiable(y, True)

    def _differentiable(self, values: Tensor, is_adjoint: bool) -> Tensor:
        return LinearMap.apply(
            to_precision(values, values),
            lambda given: self.multiply(given, is_adjoint),
            lambda gradient: self.multiply(gradient, not is_adjoint),
        )


class Streamed(LargeMatrix):
    """y = A[rows] x, for an array, a tensor, a ``numpy.memmap`` or an ``h5py.Dataset`` A.

    The entries may be of any numeric type, and stay where they are. Each product reads them once,
    in the order in which they are stored. So does the constructor, which checks them. A
    ``function`` is applied to each entry as it is read.

    >>> A = Streamed(np.array([[1, -1], [2, 0], [0, 3]], np.int8), rows=slice(1, 3))
    >>> A(torch.tensor([1.0, 2.0])), A.adjoint(torch.tensor([1.0, 1.0]))
    (tensor([2., 6.]), tensor([2., 3.]))
    """

    def __init__(
        self, matrix: Any, rows: slice = slice(None), function: Map = lambda block: block
    ) -> None:
        if len(matrix.shape) != 2 or not (own := range(matrix.shape[0])[rows]) or own.step != 1:
            raise InputError(
                "The matrix A must have shape (M, N), and give each rank a run of at least one "
                f"row. It has shape {tuple(matrix.shape)}."
            )
        corner = function(check_detached("The matrix A", matrix[own.start : own.start + 1, :1]))
        # A copy of the operator shares these functions, and so never copies the matrix.
        self._blocks = lambda *how: _blocks(matrix, own, function, *how)
        self._mapped = lambda then: Streamed(matrix, rows, lambda block: then(function(block)))
        total = 0.0
        for down, across, block in self._blocks(torch.float64, corner.device):
            total += float(torch.linalg.vector_norm(block).square())
            if not math.isfinite(total):
                row, column = divmod(int(abs2(block).argmax()), block.shape[1])
                raise InputError(
                    f"The matrix A holds {block[row, column].item()} at index "
                    f"{[own[down][row], across.start + column]}. Every entry must be finite."
                )
        super().__init__((len(own), matrix.shape[1]), total, corner)

    def entrywise(self, function: Map) -> "Streamed":
        return self._mapped(function)

    def multiply(self, values: Tensor, is_adjoint: bool) -> Tensor:
        # Aᴴ y is the conjugate of yᴴ A, which spares the conjugate of each block.
        vectors = values.reshape(-1, values.shape[-1])
        vectors = vectors.conj_physical() if is_adjoint else vectors
        dtype = values.dtype.to_complex() if self.is_complex else values.dtype
        (length,) = self.input_shape if is_adjoint else self.output_shape
        result = vectors.new_zeros(len(vectors), length, dtype=dtype)
        for rows, columns, block in self._blocks(real_dtype(values), values.device):
            if is_adjoint:
                result[:, columns] += matmul(vectors[:, rows], block)
            else:
                result[:, rows] += matmul(vectors[:, columns], block.T)
        return (result.conj_physical() if is_adjoint else result).view(*values.shape[:-1], length)


def _blocks(
    matrix: Any, own: range, function: Map, precision: torch.dtype, device: torch.device
) -> Iterator[tuple[slice, slice, Tensor]]:
    """The blocks of a matrix's ``own`` rows, each after its rows among those and its columns.

    They share one buffer, so a block is good only until the next one is asked for.
    """
    strides = matrix.stride() if isinstance(matrix, Tensor) else getattr(matrix, "strides", (1, 1))
    is_by_column = abs(strides[0]) < abs(strides[1])
    order = -1 if is_by_column else 1  # As a step, it puts the axis that changes slower first.
    slow, fast = [own, range(matrix.shape[1])][::order]
    # HDF5 decompresses a whole chunk for any entry of it, so a block is made of whole chunks.
    tall, wide = matrix.chunks or (1, 1) if _is_dataset(matrix) else (1, 1)
    width = wide * max(1, min(len(fast), _BLOCK_WIDTH) // wide)
    height = tall * max(1, 2 * chunk_size(width, device) // tall)
    if type(matrix) in (np.ndarray, np.memmap) and matrix.dtype.isnative and min(strides) >= 0:
        with warnings.catch_warnings(action="ignore"):  # It may be read-only, and is only read.
            matrix = torch.from_numpy(matrix)
    buffer = None
    for place in itertools.product(_runs(slow, height), _runs(fast, width)):
        rows, columns = place[::order]
        try:
            block = entries(matrix[rows, columns], "The matrix A").to(device)
        except OSError as error:  # HDF5 finds a damaged chunk only when it reads it.
            raise InputError(f"The file of the matrix A may be damaged: {error}") from error
        if block.dtype != (dtype := precision.to_complex() if block.is_complex() else precision):
            buffer = block.new_empty(height * width, dtype=dtype) if buffer is None else buffer
            target = buffer[: block.numel()].view(block.shape[::order])
            block = (target.T if is_by_column else target).copy_(block)
        yield slice(rows.start - own.start, rows.stop - own.start), columns, function(block)


def _is_dataset(matrix: Any) -> bool:
    """Whether it is an HDF5 dataset. That shows in a method, so h5py need not be imported."""
    return hasattr(matrix, "read_direct")


def _runs(span: range, size: int) -> list[slice]:
    """The span, cut at the multiples of ``size``."""
    starts = range(span.start - span.start % size, span.stop, size)
    return [slice(max(start, span.start), min(start + size, span.stop)) for start in starts]
