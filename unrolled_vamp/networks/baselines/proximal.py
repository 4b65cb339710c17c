"""The parts of an iteration that solves the LASSO, ½‖y − A x‖² + λ‖x‖₁."""

from typing import Any

import torch
from torch import Tensor, nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Estimate, Message
from unrolled_vamp.core.tensors import matmul
from unrolled_vamp.core.values import Offset, Tunable
from unrolled_vamp.operators.base import Operator, Problem


class L1Proximal(Denoiser):
    """argmin over x of |r − x|²/(2t) + λ|x|: a soft threshold at λ t, for the ``penalty`` λ.

    >>> L1Proximal(2.0)(Message(torch.tensor([0.5, -3.0]), torch.tensor([0.5]))).value
    tensor([ 0.0000, -2.0000])
    """

    separable = True

    def __init__(self, penalty: float) -> None:
        super().__init__()
        self.penalty = Tunable(penalty)

    def forward(self, message: Message) -> Estimate:
        r, threshold = message.value, self.penalty.like(message.value) * message.variance
        size = r.abs()
        factor = 1 - threshold / size.clamp_min(threshold)
        slope = (size > threshold).to(size.dtype)
        if r.is_complex():
            slope = (slope + factor) / 2
        return Estimate(r * factor, message.groups.mean(slope))

    def kinks(self, variance: Tensor) -> Tensor:
        edge = (self.penalty.value * variance).reshape(1)
        return torch.cat([-edge, edge])


class LearnedGradient(nn.Module):
    """What LISTA adds to a gradient step: ΔB y + ΔS x.

    The two terms nearly cancel, so a gap in y would upset them. Under weights, y is therefore
    replaced by A x plus the weighted residual, which fills each gap with its prediction.
    """

    def __init__(self, operator: Operator, step: float) -> None:
        super().__init__()
        vars(self)["operator"] = operator  # The network holds and saves it.
        rows, columns = operator.rows, operator.columns
        energy = float(operator.energy(torch.zeros(1, dtype=torch.float64)))
        entry = step * (energy / (rows * columns)) ** 0.5
        self.input = Offset((rows, columns), operator.is_complex, entry)
        self.lateral = Offset((columns, columns), operator.is_complex, 0.2 / columns**0.5)

    def forward(self, x: Tensor, residual: Tensor, step: Tensor, problem: Problem) -> Tensor:
        own: Any = self.operator
        y = problem.y if problem.operator is own else own.product(x) + residual
        return matmul(y, self.input.like(y)) + matmul(x, self.lateral.like(x))
