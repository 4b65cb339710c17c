"""Onsager rules: how each half of a VAMP layer passes its result to the other."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.messages import Bounds, Correction, Estimate, Message, damp, extrinsic
from unrolled_vamp.core.tensors import abs2, reusable_buffer
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.mean_mode import MeanMode
from unrolled_vamp.operators.base import Operator, Problem

_NO_BOUNDS = Bounds()
# A signal oscillates if an update is below minus this many times the one before, and the cosine
# between the two is too. Independent errors of one size give −0.5 for both, so this lies beyond.
_REVERSAL = 0.6
# Both limits of `Relaxation` were chosen by experiment on pictures measured in blocks.
_LEAST_VARIANCE_SHARE, _DIVERGENCE_MARGIN = 0.02, 0.15


class Rule(nn.Module):
    """A layer's two Onsager steps. A new rule defines :meth:`to_denoiser` and :meth:`to_lmmse`.

    This one is plain alternation, with no correction:

    >>> class Alternate(Rule):
    ...     measures = False
    ...     def to_denoiser(self, linear, state, problem):
    ...         r, t, groups = state.message
    ...         return state._replace(noisy=Message(r + linear.step, t, groups))
    ...     def to_lmmse(self, new, old, linear, problem):
    ...         return new._replace(message=old.message._replace(value=new.denoised))
    >>> from unrolled_vamp import VAMP, Gaussian
    >>> VAMP(torch.eye(1), Gaussian(), 1.0, depth=1, rule=Alternate())(torch.tensor([4.0]))
    tensor([1.])
    """

    measures: bool = True
    """Whether it reads the two stages' divergences. If not, they are not computed."""
    mixes_layers: bool = True
    """Whether it combines the messages of several layers, as damping does."""

    def plan(self, state: State, problem: Problem) -> tuple[State, Problem]:
        """The state and the problem that the LMMSE stage is to see."""
        return state, problem

    def to_denoiser(self, linear: Correction, state: State, problem: Problem) -> State:
        """The state with (r₁, t₁) as ``noisy``, from the LMMSE stage's answer to its message."""
        raise NotImplementedError

    def to_lmmse(
        self, new: State, old: State, linear: Correction | None, problem: Problem
    ) -> State:
        """``new``, which holds the denoiser's answer, with the next (r₂, t₂) as ``message``.

        ``old`` is the state from which the layer began. ``linear`` is None in a first layer that
        starts at the denoiser.
        """
        raise NotImplementedError

    def coefficient(self, state: State) -> Tensor | None:
        """As :meth:`Layer.onsager`."""
        return state.divergence

    def clipped(self, state: State, problem: Problem) -> Tensor:
        """As :meth:`Layer.clipped`."""
        return torch.zeros_like(state.noisy.variance, dtype=torch.bool)

    def outside_theory(self) -> str | None:
        """Why state evolution does not hold under this rule, or None if it does."""
        return "its rule is not the Onsager step at measured divergences"


class AdaptiveDamping(NamedTuple):
    """Each signal's own damping of r₁, which tightens whenever that signal oscillates.

    If an update Δ is ρ times the one before, the weight w/(1 − ρ) would have reached the fixed
    point along that direction (Aitken's relaxation). The weight takes that value when ρ is clearly
    negative, and never grows back. A run that converges as state evolution predicts is left alone.
    """

    weight: Tensor
    """The share of its undamped update by which r₁ moves, shaped as a variance of each signal."""
    update: Tensor
    """The previous layer's undamped update of r₁."""

    def after(self, update: Tensor, operator: Operator) -> "AdaptiveDamping":
        """The damping for a layer whose undamped update of r₁ is this one."""
        size, last, reversal = (
            operator.per_signal(operator.signal_mean(field))
            for field in (abs2(update), abs2(self.update), -(update.conj() * self.update).real)
        )
        oscillates = reversal > _REVERSAL * last.maximum((size * last).sqrt())
        shorter = self.weight * last / (last + reversal).clamp_min(1e-30)
        return AdaptiveDamping(torch.where(oscillates, shorter, self.weight), update)


class Relaxation(nn.Module):
    """Learned factors on t₁ and α₁, for variance groups too small to follow the theory.

    The factor on α₁ starts at 0.75. The stored weights of the picture network depend on that.
    """

    def __init__(self) -> None:
        super().__init__()
        self.variance_factor, self.divergence_factor = Tunable(1.0), Tunable(0.75)

    def variance(self, t: Tensor, operator: Operator) -> Tensor:
        t = t * self.variance_factor.like(t)
        # A CNN carries a busy block's noise into a flat one, however well that one is measured.
        return t.maximum(_LEAST_VARIANCE_SHARE * operator.per_signal(operator.signal_mean(t)))

    def divergence(self, alpha: Tensor, operator: Operator) -> Tensor:
        # At a fixed point α₁ is at most M/N. A far larger one would amplify the block's error.
        alpha = alpha.clamp_max(operator.rank / operator.columns + _DIVERGENCE_MARGIN)
        return alpha * self.divergence_factor.like(alpha)


