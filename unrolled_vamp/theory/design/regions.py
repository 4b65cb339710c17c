"""Where a target error is easy, hard or impossible to reach."""

import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from unrolled_vamp.operators.random.ensembles import IIDGaussian, Spectrum, marchenko_pastur
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.priors.mixtures import GaussianMixture
from unrolled_vamp.theory.design.optimal import BayesOptimal, checked_problem, limits
from unrolled_vamp.theory.evolution.matrices import condensed, has_complex_signals

# These set the resolution of the diagram: its densities, and the numbers of ratios M/N and of
# nodes in a spectrum.
_DENSITIES = (0.002, 0.01, 0.03, 0.06, 0.1, 0.15, 0.22, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_RATIOS = 2**12
_NODES = 64


class Regions(NamedTuple):
    """The least M/N that gives ``target_db`` at each density, or ``widest`` if none does."""

    target_db: float
    widest: float
    densities: list[float]
    easy: list[float]
    """From this ratio on, VAMP reaches the target."""
    possible: list[float]
    """Below this ratio, no method reaches it."""


def density_of(prior: Prior) -> float:
    """P(x ≠ 0)."""
    weights, means, variances = prior.components()
    return float(weights.detach()[(means != 0) | (variances > 0)].sum())


@torch.no_grad()
def regions(prior: Prior, matrix: Any, noise_variance: float, target_db: float) -> Regions:
    """The regions' boundaries, as the prior's share of zeros and the matrix's rows are varied."""
    spectrum, noise = checked_problem(prior, matrix, noise_variance)
    own, spectrum = matrix.rows / matrix.columns, condensed(spectrum, _NODES)
    is_complex, widest = prior.is_complex or has_complex_signals(matrix), max(1.0, 1.25 * own)
    # The ratios are spaced quadratically, since very sparse signals need very small ones.
    ratios = [widest * (k / _RATIOS) ** 2 for k in range(_RATIOS // 64, _RATIOS + 1)]

    def spectrum_at(ratio: float) -> Spectrum:
        if isinstance(matrix, IIDGaussian):
            return marchenko_pastur(ratio, _NODES)
        return _stretched(spectrum, ratio / own)

    def least_ratio(limit: Callable[[Spectrum], BayesOptimal], field: str, target: float) -> float:
        def suffices(ratio: float) -> bool:
            return getattr(limit(spectrum_at(ratio)), field) <= target

        return ratios[bisect.bisect(ratios, False, hi=len(ratios) - 1, key=suffices)]

    found = Regions(target_db, widest, sorted({*_DENSITIES, density_of(prior)}), [], [])
    for density in found.densities:
        other = _with_density(prior, min(density, 1 - 1e-6))
        limit = limits(other, is_complex, noise, spectrum_at(ratios[0]), per_decade=3)
        target = float(other.power()) * 10 ** (target_db / 10)
        found.easy.append(least_ratio(limit, "reached_mse", target))
        found.possible.append(least_ratio(limit, "mse", target))
    return found


def _with_density(prior: Prior, density: float) -> Prior:
    """The prior with its atom at zero reweighted, so that P(x ≠ 0) is ``density``."""
    weights, means, variances = (field.cpu() for field in prior.components())
    kept = (means != 0) | (variances > 0)
    weights, zero = weights * (density / density_of(prior)), weights.new_zeros(1)
    return GaussianMixture(
        torch.cat([zero + 1 - density, weights[kept]]),
        torch.cat([zero, means[kept]]),
        torch.cat([zero, variances[kept]]),
    )


def _stretched(spectrum: Spectrum, factor: float) -> Spectrum:
    """The spectrum for ``factor`` times the rows, with the same shape and the same ‖A‖_F."""
    values, weights, ratio = spectrum
    values, weights = values[values > 0], weights[values > 0]
    more = min(1, ratio * factor) / min(1, ratio)
    seen = min(1, float(weights.sum()) * more)
    return Spectrum.padded(values / more**0.5, weights * more, ratio * factor, seen)
