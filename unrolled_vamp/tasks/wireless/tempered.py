"""The Onsager rule of symbol detection."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.messages import Correction, Estimate, Message, extrinsic
from unrolled_vamp.core.tensors import abs2, matmul
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.onsager import Rule
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.tasks.wireless.channel import Channel, Factorization
from unrolled_vamp.tasks.wireless.constellations import Constellation

# A layer that keeps t₂ steps with care, and one that renews it after several has to catch up.
_DAMPING = {"always": 0.7, "keep": 0.5, "renew": 0.9}
_MAX_DIVERGENCE = 0.95
_MIN_VARIANCE = 1e-3  # of t₂ beside t₁: a symbol is never so sure that 1 − α₂ rounds to nothing

Role = Literal["always", "keep", "renew"]


class Alphabet(NamedTuple):
    """What the rule needs to know of a constellation."""

    spacing: float
    energy: float
    bits_per_symbol: int

    @classmethod
    def of(cls, points: Constellation) -> "Alphabet":
        return cls(points.spacing, points.energy, points.bits_per_symbol)


class TemperedState(NamedTuple):
    """What a layer of :class:`TemperedEP` leaves for the next one, and for the readout."""

    prior: Message
    """(r₂, t₂), as the LMMSE stage got it."""
    cavity: Message
    """(r₁, t₁), before the temperature is applied."""
    factorization: Factorization
    is_reusable: bool
    """Whether t₂ was kept, so that the factorization serves the next layer too."""


def misfit(estimate: Tensor, problem: Problem) -> Tensor:
    """‖y − H x̂‖² / (M σ²), shaped (*batch, 1). It is about 1 for the symbols that were sent."""
    residual = abs2(problem.y - problem.operator.product(estimate))
    return residual.mean(-1, keepdim=True) / problem.noise_variance


def dense(layer: nn.Module, inputs: Tensor) -> Tensor:
    """The layer along the first axis, in the inputs' precision whatever torch's settings are."""
    assert isinstance(layer, nn.Linear)
    weight, bias = layer.weight.to(inputs.dtype), layer.bias.to(inputs.dtype)
    return (matmul(weight, inputs.flatten(1)) + bias[:, None]).unflatten(1, inputs.shape[1:])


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

    def forward(self, state: State, noisy: Message, problem: Problem, points: Alphabet) -> Tensor:
        """The logs of two factors, shaped (2, *batch, N)."""
        assert state.message is not None
        t, operator = noisy.variance, problem.operator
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
            torch.log1p(misfit(state.estimate, problem)).clamp(max=5),
            *(t.new_full((), min(number, 1.5)) for number in size),
        )
        advice = dense(self.output, nn.functional.silu(dense(self.hidden, torch.stack(features))))
        return 3 * torch.tanh(advice / 3)


class TemperedEP(Rule):
    """The Onsager rule for a variance for each symbol, tempered and damped for small systems.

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
        self.alphabet = Alphabet.of(constellation)
        self.heat, self.role = heat, role
        self.damping_odds = Tunable(1.0)
        self.adviser = Adviser(hidden) if hidden else None

    def plan(self, state: State, problem: Problem) -> tuple[State, Problem]:
        channel, prepared = problem.operator, problem.prepared
        assert isinstance(channel, Channel) and state.message is not None
        last = state.find(TemperedState)
        if last is not None and last.is_reusable:
            factorization = last.factorization
        else:
            # A decoder may be sure of a symbol at the start. Later, t₂ is bounded.
            factorization = channel.factorize(
                state.message.variance, prepared, problem.noise_variance, sure=last is None
            )
        return state, problem._replace(prepared=prepared._replace(factorization=factorization))

    def _temperature(self, problem: Problem) -> float:
        # Not learned: gradients miss the rare failures that heat prevents, and would cool it.
        return 1 + self.heat * min(problem.operator.columns / problem.operator.rows, 1)

    def to_denoiser(self, linear: Correction, state: State, problem: Problem) -> State:
        assert state.message is not None
        noisy = extrinsic(linear, state.message)
        tempered = noisy._replace(variance=noisy.variance * self._temperature(problem))
        return state._replace(noisy=tempered)

    def to_lmmse(
        self, new: State, old: State, linear: Correction | None, problem: Problem
    ) -> State:
        assert old.message is not None and linear is not None and new.divergence is not None
        channel, y, before = problem.operator, problem.y, old.message
        temperature = self._temperature(problem)
        noisy = new.noisy._replace(variance=new.noisy.variance / temperature)
        role = self.role if channel.rows >= 2 * channel.columns >= 16 else "always"
        odds = y.real.new_full((), _DAMPING[role] / (1 - _DAMPING[role]))
        doubt: Tensor | float = 1.0
        # Learned steps gain nothing between factorizations, and can be unstable there.
        if role == "always":
            odds = odds * self.damping_odds.like(y)
        if role == "always" and self.adviser is not None:
            bolder, doubt = self.adviser(old, noisy, problem, self.alphabet).exp()
            odds = odds * bolder
        weight = odds / (1 + odds)
        damped = torch.lerp(before.value + linear.step, new.denoised, weight.to(new.denoised.dtype))
        new = new.keeping(
            TemperedState(before, noisy, problem.prepared.factorization, role == "keep")
        )
        if role == "keep":
            # The Onsager step at the α for which t₂ stays what it is.
            value = damped + before.variance / noisy.variance * (damped - noisy.value)
            return new._replace(message=before._replace(value=value))
        assert new.divergence is not None
        alpha = torch.lerp(linear.complement, new.divergence * (doubt * temperature), weight)
        message = extrinsic(Estimate(damped, alpha.clamp(max=_MAX_DIVERGENCE)), noisy)
        energy = self.alphabet.energy
        bounded = message.variance.clamp(min=_MIN_VARIANCE * noisy.variance.clamp(max=energy))
        message = message._replace(variance=bounded.clamp(max=energy / _MIN_VARIANCE))
        return new._replace(message=message)

    def outside_theory(self) -> str:
        return (
            "a detector is tempered for few antennas; predicted_error_rate gives the limit of many"
        )

    def extra_repr(self) -> str:
        return f"heat={self.heat:g}, role={self.role}"
