"""Binary outcomes with logistic odds."""

import math

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Correction, Groups, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import join_parts, split_parts
from unrolled_vamp.likelihoods.base import by_quadrature, with_input_noise
from unrolled_vamp.likelihoods.intervals import Sign
from unrolled_vamp.likelihoods.truncation import FAR_TAIL

_NOISE_VARIANCE = math.pi**2 / 3  # of the logistic distribution


def _scale_mixture() -> tuple[Tensor, Tensor]:
    """Variances s² and weights with 1/(1 + e⁻ᵘ) = Σ w Φ(u/s), to eight digits.

    Logistic noise is Gaussian with a deviation s whose half has Kolmogorov's distribution (Andrews
    and Mallows 1974). These are the trapezoid rule's nodes in log s.
    """
    squares = torch.logspace(math.log10(0.25), math.log10(60), 15, dtype=torch.float64)
    orders = torch.arange(1, 21, dtype=torch.float64)[:, None]
    terms = (-1) ** (orders - 1) * orders**2 * squares * torch.exp(-(orders**2) * squares / 2)
    return squares, terms.sum(0) / terms.sum()


_SQUARES, _WEIGHTS = _scale_mixture()


@register
class Logistic(Sign):
    """P(y = 1 | z) = 1 / (1 + exp(−z − w)), as in logistic regression. By default w = 0.

    y is given as 0/1, as ±1 or as booleans. Unlike plain signs, it shows the size of x.

    >>> belief = Message(torch.zeros(2), torch.ones(1))
    >>> Logistic().correct(torch.tensor([1.0, -1.0]), belief, torch.zeros(1)).step
    tensor([ 0.4132, -0.4132])
    """

    depth, damping = 20, 0.8  # chosen by experiment
    keeps_units = False

    def distort(self, noisy: Tensor, generator: torch.Generator | None) -> Tensor:
        u = split_parts(noisy)
        chance = torch.rand(u.shape, generator=generator, dtype=u.dtype).to(u.device)
        return join_parts(self.convert(u.sigmoid() - chance))

    def power(self, y: Tensor, groups: Groups) -> Tensor:
        """A first guess, since y has no scale: z is taken to be as strong as logistic noise."""
        return groups.mean(torch.full_like(y.real, _NOISE_VARIANCE))

    def correct(self, y: Tensor, message: Message, noise_variance: Tensor) -> Correction:
        signs, total = self.convert(split_parts(y)), message.variance + noise_variance
        # By symmetry, the outcome −1 at p is the outcome 1 at −p.
        mean, variance = signs * split_parts(message.value), total / len(signs)
        step, divergence, complement = by_quadrature(_given_one, mean, variance)
        moments = Correction(join_parts(signs * step), divergence.mean(0), complement.mean(0))
        return with_input_noise(moments, message.variance, noise_variance)


def _given_one(p: Tensor, v: Tensor) -> Correction:
    """For u ~ N(p, v) and the outcome 1: E[u] − p, Var[u] / v, and one minus that."""
    # A mixture of probits matches the sigmoid in its body, but not in its far left tail. Since
    # sigmoid(u) = eᵘ sigmoid(−u), and eᵘ only shifts a Gaussian by v, a belief in that tail is
    # equivalent to a mirrored one in the body.
    mirrored = p < -v / 2
    p, own = torch.where(mirrored, -p - v, p).unsqueeze(-1), v.unsqueeze(-1)
    squares = _SQUARES.to(p.device)
    spread = own + squares
    a = (p / spread.sqrt()).clamp(max=25)
    tail = torch.special.erfcx(a / -math.sqrt(2))
    shares = (_WEIGHTS.to(p.device).log() + tail.log() - a.square() / 2).softmax(-1)
    hazard = math.sqrt(2 / math.pi) / tail
    is_far, reduction = a < -FAR_TAIL, hazard * (hazard + a)
    variance = torch.where(is_far, a.clamp(max=-FAR_TAIL) ** -2, 1 - reduction)
    reduction = torch.where(is_far, 1 - variance, reduction)

    slopes = hazard / spread.sqrt()
    slope = (shares * slopes).sum(-1)
    scatter = own * (slopes - slope.unsqueeze(-1)).square()
    return Correction(
        v * torch.where(mirrored, 1 - slope, slope),
        (shares * ((squares + own * variance) / spread + scatter)).sum(-1),
        (shares * (own * reduction / spread - scatter)).sum(-1),
    )
