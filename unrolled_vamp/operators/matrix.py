"""A matrix used as given: one per sample, or one that gradients must reach."""

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, abs2, matmul, to_double, to_precision
from unrolled_vamp.operators.base import Operator


@register
class Matrix(Operator):
    """Matrices of shape (*batch, M, N), solved through a Cholesky factor, which has a gradient."""

    entries: Tensor

    def __init__(self, entries: TensorLike) -> None:
        matrix = check_finite("The matrix A", entries)
        if matrix.ndim < 2:
            raise InputError(f"The matrix A must have shape (M, N), not {tuple(matrix.shape)}.")
        super().__init__((matrix.shape[-1],), (matrix.shape[-2],))
        self.is_complex = matrix.is_complex()
        self.batch_shape = tuple(matrix.shape[:-2])
        self.entries = matrix

    def product(self, x: Tensor) -> Tensor:
        return matmul(x.unsqueeze(-2), to_precision(self.entries, x).mT).squeeze(-2)

    def adjoint_product(self, y: Tensor) -> Tensor:
        return matmul(y.unsqueeze(-2), to_precision(self.entries, y).conj()).squeeze(-2)

    def energy(self, like: Tensor) -> Tensor:
        return abs2(to_precision(self.entries, like)).sum((-2, -1)).unsqueeze(-1)

    def solve(self, message: Message, prepared: Tensor, noise_variance: Tensor) -> Correction:
        matrix = to_double(self.entries)
        gram = matrix @ matrix.mH
        ratio = to_double(noise_variance / message.variance).unsqueeze(-1)
        identity = torch.eye(self.rows, dtype=gram.dtype, device=gram.device)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram + ratio * identity))
        residual = to_double(prepared - self.product(message.value)).unsqueeze(-2)
        step = self.adjoint_product(matmul(residual, inverse.mT).squeeze(-2))
        complement = (inverse * gram.conj()).real.sum((-2, -1)).unsqueeze(-1) / self.columns
        parts = (step, 1 - complement, complement)
        return Correction(*(to_precision(part, message.value) for part in parts))
