"""The rule for operators that do not mix: Douglas-Rachford splitting with learned step sizes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_positive
from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.onsager import Rule
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.iterative import feasible
from unrolled_vamp.operators.workspace import with_workspace


class Coefficients(NamedTuple):
    """What a schedule sets for one layer of :class:`Splitting`. Each broadcasts against x."""

    variance: Tensor
    """t₁."""
    linear_variance: Tensor
    """t₂."""
    gain: Tensor
    """g, which stands for α₂/(1 − α₂)."""
    reflection: Tensor
    """h, which stands for α₁/(1 − α₁)."""
    damping: Tensor
    """d, the weight of the new r₁."""
    final_variance: Tensor | None = None
    """If given, the estimate is the LMMSE stage's answer to x₁ with this variance."""
    phase: Tensor | None = None
    """If given, the denoiser sees the signal divided by these factors of size 1."""
    budget: int | None = None
    """If given, an iterative solve takes only so many steps, and the next layer continues it."""


class Progress(NamedTuple):
    """How far the last layer of :class:`Splitting` was from a fixed point."""

    residuals: Tensor
    """⟨|x₁ − r₁|²/t₁⟩ and ⟨|x₁ − the x₁ before|²/t₁⟩, shaped (*batch, 2)."""


@register
class ConstantSchedule(nn.Module):
    """Coefficients that are the same for all signals. Untrained, they give relaxed ADMM.

    ``variance`` is t₁ and t₂, in the units of x. The weight 0.8 is ADMM's usual relaxation of 1.6.
    """

    def __init__(self, variance: float) -> None:
        super().__init__()
        variance = check_positive("variance", variance)
        self.variance, self.linear_variance = Tunable(variance), Tunable(variance)
        self.gain, self.reflection, self.damping = Tunable(1.0), Tunable(1.0), Tunable(0.8)

    def forward(self, state: State, problem: Problem) -> Coefficients:
        values = self.variance, self.linear_variance, self.gain, self.reflection, self.damping
        t1, t2, g, h, d = (v.like(problem.power).expand(problem.power.shape) for v in values)
        return Coefficients(variance=t1, linear_variance=t2, gain=g, reflection=h, damping=d)


@register
class Splitting(Rule):
    """The Onsager steps, with variances and coefficients that a ``schedule`` sets.

        r₁ ← r₁ + d (r₂ + (1 + g) (LMMSE(r₂, t₂) − r₂) − r₁)
        x₁ = denoise(r₁, t₁);    r₂ = x₁ + h (x₁ − r₁)

    Under masks, blurs and Fourier samples, measured divergences make VAMP collapse. With g and h at
    most 1, each half at most reflects its input, so it cannot amplify an error. The schedule is a
    module that maps ``(state, problem)`` to :class:`Coefficients`.

    >>> from unrolled_vamp import VAMP, Gaussian
    >>> net = VAMP(torch.eye(2), Gaussian(), 1.0, 30, rule=Splitting(ConstantSchedule(0.5)))
    >>> net(torch.tensor([2.0, 4.0])).round(decimals=3)
    tensor([1., 2.])
    """

    measures = False

    def __init__(self, schedule: nn.Module) -> None:
        super().__init__()
        self.schedule = schedule

    def plan(self, state: State, problem: Problem) -> tuple[State, Problem]:
        chosen: Coefficients = self.schedule(state, problem)
        message = state.message and state.message._replace(variance=chosen.linear_variance)
        noisy = state.noisy._replace(variance=chosen.variance)
        state = state.keeping(chosen)._replace(noisy=noisy, message=message)
        return state, with_workspace(problem, budget=chosen.budget)

    def to_denoiser(self, linear: Correction, state: State, problem: Problem) -> State:
        assert state.message is not None
        chosen, before = state.get(Coefficients), state.noisy
        r = state.message.value + (1 + chosen.gain) * linear.step
        r = r if chosen.phase is None else r * chosen.phase.conj()
        r = before.value + chosen.damping * (r - before.value)
        return state._replace(noisy=before._replace(value=r))

    def to_lmmse(
        self, new: State, old: State, linear: Correction | None, problem: Problem
    ) -> State:
        operator, chosen = problem.operator, new.get(Coefficients)
        r, x = new.noisy.value, feasible(operator, new.denoised)
        if chosen.phase is not None:
            r, x = r * chosen.phase, x * chosen.phase
        message = new.noisy._replace(value=x + chosen.reflection * (x - r))
        residuals = [operator.signal_mean(abs2(x - z) / chosen.variance) for z in (r, old.denoised)]
        estimate = x
        if chosen.final_variance is not None:
            last = Message(x, chosen.final_variance, message.groups)
            estimate = x + operator.step(last, problem.prepared, problem.noise_variance)
        new = new.keeping(Progress(torch.cat(residuals, -1).detach()))
        return new._replace(estimate=estimate, denoised=x, message=message)
