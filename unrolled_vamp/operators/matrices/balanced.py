"""A matrix whose columns differ in length."""

from typing import Any, Self

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_detached, check_finite
from unrolled_vamp.core.entries import Map
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, abs2
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.wrapper import Wrapper


def column_scales(matrix: Tensor) -> Tensor:
    """Each column's length over the RMS of all lengths, shaped (..., N). A zero column gets 1."""
    squares = abs2(matrix.detach()).sum(-2)
    scales = (squares / squares.mean(-1, keepdim=True)).sqrt()
    return torch.where(scales > 1e-8, scales, 1.0)


@register
class Balanced(Wrapper):
    """A = B diag(d), where B is ``operator`` and d holds the ``scales`` of the columns.

    One variance for all entries fails if some are measured much more strongly than others. Here
    entry n of a message has the variance t/dₙ², so VAMP runs as it would on B. The denoiser must
    take a variance for each entry, as every scalar prior does. ``VAMP`` balances a matrix by itself
    where that is needed.

    >>> from unrolled_vamp import Dense
    >>> operator = Balanced.of(Dense([[1.0, 0.0], [0.0, 7.0]]))
    >>> operator(torch.ones(2)), operator.scales.like(torch.ones(1))
    (tensor([1., 7.]), tensor([0.2000, 1.4000]))
    """

    def __init__(self, operator: Operator, scales: TensorLike) -> None:
        scales = check_finite("scales", check_detached("scales", scales))
        if (
            not isinstance(operator, Operator)
            or scales.shape[-1:] != operator.input_shape[-1:]
            or scales.is_complex()
            or not (scales > 0).all()
        ):
            raise InputError("Balanced takes a Dense operator and a scale above 0 for each column.")
        super().__init__(operator)
        self.scales, self.groups = FixedArray(scales), operator.groups

    @property
    def rank(self) -> int:
        return self.operator.rank

    def signal_mean(self, field: Tensor) -> Tensor:
        return self.operator.signal_mean(field)

    def sum_measurements(self, field: Tensor) -> Tensor:
        return self.operator.sum_measurements(field)

    @classmethod
    def of(cls, operator: Any) -> Self:
        """The balanced form of a :class:`Dense` operator, in which B's columns have one length."""
        matrix = operator.matrix()
        scales = column_scales(matrix)
        return cls(type(operator)(matrix / scales), scales)

    def matrix(self) -> Tensor:
        """A."""
        return self.operator.matrix() * self.scales.value  # type: ignore[operator]

    def entrywise(self, function: Map) -> Operator | None:
        inner = self.operator.entrywise(function)
        return inner and Balanced(inner, function(self.scales.value).abs())

    def product(self, x: Tensor) -> Tensor:
        return self.operator.product(self.scales.like(x) * x)

    def adjoint_product(self, y: Tensor) -> Tensor:
        return self.scales.like(y) * self.operator.adjoint_product(y)

    def modes(self, like: Tensor) -> Tensor | None:
        return self.operator.modes(like)

    def _scaled(self, message: Message) -> Message:
        """The message about d · x, which is the signal that B measures."""
        scales = self.scales.like(message.variance)
        variance = self.per_signal(self.signal_mean(message.variance * scales.square()))
        return Message(scales * message.value, variance, self.groups)

    def solve(self, message: Message, prepared: Any, noise_variance: Tensor) -> Correction:
        scales, scaled = self.scales.like(noise_variance), self._scaled(message)
        step, divergence, complement = self.operator.solve(scaled, prepared, noise_variance)
        # This factor is 1 if the variances have the form t/dₙ². The first message's do not, and
        # the factor gives that form to the extrinsic message which follows.
        divergence = divergence * (scaled.variance / scales.square() / message.variance)
        return Correction(step / scales, divergence, complement)

    def unreachable(self, problem: Problem) -> Tensor | None:
        return self.operator.unreachable(problem)

    def fit_noise(self, message: Message, problem: Problem, unreachable: Tensor | None) -> Problem:
        return self.operator.fit_noise(self._scaled(message), problem, unreachable)

    def error_variance(self, message: Message, problem: Problem) -> Tensor:
        variance = self.operator.error_variance(self._scaled(message), problem)
        return variance / self.scales.like(variance).square()
