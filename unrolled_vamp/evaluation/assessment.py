"""Run a network, trained or not, and say which of its estimates to trust."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.entries import masked_as_nan
from unrolled_vamp.core.tensors import TensorLike, abs2, decibels, full_precision
from unrolled_vamp.evaluation import simulation
from unrolled_vamp.evaluation.calibration import Calibration, calibrate
from unrolled_vamp.evaluation.out_of_distribution import unfamiliar
from unrolled_vamp.evaluation.residual import residual_cases
from unrolled_vamp.evaluation.result import Assessment
from unrolled_vamp.evaluation.verdict import (
    FAILURE_NMSE,
    RELIABLE_NMSE,
    Case,
    Verdict,
    allowed_picture_error,
    judge,
)
from unrolled_vamp.evaluation.weighting import with_weights
from unrolled_vamp.layers.base import has_moved
from unrolled_vamp.layers.lmmse import LMMSEStage
from unrolled_vamp.layers.solver import Blend, Solution
from unrolled_vamp.likelihoods.scale import scale_test
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.error_estimate import raised_to
from unrolled_vamp.networks.health import health
from unrolled_vamp.priors.base import Prior


@torch.no_grad()
def assess(
    network: Network,
    y: TensorLike,
    operator: Any = None,
    noise_variance: TensorLike | None = None,
    *,
    weights: TensorLike | None = None,
) -> Assessment:
    """``network(y, operator, noise_variance)``, with error bars and a verdict for each signal.

    Each entry's variance starts as the last denoiser's. Unless theory vouches for that, it is then
    corrected by a simulation: signals drawn from the prior, or made from the estimates, are
    measured with this operator, noise and likelihood, and recovered by this network. A trained
    network also distrusts measurements unlike those it was trained on.

    Measurement i has the noise variance σ²/wᵢ, for the ``weights`` w. It is missing if wᵢ is 0,
    or if y holds NaN or is masked there.

    >>> from unrolled_vamp import VAMP, BernoulliGaussian, IIDGaussian
    >>> net = VAMP(IIDGaussian(250, 500), BernoulliGaussian(0.1), 0.0)
    >>> x = torch.stack([BernoulliGaussian(rho).sample(500, generator=0) for rho in (0.1, 0.6)])
    >>> assess(net, net.operator(x)).reliable
    tensor([ True, False])
    """
    y, operator = network.checked(masked_as_nan(y), operator)

    def recover(y: Tensor, weights: Tensor | None) -> Assessment:
        problem = network.make_problem(y, operator, noise_variance, weights=weights)
        return assess_run(network, network.run(problem))

    return with_weights(recover, operator, y, weights)


@torch.no_grad()
def assess_run(
    network: Network, run: Solution, calibration: Calibration | None = None
) -> Assessment:
    """:func:`assess`, for a run that has been made, and optionally a simulation of a like one."""
    with full_precision(run.problem.y):
        return _assessment(network, run, calibration)


def _assessment(network: Network, run: Solution, calibration: Calibration | None) -> Assessment:
    problem, estimate = run.problem, run.state.estimate
    operator, noise = problem.operator, run.state.noise_in(problem)
    claimed, blind_spots = _claimed_variance(network, run)
    checked, energy = health(run, network.likelihood), operator.signal_mean(abs2(estimate))
    if calibration is None:
        calibration = simulate_errors(network, run) if claimed.any() else Calibration()
    variance = calibration.corrected(claimed, len(operator.input_shape))
    if (blend := run.state.find(Blend)) is not None:
        variance = blend.kept * variance + blend.added
    allowed = RELIABLE_NMSE * energy.squeeze(-1)
    if _is_picture(network, run):
        allowed = allowed_picture_error(estimate, len(operator.input_shape))
    limit = allowed.fmin(calibration.cutoff * energy.squeeze(-1))
    before, after = (operator.signal_mean(each).squeeze(-1) for each in (claimed, variance))
    is_exposed = (before <= allowed) & (after > limit) & ~checked.failed
    # What a checkpoint records holds for its own matrix alone.
    recipe = (network.recipe if operator.unweighted is network.operator else None) or {}
    *_, validated_db = recipe.get("result", {}).get("nmse_db") or [None]
    if validated_db is not None and validated_db > decibels(torch.tensor(FAILURE_NMSE)):
        # A network that failed on its validation signals cannot be trusted to know better here.
        variance = raised_to(variance, energy * 10 ** (validated_db / 10), run)
    rows = problem.y.reshape(-1, math.prod(operator.output_shape))
    is_finite = rows.isfinite().all(1).reshape(energy.shape[:-1])
    is_strange = torch.zeros_like(is_finite)
    for flags in unfamiliar(rows, recipe.get("measurements") or {}).values():
        is_strange |= flags.reshape(is_strange.shape)
    if problem.weights is not None:  # Weights and gaps change the statistics of y.
        is_strange &= operator.sum_measurements(problem.weights != 1).squeeze(-1) == 0
    ratio = operator.signal_mean(variance).squeeze(-1) / allowed
    refit = (lambda other: _last_estimates(network.run(other))) if network.solves else None
    fit = problem, _last_estimates(run), noise, ratio
    faults = [] if network.likelihood else residual_cases(*fit, refit)
    predicted, verdict = judge(
        operator.signal_mean(variance).squeeze(-1),
        energy.squeeze(-1),
        is_finite,
        checked,
        causes=[
            *blind_spots,
            (is_exposed, Verdict.UNMEASURED),
            # Trained layers differ, so on too hard a signal they swing whatever the damping is.
            (~checked.diverged & bool(network.recipe), Verdict.INACCURATE),
        ],
        objections=[(is_strange, Verdict.UNFAMILIAR), *faults],
        blind_spots=blind_spots,
        allowed=limit,
    )
    return Assessment(estimate, variance, predicted, verdict, noise.squeeze(-1))


def _last_estimates(run: Solution) -> Tensor:
    return torch.stack([*run.earlier[-1:], run.state.estimate])


def _is_picture(network: Network, run: Solution) -> bool:
    """Whether the signals have several axes, and a denoiser that relates neighbouring entries."""
    denoiser = network.denoiser
    has_axes = len(run.problem.operator.input_shape) > 1
    return has_axes and not (denoiser.separable or isinstance(denoiser, Prior))


def _claimed_variance(network: Network, run: Solution) -> tuple[Tensor, list[Case]]:
    """Each entry's variance by the run's own account, and what makes that account unknown."""
    problem, state, likelihood = run.problem, run.state, network.likelihood
    operator, own = problem.operator, network.error_estimate(run)
    variance = torch.zeros_like(state.estimate.real) if own is None else own.variance
    if own is None or not own.is_calibrated:
        variance = raised_to(variance, _shown_error(network, run), run)
    energy = operator.signal_mean(abs2(state.estimate))
    blind_spots: list[Case] = [(own is None, Verdict.UNCHECKED)]
    if likelihood is None:  # The estimate 0 of y = 0 is exact.
        is_silent = operator.sum_measurements(abs2(problem.y)) == 0
        variance = variance * operator.per_signal(~is_silent | (energy > 0))
    elif state.output is not None:
        told = problem._replace(noise_variance=state.noise_in(problem))
        fitted = state.tuned.likelihood if state.tuned else ()
        size = scale_test(likelihood, told, state.output, *fitted)
        is_unscaled = size.spread > RELIABLE_NMSE
        least = (energy * (size.spread + size.offset)).masked_fill(is_unscaled, 0)
        variance = raised_to(variance, least, run)
        blind_spots.append((is_unscaled.squeeze(-1), Verdict.UNSCALED))
    return variance, blind_spots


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
    if len(earlier) == 2:  # If x̂ swings between two values, either is as likely to be x.
        net_change, swing = (operator.signal_mean(abs2(x - each)) for each in earlier)
        error = error.maximum(swing / 2 * (net_change < 2 * swing))
    return error


@torch.no_grad()
def simulate_errors(network: Network, run: Solution) -> Calibration:
    """Recover simulated signals under this run's operator and noise, and test their variances."""
    problem, state, likelihood = run.problem, run.state, network.likelihood
    operator, denoiser = problem.operator, network.denoiser
    # The claim is exact for an exact posterior, and true by state evolution under a random matrix.
    is_random = operator.isotropic and likelihood is None
    if state.is_exact or (is_random and not network.outside_theory()):
        return Calibration()
    energy = operator.signal_mean(abs2(state.estimate))
    is_sound = (energy > 0).squeeze(-1) & ~health(run, likelihood).diverged
    if not is_sound.any():
        return Calibration()
    estimate, noise = state.estimate[is_sound], state.noise_in(problem)
    # AMP is told no σ², and layers that learned factors on σ² may have been told any. In both, the
    # residual stands in for the true one.
    factors = (part.noise for part in network.modules() if isinstance(part, LMMSEStage))
    has_factors = likelihood is None and any(map(has_moved, factors))
    true_noise = noise
    if (has_factors or not network.solves) and state.noise_variance is None:
        misfit = abs2(problem.y - operator.product(state.estimate))
        true_noise = operator.sum_measurements(misfit) / operator.measurement_count(misfit)
        noise = noise if network.solves else true_noise
    operator = simulation.with_fewer_gains(operator)
    x, count = None, simulation.draw_count(operator)
    if state.tuned is None or state.tuned.prior is None:
        x = simulation.prior_draws(denoiser, count, estimate)
    is_from_prior = x is not None
    if x is None and _is_picture(network, run):
        x = simulation.transposed_draws(estimate, operator)
    elif x is None:
        x = simulation.shuffled_draws(estimate, count, denoiser.separable, likelihood)
    batch = (-1, *operator.batch_shape)
    noise, true_noise = (
        simulation.spread_over(each[is_sound], len(x)).reshape(*batch, 1)
        for each in (noise, true_noise)
    )
    z = operator.product(x.reshape(*batch, *operator.input_shape))
    y = simulation.measure(z, operator.per_measurement(true_noise), likelihood)

    def simulate() -> Calibration:
        told = noise if problem.noise_is_known else None
        with warnings.catch_warnings(action="ignore"):  # They would be about the draws.
            drawn = network.problem_for(operator.check_measurements(y), operator, told)
            result = network.untuned().run(drawn._replace(noise_is_known=problem.noise_is_known))
            variance, _ = _claimed_variance(network, result)
        found = network.aligned(result.state.estimate.reshape(x.shape), x)
        is_smooth = not denoiser.separable
        return calibrate(x, found, variance.reshape(x.shape), is_smooth, is_from_prior)

    # These measurements identify the operator, the draws and the noise.
    key = hash(y.cpu().numpy().tobytes()), problem.noise_is_known
    return simulation.remembered(network, key, simulate)
