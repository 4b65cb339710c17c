"""Onsager rules: how each half of a VAMP layer passes its result to the other."""

import torch
from torch import Tensor, nn

from unrolled_vamp.core.messages import Bounds, Correction, Estimate, Message, damp, extrinsic
from unrolled_vamp.core.tensors import reusable_buffer
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.layers.base import State
from unrolled_vamp.operators.base import Problem

_NO_BOUNDS = Bounds()


class Rule(nn.Module):
    """A layer's Onsager steps. A new rule defines :meth:`to_denoiser` and :meth:`to_lmmse`."""

    measures: bool = True
    """Whether it reads the stages' divergences. If not, they are not computed."""
    mixes_layers: bool = True

    def plan(self, state: State, problem: Problem) -> tuple[State, Problem]:
        """The state and the problem that the LMMSE stage is to see."""
        return state, problem

    def to_denoiser(self, linear: Correction, state: State, problem: Problem) -> Message:
        """(r₁, t₁), from the LMMSE stage's answer to ``state.message``."""
        raise NotImplementedError

    def to_lmmse(
        self, new: State, old: State, linear: Correction | None, problem: Problem
    ) -> State:
        """``new``, which holds the denoiser's answer, with the next (r₂, t₂)."""
        raise NotImplementedError

    def coefficient(self, state: State) -> Tensor | None:
        """As :meth:`Layer.onsager`."""
        return state.divergence

    def clipped(self, state: State, problem: Problem) -> Tensor:
        """As :meth:`Layer.clipped`."""
        return torch.zeros_like(state.noisy.variance, dtype=torch.bool)

    def outside_theory(self) -> str | None:
        """Why state evolution does not hold under this rule, if it does not."""
        return "its Onsager coefficients are set, not measured"


class Measured(Rule):
    """The textbook rule: (r, t) ← ((x̂ − α r) / (1 − α), t α / (1 − α)), at the measured α.

    ``damping`` is the weight of the new (r₂, √t₂), and of the new (p₁, √v₁) under a likelihood.
    With ``measure_variance``, t₂ is read off the residual y − A r₂.
    """

    def __init__(
        self,
        damping: Tunable | None = None,
        bounds: Bounds | None = None,
        measure_variance: bool = False,
    ) -> None:
        super().__init__()
        self.damping, self.measure_variance = damping, measure_variance
        self.bounds = Bounds() if bounds is None else bounds
        self.mixes_layers = damping is not None

    def to_denoiser(self, linear: Correction, state: State, problem: Problem) -> Message:
        message = state.message
        assert message is not None
        noisy = extrinsic(
            linear, message, out=reusable_buffer(linear.step, message.value, linear.complement)
        )
        return self._bounded(noisy, problem)

    def _bounded(self, message: Message, problem: Problem) -> Message:
        if problem.guards is None or self.bounds != _NO_BOUNDS:
            return self.bounds.clip_variance(message, problem.power)
        return Message(message.value, message.variance.clamp(*problem.guards), message.groups)

    def to_lmmse(
        self, new: State, old: State, linear: Correction | None, problem: Problem
    ) -> State:
        denoised, output = Estimate(new.denoised, self.coefficient(new)), new.output
        message = self._bounded(extrinsic(denoised, new.noisy), problem)
        if old.message is not None and self.damping is not None:
            weight = self.damping.like(problem.power)
            message = damp(message, old.message, weight)
            if output is not None and old.output is not None:
                output = damp(output, old.output, weight)
        if self.measure_variance:
            measured = problem.operator.error_variance(message, problem)
            message = self._bounded(message._replace(variance=measured), problem)
        return State(*new[:4], message, output, *new[6:])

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
        return f"{self.bounds}, measure_variance={self.measure_variance}"
