"""Random matrices: seeded draws, and the spectrum that state evolution needs."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.checks import (
    check_count,
    check_matrix_size,
    check_number,
    check_vector,
)
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, seeded, to_double


class Spectrum(NamedTuple):
    """The distribution of all N singular values, zeros included, and the ratio δ = M/N."""

    singular_values: Tensor
    weights: Tensor
    ratio: float

    @classmethod
    def of(cls, singular_values: Tensor, rows: int, columns: int) -> "Spectrum":
        """The spectrum of an M×N matrix with these singular values, the rest being zero."""
        values = to_double(singular_values).flatten()
        weights = torch.full_like(values, 1 / columns)
        return cls.padded(values, weights, rows / columns, len(values) / columns)

    @classmethod
    def padded(cls, values: Tensor, weights: Tensor, ratio: float, seen: float) -> "Spectrum":
        """These values, whose weights sum to ``seen``, and zeros for the rest."""
        null = values.new_full((1,), 1 - seen)
        return cls(torch.cat([values, null * 0]), torch.cat([weights, null]), ratio)


class Ensemble(ABC):
    """A distribution of M×N matrices. A network given one draws its matrix with ``seed``."""

    def __init__(self, rows: int, columns: int, *, seed: int = 0, is_complex: bool = False) -> None:
        self.rows = check_count("rows", rows)
        self.columns = check_count("columns", columns)
        self.seed = check_count("seed", seed, low=0, high=2**63 - 1)
        self.is_complex = bool(is_complex)

    @abstractmethod
    def spectrum(self) -> Spectrum:
        """The distribution of the singular values, in the limit of large matrices."""

    @abstractmethod
    def _draw(self, generator: torch.Generator | None) -> Tensor:
        """One (M, N) matrix."""

    def sample(self, seed: int | torch.Generator | None = None) -> Tensor:
        """One (M, N) matrix in double precision, from this seed or else the ensemble's own."""
        check_matrix_size(self.rows, self.columns)
        return self._draw(seeded(self.seed if seed is None else seed, "matrix"))

    def _normal(self, rows: int, columns: int, generator: torch.Generator | None) -> Tensor:
        dtype = torch.complex128 if self.is_complex else torch.float64
        return torch.randn(rows, columns, dtype=dtype, generator=generator)


@register
class IIDGaussian(Ensemble):
    """Independent N(0, 1/M) entries. The spectrum is the Marchenko-Pastur law.

    >>> IIDGaussian(250, 500, seed=1).sample().shape
    torch.Size([250, 500])
    """

    def _draw(self, generator: torch.Generator | None) -> Tensor:
        return self._normal(self.rows, self.columns, generator) / math.sqrt(self.rows)

    def spectrum(self) -> Spectrum:
        return marchenko_pastur(self.rows / self.columns)


def marchenko_pastur(ratio: float, nodes: int = 2000) -> Spectrum:
    """The spectrum of large i.i.d. N(0, 1/M) matrices at M/N = ``ratio``, as ``nodes`` atoms."""
    # With s² = 1 + c + 2√c cos θ, the law is smooth in θ and the midpoint rule converges fast.
    c, seen = 1 / ratio, min(ratio, 1)
    angles = math.pi * (torch.arange(nodes, dtype=torch.float64) + 0.5) / nodes
    squares = 1 + c + 2 * math.sqrt(c) * angles.cos()
    density = angles.sin().square() / squares
    return Spectrum.padded(squares.sqrt(), density / density.sum() * seen, ratio, seen)


@register
class Haar(Ensemble):
    """A = U diag(s) Vᴴ with U and V uniformly random.

    Give the ``singular_values``, or a ``condition_number``: they are then geometrically spaced,
    with ‖A‖_F² = N.

    >>> round(float(torch.linalg.cond(Haar(20, 40, condition_number=100).sample())))
    100
    """

    def __init__(
        self,
        rows: int,
        columns: int,
        condition_number: float | None = None,
        singular_values: TensorLike | None = None,
        *,
        seed: int = 0,
        is_complex: bool = False,
    ) -> None:
        super().__init__(rows, columns, seed=seed, is_complex=is_complex)
        rank = check_count("min(rows, columns)", min(self.rows, self.columns), high=2**26)
        if singular_values is None:
            spread = 1.0 if condition_number is None else condition_number
            spread = check_number("condition_number", spread, low=1)
            values = torch.logspace(0, -math.log10(spread), rank, dtype=torch.float64)
            self.values = values * math.sqrt(self.columns) / values.norm()
        elif condition_number is None:
            self.values = to_double(check_vector("singular_values", singular_values, low=0))
        else:
            raise InputError("Give condition_number or singular_values, not both.")
        if len(self.values) > rank:
            raise InputError(f"A {rows} x {columns} matrix has at most {rank} singular_values.")
        self.condition_number = None if condition_number is None else float(condition_number)
        self.singular_values = None if singular_values is None else self.values

    def _orthonormal_columns(self, rows: int, generator: torch.Generator | None) -> Tensor:
        basis, triangle = torch.linalg.qr(self._normal(rows, len(self.values), generator))
        # Q is Haar only once the signs that QR chose are taken out (Mezzadri 2007).
        return basis * triangle.diagonal().sgn()

    def _draw(self, generator: torch.Generator | None) -> Tensor:
        left = self._orthonormal_columns(self.rows, generator)
        return (left * self.values) @ self._orthonormal_columns(self.columns, generator).mH

    def spectrum(self) -> Spectrum:
        return Spectrum.of(self.values, self.rows, self.columns)


@register
class RowOrthogonal(Haar):
    """Uniformly random orthogonal rows, with A Aᴴ = (N/M) I.

    >>> matrix = RowOrthogonal(2, 4).sample()
    >>> torch.allclose(matrix @ matrix.T, 2 * torch.eye(2, dtype=torch.float64))
    True
    """

    def __init__(self, rows: int, columns: int, *, seed: int = 0, is_complex: bool = False) -> None:
        super().__init__(rows, columns, seed=seed, is_complex=is_complex)
        if self.rows > self.columns:
            raise InputError(f"{rows} rows of length {columns} cannot be orthogonal.")
