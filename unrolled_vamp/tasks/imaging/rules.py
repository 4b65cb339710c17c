"""The Onsager rules for pictures: one for operators that mix, and one for the others."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.messages import Bounds, Correction, Message
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.onsager import Measured, Rule
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.iterative import Workspace
from unrolled_vamp.tasks.imaging.perceptron import Perceptron
from unrolled_vamp.tasks.imaging.profile import MORE_TRAITS, TRAITS, confine
from unrolled_vamp.tasks.imaging.start import Scene

_SETTINGS = 7
_STEPS = 10
_LEAST_SHARE = 0.02  # of the mean of t₁


class Levelled(Measured):
    """The textbook rule. Under patterns of 0 and 1, r₂ takes its mean from y.

    Their strongest mode is then absent from the residual, and the others act as centred patterns'.
    """

    def to_lmmse(
        self, new: State, old: State, linear: Correction | None, problem: Problem
    ) -> State:
        new = super().to_lmmse(new, old, linear, problem)
        return self.remeasure(new, problem) if new.memory and new.memory.profile.levels else new

    def remeasure(self, state: State, problem: Problem, level: bool = False) -> State:
        """The state with t₂ read off the residual again. With ``level``, r₂ always is levelled."""
        operator, profile, message = problem.operator, state.memory.profile, state.message
        assert message is not None
        if level or profile.levels:
            message = message._replace(value=profile.level(operator, message.value, problem.y))
        variance = operator.error_variance(message, problem)
        variance = variance * profile.level_factor if profile.levels else variance
        return state._replace(message=self._bounded(message._replace(variance=variance), problem))


class Relaxed(Levelled):
    """The same with learned factors on t₁ and α₁. Small blocks gain from a weaker Onsager term."""

    def __init__(self, damping: Tunable, bounds: Bounds, measure_variance: bool) -> None:
        super().__init__(damping, bounds, measure_variance)
        self.caution, self.share = Tunable(1.0), Tunable(0.75)

    def to_denoiser(self, linear: Correction, state: State, problem: Problem) -> Message:
        noisy = super().to_denoiser(linear, state, problem)
        t = noisy.variance * self.caution.like(noisy.variance)
        # A CNN carries a busy block's noise into a flat one, however well that is measured.
        least = _LEAST_SHARE * problem.operator.per_signal(problem.operator.signal_mean(t))
        return noisy._replace(variance=t.maximum(least))

    def to_lmmse(
        self, new: State, old: State, linear: Correction | None, problem: Problem
    ) -> State:
        assert new.divergence is not None
        # At a fixed point α₁ is at most M/N. Far more would amplify the block's error.
        alpha = new.divergence.clamp_max(problem.operator.rank / problem.operator.columns + 0.15)
        weaker = new._replace(divergence=alpha * self.share.like(alpha))
        return super().to_lmmse(weaker, old, linear, problem)._replace(divergence=new.divergence)


class _Settings(NamedTuple):
    variance: Tensor
    linear_variance: Tensor
    last_variance: Tensor
    gain: Tensor
    reflection: Tensor
    damping: Tensor


def budgeted(prepared: Any) -> Any:
    """With this, an iterative solve takes only a few steps from the last layer's solution."""
    return prepared._replace(budget=_STEPS) if isinstance(prepared, Workspace) else prepared


def schedule_adviser() -> Perceptron:
    """The part of :class:`Scheduled` that all layers share."""
    return Perceptron(TRAITS + MORE_TRAITS + 6, 32, _SETTINGS)


