"""Counts with a Poisson distribution, whose posterior moments are found by quadrature."""

import math

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_names
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Groups, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.likelihoods.base import (
    Likelihood,
    by_quadrature,
    check_possible,
    with_input_noise,
)

_ABSCISSAE, _WEIGHTS = map(torch.from_numpy, np.polynomial.legendre.leggauss(16))
# The quadrature ends where the log density is this far below its peak: e⁻²² is about 3e-10.
_DROP = 22.0
_LARGEST_DRAWN = 1e15  # Beyond this rate torch's sampler overflows, and the count is the rate.


@register
class Poisson(Likelihood):
    """Counts y ~ Poisson(λ), for real z. The rate λ is exp(z + w), or max(z + w, 0).

    Args:
        link: "log", as in Poisson regression, or "identity", as in counting photons.
        noise_variance: of w. Above 0, the counts scatter more than Poisson's do.

    >>> belief = Message(torch.zeros(2), torch.ones(1))
    >>> Poisson().correct(torch.tensor([0.0, 1000.0]), belief, torch.zeros(1)).step
    tensor([-0.6781,  6.9003])
    """

    # Both were chosen by experiment. Damping is needed as a few large counts can outweigh the rest.
    depth, damping = 30, 0.6

    def __init__(self, link: str = "log", noise_variance: float = 0.0) -> None:
        super().__init__(noise_variance)
        (self.link,) = check_names("link", [link], ("log", "identity"))
        self.keeps_units = link == "identity"

    def distort(self, noisy: Tensor, generator: torch.Generator | None) -> Tensor:
        u = _real(noisy).detach().double().cpu()
        rate = u.exp() if self.link == "log" else u.relu()
        counts = torch.poisson(rate.clamp(max=_LARGEST_DRAWN), generator)
        return counts.where(rate < _LARGEST_DRAWN, rate.round()).to(noisy)

    def check(self, y: Tensor) -> Tensor:
        return check_possible(
            y,
            (_real(y) >= 0) & (y.frac() == 0),
            "counts are whole numbers from 0 up. Pass them raw, and put any gain or exposure into "
            "the model of A x.",
        )

    def power(self, y: Tensor, groups: Groups) -> Tensor:
        return groups.mean((_real(y) + 0.5).log().square() if self.link == "log" else y * y + 0.25)

    def correct(self, y: Tensor, message: Message, noise_variance: Tensor) -> Correction:
        total = message.variance + noise_variance
        moments = by_quadrature(self._moments, y, _real(message.value), total)
        return with_input_noise(moments, message.variance, noise_variance)

    def _moments(self, y: Tensor, p: Tensor, variance: Tensor) -> Correction:
        """The posterior of u = z + w, by Gauss-Legendre quadrature on panels around its mode."""
        # Under a narrower belief the nodes would round to one number. The moments are linear in the
        # variance there, so they are computed at this floor and scaled.
        v = variance.maximum((1e-9 * p.detach()).square())
        panels = _log_panels if self.link == "log" else _identity_panels
        lower, upper = panels(y.detach(), p.detach(), v.detach())
        half = ((upper - lower) / 2).unsqueeze(-1)
        u = (lower.unsqueeze(-1) + half * (1 + _ABSCISSAE.to(p.device))).flatten(-2)
        lengths = (half * _WEIGHTS.to(p.device)).flatten(-2)

        logs, slopes = self._log_probability(y.unsqueeze(-1), u)
        offsets = u - p.unsqueeze(-1)
        shares = (lengths.log() + logs - offsets.square() / (2 * v.unsqueeze(-1))).softmax(-1)
        mean, slope = ((shares * each).sum(-1, keepdim=True) for each in (offsets, slopes))
        moments = shares * (offsets - mean)
        divergence = (moments * (offsets - mean)).sum(-1) / v
        # Where y moves the belief little, Stein's identity gives the change with no cancellation.
        is_weak = divergence > 0.5
        complement = (moments * (slope - slopes)).sum(-1) * (variance / v)
        return Correction(
            torch.where(is_weak, variance * slope.squeeze(-1), mean.squeeze(-1)),
            torch.where(is_weak, 1 - complement, divergence),
            torch.where(is_weak, complement, 1 - divergence),
        )

    def _log_probability(self, y: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """log p(y | u) up to a constant, and its slope in u."""
        if self.link == "log":
            log_rate, unit = u - (y + 0.5).log(), y + 0.5
            return y * log_rate - unit * log_rate.expm1(), y - u.exp()
        rate = u.clamp_min(1e-150)
        return y * (rate / (y + 1)).log() - rate, (y / rate - 1) * (u > 0)

    def extra_repr(self) -> str:
        return f"link={self.link!r}"


def _real(values: Tensor) -> Tensor:
    if values.is_complex():
        raise InputError("Counts need a real rate, so A, x and y must all be real.")
    return values


def _log_panels(y: Tensor, p: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and upper ends of four panels that cover the posterior under the log link.

    The panels meet at the posterior's mode, and at two points where exp(−eᵘ) bends.
    """
    # With s = mode + log v, the mode solves eˢ + s = a. Newton's method converges from above.
    a = v.log() + p + v * y
    s = torch.where(a > 1, a.clamp_min(1).log(), a)
    for _ in range(6):
        s = s - (s.exp() + s - a) / (s.exp() + 1)
    mode = s - v.log()
    # At a distance d, the log density has dropped by λ (eᵈ − 1 − d) + d²/2v.
    log_c = math.log(_DROP) - mode
    log_reach, gaussian = log_c.logaddexp((log_c + math.log(2)) / 2), (2 * _DROP * v).sqrt()
    low = mode - log_reach.exp().minimum(gaussian)
    high = mode + log_reach.logaddexp(torch.zeros_like(v)).minimum(gaussian / (1 + s.exp()).sqrt())
    knees = (torch.full_like(v, knee).clamp(low, high) for knee in (-14.0, -2.5))
    edges = torch.stack([low, mode, high, *knees], -1).sort().values
    return edges[..., :-1], edges[..., 1:]


def _identity_panels(y: Tensor, p: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and upper ends of four panels that cover the posterior under the identity link.

    Two lie around the mode at u > 0. The other two lie around the mode at u < 0, and are empty
    unless y = 0.
    """

    def gaussian_reach(slope: Tensor) -> Tensor:  # The d with slope · d + d²/2v = _DROP
        return 2 * _DROP / (slope + (slope.square() + 2 * _DROP / v).sqrt())

    centre, is_zero = p - v, y == 0
    root = (centre.square() + 4 * y * v).sqrt()
    above = torch.where(centre >= 0, (root + centre) / 2, 2 * y * v / (root - centre))
    # At the distance t · mode, the count's part has dropped by y (t − log(1 + t)).
    c, gaussian = _DROP / y.clamp_min(1), gaussian_reach((-centre / v).relu() * is_zero)
    left = (above * (2 * c).sqrt().clamp(max=1)).minimum(gaussian)
    right = torch.where(is_zero, gaussian, gaussian.minimum(above * (c + (2 * c).sqrt())))
    below, reach = p.clamp(max=0), gaussian_reach(p.relu() / v) * is_zero
    return (
        torch.stack([below - reach, below, above - left, above], -1),
        torch.stack([below, (below + reach).clamp(max=0), above, above + right], -1),
    )
