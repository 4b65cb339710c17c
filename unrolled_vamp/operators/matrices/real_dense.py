"""A complex matrix that measures real signals."""

import math

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_fixed_matrix
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, to_complex
from unrolled_vamp.operators.matrices.dense import Dense, factorize


@register
class RealDense(Dense):
    """A complex M×N matrix on real x, for which each measurement counts as two real ones.

    It keeps the factors of √2 [Re A; Im A]. The √2 leaves each real measurement with the noise
    variance of a complex one, so the solve is that of any real matrix.

    >>> operator = RealDense([[1.0, 1j]])
    >>> operator(torch.tensor([2.0, 3.0])), len(operator.singular_values.value)
    (tensor([2.0000+3.0000j]), 2)
    """

    real_signals = True

    def __init__(self, matrix: TensorLike) -> None:
        matrix = to_complex(check_fixed_matrix(matrix))
        left, singular_values, right = factorize(torch.cat([matrix.real, matrix.imag]))
        self._set_factors(torch.complex(*left.chunk(2)), math.sqrt(2) * singular_values, right)

    def matrix(self) -> Tensor:
        return super().matrix() / math.sqrt(2)

    def rotate(self, y: Tensor) -> Tensor:
        return math.sqrt(2) * super().rotate(y).real

    def unrotate(self, coefficients: Tensor) -> Tensor:
        return super().unrotate(coefficients) / math.sqrt(2)

    def adjoint_product(self, y: Tensor) -> Tensor:
        return super().adjoint_product(y) / 2

    def energy(self, like: Tensor) -> Tensor:
        return super().energy(like) / 2
