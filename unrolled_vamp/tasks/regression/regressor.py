"""Sparse linear regression for scikit-learn, with nothing to tune."""

import warnings
from typing import Any, Self

import numpy as np
import torch

from unrolled_vamp.core.checks import check_names
from unrolled_vamp.evaluation.result import confidence_interval
from unrolled_vamp.tasks.sparse.reconstruction import PRIORS, Reconstructor

try:
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "VAMPRegressor needs scikit-learn: pip install 'unrolled-vamp[sklearn]'"
    ) from error

_ROUNDING = 16 * np.finfo(np.float64).eps


class VAMPRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """y = X β + b + noise with a sparse β, fitted by :func:`unrolled_vamp.reconstruct`.

    Features need no scaling, and there is no penalty to choose.

    Attributes:
        coef_: the posterior mean of β, (features,) or (targets, features).
        intercept_: b, one per target.
        coef_variance_, inclusion_: each coefficient's posterior variance and P(β ≠ 0).
        noise_variance_, predicted_nmse_, reliable_, reason_: one per target.
        undetermined_: which features are constant or duplicates.

    >>> X = np.random.default_rng(0).normal(size=(50, 100))
    >>> model = VAMPRegressor().fit(X, 2 * X[:, 7] + 5)
    >>> float(model.coef_[7].round(3)), float(model.intercept_.round(3))
    (2.0, 5.0)
    """

    def __init__(self, fit_intercept: bool = True, prior: str = "auto") -> None:
        self.fit_intercept = fit_intercept
        self.prior = prior

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to X, (samples, features), and y, (samples,) or (samples, targets)."""
        check_names("prior", [self.prior], PRIORS)
        X, y = validate_data(
            self, X, y, dtype=np.float64, multi_output=True, y_numeric=True, ensure_min_samples=2
        )
        y = np.asarray(y, dtype=np.float64)
        features, targets = (_deviations(X), _deviations(y)) if self.fit_intercept else (X, y)
        if not features.any():
            raise ValueError("Every feature of X is constant, so there is nothing to fit.")
        result = Reconstructor(features, prior=self.prior)(targets.T)
        self.coef_ = result.estimate.numpy()
        self.intercept_ = (y.mean(0) - self.coef_ @ X.mean(0)) * bool(self.fit_intercept)
        self.coef_variance_ = result.variance.numpy()
        self.inclusion_ = result.inclusion.numpy()
        self.unbiased_coef_ = result.unbiased.numpy()
        self.standard_error_ = result.standard_error.numpy()
        self.undetermined_ = result.undetermined.numpy()
        self.noise_variance_ = result.noise_variance.numpy()[()]
        self.predicted_nmse_ = result.predicted_nmse.numpy()[()]
        self.reliable_ = result.reliable.numpy()[()]
        self.reason_ = result.reason
        if not self.reliable_.all() or self.undetermined_.any():
            warnings.warn(f"Check the coefficients. {result}", ConvergenceWarning, stacklevel=2)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """X β + b."""
        check_is_fitted(self)
        return validate_data(self, X, reset=False) @ self.coef_.T + self.intercept_

    def coef_interval(self, level: float = 0.95) -> np.ndarray:
        """A confidence interval for each coefficient, shaped (*coef_.shape, 2)."""
        check_is_fitted(self)
        centre, deviation = torch.tensor(self.unbiased_coef_), torch.tensor(self.standard_error_)
        return torch.stack(confidence_interval(centre, deviation, level), -1).numpy()


def _deviations(samples: np.ndarray) -> np.ndarray:
    """The samples in an orthonormal basis of the vectors that sum to zero: one row fewer.

    Plain centring would leave a direction without noise, and bias the noise estimate.
    """
    centred = samples - samples.mean(0)
    varies = np.ptp(samples, axis=0) > _ROUNDING * np.abs(samples).max(0)
    return (centred[1:] - centred[0] / (1 + np.sqrt(len(samples)))) * varies
