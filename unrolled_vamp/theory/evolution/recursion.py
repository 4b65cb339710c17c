"""State evolution: each layer's error, from the layers themselves on scalar stand-ins."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite, check_positive
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError, OutsideTheory
from unrolled_vamp.core.tensors import TensorLike, decibels, seeded, to_complex
from unrolled_vamp.layers.base import has_moved
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.operators.matrices.balanced import Balanced
from unrolled_vamp.operators.random.ensembles import Ensemble, Spectrum
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.evolution.driver import Evolution, Truth, axes_needed, evolve
from unrolled_vamp.theory.evolution.matrices import condensed, has_complex_signals, matrix_law
from unrolled_vamp.theory.evolution.noise import Noise, noise_power
from unrolled_vamp.theory.evolution.prediction import Prediction
from unrolled_vamp.theory.evolution.signals import (
    PARTICLES,
    Signals,
    affordable,
    population,
    prior_samples,
)
from unrolled_vamp.theory.evolution.simulation import simulate

MAX_CORRELATED_DEPTH = 200
_MAX_KEPT_ERRORS = 2**29
_NODES = 64  # of a spectrum, where sampling limits the accuracy anyway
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
    """Predict each layer's error for large N, with no signal and no matrix product.

    The denoiser's input behaves as r = x + N(0, τ), so a layer's MSE is E|g(r, t) − x|², and the
    linear step maps that to the next τ. The result is differentiable in the network's weights.

    Args:
        net: an AMP or VAMP network, classical or trained.
        prior: the true distribution of x's entries, or true signals shaped (count, N). Signals
            serve any denoiser; each gets a recursion of its own, and the results are averaged.
        noise_variance: the true σ², or the noise's distribution; by default the network's σ².
        matrix: an array, operator, ensemble or :class:`Spectrum`; by default the network's own.
        start: (t₁, τ₁), the assumed and the true variance, for VAMP started at the denoiser.
        is_complex: whether x is complex even though the matrix and the prior are real.
        likelihood: the true one; by default the network's own.
        seed: of the samples that damping, covariances and given signals need.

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

    def generator() -> torch.Generator | None:
        return seeded(seed, "state evolution")

    if net.is_exact and start is None and likelihood is None:
        x = _true_signals(prior, matrix, like, generator()).flatten(0, 1)[None]
        return Prediction([simulate(net, x, noise, matrix, generator())], method="simulation")
    truth = _truth(net, matrix, noise_power(noise), likelihood, start)

    def run(signals: Signals, remembers: bool = True, ideal: bool = True) -> Evolution:
        if not remembers:
            return evolve(net, signals, truth, remembers)
        if net.depth > MAX_CORRELATED_DEPTH:
            raise OutsideTheory(
                f"Damping, covariances and given signals correlate every pair of layers: the limit "
                f"is {MAX_CORRELATED_DEPTH} layers, and this network has {net.depth}."
            )
        nodes = _NODES if signals.prior is None else 4 * _NODES
        coarse = truth._replace(spectrum=condensed(truth.spectrum, nodes)) if net.solves else truth
        return evolve(net, signals, coarse, remembers, ideal)

    if isinstance(prior, Prior) and prior.separable and is_separable(net) and truth.scales is None:

        def particles(size: int = PARTICLES, exact: bool = True, prior: Prior = prior) -> Signals:
            x, _, weights = prior_samples(prior, is_complex, size=size)
            return Signals(
                x.detach()[None, None], generator(), prior if exact else None, weights.detach()
            )

        remembers = any(layer.mixes_layers for layer in net.layers)
        remembers |= bool(net.likelihood and net.likelihood.needs_start)
        size = affordable(axes_needed(net, truth, True)) if net.likelihood else PARTICLES
        runs = [run(particles(size if remembers else 16), remembers)]
        _check_divergence(runs, lambda ideal: run(particles(size, exact=False), ideal=ideal))
        return Prediction(runs, lambda: run(particles(size)), (net, prior))
    x = _true_signals(prior, matrix, like, generator())
    # A learned prior's own start and rule allow for the modes that its signals favour.
    if isinstance(matrix, Operator) and not getattr(net.denoiser, "has_start", False):
        matrix.check_unaligned(x.flatten(0, 1))
    draws = generator()
    runs = [run(Signals(chunk, draws)) for chunk in _chunks(x, net.depth)]
    few = x[:, :: math.ceil(x.numel() / max(PARTICLES // 2, x[:, 0].numel()))]
    few = few[:, :: math.ceil(few.shape[1] / _CHECKED_SIGNALS)]
    few = few.repeat(math.ceil(_CHECKED_PARTICLES / few[:, 0].numel()), *(1,) * (x.ndim - 1))
    _check_divergence(runs, lambda ideal: run(Signals(few, generator()), ideal=ideal))
    return Prediction(runs)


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


def _truth(
    net: Network,
    matrix: Any,
    noise: float,
    likelihood: Likelihood | None,
    start: tuple[float, float] | None,
) -> Truth:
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
    spectrum = matrix_law(matrix, net.solves, rows_too=likelihood is not None)
    if not net.solves:  # AMP scales A to unit columns.
        mean_square = float(spectrum.weights @ spectrum.singular_values.square())
        spectrum = spectrum._replace(singular_values=spectrum.singular_values / mean_square**0.5)
        noise /= mean_square
    scales = matrix.scales.value.double() if isinstance(matrix, Balanced) else None
    return Truth(spectrum, noise, likelihood, scales, start)


@torch.no_grad()
def _check_divergence(runs: list[Evolution], rerun: Callable[[bool], Evolution]) -> None:
    """Stein's identity gives each denoiser's true α. Where it differs, see what that does."""
    mismatches = torch.cat([run.mismatches for run in runs], 1)
    x, is_exact = runs[0].signals.x, runs[0].signals.prior is not None
    chance = 0 if is_exact else (x.shape[1] / x.numel()) ** 0.5
    shared, each = mismatches.mean(1).abs().max(), mismatches.square().mean(1).sqrt().max()
    if shared <= 0.002 + chance / mismatches.shape[1] ** 0.5 and each <= 0.01 + chance:
        return
    ideal, real = (rerun(is_ideal) for is_ideal in (True, False))
    floor = 1e-10 * ideal.signals.power.mean()
    gaps = decibels((real.mse.mean(1) + floor) / (ideal.mse.mean(1) + floor)).abs()
    if not (gaps <= 1).all():
        raise OutsideTheory(
            f"State evolution does not hold for this network: its Onsager coefficient is off the "
            f"denoiser's true divergence by up to {each:.2g}, which moves the error by over 1 dB "
            f"from layer {int((~(gaps <= 1)).nonzero()[0]) + 1}. The denoiser jumps (it must be "
            "continuous and Lipschitz), claims a wrong divergence, or has one that bounds clip."
        )


def _true_signals(
    source: Prior | TensorLike, matrix: Any, like: Tensor, generator: torch.Generator | None
) -> Tensor:
    """(draws, count, *shape): given signals, or one population that is drawn from the prior."""
    shape = matrix.input_shape if isinstance(matrix, Operator) else None
    if isinstance(source, Prior):
        if isinstance(matrix, Spectrum):
            raise InputError(
                "This denoiser needs whole signals: pass them, or a matrix of their size."
            )
        x = population(source, shape or (matrix.columns,), like, generator)
    elif isinstance(source, Denoiser):
        raise InputError(
            f"A {type(source).__name__} cannot draw signals. Pass true ones, shaped (count, N), "
            "that it was not trained on."
        )
    else:
        x = check_finite("The true signals (or their prior)", source).to(like.device)
        shape = shape or tuple(x.shape[-1:])
        if x.ndim == 0 or tuple(x.shape[-len(shape) :]) != shape or not x.any():
            raise InputError(
                f"prior must be a Prior, or signals whose shape ends in {shape} and that are not "
                f"all zero, but it has shape {tuple(x.shape)}."
            )
        x = (to_complex(x) if like.is_complex() else x).reshape(1, -1, *shape)
    return x


def _chunks(x: Tensor, depth: int) -> Iterator[Tensor]:
    """The signals in chunks of bounded size. Few or short ones meet several draws of the noise."""
    size = x[:, 0].numel()
    # Among few particles, a Gaussian that is orthogonal to all earlier ones is too mild.
    wanted = min(math.ceil(2048 / size), 2**23 // x.numel())
    draws = max(math.ceil(max(256, 8 * depth) / size), wanted, min(16, 2 * PARTICLES // x.numel()))
    if x.numel() * draws * depth > _MAX_KEPT_ERRORS:
        raise InputError(
            f"{x.shape[1]:,} signals through {depth} layers are over the limit of "
            f"{_MAX_KEPT_ERRORS:,} errors. Pass fewer signals."
        )
    for chunk in x.split(max(1, 2 * PARTICLES // max(draws * size, _NODES * (depth + 5))), 1):
        yield chunk.repeat(draws, *(1,) * (x.ndim - 1))
