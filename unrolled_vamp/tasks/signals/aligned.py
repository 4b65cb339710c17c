"""The Onsager rule for matrices that line up with the signals."""

from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Correction, Message, damp
from unrolled_vamp.core.tensors import abs2, matmul
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.onsager import Measured
from unrolled_vamp.operators.base import Problem


class Alignment(NamedTuple):
    """How the operator's modes lie to the signals' covariance, and how the run has gone."""

    modes: Tensor
    """Vᴴ, shaped (R, N)."""
    overlaps: Tensor
    """|qⱼᴴ vᵢ|², from each eigenvector of the covariance to each mode: (N, R)."""
    eigenvalues: Tensor
    """Those of each signal's covariance, (*batch, N)."""
    weight: Tensor
    """The share of its way that r₁ moves, (*batch, 1)."""
    change: Tensor
    """The way that it last had to go."""


class Aligned(Measured):
    """The textbook rule, with a shorter step along the modes that the denoiser passes whole.

        r₁ = r₂ + Σ vᵢ vᵢᴴ (x₂ − r₂) / (c + (1 − c) κᵢ),    κᵢ = (vᵢᴴ K vᵢ − α) / (1 − α)

    K is the Wiener filter, c = 1 − α₂, and κᵢ counts as 0 below ½. A 0/1 matrix has such a mode,
    the constant, which smooth signals fill. A signal whose r₁ still swings wider from layer to
    layer is damped from then on, by as much as would have stopped that swing. And t₂ is never
    below a third of what the residual shows, or a signal unlike the examples would run away. Under
    a large random matrix and a fitting prior none of this happens.
    """

    def _aim(self, linear: Correction, state: State, problem: Problem) -> Message:
        modes, overlaps, eigenvalues, *_ = state.memory
        gains, c = eigenvalues / (eigenvalues + state.noisy.variance), linear.complement
        alpha = gains.mean(-1, keepdim=True)
        kappa = (matmul(gains, overlaps) - alpha) / (1 - alpha).clamp_min(1e-3)
        factor = c / (c + (1 - c) * kappa.clamp_max(1) * (kappa > 0.5))
        shorter = matmul(matmul(linear.step, modes.T) * (factor - 1).detach(), modes.conj())
        return super().to_denoiser(linear._replace(step=linear.step + shorter), state, problem)

    def _review(
        self, linear: Correction, state: State, problem: Problem
    ) -> tuple[Message, Alignment]:
        aim, mean = self._aim(linear, state, problem), state.noisy.groups.mean
        change, (*_, weight, before) = (aim.value - state.noisy.value).detach(), state.memory
        size, last = mean(abs2(change)), mean(abs2(before))
        against = -mean((change.conj() * before).real)
        swings = (against > 0.6 * (size * last).sqrt()) & (against > 0.6 * last)
        weight = torch.where(swings, weight * last / (last + against).clamp_min(1e-30), weight)
        return aim, state.memory._replace(weight=weight, change=change)

    def to_denoiser(self, linear: Correction, state: State, problem: Problem) -> Message:
        if state.memory is None:
            return super().to_denoiser(linear, state, problem)
        aim, alignment = self._review(linear, state, problem)
        return damp(aim, state.noisy, alignment.weight)

    def to_lmmse(
        self, new: State, old: State, linear: Correction | None, problem: Problem
    ) -> State:
        if linear is not None and old.memory is not None:
            new = new._replace(memory=self._review(linear, old, problem)[1])
        new = super().to_lmmse(new, old, linear, problem)
        message = new.message
        assert message is not None
        least = problem.operator.error_variance(message, problem).detach() / 3
        return new._replace(message=message._replace(variance=message.variance.maximum(least)))
