"""The regressor's fit to each target of a factorized table, as attributes by name."""

import itertools
import math
from typing import Any

import numpy as np
import torch

from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.priors.mixtures import Gaussian
from unrolled_vamp.tasks.regression.credible import credible_sets
from unrolled_vamp.tasks.regression.prediction import Leverage, Predictor, predictor
from unrolled_vamp.tasks.regression.table import Whitening
from unrolled_vamp.tasks.sparse.attempts import plan, solve
from unrolled_vamp.tasks.sparse.design import Design
from unrolled_vamp.tasks.sparse.sampling import SupportSamples, sample
from unrolled_vamp.tasks.sparse.supports import Model, Signal

# The sampler's moves for each target. They give an inclusion to about 0.1.
_MOVES = 2400
# Weights that overstate the rows' worth by less than this factor change standard errors by under
# 10%, which does not repay a second run of the sampler.
_TOLERATED_DESIGN_EFFECT = 1.2


def fit_targets(
    design: Design, whitening: Whitening, targets: np.ndarray, scatter: np.ndarray, prior: str
) -> list[dict[str, Any]]:
    """Each target's fitted attributes, by name. VAMP finds the support that the sampler starts at.

    Each target is fitted in units of its largest value. A constant target has the unit 0, and is
    replaced by ones, whose results that unit then cancels.
    """
    operator, units = design.operator, abs(targets).max(0)
    assert isinstance(operator, Dense)
    scaled = np.divide(targets, units, out=np.ones_like(targets), where=units > 0)
    problem = VAMP(operator, Gaussian(), 0.0, 1, balance=False).make_problem(torch.tensor(scaled.T))
    problem = problem._replace(noise_is_known=False)
    steps = plan(design, prior, None)
    if design.is_coherent or operator.rank == operator.columns:
        # On correlated columns and tall tables, the sampler gains more than further attempts do.
        steps = dict(itertools.islice(steps.items(), 1))
    best = solve(design, steps, problem, torch.from_numpy(units > 0), None)

    model, fits = Model.of(design), []
    leverage = Leverage(
        whitening.to_rows(operator.left.value.numpy()), whitening.intercept_leverage
    )
    for index, (y, unit) in enumerate(zip(whitening.to_rows(scaled).T, units, strict=True)):
        signal = Signal.of(best.modes[index], best.unreachable[index])
        posterior = sample(model, signal, best.active[index], _MOVES)
        fitted = predictor(model, signal, posterior.choices, y, leverage)
        # A heavy row is trusted to have little noise, which is false if its weight counts copies.
        # Its weighted error is then large, and the table is worth fewer rows than it has.
        design_effect = np.average(whitening.weights, weights=fitted.loo_errors**2 + 1e-300)
        if design_effect > _TOLERATED_DESIGN_EFFECT:
            smaller = model._replace(rows=math.ceil(model.rows / design_effect))
            posterior = sample(smaller, signal, best.active[index], _MOVES)
            fitted = predictor(smaller, signal, posterior.choices, y, leverage)
            fitted = fitted._replace(noise_variance=fitted.noise_variance / design_effect)
        fit = _coefficient_attributes(design, model, posterior, fitted, unit)
        fit |= _prediction_attributes(
            fitted, whitening, y, unit, scatter[index], len(y) / max(design_effect, 1)
        )
        fits.append(fit)
    return fits


def _coefficient_attributes(
    design: Design, model: Model, posterior: SupportSamples, fitted: Predictor, unit: float
) -> dict[str, Any]:
    """The attributes that describe the features, in the user's units."""
    inclusion, *cavity = (torch.from_numpy(each)[None] for each in posterior[:3])
    deviations, varies = unit * torch.from_numpy(fitted.deviations), ~design.is_zero.numpy()
    moments = design.expand(
        unit * torch.tensor(fitted.mean)[None], deviations.square().mean(0, True)
    )
    interval = design.expand_interval(unit * cavity[0], unit**2 * cavity[1])
    mean, variance, centre, spread = (each[0].numpy() for each in (*moments, *interval))
    sets = credible_sets(posterior, model.columns) if unit else []
    error = variance[varies].sum()
    nmse = error / (error + mean @ mean) if error else error
    return {
        "coef_": mean,
        "coef_variance_": variance,
        "unbiased_coef_": centre,
        "standard_error_": np.sqrt(spread),
        "inclusion_": design.expand_inclusion(inclusion)[0].numpy() * varies * (unit > 0),
        "credible_sets_": [np.flatnonzero(np.isin(design.group, each) & varies) for each in sets],
        "predicted_nmse_": nmse,
        "_coef_draws": design.expand(deviations, deviations)[0].numpy() * fitted.calibration**0.5,
    }


def _prediction_attributes(
    fitted: Predictor,
    whitening: Whitening,
    y: np.ndarray,
    unit: float,
    scatter: float,
    effective_rows: float,
) -> dict[str, Any]:
    """The attributes that describe predictions, in the user's units.

    The fit saw the means of replicated rows. ``scatter``, the variance within them, adds to the
    error on a single row.
    """
    leverage = whitening.intercept_leverage
    error, error_of_mean = np.mean(fitted.loo_errors**2), np.mean(np.square(y / (1 - leverage)))
    score = 1 - error / error_of_mean * (unit > 0)
    noise = fitted.noise_variance * unit**2
    return {
        "noise_variance_": noise + scatter,
        "loo_error_": error * unit**2 + scatter,
        "_loo_errors": unit * fitted.loo_errors / np.sqrt(whitening.weights),
        "loo_score_": score / (1 + scatter / unit / unit / error_of_mean) if unit else score,
        "_score": score,
        "_scored_rows": effective_rows,
        "_least_variance": noise * fitted.calibration * (1 + leverage.mean()) + scatter,
    }
