"""State evolution: checks a call, and chooses the runs of the layers that predict their errors."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite, check_positive
from unrolled_vamp.core.chunks import chunk_size
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError, OutsideTheory
from unrolled_vamp.core.tensors import TensorLike, decibels, seeded, to_complex
from unrolled_vamp.layers.base import has_moved
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.operators.matrices.balanced import Balanced
from unrolled_vamp.operators.random.ensembles import Ensemble, Spectrum, marchenko_pastur
from unrolled_vamp.operators.random.lazy import LazyHaar
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.evolution.blocks import BlockPrediction, covered_prior
from unrolled_vamp.theory.evolution.driver import (
    SAMPLED_NODES,
    Evolution,
    TrueProblem,
    axes_needed,
    evolve,
    simulate_exact,
)
from unrolled_vamp.theory.evolution.matrices import (
    has_complex_signals,
    matrix_law,
    mean_square,
    variance_profile,
)
from unrolled_vamp.theory.evolution.noise import Noise, noise_power
from unrolled_vamp.theory.evolution.prediction import Prediction
from unrolled_vamp.theory.evolution.signals import (
    PARTICLES,
    Signals,
    affordable_particles,
    prior_samples,
    stratified_signals,
)
from unrolled_vamp.theory.evolution.verification import check_by_simulation, signals_to_simulate

_MAX_KEPT_ERRORS = 2**29  # A prediction stores every layer's errors, and so many take 4 GiB.
# A wrong divergence is tested on at most this many signals, each with at least this many particles.
_CHECKED_SIGNALS, _CHECKED_PARTICLES = 8, 2**13


def state_evolution(
    net: Network,
    prior: Prior | TensorLike,
    noise_variance: Noise | None = None,
    matrix: Any = None,
    *,
    start: tuple[float, float] | None = None,
    is_complex: bool = False,
    likelihood: Likelihood | None = None,
    seed: int = 0,
) -> Prediction:
    """Predict each layer's error for large N, from the singular values of the matrix.

    The denoiser's input behaves as r = x + N(0, τ), so a layer's MSE is E|g(r, t) − x|², and the
    linear step maps that to the next τ. The result is differentiable in the network's weights.

    Where AMP gives each entry a variance, each block of like columns has its own τ, and the result
    also has ``entry_mse``, shaped (depth, N).

    A given matrix may not act as a random one, so the prediction is checked by a short simulation
    on it. An ensemble or a :class:`Spectrum` needs none, and under Gaussian noise neither does an
    ``isotropic`` operator. A network that has passed is not checked again on the same problem, so
    a training loop pays for it once.

    The prediction is for exact solves. Under an ill-conditioned :class:`IterativeOperator` with no
    ``tolerance``, a VAMP of over 15 layers starts with short ones, and only its last layers agree.

    Args:
        net: an AMP or VAMP network, classical or trained.
        prior: the true distribution of x's entries, or true signals shaped (count, N). Signals
            serve any denoiser; each gets a recursion of its own, and the results are averaged.
        noise_variance: the true σ², or the noise's distribution; by default the network's σ².
        matrix: an array, operator, ensemble or :class:`Spectrum`; by default the network's own.
        start: (t₁, τ₁), the assumed and the true variance, for VAMP started at the denoiser.
        is_complex: whether x is complex even though the matrix and the prior are real.
        likelihood: the true one; by default the network's own.
        seed: the seed of the samples that damping, covariances and given signals need.

    Raises:
        OutsideTheory: for a network or a matrix that the recursion would get wrong.

    >>> from unrolled_vamp import VAMP, BernoulliGaussian, IIDGaussian
    >>> prior = BernoulliGaussian(density=0.1)
    >>> net = VAMP(None, prior, noise_variance=2e-5, depth=3)
    >>> state_evolution(net, prior, matrix=IIDGaussian(250, 500)).nmse_db.round().tolist()
    [-7.0, -13.0, -20.0]
    """
    if likelihood is not None and noise_variance is None:
        noise_variance = likelihood.noise_variance
    noise, matrix = resolve_problem(net, noise_variance, matrix)
    like = next(net.parameters()).new_empty(0)
    is_complex |= net.is_complex or has_complex_signals(matrix)
    if isinstance(prior, Prior):
        prior = (
            prior if prior.power().device == like.device else copy.deepcopy(prior).to(like.device)
        )
        is_complex |= prior.is_complex
    like = to_complex(like) if is_complex else like
    generator = functools.partial(seeded, seed, "state evolution")
    if net.is_exact and start is None and likelihood is None:
        x = _true_signals(prior, matrix, like, generator()).flatten(0, 1)[None]
        return Prediction([simulate_exact(net, x, noise, matrix, generator())], method="simulation")
    net = net.untuned()
    truth = _true_problem(net, matrix, noise_power(noise), likelihood, start)
    prediction: Prediction
    if truth.squares is not None:
        prior = covered_prior(net, prior, truth.squares)
        prediction = BlockPrediction(net, prior, matrix, truth.noise_variance, is_complex)
    elif (
        isinstance(prior, Prior) and prior.separable and is_separable(net) and truth.scales is None
    ):
        prediction = _predict_by_quadrature(net, prior, truth, is_complex, generator)
    else:  # The denoiser needs whole signals, and every expectation is a mean over them.
        x, source = _true_signals(prior, matrix, like, generator()), generator()
        runs = [evolve(net, Signals(chunk, source), truth, True) for chunk in _chunks(x, net.depth)]
        _check_divergence(net, truth, runs, lambda: Signals(_a_few(x), generator()))
        prediction, prior = Prediction(runs), prior if isinstance(prior, Prior) else x[0]
    if isinstance(matrix, Operator) and not _is_known_to_mix(matrix, truth):
        signals = signals_to_simulate(prior, matrix, like)
        check_by_simulation(net, matrix, signals, noise_power(noise), truth, prediction.signal_mse)
    return prediction


def _is_known_to_mix(matrix: Operator, truth: TrueProblem) -> bool:
    """Whether no check is needed. A likelihood needs a random U too, and `isotropic` is about V."""
    is_random = matrix.isotropic and truth.squares is None  # Blocks need independent entries.
    return is_random and (truth.likelihood is None or isinstance(matrix, LazyHaar))


def _predict_by_quadrature(
    net: Network,
    prior: Prior,
    truth: TrueProblem,
    is_complex: bool,
    generator: Callable[[], torch.Generator | None],
) -> Prediction:
    """The prediction for independent entries and denoisers that act entry by entry."""

    def particles(size: int, quadrature_prior: Prior | None = prior) -> Signals:
        x, _, weights = prior_samples(prior, is_complex, size=size)
        return Signals(x.detach()[None, None], generator(), quadrature_prior, weights.detach())

    correlated = any(layer.mixes_layers for layer in net.layers)
    correlated |= bool(net.likelihood and net.likelihood.needs_start)
    size = affordable_particles(axes_needed(net, truth, True)) if net.likelihood else PARTICLES
    # In an uncorrelated run the particles only carry variances that quadrature has found exactly,
    # so a handful is enough.
    runs = [evolve(net, particles(size if correlated else 16), truth, correlated)]
    _check_divergence(net, truth, runs, lambda: particles(size, None))
    return Prediction(runs, lambda: evolve(net, particles(size), truth, True), (net, prior))


def is_separable(net: Network) -> bool:
    """Whether every layer's denoiser acts entry by entry."""
    return all(layer.get_submodule("denoiser").separable for layer in net.layers)


