"""A dense matrix whose columns differ in length."""

from typing import Self

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_vector
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, abs2
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.matrices.dense import Dense


@register
class Balanced(Operator):
    """A = B diag(d), on which VAMP runs as it would on B: entry n of a message has variance t/dₙ².

    One variance for all entries fails where some are measured much more strongly than others.
    The denoiser must take a variance for each entry, as every scalar prior does.

    >>> operator = Balanced.of(Dense([[1.0, 0.0], [0.0, 7.0]]))
    >>> operator(torch.ones(2)), operator.scales.like(torch.ones(1))
    (tensor([1., 7.]), tensor([0.2000, 1.4000]))
    """

    def __init__(self, operator: Dense, scales: TensorLike) -> None:
        scales = check_vector("scales", scales, low=0)
        if not isinstance(operator, Dense) or len(scales) != operator.columns or not scales.all():
            raise InputError("Balanced takes a Dense operator and a scale above 0 for each column.")
        super().__init__(operator.input_shape, operator.output_shape)
        self.operator, self.scales = operator, FixedArray(scales)
        self.is_complex, self.real_signals = operator.is_complex, operator.real_signals

    @classmethod
    def of(cls, operator: Dense) -> Self:
        """The same map, with B's columns all of one length. Zero columns stay as they are."""
        matrix = operator.matrix()
        squares = abs2(matrix).sum(0)
        scales = (squares / squares.mean()).sqrt()
        scales = torch.where(scales > 1e-8, scales, 1.0)
        return cls(type(operator)(matrix / scales), scales)

    def product(self, x: Tensor) -> Tensor:
        return self.operator.product(self.scales.like(x) * x)

    def adjoint_product(self, y: Tensor) -> Tensor:
        return self.scales.like(y) * self.operator.adjoint_product(y)

    def energy(self, like: Tensor) -> Tensor:
        return self.operator.energy(like)

    def prepare(self, y: Tensor) -> Tensor:
        return self.operator.prepare(y)

    def solve(self, message: Message, prepared: Tensor, noise_variance: Tensor) -> Correction:
        scales = self.scales.like(noise_variance)
        t = (message.variance * scales.square()).mean(-1, keepdim=True)
        scaled = Message(scales * message.value, t, self.operator.groups)
        step, divergence, complement = self.operator.solve(scaled, prepared, noise_variance)
        # The last factor is 1 but for the first message, whose variance it brings into the form.
        divergence = divergence * (t / scales.square() / message.variance)
        return Correction(step / scales, divergence, complement)
