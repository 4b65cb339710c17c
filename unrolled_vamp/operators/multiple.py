"""One matrix applied to several vectors that form one signal."""

from typing import Any

from torch import Tensor

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import WHOLE_VECTOR, Correction, Groups, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.operators.matrices.balanced import Balanced
from unrolled_vamp.operators.wrapper import Wrapper


@register
class MultipleVectors(Wrapper):
    """Multiple measurement vectors: a signal is (L, N), and ``operator`` maps each of its L rows.

    y is (*batch, L, M). The rows share the factorization and one variance.
    Use it with :class:`JointlySparse`.

    >>> MultipleVectors([[1.0, 1.0]], vectors=3)([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]).shape
    torch.Size([3, 1])
    """

    def __init__(self, operator: Any, vectors: int) -> None:
        inner = as_operator(operator)
        if len(inner.input_shape) != 1 or len(inner.output_shape) != 1:
            raise InputError(
                f"MultipleVectors takes a matrix, not an operator on {inner.input_shape}."
            )
        super().__init__(inner)
        self.vectors, self.groups = check_count("vectors", vectors), Groups(2)
        self.isotropic = False  # The rows share one matrix, which never mixes one with another.
        self.input_shape = (self.vectors, *inner.input_shape)
        self.output_shape = (self.vectors, *inner.output_shape)
        self.rows, self.columns = self.vectors * inner.rows, self.vectors * inner.columns

    def measured(self, like: Tensor) -> Tensor | None:
        mask = self.operator.measured(like)
        return None if mask is None else mask.expand(self.output_shape)

    # The axis of the L vectors is moved in front of the batch axes, so that a matrix for each
    # sample broadcasts over it.
    def product(self, x: Tensor) -> Tensor:
        x = x.expand(self.batch_shape + self.input_shape) if x.ndim == 2 else x
        return self.operator.product(x.movedim(-2, 0)).movedim(0, -2)

    def adjoint_product(self, y: Tensor) -> Tensor:
        return self.operator.adjoint_product(y.movedim(-2, 0)).movedim(0, -2)

    def energy(self, like: Tensor) -> Tensor:
        return self.vectors * self.operator.energy(like)

    def prepare(self, y: Tensor) -> Any:
        return self.operator.prepare(y.movedim(-2, 0))

    def observe(self, prepared: Any, y: Tensor) -> Any:
        return self.operator.observe(prepared, y.movedim(-2, 0))

    def balanced(self) -> Operator:
        inner = self.operator.balanced()
        if not isinstance(inner, Balanced):
            return self
        scales = inner.scales.value.unsqueeze(-2)
        return Balanced(MultipleVectors(inner.operator, self.vectors), scales)

    def solve(self, message: Message, prepared: Any, noise_variance: Tensor) -> Correction:
        rows = Message(message.value.movedim(-2, 0), message.variance.squeeze(-2), WHOLE_VECTOR)
        step, *shares = self.operator.solve(rows, prepared, noise_variance)
        divergence, complement = (share.mean(-1, keepdim=True).unsqueeze(-1) for share in shares)
        return Correction(step.movedim(0, -2), divergence, complement)
