"""Run a network, trained or not, and say which of its estimates to trust."""

import math
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import TensorLike, abs2
from unrolled_vamp.evaluation.mixing import hides_errors
from unrolled_vamp.evaluation.out_of_distribution import unfamiliar
from unrolled_vamp.evaluation.result import Assessment
from unrolled_vamp.evaluation.verdict import RELIABLE_NMSE, Case, Verdict, judge
from unrolled_vamp.layers.solver import Solution
from unrolled_vamp.likelihoods.scale import scale_test
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.error_estimate import raised_to
from unrolled_vamp.networks.health import health

_FAILURE_DB = -10.0


@torch.no_grad()
def assess(
    network: Network, y: TensorLike, operator: Any = None, noise_variance: TensorLike | None = None
) -> Assessment:
    """``network(y, operator, noise_variance)``, with a predicted error and a verdict per signal.

    The predicted error is what the last denoiser expects, or more if its input, the residual or
    a swing between layers shows more. Where y cannot show the error, it is NaN. A trained network
    also distrusts measurements unlike those it was trained on.

    >>> from unrolled_vamp import VAMP, BernoulliGaussian, IIDGaussian
    >>> net = VAMP(IIDGaussian(250, 500), BernoulliGaussian(0.1), 0.0)
    >>> x = torch.stack([BernoulliGaussian(rho).sample(500, generator=0) for rho in (0.1, 0.6)])
    >>> assess(net, net.operator(x)).reliable
    tensor([ True, False])
    """
    return assess_run(network, network.run(network.make_problem(y, operator, noise_variance)))


@torch.no_grad()
def assess_run(network: Network, run: Solution) -> Assessment:
    """:func:`assess`, for a run that has been made."""
    problem, estimate, likelihood = run.problem, run.state.estimate, network.likelihood
    operator, y, noise = problem.operator, problem.y, run.state.noise_in(problem)
    claim = network.error_estimate(run)
    variance = torch.zeros_like(estimate.real) if claim is None else claim.variance
    if claim is None or not claim.is_calibrated:
        variance = raised_to(variance, _shown_error(network, run), run)
    energy = operator.signal_mean(abs2(estimate))
    # What a checkpoint records holds for its own matrix alone.
    recipe = (network.recipe if operator is network.operator else None) or {}
    *_, validated_db = recipe.get("result", {}).get("nmse_db") or [None]
    if validated_db is not None and validated_db > _FAILURE_DB:  # It cannot know better here.
        variance = raised_to(variance, energy * 10 ** (validated_db / 10), run)
    rows = y.reshape(-1, math.prod(operator.output_shape))
    is_finite = rows.isfinite().all(1).reshape(energy.shape[:-1])
    is_strange = torch.zeros_like(is_finite)
    for flags in unfamiliar(rows, recipe.get("measurements") or {}).values():
        is_strange |= flags.reshape(is_strange.shape)
    blind_spots: list[Case] = [(claim is None, Verdict.UNCHECKED)]
    if likelihood is None:
        is_silent = operator.sum_measurements(abs2(y)) == 0
        variance = variance * operator.per_signal(~is_silent | (energy > 0))
    elif run.state.output is not None:
        told, tuned = problem._replace(noise_variance=noise), run.state.tuned
        size = scale_test(likelihood, told, run.state.output, *(tuned.likelihood if tuned else ()))
        is_unscaled = size.spread > RELIABLE_NMSE
        least = (energy * (size.spread + size.offset)).masked_fill(is_unscaled, 0)
        variance = raised_to(variance, least, run)
        blind_spots.append((is_unscaled.squeeze(-1), Verdict.UNSCALED))
    if claim is not None and claim.assumes_mixing:
        is_hidden = hides_errors(problem, network.solves) | (not claim.is_known)
        blind_spots.append((is_hidden, Verdict.UNKNOWN))
    checked = health(run, likelihood)
    predicted, verdict = judge(
        operator.signal_mean(variance).squeeze(-1),
        energy.squeeze(-1),
        is_finite,
        checked,
        # Trained layers differ, so on a signal that is too hard they swing whatever the damping.
        causes=[(~checked.diverged & bool(network.recipe), Verdict.INACCURATE)],
        objections=[(is_strange, Verdict.UNFAMILIAR)],
        blind_spots=blind_spots,
    )
    return Assessment(estimate, variance, predicted, verdict, noise.squeeze(-1))


def _shown_error(network: Network, run: Solution) -> Tensor:
    """The least mean squared error that the residual and the last layers allow, (*batch, 1)."""
    problem, state, earlier = run.problem, run.state, run.earlier
    operator, x = problem.operator, state.estimate
    error = torch.zeros_like(problem.noise_variance)
    if network.likelihood is None and network.solves:
        problem = problem._replace(noise_variance=state.noise_in(problem))
        error = operator.signal_mean(
            operator.error_variance(state.noisy._replace(value=x), problem)
        )
    if len(earlier) == 2:  # Of two estimates that swing, one is at least half the swing off.
        before, last = (operator.signal_mean(abs2(x - each)) for each in earlier)
        error = error.maximum(last / 2 * (before < 2 * last))
    return error
