"""State evolution: each layer's error, from the layers' own half-steps on scalar stand-ins."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_number, check_positive
from unrolled_vamp.core.errors import InputError, OutsideTheory
from unrolled_vamp.core.messages import Message, resolution
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.amp import AMPLayer
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.operators.ensembles import Ensemble, Spectrum
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.quadrature import noisy_nodes, squared_error
from unrolled_vamp.theory.stand_in import StandIn, amp_shape, vamp_spectrum


class Prediction(NamedTuple):
    """What state evolution predicts. Each field is a float64 tensor shaped (depth,)."""

    mse: Tensor
    """E|x̂ − x|² per entry."""
    nmse: Tensor
    """The MSE over E|x|²."""
    true_variances: Tensor
    """τ, the variance of r − x at the denoiser's input."""
    assumed_variances: Tensor
    """t, the variance that the denoiser is told."""
    divergences: Tensor
    """The denoiser's α."""

    @property
    def nmse_db(self) -> Tensor:
        """The NMSE in decibels."""
        return 10 * self.nmse.log10()


class Truth(NamedTuple):
    """The signal and the noise as they are, whatever the network assumes."""

    prior: Prior
    noise_variance: float
    is_complex: bool


def state_evolution(
    net: Network,
    prior: Prior,
    noise_variance: float | None = None,
    matrix: Any = None,
    *,
    start: tuple[float, float] | None = None,
    is_complex: bool = False,
) -> Prediction:
    """Predict each layer's error for large N, with no signal and no matrix product.

    The denoiser's input behaves as r = x + N(0, τ), so a layer's MSE is E|g(r, t) − x|², and the
    linear step maps that to the next τ. The result is differentiable in the network's weights.

    Args:
        net: an AMP or VAMP network, classical or trained.
        prior: the true distribution of x's entries.
        noise_variance: the true σ²; by default the one that the network assumes.
        matrix: an array, operator, ensemble or :class:`Spectrum`; by default the network's own.
        start: (t₁, τ₁), the assumed and the true variance, for VAMP started at the denoiser.
        is_complex: whether x is complex even though the matrix and the prior are real.

    Raises:
        OutsideTheory: for a network or a matrix that the recursion would get wrong.

    >>> from unrolled_vamp import BernoulliGaussian, IIDGaussian
    >>> prior = BernoulliGaussian(density=0.1)
    >>> net = VAMP(None, prior, noise_variance=2e-5, depth=3)
    >>> state_evolution(net, prior, matrix=IIDGaussian(250, 500)).nmse_db.round().tolist()
    [-7.0, -13.0, -20.0]
    """
    if not isinstance(prior, Prior):
        raise InputError(f"prior must be the signal's distribution, not a {type(prior).__name__}.")
    noise_variance = net.noise_variance if noise_variance is None else noise_variance
    matrix = net.operator if matrix is None else matrix
    if noise_variance is None or matrix is None:
        missing = "matrix" if matrix is None else "noise_variance"
        raise InputError(f"The network has no {missing} of its own, so state_evolution needs one.")
    _check_layers(net)
    if not isinstance(matrix, Spectrum | Ensemble):
        matrix = as_operator(matrix, net.solves)
    is_complex |= prior.is_complex or net.is_complex or getattr(matrix, "is_complex", False) is True
    device = next(net.parameters()).device
    if prior.power().device != device:
        prior = copy.deepcopy(prior).to(device)
    truth = Truth(prior, check_number("noise_variance", noise_variance, low=0), is_complex)
    if isinstance(net, VAMP):
        values, weights, ratio = vamp_spectrum(matrix)
        rows = _vamp(
            net, truth, StandIn(Spectrum(values.to(device), weights.to(device), ratio)), start
        )
    else:
        rows = _amp(net, truth, *amp_shape(matrix))
    mse, *rest = (torch.cat(column) for column in zip(*rows, strict=True))
    return Prediction(mse, mse / prior.power(), *rest)


def _check_layers(net: Network) -> None:
    for layer in net.layers:
        reason = None
        if type(layer) not in (AMPLayer, VAMPLayer):
            raise OutsideTheory(f"State evolution does not cover a {type(layer).__name__}.")
        assert isinstance(layer, AMPLayer | VAMPLayer)
        if not layer.denoiser.separable:
            reason = f"its denoiser ({type(layer.denoiser).__name__}) does not act entry by entry"
        elif layer.damping is not None and float(layer.damping) != 1:
            reason = "damping mixes the errors of successive layers"
        elif getattr(layer, "measure_variance", False):
            reason = "it measures its variances from the residual"
        elif any(w.any() for name, w in layer.named_parameters() if "matrices." in name):
            reason = "its learned matrices are no longer independent of the errors they act on"
        if reason:
            raise OutsideTheory(f"State evolution does not hold for this network: {reason}.")


def _amp(
    net: Network, truth: Truth, ratio: float, mean_square: float
) -> Iterator[tuple[Tensor, ...]]:
    power = mse = truth.prior.power().reshape(1)
    for layer in net.layers:
        assert isinstance(layer, AMPLayer)
        error = _resolvable(truth.noise_variance / mean_square + mse / ratio, power)
        assumed = layer.assumed(Message(error, error), power).variance
        nodes = noisy_nodes(truth.prior, error, layer.denoiser, assumed, truth.is_complex)
        denoised = layer.denoiser(nodes)
        posterior = truth.prior.posterior(nodes._replace(variance=error))
        mse = squared_error(denoised.value, posterior, nodes)
        yield mse, error, assumed, denoised.divergence


def _vamp(
    net: VAMP, truth: Truth, matrix: StandIn, start: tuple[float, float] | None
) -> Iterator[tuple[Tensor, ...]]:
    prior, noise = truth.prior, truth.noise_variance
    assumed_noise = noise if net.noise_variance is None else net.noise_variance
    power = prior.power() + noise * matrix.ratio / matrix.mean_square
    message = net.first_message(Message(torch.zeros_like(power), power), power)
    mean, variance = prior.moments()
    error = abs2(message.value - mean) + variance
    for index, layer in enumerate(net.layers):
        assert isinstance(layer, VAMPLayer)
        if index == 0 and start is not None:
            assumed, error = (power.new_full((1,), check_positive("start", v)) for v in start)
        else:
            noisy = layer.linear_half(*matrix.impulses(message.variance, assumed_noise, power))
            assumed = noisy.variance
            error = _resolvable(matrix.error_of(noisy.value, error, noise), power)
        nodes = noisy_nodes(prior, error, layer.denoiser, assumed, truth.is_complex)
        posterior = prior.posterior(nodes._replace(variance=error))
        denoised, message = layer.denoising_half(nodes, power)
        mse, input_error = squared_error(denoised.value, posterior, nodes), error
        error = squared_error(message.value, posterior, nodes)
        if layer.final is not None:
            impulse, measurement = matrix.impulses(message.variance, assumed_noise, power)
            mse = matrix.error_of(
                impulse.value + layer.final(impulse, measurement).step, error, noise
            )
        yield mse, input_error, assumed, denoised.divergence


def _resolvable(error: Tensor, power: Tensor) -> Tensor:
    return error.clamp(power * resolution(torch.float64), power * 1e100)
