"""A table of features as a design: weighted, centred, and without repeated rows."""

from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_matrix_size
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.operators.matrices.dense import factorize
from unrolled_vamp.tasks.sparse.design import Design

_ROUNDING = 16 * np.finfo(np.float64).eps


def dense(X: Any) -> np.ndarray:
    """X with all its zeros, as its factorization needs."""
    check_matrix_size(*X.shape)
    return X.toarray() if scipy.sparse.issparse(X) else X


def centred(samples: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The deviations from the weighted mean, exactly 0 in a constant column, and that mean."""
    mean = weights @ samples / weights.sum()
    low, high = samples.min(0), samples.max(0)
    deviations = samples - mean
    deviations[:, high - low <= _ROUNDING * np.maximum(-low, high)] = 0
    return deviations, mean


def weighted_rows(X: np.ndarray, y: np.ndarray, given: Any) -> tuple[np.ndarray, ...]:
    """The rows that count, and their weights, which average 1.

    A wide table can fit any y, so a repeated row would prove that there is no noise. There it
    adds to its first copy's weight.
    """
    weights = np.ones(len(X)) if given is None else np.array(given, dtype=np.float64)
    if weights.shape not in ((), (len(X),)):
        raise InputError(f"sample_weight has shape {weights.shape}, but X has {len(X)} rows.")
    if not (np.isfinite(weights).all() and (weights >= 0).all()):
        raise InputError("sample_weight must be finite and not negative.")
    weights = weights * np.ones(len(X))
    if np.count_nonzero(weights) < 2:
        raise InputError("sample_weight is zero for all rows, or all but one. A fit needs two.")
    weights /= weights.max()
    merged, firsts = np.zeros(len(X)), dict[bytes, int]()
    stride = 1 + X.shape[1] // 256  # A row is read whole only if these entries match another's.
    for row in np.flatnonzero(weights).tolist():
        first = firsts.setdefault(X[row, ::stride].tobytes() + y[row].tobytes(), row)
        if first != row and (X[first] != X[row]).any():
            first = firsts.setdefault(X[row].tobytes() + y[row].tobytes(), row)
        merged[first] += weights[row]
        if len(firsts) >= X.shape[1]:
            break
    if 1 < len(firsts) < X.shape[1]:
        weights = merged
    kept = slice(None) if weights.all() else weights > 0
    return X[kept], y[kept], weights[kept] / weights[kept].mean()


class Rows:
    """Scales each row by the root of its weight, and takes out the intercept's direction.

    That leaves one row fewer. Plain centring would leave a direction without noise, and bias the
    noise estimate.
    """

    def __init__(self, weights: np.ndarray, intercept: bool) -> None:
        self.weights, self.intercept = weights, intercept
        self._unit = np.sqrt(weights / weights.sum())
        self.leverage = self._unit**2 * intercept

    def reduce(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(rows, columns) in the new coordinates, and the means that were taken off."""
        roots, unit = np.sqrt(self.weights)[:, None], self._unit
        if not self.intercept:
            return samples * roots, np.zeros(samples.shape[1])
        deviations, mean = centred(samples, self.weights)
        deviations[1:] -= deviations[0] * (unit[0] / (1 + unit[0]))  # A reflection
        deviations *= roots
        return deviations[1:], mean

    def restore(self, reduced: np.ndarray) -> np.ndarray:
        """The weighted deviations that :meth:`reduce` turns into these."""
        if not self.intercept:
            return reduced
        unit = self._unit
        first = -unit[1:] @ reduced
        return np.vstack([first, reduced + np.outer(unit[1:], first / (1 + unit[0]))])


def as_design(features: np.ndarray) -> Design:
    if not features.any():
        raise InputError("Every feature of X is constant, so there is nothing to fit.")
    return Design(torch.from_numpy(features), factorize=_factorize)


def _factorize(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The thin SVD to seven digits or more, by the Gram matrix of a large table if that will do."""
    rows, columns = matrix.shape
    if rows > columns:
        left, singular_values, right = _factorize(matrix.T)
        return right.T, singular_values, left.T
    entries = matrix.numpy()
    if rows > 100:
        squares, vectors = np.linalg.eigh(entries @ entries.T)
        kept = np.flatnonzero(squares > 1e-15 * squares[-1])[::-1]
        if squares[kept[-1]] > 1e-9 * squares[-1]:
            basis, lengths = vectors[:, kept], np.sqrt(squares[kept])
            factors = basis, lengths, (entries.T @ (basis / lengths)).T
            return tuple(map(torch.from_numpy, factors))  # type: ignore[return-value]
    return factorize(matrix)
