"""A sparse matrix that is too large to factorize."""

import math
import warnings
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_detached, check_nonzero
from unrolled_vamp.core.entries import Map
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.shapes import Shape, check_shape
from unrolled_vamp.core.tensors import abs2, as_tensor, full_precision, is_concrete, real_dtype
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.operators.adjoints import LinearMap
from unrolled_vamp.operators.iterative import IterativeOperator

Entries = tuple["Pattern", Tensor]
"""A sparse matrix: where its entries are, and their values."""

_VALUES = "The matrix's list of values"


@register
class Sparse(IterativeOperator):
    """y = A x for a SciPy or torch sparse M×N matrix, solved by conjugate gradients.

    x is (*batch, *shape), and is flattened row by row. By default ``shape`` is (N,). y is
    (*batch, M). :class:`IterativeOperator` describes ``iterations`` and ``tolerance``.

    >>> Sparse(torch.eye(4).to_sparse(), shape=(2, 2))(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    tensor([1., 2., 3., 4.])
    """

    def __init__(
        self,
        matrix: Any,
        shape: Shape | None = None,
        iterations: int = 200,
        tolerance: float | None = None,
    ) -> None:
        if hasattr(matrix, "tocoo"):
            listed = matrix.tocoo()
            places = torch.from_numpy(np.array(listed.coords, dtype=np.int64))
            matrix = _checked(places, listed.data, listed.shape)
        if not isinstance(matrix, Tensor) or matrix.ndim != 2:
            raise InputError("Sparse takes a SciPy or torch sparse matrix of shape (M, N).")
        matrix = matrix.to_sparse().coalesce()
        values = check_nonzero(_VALUES, check_detached("The matrix A", matrix.values()))
        measured, (columns,) = (check_shape("the matrix's shape", n) for n in matrix.shape)
        self.shape = check_shape("shape", columns if shape is None else shape)
        if math.prod(self.shape) != columns:
            raise InputError(f"shape {self.shape} does not hold the matrix's {columns} columns.")
        super().__init__(self.shape, measured, iterations, tolerance)
        transposed = matrix.t().coalesce()
        self.values = FixedArray(values)
        self.transposed_values = FixedArray(transposed.values().conj())
        self.register_buffer("places", matrix.indices().clone())
        self.register_buffer("transposed_places", transposed.indices().clone())
        self.pattern, self.transposed_pattern = _pattern(matrix), _pattern(transposed)
        self.is_complex = self.values.is_complex
        self.to(matrix.device)

    def config(self) -> dict[str, Any]:
        names = ("places", "values", "rows", "shape", "iterations", "tolerance")
        return {name: getattr(self, name) for name in names}

    @classmethod
    def from_config(cls, places: Any, values: Any, rows: int, shape: Shape, **options: Any) -> Self:
        """The matrix with these values at these places, which are shaped (2, count)."""
        size = (rows, math.prod(check_shape("shape", shape)))
        return cls(_checked(torch.as_tensor(places), values, size), shape, **options)

    def entrywise(self, function: Map) -> Self:
        return self.from_config(self.places, function(self.values.value), self.rows, self.shape)

    def energy(self, like: Tensor) -> Tensor:
        return abs2(self.values.like(like)).sum().reshape(1).to(real_dtype(like))

    def product(self, x: Tensor) -> Tensor:
        return sparse_product(x.flatten(-len(self.shape)), *self._entries(x))

    def adjoint_product(self, y: Tensor) -> Tensor:
        return sparse_product(y, *self._entries(y)[::-1]).unflatten(-1, self.shape)

    def _entries(self, like: Tensor) -> list[Entries]:
        """A and Aᴴ in the precision of ``like``."""
        return [
            (self.pattern, self.values.like(like)),
            (self.transposed_pattern, self.transposed_values.like(like)),
        ]


def _checked(places: Tensor, values: Any, size: tuple[int, ...]) -> Tensor:
    """A torch sparse matrix, with its places checked against its size."""
    return torch.sparse_coo_tensor(places, as_tensor(values, _VALUES), size, check_invariants=True)


class Pattern(nn.Module):
    """The CSR indices of a matrix: row i has the columns ``indices[starts[i]:starts[i + 1]]``."""

    def __init__(self, starts: Tensor, indices: Tensor) -> None:
        super().__init__()
        self.starts = nn.Buffer(starts.int(), persistent=False)
        self.indices = nn.Buffer(indices.int(), persistent=False)

    def multiply(self, values: Tensor, columns: Tensor) -> Tensor:
        """The matrix with these real values, times real or complex columns."""
        if columns.is_complex():  # Real pairs are several times faster than a complex product.
            parts = self.multiply(values, torch.view_as_real(columns.resolve_conj()).flatten(1))
            return torch.view_as_complex(parts.unflatten(1, (-1, 2)).contiguous())
        size = (len(self.starts) - 1, len(columns))
        if not is_concrete(columns):  # Compile, export and vmap do not support CSR tensors.
            entries = torch.arange(len(values), device=values.device)
            rows = torch.searchsorted(self.starts, entries, right=True) - 1
            terms = values[:, None] * columns[self.indices]
            return terms.new_zeros(size[0], terms.shape[1]).index_add(0, rows, terms)
        with warnings.catch_warnings(), full_precision(columns):
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant)")
            matrix = torch.sparse_csr_tensor(
                self.starts, self.indices, values.contiguous(), size, check_invariants=False
            )
            return matrix @ columns


def sparse_product(x: Tensor, matrix: Entries, adjoint: Entries) -> Tensor:
    """A sparse ``matrix`` times the last axis of x. Its ``adjoint`` gives the gradient."""
    if x.requires_grad and is_concrete(x):
        # Torch's own gradient would transpose the matrix at each call.
        return LinearMap.apply(
            x,
            lambda x: sparse_product(x, matrix, adjoint),
            lambda y: sparse_product(y, adjoint, matrix),
        )
    (pattern, values), columns = matrix, x.reshape(-1, x.shape[-1]).T.contiguous()
    result = pattern.multiply(values.real, columns)
    if values.is_complex():
        result = result + 1j * pattern.multiply(values.imag, columns)
    return result.T.reshape(*x.shape[:-1], len(result))


def _pattern(matrix: Tensor) -> Pattern:
    """The CSR indices of a coalesced COO matrix."""
    rows, columns = matrix.indices()
    bounds = torch.arange(len(matrix) + 1, device=rows.device)
    return Pattern(torch.searchsorted(rows, bounds), columns)
