"""Gaussian messages and the steps on them: the Onsager correction, damping and bounds."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.constants import constant

# It replaces a divergence α that has reached 1. The Onsager step then amplifies by 1/(1 − α) = 20.
FALLBACK_DIVERGENCE = 0.95


class Groups:
    """Which entries of a signal share one variance and one divergence.

    In this base class a whole signal, which lies along the last ``axes`` axes, is one group.
    Subclasses divide it into blocks or subbands. No statistic is ever shared across a batch.

    >>> Groups(axes=2).mean(torch.tensor([[1.0, 2.0], [3.0, 6.0]]))
    tensor([[3.]])
    """

    @property
    def is_whole(self) -> bool:
        """Whether a signal is one group."""
        return type(self) is Groups

    def __init__(self, axes: int = 1) -> None:
        self.axes = axes

    def mean(self, field: Tensor) -> Tensor:
        """The mean of ``field`` over each group, in a shape that broadcasts against it."""
        return field.mean(-1 if self.axes == 1 else tuple(range(-self.axes, 0)), True)


class Weighted(Groups):
    """One group whose mean is weighted: by a 0/1 mask, or by the weights of quadrature nodes.

    By default the group spans all axes of ``weights``. With fewer ``axes``, the leading ones are
    batch axes, so that each signal has weights of its own.
    """

    def __init__(self, weights: Tensor, axes: int | None = None) -> None:
        super().__init__(axes or weights.ndim)
        self.weights = weights / super().mean(weights)

    def mean(self, field: Tensor) -> Tensor:
        return super().mean(field * self.weights)


class EachEntry(Groups):
    """Each entry is a group of its own, so no variance and no derivative is averaged."""

    def mean(self, field: Tensor) -> Tensor:
        return field


WHOLE_VECTOR = Groups()


class Message(NamedTuple):
    """A Gaussian message (r, t): ``value`` is r = x + N(0, t), and ``variance`` is t.

    ``value`` is (*batch, N). ``variance`` broadcasts against it: (*batch, 1) for one group.
    """

    value: Tensor
    variance: Tensor
    groups: Groups = WHOLE_VECTOR  # Layers pass it, since torch 2.11 cannot compile this default.


class Estimate(NamedTuple):
    """A denoiser's output x̂ = g(r, t) with its divergence α = ⟨∂g/∂r⟩, shaped as a variance."""

    value: Tensor
    divergence: Tensor


class Posterior(NamedTuple):
    """E[x | r] and Var[x | r], both shaped as r."""

    mean: Tensor
    variance: Tensor


class Correction(NamedTuple):
    """An LMMSE solve's output: x̂ = r + ``step``, its divergence α, and ``complement`` = 1 − α.

    The step and the complement are computed directly, since either can be too small to survive
    a subtraction.
    """

    step: Tensor
    divergence: Tensor
    complement: Tensor


def extrinsic(
    estimate: Estimate | Correction, message: Message, out: Tensor | None = None
) -> Message:
    """The extrinsic message ((x̂ − α r) / (1 − α), t α / (1 − α)), also called the Onsager step.

    Its error is uncorrelated with the error of r. ``out`` is a buffer to write its value into.

    >>> message = Message(torch.tensor([2.0, 0.0]), torch.tensor([1.0]))
    >>> extrinsic(Estimate(torch.tensor([1.5, 0.0]), torch.tensor([0.5])), message)[:2]
    (tensor([1., 0.]), tensor([1.]))
    """
    r, t, groups = message
    if isinstance(estimate, Correction):
        step, divergence, complement = estimate
        gain = complement.reciprocal()
        value = torch.addcmul(r, step, gain, out=out)
    else:
        x, divergence = estimate
        gain = (constant(1.0, t) - divergence).reciprocal()
        value = torch.lerp(r, x, gain if gain.dtype is x.dtype else gain.to(x.dtype), out=out)
    return Message(value, t * divergence * gain, groups)


def damp(new: Message, old: Message, weight: Tensor) -> Message:
    """Move the value and the standard deviation from ``old`` towards ``new`` by ``weight``."""
    value = torch.lerp(old.value, new.value, weight.to(new.value.dtype))
    deviation = torch.lerp(old.variance.sqrt(), new.variance.sqrt(), weight)
    return Message(value, deviation.square(), new.groups)


def resolution(dtype: torch.dtype) -> float:
    """The smallest variance, relative to a signal's power, that rounding leaves meaningful."""
    # In float64 the factorization's error is the limit, not the arithmetic's.
    return max(16 * torch.finfo(dtype).eps ** 2, 1e-24)


class Bounds(NamedTuple):
    """Intervals for a layer's variances and its denoiser's divergence.

    The defaults act only where the iteration would break down: on a variance that is below rounding
    error or absurdly large, and on a divergence outside [0, 1).
    """

    variance: tuple[float, float] = (0.0, math.inf)
    divergence: tuple[float, float] = (0.0, 1.0)
    ceiling: float = math.inf
    """The greatest variance, as a multiple of the signal's power."""

    def variance_limits(self, power: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest variance for signals of this power."""
        smallest = resolution(power.dtype)
        low = power * constant(smallest, power)
        high = power * constant(min(1 / smallest, self.ceiling), power)
        if self.variance == (0.0, math.inf):
            return low, high
        return low.clamp(*self.variance), high.clamp(*self.variance)

    def clip_variance(self, message: Message, power: Tensor) -> Message:
        """Bound a message's variance. Its value is left alone, so it stays extrinsic."""
        variance = message.variance.clamp(*self.variance_limits(power))
        return Message(message.value, variance, message.groups)

    def clip_divergence(self, divergence: Tensor) -> Tensor:
        """Bound a denoiser's divergence."""
        divergence = divergence.clamp(*self.divergence)
        # The Onsager step divides by 1 − α. Clipping α just below 1 would amplify the message a
        # millionfold, so an α that reaches 1 is replaced by a much smaller one.
        edge = constant(1 - max(64 * torch.finfo(divergence.dtype).eps, 1e-8), divergence)
        return divergence.masked_fill(divergence > edge, FALLBACK_DIVERGENCE)
