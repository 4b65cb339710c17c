"""Turns the sampler's draws of the support into coefficients and leave-one-out errors.

The model is that of :mod:`unrolled_vamp.tasks.sparse.supports`: y = B (c + d) + w, with sparse
effects c and a dense background d. Given a support it is a ridge regression, whose leave-one-out
error in row i is the residual over 1 − hᵢ, where hᵢ is the row's leverage.
"""

from typing import NamedTuple

import numpy as np

from unrolled_vamp.tasks.sparse.supports import Model, Signal, SupportChoice, SupportFit

# Draws of the coefficients that are kept for predict(return_std=True). They give their standard
# deviation to 1 / √(2 · 200), or 5%.
_DRAWS = 200
# A floor on 1 − h, which rounding can take to 0 for a row that a column fits alone.
_LEAST_SLACK = 1e-14
# The scatter between draws raises a row's leave-one-out error by at most this factor, since few
# draws measure that scatter poorly. It was chosen by experiment.
_MOST_INFLATION = 1 / 0.3
# The ridge penalty and the ridge's share of the blend are fitted to the leave-one-out errors. Each
# such parameter makes their mean square too small by 2 / rows (Akaike 1969).
_TUNED_PARAMETERS = 2


class Predictor(NamedTuple):
    """The coefficients of the unit columns, and the errors of their predictions."""

    mean: np.ndarray
    deviations: np.ndarray
    """Draws from the posterior, less its mean: (draws, n)."""
    noise_variance: float
    loo_errors: np.ndarray
    """Each row's error, had the fit not seen it."""
    calibration: float
    """The mean ratio of those errors' squares to what the posterior expects of them."""


class Leverage:
    """The rows' leverages, from the left singular vectors U in the table's own rows."""

    def __init__(self, left: np.ndarray, intercept: np.ndarray) -> None:
        self.left, self.squares = left, left**2
        self.unreachable = (1 - intercept - self.squares.sum(1)).clip(0)

    def slack(self, unfitted: np.ndarray) -> np.ndarray:
        """1 − h, (fits, rows), for ridge fits that leave these shares of each mode unfitted."""
        return self.unreachable + unfitted @ self.squares.T


def predictor(
    model: Model, signal: Signal, choices: list[SupportChoice], y: np.ndarray, leverage: Leverage
) -> Predictor:
    """The posterior mean, blended with ridge regression as far as that lowers leave-one-out errors.

    ``y`` is in the table's own rows, weighted and centred.
    """
    fits = [SupportFit(model, signal, choice) for choice in choices]
    solved = [fit.solve() for fit in fits]
    weights = np.array([fit.weights for fit in fits])
    effects = np.zeros(len(model.columns))
    residuals, slack = np.empty_like(weights), leverage.slack(weights)
    for index, (fit, (mean, root)) in enumerate(zip(fits, solved, strict=True)):
        members = model.columns[fit.choice.support]
        effects[fit.choice.support] += mean
        residuals[index] = fit.weights * (signal.modes - mean @ members)
        slack[index] -= np.square((root.T @ members * fit.weights) @ leverage.left.T).sum(0)
    backgrounds = model.backgrounds[[choice.level for choice in choices]]
    mean = (effects + model.columns @ (backgrounds @ residuals)) / len(fits)

    unreachable = y - leverage.left @ signal.modes
    errors, expected = _leave_one_out(
        fits, unreachable + residuals @ leverage.left.T, slack.clip(_LEAST_SLACK)
    )
    ridge, ridge_errors = _ridge(model, signal, unreachable, leverage)
    gap = errors - ridge_errors
    # Errors count in units of their expected size, or one row of high leverage would decide.
    share = _ridge_share(errors / np.sqrt(expected), gap / np.sqrt(expected))
    errors = (errors - share * gap) * np.sqrt(1 + 2 * _TUNED_PARAMETERS / len(y))
    return Predictor(
        mean + share * (ridge - mean),
        _draw_coefficients(fits, solved) - mean,
        float(np.mean([fit.noise_variance for fit in fits])),
        errors,
        float(np.mean(errors**2 / expected)),
    )


