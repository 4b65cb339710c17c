"""How a method's true errors on simulated signals compare with the variances that it claims."""

from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.evaluation.verdict import FAILURE_NMSE

# A ratio of true to claimed error within this factor of 1 is put down to sampling error. For 64
# draws with some ten non-zeros each, that is about four standard errors.
_CHANCE_FACTOR = 1.5
# No draw counts with a larger ratio than this quantile of all ratios, because one rare failure
# would widen every error bar. Such failures set the `cutoff` instead. The value was chosen on
# ECG signals with a missing stretch: lower ones make the bands too narrow, and higher ones
# overstate the error.
_LARGEST_QUANTILE = 7 / 8
# Fewer draws than this give only one factor for all entries and signals, and prove no cutoff.
_LEAST_DRAWS = 8
# Two halves of the draws must agree on how the entries differ, by this many standard errors.
_AGREEMENT = 4.0
_SMALL_SHARE = 0.1  # Errors below this share of the mean variance are not told apart.


class Calibration(NamedTuple):
    """What a simulation shows of a method's error bars. By default it changes nothing."""

    factor: Tensor = torch.ones(())
    """ρ, the ratio of each entry's true squared error to its claimed variance."""
    exponent: float = 1.0
    """γ: from draw to draw, the true error grows as this power of the claimed one."""
    claims: tuple[float, float, float] = (1.0, 1.0, 1.0)
    """The least, the typical and the largest ⟨ρ v⟩ of a draw."""
    cutoff: float = torch.inf
    """A reliable signal predicts a smaller NMSE than this, which no failed draw did."""

    def corrected(self, variance: Tensor, axes: int) -> Tensor:
        """ρ v, for signals along the last ``axes``. What ρ adds scales as (⟨ρ v⟩/typical)^(γ−1).

        An error in the null space of A has γ = 0, since the claim knows nothing of it. Where
        samples are missing, a slightly higher claim often means a missed peak, so there γ > 1.
        """
        factor, (least, typical, largest) = self.factor.to(variance), self.claims
        claim = (factor * variance).mean(tuple(range(-axes, 0)), keepdim=True)
        # The power law is not extended above the draws' claims, and below them only if γ < 1.
        least = least if self.exponent > 1 else torch.finfo(claim.dtype).tiny
        scale = (claim.clamp(least, largest) / typical) ** (self.exponent - 1)
        return variance * torch.where(factor > 1, 1 + (factor - 1) * scale, factor)


def calibrate(
    x: Tensor, estimate: Tensor, variance: Tensor, is_smooth: bool, is_from_prior: bool = True
) -> Calibration:
    """Compare estimates of the draws x (count, *shape) with the ``variance`` that they claim.

        ρᵢ = Σ c |x̂ᵢ − xᵢ|² / Σ c vᵢ,  summed over the draws, each with c = 1/⟨v⟩

    In the numerator, c is lowered for the few draws with the largest ratios.

    ``is_smooth`` says that neighbouring entries have like errors, so that they can be pooled.
    Draws that are not from the prior but made from estimates are less like the signals. They may
    only raise a variance.

    >>> x = torch.randn(64, 100, generator=torch.Generator().manual_seed(0))
    >>> round(float(calibrate(x, 0 * x, torch.full_like(x, 0.01), False).factor), -1)
    100.0
    """
    shape = x.shape[1:]
    fields = abs2(estimate - x), variance, abs2(x), abs2(estimate)
    squares = torch.stack([field.flatten(1).double() for field in fields])
    means = squares.mean(2)
    # A draw that is not finite fails visibly, as a signal would, so it says nothing of the claim.
    is_usable = means.isfinite().all(0) & (means[:2] > 0).all(0)
    if not is_usable.any():
        return Calibration()
    errors, variance = squares[:2, is_usable]
    error, claim, energy, estimated_energy = means[:, is_usable]
    ratio_cap = (error / claim).quantile(_LARGEST_QUANTILE)
    true, claimed = errors / claim.maximum(error / ratio_cap)[:, None], variance / claim[:, None]
    factor = _pattern(true, claimed, is_smooth)
    if not 1 / _CHANCE_FACTOR < (level := true.sum() / (factor * claimed).sum()) < _CHANCE_FACTOR:
        factor = factor * level
    factor = factor if is_from_prior else factor.clamp_min(1)
    logs = (factor * variance).mean(1).log()
    least, typical, most = (float(each.exp()) for each in (logs.min(), logs.mean(), logs.max()))
    found = Calibration(factor, _slope(logs, error.log()), (least, typical, most))
    predicted = found.corrected(variance, 1).mean(1) / estimated_energy
    # A draw whose own claim foretold its failure is no reason to doubt a signal that claims little.
    is_foretold = predicted.minimum(claim / estimated_energy) > FAILURE_NMSE
    has_failed = (error > FAILURE_NMSE * energy) & ~is_foretold
    cutoff = float(predicted.where(has_failed, torch.inf).min())
    # If hardly any draw predicts less than a failed one, the cutoff is 0 and nothing is reliable.
    is_proved = (predicted < cutoff).sum() >= min(_LEAST_DRAWS, len(predicted))
    # The more draws fail, the likelier it is that a failure predicts still less. The share of the
    # others is squared, since the share itself let failures through under very sparse matrices.
    cutoff = cutoff * float((~has_failed).double().mean()) ** 2 if is_proved else 0.0
    return found._replace(factor=factor.reshape(shape if factor.ndim else ()), cutoff=cutoff)


def _pattern(true: Tensor, claimed: Tensor, is_smooth: bool) -> Tensor:
    """Each entry's ratio of ``true`` to ``claimed`` error, or 1 if they differ only by chance."""

    def log_ratios(first: int, step: int) -> Tensor:
        sums = torch.stack([true[first::step].mean(0), claimed[first::step].mean(0)])
        if is_smooth:
            sums = torch.nn.functional.avg_pool1d(sums, 3, 1, 1, count_include_pad=False)
        return ((sums[0] + _SMALL_SHARE) / (sums[1] + _SMALL_SHARE)).log()

    if len(true) < _LEAST_DRAWS:
        return true.new_ones(())
    even, odd = (half - half.mean() for half in (log_ratios(0, 2), log_ratios(1, 2)))
    noise = (even - odd).square().mean() / 2  # This is the sampling variance of one half.
    independent_entries = len(even) / (3 if is_smooth else 1)
    if (even * odd).mean() * independent_entries**0.5 <= _AGREEMENT * noise:
        return true.new_ones(())
    whole = log_ratios(0, 1)
    deviation = whole - whole.median()
    # The non-negative garrote removes deviations of the size of chance, and keeps large ones whole.
    kept = (1 - noise / 2 / deviation.square().clamp_min(1e-30)).relu()
    return (whole.median() + kept * deviation).exp()


def _slope(claimed: Tensor, true: Tensor) -> float:
    """The slope of ``true`` against ``claimed``, or 1 if it is within two standard errors of 1."""
    claimed, true = claimed - claimed.mean(), true - true.mean()
    spread = claimed.square().sum()
    if len(true) < _LEAST_DRAWS or not spread > 0:
        return 1.0
    slope = (claimed * true).sum() / spread
    standard_error = ((true - slope * claimed).var() / spread).sqrt()
    return float(slope.relu()) if abs(slope - 1) > 2 * standard_error else 1.0