def resolve_problem(net: Network, noise: Noise | None, matrix: Any) -> tuple[Noise, Any]:
    """The given noise and matrix, or else the network's own. An array becomes an operator."""
    noise = net.noise_variance if noise is None else noise
    matrix = net.operator if matrix is None else matrix
    if noise is None or matrix is None:
        missing = "matrix" if matrix is None else "noise_variance"
        raise InputError(f"The network has no {missing} of its own, so a prediction needs one.")
    is_law = isinstance(matrix, Spectrum | Ensemble)
    return noise, matrix if is_law else net.adapt(as_operator(matrix, net.solves))


def _true_problem(
    net: Network,
    matrix: Any,
    noise: float,
    likelihood: Likelihood | None,
    start: tuple[float, float] | None,
) -> TrueProblem:
    """The true problem, after checks that state evolution covers it and the network."""
    if reason := net.outside_theory(matrix):
        raise OutsideTheory(f"State evolution does not cover this network: {reason}.")
    if likelihood is not None and net.likelihood is None:
        raise InputError("Only a network with a likelihood, such as GeneralizedVAMP, takes one.")
    if likelihood is None and has_moved(net.likelihood):
        raise InputError(
            "This network has learned its likelihood. Pass the true one as likelihood."
        )
    if start is not None:
        start = check_positive("start", start[0]), check_positive("start", start[1])
    likelihood = likelihood or net.likelihood
    if likelihood and isinstance(matrix, Operator) and matrix.equations > matrix.rows:
        raise OutsideTheory(
            "Under a likelihood, state evolution does not cover real x with complex y."
        )
    if (squares := variance_profile(net, matrix)) and not (matrix.batch_shape or start):
        return TrueProblem(marchenko_pastur(1.0, 2), noise, squares=squares)
    spectrum = matrix_law(matrix, net.solves)
    if not net.solves:  # AMP scales A to unit columns, and y with it.
        energy = mean_square(spectrum)
        spectrum = spectrum._replace(singular_values=spectrum.singular_values / energy**0.5)
        noise /= energy
    scales = matrix.scales.value.double() if isinstance(matrix, Balanced) else None
    return TrueProblem(spectrum, noise, likelihood, scales, start)


