"""One run of a network: of its layers under the stand-in for a random matrix, or a simulation."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError, OutsideTheory
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2, seeded, to_double
from unrolled_vamp.core.values import twin
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.solver import each_layer
from unrolled_vamp.layers.starts import SignalModel
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.likelihoods.spectral_start import ITERATIONS
from unrolled_vamp.networks.base import Network, Solver
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.matrices.balanced import Balanced
from unrolled_vamp.operators.random.ensembles import Ensemble, Spectrum
from unrolled_vamp.theory.evolution.limit import DenoisingStatistics, LimitDenoising
from unrolled_vamp.theory.evolution.matrices import condensed
from unrolled_vamp.theory.evolution.noise import Noise, noise_power, sample_noise
from unrolled_vamp.theory.evolution.signals import Signals
from unrolled_vamp.theory.evolution.stand_in import StandIn

MAX_CORRELATED_DEPTH = 200
"""A correlated run's time grows as the square of the depth, and its memory as the depth."""
SAMPLED_NODES = 64
"""The bins of a spectrum in a run on given signals, where sampling limits the accuracy anyway."""
# These limits on a simulation's cost were chosen by experiment.
_MOST_DRAWS = 8
_SIMULATED_ENTRIES = 2**18  # The number of signal entries over all draws, under one fixed matrix.
_MATRIX_WORK = 2**27  # The sum of M² N over all matrices that are drawn from an ensemble.


class TrueProblem(NamedTuple):
    """How the measurements really arise, whatever the network assumes about them."""

    spectrum: Spectrum
    noise_variance: float
    likelihood: Likelihood | None = None
    scales: Tensor | None = None
    """The columns' lengths, under a balanced matrix."""
    start: tuple[float, float] | None = None
    """The assumed and the true variance of a start at the denoiser."""
    squares: Operator | None = None
    """|A|², if AMP gives each entry a variance. The spectrum then plays no part."""


class Evolution(NamedTuple):
    """The result of one run. Each statistic is shaped (depth, count), as in ``Prediction``."""

    signals: Signals
    mse: Tensor
    true_variances: Tensor
    assumed_variances: Tensor
    divergences: Tensor
    mismatches: Tensor = torch.zeros(0)
    """Each layer's Onsager coefficient minus its denoiser's true divergence."""
    denoisers: Sequence[Denoiser | None] = ()
    """Each layer's denoiser, if x̂ is just its output for r = x + N(0, τ), and otherwise None."""
    errors: Sequence[Tensor] = ()
    """Each layer's x̂ − x at the particles, in a correlated run."""
    covariances: Tensor | None = None
    """(3, count, depth, depth): those of x̂ − x, of r₁ − x and of r₂ − x, in a correlated run."""


def axes_needed(net: Network, truth: TrueProblem, correlated: bool) -> int:
    """A bound on the number of independent vectors that the matrix is applied to in a run."""
    # Each layer adds one, or two under a likelihood. The signal, the noise and the start need 5.
    axes = 5 + (1 + (truth.likelihood is not None)) * (net.depth if correlated else 1)
    return axes + (ITERATIONS + 2 if net.likelihood and net.likelihood.needs_start else 0)


def evolve(
    net: Network, signals: Signals, truth: TrueProblem, correlated: bool, ideal: bool = True
) -> Evolution:
    """Run the layers, and record each one's statistics. See :class:`LimitDenoising` for the flags.

    Unless the run is ``correlated``, each layer gets a newly drawn matrix. That gives each layer's
    own error at a cost that is linear in the depth, but no covariances between layers.
    """
    if correlated and net.depth > MAX_CORRELATED_DEPTH:
        raise OutsideTheory(
            f"Damping, covariances and given signals correlate every pair of layers: the limit "
            f"is {MAX_CORRELATED_DEPTH} layers, and this network has {net.depth}."
        )
    nodes = SAMPLED_NODES if signals.prior is None else 4 * SAMPLED_NODES
    spectrum = condensed(truth.spectrum, nodes) if correlated and net.solves else truth.spectrum
    x, mean, has_likelihood = signals.x, signals.groups.mean, truth.likelihood is not None
    matrix = StandIn(signals, spectrum, axes_needed(net, truth, correlated), has_likelihood)
    problem = _measure(net, matrix, x, truth)
    (layers, _, readout), first = _solver_and_start(net, problem, matrix, signals, truth)
    scales = 1.0 if truth.scales is None else truth.scales
    denoise = LimitDenoising(signals, matrix, scales, correlated, ideal)
    # AMP needs no Onsager term when each layer has a new matrix.
    changes = {} if correlated or net.solves else {"corrected": False}
    steps = [twin(each, denoise=functools.partial(denoise, each), **changes) for each in layers]

    rows, denoisers, kept, message = [], [], [], first.message
    runs = each_layer(steps, problem, lambda _: first, readout=readout)
    for layer, (_, state, *_) in zip(layers, runs, strict=True):
        mse, errors, mismatch = state.get(DenoisingStatistics)
        is_denoised = state.estimate is state.denoised
        if not is_denoised:  # Damping or a final LMMSE stage has followed the denoiser.
            errors = state.estimate - x
            mse = mean(abs2(errors))
        noise = state.noisy.value - x
        assert state.divergence is not None
        fields = abs2(noise), state.noisy.variance, state.divergence
        statistics = mse, *(mean(field.expand(x.shape)) for field in fields), mismatch
        rows.append(torch.stack([each.flatten() for each in statistics]))
        is_plain = is_denoised and not (has_likelihood or state.tuned)
        denoisers.append(layer.denoiser if is_plain else None)
        if correlated:
            kept.append((errors, noise, -x if message is None else message.value - x))
        message = state.message
    flats = (torch.stack([*map(signals.space.flat, each)], 1) for each in zip(*kept, strict=True))
    covariances = torch.stack([flat @ flat.mT for flat in flats]) if correlated else None
    mse, true, assumed, divergences, mismatches = torch.stack(rows, 1)
    return Evolution(
        signals=signals,
        mse=mse,
        true_variances=true,
        assumed_variances=assumed,
        divergences=divergences,
        mismatches=mismatches,
        denoisers=denoisers,
        errors=[each[0] for each in kept],
        covariances=covariances,
    )


