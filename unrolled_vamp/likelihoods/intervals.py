"""Converters, whose output tells which interval z + w lies in: signs, quantizers, clipping."""

import math
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_number, check_positive
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Groups, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import abs2, join_parts, split_parts, to_precision
from unrolled_vamp.likelihoods.base import Likelihood, check_possible, with_input_noise
from unrolled_vamp.likelihoods.truncation import truncate

# How far y may be from a quantizer's level, in steps. It allows for levels saved with few digits.
_LEVEL_TOLERANCE = 0.05


class IntervalLikelihood(Likelihood, ABC):
    """A converter, which maps each interval of z + w to one output y.

    A subclass defines :meth:`convert` and :meth:`interval`, both on real values.

    On complex data the real and the imaginary part each pass through a converter of their own.
    """

    keeps_parts = True

    @abstractmethod
    def convert(self, values: Tensor) -> Tensor:
        """The converter's output for real inputs."""

    @abstractmethod
    def interval(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and highest input that gives each output. They may be infinite or equal."""

    def distort(self, noisy: Tensor, generator: torch.Generator | None) -> Tensor:
        return join_parts(self.convert(split_parts(noisy)))

    def correct(self, y: Tensor, message: Message, noise_variance: Tensor) -> Correction:
        p, v = message.value, message.variance
        lower, upper = self.interval(split_parts(y))
        deviation = ((v + noise_variance) / len(lower)).sqrt()  # of each real part of z + w
        mean, variance, reduction = truncate(
            lower - split_parts(p), upper - split_parts(p), deviation
        )
        moments = Correction(join_parts(deviation * mean), variance.mean(0), reduction.mean(0))
        return with_input_noise(moments, v, noise_variance)


@register
class Sign(IntervalLikelihood):
    """One-bit measurements y = sign(z + w), given as ±1, as 0/1 or as booleans.

    Without noise the signs say nothing of x's size, which then comes from the prior.

    >>> Sign().sample(torch.tensor([0.3, -2.0]))
    tensor([ 1., -1.])
    """

    fits_noise = False  # Signs depend only on x / σ, so self-tuning fits the prior and keeps σ.

    def convert(self, values: Tensor) -> Tensor:
        return (values > 0).to(values.dtype) * 2 - 1

    def interval(self, y: Tensor) -> tuple[Tensor, Tensor]:
        zeros = torch.zeros_like(y)
        return zeros.where(y > 0, -math.inf), zeros.where(y <= 0, math.inf)

    def power(self, y: Tensor, groups: Groups) -> Tensor | None:
        return None

    def with_gains(self, y: Tensor, gains: Tensor) -> Tensor:
        return y

    def check(self, y: Tensor) -> Tensor:
        parts = split_parts(y)
        # One call uses one coding, ±1 or 0/1, so a 0 among ±1 is an error.
        low = torch.where((parts == -1).any(), -1, 0)
        check_possible(
            y,
            ((parts == 1) | (parts == low)).all(0),
            "one-bit measurements are all ±1 or all 0/1"
            + (", in both parts." if y.is_complex() else ". For the signs of y, pass y > 0."),
        )
        return join_parts(self.convert(parts)).where(y.isfinite(), y)


@register
class Probit(Sign):
    """Signs taken after Gaussian noise: P(y = 1 | z) = Φ(z / σ), as in probit regression.

    >>> Probit().noise_variance
    1.0
    """

    def __init__(self, noise_variance: float = 1.0) -> None:
        super().__init__(noise_variance)


@register
class Quantizer(IntervalLikelihood):
    """A uniform converter of 2^``bits`` levels, ±step/2, ±3 step/2, ... The outer ones saturate.

    Measurements are the levels. For a converter's integer codes, pass ``quantizer.levels[codes]``.

    >>> Quantizer(bits=2, step=1.0).sample(torch.tensor([-7.0, -0.2, 0.9, 1.1]))
    tensor([-1.5000, -0.5000,  0.5000,  1.5000])
    """

    def __init__(self, bits: int, step: float, noise_variance: float = 0.0) -> None:
        super().__init__(noise_variance)
        self.bits = check_count("bits", bits, high=16)
        self.step = check_positive("step", step)
        self.reach = 2 ** (self.bits - 1)  # the number of levels on each side of 0

    @classmethod
    def for_variance(cls, bits: int, variance: float, noise_variance: float = 0.0) -> Self:
        """The quantizer of least squared error for real inputs N(0, ``variance``) (Max 1960).

        For complex inputs, give the variance of one part.

        >>> round(Quantizer.for_variance(3, 1.0).step, 3)
        0.586
        """
        from scipy.optimize import minimize_scalar

        edges = torch.arange(2 ** (check_count("bits", bits, high=16) - 1), dtype=torch.float64)

        def error(limit: float) -> float:
            step = limit / len(edges)
            lower = step * edges
            upper = torch.cat([lower[1:], lower.new_full((1,), math.inf)])
            mean, scatter, _ = truncate(lower, upper, lower.new_ones(()))
            mass = torch.special.ndtr(-lower) - torch.special.ndtr(-upper)
            return float((mass * (scatter + (mean - lower - step / 2) ** 2)).sum().log())

        # The search is over the input at which the quantizer saturates, in deviations.
        step = minimize_scalar(error, bounds=(1, 7)).x / len(edges)
        return cls(bits, step * check_positive("variance", variance) ** 0.5, noise_variance)

    @property
    def levels(self) -> Tensor:
        """The 2^bits outputs, from the lowest."""
        return (torch.arange(-self.reach, self.reach) + 0.5) * self.step

    def _cell(self, values: Tensor) -> Tensor:
        return (values / self.step).floor().clamp(-self.reach, self.reach - 1)

    def convert(self, values: Tensor) -> Tensor:
        return (self._cell(values) + 0.5) * self.step

    def interval(self, y: Tensor) -> tuple[Tensor, Tensor]:
        cell = self._cell(y)
        lower = (cell * self.step).where(cell > -self.reach, -math.inf)
        return lower, ((cell + 1) * self.step).where(cell < self.reach - 1, math.inf)

    def check(self, y: Tensor) -> Tensor:
        parts = split_parts(to_precision(y, y))
        top = (self.reach - 0.5) * self.step
        return check_possible(
            y,
            ((parts - self.convert(parts)).abs() <= _LEVEL_TOLERANCE * self.step).all(0),
            f"this quantizer's levels run from {-top:g} to {top:g} in steps of {self.step:g}. For "
            "integer codes, pass quantizer.levels[codes]; for one-bit data, use Sign().",
        )


@register
class Clipping(IntervalLikelihood):
    """A sensor that saturates: y = z + w, held within [``low``, ``high``].

    ``low`` is −``high`` unless given.

    >>> Clipping(1.0).sample(torch.tensor([-3.0, 0.5, 2.0]))
    tensor([-1.0000,  0.5000,  1.0000])
    """

    def __init__(self, high: float, low: float | None = None, noise_variance: float = 0.0) -> None:
        super().__init__(noise_variance)
        self.high = check_number("high", high)
        self.low = -self.high if low is None else check_number("low", low)
        if self.low >= self.high:
            raise InputError(
                f"Clipping(high, low) needs low < high, not low={self.low:g}, high={self.high:g}."
            )

    def correct(self, y: Tensor, message: Message, noise_variance: Tensor) -> Correction:
        # Without noise, the unclipped samples are exact. Then v falls faster than the true error,
        # and the run loses accuracy again after converging. A floor on σ² prevents that.
        least = torch.finfo(noise_variance.dtype).eps * message.groups.mean(abs2(y)).detach()
        return super().correct(y, message, noise_variance.maximum(least))

    def _slack(self, edge: float) -> float:
        """How far y may be from a limit and still count as clipped, if saved with six digits."""
        return 1e-5 * min(abs(edge), self.high - self.low)

    def convert(self, values: Tensor) -> Tensor:
        return values.clamp(self.low, self.high)

    def interval(self, y: Tensor) -> tuple[Tensor, Tensor]:
        lower = y.where(y > self.low + self._slack(self.low), -math.inf)
        return lower, y.where(y < self.high - self._slack(self.high), math.inf)

    def check(self, y: Tensor) -> Tensor:
        if y.element_size() < 4:  # In half precision the limits are rounded too, so restore them.
            low, high = (float(y.new_tensor(edge)) for edge in (self.low, self.high))
            y = y.float().masked_fill(y == low, self.low).masked_fill(y == high, self.high)
        parts = split_parts(y)
        low, high = self.low - self._slack(self.low), self.high + self._slack(self.high)
        expected = f"clipped measurements lie between {self.low:g} and {self.high:g}."
        return check_possible(y, ((parts >= low) & (parts <= high)).all(0), expected)
