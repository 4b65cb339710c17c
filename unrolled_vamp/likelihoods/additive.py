"""Additive noise: Gaussian, and Gaussian with outliers."""

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_positive
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Groups, Message, Weighted
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import abs2, normal_like
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.operators.base import Problem

OUTLIERS_GUESS = 0.0, 0.1, 1.0
"""Arguments of :class:`Outliers` for self-tuning, which brings them to the units of any y."""
_MISSING = 1e-28  # It stands for a weight of 0, so that σ²/w stays finite in single precision.


@register
class GaussianNoise(Likelihood):
    """y = z + N(0, σ²). With it, generalized VAMP is VAMP.

    >>> belief = Message(torch.zeros(1), torch.tensor([3.0]))
    >>> GaussianNoise(1.0).correct(torch.tensor([4.0]), belief, torch.ones(1)).step
    tensor([3.])
    """

    def distort(self, noisy: Tensor, generator: torch.Generator | None) -> Tensor:
        return noisy

    def with_gains(self, y: Tensor, gains: Tensor) -> Tensor:
        return gains * y

    def correct(self, y: Tensor, message: Message, noise_variance: Tensor) -> Correction:
        total = message.variance + noise_variance
        gain = message.variance / total
        return Correction(gain * (y - message.value), noise_variance / total, gain)

    def forward(
        self, y: Tensor, message: Message, noise_variance: Tensor, *fitted: Tensor
    ) -> Message:
        # The Onsager step gives exactly (y, σ²). Computing it would only add rounding errors.
        return Message(y, noise_variance.expand(message.variance.shape), message.groups)


@register
class Outliers(Likelihood):
    """y = z + N(0, σ²), and a random ``fraction`` of entries gets N(0, ``outlier_variance``) more.

    The fraction and the outliers' variance can be learned. A weight divides both variances.

    >>> belief = Message(torch.zeros(2), torch.ones(1))
    >>> outliers = Outliers(noise_variance=0.0, fraction=0.05, outlier_variance=1e4)
    >>> outliers.correct(torch.tensor([1.0, 50.0]), belief, torch.zeros(1)).step.round()
    tensor([1., 0.])
    """

    def __init__(self, noise_variance: float, fraction: float, outlier_variance: float) -> None:
        super().__init__(noise_variance)
        self.fraction = check_positive("fraction", fraction)
        if self.fraction >= 1:
            raise InputError(f"fraction must be below 1, such as 0.05 for 5%, not {fraction:g}.")
        self.odds = Tunable(self.fraction / (1 - self.fraction))
        self.outlier_variance = Tunable(check_positive("outlier_variance", outlier_variance))

    def distort(self, noisy: Tensor, generator: torch.Generator | None) -> Tensor:
        odds = float(self.odds)
        hit = torch.rand(noisy.shape, generator=generator).to(noisy.device) < odds / (1 + odds)
        return noisy + hit * float(self.outlier_variance) ** 0.5 * normal_like(noisy, generator)

    def with_gains(self, y: Tensor, gains: Tensor) -> Tensor:
        return gains * y

    def power(self, y: Tensor, groups: Groups) -> Tensor:
        """A robust mean square: three rounds of leaving out entries beyond 3 deviations."""
        squares = abs2(y)
        # Start from the geometric mean of the squares, which for a Gaussian is 0.28 of their mean.
        level = groups.mean((squares + 1e-12 * groups.mean(squares) + 1e-30).log()).exp() / 0.28
        for _ in range(3):
            kept = (squares <= 9 * level).to(squares.dtype)
            level = groups.mean(kept * squares) / groups.mean(kept)
        return level

    def _classify(
        self, y: Tensor, message: Message, noise: Tensor, odds: Tensor, extra: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """P(outlier | y), P(clean | y), and the part of α that is due to not knowing which.

        ``odds`` are the prior odds of an outlier, and ``extra`` is the variance that it adds.
        """
        narrow = message.variance + noise
        gap = extra / (narrow + extra) / narrow  # 1/narrow − 1/wide
        # Beyond this the entry is an outlier for certain, and the product below would overflow.
        evidence = (abs2(y - message.value) * gap).clamp(max=1e4)
        half = 1.0 if y.is_complex() else 0.5
        log_odds = odds.log() + half * (evidence - torch.log1p(extra / narrow))
        hit, clean = log_odds.sigmoid(), (-log_odds).sigmoid()
        return hit, clean, hit * clean * evidence * (message.variance * gap)

    def correct(
        self, y: Tensor, message: Message, noise_variance: Tensor, *fitted: Tensor
    ) -> Correction:
        odds, extra = fitted or (self.odds.like(y), self.outlier_variance.like(y))
        hit, clean, scatter = self._classify(y, message, noise_variance, odds, extra)
        v, narrow = message.variance, message.variance + noise_variance
        wide = narrow + extra
        gain = clean * (v / narrow) + hit * (v / wide)
        divergence = clean * noise_variance / narrow + hit * (noise_variance + extra) / wide
        return Correction(gain * (y - message.value), divergence + scatter, gain - scatter)

    def refit(
        self, y: Tensor, belief: Message, noise_variance: Tensor, fitted: tuple[Tensor, ...]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """One step of EM for σ², the odds of an outlier and its variance, from y − p.

        EM moves very slowly from a poor guess, so the first guess is clipped to a plausible range.
        All the ranges here were chosen by experiment.
        """
        mean, narrow = belief.groups.mean, belief.variance + noise_variance
        odds, extra = fitted or (
            self.odds.like(y).clamp(0.01, 0.3),
            self.outlier_variance.like(y).clamp(3 * narrow, 30 * narrow),
        )
        hit, clean, _ = self._classify(y, belief, noise_variance, odds, extra)
        squares = abs2(y - belief.value)
        hits, cleans = mean(hit).clamp_min(1e-12), mean(clean).clamp_min(1e-12)
        noise_variance = noise_variance * (mean(clean * squares / narrow) / cleans).clamp(0.25, 4)
        extra = (mean(hit * squares) / hits - narrow).maximum(3 * narrow)
        return noise_variance, ((hits / cleans).clamp(1e-3, 1.0), extra)


class WeightedNoise(Likelihood):
    """An additive ``likelihood`` with the noise variances σ²/w, for the problem's ``weights`` w.

    A is then left as it is, so signals with different weights share one factorization. The weights
    are the first of the ``fitted`` parameters, so it works only under self-tuning.
    """

    def __init__(self, likelihood: GaussianNoise | Outliers) -> None:
        super().__init__()
        self.likelihood = likelihood

    def first_fit(self, problem: Problem) -> tuple[Tensor, ...]:
        assert problem.weights is not None
        return (problem.weights.clamp_min(_MISSING),)

    def correct(
        self, y: Tensor, message: Message, noise_variance: Tensor, *fitted: Tensor
    ) -> Correction:
        return self.likelihood.correct(y, message, noise_variance / fitted[0], *fitted[1:])

    def refit(
        self, y: Tensor, belief: Message, noise_variance: Tensor, fitted: tuple[Tensor, ...]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        weights, before = fitted[0], noise_variance / fitted[0]
        measured = Weighted((weights > _MISSING).to(weights), 1)
        after, rest = self.likelihood.refit(y, belief._replace(groups=measured), before, fitted[1:])
        return noise_variance * measured.mean(after / before), (weights, *rest)
