"""Tempered expectation propagation: the Onsager rule of symbol detection."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from unrolled_vamp.core.messages import Correction, Estimate, Message, extrinsic
from unrolled_vamp.core.tensors import abs2, matmul
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.onsager import Rule
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.tasks.wireless.channel import Channel, Factorization
from unrolled_vamp.tasks.wireless.constellations import Constellation

# The weight of the denoiser's new answer, for each role, as chosen by experiment. A layer that
# keeps a stale t₂ must take a short step. One that renews t₂ after such layers takes a long one.
_DAMPING = {"always": 0.7, "keep": 0.5, "renew": 0.9}
_MAX_DIVERGENCE = 0.95  # The Onsager step divides by 1 − α₁, which a bimodal posterior can make 0.
_MIN_VARIANCE_RATIO = 1e-3  # A floor on t₂/t₁, without which the next 1 − α₂ could round to 0.

Role = Literal["always", "keep", "renew"]


class TemperedState(NamedTuple):
    """What a layer of :class:`TemperedEP` leaves for the next one, and for the readout."""

    prior: Message
    """(r₂, t₂), the LMMSE stage's input."""
    cavity: Message
    """(r₁, t₁), the denoiser's input before the temperature is applied."""
    factorization: Factorization
    is_reusable: bool
    """Whether t₂ was kept, so that the factorization serves the next layer too."""


def misfit(estimate: Tensor, problem: Problem) -> Tensor:
    """‖y − H x̂‖² / (M σ²), shaped (*batch, 1). It is about 1 for the symbols that were sent."""
    residual = abs2(problem.y - problem.operator.product(estimate))
    return residual.mean(-1, keepdim=True) / problem.noise_variance


def apply_perceptron(layers: Iterable[Any], features: Tensor) -> Tensor:
    """Linear layers with SiLU between them, on features that lie along the first axis.

    It runs in the features' precision, whatever that of the weights and torch's settings are.
    """
    shape, values = features.shape[1:], features.flatten(1)
    for index, layer in enumerate(layers):
        weight, bias = layer.weight.to(values.dtype), layer.bias.to(values.dtype)
        values = matmul(weight, silu(values) if index else values) + bias[:, None]
    return values.unflatten(1, shape)


class StepPerceptron(nn.Module):
    """A small perceptron that adjusts each symbol's damping and posterior variance.

    Its inputs are dimensionless, so one set of weights serves any size, SNR and constellation. Its
    output starts at zero, which leaves the classical layer as it is.
    """

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(9, hidden)
        self.output = nn.Linear(hidden, 2)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(
        self, state: State, cavity: Message, problem: Problem, spacing: float, bits: int
    ) -> Tensor:
        """The factors on the damping's odds and on the variance, shaped (2, *batch, N)."""
        assert state.message is not None
        # The scalings and limits only bring each feature to a size of about 1.
        t, channel = cavity.variance, problem.operator
        noise_level = torch.log(t / spacing**2).clamp(-8, 4) / 2 + 1
        change = torch.log1p(abs2(cavity.value - state.estimate) / t).clamp(max=5)
        system = channel.columns / channel.rows, channel.columns**-0.5, 2 / bits
        features = torch.broadcast_tensors(
            noise_level,
            noise_level.mean(-1, keepdim=True),
            change,
            change.mean(-1, keepdim=True),
            state.message.variance / (state.message.variance + t),
            torch.log1p(misfit(state.estimate, problem)).clamp(max=5),
            *(t.new_full((), min(number, 1.5)) for number in system),
        )
        logs = apply_perceptron((self.hidden, self.output), torch.stack(features))
        return (3 * torch.tanh(logs / 3)).exp()


