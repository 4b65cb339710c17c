"""Fixed dense matrices: factorized once for VAMP, or only multiplied for AMP."""

from typing import Any, Self

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite, check_fixed_matrix, check_vector
from unrolled_vamp.core.entries import Map
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import (
    TensorLike,
    abs2,
    matmul,
    needs_gradient,
    to_double,
)
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.matrices.balanced import Balanced
from unrolled_vamp.operators.matrices.matrix import Matrix
from unrolled_vamp.operators.matrices.randomness import uneven_columns
from unrolled_vamp.operators.spectral import SpectralOperator

# An eigendecomposition of A Aᴴ is faster than an SVD of A, but squares the condition number. Up to
# this condition number, the factors that it gives are still accurate to 1e-13.
_GRAM_CONDITION_NUMBER = 30.0
_ROUNDING = 1e-6  # Orthonormal rows that were stored in float32 are this far from unit length.


@torch.no_grad()
def factorize(
    matrix: Tensor, gram_limit: float = _GRAM_CONDITION_NUMBER
) -> tuple[Tensor, Tensor, Tensor]:
    """The thin SVD (U, s, Vᴴ) in double precision, largest first, cut to the numerical rank.

    Up to the condition number ``gram_limit``, it is taken from the Gram matrix, which is faster.
    """
    matrix = to_double(matrix)
    rows, columns = matrix.shape
    if rows > columns:
        left, singular_values, right = factorize(matrix.mH, gram_limit)
        return right.mH, singular_values, left.mH
    eigenvalues, vectors = torch.linalg.eigh(matrix @ matrix.mH)
    if eigenvalues[0] * gram_limit**2 > eigenvalues[-1]:
        left, singular_values = vectors.flip(1), eigenvalues.flip(0).sqrt()
        return left, singular_values, (left / singular_values).mH @ matrix
    # LAPACK is fastest on the tall form.
    tall_left, singular_values, tall_right = torch.linalg.svd(matrix.mH, full_matrices=False)
    kept = singular_values > singular_values[0] * columns * torch.finfo(torch.float64).eps
    return tall_right.mH[:, kept], singular_values[kept], tall_left.mH[kept]


@register
class Dense(SpectralOperator):
    """A fixed M×N matrix, kept as A = U diag(s) Vᴴ so that each solve costs two products.

    Stored factors could not follow a matrix that is being learned. So for a tensor that requires a
    gradient, ``Dense(P)`` gives a :class:`Matrix`, which factorizes P at each call and passes the
    gradient on to it. ``Dense(P.detach())`` holds P fixed.

    >>> operator = Dense([[3.0, 0.0, 0.0], [0.0, 4.0, 0.0]])
    >>> operator(torch.ones(3)), operator.singular_values.value.tolist()
    (tensor([3., 4.]), [4.0, 3.0])
    """

    broadcasts = True

    def __new__(cls, matrix: Any = None) -> Any:
        is_learned = cls is Dense and isinstance(matrix, Tensor) and needs_gradient(matrix)
        return Matrix(matrix) if is_learned else super().__new__(cls)

    def __init__(self, matrix: TensorLike) -> None:
        self._set_factors(*factorize(check_fixed_matrix(matrix)))

    def _set_factors(self, left: Tensor, singular_values: Tensor, right: Tensor) -> None:
        super().__init__(singular_values, (right.shape[1],), (left.shape[0],))
        self.is_complex = left.is_complex() or right.is_complex()
        self.left = FixedArray(left)
        self.right = FixedArray(right)
        squares = self.singular_values.value.square()
        self.is_uneven = bool(uneven_columns(squares @ abs2(self.right.value), squares))
        is_unit = bool((squares - 1).abs().max() < _ROUNDING) and len(squares) == self.rows
        self.has_orthonormal_rows = is_unit and not self.real_signals
        # The cache of `balanced`. A list keeps the operator in it out of the state dict.
        self._balanced: list[Operator] = []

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
        operator._set_factors(u, s, vh)
        return operator

    def matrix(self) -> Tensor:
        """A, formed again from its factors."""
        return matmul(self.left.value * self.singular_values.value, self.right.value)

    def entrywise(self, function: Map) -> Operator | None:
        return None if self.real_signals else PlainMatrix(function(self.matrix()))

    def balanced(self) -> Operator:
        if not self.is_uneven:
            return self
        if not self._balanced or self._balanced[0].device != self.device:
            with torch.inference_mode(False):
                self._balanced = [Balanced.of(self)]
        return self._balanced[0]

    def analyze(self, x: Tensor) -> Tensor:
        return matmul(x, self.right.like(x).T)

    def synthesize(self, coefficients: Tensor) -> Tensor:
        return matmul(coefficients, self.right.like(coefficients).conj())

    def rotate(self, y: Tensor) -> Tensor:
        return matmul(y, self.left.like(y).conj())

    def unrotate(self, coefficients: Tensor) -> Tensor:
        return matmul(coefficients, self.left.like(coefficients).T)


@register
class PlainMatrix(Operator):
    """A fixed M×N matrix with products but no solve. AMP turns an array into one of these.

    >>> PlainMatrix([[1.0, 2.0]]).adjoint([3.0]).tolist()
    [3.0, 6.0]
    """

    def __init__(self, entries: TensorLike) -> None:
        matrix = to_double(check_fixed_matrix(entries))
        super().__init__((matrix.shape[1],), (matrix.shape[0],))
        self.is_complex = matrix.is_complex()
        self.entries = FixedArray(matrix)
        self.squared_norm = FixedArray(abs2(matrix).sum().reshape(1))

    def matrix(self) -> Tensor:
        """A."""
        return self.entries.value

    def entrywise(self, function: Map) -> Operator:
        return PlainMatrix(function(self.matrix()))

    def product(self, x: Tensor) -> Tensor:
        return matmul(x, self.entries.like(x).T)

    def adjoint_product(self, y: Tensor) -> Tensor:
        return matmul(y, self.entries.like(y).conj())

    def energy(self, like: Tensor) -> Tensor:
        return self.squared_norm.like(like)
