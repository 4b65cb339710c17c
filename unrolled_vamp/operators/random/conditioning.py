"""Random matrices that are drawn one product at a time, given the products so far.

Each keeps orthonormal directions and their images. A vector's part along those directions has a
known image; the rest is one new direction, whose image is drawn from its conditional law.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_positive
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import abs2

MEMORY_LIMIT = 4 * 2**30


class Rows:
    """A growing list of vectors for each of several matrices: ``values`` is (matrices, k, n)."""

    def __init__(self, matrices: int, length: int, dtype: torch.dtype) -> None:
        self.storage = torch.empty(matrices, 0, length, dtype=dtype)
        self.count, self.length = 0, length

    @property
    def values(self) -> Tensor:
        return self.storage[:, : self.count]

    def append(self, row: Tensor) -> None:
        if self.count == self.storage.shape[1]:
            # Made outside inference mode, so that the matrix stays usable after it.
            with torch.inference_mode(False):
                larger = row.new_empty(len(row), max(2 * self.count, 24), self.length)
            larger[:, : self.count] = self.values
            self.storage = larger
        self.storage[:, self.count] = row[:, 0]
        self.count += 1

    def coordinates(self, x: Tensor) -> Tensor:
        return (x.conj() @ self.values.to(x.device).mT).conj()

    def combine(self, coordinates: Tensor) -> Tensor:
        return coordinates @ self.values.to(coordinates.device)

    def split(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """x's coordinates in these orthonormal rows, and the length and direction of the rest."""
        size, coordinates = _norm(x), self.coordinates(x)
        rest = x - self.combine(coordinates)
        length = _norm(rest)
        if (length < 0.1 * size).any():  # cancellation has cost digits: orthogonalize again
            rest = rest - self.combine(self.coordinates(rest))
            length = _norm(rest)
        new = length > 1e-13 * size  # false for NaN, which must not enter the matrix
        return coordinates, length.where(new, 0), (rest / length).where(new, 0)


