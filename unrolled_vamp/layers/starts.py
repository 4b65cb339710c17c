"""Starts: the state before a VAMP network's first layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import FALLBACK_DIVERGENCE, Bounds, Message
from unrolled_vamp.core.tensors import abs2, as_tensor, is_eager_on_cpu, to_precision
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.solver import Solution
from unrolled_vamp.operators.base import Operator, Problem

# On average a posterior mean is no further from the linear estimate than x is. A run has run away
# at this many times that distance, in energy. On heartbeats, sound runs stay below 5.
_RUNAWAY = 25
# Two runs of one quality leave r₁ about as noisy, to within this factor. Chosen on held-out
# spectra, Wi-Fi channels and heartbeats.
_NOISIER = 3.0


class Start(nn.Module):
    """Makes the state before the first layer. ``VAMP`` takes one as its ``initializer``.

    >>> import torch
    >>> from unrolled_vamp import VAMP, Gaussian
    >>> class BackProjection(Start):
    ...     def forward(self, problem):
    ...         r = problem.operator.adjoint(problem.y)
    ...         return State(estimate=r, noisy=Message(r, problem.noise_variance), denoised=r)
    >>> VAMP(torch.eye(1), Gaussian(), 1.0, 1, initializer=BackProjection())(torch.tensor([4.0]))
    tensor([2.])
    """

    def forward(self, problem: Problem) -> State:
        """The first state, for y = A x + Gaussian noise.

        With a ``message``, the first layer begins at its LMMSE stage, and otherwise at ``noisy``.
        """
        raise NotImplementedError

    def variance(self, state: State, problem: Problem) -> Tensor:
        """Each entry's posterior variance, for a start whose state ``is_exact``."""
        raise NotImplementedError

    def corrected(self, variance: Tensor, state: State, problem: Problem) -> Tensor:
        """The variances that the last layer claims in this state, as the start corrects them."""
        return variance


class LinearEstimate(NamedTuple):
    """A start's linear estimate, which the state keeps for :func:`fall_back`."""

    value: Tensor
    noisy: Message
    """The start's (r₁, t₁)."""
    error: Tensor
    """The mean squared error that the prior expects of it, shaped (*batch, 1)."""
    noise: Tensor
    """The variance of r₁ − x at which the layers would end under its Gaussian prior."""


def fall_back(run: Solution, _: Sequence[State]) -> Solution:
    """A readout that gives each signal its :class:`LinearEstimate` if the run ended behind that.

    The noise in r₁ is what the prior failed to predict of each measurement from the others, so its
    size is an error by cross-validation, and the start has one too. It cannot show an error in the
    null space of A, which the distance from the linear estimate does.
    """
    state, operator = run.state, run.problem.operator
    if (linear := state.find(LinearEstimate)) is None:
        return run
    distance = operator.signal_mean(abs2(state.estimate - linear.value))
    alpha = (0 * state.noisy.variance if state.divergence is None else state.divergence).clamp(
        0, FALLBACK_DIVERGENCE
    )
    shown = operator.signal_mean(abs2(state.noisy.value - state.denoised))
    # No r₁ is cleaner than σ² allows, and the layers may have found more noise than the start did.
    least = state.noise_in(run.problem) * operator.columns / operator.energy(shown)
    due = operator.signal_mean(1 - alpha) * linear.noise.maximum(least)
    is_sound = operator.per_signal(
        (distance <= _RUNAWAY * linear.error) & (shown <= _NOISIER * due)
    )
    estimate, denoised, *earlier = (
        each.where(is_sound, linear.value)
        for each in (state.estimate, state.denoised, *run.earlier)
    )
    noisy = state.noisy._replace(
        value=state.noisy.value.where(is_sound, linear.noisy.value),
        variance=state.noisy.variance.where(is_sound, linear.noisy.variance),
    )
    state = state._replace(estimate=estimate, denoised=denoised, noisy=noisy)
    return run._replace(state=state, earlier=tuple(earlier))


class SignalModel(Denoiser):
    """A prior that was learned on whole signals, and supplies the defaults of its network."""

    depth: int
    damping: float
    has_start: bool
    """Whether it knows the signals' covariance, and so can start a network far closer to x."""
    is_exact: bool
    """Whether that start is the posterior mean under Gaussian noise."""

    def adapt(self, operator: Operator) -> Operator:
        """The form of an operator that suits its signals, such as one on real signals."""
        raise NotImplementedError

    def side(self, problem: Problem) -> Any:
        """The side information on each signal, which its ``forward`` gets as a second argument."""
        raise NotImplementedError

    def start(self, operator: Operator) -> Start:
        """Its start under this operator, if it ``has_start``."""
        raise NotImplementedError

    def limit_start(
        self, problem: Problem, x: Tensor, gaussian: Tensor, noise_variance: float
    ) -> State:
        """That start in state evolution, from the true x, unit Gaussian noise and the true σ²."""
        raise NotImplementedError


def moment_start(moments: tuple[Tensor, Tensor] | None, problem: Problem, bounds: Bounds) -> State:
    """The start with the prior's mean and variance as (r₂, t₂), or 0 and the power that y shows."""
    operator, value, variance = problem.operator, problem.zeros(), problem.power
    if operator.broadcasts:  # All signals start at one r₂, so the first product is needed once.
        value = value.new_zeros(operator.input_shape)
    if moments is not None:
        mean, spread = (to_precision(moment, variance) for moment in moments)
        mean = mean.reshape(operator.input_shape) if mean.shape == (operator.columns,) else mean
        value, variance = value + mean, spread.expand(variance.shape)
    first = bounds.clip_variance(Message(value, variance, operator.groups), problem.power)
    return State.before(first, problem)


def given_start(message: Message, problem: Problem) -> State:
    """A start at the denoiser, from the user's (r₁, t₁)."""
    zeros, power, groups = problem.zeros(), problem.power, problem.operator.groups
    value = as_tensor(message[0], "start's value").to(zeros.device)
    variance = as_tensor(message[1], "start's variance").to(power)
    if variance.shape == zeros.shape[: -groups.axes]:
        variance = variance.reshape(power.shape)
    if value.is_complex() and not zeros.is_complex():
        raise InputError("start is complex, but A and y are real. Pass a complex y.")
    if is_eager_on_cpu(variance) and not (variance > 0).all():
        raise InputError("start's variance must be above 0.")
    try:
        given = Message(
            value.to(zeros.dtype).expand(zeros.shape), variance.expand(power.shape), groups
        )
    except RuntimeError:
        raise InputError(
            f"start must be a value of shape {tuple(zeros.shape)} and one variance per signal, not "
            f"of shapes {tuple(value.shape)} and {tuple(variance.shape)}."
        ) from None
    return State(estimate=given.value, noisy=given, denoised=given.value)
