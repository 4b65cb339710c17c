"""One AMP iteration."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Bounds, Message
from unrolled_vamp.core.tensors import abs2, matmul
from unrolled_vamp.core.values import Offset, Tunable
from unrolled_vamp.operators.base import Measurement, Operator


class AMPState(NamedTuple):
    """What an AMP layer leaves: x, the (r, t) that gave it, α, and the corrected residual z.

    ``step`` is the c of :func:`amp_step`, carried along so that it is found once.
    """

    estimate: Tensor
    noisy: Message
    divergence: Tensor
    residual: Tensor
    step: Tensor


def amp_step(operator: Operator, like: Tensor) -> Tensor:
    """The c for which √c A has unit columns on average, or 1 if A is that already, up to chance."""
    mean_square = operator.energy(like) / operator.columns
    chance = 5 * math.sqrt(2 / (operator.rows * operator.columns))
    return torch.where((mean_square - 1).abs() <= chance, 1.0, mean_square.reciprocal())


class LearnedAdjoint(nn.Module):
    """LAMP's matrix B = Aᴴ + Δ."""

    def __init__(self, operator: Operator) -> None:
        super().__init__()
        entry = math.sqrt(float(operator.energy(torch.zeros(1, dtype=torch.float64)).mean()))
        entry /= math.sqrt(operator.rows * operator.columns)
        self.change = Offset((operator.rows, operator.columns), operator.is_complex, 0.1 * entry)

    def forward(self, residual: Tensor, operator: Operator) -> Tensor:
        """B z."""
        return operator.adjoint_product(residual) + matmul(residual, self.change.like(residual))


class AMPLayer(nn.Module):
    """One AMP iteration, for A with unit columns:

        t = ‖z‖²/M;    r = x + Aᴴ z;    x = g(r, t);    z = y − A x + (α N/M) z

    ``noise`` is a tunable factor on t, ``damping`` the weight of the new x and z, and ``matrices``
    replaces Aᴴ by LAMP's B, with a factor ``gain`` on it.

    >>> from unrolled_vamp import AMP, IIDGaussian, SoftThreshold
    >>> net = AMP(IIDGaussian(20, 40), SoftThreshold())
    >>> measurement = net.measure(torch.ones(20))
    >>> AMPLayer(SoftThreshold())(net.start(measurement), measurement).estimate.shape
    torch.Size([40])
    """

    def __init__(
        self,
        denoiser: Denoiser,
        noise: Tunable | None = None,
        damping: Tunable | None = None,
        matrices: LearnedAdjoint | None = None,
    ) -> None:
        super().__init__()
        self.denoiser = denoiser
        self.noise = Tunable(1.0) if noise is None else noise
        self.damping = damping
        self.matrices = matrices
        self.gain = None if matrices is None else Tunable(1.0)
        self.bounds = Bounds()

    def assumed(self, noisy: Message, power: Tensor) -> Message:
        """The message as the denoiser is told it."""
        variance = noisy.variance * self.noise.like(noisy.value)
        return self.bounds.clip_variance(noisy._replace(variance=variance), power)

    def forward(self, state: AMPState, measurement: Measurement) -> AMPState:
        operator, z = measurement.operator, state.residual
        step = operator.per_signal(state.step)
        variance = step * operator.per_signal(operator.sum_measurements(abs2(z))) / operator.rows
        if self.matrices is None or self.gain is None:
            r = torch.addcmul(state.estimate, step, operator.adjoint_product(z))
        else:
            r = torch.addcmul(state.estimate, step * self.gain.like(z), self.matrices(z, operator))
        noisy = self.assumed(Message(r, variance, state.noisy.groups), measurement.power)
        x, divergence = self.denoiser(noisy)
        batch = z.shape[: -len(operator.output_shape)]
        onsager = divergence.reshape(*batch, *(1,) * len(operator.output_shape))
        residual = torch.addcmul(
            measurement.y - operator.product(x), onsager * (operator.columns / operator.rows), z
        )
        if self.damping is not None:
            weight = self.damping.like(z)
            x = torch.lerp(state.estimate, x, weight.to(x.dtype))
            residual = torch.lerp(z, residual, weight.to(z.dtype))
        return AMPState(x, noisy, divergence, residual, state.step)

    def clipped(self, state: AMPState, measurement: Measurement) -> Tensor:
        """Where a guard acted in the step that left this state, shaped as a variance."""
        low, high = self.bounds.variance_limits(measurement.power)
        return (state.noisy.variance <= low) | (state.noisy.variance >= high)
