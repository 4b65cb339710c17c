"""Random matrices that are drawn one product at a time, conditioned on the products so far.

A matrix remembers orthonormal directions and their images. The part of a vector that lies along
those directions has a known image. The remainder is one new direction, whose image is drawn from
its conditional distribution and then remembered too.
"""

import math
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_positive
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.operators.adjoints import LinearMap
from unrolled_vamp.operators.base import Operator

MEMORY_LIMIT = 4 * 2**30  # in bytes


class VectorList:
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
        """The inner products of x with the vectors."""
        return (x.conj() @ self.values.to(x.device).mT).conj()

    def combine(self, coordinates: Tensor) -> Tensor:
        """The linear combination of the vectors with these coefficients."""
        return coordinates @ self.values.to(coordinates.device)

    def split(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gram-Schmidt: x's coordinates, and the length and direction of what is left of x."""
        size, coordinates = _norm(x), self.coordinates(x)
        rest = x - self.combine(coordinates)
        length = _norm(rest)
        if (length < 0.1 * size).any():  # Cancellation has cost digits, so orthogonalize again.
            rest = rest - self.combine(self.coordinates(rest))
            length = _norm(rest)
        new = length > 1e-13 * size  # False for NaN, which must not be remembered.
        return coordinates, length.where(new, 0), (rest / length).where(new, 0)


class LazyMatrix(Operator, ABC):
    """``matrices`` independent random matrices, applied along the last two axes (matrices, n).

    ``known[False]`` holds the directions on which A is known and their images, and ``known[True]``
    those of Aᴴ. Subclasses define :meth:`draw_image`.
    """

    isotropic = True

    def __init__(
        self,
        shape: tuple[int, int],
        seed: int,
        matrices: int,
        is_complex: bool,
        memory_limit: float,
        stream: int = 1,
    ) -> None:
        super().__init__((check_count("columns", shape[1]),), (check_count("rows", shape[0]),))
        self.matrices, self.is_complex = check_count("matrices", matrices), is_complex
        self.memory_limit = check_positive("memory_limit", memory_limit)
        self.dtype = torch.complex128 if is_complex else torch.float64
        # The arbitrary prefix keeps these draws apart from a user's own with the same seed.
        self.random = np.random.default_rng([0x1A27 + stream, check_count("seed", seed, 0, 2**64)])
        self.known = {
            False: (self._new_list(self.columns), self._new_list(self.rows)),
            True: (self._new_list(self.rows), self._new_list(self.columns)),
        }

    @abstractmethod
    def draw_image(self, direction: Tensor, adjoint: bool) -> Tensor:
        """The image of a unit vector that is orthogonal to the known directions."""

    def adjoint_product(self, y: Tensor) -> Tensor:
        return self.product(y, adjoint=True)

    def product(self, x: Tensor, adjoint: bool = False) -> Tensor:
        """A x or Aᴴ x, differentiable in x."""
        if self.matrices > 1 and x.shape[-2:-1] != (self.matrices,):
            raise InputError(
                f"These are {self.matrices} independent matrices, so the last batch axis must "
                f"hold {self.matrices} signals, but the shape is {tuple(x.shape)}."
            )
        if x.is_complex() and not self.is_complex:
            return torch.complex(*self.product(torch.stack([x.real, x.imag]), adjoint))
        dtype = x.dtype.to_complex() if self.is_complex else x.dtype
        maps = partial(self._multiply, adjoint), partial(self._multiply, not adjoint)
        return LinearMap.apply(x.to(dtype), *maps)

    def _multiply(self, adjoint: bool, x: Tensor) -> Tensor:
        directions, images = self.known[adjoint]
        self._check_memory(x.numel() // (self.matrices * directions.length), directions)
        vectors = x.to(self.dtype).reshape(-1, self.matrices, 1, x.shape[-1])
        results = vectors.new_empty(*vectors.shape[:-1], images.length)
        for index, vector in enumerate(vectors):
            if self.matrices == 1 and directions.count == directions.length:  # All of A is known.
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

    def _new_list(self, length: int) -> VectorList:
        return VectorList(self.matrices, length, self.dtype)

    def _normal(self, length: int, device: torch.device) -> Tensor:
        parts = 2 if self.is_complex else 1
        draw = torch.from_numpy(self.random.standard_normal((self.matrices, 1, parts * length)))
        return (draw.view(self.dtype) / math.sqrt(2) if parts == 2 else draw).to(device)

    def _check_memory(self, asked: int, directions: VectorList) -> None:
        tables = {*self.known[False], *self.known[True]}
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
    """A uniformly random unitary V.

    Given V aᵢ = bᵢ, it maps the complement of the aᵢ uniformly onto the complement of the bᵢ.
    """

    def __init__(self, size: int, *options: Any) -> None:
        super().__init__((size, size), *options)
        self.known[True] = self.known[False][::-1]  # V a = b also says that Vᴴ b = a.

    def draw_image(self, direction: Tensor, adjoint: bool) -> Tensor:
        return self.known[adjoint][1].split(self._normal(self.rows, direction.device))[2]


def _norm(x: Tensor) -> Tensor:
    return abs2(x).sum(-1, keepdim=True).sqrt()
