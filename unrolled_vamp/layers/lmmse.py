"""VAMP's linear stage."""

import math

import torch
from torch import Tensor, nn

from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.tensors import matmul
from unrolled_vamp.core.values import Offset, Tunable
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.operators.spectral import wiener_filter

_GAIN_TERMS = 4  # This many cosines shape the gains. Stored weights depend on it.


class SpectralGains(nn.Module):
    """Learned gains d = s t / (s² t + σ² w(s)), through a smooth positive weight w on the noise.

    log w = Σ θₖ cos(k π s² / (s² + m)), with m the mean of s² over all N modes. Whatever θ is,
    d s stays in (0, 1), so the stage's variances stay positive and state evolution holds.
    """

    suits_one_matrix = True

    def __init__(self) -> None:
        super().__init__()
        self.theta = nn.Parameter(torch.zeros(_GAIN_TERMS), requires_grad=False)

    def forward(self, operator: Operator, like: Tensor) -> Tensor:
        """w(s), shaped (R,); 1 for an operator that has no singular values."""
        if (modes := operator.modes(like)) is None:
            return like.new_ones(())
        squares = modes.square()
        position = squares / (squares + operator.energy(like) / operator.columns)
        orders = torch.arange(1, _GAIN_TERMS + 1, dtype=like.dtype, device=like.device)
        waves = torch.cos(math.pi * position.unsqueeze(-1) * orders)
        return (waves * self.theta.to(like.dtype)).sum(-1).exp()


class LearnedFactors(nn.Module):
    """The solve of a dense operator with learned changes to its U and V."""

    def __init__(self, operator: Dense) -> None:
        super().__init__()
        self.left = Offset(operator.left.shape, operator.is_complex, 0.01 / operator.rows)
        self.right = Offset(operator.right.shape, operator.is_complex, 0.01 / operator.columns)

    def forward(self, message: Message, operator: Dense, y: Tensor, noise: Tensor) -> Correction:
        """As ``operator.solve``."""
        s = operator.singular_values.like(y)
        left = operator.left.like(y) + self.left.like(y)
        right = operator.right.like(y) + self.right.like(y)
        gains, divergence, complement = wiener_filter(s, message.variance, noise, operator.columns)
        residual = matmul(y, left.conj()) - s * matmul(message.value, right.T)
        return Correction(matmul(gains * residual, right.conj()), divergence, complement)


class LMMSEStage(nn.Module):
    """x₂ = (AᴴA/σ² + I/t₂)⁻¹ (Aᴴy/σ² + r₂/t₂), returned as the step x₂ − r₂ with its divergence.

    ``noise`` is a tunable factor on σ², ``gains`` one for each mode, ``matrices`` a learned solve.

    >>> from unrolled_vamp import VAMP, Gaussian
    >>> problem = VAMP(torch.eye(2), Gaussian(), 1.0).make_problem(torch.tensor([2.0, 4.0]))
    >>> LMMSEStage()(Message(torch.zeros(2), torch.ones(1)), problem).step
    tensor([1., 2.])
    """

    def __init__(
        self,
        noise: Tunable | None = None,
        gains: SpectralGains | None = None,
        matrices: LearnedFactors | None = None,
    ) -> None:
        super().__init__()
        self.noise = noise
        self.gains = gains
        self.matrices = matrices

    def forward(self, message: Message, problem: Problem, measures: bool = True) -> Correction:
        """The step and its divergence. If ``measures`` is False, α and 1 − α are placeholders."""
        operator, noise = problem.operator, problem.noise_variance
        if (factor := self.noise) is not None and factor.number(noise) != 1:
            noise = noise * factor.like(noise)
        # Trained gains and matrices suit one operator, and `Network.operator_for` refuses others.
        if self.gains is not None:
            noise = noise * self.gains(operator, noise)
        if self.matrices is not None and isinstance(operator, Dense):
            return self.matrices(message, operator, problem.y, noise)
        if measures:
            return operator.solve(message, problem.prepared, noise)
        return Correction(operator.step(message, problem.prepared, noise), noise, noise)
