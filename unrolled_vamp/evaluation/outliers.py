"""Weights for outliers and uneven noise, from the residual: iteratively reweighted recovery."""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from unrolled_vamp.core.tensors import abs2, to_double
from unrolled_vamp.evaluation.residual import model_flaws
from unrolled_vamp.evaluation.verdict import NOISY_SHARE
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.sharded import assembled

Estimator = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps y, its weights and a noise variance for each signal, (*batch, 1), to the estimate of x."""

# A fit that is told the true noise variance bends to the outliers and hides them. So the first
# round is told that the noise is strong, and each of the others that it is this many times weaker.
# They end once the residual no longer halves.
_MOST_ROUNDS, _COOLING = 10, 30.0
_CAUCHY = 2.385  # This c keeps 95% of the efficiency of least squares under Gaussian noise.
# A residual beyond this many standard deviations marks an outlier. Gaussian noise gets
# that far in one measurement of two million.
_OUTLIER = 5.0
# A search begins at a residual that Gaussian noise would give in this share of the signals. Those
# of a picture are uneven, so there it must be larger by the second number.
_FALSE_ALARM, _PICTURE_MARGIN = 1e-3, 1.3
# It also begins if more than a share of the residuals, and a few more, are beyond this many
# deviations. On simulated clean pictures that share is below 0.001.
_MODERATE, _MODERATE_SHARE, _BY_CHANCE = 4.0, 0.005, 4
# Noise below this share of y's power may be rounding or an unfinished solve, and is not examined.
_NEGLIGIBLE = 1e-6
_MEDIAN_SQUARE = 0.455  # The median of the square of a standard normal number.
# A fit absorbs more of some measurements than of others, so their residuals' variances may differ
# by this factor though their noise is even.
_UNEVEN = 2.0
# If one sensor is noisier than that by the second number of standard errors, the noise is uneven.
# All sensors beyond the first number are then weighed less.
_LIKELY_ERRORS, _CERTAIN_ERRORS = 1.0, 5.0
_QUIET = 0.1  # Sensors are not compared with any that is quieter than this share of the median.
_LEAST_SIGNALS = 4  # Fewer signals than this cannot show a sensor's variance.
_COMPARED_SIGNALS = 256  # This bounds the cost of comparing signals in pairs.
_SMOOTH = 0.3  # Scattered outliers leave a far smaller correlation between neighbours.


class _Noise(NamedTuple):
    """What a residual shows of the noise."""

    variance: Tensor
    """The σ² of each signal's usual measurements, shaped (*batch, 1)."""
    sensors: Tensor
    """A factor on the weights, shaped as one y. It is below 1 where all signals are noisy."""
    excess: Tensor
    """Each squared residual over the largest that is no outlier, shaped as y."""


def is_suspect(
    operator: Operator,
    y: Tensor,
    weights: Tensor,
    estimate: Tensor,
    noise_variance: float | None,
    found: Tensor | None = None,
) -> Tensor:
    """Which signals' residuals show outliers or uneven noise beyond doubt, shaped (*batch,).

    ``found`` is the σ² that the fit reports, (*batch, 1). A residual far below it shows only which
    sensors the fit follows most closely, and not how noisy they are.
    """
    _, sensors, excess = _examine(operator, y, weights, weights, estimate, noise_variance, found)
    deviations, count = _OUTLIER * excess.sqrt(), operator.sum_measurements
    # A fit that has absorbed an outlier rings around it, and leaves many moderate residuals.
    rings = count(deviations > _MODERATE) > _BY_CHANCE + _MODERATE_SHARE * count(weights > 0)
    largest = max(_OUTLIER, math.sqrt(2 * math.log(operator.rows / _FALSE_ALARM)))
    largest *= _PICTURE_MARGIN if len(operator.input_shape) > 1 else 1
    return (rings | (count((deviations > largest) | (sensors < 1)) > 0)).squeeze(-1)


def reweighted(
    estimator: Estimator,
    operator: Operator,
    y: Tensor,
    given: Tensor,
    estimate: Tensor,
    noise_variance: float | None,
) -> Tensor:
    """The ``given`` weights, lowered at noisy sensors and 0 at outliers. They are shaped as y.

    From a first ``estimate``, it alternates between recovering x and setting Cauchy's weights,
    w = 1/(1 + e/(c² s)), where e = |y − A x̂|² and s is a robust estimate of e's mean. In the end
    outliers get the weight 0, because a fit that finds no noise would follow them under any other.
    """
    noise = _examine(operator, y, given, given, estimate, noise_variance)
    for count in range(_MOST_ROUNDS):
        weights = (
            given * noise.sensors / (1 + (_OUTLIER / _CAUCHY) ** 2 * noise.excess.nan_to_num())
        )
        told = NOISY_SHARE / _COOLING**count * _power(operator, y, weights)
        told = told.maximum(noise.variance) if count else told
        with warnings.catch_warnings(action="ignore"):  # They would be about a run that is dropped.
            estimate = estimator(y, weights, told)
        before, noise = noise, _examine(operator, y, given, weights, estimate, noise_variance)
        if count and not (noise.variance < before.variance / 2).any():
            break
    found = (given * noise.sensors * ~(noise.excess > 1)).to(given)
    level = noise.variance.nanmedian()
    if noise_variance and (noise.sensors < 1).any() and level > _UNEVEN * noise_variance:
        found *= noise_variance / level  # The given σ² holds only for the very quietest sensors.
    if len(operator.output_shape) > 1:
        return found
    # Where y is the signal's own samples, a smooth pulse that the prior has missed is no outlier.
    fitted = _fitted(operator, estimate, y) * (given > 0)
    return found.where(~(_is_smooth(fitted) & _is_smooth(y - fitted)), given)