class TemperedEP(Rule):
    """Expectation propagation, with a variance for each symbol, tempered for small systems.

        (r₁, t₁) = extrinsic(LMMSE(r₂, t₂));    x₁, v₁ = the posterior moments given (r₁, T t₁)
        (r₂, t₂) = extrinsic(a weighted mean of those moments and the LMMSE stage's)

    The operator must be a :class:`Channel`. A :class:`Detector` builds its layers with this rule.

    Args:
        heat: sets the temperature, T = 1 + ``heat`` · min(N/M, 1). A temperature above 1 keeps
            symbols from being decided early and wrongly.
        role: "always" updates t₂ in every layer. "keep" leaves t₂ as it is, so that the next layer
            needs no new factorization, and "renew" updates it after such layers. Both act as
            "always" unless there are 8 senders or more, and at least twice as many receivers.
        hidden: the width of a learned :class:`StepPerceptron`, or 0 for none.

    >>> from unrolled_vamp import QAM
    >>> TemperedEP(QAM(16), heat=0.5).heat
    0.5
    """

    def __init__(
        self,
        constellation: Constellation,
        heat: float = 0.0,
        role: Role = "always",
        hidden: int = 0,
    ) -> None:
        super().__init__()
        self.spacing, self.energy = constellation.spacing, constellation.energy
        self.bits, self.heat, self.role = constellation.bits_per_symbol, heat, role
        self.damping_odds = Tunable(1.0)
        self.adviser = StepPerceptron(hidden) if hidden else None

    def plan(self, state: State, problem: Problem) -> tuple[State, Problem]:
        channel, prepared = problem.operator, problem.prepared
        assert isinstance(channel, Channel) and state.message is not None
        last = state.find(TemperedState)
        if last is not None and last.is_reusable:
            factorization = last.factorization
        else:
            # In the first layer, a decoder's LLRs can make t₂ tiny. Later layers put a floor on it.
            factorization = channel.factorize(
                state.message.variance,
                prepared,
                problem.noise_variance,
                tiny_variances=last is None,
            )
        return state, problem._replace(prepared=prepared._replace(factorization=factorization))

    def _temperature(self, problem: Problem) -> float:
        # The temperature is not learned. Gradients miss the rare failures that it prevents, and so
        # would lower it.
        return 1 + self.heat * min(problem.operator.columns / problem.operator.rows, 1)

    def to_denoiser(self, linear: Correction, state: State, problem: Problem) -> State:
        assert state.message is not None
        cavity = extrinsic(linear, state.message)
        tempered = cavity._replace(variance=cavity.variance * self._temperature(problem))
        return state._replace(noisy=tempered)

    def to_lmmse(
        self, new: State, old: State, linear: Correction | None, problem: Problem
    ) -> State:
        assert old.message is not None and linear is not None and new.divergence is not None
        channel, y, prior, divergence = problem.operator, problem.y, old.message, new.divergence
        temperature = self._temperature(problem)
        cavity = new.noisy._replace(variance=new.noisy.variance / temperature)
        role = self.role if channel.rows >= 2 * channel.columns >= 16 else "always"
        odds = y.real.new_full((), _DAMPING[role] / (1 - _DAMPING[role]))
        inflation: Tensor | float = 1.0
        # Learned steps gain nothing between factorizations, and can be unstable there.
        if role == "always":
            odds = odds * self.damping_odds.like(y)
        if role == "always" and self.adviser is not None:
            odds_factor, inflation = self.adviser(old, cavity, problem, self.spacing, self.bits)
            odds = odds * odds_factor
        weight = odds / (1 + odds)
        damped = torch.lerp(prior.value + linear.step, new.denoised, weight.to(new.denoised.dtype))
        new = new.keeping(
            TemperedState(prior, cavity, problem.prepared.factorization, role == "keep")
        )
        if role == "keep":
            # This is the Onsager step at the α for which t₂ stays what it is.
            value = damped + prior.variance / cavity.variance * (damped - cavity.value)
            return new._replace(message=prior._replace(value=value))
        # Both ends are posterior variances over t₁: the LMMSE stage's, and the denoiser's.
        alpha = torch.lerp(linear.complement, divergence * (inflation * temperature), weight)
        message = extrinsic(Estimate(damped, alpha.clamp(max=_MAX_DIVERGENCE)), cavity)
        floor = _MIN_VARIANCE_RATIO * cavity.variance.clamp(max=self.energy)
        variance = message.variance.clamp(min=floor).clamp(max=self.energy / _MIN_VARIANCE_RATIO)
        return new._replace(message=message._replace(variance=variance))

    def outside_theory(self) -> str:
        return (
            "a detector is tempered for few antennas; predicted_error_rate gives the limit of many"
        )

    def extra_repr(self) -> str:
        return f"heat={self.heat:g}, role={self.role}"
