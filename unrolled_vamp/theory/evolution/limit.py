"""The denoising step in the limit of large N, where Stein's identity holds exactly."""

from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Message, Posterior, resolution
from unrolled_vamp.core.tensors import abs2, to_double, to_precision
from unrolled_vamp.layers.base import Layer, State
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.theory.evolution.quadrature import noisy_nodes
from unrolled_vamp.theory.evolution.rotation import root
from unrolled_vamp.theory.evolution.signals import Signals
from unrolled_vamp.theory.evolution.stand_in import StandIn


class DenoisingStatistics(NamedTuple):
    """What :class:`LimitDenoising` records in the state about one step."""

    mse: Tensor
    errors: Tensor
    """x₁ − x at the particles."""
    mismatch: Tensor
    """The layer's Onsager coefficient minus the denoiser's true divergence."""


class LimitDenoising:
    """Replaces ``layer.denoise``, and removes the sampling error from what the step passes on.

    The denoiser's input is r = (1 + b) x + N(0, τ), where the bias b is 0 unless the network's
    likelihood is not the true one. After the Onsager correction, the error of its output x₁ is

        e = (x₁ − x) − α (r − x).

    For large N, e is uncorrelated with every Gaussian that the matrix has produced. Among finitely
    many particles that holds only roughly. So this step computes E|e|² and E[e x*], and replaces e
    by a vector that has exactly these moments and is exactly uncorrelated with the Gaussians.

    Args:
        scales: the columns' lengths under a balanced matrix, which weight every inner product.
        correlated: whether the run keeps the correlations between layers. If not, the matrix is
            redrawn after each step.
        ideal: False leaves e as it is. The run is then a simulation, which shows what a wrong α
            does to the error.
    """

    def __init__(
        self,
        signals: Signals,
        matrix: StandIn,
        scales: Tensor | float,
        correlated: bool,
        ideal: bool,
    ) -> None:
        self.signals, self.matrix, self.scales = signals, matrix, scales
        self.correlated, self.ideal = correlated, ideal

    def __call__(self, layer: Layer, noisy: Message, state: State, problem: Problem) -> State:
        signals, x, weights = self.signals, self.signals.x, self.scales**2
        r, groups = noisy.value.expand(x.shape), signals.groups
        value, assumed = (to_precision(field, signals.like) for field in (r, noisy.variance))
        new = layer.denoise(Message(value, assumed, groups), state, problem)
        errors = to_double(new.denoised) - x

        # Fit the input's law, r = (1 + b) x + N(0, τ).
        power = groups.mean(weights * abs2(x)).clamp_min(1e-300)
        bias = groups.mean(weights * _inner(r - x, x)) / power
        variance = groups.mean(weights * abs2(r - x - bias * x))
        variance = variance.clamp(power * resolution(power.dtype), power * 1e100)

        # Expectations run over some inputs r, and over x given each r. At a particle x is known.
        # With a prior, quadrature nodes replace the particles, which also makes α exact.
        inputs, (mean, spread) = Message(r, assumed, groups), Posterior(x, torch.zeros_like(power))
        if signals.prior is not None:
            inputs, (mean, spread) = self._quadrature(layer, noisy.variance, 1 + bias, variance)
            new = layer.denoise(inputs, state, problem)
        assert new.divergence is not None
        # A denoiser of whole vectors gives each draw a divergence, but the draws are one signal.
        pooled = new.divergence.mean(0, True) if new.divergence.ndim == x.ndim else new.divergence
        new = new._replace(divergence=pooled.double())
        alpha, average = layer.onsager(new), inputs.groups.mean
        assert alpha is not None
        output_error, input_error = to_double(new.denoised) - mean, inputs.value - mean
        mse = average(abs2(output_error) + spread)
        # By Stein's identity, the true divergence is the slope of the output on the input's noise.
        covariance = _inner(output_error, input_error - bias * mean) + (1 + bias) * spread
        mismatch = groups.mean(alpha.expand(x.shape)) - average(weights * covariance) / variance
        # The slope is rounding error once the signal is recovered exactly, and then does no harm.
        mismatch = mismatch.detach() * (variance > 1e-11 * power)
        scaled_errors = errors * root(mse) / root(groups.mean(abs2(errors)))
        new = new.keeping(DenoisingStatistics(mse, scaled_errors, mismatch))

        if self.ideal:
            e = output_error - alpha * input_error
            square = average(weights * (abs2(e) + (1 - alpha).square() * spread))
            along_x = average(weights * (_inner(e, mean) - (1 - alpha) * spread))
            # An uncorrelated run has so few particles that all may miss where the denoiser is
            # nonlinear. Any direction serves it, so it takes a random one.
            sample = errors - alpha * (r - x) if self.correlated else signals.gaussian()
            direction = self.matrix.right.uncorrelated(sample * self.scales) / self.scales
            e = along_x / power * x + root(square - along_x.square() / power) * direction
            errors = e + alpha * (r - x)
        if not self.correlated:
            self.matrix.forget()
        denoised = x + errors
        return new._replace(estimate=denoised, denoised=denoised, noisy=noisy)

    def _quadrature(
        self, layer: Layer, assumed: Tensor, gain: Tensor, variance: Tensor
    ) -> tuple[Message, Posterior]:
        """Nodes for r = ``gain`` x + N(0, ``variance``), and the true posterior of x at each."""
        prior, is_complex = self.signals.prior, self.signals.x.is_complex()
        assert prior is not None
        gain = gain.clamp_min(1e-6).reshape(1)
        variance = variance.reshape(1) / gain.square()
        nodes = noisy_nodes(prior, variance, layer.denoiser, assumed.reshape(1), is_complex, gain)
        inputs = Message(gain * nodes.value[None, None], assumed, nodes.groups)
        return inputs, prior.posterior(nodes._replace(variance=variance))


def _inner(a: Tensor, b: Tensor) -> Tensor:
    return (a * b.conj()).real
