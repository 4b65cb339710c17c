"""A gain for each entry."""

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_detached, check_finite
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.shapes import Shape, broadcasts_to, check_shape
from unrolled_vamp.core.tensors import TensorLike, abs2, is_eager_on_cpu
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.operators.base import Operator


@register
class Diagonal(Operator):
    """y = gains · x, entry by entry. The gains may be complex.

    x and y are (*batch, *shape), and ``shape`` is by default that of the gains. The gains broadcast
    against it, and any further leading axes give each signal of a batch its own. In
    ``Diagonal(gains) @ A`` the shape is that of A's measurements.

    >>> from unrolled_vamp import ScrambledHadamard
    >>> (Diagonal([1.0, 10.0]) @ ScrambledHadamard(4, 0.5))(torch.eye(4)[0]).abs()
    tensor([0.5000, 5.0000])
    """

    def __init__(self, gains: TensorLike, shape: Shape | None = None) -> None:
        gains = check_detached("gains", gains)
        if is_eager_on_cpu(gains):  # A call with weights makes one of these, and must not stall.
            check_finite("gains", gains)
        shape = check_shape("shape", tuple(gains.shape) if shape is None else shape)
        if not broadcasts_to(gains.shape[-len(shape) :], shape):
            raise InputError(f"gains of shape {tuple(gains.shape)} do not fit the shape {shape}.")
        super().__init__(shape, shape)
        self.shape, self.batch_shape = shape, tuple(gains.shape[: -len(shape)])
        self.gains, self.is_complex = FixedArray(gains), gains.is_complex()

    def squares(self, like: Tensor) -> Tensor:
        """|gains|², shaped (*batch_shape, *shape)."""
        return abs2(self.gains.like(like)).expand(*self.batch_shape, *self.shape)

    def product(self, x: Tensor) -> Tensor:
        return self.gains.like(x) * x

    def adjoint_product(self, y: Tensor) -> Tensor:
        return self.gains.like(y).conj() * y

    def energy(self, like: Tensor) -> Tensor:
        return self.sum_measurements(self.squares(like))

    def solve(self, message: Message, prepared: Tensor, noise_variance: Tensor) -> Correction:
        squares, ratio = self.squares(prepared), self.per_signal(noise_variance) / message.variance
        inverse, mean = torch.reciprocal(squares + ratio), self.groups.mean
        step = inverse * self.adjoint_product(prepared - self.product(message.value))
        return Correction(step, mean(ratio * inverse), mean(squares * inverse))
