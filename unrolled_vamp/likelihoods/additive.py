"""Additive noise: Gaussian, and Gaussian with outliers."""

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_positive
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.likelihoods.base import Likelihood, normal_like


@register
class GaussianNoise(Likelihood):
    """y = z + N(0, σ²). With it, generalized VAMP is VAMP.

    >>> belief = Message(torch.zeros(1), torch.tensor([3.0]))
    >>> GaussianNoise(1.0).correct(torch.tensor([4.0]), belief, torch.ones(1)).step
    tensor([3.])
    """

    def distort(self, noisy: Tensor, generator: torch.Generator | None) -> Tensor:
        return noisy

    def correct(self, y: Tensor, message: Message, noise_variance: Tensor) -> Correction:
        total = message.variance + noise_variance
        gain = message.variance / total
        return Correction(gain * (y - message.value), noise_variance / total, gain)

    def forward(self, y: Tensor, message: Message, noise_variance: Tensor) -> Message:
        # The belief cancels from the Onsager step, and so must its rounding error.
        return Message(y, noise_variance.expand(message.variance.shape), message.groups)


@register
class Outliers(Likelihood):
    """y = z + N(0, σ²), and a random ``fraction`` of entries gets N(0, ``outlier_variance``) more.

    The fraction and the outliers' variance can be learned.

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

    def correct(self, y: Tensor, message: Message, noise_variance: Tensor) -> Correction:
        v, residual, extra = message.variance, y - message.value, self.outlier_variance.like(y)
        narrow = v + noise_variance
        wide = narrow + extra
        gap = extra / wide / narrow  # 1/narrow − 1/wide
        # Beyond this the entry is an outlier for certain, and the product below would overflow.
        surprise = (abs2(residual) * gap).clamp(max=1e4)
        half = 1.0 if y.is_complex() else 0.5
        log_odds = self.odds.like(y).log() + half * (surprise - torch.log1p(extra / narrow))
        hit, clean = log_odds.sigmoid(), (-log_odds).sigmoid()
        gain = clean * (v / narrow) + hit * (v / wide)
        scatter = hit * clean * surprise * (v * gap)
        divergence = clean * noise_variance / narrow + hit * (noise_variance + extra) / wide
        return Correction(gain * residual, divergence + scatter, gain - scatter)
