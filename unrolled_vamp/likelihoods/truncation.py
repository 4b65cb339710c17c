"""Moments of a Gaussian restricted to an interval, stable in the tails and on narrow intervals."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_REACH = 25.0  # deviations past which an edge is as good as infinite
_FAR = 1e3  # deviations past which the tail's moments cancel away even in float64
_NARROW = 1e-2  # below this change of the log density across the interval, it is a straight line


class Truncated(NamedTuple):
    """What restricting N(0, 1) does: the new mean and variance, and one minus that variance."""

    mean: Tensor
    variance: Tensor
    reduction: Tensor


def truncate(lower: Tensor, upper: Tensor, deviation: Tensor) -> Truncated:
    """Moments of u / deviation, for u ~ N(0, deviation²) given lower <= u <= upper.

    The edges may be infinite or equal. Values and gradients are finite everywhere.

    >>> half = truncate(torch.tensor(0.0), torch.tensor(math.inf), torch.tensor(1.0))
    >>> round(half.mean.item(), 4), round(half.variance.item(), 4)
    (0.7979, 0.3634)
    """
    dtype = deviation.dtype
    lower, upper, deviation = lower.double(), upper.double(), deviation.double()
    # Infinite edges are brought in before the division, whose gradient they would poison.
    a = torch.maximum(lower, upper.clamp(max=0) - _REACH * deviation) / deviation
    b = torch.minimum(upper, lower.clamp(min=0) + _REACH * deviation) / deviation
    mirrored = a + b < 0
    a, b = torch.where(mirrored, -b, a), torch.where(mirrored, -a, b)
    shift = (a - _FAR).clamp(min=0)
    a, width = a - shift, b - a

    middle = a + width / 2
    narrow = width * middle.clamp(min=1) < _NARROW
    mean, reduction = _wide(a, a + torch.where(narrow, 1.0, width))
    uniform = width.square() / 12
    mean = torch.where(narrow, middle * (1 - uniform), mean) + shift
    variance = torch.where(narrow, uniform, 1 - reduction)
    reduction = torch.where(narrow, 1 - uniform, reduction)
    moments = torch.where(mirrored, -mean, mean), variance, reduction
    return Truncated(*(moment.to(dtype) for moment in moments))


def _wide(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and one minus the variance on [a, b], |a| <= b, relative to the density at a."""
    decay = torch.exp((a - b) * (a + b) / 2)
    mass = _mills_ratio(a) - decay * _mills_ratio(b)
    mean = (1 - decay) / mass
    return mean, (mean.square() - (a - b * decay) / mass).clamp(0, 1)


def _mills_ratio(x: Tensor) -> Tensor:
    return math.sqrt(math.pi / 2) * torch.special.erfcx(x / math.sqrt(2))
