"""One run of a network's own layers on stand-ins for the signal and the matrix."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2, seeded
from unrolled_vamp.core.values import twin
from unrolled_vamp.layers.base import Layer
from unrolled_vamp.layers.solver import each_layer
from unrolled_vamp.layers.starts import SignalModel
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.likelihoods.spectral_start import ITERATIONS
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.matrices.balanced import Balanced
from unrolled_vamp.operators.random.ensembles import Spectrum
from unrolled_vamp.theory.evolution.limit import Limit
from unrolled_vamp.theory.evolution.rotation import split
from unrolled_vamp.theory.evolution.signals import Signals
from unrolled_vamp.theory.evolution.stand_in import StandIn


class Truth(NamedTuple):
    """The problem as it is, whatever the network assumes."""

    spectrum: Spectrum
    noise_variance: float
    likelihood: Likelihood | None = None
    scales: Tensor | None = None
    """The columns' lengths, under a balanced matrix."""
    start: tuple[float, float] | None = None


class Evolution(NamedTuple):
    """The layers' laws for some signals. Each statistic is shaped (depth, count)."""

    signals: Signals
    mse: Tensor
    true_variances: Tensor
    assumed_variances: Tensor
    divergences: Tensor
    mismatches: Tensor
    direct: list[Denoiser | None]
    """The function of r = x + Gaussian noise that gives each x̂, where one does."""
    errors: list[Tensor]
    """x̂ − x at the particles."""
    covariances: Tensor | None
    """(3, count, depth, depth): of x̂ − x, of r₁ − x and of r₂ − x, if the run remembers."""


def axes_needed(net: Network, truth: Truth, remembers: bool) -> int:
    """The most new directions that a run shows to the matrix."""
    axes = 5 + (1 + (truth.likelihood is not None)) * (net.depth if remembers else 1)
    return axes + (ITERATIONS + 2 if net.likelihood and net.likelihood.needs_start else 0)


def evolve(
    net: Network, signals: Signals, truth: Truth, remembers: bool, ideal: bool = True
) -> Evolution:
    """Run the layers. Unless it ``remembers``, each meets a matrix that is drawn afresh."""
    rotates = truth.likelihood is not None
    matrix = StandIn(signals, truth.spectrum, axes_needed(net, truth, remembers), rotates)
    operator = matrix if truth.scales is None else Balanced(matrix, truth.scales)
    limit = Limit(signals, matrix, 1.0 if truth.scales is None else truth.scales, remembers, ideal)
    problem, x, mean = _pose(net, operator, matrix, signals, truth), signals.x, signals.groups.mean
    start = None
    if truth.start is not None:
        noise = split(matrix.right.directions, signals.space.flat(signals.gaussian()))[2]
        start = Message(
            x + truth.start[1] ** 0.5 * signals.space.shaped(noise),
            x.real.new_tensor(truth.start[0]),
        )
    # On a fresh matrix, AMP needs no Onsager term.
    changes = {} if remembers or net.solves else {"corrected": False}
    (layers, begin, readout), denoiser = net.solver_for(problem, start), net.denoiser
    if start is None and isinstance(denoiser, SignalModel) and denoiser.has_start:
        noise = split(matrix.right.directions, signals.space.flat(signals.gaussian()))[2]
        first = denoiser.limit_start(problem, x, signals.space.shaped(noise), truth.noise_variance)
    else:
        first = begin(problem)
    if start is None and net.likelihood and net.likelihood.needs_start:
        # The start finds its own overlap on the stand-in, and takes its phase from x.
        first = first._replace(output=net.likelihood.start(problem, x))
    steps = [twin(each, denoise=functools.partial(limit, each), **changes) for each in layers]
    states = (run.state for run in each_layer(steps, problem, lambda _: first, readout=readout))
    rows, direct, kept, linear = [], [], [], first.message
    for layer, state in zip(layers, states, strict=True):
        mse, errors, mismatch = limit.steps.pop()
        is_direct = state.estimate is state.denoised
        if not is_direct:
            errors = state.estimate - x
            mse = mean(abs2(errors))
        noise = state.noisy.value - x
        assert state.divergence is not None and isinstance(layer, Layer)
        fields = abs2(noise), state.noisy.variance, state.divergence
        statistics = mse, *(mean(field.expand(x.shape)) for field in fields), mismatch
        rows.append(torch.stack([each.flatten() for each in statistics]))
        direct.append(layer.denoiser if is_direct and not (rotates or state.tuned) else None)
        if remembers:
            kept.append((errors, noise, -x if linear is None else linear.value - x))
        linear = state.message
    covariances = None
    if remembers:
        flats = (
            torch.stack([*map(signals.space.flat, each)], 1) for each in zip(*kept, strict=True)
        )
        covariances = torch.stack([flat @ flat.mT for flat in flats])
    mse, true, assumed, divergences, mismatches = torch.stack(rows, 1)
    return Evolution(
        signals,
        mse,
        true,
        assumed,
        divergences,
        mismatches,
        direct,
        [each[0] for each in kept],
        covariances,
    )


def _pose(
    net: Network, operator: Operator, matrix: StandIn, signals: Signals, truth: Truth
) -> Problem:
    z, noise = operator.product(signals.x), truth.noise_variance
    if truth.likelihood is None:
        y = z + noise**0.5 * next(matrix.axes)
    else:
        y = truth.likelihood.sample(z, seeded(0, "state evolution"), noise)
    return net._problem(y, operator, noise if net.noise_variance is None else None)
