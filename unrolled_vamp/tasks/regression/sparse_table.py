"""Regression on a large sparse table, which is centred as an operator and never made dense."""

import copy
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from unrolled_vamp.core.entries import Map
from unrolled_vamp.operators.iterative import IterativeOperator
from unrolled_vamp.tasks.sparse.reconstruction import Reconstructor

_HELD_OUT = 0.1  # The share of the rows on which a second fit is scored.
_DRAWS = 32  # So many draws of the coefficients give their part of a prediction's deviation to 12%.


class Shifted(IterativeOperator):
    """A sparse CSR matrix with an offset added to every entry of each column, zeros included.

    >>> Shifted(scipy.sparse.csr_array([[2.0], [0.0]]), torch.tensor([-1.0]))(torch.ones(1))
    tensor([ 1., -1.])
    """

    def __init__(self, matrix: Any, offsets: Tensor) -> None:
        super().__init__(matrix.shape[1:], matrix.shape[:1], 200, None)
        self.matrix, self.offsets = matrix, offsets.numpy()

    def product(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.columns).numpy()
        result = rows @ self.matrix.T + (rows @ self.offsets)[:, None]
        return x.new_tensor(result).reshape(*x.shape[:-1], self.rows)

    def adjoint_product(self, y: Tensor) -> Tensor:
        rows = y.reshape(-1, self.rows).numpy()
        result = rows @ self.matrix + np.outer(rows.sum(1, dtype=float), self.offsets)
        return y.new_tensor(result).reshape(*y.shape[:-1], self.columns)

    def entrywise(self, function: Map) -> "Shifted":
        matrix, offsets = copy.copy(self.matrix), torch.from_numpy(self.offsets)
        own = offsets[matrix.indices]
        matrix.data = (function(torch.from_numpy(matrix.data) + own) - function(own)).numpy()
        return Shifted(matrix, function(offsets))


def fit_sparse(
    X: Any, y: np.ndarray, weights: np.ndarray, intercept: bool, prior: str
) -> tuple[list[dict[str, Any]], np.ndarray, Tensor]:
    """Fit a CSR matrix X to y, (targets, rows), with :class:`Reconstructor`.

    Returns each target's attributes, the features' means, and which features are undetermined.
    Rows cannot be left out one at a time without a factorization, so the errors of predictions are
    those of a second fit, on rows that it has not seen.
    """
    weights, rng = weights / weights[weights > 0].mean(), np.random.default_rng(0)
    shares = intercept * weights / weights.sum()
    centre, means = shares @ X, y @ shares
    # Centring would leave only rounding errors of a constant column.
    varies = (X.max(0) != X.min(0)).toarray().ravel() | (not intercept)
    X = scipy.sparse.csr_array(X @ scipy.sparse.diags_array(varies * 1.0))
    operator, y = Shifted(X, torch.from_numpy(-centre * varies)), y - means[:, None]
    recover, is_held_out = (
        Reconstructor(operator, prior=prior),
        rng.random(len(weights)) < _HELD_OUT,
    )
    result, trial = recover(y, weights=weights), recover(y, weights=weights * ~is_held_out)
    misses = y - operator.product(trial.estimate).numpy()
    error, error_of_mean = (np.average(e**2, 1, weights * is_held_out) for e in (misses, y))
    variance, noise = result.variance.numpy(), result.noise_variance.numpy()
    energy, doubt = result.estimate.square().sum(1).numpy(), variance @ varies
    spread = operator.entrywise(torch.square).product(result.variance).mean(1).numpy()
    draws = rng.standard_normal((_DRAWS, len(centre))) * np.sqrt(variance * varies)[:, None]
    assert recover.undetermined is not None
    attributes = {
        "coef_": result.estimate.numpy(),
        "intercept_": means - result.estimate.numpy() @ centre,
        "coef_variance_": variance,
        "unbiased_coef_": result.unbiased.numpy(),
        "standard_error_": result.standard_error.numpy(),
        "inclusion_": result.inclusion.numpy() * varies,
        "credible_sets_": [list(np.argwhere(each >= 0.95)) for each in result.inclusion.numpy()],
        "predicted_nmse_": doubt / (doubt + energy + 1e-300),
        "noise_variance_": noise,
        "loo_error_": error,
        **dict.fromkeys(["loo_score_", "_score"], 1 - error / (error_of_mean + 1e-300)),
        "_coef_draws": draws,
        "_least_variance": np.maximum(noise, error - spread),
        "_is_outlier": (result.weights == 0).numpy() & (weights > 0),
        "_scored_rows": np.full(len(y), np.count_nonzero(weights * is_held_out)),
    }
    fits = [{name: each[target] for name, each in attributes.items()} for target in range(len(y))]
    return fits, centre, recover.undetermined
