"""One iteration of generalized VAMP."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Correction, Message, damp, extrinsic
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.layers.vamp import VAMPLayer, VAMPState
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.operators.base import Measurement
from unrolled_vamp.operators.matrices.matrix import Matrix


class GeneralizedState(NamedTuple):
    """As :class:`VAMPState`, with the next belief (p₁, v₁) about z = A x as ``output``."""

    estimate: Tensor
    noisy: Message
    divergence: Tensor
    message: Message
    output: Message


def output_power(measurement: Measurement, signal_power: Tensor) -> Tensor:
    """The mean square of A x for signals of this mean square, shaped as a variance of z."""
    operator = measurement.operator
    power = signal_power.flatten(-len(operator.input_shape))
    power = power * operator.energy(measurement.y) / operator.rows
    return power.reshape(*power.shape[:-1], *(1,) * len(operator.output_shape))


class GeneralizedVAMPLayer(nn.Module):
    """A likelihood's Onsager step, then a VAMP layer that takes its result for y and σ².

        (p₂, v₂) = extrinsic(E[z | y, z ~ N(p₁, v₁)]);    x₂ = LMMSE(r₂, t₂; p₂, v₂)
        (p₁, v₁) = extrinsic(A x₂);    (r₁, t₁), x₁ and (r₂, t₂) as in ``vamp``

    ``noise`` is a tunable factor on the likelihood's σ². The damping of ``vamp`` acts on both
    (r₂, t₂) and (p₁, v₁).

    >>> from unrolled_vamp import Gaussian, GeneralizedVAMP, Sign
    >>> net = GeneralizedVAMP(torch.eye(2), Gaussian(), Sign())
    >>> measurement = net.measure(torch.tensor([1.0, -1.0]))
    >>> layer = GeneralizedVAMPLayer(Sign(), VAMPLayer(Gaussian()))
    >>> layer(net.start(measurement), measurement).estimate  # ±√(2/π)
    tensor([ 0.7979, -0.7979])
    """

    def __init__(
        self, likelihood: Likelihood, vamp: VAMPLayer, noise: Tunable | None = None
    ) -> None:
        super().__init__()
        self.likelihood, self.vamp = likelihood, vamp
        self.noise = Tunable(1.0) if noise is None else noise

    @property
    def denoiser(self) -> Denoiser:
        """The denoiser of x."""
        return self.vamp.denoiser

    def output_half(self, output: Message, y: Tensor, noise: Tensor, power: Tensor) -> Message:
        """From (p₁, v₁) to (p₂, v₂), for the likelihood's σ² and z's mean square."""
        restated = self.likelihood(y, output, noise * self.noise.like(y))
        return self.vamp.bounds.clip_variance(restated, power)

    def linear_half(
        self, message: Message, restated: Message, measurement: Measurement
    ) -> tuple[Message, Message]:
        """From (r₂, t₂) and (p₂, v₂) to (r₁, t₁) and (p₁, v₁)."""
        operator, p = measurement.operator, restated.value
        if isinstance(operator, Matrix):
            prepared = operator.observe(measurement.prepared, p)
        else:
            prepared = operator.prepare(p)
        noise = restated.variance.flatten(-len(operator.output_shape))
        linear = self.vamp.lmmse(
            message, Measurement(operator, p, prepared, noise, measurement.power)
        )
        explained = linear.complement.flatten(-len(operator.input_shape)).mean(-1)
        share = explained.reshape(restated.variance.shape) * (operator.columns / operator.rows)
        rest = (1 - share).clamp_min(128 * torch.finfo(share.dtype).eps)
        step = operator.product(message.value + linear.step) - p
        output = extrinsic(Correction(step, share, rest), restated)
        clip = self.vamp.bounds.clip_variance
        return (
            clip(extrinsic(linear, message), measurement.power),
            clip(output, output_power(measurement, measurement.power)),
        )

    def forward(self, state: GeneralizedState, measurement: Measurement) -> GeneralizedState:
        power = output_power(measurement, measurement.power)
        noise = measurement.noise_variance.reshape(power.shape)
        restated = self.output_half(state.output, measurement.y, noise, power)
        noisy, output = self.linear_half(state.message, restated, measurement)
        denoised, message = self.vamp.denoising_half(noisy, measurement.power)
        if self.vamp.damping is not None:
            weight = self.vamp.damping.like(measurement.y)
            message = damp(message, state.message, weight)
            output = damp(output, state.output, weight)
        return GeneralizedState(denoised.value, noisy, denoised.divergence, message, output)

    def clipped(self, state: GeneralizedState, measurement: Measurement) -> Tensor:
        """Where a guard acted on the messages about x."""
        return self.vamp.clipped(VAMPState(*state[:4]), measurement)
