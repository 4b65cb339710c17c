"""A dense matrix, factorized once."""

from typing import Self

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite, check_matrix, check_vector
from unrolled_vamp.core.errors import InputError, OutsideTheory
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, abs2, matmul, to_double
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.matrices.balanced import Balanced
from unrolled_vamp.operators.matrices.randomness import favours_modes, haar_mismatch, uneven_columns
from unrolled_vamp.operators.spectral import SpectralOperator

# The Gram matrix squares the condition number: up to this one, its factors are good to 1e-13.
_GRAM_CONDITION_NUMBER = 30.0


@torch.no_grad()
def factorize(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The thin SVD (U, s, Vᴴ) in double precision, largest first, cut to the numerical rank."""
    matrix = to_double(matrix)
    rows, columns = matrix.shape
    if rows > columns:
        left, singular_values, right = factorize(matrix.mH)
        return right.mH, singular_values, left.mH
    eigenvalues, vectors = torch.linalg.eigh(matrix @ matrix.mH)
    if eigenvalues[0] * _GRAM_CONDITION_NUMBER**2 > eigenvalues[-1]:
        left, singular_values = vectors.flip(1), eigenvalues.flip(0).sqrt()
        return left, singular_values, (left / singular_values).mH @ matrix
    # LAPACK is fastest on the tall form.
    tall_left, singular_values, tall_right = torch.linalg.svd(matrix.mH, full_matrices=False)
    kept = singular_values > singular_values[0] * columns * torch.finfo(torch.float64).eps
    return tall_right.mH[:, kept], singular_values[kept], tall_left.mH[kept]


@register
class Dense(SpectralOperator):
    """An M×N matrix, kept as A = U diag(s) Vᴴ so that each solve costs two products.

    >>> operator = Dense([[3.0, 0.0, 0.0], [0.0, 4.0, 0.0]])
    >>> operator(torch.ones(3)), operator.singular_values.value.tolist()
    (tensor([3., 4.]), [4.0, 3.0])
    """

    broadcasts = True

    def __init__(self, matrix: TensorLike) -> None:
        self._adopt(*factorize(check_matrix(matrix)))

    def _adopt(self, left: Tensor, singular_values: Tensor, right: Tensor) -> None:
        super().__init__(singular_values, (right.shape[1],), (left.shape[0],))
        self.is_complex = left.is_complex() or right.is_complex()
        self.left = FixedArray(left)
        self.right = FixedArray(right)
        squares = self.singular_values.value.square()
        self.is_uneven = bool(uneven_columns(squares @ abs2(self.right.value), squares))
        self._balanced: list[Operator] = []  # A list, so that it is no part of the state dict.

    def config(self) -> dict[str, FixedArray]:
        return {"left": self.left, "singular_values": self.singular_values, "right": self.right}

    @classmethod
    def from_config(cls, left: TensorLike, singular_values: TensorLike, right: TensorLike) -> Self:
        """The operator with these factors: U (M, R), s (R,) and Vᴴ (R, N)."""
        u, vh = check_finite("left", left), check_finite("right", right)
        s = check_vector("singular_values", singular_values, low=0)
        if (u.ndim, vh.ndim) != (2, 2) or not u.shape[1] == len(s) == vh.shape[0]:
            raise InputError("The factors of a Dense operator must be (M, R), (R,) and (R, N).")
        operator = cls.__new__(cls)
        operator._adopt(u, s, vh)
        return operator

    def matrix(self) -> Tensor:
        """A, formed again from its factors."""
        return matmul(self.left.value * self.singular_values.value, self.right.value)

    def balanced(self) -> Operator:
        if not self.is_uneven:
            return self
        if not self._balanced or self._balanced[0].device != self.device:
            with torch.inference_mode(False):
                self._balanced = [Balanced.of(self)]
        return self._balanced[0]

    def unmixed(self, left: bool) -> str | None:
        vectors = self.left.value.mH if left else self.right.value
        return haar_mismatch(self.singular_values.value, vectors)

    def check_unaligned(self, signals: Tensor) -> None:
        x = to_double(signals).to(self.device)
        if favours_modes(self.analyze(x), x):
            raise OutsideTheory(
                "State evolution needs a matrix that is random with respect to the signals, but "
                "these signals favour some of its singular vectors, as an offset does under a 0/1 "
                "matrix."
            )

    def analyze(self, x: Tensor) -> Tensor:
        return matmul(x, self.right.like(x).T)

    def synthesize(self, coefficients: Tensor) -> Tensor:
        return matmul(coefficients, self.right.like(coefficients).conj())

    def rotate(self, y: Tensor) -> Tensor:
        return matmul(y, self.left.like(y).conj())

    def unrotate(self, coefficients: Tensor) -> Tensor:
        return matmul(coefficients, self.left.like(coefficients).T)