@torch.no_grad()
def _check_divergence(
    net: Network, truth: TrueProblem, runs: list[Evolution], signals: Callable[[], Signals]
) -> None:
    """Refuse a network whose Onsager coefficients are so wrong that its error moves by over 1 dB.

    Stein's identity gives each denoiser's true divergence. If the coefficients in the ``runs``
    differ from it by more than sampling explains, the network runs twice more on new ``signals``:
    once as the theory idealizes it, and once with the effect of the wrong coefficients.
    """
    mismatches = torch.cat([run.mismatches for run in runs], 1)
    x, by_quadrature = runs[0].signals.x, runs[0].signals.prior is not None
    chance = 0 if by_quadrature else (x.shape[1] / x.numel()) ** 0.5
    bias, scatter = mismatches.mean(1).abs().max(), mismatches.square().mean(1).sqrt().max()
    # The two margins only decide whether the extra runs are worth their cost.
    if bias <= 0.002 + chance / mismatches.shape[1] ** 0.5 and scatter <= 0.01 + chance:
        return
    ideal, real = (evolve(net, signals(), truth, True, is_ideal) for is_ideal in (True, False))
    floor = 1e-10 * ideal.signals.power.mean()
    gaps = decibels((real.mse.mean(1) + floor) / (ideal.mse.mean(1) + floor)).abs()
    if not (gaps <= 1).all():
        raise OutsideTheory(
            f"State evolution does not hold for this network: its Onsager coefficient is off the "
            f"denoiser's true divergence by up to {scatter:.2g}, which moves the error by over "
            f"1 dB from layer {int((~(gaps <= 1)).nonzero()[0]) + 1}. The denoiser jumps (it must "
            "be continuous and Lipschitz), claims a wrong divergence, or has one that bounds clip."
        )


def _true_signals(
    source: Prior | TensorLike, matrix: Any, like: Tensor, generator: torch.Generator | None
) -> Tensor:
    """The true x, shaped (draws, count, *shape): the given signals, or draws from the prior."""
    shape = matrix.input_shape if isinstance(matrix, Operator) else None
    if isinstance(source, Prior):
        if isinstance(matrix, Spectrum):
            raise InputError(
                "This denoiser needs whole signals: pass them, or a matrix of their size."
            )
        return stratified_signals(source, shape or (matrix.columns,), like, generator)
    if isinstance(source, Denoiser):
        raise InputError(
            f"A {type(source).__name__} cannot draw signals. Pass true ones, shaped (count, N), "
            "that it was not trained on."
        )
    x = check_finite("The true signals (or their prior)", source).to(like.device)
    shape = shape or tuple(x.shape[-1:])
    if x.ndim == 0 or tuple(x.shape[-len(shape) :]) != shape or not x.any():
        raise InputError(
            f"prior must be a Prior, or signals whose shape ends in {shape} and that are not "
            f"all zero, but it has shape {tuple(x.shape)}."
        )
    return (to_complex(x) if like.is_complex() else x).reshape(1, -1, *shape)


def _a_few(x: Tensor) -> Tensor:
    """An evenly spaced subset of the signals, each repeated until it has enough particles."""
    few = x[:, :: math.ceil(x.numel() / max(PARTICLES // 2, x[:, 0].numel()))]
    few = few[:, :: math.ceil(few.shape[1] / _CHECKED_SIGNALS)]
    return few.repeat(math.ceil(_CHECKED_PARTICLES / few[:, 0].numel()), *(1,) * (x.ndim - 1))


def _chunks(x: Tensor, depth: int) -> Iterator[Tensor]:
    """The signals in chunks of bounded size, each repeated for several draws of the noise."""
    size = x[:, 0].numel()
    # Each new Gaussian is made orthogonal to all earlier ones, which distorts it among few
    # particles. So a signal gets at least 8 particles for each layer, and 2048 if memory allows.
    # A small set of signals gets up to 16 draws, to average out the noise. All these numbers were
    # chosen by experiment.
    wanted = min(math.ceil(2048 / size), 2**23 // x.numel())
    draws = max(math.ceil(max(256, 8 * depth) / size), wanted, min(16, 2 * PARTICLES // x.numel()))
    if x.numel() * draws * depth > _MAX_KEPT_ERRORS:
        raise InputError(
            f"{x.shape[1]:,} signals through {depth} layers are over the limit of "
            f"{_MAX_KEPT_ERRORS:,} errors. Pass fewer signals."
        )
    # The chunks set the order of the random draws, so they have the CPU's size on any device.
    for chunk in x.split(chunk_size(2 * max(draws * size, SAMPLED_NODES * (depth + 5))), 1):
        yield chunk.repeat(draws, *(1,) * (x.ndim - 1))
