"""Test the residual y − A x̂ against white Gaussian noise, and name the way in which it fails.

Under a correct model the residual is E[w | y], so its covariance is at most σ² I. It need not be
even or white, since the estimate absorbs more of some measurements than of others. In general,
therefore, only an excess over σ² counts. An operator that scrambles the signals, as a random matrix
does, treats all measurements alike. There any structure counts, whatever the residual's size.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Chi2
from torch.nn.functional import max_pool2d
from torch.special import gammaincc, ndtr, ndtri

from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2, split_parts
from unrolled_vamp.evaluation.verdict import NOISY_SHARE, RELIABLE_NMSE, Case, Verdict
from unrolled_vamp.layers.solver import take
from unrolled_vamp.operators.base import Operator, Problem

# A test's chance of a false alarm. A milder level decides only which test or residual is used.
FALSE_ALARM, _SUSPICION = 1e-6, 1e-2
# A failed model makes the predicted error untrue, so only this share of the limit is then reliable.
_TRUSTED_SHARE = 0.1
# No model is exact, and enough data would show the smallest flaw. So the null hypotheses allow this
# factor on the noise variance, and variances that differ by this relative standard deviation.
_SLACK, _SPREAD = 1.5, 0.1
# A residual below this share of y's power may come from rounding or from an unfinished solve.
_NEGLIGIBLE = 1e-4
# A signal's variance is compared between this many stretches of y, or bands of its spectrum.
# Signals are compared in pairs among the first so many, which bounds the cost of a large batch.
_WINDOWS, _PAIRED_SIGNALS = 8, 256
# In the strong centre of a picture's spectrum, the residual shows flaws of the model, such as wrong
# coil maps. These may have this share of the strongest power within a window of this side.
_FLAW, _WINDOW = 1e-3, 7

_unit = functools.partial(torch.nn.functional.normalize, eps=torch.finfo(torch.float64).tiny)


def residual_cases(
    problem: Problem,
    estimates: Tensor,
    noise_variance: Tensor,
    error_ratio: Tensor,
    refit: Callable[[Problem], Tensor] | None,
    absorbed: float = 0.2,
) -> list[Case]:
    """The signals that each cause makes unreliable, as objections for :func:`judge`.

    Args:
        estimates: the method's last one or two along a first axis, which show whether it settled.
        noise_variance: σ², given or estimated, shaped (*batch, 1).
        error_ratio: the predicted error over the largest that is reliable, shaped (*batch,).
        refit: gives those estimates for another problem. None if the method takes no σ².
        absorbed: an estimate has absorbed the noise if its residual is below this share of σ².
    """
    operator, y, axes = problem.operator, problem.y, len(problem.operator.output_shape)
    is_tested = ~(error_ratio <= _TRUSTED_SHARE)
    if not is_tested.any():
        return []
    residual = y - operator.product(estimates[-1])
    misfit, power = _mean_square(residual, operator), _mean_square(y, operator)
    noise = bound = noise_variance.maximum(_NEGLIGIBLE * power)
    is_excess = torch.zeros_like(is_tested)
    if refit and problem.noise_is_known:
        if (misfit > _SLACK * noise)[is_tested].any():
            is_excess = _fits_no_signal(problem, noise)
        # A method that is told far too little noise either absorbs a fault or never settles. So it
        # is run again where it failed or left spikes: under strong noise, or as much as it left.
        is_absorbed = misfit < absorbed * noise
        told = torch.where(is_absorbed, NOISY_SHARE * power, misfit.fmin(power))
        has_spikes = _tails(abs2(residual).flatten(-axes) / misfit, False) < _SUSPICION
        again = (~(error_ratio <= 1) | is_tested & has_spikes) & (told > _SLACK * noise).squeeze(-1)
        if again.any():
            looser = problem._replace(noise_variance=told, noise_is_known=False)
            estimates = estimates.clone()
            estimates[:, again] = (
                refit(looser)[:, again] if operator.batch_shape else refit(take(looser, again))
            )
            residual = y - operator.product(estimates[-1])
            misfit = _mean_square(residual, operator)
            bound = told.maximum(misfit * is_absorbed).where(again.unsqueeze(-1), noise)
    estimate = estimates[-1]
    is_tested &= ((misfit > 0) & misfit.isfinite()).squeeze(-1)
    # The control shows what A makes of such a signal. It is moved out of step with the noise, and
    # cubed, so that its peaks stand out in y unless A spreads them.
    control = (estimate * (abs2(estimate) / problem.power)).roll(estimate.shape[-1] // 3, -1)
    flaws = model_flaws(operator, abs2(y - residual)) / operator.per_measurement(bound)
    fields = residual, residual / (1 + flaws).sqrt(), y - residual, operator.product(control)
    residual, allowed, fitted, control = _measured_rows(torch.stack(fields), problem, is_tested)
    if not residual.numel():
        return []
    scrambles = (_p_values(control).amin(0) > _SUSPICION).float().mean() >= 0.5
    # The residual is the estimate's own error if it is above the noise, or if the last step changed
    # it by half, unless no estimate could do better.
    swing = _mean_square(operator.product(estimate - estimates[0]), operator)
    is_noise = (misfit <= _SLACK * bound) & (4 * swing <= misfit) | is_excess.unsqueeze(-1)
    level = (is_noise * misfit / misfit.maximum(bound))[is_tested]
    shown = is_tested.new_zeros(3, *is_tested.shape)
    p_values = _p_values(residual) if scrambles else _p_values(allowed, level)
    shown[:, is_tested] = p_values < FALSE_ALARM
    signals = _real(estimate[is_tested].flatten(1))
    error = (RELIABLE_NMSE * error_ratio * (bound / misfit).clamp_min(1).squeeze(-1))[is_tested]
    follows_x = _independence(residual, fitted, signals, error.mean()) < FALSE_ALARM
    return [
        (is_tested & follows_x, Verdict.WRONG_OPERATOR),
        (shown[0], Verdict.CORRELATED_NOISE),
        (shown[1], Verdict.UNEVEN_NOISE),
        (shown[2], Verdict.OUTLIERS),
        (is_tested & is_excess, Verdict.WRONG_OPERATOR),
    ]


def model_flaws(operator: Operator, power: Tensor) -> Tensor:
    """The variance that a real scanner's model may add to each measurement, given |A x̂|²."""
    flaw = _FLAW if operator.is_complex else operator.model_error**2
    if not flaw or len(operator.output_shape) < 2:
        return torch.zeros_like(power)
    planes = power.reshape(-1, *power.shape[-2:])
    return flaw * max_pool2d(planes, _WINDOW, 1, _WINDOW // 2).reshape(power.shape)


def _mean_square(values: Tensor, operator: Operator) -> Tensor:
    """The mean square over each signal's measurements, shaped (*batch, 1)."""
    return operator.sum_measurements(abs2(values)) / operator.measurement_count(values)


def _measured_rows(fields: Tensor, problem: Problem, chosen: Tensor) -> list[Tensor]:
    """Each field's measured entries as real rows, as many as every ``chosen`` signal has."""
    axes, mask = len(problem.operator.output_shape), problem.operator.measured(problem.y)
    rows = fields.flatten(-axes)[:, chosen]
    if mask is not None and chosen.any():
        is_missing = mask.expand(problem.y.shape).flatten(-axes)[chosen] == 0
        places = is_missing.argsort(stable=True)[:, : int((~is_missing).sum(1).min())]
        rows = rows.take_along_dim(places.unsqueeze(0), -1)
    return [_real(each) for each in rows]


def _real(rows: Tensor) -> Tensor:
    """Rows in double precision. A complex row becomes its real parts, then its imaginary ones."""
    return split_parts(rows).transpose(0, 1).flatten(1).double()


def _cosines(rows: Tensor) -> Tensor:
    return _unit(rows[:_PAIRED_SIGNALS]) @ _unit(rows[:_PAIRED_SIGNALS]).T


def _fits_no_signal(problem: Problem, noise: Tensor) -> Tensor:
    """Whether even a nearly free fit leaves more than the σ² χ² that the true x would leave."""
    operator, y = problem.operator, problem.y
    vague = Message(problem.zeros(), 100 * problem.power, operator.groups)
    closest = operator.product(operator.step(vague, operator.prepare(y), noise))
    ratio = _mean_square(y - closest, operator) / (_SLACK * noise)
    half = torch.as_tensor(operator.measurement_count(y) / 2).to(ratio)
    return gammaincc(half, half * ratio).squeeze(-1) < FALSE_ALARM


def _p_values(rows: Tensor, level: Tensor | None = None) -> Tensor:
    """The p-values of whiteness, evenness and Gaussian tails, (3, count), for rows (count, n).

    With a ``level``, the null hypothesis is that no entry or frequency has a larger variance than
    the row's mean square divided by that level. Without one, it is that they all have the same.
    """
    length, is_exact = rows.shape[1], level is None
    rows = _unit(rows) * (length if level is None else length * level) ** 0.5
    # Outliers must not sway the other two tests. Normal scores keep only the signs and the order of
    # the sizes. They would also hide an excess, so a bound is tested on entries clipped at 3 σ.
    ranks = (rows.abs().argsort().argsort().double() + 0.5) / length
    tamed = rows.sign() * ndtri(0.5 + ranks / 2) if is_exact else rows.clamp(-3, 3) / _SLACK**0.5
    # Signals whose residuals are alike count for fewer, down to one if they are all the same.
    count = 1 / _cosines(tamed).square().mean().clamp_min(1 / len(rows))
    fourier = torch.fft.fft(tamed, norm="ortho")
    spectrum = fourier.real - fourier.imag  # The Hartley transform is real and orthonormal.
    white, even = (_evenness(each.square(), count, is_exact) for each in (spectrum, tamed))
    lines, spikes = (_tails(each.square(), is_exact) for each in (spectrum, rows))
    alone = torch.stack([white.fmin(lines), even, spikes])
    # Half of the signals' p-values fall below p with a chance of at most (4 p)^(count / 2).
    return alone.fmin((4 * alone.quantile(0.5, 1, True, interpolation="higher")) ** (count / 2))


def _evenness(squares: Tensor, count: Tensor, is_exact: bool) -> Tensor:
    """The p-value of unit variance: in each signal's windows, and at each place over the batch."""

    def chi_squared(variances: Tensor, freedom: Tensor) -> Tensor:
        # The cube root of a variance is nearly normal (Wilson and Hilferty). The sum of squares is
        # a noncentral χ², which is taken for the gamma distribution of the same mean and variance.
        spread, inflation = 2 / (9 * freedom), 1 + freedom * _SPREAD**2 / 2
        deviations = (variances ** (1 / 3) - 1 + spread).clamp_min(-1 if is_exact else 0)
        mean, scale = variances.shape[1] * inflation, 4 - 2 / inflation
        return gammaincc(mean / scale, deviations.square().sum(1) / spread / scale)

    width = squares.shape[1] // _WINDOWS
    windows = squares[:, : width * _WINDOWS].unflatten(1, (_WINDOWS, width)).mean(2)
    pooled = chi_squared(squares.mean(0, keepdim=True), count)
    return chi_squared(windows, count.new_tensor(width)).fmin(pooled)


def _tails(squares: Tensor, is_exact: bool) -> Tensor:
    """The p-value of the sums of each row's k largest squares, for k up to an eighth of its n.

    The sum of any k is at most χ², and a union bound covers every choice of k and of the entries.
    """
    n = squares.shape[-1]
    sums = squares.topk(math.ceil(n / 8)).values.double().cumsum(-1)
    k = torch.arange(1, sums.shape[-1] + 1).to(sums)
    if is_exact:  # The squares add up to n, so a sum's share is a beta variable, made χ² by this.
        sums = (k - n) * torch.log1p(-(sums / n).clamp_max(1 - _NEGLIGIBLE))
    # Beyond 2 k, the tail of χ² is below four times its density.
    tails = math.log(4) + Chi2(k, validate_args=False).log_prob(sums.maximum(2 * k))
    choices = math.lgamma(n + 1) - (k + 1).lgamma() - (n - k + 1).lgamma() + 2 * k.log1p()
    return (tails + choices).amin(-1).exp()


def _independence(residual: Tensor, fitted: Tensor, signals: Tensor, error: Tensor) -> Tensor:
    """The p-value that a batch's residuals are no linear function (A′ − A) x of its signals.

    If they are, two residuals are as alike as their signals. Under a correct model E[e x̂ᴴ] = A P
    for the posterior covariance P, and ‖A P‖² ≤ σ² tr P. So the mean product of the two cosines is
    at most ``error`` / M, where ``error`` is the NMSE times σ² over the residual's mean square.
    """
    along = _unit(fitted)  # Any shrinkage leaves a multiple of A x̂, so that part is removed.
    alike = _cosines(residual - along * (along * residual).sum(1, keepdim=True))
    cosines = _cosines(signals)
    # Similar signals have similar residuals wherever the prior is wrong, so they prove nothing.
    pairs = cosines.abs() < 0.5
    excess = (alike * cosines)[pairs].mean() - _SLACK * error / residual.shape[1]
    variance = 2 * alike[pairs].square().mean() * cosines[pairs].square().mean()
    return ndtr(-excess / alike.square().mean() * (pairs.double().mean() / variance).sqrt())
