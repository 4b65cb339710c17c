"""State evolution: each layer's error, from the layers' own half-steps on scalar stand-ins."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import torch

from unrolled_vamp.core.checks import check_finite, check_positive
from unrolled_vamp.core.errors import InputError, OutsideTheory
from unrolled_vamp.core.tensors import TensorLike, seeded, to_complex
from unrolled_vamp.layers.amp import AMPLayer
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.baselines.lasso import LassoVAMP
from unrolled_vamp.networks.generalized import GeneralizedVAMP
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.operators.random.ensembles import Ensemble, Spectrum
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.evolution.generalized import generalized_rows
from unrolled_vamp.theory.evolution.noise import Noise, noise_power
from unrolled_vamp.theory.evolution.prediction import Prediction, Run
from unrolled_vamp.theory.evolution.signals import Correlated, Integrated, Sampled, Signals
from unrolled_vamp.theory.evolution.stand_in import (
    StandIn,
    amp_shape,
    check_unaligned,
    condensed,
    has_complex_signals,
    vamp_spectrum,
)
from unrolled_vamp.theory.evolution.steps import LayerLaw, amp_laws, vamp_laws

MAX_CORRELATED_DEPTH = 200
_SAMPLED_ENTRIES = 2**18
_MAX_KEPT_ERRORS = 2**29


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
        likelihood: for generalized VAMP, the true one; by default the network's own.
        seed: of the samples that damping, covariances and given signals need.

    Raises:
        OutsideTheory: for a network or a matrix that the recursion would get wrong.

    >>> from unrolled_vamp import BernoulliGaussian, IIDGaussian
    >>> prior = BernoulliGaussian(density=0.1)
    >>> net = VAMP(None, prior, noise_variance=2e-5, depth=3)
    >>> state_evolution(net, prior, matrix=IIDGaussian(250, 500)).nmse_db.round().tolist()
    [-7.0, -13.0, -20.0]
    """
    if likelihood is not None and noise_variance is None:
        noise_variance = likelihood.noise_variance
    if not isinstance(net, GeneralizedVAMP):
        _check_layers(net)
    noise, matrix = resolve_problem(net, noise_variance, matrix)
    variance, device = noise_power(noise), next(net.parameters()).device
    is_complex |= net.is_complex or has_complex_signals(matrix)
    if isinstance(prior, Prior):
        prior = prior if prior.power().device == device else copy.deepcopy(prior).to(device)
        is_complex |= prior.is_complex
    if start is not None and not isinstance(net, VAMP):
        raise InputError("Only VAMP takes a start.")
    if isinstance(net, GeneralizedVAMP):
        return _generalized(net, prior, likelihood, variance, matrix, is_complex)
    if likelihood is not None:
        raise InputError("Only a GeneralizedVAMP takes a likelihood.")
    if start is not None:
        start = check_positive("start", start[0]), check_positive("start", start[1])
    if isinstance(net, VAMP):
        values, weights, ratio = condensed(vamp_spectrum(matrix))
        stand_in = StandIn(Spectrum(values.to(device), weights.to(device), ratio))
        modes = stand_in.columns
    else:
        modes, (ratio, mean_square) = 1, amp_shape(matrix)

    def run(signals: Signals) -> Run:
        if signals.memory is None and net.depth > MAX_CORRELATED_DEPTH:
            raise OutsideTheory(
                f"Damping, covariances and given signals correlate every pair of layers: the limit "
                f"is {MAX_CORRELATED_DEPTH} layers, and this network has {net.depth}."
            )
        if isinstance(net, VAMP):
            return Run(signals, list(vamp_laws(net, signals, variance, stand_in, start)))
        return Run(signals, list(amp_laws(net, signals, variance / mean_square, ratio)))

    if isinstance(prior, Prior) and is_separable(net):
        damped = any(layer.damping is not None for layer in net.layers)
        signals = Correlated(prior, is_complex, seed) if damped else Integrated(prior, is_complex)
        return Prediction(
            [run(signals)], lambda: run(Correlated(prior, is_complex, seed)), (net, prior)
        )
    chunks = _sampled(net, prior, matrix, modes, is_complex, seeded(seed, "state evolution"))
    return Prediction([run(signals) for signals in chunks])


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
    return noise, matrix if is_law else as_operator(matrix, net.solves)


