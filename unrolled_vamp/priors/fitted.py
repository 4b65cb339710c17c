"""Priors with one set of parameters per signal, which each use refits by a step of EM."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Limits
from unrolled_vamp.core.messages import Estimate, Message, Posterior
from unrolled_vamp.core.tensors import abs2, reusable_buffer
from unrolled_vamp.priors.inclusion import inclusion, joint_log_odds


class FittedSparse(NamedTuple):
    """(1 − ρ) δ(x) + ρ N(x; 0, v), with ρ and v shaped as a message's variance.

    If ``joint``, the entries along the last axis but one are zero together.
    """

    density: Tensor
    variance: Tensor
    joint: bool = False

    def _weigh(self, noisy: Message) -> tuple[Tensor, Tensor]:
        if not self.joint:
            return inclusion(noisy, self.density.logit(), self.variance)
        active = joint_log_odds(noisy, self.density.logit(), self.variance).sigmoid()
        return active, self.variance / (self.variance + noisy.variance)

    def inclusion(self, noisy: Message) -> Tensor:
        """P(x ≠ 0 | r)."""
        return self._weigh(noisy)[0]

    def posterior(self, noisy: Message) -> Posterior:
        active, gain = self._weigh(noisy)
        scatter = noisy.variance + (1 - active) * gain * abs2(noisy.value)
        return Posterior(active * gain * noisy.value, active * gain * scatter)

    def denoise(self, noisy: Message, limits: Limits) -> tuple[Estimate, Self]:
        """E[x | r], and the refit ρ ← ⟨π⟩, v ← ⟨π (|k r|² + k t)⟩ / ⟨π⟩."""
        r, t, groups = noisy
        active, gain = self._weigh(noisy)

        def mean(weight: Tensor, field: Tensor) -> Tensor:  # One pass fewer, where t is one number.
            is_even = t.shape[-1] == 1
            return weight * groups.mean(field) if is_even else groups.mean(weight * field)

        energy = abs2(r)
        energy = torch.mul(energy, active, out=reusable_buffer(energy, active))
        density, square = groups.mean(active), gain.square()
        kept = gain * density if t.shape[-1] == 1 else None
        slab = mean(square, energy) + (mean(gain * t, active) if kept is None else kept * t)
        doubt = torch.addcmul(energy, energy, active, value=-1, out=reusable_buffer(energy))
        divergence = (mean(gain, active) if kept is None else kept) + mean(square / t, doubt)
        value = torch.mul(active, gain, out=reusable_buffer(active)) * r
        refit = self._replace(
            density=density.clamp(limits.least_share, limits.greatest_density),
            variance=limits.variance(slab / density.clamp_min(1e-30)),
        )
        return Estimate(value, divergence), refit


class FittedMixture(NamedTuple):
    """Σ wₖ N(x; μₖ, vₖ), with the components along a last axis. Atoms keep their places."""

    weights: Tensor
    means: Tensor
    variances: Tensor

    def _components(self, noisy: Message) -> tuple[Tensor, Tensor, Tensor]:
        """Each component's share, posterior mean and posterior variance, along a first axis."""
        weights, means, variances = (field.movedim(-1, 0) for field in self)
        half = 1.0 if noisy.value.is_complex() else 0.5
        spread, offset = variances + noisy.variance, noisy.value - means
        logits = (weights.log() - half * spread.log()) - abs2(offset) * (half / spread)
        gain = variances / spread
        return logits.softmax(0), means + gain * offset, gain * noisy.variance

    def inclusion(self, noisy: Message) -> Tensor:
        """P(x ≠ 0 | r)."""
        is_zero = ((self.means == 0) & (self.variances == 0)).movedim(-1, 0)
        return (self._components(noisy)[0] * ~is_zero).sum(0).clamp_max(1)

    def posterior(self, noisy: Message) -> Posterior:
        shares, centres, spreads = self._components(noisy)
        mean = (shares * centres).sum(0)
        return Posterior(mean, (shares * (abs2(centres - mean) + spreads)).sum(0))

    def denoise(self, noisy: Message, limits: Limits) -> tuple[Estimate, Self]:
        """E[x | r], and the mixture with the posterior's weights, means and variances."""
        shares, centres, spreads = self._components(noisy)
        mean_of = noisy.groups.mean
        value = (shares * centres).sum(0)
        variance = (shares * (abs2(centres - value) + spreads)).sum(0)
        weights = mean_of(shares).clamp_min(1e-12)
        means = mean_of(shares * centres) / weights
        variances = limits.variance(mean_of(shares * (abs2(centres - means) + spreads)) / weights)
        weights, means, variances = (f.movedim(0, -1) for f in (weights, means, variances))
        is_atom = self.variances == 0
        refit = type(self)(
            weights.clamp_min(limits.least_share / 10),
            torch.where(is_atom, self.means, means),
            torch.where(is_atom, 0.0, variances),
        )
        return Estimate(value, mean_of(variance / noisy.variance)), refit
