"""The parts that make a VAMP layer a classifier: labels as a likelihood, and a choice of priors.

z is (priors, L, rows), with a score for each class, or L = 1 and the log-odds for two classes.
"""

import math

from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Correction, Estimate, Message
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.likelihoods.logistic import Logistic
from unrolled_vamp.priors.fitted import FittedSparse


def softening(variance: Tensor, scores: int) -> Tensor:
    """The factor on z that about averages the softmax over N(z, variance) (MacKay 1992)."""
    return (1 + math.pi / 8 * min(scores, 2) * variance).rsqrt()


def chances(z: Tensor) -> Tensor:
    return z.sigmoid() if z.shape[-2] == 1 else z.softmax(-2)


class Labels(Likelihood):
    """One-hot y with P(class c) ∝ exp(z_c + b_c). Self-tuning fits the intercepts b."""

    fits_noise = False

    def __init__(self) -> None:
        super().__init__()
        self.pair = Logistic()

    def correct(
        self, y: Tensor, message: Message, noise_variance: Tensor, intercepts: Tensor | float = 0.0
    ) -> Correction:
        p, v = message.value + intercepts, message.variance
        if y.shape[-2] == 1:
            return self.pair.correct(2 * y - 1, Message(p, v), noise_variance)
        # The right class beats each other one (Titsias 2016). Each win leaves a Gaussian factor.
        margins = (y * p).sum(-2, True) - p
        step, kept, removed = self.pair.correct(
            y.new_ones(()), Message(margins, 2 * v), noise_variance
        )
        precision, slope = ((1 - y) * each / (2 * kept) for each in (removed, step))
        share = 1 / (1 + precision)
        total = (precision * share).sum(-2, True)
        own = (slope * share).sum(-2, True) / (1 + total)
        pull = y + precision * share
        complement = pull - pull.square() / (1 + total)
        return Correction(pull * own - slope * share, 1 - complement, complement)

    def refit(
        self, y: Tensor, belief: Message, noise_variance: Tensor, fitted: tuple[Tensor, ...]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """A step towards intercepts under which each class is as common as it is in y."""
        factor = softening(belief.variance, y.shape[-2])
        (intercepts,) = fitted or (y.mean(-1, True).logit() / factor,)
        expected = chances(factor * (belief.value + intercepts))
        curvature = (expected * (1 - expected)).sum(-1, True) + 1
        step = ((y - expected).sum(-1, True) / curvature).clamp(-1, 1)
        return noise_variance, (intercepts + 0.5 * step / factor,)


class Candidates(Denoiser):
    """A Bernoulli-Gaussian prior for each signal of the batch, given as side information.

    Self-tuning leaves these priors as they are, because classes that can be separated do not show
    how large the coefficients are.
    """

    is_posterior_mean = True

    def forward(self, message: Message, priors: FittedSparse | None = None) -> Estimate:
        assert priors is not None
        mean, variance = priors.posterior(message)
        return Estimate(mean, message.groups.mean(variance) / message.variance)
