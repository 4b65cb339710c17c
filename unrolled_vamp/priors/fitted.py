"""Priors that have one set of parameters for each signal, for self-tuning.

Each call of ``denoise`` also takes one step of expectation-maximization (EM) on those parameters.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Limits
from unrolled_vamp.core.messages import Estimate, Message, Posterior
from unrolled_vamp.core.tensors import abs2, reusable_buffer
from unrolled_vamp.priors.inclusion import inclusion, sparse_posterior


class FittedSparse(NamedTuple):
    """(1 − ρ) δ(x) + ρ N(x; 0, v), with ρ and v shaped as a message's variance.

    With ``joint``, a signal is (L, N) and each of its columns is zero as a whole.
    """

    density: Tensor
    variance: Tensor
    joint: bool = False

    def inclusion(self, noisy: Message) -> Tensor:
        """π = P(x ≠ 0 | r)."""
        return inclusion(noisy, self.density.logit(), self.variance, self.joint)[0]

    def posterior(self, noisy: Message) -> Posterior:
        """The mean and variance of each entry of x, given r."""
        return sparse_posterior(noisy, self.density.logit(), self.variance, self.joint)

    def denoise(self, noisy: Message, limits: Limits) -> tuple[Estimate, Self]:
        """E[x | r], and the prior after the EM step ρ ← ⟨π⟩, v ← ⟨π (|k r|² + k t)⟩ / ⟨π⟩.

        Here k = v / (v + t), and the divergence is ⟨k π + k² π (1 − π) |r|² / t⟩.
        """
        r, t, groups = noisy
        active, gain = inclusion(noisy, self.density.logit(), self.variance, self.joint)
        # If all entries share one t, factors that depend on t alone can be taken out of a mean.
        shares_t = t.shape[-1] == 1

        def mean(factor: Tensor, field: Tensor) -> Tensor:
            return factor * groups.mean(field) if shares_t else groups.mean(factor * field)

        energy = abs2(r)
        energy = torch.mul(energy, active, out=reusable_buffer(energy, active))  # π |r|²
        density, squared_gain = groups.mean(active), gain.square()
        mean_gain = gain * density if shares_t else mean(gain, active)
        slab = mean(squared_gain, energy) + (mean_gain * t if shares_t else mean(gain * t, active))
        scatter = torch.addcmul(energy, energy, active, value=-1, out=reusable_buffer(energy))
        divergence = mean_gain + mean(squared_gain / t, scatter)
        value = torch.mul(active, gain, out=reusable_buffer(active)) * r
        refit = self._replace(
            density=density.clamp(limits.least_density, limits.greatest_density),
            variance=limits.variance(slab / density.clamp_min(1e-30)),
        )
        return Estimate(value, divergence), refit


class Components(NamedTuple):
    """The parameters of the mixture Σ wₖ N(x; μₖ, vₖ), with k along each field's last axis.

    :meth:`Prior.components` gives fields of shape (K,). The methods need further axes in front of
    that one, shaped as a message's variance, so that each signal can have a mixture of its own.
    A component of variance 0 is an atom, of which EM changes only the weight.
    """

    weights: Tensor
    means: Tensor
    variances: Tensor

    def component_posteriors(self, noisy: Message) -> tuple[Tensor, Tensor, Tensor]:
        """P(k | r), E[x | r, k] and Var[x | r, k], with the components k along the first axis."""
        weights, means, variances = (field.movedim(-1, 0) for field in self)
        spread, offset = variances + noisy.variance, noisy.value - means
        half = 1.0 if offset.is_complex() else 0.5
        logits = (weights.log() - half * spread.log()) - abs2(offset) * (half / spread)
        gain = variances / spread
        return logits.softmax(0), means + gain * offset, gain * noisy.variance

    def inclusion(self, noisy: Message) -> Tensor:
        """P(x ≠ 0 | r)."""
        is_zero = ((self.means == 0) & (self.variances == 0)).movedim(-1, 0)
        return (self.component_posteriors(noisy)[0] * ~is_zero).sum(0).clamp_max(1)

    def posterior(self, noisy: Message) -> Posterior:
        """The mean and variance of each entry of x, given r."""
        return _mixture_moments(*self.component_posteriors(noisy))

    def denoise(self, noisy: Message, limits: Limits) -> tuple[Estimate, Self]:
        """E[x | r], and the mixture after an EM step on its weights, means and variances."""
        shares, centres, spreads = self.component_posteriors(noisy)
        mean_of = noisy.groups.mean
        value, variance = _mixture_moments(shares, centres, spreads)
        weights = mean_of(shares).clamp_min(1e-12)
        means = mean_of(shares * centres) / weights
        variances = limits.variance(mean_of(shares * (abs2(centres - means) + spreads)) / weights)
        weights, means, variances = (f.movedim(0, -1) for f in (weights, means, variances))
        is_atom = self.variances == 0
        refit = type(self)(
            weights.clamp_min(limits.least_density / 10),
            torch.where(is_atom, self.means, means),
            torch.where(is_atom, 0.0, variances),
        )
        return Estimate(value, mean_of(variance / noisy.variance)), refit


def _mixture_moments(weights: Tensor, means: Tensor, variances: Tensor) -> Posterior:
    """The mean and variance of a mixture whose components lie along the first axis."""
    mean = (weights * means).sum(0)
    return Posterior(mean, (weights * (abs2(means - mean) + variances)).sum(0))