def _leave_one_out(
    fits: list[SupportFit], residuals: np.ndarray, slack: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's error without that row, and its expected square. Inputs are (draws, rows).

    Given a support, residual / slack is exact. But the row also helped to choose the supports.
    There are two corrections for that: importance sampling, which weighs each draw by the inverse
    of its predictive density at the row, and adding the scatter between the draws to the row's
    leverage. Both fall short with few draws, so the larger of the two errors is returned.
    """
    errors, rows = residuals / slack, fits[0].model.rows
    misfits = np.array([[fit.misfit] for fit in fits])
    remaining = (1 - residuals * errors / misfits).clip(1e-12)  # of the misfit, without the row
    log_weights = (np.log(misfits / slack) - (rows - 1) * np.log(remaining)) / 2
    weights = np.exp(log_weights - log_weights.max(0))
    variances = misfits * remaining / max(rows - 3, 1) / slack
    reweighted = np.average(errors, 0, weights)
    inflated = errors.mean(0) / (1 - errors.var(0) / variances.mean(0)).clip(1 / _MOST_INFLATION)
    expected = np.average(variances + (errors - reweighted) ** 2, 0, weights)
    return np.where(abs(reweighted) > abs(inflated), reweighted, inflated), expected


def _ridge_share(errors: np.ndarray, gap: np.ndarray) -> float:
    """The posterior mean of a in [0, 1], if errors − a · gap is Gaussian noise of unknown size.

    The a that minimizes those errors would overfit them. The grid is fine near both ends, where
    the posterior is narrow if one of the two fits is far better.
    """
    near_end = np.geomspace(1e-12, 0.5, 200)
    shares = np.r_[0, near_end, 1 - near_end[::-1], 1]
    squares = errors @ errors - 2 * shares * (errors @ gap) + shares**2 * (gap @ gap)
    logs = -len(errors) / 2 * np.log(squares.clip(1e-300))
    density = np.exp(logs - logs.max())
    return float(np.trapezoid(shares * density, shares) / np.trapezoid(density, shares))


def _ridge(
    model: Model, signal: Signal, unreachable: np.ndarray, leverage: Leverage
) -> tuple[np.ndarray, np.ndarray]:
    """The ridge regression with the least leave-one-out error, and each row's such error.

    The prior variances that are tried run from fitting a tenth of the strongest mode to fitting
    all but a thousandth of the weakest.
    """
    squares = np.einsum("nr,nr->r", model.columns, model.columns)
    variances = np.geomspace(0.1 / squares.max(), 1e3 / squares.min(), 40)
    unfitted = 1 / (1 + np.outer(variances, squares))
    errors = unreachable + (unfitted * signal.modes) @ leverage.left.T
    errors /= leverage.slack(unfitted).clip(_LEAST_SLACK)
    best = np.square(errors).sum(1).argmin()
    return model.columns @ (variances[best] * unfitted[best] * signal.modes), errors[best]


def _draw_coefficients(
    fits: list[SupportFit], solved: list[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """Draws of c + d from the posterior, (draws, n).

    The background d is drawn from its prior, and then corrected by a ridge fit to what it leaves
    of y plus fresh noise. That is an exact draw from its posterior.
    """
    rng, model, signal = np.random.default_rng(0), fits[0].model, fits[0].signal
    order = np.arange(_DRAWS) % len(fits)
    sigma = np.sqrt([[fits[index].noise_variance] for index in order])
    levels = [fits[index].choice.level for index in order]
    backgrounds = model.backgrounds[levels, None]
    draws = sigma * np.sqrt(backgrounds) * rng.standard_normal((_DRAWS, len(model.columns)))
    for row, index in enumerate(order):
        mean, root = solved[index]
        effects = mean + sigma[row] * (root @ rng.standard_normal(len(mean)))
        draws[row, fits[index].choice.support] += effects
    noise = sigma * rng.standard_normal((_DRAWS, len(signal.modes)))
    residuals = signal.modes - draws @ model.columns - noise
    return draws + (backgrounds * model.weights[levels] * residuals) @ model.columns.T
