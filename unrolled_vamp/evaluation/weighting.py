"""Runs any method of recovery on measurements with weights, gaps and outliers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import TensorLike
from unrolled_vamp.evaluation.outliers import Estimator, is_suspect, reweighted
from unrolled_vamp.evaluation.result import Assessment, Result, gathered
from unrolled_vamp.evaluation.verdict import Verdict
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.weights import is_unmeasured, with_missing
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.sharded import assembled


def with_weights(
    recover: Callable[[Tensor, Tensor | None], Result],
    operator: Operator,
    y: Tensor,
    weights: TensorLike | None,
    estimator: Estimator | None = None,
    noise_variance: float | None = None,
) -> Result:
    """``recover(y, weights)``, where NaN in y is a missing measurement.

    With an ``estimator``, the signals whose residuals show outliers or uneven noise are recovered
    again under the weights that :func:`reweighted` finds. ``noise_variance`` is σ² if it is known.
    """
    y, weights, own = assembled(operator, operator.check_measurements(y), weights)
    every = operator.check_measurements(torch.ones_like(y.real))
    y, given = with_missing(y, weights)
    given = every * (1 if given is None else given)
    # Every method flags a signal that is NaN, and leaves the rest of its batch alone.
    is_empty = operator.per_measurement(is_unmeasured(given, operator))
    y, used = y.masked_fill(is_empty, torch.nan), given.where(~is_empty, every)
    result, found = recover(y, None if used.equal(every) else used), used
    if estimator is not None and y.numel():
        found = _found_weights(estimator, operator, y, used, result, noise_variance)
    if not found.equal(used):
        rows = _index(operator.sum_measurements(found != used).squeeze(-1) > 0, operator)
        again, count = recover(y[rows], found[rows]), result.verdict.numel()
        is_worse = ~again.reliable & (again.predicted_nmse > result.predicted_nmse[rows])
        index = torch.arange(count, device=y.device).view_as(result.verdict)
        places = count + torch.arange(is_worse.numel(), device=y.device).view_as(is_worse)
        index[rows] = places.where(~is_worse, index[rows])
        found = found.where(operator.per_measurement(index[..., None] >= count), used)
        result = gathered([result, again], index)
    result.weights = found.masked_fill(is_empty, 0)
    result.missing = operator.sum_measurements((given == 0) & (every > 0)).squeeze(-1)
    result.set_aside = operator.sum_measurements(result.weights < given).squeeze(-1)
    result.weights = result.weights[..., own]
    return result


def _found_weights(
    estimator: Estimator,
    operator: Operator,
    y: Tensor,
    weights: Tensor,
    first: Assessment,
    noise_variance: float | None,
) -> Tensor:
    """The weights, with those of the signals that the ``first`` result makes suspect searched."""
    reported = first.noise_variance.unsqueeze(-1)
    suspects = is_suspect(operator, y, weights, first.estimate, noise_variance, reported)
    if suspects.any() and (squares := operator.squared()) is not None and squares.is_thin:
        # A row of few entries has a large residual wherever one of them is in doubt.
        doubt = squares.product(first.variance.nan_to_num().to(operator.device)).to(y.device)
        eased = weights / (1 + weights * doubt / operator.per_measurement(reported))
        suspects &= is_suspect(operator, y, eased, first.estimate, noise_variance, reported)
    suspects |= (first.verdict == Verdict.OUTLIERS) | (first.verdict == Verdict.UNEVEN_NOISE)
    found, rows = weights.clone(), _index(suspects, operator)
    if suspects.any():
        start = first.estimate[rows]
        found[rows] = reweighted(estimator, operator, y[rows], weights[rows], start, noise_variance)
    return found


def _index(wanted: Tensor, operator: Operator) -> Any:
    """The index of the ``wanted`` signals, or of all if the operator differs for each."""
    return ... if operator.batch_shape else wanted


def network_estimator(network: Network, operator: Operator) -> Estimator | None:
    """How the network looks for outliers. It does not if its noise is not Gaussian."""
    if network.likelihood is not None or network.has_learned_matrices:
        return None

    def estimate(y: Tensor, weights: Tensor, noise_variance: Tensor) -> Tensor:
        problem = network.make_problem(
            y.to(operator.device), operator, noise_variance, weights=weights
        )
        return network.run(problem).state.estimate

    return estimate
