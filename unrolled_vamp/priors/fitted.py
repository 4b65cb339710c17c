"""Priors with one set of parameters per signal, which each use refits by a step of EM."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Estimate, Message, resolution
from unrolled_vamp.core.tensors import abs2, spare, to_precision
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.priors.bernoulli_gaussian import BernoulliGaussian, inclusion

# No fitted variance may exceed the signal's power by more than this.
MAX_VARIANCE_RATIO = 1e8


class Limits(NamedTuple):
    """What keeps a fit in its domain: the signal's power, and the range of the density."""

    power: Tensor
    least_share: float
    greatest_density: float

    def variance(self, variance: Tensor) -> Tensor:
        least = self.power * resolution(self.power.dtype)
        return variance.clamp(least, self.power * MAX_VARIANCE_RATIO)


class FittedSparse(NamedTuple):
    """(1 − ρ) δ(x) + ρ N(x; 0, v), with ρ and v shaped as a message's variance."""

    density: Tensor
    variance: Tensor

    def posterior(self, noisy: Message) -> tuple[Tensor, Tensor]:
        """Var[x | r] and P(x ≠ 0 | r)."""
        active, gain = inclusion(noisy, self.density.logit(), self.variance)
        return active * gain * (noisy.variance + (1 - active) * gain * abs2(noisy.value)), active

    def denoise(self, noisy: Message, limits: Limits) -> tuple[Estimate, Self]:
        """E[x | r], and the refit ρ ← ⟨π⟩, v ← ⟨π (|k r|² + k t)⟩ / ⟨π⟩."""
        r, t, groups = noisy
        active, gain = inclusion(noisy, self.density.logit(), self.variance)
        energy = abs2(r)
        energy = torch.mul(energy, active, out=spare(energy, active))
        density, mean_energy = groups.mean(active), groups.mean(energy)
        doubt = groups.mean(torch.addcmul(energy, energy, active, value=-1, out=spare(energy)))
        value = torch.mul(active, gain, out=spare(active)) * r
        estimate = Estimate(value, gain * (density + gain * doubt / t))
        slab = gain * (gain * mean_energy / density.clamp_min(1e-12) + t)
        density = density.clamp(limits.least_share, limits.greatest_density)
        return estimate, type(self)(density, limits.variance(slab))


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

    def posterior(self, noisy: Message) -> tuple[Tensor, Tensor]:
        """Var[x | r] and P(x ≠ 0 | r)."""
        shares, centres, spreads = self._components(noisy)
        scatter = abs2(centres - (shares * centres).sum(0)) + spreads
        is_zero = ((self.means == 0) & (self.variances == 0)).movedim(-1, 0)
        return (shares * scatter).sum(0), (shares * ~is_zero).sum(0).clamp_max(1)

    def denoise(self, noisy: Message, limits: Limits) -> tuple[Estimate, Self]:
        """E[x | r], and the mixture with the posterior's weights, means and variances."""
        shares, centres, spreads = self._components(noisy)
        mean_of = noisy.groups.mean
        value = (shares * centres).sum(0)
        variance = mean_of(shares * (abs2(centres - value) + spreads)).sum(0)
        weights = mean_of(shares).clamp_min(1e-12)
        means = mean_of(shares * centres) / weights
        variances = limits.variance(mean_of(shares * abs2(centres - means)) / weights + spreads)
        weights, means, variances = (f.movedim(0, -1) for f in (weights, means, variances))
        is_atom = self.variances == 0
        refit = type(self)(
            weights.clamp_min(limits.least_share / 10),
            torch.where(is_atom, self.means, means),
            torch.where(is_atom, 0.0, variances),
        )
        return Estimate(value, variance / noisy.variance), refit


Fitted = FittedSparse | FittedMixture


def start_fit(prior: Prior, limits: Limits, like: Tensor) -> Fitted:
    """The prior, scaled to each signal's power unless an atom away from 0 fixes its units."""
    power = limits.power
    if isinstance(prior, BernoulliGaussian):
        density = prior.density.to(power).clamp(limits.least_share, limits.greatest_density)
        return FittedSparse(density.expand(power.shape), power / density)
    weights, means, variances = (to_precision(field, power) for field in prior.components())
    has_units = ((variances == 0) & (means != 0)).any()
    scale = torch.where(has_units, 1.0, power / prior.power().to(power)).unsqueeze(-1)
    means = (means * scale.sqrt()).to(like.dtype)
    return FittedMixture(weights.expand(means.shape), means, variances * scale)
