"""Linear regression for scikit-learn, with nothing to tune."""

import warnings
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from scipy.stats import cauchy, norm
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from unrolled_vamp.core.checks import check_names
from unrolled_vamp.evaluation.result import confidence_interval, describe_undetermined
from unrolled_vamp.evaluation.verdict import RELIABLE_NMSE
from unrolled_vamp.tasks.regression.cleaning import (
    Observations,
    bulk,
    checked_weights,
    has_stray_cell,
    observations,
)
from unrolled_vamp.tasks.regression.sparse_table import fit_sparse
from unrolled_vamp.tasks.regression.table import TableEstimator, Whitening, as_design, dense
from unrolled_vamp.tasks.regression.targets import fit_targets
from unrolled_vamp.tasks.sparse.attempts import PRIORS
from unrolled_vamp.tasks.sparse.cost import is_small

# A row with a stray cell is kept only if its prediction is sharper than this many deviations of y.
# It was chosen by experiment.
_SPOILED_WIDTH = 3.0
# The leave-one-out R² of pure noise rarely exceeds this number over the count of rows. It was
# chosen by experiment.
_CHANCE = 8.0
# A model with this leave-one-out R² is said to predict well, however few the rows are.
_GOOD_SCORE = 0.5


class VAMPRegressor(MultiOutputMixin, RegressorMixin, TableEstimator):
    """y = X β + b + noise, where β is a few effects on a background of small ones.

    Features need no scaling, and there is no penalty to choose. VAMP finds the effects, and a
    sampler then shares each among the columns that could carry it. With several targets, every
    attribute but the last two has a first axis, or is a list, with an entry for each.

    Attributes:
        coef_, coef_variance_: each coefficient's posterior mean and variance, (features,).
        intercept_, noise_variance_: b, and the variance of the noise in a row of average weight.
        inclusion_: the probability that each feature has an effect beyond the background.
        credible_sets_: arrays of column numbers that each hold an effect with probability 0.95.
        loo_error_, loo_score_: the mean squared error and R² of rows left out one at a time.
        reliable_: whether it predicts new rows better than their mean does, beyond chance.
        predicted_nmse_, determined_: the expected ‖β̂ − β‖² / ‖β‖², and whether that is small.
        reason_: ``reliable_`` and ``determined_`` in words.
        undetermined_: which features are constant or duplicates.
        outliers_: the numbers of the rows that were left out for a stray cell in X or y.

    >>> X = np.random.default_rng(0).normal(size=(50, 100))
    >>> model = VAMPRegressor().fit(X, 2 * X[:, 7] + 5)
    >>> float(model.coef_[7].round(3)), float(model.intercept_.round(3)), model.credible_sets_
    (2.0, 5.0, [array([7])])
    """

    def __init__(self, fit_intercept: bool = True, prior: str = "auto") -> None:
        self.fit_intercept = fit_intercept
        self.prior = prior

    @torch.no_grad()
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X, (samples, features), and y, (samples,) or (samples, targets).

        The fit weighs each row's squared error by its ``sample_weight``. An integer weight gives
        the same fit as so many copies of the row.
        """
        check_names("prior", [self.prior], PRIORS)
        X, y = self._training_data(X, y, multi_output=True, y_numeric=True, ensure_min_samples=2)
        targets, is_multiple = y.astype(np.float64).reshape(len(y), -1), y.ndim > 1
        if scipy.sparse.issparse(X) and not is_small(*X.shape):
            weights, intercept = checked_weights(sample_weight, len(y)), bool(self.fit_intercept)
            fits, self._centre, undetermined = fit_sparse(
                X, targets.T, weights, intercept, self.prior
            )
            self._set(fits, undetermined, is_multiple)
            self.outliers_ = np.flatnonzero(np.any([fit["_is_outlier"] for fit in fits], 0))
        else:
            fits = self._fit_dense(observations(dense(X), targets, sample_weight), is_multiple)
        if len(self.outliers_):
            warnings.warn(
                f"Rows {self.outliers_.tolist()} were left out as outliers: each has a cell far "
                "from the rest of its column, which the other rows do not bear out. Check them.",
                stacklevel=3,
            )
        if poor := [index for index, fit in enumerate(fits) if not fit["reliable_"]]:
            which = f"Targets {poor}: " if len(fits) > 1 else ""
            warnings.warn(which + fits[poor[0]]["reason_"], ConvergenceWarning, stacklevel=3)
        return self

    def _fit_dense(self, rows: Observations, is_multiple: bool) -> list[dict[str, Any]]:
        """:meth:`_fit_rows` for all rows but the outliers."""
        fits = self._fit_rows(rows, np.ones(len(rows.y), bool), is_multiple)
        # A row with a stray cell could decide the fit alone, so the other rows judge it. A stray y
        # that they predict is a large and rare effect, whose few rows bear each other out.
        errors = np.transpose([fit["_loo_errors"] for fit in fits])
        median, reach = bulk(rows.y)
        is_missed = (abs(errors) > np.maximum(abs(rows.y - median) / 2, reach)).any(1)
        is_outlier = np.where(has_stray_cell(rows.y), is_missed, has_stray_cell(rows.X))
        if is_outlier.any():
            self._fit_rows(rows, ~is_outlier, is_multiple)
            is_outlier[is_outlier] = ~self._agrees_with(rows, is_outlier)
            fits = self._fit_rows(rows, ~is_outlier, is_multiple)
        self.outliers_ = np.unique(rows.origins[is_outlier])
        return fits

    def _fit_rows(
        self, rows: Observations, used: np.ndarray, is_multiple: bool
    ) -> list[dict[str, Any]]:
        """Set the attributes from a fit to these rows, and return each target's own."""
        weights = rows.weights[used] / rows.weights[used].mean()
        whitening = Whitening(weights, bool(self.fit_intercept))
        features, self._centre = whitening.apply(rows.X[used])
        targets, means = whitening.apply(rows.y[used])
        design = as_design(features)
        scatter = weights @ rows.scatter[used] / len(weights)
        fits = fit_targets(design, whitening, targets, scatter, self.prior)
        for fit, mean in zip(fits, means, strict=True):
            fit["intercept_"] = mean - fit["coef_"] @ self._centre
        self._set(fits, design.undetermined, is_multiple)
        return fits

    def _set(self, fits: list[dict[str, Any]], undetermined: Tensor, is_multiple: bool) -> None:
        """Add the verdicts to each target's fit, and set the attributes from those."""
        for fit in fits:
            fit["determined_"] = fit["predicted_nmse_"] <= RELIABLE_NMSE
            fit["reliable_"] = fit["_score"] > min(_GOOD_SCORE, _CHANCE / fit["_scored_rows"])
            fit["reason_"] = _describe(fit, undetermined)
        for name in fits[0]:
            values = [fit[name] for fit in fits]
            stacked = values if name in ("credible_sets_", "reason_") else np.array(values)
            setattr(self, name, stacked if is_multiple else values[0])
        self.undetermined_ = undetermined.numpy()

    def _agrees_with(self, rows: Observations, held_out: np.ndarray) -> np.ndarray:
        """For each held-out row, whether the fit explains its y better than a spoiled cell does.

        If a cell is spoiled, the features say nothing of y. That y is then taken to have a wide
        Cauchy distribution around the others', whose tails allow for a spoiled y as well.
        """
        y, others = rows.y[held_out], rows.y[~held_out]
        mean, deviation = (each.reshape(y.shape) for each in self._moments(rows.X[held_out]))
        spread = _SPOILED_WIDTH * others.std(0)
        # A row of little weight is expected to be noisy, and a perfect fit still has rounding.
        noise = (
            np.maximum(deviation, 1e-6 * spread) / rows.weights[held_out, None].clip(max=1) ** 0.5
        )
        with np.errstate(all="ignore"):  # A constant target gives NaN, and then decides nothing.
            odds = norm.logpdf(y, mean, noise) - cauchy.logpdf(y, others.mean(0), spread)
        # A stray feature that hardly moves the prediction is not to blame for the row's error.
        median, reach = bulk(rows.X)
        usual = self._moments(rows.X[held_out].clip(median - reach, median + reach))
        usual_mean, usual_deviation = (each.reshape(y.shape) for each in usual)
        is_idle = (np.hypot(mean - usual_mean, deviation) < 2 * usual_deviation).all(1)
        return (np.nansum(odds, 1) > 0) | (is_idle & ~has_stray_cell(rows.y)[held_out])

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """X β + b, and if asked the standard deviation of a new y around it, noise included."""
        X = self._new_rows(X)
        return self._moments(X) if return_std else X @ self.coef_.T + self.intercept_

    def _moments(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of y at these rows."""
        mean = X @ self.coef_.T + self.intercept_
        per_target = self._coef_draws.reshape(-1, *self._coef_draws.shape[-2:])
        spreads = [np.square(X @ draws.T - draws @ self._centre).mean(1) for draws in per_target]
        return mean, np.sqrt(np.transpose(spreads).reshape(mean.shape) + self._least_variance)

    def coef_interval(self, level: float = 0.95) -> np.ndarray:
        """A confidence interval for each coefficient, shaped (*coef_.shape, 2)."""
        check_is_fitted(self)
        centre, deviation = torch.tensor(self.unbiased_coef_), torch.tensor(self.standard_error_)
        return torch.stack(confidence_interval(centre, deviation, level), -1).numpy()


def _describe(fit: dict[str, Any], undetermined: torch.Tensor) -> str:
    """The text of ``reason_``."""
    score, nmse, count = fit["loo_score_"], fit["predicted_nmse_"], len(fit["credible_sets_"])
    skill = "well" if score >= _GOOD_SCORE else "a part of y"
    sentences = [
        f"The model predicts {skill if fit['reliable_'] else 'no better than chance'}:",
        f"R² is {score:.2f} on rows left out.",
        f"The coefficients are {'' if fit['determined_'] else 'not '}determined:",
        f"their predicted NMSE is {nmse:.2g}, with {count} credible set{'s' * (count != 1)}.",
    ]
    if undetermined.any():
        sentences.append(describe_undetermined(undetermined))
    return " ".join(sentences)
