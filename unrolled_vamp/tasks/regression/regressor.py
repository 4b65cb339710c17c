"""Linear regression for scikit-learn, with nothing to tune."""

import itertools
import warnings
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from unrolled_vamp.core.checks import check_names
from unrolled_vamp.evaluation.result import confidence_interval, describe_undetermined
from unrolled_vamp.evaluation.verdict import RELIABLE_NMSE
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.priors.mixtures import Gaussian
from unrolled_vamp.tasks.regression.credible import credible_sets
from unrolled_vamp.tasks.regression.prediction import Leverage, Predictor, predictor
from unrolled_vamp.tasks.regression.table import Rows, as_design, dense, weighted_rows
from unrolled_vamp.tasks.sparse.attempts import PRIORS, plan, solve
from unrolled_vamp.tasks.sparse.design import Design
from unrolled_vamp.tasks.sparse.sampling import Posterior, sample
from unrolled_vamp.tasks.sparse.supports import Model, Signal

_MOVES = 2400
_CHANCE = 8.0  # Noise alone rarely explains more than this many rows' worth of the variance.


class VAMPRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """y = X β + b + noise, where β is a few effects on a background of small ones.

    Features need no scaling, and there is no penalty to choose. VAMP finds the effects, and a
    sampler then shares each among the columns that could carry it. With several targets, every
    attribute but ``undetermined_`` has a first axis, or is a list, with an entry for each.

    Attributes:
        coef_, coef_variance_: each coefficient's posterior mean and variance, (features,).
        intercept_, noise_variance_: b, and the variance of the noise in a row of average weight.
        inclusion_: the probability that each feature has an effect beyond the background.
        credible_sets_: arrays of column numbers that each hold an effect with probability 0.95.
        loo_error_, loo_score_: the mean squared error and R² of rows left out one at a time.
        reliable_: whether it predicts new rows better than their mean does, beyond chance.
        predicted_nmse_, determined_: the expected ‖β̂ − β‖² / ‖β‖², and whether that is small.
        reason_: both findings in words.
        undetermined_: which features are constant or duplicates.

    >>> X = np.random.default_rng(0).normal(size=(50, 100))
    >>> model = VAMPRegressor().fit(X, 2 * X[:, 7] + 5)
    >>> float(model.coef_[7].round(3)), float(model.intercept_.round(3)), model.credible_sets_
    (2.0, 5.0, [array([7])])
    """

    def __init__(self, fit_intercept: bool = True, prior: str = "auto") -> None:
        self.fit_intercept = fit_intercept
        self.prior = prior

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @torch.no_grad()
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X, (samples, features), and y, (samples,) or (samples, targets).

        A row's noise variance is inversely as its ``sample_weight``. Only their ratios count.
        """
        check_names("prior", [self.prior], PRIORS)
        X, y = validate_data(
            self,
            X,
            y,
            accept_sparse="csr",
            dtype=np.float64,
            multi_output=True,
            y_numeric=True,
            ensure_min_samples=2,
        )
        X, y, weights = weighted_rows(dense(X), np.asarray(y, np.float64), sample_weight)
        rows = Rows(weights, bool(self.fit_intercept))
        features, self._centre = rows.reduce(X)
        targets, means = rows.reduce(y.reshape(len(y), -1))
        design = as_design(features)
        fits = _fit(design, rows, targets, self.prior)
        for name in fits[0]:
            values = [fit[name] for fit in fits]
            stacked = values if name == "credible_sets_" else np.array(values)
            setattr(self, name, stacked if y.ndim > 1 else values[0])
        self.intercept_ = means.reshape(y.shape[1:]) - self.coef_ @ self._centre
        self.undetermined_ = design.undetermined.numpy()
        reasons = [_describe(fit, design.undetermined) for fit in fits]
        self.reason_ = reasons if y.ndim > 1 else reasons[0]
        if poor := [index for index, fit in enumerate(fits) if not fit["reliable_"]]:
            which = f"Targets {poor}: " if len(fits) > 1 else ""
            warnings.warn(which + reasons[poor[0]], ConvergenceWarning, stacklevel=3)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """X β + b, and if asked the deviation of a new y from it, noise included."""
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False)
        mean = X @ self.coef_.T + self.intercept_
        if not return_std:
            return mean
        each = self._spread.reshape(-1, *self._spread.shape[-2:])
        spreads = [np.square(X @ draws.T - draws @ self._centre).mean(1) for draws in each]
        return mean, np.sqrt(np.transpose(spreads).reshape(mean.shape) + self._floor)

    def coef_interval(self, level: float = 0.95) -> np.ndarray:
        """A confidence interval for each coefficient, shaped (*coef_.shape, 2)."""
        check_is_fitted(self)
        centre, deviation = torch.tensor(self.unbiased_coef_), torch.tensor(self.standard_error_)
        return torch.stack(confidence_interval(centre, deviation, level), -1).numpy()


def _fit(design: Design, rows: Rows, targets: np.ndarray, prior: str) -> list[dict[str, Any]]:
    """Each target's fitted attributes, by name."""
    operator, units = design.operator, abs(targets).max(0)
    scaled = np.divide(targets, units, out=np.ones_like(targets), where=units > 0)
    problem = VAMP(operator, Gaussian(), 0.0, 1, balance=False).make_problem(torch.tensor(scaled.T))
    problem = problem._replace(noise_is_known=False)
    steps = plan(design, prior, None)
    if design.is_coherent or operator.rank == operator.columns:  # The sampler gets further there.
        steps = dict(itertools.islice(steps.items(), 1))
    best = solve(design, steps, problem, torch.from_numpy(units > 0), None)

    model, fits = Model.of(design), []
    leverage = Leverage(rows.restore(operator.left.value.numpy()), rows.leverage)
    for index, y in enumerate(rows.restore(scaled).T):
        signal = Signal.of(best.modes[index], best.unreachable[index])
        posterior = sample(model, signal, best.active[index], _MOVES)
        fitted, unit = predictor(model, signal, posterior.choices, y, leverage), units[index]
        sets = credible_sets(posterior, model.columns) if unit else []
        fits.append(_columns(design, posterior, sets, fitted, unit) | _skill(fitted, rows, y, unit))
    return fits


