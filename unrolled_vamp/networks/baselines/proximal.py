"""Iterations that solve the LASSO, ½‖y − A x‖² + λ‖x‖₁."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Estimate, Message
from unrolled_vamp.core.tensors import matmul
from unrolled_vamp.core.values import Offset, Tunable
from unrolled_vamp.operators.base import Measurement, Operator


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


class GradientState(NamedTuple):
    """What a proximal gradient step leaves: x, the (r, step size) that gave it, and the last x."""

    estimate: Tensor
    noisy: Message
    previous: Tensor


class LearnedGradient(nn.Module):
    """What LISTA adds to a gradient step: ΔB y + ΔS x."""

    def __init__(self, operator: Operator, step: float) -> None:
        super().__init__()
        rows, columns = operator.rows, operator.columns
        energy = float(operator.energy(torch.zeros(1, dtype=torch.float64)))
        entry = step * (energy / (rows * columns)) ** 0.5
        self.input = Offset((rows, columns), operator.is_complex, entry)
        self.lateral = Offset((columns, columns), operator.is_complex, 0.2 / columns**0.5)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return matmul(y, self.input.like(y)) + matmul(x, self.lateral.like(x))


class GradientLayer(nn.Module):
    """v = x + μ (x − x_previous);  r = v + η Aᴴ(y − A v);  x = soft(r, λ η), for momentum μ."""

    def __init__(
        self, denoiser: Denoiser, momentum: float = 0.0, matrices: LearnedGradient | None = None
    ) -> None:
        super().__init__()
        self.denoiser, self.momentum, self.matrices = denoiser, momentum, matrices
        # Entry by entry, training would be slow to find the longer step that helps most.
        self.gain = None if matrices is None else Tunable(1.0)

    def forward(self, state: GradientState, measurement: Measurement) -> GradientState:
        operator, y, x = measurement.operator, measurement.y, state.estimate
        point = torch.lerp(x, state.previous, -self.momentum) if self.momentum else x
        gradient = operator.adjoint_product(y - operator.product(point))
        step = state.noisy.variance
        r = torch.addcmul(point, step if self.gain is None else step * self.gain.like(y), gradient)
        if self.matrices is not None:
            r = r + self.matrices(point, y)
        noisy = state.noisy._replace(value=r)
        return GradientState(self.denoiser(noisy).value, noisy, x)


class LassoAMPState(NamedTuple):
    """x and the (r, u) that gave it, then the damped x, z and u for the next step, and AMP's c."""

    estimate: Tensor
    noisy: Message
    point: Tensor
    residual: Tensor
    scale: Tensor
    step: Tensor


class LassoAMPLayer(nn.Module):
    """x = soft(x + c Aᴴz, λ u);  z = y − A x + b z;  u = c + b u, with b = ‖x‖₀/M.

    At a fixed point Aᴴ(y − A x) = (1 − b) Aᴴz is λ times a subgradient of ‖x‖₁.
    """

    def __init__(self, denoiser: L1Proximal, damping: float) -> None:
        super().__init__()
        self.denoiser, self.damping = denoiser, damping

    def forward(self, state: LassoAMPState, measurement: Measurement) -> LassoAMPState:
        operator, z, step = measurement.operator, state.residual, state.step
        r = torch.addcmul(state.point, step, operator.adjoint_product(z))
        noisy = Message(r, state.scale, state.noisy.groups)
        x, divergence = self.denoiser(noisy)
        b, axes = divergence * (operator.columns / operator.rows), len(operator.output_shape)
        memory = b.reshape(*z.shape[:-axes], *(1,) * axes) * z
        return LassoAMPState(
            x,
            noisy,
            torch.lerp(state.point, x, self.damping),
            torch.lerp(z, measurement.y - operator.product(x) + memory, self.damping),
            torch.lerp(state.scale, step + b * state.scale, self.damping),
            step,
        )
