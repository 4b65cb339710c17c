"""A sparse matrix that is too large to factorize."""

import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.shapes import Shape, check_shape
from unrolled_vamp.core.tensors import abs2, real_dtype, to_complex
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.operators.iterative import IterativeOperator


@register
class Sparse(IterativeOperator):
    """A SciPy or torch sparse M×N matrix. ``shape`` is the signal's, flattened row by row.

    >>> Sparse(torch.eye(4).to_sparse(), shape=(2, 2))(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    tensor([1., 2., 3., 4.])
    """

    places: Tensor
    transposed_places: Tensor

    def __init__(
        self,
        matrix: Any,
        shape: Shape | None = None,
        iterations: int = 200,
        tolerance: float = 1e-5,
    ) -> None:
        if hasattr(matrix, "tocoo"):
            listed = matrix.tocoo()
            places = torch.from_numpy(np.array(listed.coords, dtype=np.int64))
            matrix = _checked(places, listed.data, listed.shape)
        if not isinstance(matrix, Tensor) or matrix.ndim != 2:
            raise InputError("Sparse takes a SciPy or torch sparse matrix of shape (M, N).")
        matrix = matrix.detach().to_sparse().coalesce()
        measured, (columns,) = (check_shape("the matrix's shape", n) for n in matrix.shape)
        self.shape = check_shape("shape", columns if shape is None else shape)
        if math.prod(self.shape) != columns:
            raise InputError(f"shape {self.shape} does not hold the matrix's {columns} columns.")
        super().__init__(self.shape, measured, iterations, tolerance)
        transposed = matrix.t().coalesce()
        self.values = FixedArray(check_finite("The matrix's list of values", matrix.values()))
        self.transposed_values = FixedArray(transposed.values().conj())
        self.register_buffer("places", matrix.indices().clone())
        self.register_buffer("transposed_places", transposed.indices().clone())
        self.is_complex = self.values.is_complex
        self.to(matrix.device).calibrate()

    def config(self) -> dict[str, Any]:
        names = ("places", "values", "rows", "shape", "iterations", "tolerance")
        return {name: getattr(self, name) for name in names}

    @classmethod
    def from_config(cls, places: Any, values: Any, rows: int, shape: Shape, **options: Any) -> Self:
        """The matrix with these values at these places, which are shaped (2, count)."""
        size = (rows, math.prod(check_shape("shape", shape)))
        return cls(_checked(torch.as_tensor(places), values, size), shape, **options)

    def energy(self, like: Tensor) -> Tensor:
        return abs2(self.values.like(like)).sum().reshape(1).to(real_dtype(like))

    def product(self, x: Tensor) -> Tensor:
        return _multiply(self.places, self.values.like(x), self.rows, x.flatten(-len(self.shape)))

    def adjoint_product(self, y: Tensor) -> Tensor:
        flat = _multiply(self.transposed_places, self.transposed_values.like(y), self.columns, y)
        return flat.unflatten(-1, self.shape)


def _checked(places: Tensor, values: Any, size: tuple[int, ...]) -> Tensor:
    values = check_finite("The matrix's list of values", values)
    return torch.sparse_coo_tensor(places, values, size, check_invariants=True)


def _multiply(places: Tensor, values: Tensor, rows: int, x: Tensor) -> Tensor:
    if values.is_complex() or x.is_complex():
        values, x = to_complex(values), to_complex(x)
    size = (rows, x.shape[-1])
    matrix = torch.sparse_coo_tensor(
        places, values, size, check_invariants=False, is_coalesced=True
    )
    return (matrix @ x.reshape(-1, size[1]).T.contiguous()).T.reshape(*x.shape[:-1], rows)
