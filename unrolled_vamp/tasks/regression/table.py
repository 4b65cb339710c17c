"""Turns a table of features into the centred, weighted matrix that VAMP solves with."""

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from unrolled_vamp.core.checks import check_matrix_size
from unrolled_vamp.core.entries import check_unmasked
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.operators.matrices.dense import factorize
from unrolled_vamp.tasks.sparse.design import Design

# A row is scaled down if its squared length is more than this many times the median row's. A table
# that needs no divisor above the tolerated one is left as it is. Both, and the number of steps,
# were chosen by experiment, on real tables and on simulated skewed ones.
_LONGEST_ROW, _TOLERATED_SCALE, _SCALING_STEPS = 2.5, 3.0, 20
# Up to this condition number, the Gram matrix gives the factors to nine digits, enough for a table.
_GRAM_LIMIT = 3e3


class TableEstimator(BaseEstimator):
    """How the regressor and the classifier read their input: dense or sparse, and never masked."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _training_data(self, X: Any, y: Any, **checks: Any) -> tuple[Any, np.ndarray]:
        """X as an array or a CSR matrix, and y as an array."""
        check_unmasked(X, "X")
        check_unmasked(y, "y")
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64, **checks)
        return X, y.toarray() if scipy.sparse.issparse(y) else y

    def _new_rows(self, X: Any) -> Any:
        """The rows to predict, which stay sparse if they are."""
        check_is_fitted(self)
        check_unmasked(X, "X")
        return validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False)


def dense(X: Any) -> np.ndarray:
    """X with all its zeros, unless that would be too large."""
    check_matrix_size(*X.shape)
    return X.toarray() if scipy.sparse.issparse(X) else X


def centred(samples: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The deviations from the weighted mean, exactly 0 in a constant column, and that mean."""
    mean = samples[0] + weights @ (samples - samples[0]) / weights.sum()
    return samples - mean, mean


def row_scales(X: np.ndarray) -> np.ndarray:
    """The divisor of each row that leaves no row much longer than the others. Most are 1.

    VAMP gives all rows one variance, which holds only if they are about equally long. In a skewed
    table a few rows hold nearly all of each column's energy. Lengths are measured in units of the
    columns' deviations, which shrink with those rows, so the two are found in turn, as in Huber's
    M-estimate of scatter. The unit is at least the column's typical nonzero cell, or the few rows
    of a rare indicator would be shrunk without end.
    """
    squares = np.square(X - np.median(X, 0))
    typical = np.ma.median(np.ma.masked_equal(squares, 0), 0).filled(1)
    scales = np.ones(len(X))
    for _ in range(_SCALING_STEPS):
        lengths = squares @ (1 / np.maximum(scales**-2 @ squares / len(X), typical))
        scales = np.sqrt(lengths / (_LONGEST_ROW * max(np.median(lengths), 1))).clip(1)
    return scales if scales.max() > _TOLERATED_SCALE else np.ones(len(X))


class Whitening:
    """The change of coordinates that gives all rows equal noise and removes the intercept.

    Each row is scaled by the root of its weight. A Householder reflection then turns the
    intercept's direction into the first row, which is dropped. Plain centring would keep that
    direction, with no noise in it, and so bias the estimate of the noise.
    """

    def __init__(self, weights: np.ndarray, intercept: bool) -> None:
        self.weights, self.intercept = weights, intercept
        self._direction = np.sqrt(weights / weights.sum())
        self.intercept_leverage = self._direction**2 * intercept

    def apply(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(rows, columns) in the new coordinates, and the means that were subtracted."""
        roots, direction = np.sqrt(self.weights)[:, None], self._direction
        if not self.intercept:
            return samples * roots, np.zeros(samples.shape[1])
        deviations, mean = centred(samples, self.weights)
        deviations[1:] -= deviations[0] * (direction[0] / (1 + direction[0]))
        return deviations[1:] * roots[1:], mean

    def to_rows(self, whitened: np.ndarray) -> np.ndarray:
        """Undo the reflection, which gives the weighted deviations in the table's own rows."""
        if not self.intercept:
            return whitened
        direction = self._direction
        first = -direction[1:] @ whitened
        return np.vstack([first, whitened + np.outer(direction[1:], first / (1 + direction[0]))])


def as_design(features: np.ndarray) -> Design:
    """The centred features, scaled to unit columns and factorized."""
    if not features.any():
        raise InputError("Every feature of X is constant, so there is nothing to fit.")
    return Design(torch.from_numpy(features), factorize=partial(factorize, gram_limit=_GRAM_LIMIT))