def _fitted(operator: Operator, estimate: Tensor, y: Tensor) -> Tensor:
    # A call, unlike a product, includes what is not linear in a camera, but gives one rank's rows.
    fitted, *_ = assembled(operator, operator(estimate.to(operator.device)), None)
    return to_double(fitted.to(y.device))


def _is_smooth(rows: Tensor) -> Tensor:
    """Whether neighbouring entries are correlated, shaped (*batch, 1)."""
    rows = rows - rows.mean(-1, keepdim=True)
    products = (rows[..., 1:] * rows[..., :-1].conj()).real
    return products.sum(-1, keepdim=True) > _SMOOTH * abs2(rows).sum(-1, keepdim=True)


def _power(operator: Operator, y: Tensor, weights: Tensor) -> Tensor:
    """The mean square of √w · y over the entries that are measured, shaped (*batch, 1)."""
    return operator.sum_measurements(weights * abs2(to_double(y))) / operator.sum_measurements(
        weights > 0
    )


def _examine(
    operator: Operator,
    y: Tensor,
    given: Tensor,
    weights: Tensor,
    estimate: Tensor,
    noise_variance: float | None,
    found: Tensor | None = None,
) -> _Noise:
    """The noise that an estimate leaves, beyond what the ``given`` weights already say.

    The ``weights`` in force keep the outliers that are known so far out of y's power.
    """
    fitted, axes = _fitted(operator, estimate, y), -len(operator.output_shape)
    squares = (given * abs2(y - fitted)).where(given > 0, torch.nan).flatten(axes)
    power = _power(operator, y, weights)
    least = (_NEGLIGIBLE * power).clamp_min(noise_variance or 0.0)
    level = _level(squares).maximum(least if found is None else least.fmax(found.to(least)))
    sensors = _sensor_factors(squares / level, (y - fitted).sgn())
    sensors = sensors if operator.has_sensors else torch.ones_like(sensors)
    variance = _level(squares * sensors).maximum(least)
    expected = variance + model_flaws(operator, given * abs2(fitted)).flatten(axes)
    # The median of few residuals is itself uncertain, which gives their ratio to it heavier tails.
    limit = _OUTLIER**2 * (1 + _OUTLIER**2 / squares.isfinite().sum(-1, keepdim=True))
    excess = squares * sensors / (limit * expected)
    return _Noise(variance, sensors.reshape(operator.output_shape), excess.reshape(y.shape))


def _level(squares: Tensor, axis: int = -1) -> Tensor:
    """The variance that these squares show, whatever a minority of them does. NaN is missing."""
    return squares.nanmedian(axis, keepdim=True).values / _MEDIAN_SQUARE


def _sensor_factors(ratios: Tensor, signs: Tensor) -> Tensor:
    """A factor for each entry of y, (M,), which is below 1 if that entry is noisy in all signals.

    ``ratios`` are the squared residuals over each signal's own level, shaped (*batch, M), and
    ``signs`` are the residuals' signs.
    """
    ratios = ratios.reshape(-1, ratios.shape[-1])
    if len(ratios) < _LEAST_SIGNALS:
        return torch.ones_like(ratios[0])
    is_usual = ratios < _OUTLIER**2 / 2 * _level(ratios, 0).clamp_min(1)
    counts = is_usual.sum(0)
    variances = ratios.where(is_usual, 0).sum(0) / counts.where(counts >= _LEAST_SIGNALS, 0)
    variances = variances.where(variances.isfinite(), torch.nan)
    # The logarithm of a variance that is estimated from n squares has the standard error √(2/n).
    errors = (variances / (_UNEVEN * variances.nanquantile(0.25).clamp_min(_QUIET))).log()
    # Signals whose residuals are alike count for fewer, down to one if they are all the same.
    signs = normalize(signs.reshape(ratios.shape)[:_COMPARED_SIGNALS].nan_to_num())
    errors = errors * (counts.minimum(1 / abs2(signs @ signs.mH).mean()) / 2).sqrt()
    is_noisy = (errors > _LIKELY_ERRORS) & (errors > _CERTAIN_ERRORS).any()
    quiet = variances.where(~is_noisy, torch.nan).nanmean().clamp_min(_QUIET)
    return torch.where(is_noisy, quiet / variances, 1.0)