def _measure(net: Network, matrix: StandIn, x: Tensor, truth: TrueProblem) -> Problem:
    """The problem that the network gets when x is measured as ``truth`` describes."""
    operator = matrix if truth.scales is None else Balanced(matrix, truth.scales)
    z, noise = operator.product(x), truth.noise_variance
    if truth.likelihood is None:
        y = z + noise**0.5 * next(matrix.axes).double()
    else:
        y = truth.likelihood.sample(z, seeded(0, "state evolution"), noise)
    return net.problem_for(y, operator, noise if net.noise_variance is None else None)


def _solver_and_start(
    net: Network, problem: Problem, matrix: StandIn, signals: Signals, truth: TrueProblem
) -> tuple[Solver, State]:
    """The network's solver for this problem, and the limit of the state that it starts from."""
    x, denoiser = signals.x, net.denoiser
    if truth.start is not None:
        assumed, variance = truth.start
        r = x + variance**0.5 * matrix.right.uncorrelated(signals.gaussian())
        solver = net.solver_for(problem, Message(r, x.real.new_tensor(assumed)))
        return solver, solver.start(problem)
    solver = net.solver_for(problem)
    if isinstance(denoiser, SignalModel) and denoiser.has_start:
        noise = matrix.right.uncorrelated(signals.gaussian())
        first = denoiser.limit_start(problem, x, noise, truth.noise_variance)
    else:
        first = solver.start(problem)
    if net.likelihood and net.likelihood.needs_start:
        # The spectral start finds its own overlap with x here, and takes only its phase from x.
        first = first._replace(output=net.likelihood.start(problem, x))
    return solver, first


def simulate_exact(
    net: Network, x: Tensor, noise: Noise, matrix: Any, generator: torch.Generator | None
) -> Evolution:
    """The error of a network that returns the exact posterior mean, and so does not iterate.

    The signals x, shaped (1, count, N), are measured and recovered several times, under a new
    matrix each time if ``matrix`` is an ensemble. No denoiser runs, so its statistics are NaN.
    """
    if isinstance(matrix, Spectrum):
        raise InputError("This network is predicted by simulation: give a matrix or an ensemble.")
    is_drawn = isinstance(matrix, Ensemble)
    draws = (
        _MATRIX_WORK / (matrix.rows**2 * matrix.columns)
        if is_drawn
        else _SIMULATED_ENTRIES / x.numel()
    )
    given_noise, errors = noise_power(noise) if net.noise_variance is None else None, []
    for _ in range(min(_MOST_DRAWS, math.ceil(draws))):
        operator = net.operator_for(matrix.sample(generator) if is_drawn else matrix).to(x.device)
        y = operator(x[0])
        estimate = net(y + sample_noise(noise, y, generator), operator, given_noise)
        errors.append(to_double(estimate - x[0]))
    signals, depth = Signals(x.expand(len(errors), *x.shape[1:]), generator), net.depth
    error = torch.stack(errors)
    mse = signals.groups.mean(abs2(error)).reshape(1, -1).expand(depth, -1)
    undefined = torch.full_like(mse, math.nan)
    return Evolution(
        signals=signals,
        mse=mse,
        true_variances=undefined,
        assumed_variances=undefined,
        divergences=undefined,
        mismatches=undefined,
        denoisers=[None] * depth,
        errors=[error] * depth,
        covariances=torch.stack([mse, undefined, undefined]).mT[..., None].expand(3, -1, -1, depth),
    )
