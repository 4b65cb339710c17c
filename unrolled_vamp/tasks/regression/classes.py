"""The parts that make a VAMP layer a classifier: labels as a likelihood, and a choice of priors.

z is (priors, L, rows), with a score for each class, or L = 1 and the log-odds for two classes.
"""

import math

import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Correction, Estimate, Message
from unrolled_vamp.layers.base import State
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.likelihoods.logistic import Logistic
from unrolled_vamp.priors.fitted import FittedSparse

_LOGISTIC = Logistic()


def softening(variance: Tensor, scores: int) -> Tensor:
    """The factor on z that about averages the softmax over N(z, variance) (MacKay 1992)."""
    return (1 + math.pi / 8 * min(scores, 2) * variance).rsqrt()


def probabilities(scores: Tensor) -> Tensor:
    """Each class's probability, or the second's of two."""
    return scores.sigmoid() if scores.shape[-2] == 1 else scores.softmax(-2)


class Labels(Likelihood):
    """One-hot y with P(class c) ∝ exp(s z_c + b_c). Self-tuning fits the intercepts b.

    Args:
        scales: for each row, the s by which its features were divided.
        weights: for each row, the power to which its likelihood is raised.
    """

    fits_noise = False

    def __init__(self, scales: Tensor, weights: Tensor) -> None:
        super().__init__()
        self.scales, self.weights = scales, weights

    def correct(
        self, y: Tensor, message: Message, noise_variance: Tensor, intercepts: Tensor | float = 0.0
    ) -> Correction:
        belief = Message(
            self.scales * message.value + intercepts, self.scales**2 * message.variance
        )
        if y.shape[-2] == 1:
            step, kept, removed = _LOGISTIC.correct(2 * y - 1, belief, noise_variance)
        else:
            step, kept, removed = _correct_softmax(y, belief, noise_variance)
        # The weight is a power of the Gaussian factor that stands in for the row's likelihood.
        total = kept + self.weights * removed
        gain = self.weights / total
        return Correction(gain * step / self.scales, kept / total, gain * removed)

    def refit(
        self, y: Tensor, belief: Message, noise_variance: Tensor, fitted: tuple[Tensor, ...]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """A damped Newton step towards intercepts under which each class is as common as in y."""
        factor = softening(belief.variance, y.shape[-2])
        (intercepts,) = fitted or ((self.weights * y).mean(-1, True).logit() / factor,)
        expected = probabilities(self.scores(belief, intercepts))
        curvature = (self.weights * expected * (1 - expected)).sum(-1, True) + 1
        step = ((self.weights * (y - expected)).sum(-1, True) / curvature).clamp(-1, 1)
        return noise_variance, (intercepts + 0.5 * step / factor,)

    def scores(self, belief: Message, intercepts: Tensor) -> Tensor:
        """The scores whose softmax is each row's prediction under this belief about z."""
        factor = softening(self.scales**2 * belief.variance, belief.value.shape[-2])
        return factor * (self.scales * belief.value + intercepts)

    def left_out(self, state: State) -> Tensor:
        """Each row's scores as if it were left out: the belief about z is extrinsic to the row."""
        assert state.output and state.tuned
        return self.scores(state.output, *state.tuned.likelihood)

    def loss(self, scores: Tensor, y: Tensor) -> Tensor:
        """The log-loss of scores shaped (*batch, L, rows), summed over the rows.

        The weights are scaled to add up to the effective number of rows, (Σ w)² / Σ w².
        """
        if len(y) == 1:
            losses = torch.nn.functional.softplus((1 - 2 * y) * scores)
        else:
            losses = -y * scores.log_softmax(-2)
        return losses.sum(-2) @ self.weights / self.weights.square().mean()


def _correct_softmax(y: Tensor, belief: Message, noise_variance: Tensor) -> Correction:
    """:meth:`Likelihood.correct` for three classes or more.

    The softmax is replaced by a product of logistic factors, in which the right class beats each
    other one (Titsias 2016). Each of those is matched by a Gaussian factor on the margin between
    the two scores. Their product with the belief is then solved exactly, with precisions in units
    of the belief's.
    """
    margins = (y * belief.value).sum(-2, True) - belief.value
    step, kept, removed = _LOGISTIC.correct(
        y.new_ones(()), Message(margins, 2 * belief.variance), noise_variance
    )
    precision, slope = ((1 - y) * each / (2 * kept) for each in (removed, step))
    share = 1 / (1 + precision)
    gained = (precision * share).sum(-2, True)  # The right class's score gains this precision.
    own_step = (slope * share).sum(-2, True) / (1 + gained)
    coupling = y + precision * share  # How far each score follows that of the right class.
    complement = coupling - coupling.square() / (1 + gained)
    return Correction(coupling * own_step - slope * share, 1 - complement, complement)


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