class Scheduled(Rule):
    """A damped Onsager rule whose variances and gains are set, not measured.

        r₁ ← r₁ + d (r₂ + g (LMMSE(r₂, t₂) − r₂) − r₁)
        x₁ = denoise(r₁, t₁);    r₂ = x₁ + h (x₁ − r₁)

    g = 1/(1 − α₂) and h = α₁/(1 − α₁) are held to α < ½. Each half then at most reflects its input,
    as in Douglas-Rachford splitting, and cannot amplify an error as the textbook step does. t₁
    falls with ``progress``, from 0 to 1. Training makes all of these depend on the scene's traits
    and, with an ``adviser``, on how far the last layer moved.
    """

    measures = False

    def __init__(self, progress: float, is_last: bool, adviser: Perceptron | None = None) -> None:
        super().__init__()
        self.progress, self.is_last, self.adviser = progress, is_last, adviser
        self.log_share = 2 * (math.log(0.3) + progress * math.log(0.07 / 0.3))
        self.offsets = nn.Parameter(torch.zeros(_SETTINGS))
        self.slopes = nn.Parameter(torch.zeros(TRAITS + 2, _SETTINGS))

    def _settings(self, scene: Scene, noise: Tensor, problem: Problem) -> _Settings:
        assert scene.variance is not None and scene.roughness is not None
        operator, profile = problem.operator, scene.profile
        level = noise / (profile.picture_energy / operator.columns)  # σ², in the picture's units
        own = profile.traits.expand(*level.shape[:-1], -1)
        noisiness = (level / scene.variance).clamp(1e-5, 1.0).log() / 3 + 2
        traits = torch.cat([own[..., :TRAITS], noisiness, scene.roughness], -1)
        changes = self.offsets + (traits.unsqueeze(-1) * self.slopes).sum(-2)
        if self.adviser is not None:
            feedback = 0 * traits[..., :2] if scene.feedback is None else scene.feedback
            facts = 2 * self.progress - 1, float(problem.zeros().is_complex())
            seen = [traits, own[..., TRAITS:], feedback, *(fact + 0 * level for fact in facts)]
            changes = changes + self.adviser(torch.cat(seen, -1))
        share, noise_share, trust, last_trust = changes[..., :4].exp().split(1, -1)
        t = math.exp(self.log_share) * share * scene.variance + noise_share * level
        gains = (changes[..., 4:] + 1).sigmoid().split(1, -1)
        return _Settings(
            *map(operator.per_signal, (t, 2 * trust * t, 0.5 * last_trust * t, *gains))
        )

    def plan(self, state: State, problem: Problem) -> tuple[State, Problem]:
        assert state.message is not None and state.noise_variance is not None
        settings = self._settings(state.memory, state.noise_variance, problem)
        message = state.message._replace(variance=settings.linear_variance)
        scene = state.memory._replace(settings=settings)
        if self.adviser is not None:
            problem = problem._replace(prepared=budgeted(problem.prepared))
        return state._replace(message=message, memory=scene), problem

    def to_denoiser(self, linear: Correction, state: State, problem: Problem) -> Message:
        assert state.message is not None
        settings, phase, before = state.memory.settings, state.memory.phase, state.noisy
        value = state.message.value + (1 + settings.gain) * linear.step
        value = value if phase is None else value * phase.conj()
        value = before.value + settings.damping * (value - before.value)
        return Message(value, settings.variance, before.groups)

    def to_lmmse(
        self, new: State, old: State, linear: Correction | None, problem: Problem
    ) -> State:
        operator, scene = problem.operator, new.memory
        settings, r, x = scene.settings, new.noisy.value, confine(operator, new.denoised)
        if scene.phase is not None:
            r, x = r * scene.phase, x * scene.phase
        message = new.noisy._replace(value=x + settings.reflection * (x - r))
        moves = [operator.signal_mean(abs2(x - z) / settings.variance) for z in (r, old.denoised)]
        feedback = (torch.cat(moves, -1).detach() + 1e-3).log().clamp_max(2) / 2 + 0.5
        estimate = x
        if self.is_last:
            last = Message(x, settings.last_variance, message.groups)
            estimate = x + operator.step(last, problem.prepared, problem.noise_variance)
        scene = scene._replace(feedback=feedback)
        return new._replace(estimate=estimate, denoised=x, message=message, memory=scene)
