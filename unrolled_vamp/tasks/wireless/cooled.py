"""One iteration of symbol detection."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.messages import Estimate, Message, extrinsic
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.operators.base import Measurement
from unrolled_vamp.tasks.wireless.channel import Channel, Factorization
from unrolled_vamp.tasks.wireless.constellations import Constellation

# A layer that keeps t₂ steps with care, and one that renews it after several has to catch up.
_DAMPING = {"always": 0.7, "keep": 0.5, "renew": 0.9}
_MAX_DIVERGENCE = 0.95
_MIN_VARIANCE = 1e-3  # of t₂ beside t₁: a symbol is never so sure that 1 − α₂ rounds to nothing

Role = Literal["always", "keep", "renew"]


class DetectorState(NamedTuple):
    """What a layer leaves: x₁, the tempered (r₁, T t₁) that gave it, and the next (r₂, t₂).

    ``linear`` is the untempered (r₁, t₁). ``factorization`` is there if t₂ was kept.
    """

    estimate: Tensor
    noisy: Message
    linear: Message
    message: Message
    factorization: Factorization | None = None


def misfit(estimate: Tensor, measurement: Measurement) -> Tensor:
    """‖y − H x̂‖² / (M σ²), shaped (*batch, 1). It is about 1 for the symbols that were sent."""
    residual = abs2(measurement.y - measurement.operator.product(estimate))
    return residual.mean(-1, keepdim=True) / measurement.noise_variance


class Adviser(nn.Module):
    """A small perceptron that adjusts each symbol's damping and variance.

    It reads only ratios, so one set of weights serves any size, SNR and constellation. Its
    output starts at zero, which leaves the classical layer as it is.
    """

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(9, hidden)
        self.output = nn.Linear(hidden, 2)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(
        self, state: DetectorState, noisy: Message, measurement: Measurement, points: Constellation
    ) -> Tensor:
        """The logs of two factors, shaped (2, *batch, N)."""
        t, operator = noisy.variance, measurement.operator
        blur = torch.log(t / points.spacing**2).clamp(-8, 4) / 2 + 1
        surprise = torch.log1p(abs2(noisy.value - state.estimate) / t).clamp(max=5)
        size = (
            operator.columns / operator.rows,
            operator.columns**-0.5,
            2 / points.bits_per_symbol,
        )
        features = torch.broadcast_tensors(
            blur,
            blur.mean(-1, keepdim=True),
            surprise,
            surprise.mean(-1, keepdim=True),
            state.message.variance / (state.message.variance + t),
            torch.log1p(misfit(state.estimate, measurement)).clamp(max=5),
            *(t.new_full((), min(number, 1.5)) for number in size),
        )
        inputs = torch.stack(features, -1).to(self.hidden.weight.dtype)
        advice = self.output(nn.functional.silu(self.hidden(inputs))).to(t.dtype)
        return 3 * torch.tanh(advice.movedim(-1, 0) / 3)


class DetectorLayer(nn.Module):
    """A VAMP iteration with a variance for each symbol, tempered and damped for small systems.

        (r₁, t₁) = extrinsic(LMMSE(r₂, t₂));    x₁, v₁ = the posterior moments given (r₁, T t₁)
        (r₂, t₂) = extrinsic of those moments, moved part of the way from the LMMSE stage's

    The temperature is T = 1 + ``heat`` · min(N/M, 1). Above 1 it keeps symbols from being decided
    early and wrongly. ``role`` matters to a system of 8 senders or more and at least twice as many
    receivers: "keep" leaves t₂ as it is, so that the next layer needs no new factorization,
    "renew" follows such layers, and "always" is for a network that has none.
    """

    def __init__(
        self,
        constellation: Constellation,
        heat: float = 0.0,
        role: Role = "always",
        hidden: int = 0,
    ) -> None:
        super().__init__()
        self.denoiser = constellation
        self.heat, self.role = heat, role
        self.damping_odds = Tunable(1.0)
        self.adviser = Adviser(hidden) if hidden else None

    def forward(self, state: DetectorState, measurement: Measurement) -> DetectorState:
        channel, old, y = measurement.operator, state.message, measurement.y
        assert isinstance(channel, Channel)
        factorization = state.factorization or channel.factorize(
            old.variance, measurement.prepared, measurement.noise_variance
        )
        linear = channel.correct(old.value, measurement.prepared, factorization)
        noisy = extrinsic(linear, old)

        role = self.role if channel.rows >= 2 * channel.columns >= 16 else "always"
        odds = y.real.new_full((), _DAMPING[role] / (1 - _DAMPING[role]))
        load = min(channel.columns / channel.rows, 1)
        # Not learned: gradients miss the rare failures that heat prevents, and would cool it.
        tempered = noisy._replace(variance=noisy.variance * (1 + self.heat * load))
        doubt: Tensor | float = 1.0
        # Learned steps gain nothing between factorizations, and can be unstable there.
        if role == "always":
            odds = odds * self.damping_odds.like(y)
        if role == "always" and self.adviser is not None:
            bolder, doubt = self.adviser(state, noisy, measurement, self.denoiser).exp()
            odds = odds * bolder
        mean, variance = self.denoiser.posterior(tempered)

        weight = odds / (1 + odds)
        damped = torch.lerp(old.value + linear.step, mean, weight.to(mean.dtype))
        if role == "keep":
            # The Onsager step at the α for which t₂ stays what it is.
            new = old._replace(
                value=damped + old.variance / noisy.variance * (damped - noisy.value)
            )
            return DetectorState(mean, tempered, noisy, new, factorization)
        alpha = torch.lerp(linear.complement, doubt * variance / noisy.variance, weight)
        new = extrinsic(Estimate(damped, alpha.clamp(max=_MAX_DIVERGENCE)), noisy)
        energy = self.denoiser.energy
        bounded = new.variance.clamp(min=_MIN_VARIANCE * noisy.variance.clamp(max=energy))
        new = new._replace(variance=bounded.clamp(max=energy / _MIN_VARIANCE))
        return DetectorState(mean, tempered, noisy, new)
