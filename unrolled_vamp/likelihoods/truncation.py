"""Moments of a Gaussian restricted to an interval, stable in the tails and on narrow intervals."""

import math

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Correction

# An edge this many deviations away is as good as infinite.
_REACH = 25.0
# This many deviations into a tail, the formula for the variance cancels away even in float64.
FAR_TAIL = 1e3
# If the log density changes by less than this across an interval, it is treated as linear there.
_NARROW = 1e-2


def truncate(lower: Tensor, upper: Tensor, deviation: Tensor) -> Correction:
    """The mean, the variance and 1 − variance of u / deviation, given lower <= u <= upper.

    Here u ~ N(0, deviation²). The edges may be infinite or equal. Values and gradients are finite
    everywhere.

    >>> mean, variance, _ = truncate(torch.tensor(0.0), torch.tensor(math.inf), torch.tensor(1.0))
    >>> round(mean.item(), 4), round(variance.item(), 4)
    (0.7979, 0.3634)
    """
    dtype = deviation.dtype
    lower, upper, deviation = lower.double(), upper.double(), deviation.double()
    # Infinite edges are made finite before the division, whose gradient would otherwise be NaN.
    a = torch.maximum(lower, upper.clamp(max=0) - _REACH * deviation) / deviation
    b = torch.minimum(upper, lower.clamp(min=0) + _REACH * deviation) / deviation
    mirrored = a + b < 0
    a, b = torch.where(mirrored, -b, a), torch.where(mirrored, -a, b)
    shift = (a - FAR_TAIL).clamp(min=0)
    a, width = a - shift, b - a

    middle = a + width / 2
    narrow = width * middle.clamp(min=1) < _NARROW
    mean, reduction = _wide(a, a + torch.where(narrow, 1.0, width))
    uniform = width.square() / 12
    mean = torch.where(narrow, middle * (1 - uniform), mean) + shift
    variance = torch.where(narrow, uniform, 1 - reduction)
    reduction = torch.where(narrow, 1 - uniform, reduction)
    moments = torch.where(mirrored, -mean, mean), variance, reduction
    return Correction(*(moment.to(dtype) for moment in moments))


def _wide(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and 1 − variance of N(0, 1) on [a, b], for |a| <= b.

    All terms are relative to the density at a, so that none underflows in the tail.
    """
    decay = torch.exp((a - b) * (a + b) / 2)
    mass = _mills_ratio(a) - decay * _mills_ratio(b)
    mean = (1 - decay) / mass
    return mean, (mean.square() - (a - b * decay) / mass).clamp(0, 1)


def _mills_ratio(x: Tensor) -> Tensor:
    return math.sqrt(math.pi / 2) * torch.special.erfcx(x / math.sqrt(2))
