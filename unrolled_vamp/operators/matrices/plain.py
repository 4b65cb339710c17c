"""A dense matrix that is only multiplied."""

from torch import Tensor

from unrolled_vamp.core.checks import check_matrix
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, abs2, matmul, to_double
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.operators.base import Operator


@register
class PlainMatrix(Operator):
    """An M×N matrix with no factorization and so no solve: what AMP makes of an array.

    >>> PlainMatrix([[1.0, 2.0]]).adjoint([3.0]).tolist()
    [3.0, 6.0]
    """

    def __init__(self, entries: TensorLike) -> None:
        matrix = to_double(check_matrix(entries))
        super().__init__((matrix.shape[1],), (matrix.shape[0],))
        self.is_complex = matrix.is_complex()
        self.entries = FixedArray(matrix)
        self.squared_norm = FixedArray(abs2(matrix).sum().reshape(1))

    def matrix(self) -> Tensor:
        """A."""
        return self.entries.value

    def product(self, x: Tensor) -> Tensor:
        return matmul(x, self.entries.like(x).T)

    def adjoint_product(self, y: Tensor) -> Tensor:
        return matmul(y, self.entries.like(y).conj())

    def energy(self, like: Tensor) -> Tensor:
        return self.squared_norm.like(like)