def _generalized(
    net: GeneralizedVAMP,
    prior: Prior | TensorLike,
    likelihood: Likelihood | None,
    noise_variance: float,
    matrix: Any,
    is_complex: bool,
) -> Prediction:
    def refuse() -> Run:
        raise OutsideTheory("For generalized VAMP only the MSE and the variances are predicted.")

    if not isinstance(prior, Prior):
        raise OutsideTheory("Generalized VAMP's state evolution needs a prior, not signals.")
    rows = generalized_rows(net, prior, likelihood, noise_variance, matrix, is_complex)
    laws = [LayerLaw(mse, t, alpha, tau[None], mse[None], mse, None) for mse, tau, t, alpha in rows]
    return Prediction([Run(Integrated(prior, is_complex), laws)], refuse)


def _check_layers(net: Network) -> None:
    if isinstance(net, LassoVAMP):
        raise OutsideTheory("State evolution does not cover LassoVAMP; lasso_risk gives its limit.")
    for layer in net.layers:
        if type(layer).__name__ not in ("AMPLayer", "VAMPLayer", "ImageLayer"):
            raise OutsideTheory(
                f"State evolution does not cover layers of type {type(layer).__name__}."
            )
        if any(w.any() for name, w in layer.named_parameters() if "matrices." in name):
            raise OutsideTheory(
                "State evolution does not hold for this network: its learned matrices are no "
                "longer independent of the errors they act on."
            )
        if isinstance(layer, AMPLayer) and layer.gain is not None and float(layer.gain) != 1:
            raise OutsideTheory("State evolution does not hold for a learned gain on Aᴴ.")


def _sampled(
    net: Network,
    source: Prior | TensorLike,
    matrix: Any,
    modes: int,
    is_complex: bool,
    generator: torch.Generator | None,
) -> Iterator[Sampled]:
    """The signals in chunks of bounded size. Few or short ones meet several draws of the noise."""
    weight = next(net.parameters())
    shape = matrix.input_shape if isinstance(matrix, Operator) else None
    if isinstance(source, Prior):
        if isinstance(matrix, Spectrum):
            raise InputError(
                "This denoiser needs whole signals: pass them, or a matrix of their size."
            )
        shape = shape or (matrix.columns,)
        source = source.sample(
            (-(-_SAMPLED_ENTRIES // math.prod(shape)), *shape), generator, weight.dtype
        )
    x = check_finite("The true signals (or their prior)", source).to(weight.device)
    shape = shape or tuple(x.shape[-1:])
    if x.ndim == 0 or tuple(x.shape[-len(shape) :]) != shape or not x.any():
        raise InputError(
            f"prior must be a Prior, or signals whose shape ends in {shape} and that are not all "
            f"zero, but it has shape {tuple(x.shape)}."
        )
    x, size = (to_complex(x) if is_complex else x).reshape(-1, *shape), math.prod(shape)
    check_unaligned(matrix, x)
    draws = max(-(-256 // size), min(16, _SAMPLED_ENTRIES // x.numel()))
    if x.numel() * draws * net.depth > _MAX_KEPT_ERRORS:
        raise InputError(
            f"{len(x):,} signals through {net.depth} layers are over the limit of "
            f"{_MAX_KEPT_ERRORS:,} errors. Pass fewer signals."
        )
    for chunk in x.split(max(1, _SAMPLED_ENTRIES // (draws * max(size, modes)))):
        yield Sampled(chunk, draws, generator)