def _columns(
    design: Design, posterior: Posterior, sets: list[np.ndarray], fitted: Predictor, unit: float
) -> dict[str, Any]:
    """What is said of the features, in their units. A constant y has the ``unit`` 0."""
    inclusion, *cavity = (torch.from_numpy(each)[None] for each in posterior[:3])
    deviations, is_seen = unit * torch.from_numpy(fitted.deviations), ~design.is_zero.numpy()
    moments = design.expand(
        unit * torch.tensor(fitted.mean)[None], deviations.square().mean(0, True)
    )
    interval = design.expand_interval(unit * cavity[0], unit**2 * cavity[1])
    mean, variance, centre, spread = (each[0].numpy() for each in (*moments, *interval))
    error = variance[is_seen].sum()
    nmse = error / (error + mean @ mean) if error else error
    return {
        "coef_": mean,
        "coef_variance_": variance,
        "unbiased_coef_": centre,
        "standard_error_": np.sqrt(spread),
        "inclusion_": design.expand_inclusion(inclusion)[0].numpy() * is_seen * (unit > 0),
        "credible_sets_": [np.flatnonzero(np.isin(design.group, each) & is_seen) for each in sets],
        "predicted_nmse_": nmse,
        "determined_": nmse <= RELIABLE_NMSE,
        "_spread": design.expand(deviations, deviations)[0].numpy() * fitted.widening**0.5,
    }


def _skill(fitted: Predictor, rows: Rows, y: np.ndarray, unit: float) -> dict[str, Any]:
    """What is said of predictions."""
    error, noise = np.mean(fitted.left_out**2), fitted.noise_variance * unit**2
    score = 1 - error / np.mean(np.square(y / (1 - rows.leverage))) * (unit > 0)
    return {
        "noise_variance_": noise,
        "loo_error_": error * unit**2,
        "loo_score_": score,
        "reliable_": score > min(0.5, _CHANCE / len(y)),
        "_floor": noise * fitted.widening * (1 + rows.leverage.mean()),
    }


def _describe(fit: dict[str, Any], undetermined: torch.Tensor) -> str:
    score, nmse, count = fit["loo_score_"], fit["predicted_nmse_"], len(fit["credible_sets_"])
    skill = "well" if score >= 0.5 else "a part of y"
    sentences = [
        f"The model predicts {skill if fit['reliable_'] else 'no better than chance'}:",
        f"R² is {score:.2f} on rows left out.",
        f"The coefficients are {'' if fit['determined_'] else 'not '}determined:",
        f"their predicted NMSE is {nmse:.2g}, with {count} credible set{'s' * (count != 1)}.",
    ]
    if undetermined.any():
        sentences.append(describe_undetermined(undetermined))
    return " ".join(sentences)