class LazyMatrix(ABC):
    """``matrices`` independent random matrices, applied along the last two axes (matrices, n)."""

    def __init__(
        self,
        shape: tuple[int, int],
        seed: int,
        matrices: int,
        is_complex: bool,
        memory_limit: float,
        stream: int = 1,
    ) -> None:
        self.matrices = check_count("matrices", matrices)
        self.memory_limit = check_positive("memory_limit", memory_limit)
        self.dtype = torch.complex128 if is_complex else torch.float64
        # The stream keeps seed 0 here apart from the seed 0 that drew the user's signal.
        self.random = np.random.default_rng([0x1A27 + stream, check_count("seed", seed, 0, 2**64)])
        self.rows, self.columns = shape
        self.directions, self.images = self._rows(self.columns), self._rows(self.rows)

    def product(self, x: Tensor, adjoint: bool = False) -> Tensor:
        """A x or Aᴴ x, differentiable in x."""
        if self.matrices > 1 and x.shape[-2:-1] != (self.matrices,):
            raise InputError(
                f"These are {self.matrices} independent matrices, so the last batch axis must "
                f"hold {self.matrices} signals, but the shape is {tuple(x.shape)}."
            )
        if x.is_complex() and not self.dtype.is_complex:
            return torch.complex(*self.product(torch.stack([x.real, x.imag]), adjoint))
        dtype = x.dtype.to_complex() if self.dtype.is_complex else x.dtype
        return _Product.apply(x.to(dtype), self, adjoint)

    def multiply(self, x: Tensor, adjoint: bool) -> Tensor:
        directions, images = self.tables(adjoint)
        self._check_memory(x.numel() // (self.matrices * directions.length), directions)
        vectors = x.to(self.dtype).reshape(-1, self.matrices, 1, x.shape[-1])
        results = vectors.new_empty(*vectors.shape[:-1], images.length)
        for index, vector in enumerate(vectors):
            if self.matrices == 1 and directions.count == directions.length:  # all is known
                results[index:] = images.combine(directions.coordinates(vectors[index:]))
                break
            coordinates, length, direction = directions.split(vector)
            results[index] = images.combine(coordinates)
            if length.any():
                image = self.draw_image(direction, adjoint) * (length > 0)
                directions.append(direction)
                images.append(image)
                results[index].addcmul_(image, length)
        results.masked_fill_(~_norm(vectors).isfinite(), math.nan)
        return results.reshape(*x.shape[:-1], images.length).to(x.dtype)

    @abstractmethod
    def tables(self, adjoint: bool) -> tuple[Rows, Rows]:
        """The directions on which the matrix, or its adjoint, is known, and their images."""

    @abstractmethod
    def draw_image(self, direction: Tensor, adjoint: bool) -> Tensor:
        """The image of a unit vector that is orthogonal to the known directions."""

    def _rows(self, length: int) -> Rows:
        return Rows(self.matrices, length, self.dtype)

    def _normal(self, length: int, device: torch.device) -> Tensor:
        parts = 2 if self.dtype.is_complex else 1
        draw = torch.from_numpy(self.random.standard_normal((self.matrices, 1, parts * length)))
        return (draw.view(self.dtype) / math.sqrt(2) if parts == 2 else draw).to(device)

    def _check_memory(self, asked: int, directions: Rows) -> None:
        tables = {*self.tables(False), *self.tables(True)}
        entry = self.matrices * self.dtype.itemsize
        held = entry * sum(table.count * table.length for table in tables)
        each = entry * (self.rows + self.columns)
        needed = held + each * min(asked, max(directions.length - directions.count, 0))
        if needed > self.memory_limit:
            raise InputError(
                f"A lazy matrix remembers every product, here at {each / 2**20:.3g} MiB each. "
                f"{asked} more would take it to {needed / 2**30:.3g} GiB, past its limit of "
                f"{self.memory_limit / 2**30:.3g} GiB. Use a new matrix for each run or each few "
                "signals, or raise memory_limit."
            )


class HaarMatrix(LazyMatrix):
    """Given V aᵢ = bᵢ, V is Haar from the complement of the aᵢ to that of the bᵢ."""

    def tables(self, adjoint: bool) -> tuple[Rows, Rows]:
        return (self.images, self.directions) if adjoint else (self.directions, self.images)

    def draw_image(self, direction: Tensor, adjoint: bool) -> Tensor:
        return self.tables(adjoint)[1].split(self._normal(self.rows, direction.device))[2]


class GaussianMatrix(LazyMatrix):
    """Variance 1/rows. Given Aᴴ cⱼ = dⱼ, A a is Σ cⱼ (dⱼᴴ a) plus fresh noise outside the cⱼ."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.adjoint_tables = self._rows(self.rows), self._rows(self.columns)

    def tables(self, adjoint: bool) -> tuple[Rows, Rows]:
        return self.adjoint_tables if adjoint else (self.directions, self.images)

    def draw_image(self, direction: Tensor, adjoint: bool) -> Tensor:
        seen, seen_images = self.tables(not adjoint)
        noise = self._normal(seen.length, direction.device) / math.sqrt(self.rows)
        return noise + seen.combine(seen_images.coordinates(direction) - seen.coordinates(noise))


class GOEMatrix(LazyMatrix):
    """Given W aᵢ = bᵢ, W a is Σ aᵢ (bᵢᵀ a) plus fresh noise, of double variance along a."""

    def tables(self, adjoint: bool) -> tuple[Rows, Rows]:
        return self.directions, self.images

    def draw_image(self, direction: Tensor, adjoint: bool) -> Tensor:
        noise = self._normal(self.rows, direction.device) / math.sqrt(self.rows)
        noise = noise + (math.sqrt(2) - 1) * (noise @ direction.mT) * direction
        known = self.images.coordinates(direction) - self.directions.coordinates(noise)
        return noise + self.directions.combine(known)


class _Product(torch.autograd.Function):
    """The gradient of a product is one more product, with the same matrix."""

    @staticmethod
    def forward(context: Any, x: Tensor, matrix: LazyMatrix, adjoint: bool) -> Tensor:
        context.matrix, context.adjoint = matrix, adjoint
        return matrix.multiply(x, adjoint)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.matrix.product(gradients[0], not context.adjoint), None, None


def _norm(x: Tensor) -> Tensor:
    return abs2(x).sum(-1, keepdim=True).sqrt()