class Onsager(Rule):
    """The textbook rule: (r, t) ← ((x̂ − α r) / (1 − α), t α / (1 − α)), at the measured α.

    Args:
        damping: the fixed weight of each new (r₂, √t₂), and of (p₁, √v₁) under a likelihood.
        bounds: intervals for the variances and for the denoiser's α.
        measure_variance: read t₂ off the residual y − A r₂, in place of the formula.
        adaptive: also damp r₁ and p₁ of each signal that oscillates: see :class:`AdaptiveDamping`.
        variance_floor: keep t₂ above this share of what the residual shows. Without a floor, a
            signal unlike a learned prior's examples makes the prior too sure, and runs away.
        relaxation: learned factors on t₁ and α₁.

    >>> from unrolled_vamp import VAMP, Gaussian
    >>> rule = Onsager(Tunable(0.8), adaptive=True)
    >>> VAMP(torch.eye(2), Gaussian(), 1.0, rule=rule)(torch.tensor([2.0, 4.0]))
    tensor([1., 2.])
    """

    def __init__(
        self,
        damping: Tunable | None = None,
        bounds: Bounds = _NO_BOUNDS,
        measure_variance: bool = False,
        *,
        adaptive: bool = False,
        variance_floor: float = 0.0,
        relaxation: Relaxation | None = None,
    ) -> None:
        super().__init__()
        self.damping, self.bounds, self.measure_variance = damping, bounds, measure_variance
        self.adaptive, self.variance_floor, self.relaxation = adaptive, variance_floor, relaxation
        self.mixes_layers = damping is not None or adaptive

    def to_denoiser(self, linear: Correction, state: State, problem: Problem) -> State:
        message, operator = state.message, problem.operator
        assert message is not None
        noisy = self._bounded(self._extrinsic(linear, message, problem), problem)
        if self.relaxation is not None:
            noisy = noisy._replace(variance=self.relaxation.variance(noisy.variance, operator))
        if not self.adaptive:
            return state._replace(noisy=noisy)
        damping = state.find(AdaptiveDamping)
        if damping is None:  # The first r₁ has no earlier one to be compared with.
            first = AdaptiveDamping(torch.ones_like(problem.power), torch.zeros_like(noisy.value))
            return state.keeping(first)._replace(noisy=noisy)
        damping = damping.after((noisy.value - state.noisy.value).detach(), operator)
        return state.keeping(damping)._replace(noisy=damp(noisy, state.noisy, damping.weight))

    def to_lmmse(
        self, new: State, old: State, linear: Correction | None, problem: Problem
    ) -> State:
        alpha, output, operator = new.divergence, new.output, problem.operator
        assert alpha is not None
        if self.relaxation is not None:
            alpha = self.relaxation.divergence(alpha, operator)
        denoised = Estimate(new.denoised, self.bounds.clip_divergence(alpha))
        message = self._bounded(self._extrinsic(denoised, new.noisy, problem), problem)
        if old.message is not None and self.damping is not None:
            message = damp(message, old.message, self.damping.like(problem.power))
        if old.message is not None and output is not None and old.output is not None:
            output = self._damped_belief(output, old.output, new, problem)
        mean_mode = new.find(MeanMode)
        if mean_mode is not None:
            message = message._replace(value=mean_mode.fitted(operator, message.value, problem.y))
        if self.measure_variance or self.variance_floor:
            variance = residual_variance(message, mean_mode, problem)
            if not self.measure_variance:
                variance = message.variance.maximum(self.variance_floor * variance.detach())
            message = self._bounded(message._replace(variance=variance), problem)
        return new._replace(message=message, output=output)

    def _extrinsic(
        self, result: Correction | Estimate, message: Message, problem: Problem
    ) -> Message:
        """The message that follows from a stage's ``result`` for its own ``message``."""
        if isinstance(result, Estimate):
            return extrinsic(result, message)
        return extrinsic(
            result, message, reusable_buffer(result.step, message.value, result.complement)
        )

    def _damped_belief(self, new: Message, old: Message, state: State, problem: Problem) -> Message:
        if self.damping is not None:
            new = damp(new, old, self.damping.like(problem.power))
        if (damping := state.find(AdaptiveDamping)) is not None:
            weight = problem.operator.per_measurement(problem.operator.signal_mean(damping.weight))
            new = damp(new, old, weight)
        return new

    def _bounded(self, message: Message, problem: Problem) -> Message:
        if problem.guards is None or self.bounds != _NO_BOUNDS:
            return self.bounds.clip_variance(message, problem.power)
        return Message(message.value, message.variance.clamp(*problem.guards), message.groups)

    def coefficient(self, state: State) -> Tensor:
        assert state.divergence is not None
        return self.bounds.clip_divergence(state.divergence)

    def clipped(self, state: State, problem: Problem) -> Tensor:
        variance, kept = state.noisy.variance, self.coefficient(state)
        low, high = self.bounds.variance_limits(problem.power)
        passed_on = variance * kept / (1 - kept)
        outside = (variance <= low) | (variance >= high) | (passed_on < low) | (passed_on > high)
        return outside | (kept != state.divergence)

    def outside_theory(self) -> None:
        return None

    def extra_repr(self) -> str:
        return f"{self.bounds}, measure_variance={self.measure_variance}, adaptive={self.adaptive}"


def residual_variance(message: Message, mean_mode: MeanMode | None, problem: Problem) -> Tensor:
    """The t₂ that y − A r₂ shows, for an r₂ whose mean was fitted by ``mean_mode``, if given."""
    variance = problem.operator.error_variance(message, problem)
    return variance if mean_mode is None else variance * mean_mode.variance_factor.to(variance)
