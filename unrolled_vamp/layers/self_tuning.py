"""A VAMP iteration that also tunes the noise and the prior, for each signal on its own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Bounds, Correction, Message, damp, extrinsic
from unrolled_vamp.core.tensors import abs2, spare
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.operators.base import Measurement
from unrolled_vamp.operators.spectral import SpectralOperator, wiener_filter
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.priors.bernoulli_gaussian import BernoulliGaussian
from unrolled_vamp.priors.fitted import MAX_VARIANCE_RATIO, Fitted, Limits, start_fit

DIVERGENCE_BOUNDS = (1e-4, 0.95)


class TunedState(NamedTuple):
    """A :class:`VAMPState` with what has been tuned so far."""

    estimate: Tensor
    noisy: Message
    divergence: Tensor
    message: Message
    prior: Fitted
    noise_variance: Tensor
    """σ², shaped (*batch, 1)."""
    outside: Tensor
    """The energy of y outside the range of A, which can only be noise."""


class SelfTuningLayer(VAMPLayer):
    """A VAMP iteration with one step of expectation-maximization (Fletcher and Schniter 2017).

        e = Uᴴy − s Vᴴr₂;   h = σ² / (s² t₂ + σ²);   σ² ← (Σ |h e|² + ‖y − U Uᴴy‖²) / (Σ h + M − R)

    comes before the LMMSE stage, and the prior is refitted to (r₁, t₁). The first layer's prior
    only sets the family and the start. A noise variance given to the network is a floor.

    >>> from unrolled_vamp import VAMP, BernoulliGaussian, IIDGaussian
    >>> net = VAMP(IIDGaussian(250, 500), BernoulliGaussian(0.3, 1e3), 0.0)
    >>> x = BernoulliGaussian(0.1).sample(500, generator=0)
    >>> measurement = net.measure(net.operator(x))
    >>> layer, state = SelfTuningLayer(net.denoiser), net.start(measurement)
    >>> for _ in range(30):
    ...     state = layer(state, measurement)
    >>> torch.allclose(state.estimate, x, atol=1e-4)
    True
    """

    first_noise_share: float = 0.01
    """The first σ², as a share of y's power."""
    density_ceiling: float = 1.0
    """The most non-zeros that a sparse prior may expect, as a share of the rank."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if not isinstance(self.denoiser, Prior):
            raise InputError(
                f"Self-tuning fits a prior, and {type(self.denoiser).__name__} is none. "
                "Start it from BernoulliGaussian() or a GaussianMixture."
            )
        if self.measure_variance or self.lmmse.matrices is not None:
            raise InputError('Self-tuning goes with neither measure_variance nor learn="matrices".')
        if isinstance(self.denoiser, BernoulliGaussian):  # each signal sets the scale
            self.denoiser.variance.requires_grad_(False)
        if self.bounds.divergence == Bounds().divergence:
            self.bounds = self.bounds._replace(divergence=DIVERGENCE_BOUNDS)

    def forward(self, state: Any, measurement: Measurement) -> Any:
        operator = measurement.operator
        if not isinstance(operator, SpectralOperator):
            raise InputError("Self-tuning needs one fixed matrix with known singular values.")
        limits = _limits(operator, measurement.power, self.density_ceiling)
        is_first = not isinstance(state, TunedState)
        if is_first:
            state = self._start(state, measurement, operator, limits)
        previous, noise = state.message, state.noise_variance

        s = operator.singular_values.like(noise)
        t = previous.variance.flatten(-len(operator.input_shape))
        residual = spectral_residual(previous, measurement)
        if not is_first:
            share = noise / (s.square() * t + noise)
            misfit = (share.square() * abs2(residual)).sum(-1, keepdim=True) + state.outside
            noise = misfit / (share.sum(-1, keepdim=True) + (operator.rows - len(s)))
            noise = noise.clamp_max(_mean_square(measurement)).maximum(measurement.noise_variance)
        assumed = noise * self.lmmse.noise.like(noise)
        if self.lmmse.gains is not None:
            assumed = assumed * self.lmmse.gains(operator, assumed)
        gains, *divergences = wiener_filter(s, t, assumed, operator.columns)
        step = operator.synthesize(gains * residual)
        correction = Correction(step, *map(operator.per_signal, divergences))
        noisy = extrinsic(correction, previous, out=spare(step))
        noisy = self.bounds.clip_variance(noisy, limits.power)

        denoised, prior = state.prior.denoise(noisy, limits)
        message = extrinsic(self.bounds.clip_divergence(denoised), noisy)
        message = message._replace(
            variance=message.variance.minimum(limits.power * MAX_VARIANCE_RATIO)
        )
        message = self.bounds.clip_variance(message, limits.power)
        if self.damping is not None:
            message = damp(message, previous, self.damping.like(noise))
        estimate = denoised.value
        if self.final is not None:
            estimate = (
                message.value + self.final(message, measurement._replace(noise_variance=noise)).step
            )
        return TunedState(
            estimate, noisy, denoised.divergence, message, prior, noise, state.outside
        )

    def _start(
        self, state: Any, measurement: Measurement, operator: SpectralOperator, limits: Limits
    ) -> TunedState:
        """Begin at r₂ = 0 and the signal's own power, whatever the prior's units are."""
        if state.message is None:
            raise InputError("A self-tuning network finds its own start. Leave out start.")
        assert isinstance(self.denoiser, Prior)
        message = Message(torch.zeros_like(state.estimate), limits.power, operator.groups)
        noise = measurement.noise_variance.maximum(
            self.first_noise_share * _mean_square(measurement)
        )
        outside = torch.zeros_like(noise)
        if operator.rows > operator.singular_values.shape[0]:
            unexplained = measurement.y - operator.unrotate(measurement.prepared)
            outside = operator.sum_measurements(abs2(unexplained))
        prior = start_fit(self.denoiser, limits, message.value)
        return TunedState(message.value, message, state.divergence, message, prior, noise, outside)


def spectral_residual(message: Message, measurement: Measurement) -> Tensor:
    """Uᴴ(y − A r), shaped (*batch, R)."""
    operator = measurement.operator
    assert isinstance(operator, SpectralOperator)
    s = operator.singular_values.like(message.value)
    return torch.addcmul(measurement.prepared, s, operator.analyze(message.value), value=-1)


def _mean_square(measurement: Measurement) -> Tensor:
    operator, power = measurement.operator, measurement.power
    return power.flatten(-len(operator.input_shape)) * (operator.energy(power) / operator.rows)


def _limits(operator: SpectralOperator, power: Tensor, ceiling: float) -> Limits:
    # More non-zeros than the rank cannot be recovered, and a fit that drifts there never returns.
    least = 1 / max(operator.columns, 4)
    (rank,) = operator.singular_values.shape
    return Limits(power, least, max(least, min(1 - least, ceiling * rank / operator.columns)))
