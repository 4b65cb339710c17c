"""One VAMP iteration."""

from typing import NamedTuple

from torch import Tensor, nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Bounds, Estimate, Message, damp, extrinsic
from unrolled_vamp.core.tensors import spare
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.layers.lmmse import LMMSEStage
from unrolled_vamp.operators.base import Measurement


class VAMPState(NamedTuple):
    """What a VAMP layer leaves: x₁, the (r₁, t₁) that gave it, α₁ unclipped, and the next (r₂, t₂).

    ``message`` is None at a start at the denoiser.
    """

    estimate: Tensor
    noisy: Message
    divergence: Tensor
    message: Message | None


class VAMPLayer(nn.Module):
    """One VAMP iteration: an LMMSE stage, then a denoiser, each with its Onsager correction.

        (r₁, t₁) = extrinsic(LMMSE(r₂, t₂));    x₁ = g(r₁, t₁);    (r₂, t₂) = extrinsic(x₁)

    ``damping`` is the weight of the new (r₂, √t₂). With ``measure_variance``, t₂ is read off the
    residual y − A r₂. With a ``final`` stage, the estimate is that stage's answer to the new r₂.

    >>> import torch
    >>> from unrolled_vamp import VAMP, Gaussian
    >>> net = VAMP(torch.eye(2), Gaussian(), 1.0)
    >>> measurement = net.measure(torch.tensor([2.0, 4.0]))
    >>> VAMPLayer(Gaussian())(net.start(measurement), measurement).estimate
    tensor([1., 2.])
    """

    def __init__(
        self,
        denoiser: Denoiser,
        lmmse: LMMSEStage | None = None,
        damping: Tunable | None = None,
        bounds: Bounds | None = None,
        measure_variance: bool = False,
        final: LMMSEStage | None = None,
    ) -> None:
        super().__init__()
        self.lmmse = LMMSEStage() if lmmse is None else lmmse
        self.denoiser = denoiser
        self.damping = damping
        self.bounds = Bounds() if bounds is None else bounds
        self.measure_variance = measure_variance
        self.final = final

    def linear_half(self, message: Message, measurement: Measurement) -> Message:
        """From (r₂, t₂) to (r₁, t₁)."""
        linear = self.lmmse(message, measurement)
        noisy = extrinsic(linear, message, out=spare(linear.step, message.value, linear.complement))
        return self.bounds.clip_variance(noisy, measurement.power)

    def denoising_half(self, noisy: Message, power: Tensor) -> tuple[Estimate, Message]:
        """From (r₁, t₁) to x₁ and the undamped (r₂, t₂)."""
        denoised = self.denoiser(noisy)
        message = extrinsic(self.bounds.clip_divergence(denoised), noisy)
        return denoised, self.bounds.clip_variance(message, power)

    def forward(self, state: VAMPState, measurement: Measurement) -> VAMPState:
        previous = state.message
        noisy = state.noisy if previous is None else self.linear_half(previous, measurement)
        denoised, message = self.denoising_half(noisy, measurement.power)
        if self.damping is not None and previous is not None:
            message = damp(message, previous, self.damping.like(noisy.value))
        if self.measure_variance:
            measured = measurement.operator.error_variance(message, measurement)
            message = message._replace(variance=measured)
            message = self.bounds.clip_variance(message, measurement.power)
        estimate = denoised.value
        if self.final is not None:
            estimate = message.value + self.final(message, measurement).step
        return VAMPState(estimate, noisy, denoised.divergence, message)

    def clipped(self, state: VAMPState, measurement: Measurement) -> Tensor:
        """Where a guard or a bound acted in the step that left this state, shaped as a variance."""
        variance, alpha = state.noisy.variance, state.divergence
        kept = self.bounds.clip_divergence(Estimate(state.estimate, alpha)).divergence
        low, high = self.bounds.variance_limits(measurement.power)
        passed_on = variance * kept / (1 - kept)
        outside = (variance <= low) | (variance >= high) | (passed_on < low) | (passed_on > high)
        return outside | (kept != alpha)
