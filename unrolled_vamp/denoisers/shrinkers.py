"""Shrinkage functions, which scale each entry by a factor that depends on |r| / √t.

The learned families follow Borgerding, Schniter and Rangan (2017).
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_number, check_positive, check_vector
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Estimate, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike
from unrolled_vamp.core.values import Tunable

MAX_KNOTS = 256


class Shrinker(Denoiser, ABC):
    """g(r, t) = r f(u) / u, where u = |r| / √t. Subclasses define f in :meth:`profile`.

    It keeps the sign or phase of r, and behaves the same at every scale of the signal.
    """

    separable = True

    @abstractmethod
    def profile(self, size: Tensor) -> tuple[Tensor, Tensor]:
        """f(u) / u and f′(u), for u > 0."""

    def forward(self, message: Message) -> Estimate:
        r = message.value
        factor, slope = self.profile((r.abs() * message.variance.rsqrt()).clamp_min(1e-12))
        if r.is_complex():
            # The derivative is f′(u) along r and f(u) / u across it. The divergence is their mean.
            slope = (slope + factor) / 2
        return Estimate(r * factor, message.groups.mean(slope))


@register
class SoftThreshold(Shrinker):
    """g(r, t) = β sign(r) max(|r| − a √t, 0), with ``threshold`` a and ``gain`` β.

    >>> SoftThreshold(1.0)(Message(torch.tensor([0, 3 + 4j]), torch.tensor([1.0]))).value
    tensor([0.0000+0.0000j, 2.4000+3.2000j])
    """

    def __init__(self, threshold: float = 1.14, gain: float = 1.0) -> None:
        super().__init__()
        self.threshold = Tunable(check_number("threshold", threshold, low=0))
        self.gain = Tunable(check_positive("gain", gain))

    def profile(self, size: Tensor) -> tuple[Tensor, Tensor]:
        gain = self.gain.like(size)
        excess = torch.relu(size - self.threshold.like(size))
        return gain * excess / size, gain * excess.detach().sign()

    def kinks(self, variance: Tensor) -> Tensor:
        edge = (self.threshold.value * variance.sqrt()).reshape(1)
        return torch.cat([-edge, edge])


@register
class PiecewiseLinear(Shrinker):
    """f has slope ``slopes[k]`` from ``knots[k − 1]`` to ``knots[k]``, and f(0) = 0.

    >>> shrinker = PiecewiseLinear(knots=[1.0, 2.0], slopes=[0.0, 2.0, 1.0])
    >>> shrinker(Message(torch.tensor([0.5, 1.5, -3.0]), torch.tensor([1.0]))).value
    tensor([ 0.,  1., -3.])
    """

    def __init__(
        self, knots: TensorLike = (1.5, 3.5), slopes: TensorLike = (0.05, 1.7, 1.0)
    ) -> None:
        super().__init__()
        corners, rises = check_vector("knots", knots, low=0), check_vector("slopes", slopes)
        if len(corners) > MAX_KNOTS or (corners.diff() <= 0).any():
            raise InputError(f"knots must be at most {MAX_KNOTS} increasing numbers.")
        if len(rises) != len(corners) + 1 or rises.is_complex():
            raise InputError(f"{len(corners)} knots need {len(corners) + 1} real slopes.")
        self.knots = Tunable(corners)
        self.slopes = Tunable(rises, unit=0.3)

    def profile(self, size: Tensor) -> tuple[Tensor, Tensor]:
        knots, slopes = self.knots.like(size), self.slopes.like(size)
        height, slope = slopes[0] * size, slopes[0]
        for knot, bend in zip(knots, slopes[1:] - slopes[:-1], strict=True):
            excess = torch.relu(size - knot)
            height, slope = height + bend * excess, slope + bend * excess.detach().sign()
        return height / size, slope

    def kinks(self, variance: Tensor) -> Tensor:
        edges = self.knots.value * variance.sqrt().reshape(1)
        return torch.cat([-edges, edges])


class NotchShrinker(Shrinker):
    """f(u) = u (β − c B(u / w)), with ``gain`` β, ``depth`` c and ``width`` w.

    B is a bump around 0, which subclasses define in :meth:`notch`. It suppresses the small entries.
    """

    def __init__(self, width: float = 2.0, depth: float = 1.0, gain: float = 1.0) -> None:
        super().__init__()
        self.width = Tunable(check_positive("width", width))
        self.depth = Tunable(check_number("depth", depth), unit=0.3)
        self.gain = Tunable(check_positive("gain", gain))

    @abstractmethod
    def notch(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """B(z) and B′(z) for z >= 0, with B(0) = 1."""

    def profile(self, size: Tensor) -> tuple[Tensor, Tensor]:
        position, depth = size / self.width.like(size), self.depth.like(size)
        height, rise = self.notch(position)
        factor = self.gain.like(size) - depth * height
        return factor, factor - depth * position * rise

    def turning_regions(self, variance: Tensor) -> tuple[Tensor, Tensor]:
        return variance.new_zeros(1), (variance * self.width.value.square()).reshape(1)


@register
class Exponential(NotchShrinker):
    """g(r, t) = r (β − c exp(−|r|² / (2 w² t))), with ``width`` w, ``depth`` c and ``gain`` β.

    >>> Exponential()(Message(torch.tensor([0.0, 20.0]), torch.tensor([1.0]))).value
    tensor([ 0., 20.])
    """

    def notch(self, position: Tensor) -> tuple[Tensor, Tensor]:
        height = torch.exp(-position.square() / 2)
        return height, -position * height


@register
class Spline(NotchShrinker):
    """g(r, t) = r (β − c B(|r| / (w √t))), where B is the cubic B-spline scaled to B(0) = 1.

    >>> Spline()(Message(torch.tensor([2.0, 5.0]), torch.tensor([1.0]))).value
    tensor([1.5000, 5.0000])
    """

    def notch(self, position: Tensor) -> tuple[Tensor, Tensor]:
        outer, inner = torch.relu(2 - position), torch.relu(1 - position)
        return outer**3 / 4 - inner**3, 3 * inner**2 - 0.75 * outer**2
