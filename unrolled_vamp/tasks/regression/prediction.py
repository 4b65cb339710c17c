"""From draws of the support to coefficients, and to the errors of rows left out."""

from typing import NamedTuple

import numpy as np

from unrolled_vamp.tasks.sparse.supports import Choice, Fit, Model, Signal

_DRAWS = 200


class Predictor(NamedTuple):
    """Coefficients of the unit columns, and what is known of their predictions."""

    mean: np.ndarray
    deviations: np.ndarray
    """Draws from the posterior, less its mean: (draws, n)."""
    noise_variance: float
    left_out: np.ndarray
    """Each row's error, had the fit not seen it."""
    widening: float
    """Those errors' squares over what the posterior expects of them."""


class Leverage:
    """U in the table's own rows, and the share of each row that no coefficient can fit."""

    def __init__(self, left: np.ndarray, intercept: np.ndarray) -> None:
        self.left, self.squares = left, left**2
        self.free = (1 - intercept - self.squares.sum(1)).clip(0)

    def under(self, weights: np.ndarray) -> np.ndarray:
        """One minus each row's leverage, (fits, rows), where the modes leave these shares of y."""
        return self.free + weights @ self.squares.T


def predictor(
    model: Model, signal: Signal, choices: list[Choice], y: np.ndarray, leverage: Leverage
) -> Predictor:
    """The posterior mean, blended with ridge regression where rows left out ask for that."""
    fits = [Fit(model, signal, choice) for choice in choices]
    solved = [fit.solve() for fit in fits]
    weights = np.array([fit.weights for fit in fits])
    sparse = np.zeros((len(fits), len(model.columns)))
    residuals, free = np.empty_like(weights), leverage.under(weights)
    bases = []
    for index, (fit, (mean, root)) in enumerate(zip(fits, solved, strict=True)):
        members = model.columns[fit.choice.support]
        sparse[index, fit.choice.support] = mean
        residuals[index] = fit.weights * (signal.modes - mean @ members)
        bases.append(root.T @ members * fit.weights)
    for batch in np.array_split(np.arange(len(fits)), 1 + sum(map(len, bases)) * len(y) // 2**21):
        if len(batch):  # Many supports' leverages at once take one pass over U.
            owners = np.repeat(batch, [len(bases[index]) for index in batch])
            rows = np.vstack([bases[index] for index in batch]) @ leverage.left.T
            free[batch] -= (owners == batch[:, None]) @ np.square(rows)
    backgrounds = model.backgrounds[[choice.level for choice in choices]]
    mean = sparse.mean(0) + model.columns @ (backgrounds @ residuals / len(fits))

    outside = y - leverage.left @ signal.modes
    errors, expected = _left_out(fits, outside + residuals @ leverage.left.T, free.clip(1e-14))
    ridge, ridge_errors = _ridge(model, signal, outside, leverage)
    gap = errors - ridge_errors
    share = _share(errors, gap)
    # The share and the ridge were fitted to these errors, which flatters them (Akaike 1969).
    errors = (errors - share * gap) * (1 + 4 / len(y)) ** 0.5
    return Predictor(
        mean + share * (ridge - mean),
        _draw(fits, solved) - mean,
        float(np.mean([fit.noise_variance for fit in fits])),
        errors,
        float(np.mean(errors**2 / expected)),
    )


def _left_out(fits: list[Fit], residuals: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each row's error without that row, and its expected square.

    Given a support that is exact. The row also helped to choose the supports, which is undone in
    two ways: a draw counts by how little it needs the row, and the draws' scatter adds to the row's
    leverage. Both fall short with few draws, so the larger error stands.
    """
    errors, rows = residuals / free, fits[0].model.rows
    misfits = np.array([[fit.misfit] for fit in fits])
    kept = (1 - residuals * errors / misfits).clip(1e-12)
    logs = (np.log(misfits / free) - (rows - 1) * np.log(kept)) / 2
    counts = np.exp(logs - logs.max(0))
    spread = misfits * kept / max(rows - 3, 1) / free
    weighed = np.average(errors, 0, counts)
    inflated = errors.mean(0) / (1 - errors.var(0) / spread.mean(0)).clip(0.3)
    expected = np.average(spread + (errors - weighed) ** 2, 0, counts)
    return np.where(abs(weighed) > abs(inflated), weighed, inflated), expected


def _share(errors: np.ndarray, gap: np.ndarray) -> float:
    """The posterior mean of the a in [0, 1] that leaves errors − a · gap. The best a overfits."""
    near_end = np.geomspace(1e-12, 0.5, 200)
    shares = np.r_[0, near_end, 1 - near_end[::-1], 1]
    squares = errors @ errors - 2 * shares * (errors @ gap) + shares**2 * (gap @ gap)
    logs = -len(errors) / 2 * np.log(squares.clip(1e-300))
    density = np.exp(logs - logs.max())
    return float(np.trapezoid(shares * density, shares) / np.trapezoid(density, shares))


def _ridge(
    model: Model, signal: Signal, outside: np.ndarray, leverage: Leverage
) -> tuple[np.ndarray, np.ndarray]:
    """The ridge regression that does best on rows left out, and its errors on those."""
    squares = np.einsum("nr,nr->r", model.columns, model.columns)
    levels = np.geomspace(0.1 / squares.max(), 1e3 / squares.min(), 40)
    weights = 1 / (1 + np.outer(levels, squares))
    errors = outside + (weights * signal.modes) @ leverage.left.T
    errors /= leverage.under(weights).clip(1e-14)
    best = np.square(errors).sum(1).argmin()
    return model.columns @ (levels[best] * weights[best] * signal.modes), errors[best]


def _draw(fits: list[Fit], solved: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Draws of c + d. The background's is a draw from its prior, moved to fit y."""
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
