"""VAMP and learned VAMP."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_interval
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Bounds, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import as_tensor, is_at_hand, to_precision
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.denoisers.probed import as_denoiser
from unrolled_vamp.layers.lmmse import LearnedFactors, LMMSEStage, SpectralGains
from unrolled_vamp.layers.self_tuning import SelfTuningLayer
from unrolled_vamp.layers.vamp import VAMPLayer, VAMPState
from unrolled_vamp.networks.base import Network, zero_signals
from unrolled_vamp.networks.parts import Names, Parts
from unrolled_vamp.operators.base import Measurement
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.operators.spectral import SpectralOperator

_PARTS = ("denoiser", "noise", "gains", "damping", "matrices")


@register
class VAMP(Network):
    """Vector approximate message passing (Rangan, Schniter and Fletcher 2017), unrolled.

    Each of ``depth`` layers is an LMMSE stage and a denoiser (see :class:`VAMPLayer`). Untrained,
    the network is the classical algorithm. It maps y, shaped (*batch, M), to x̂, (*batch, N).

    Args:
        operator: A, as an (M, N) array, an operator or an ensemble; None to give it at each call.
        denoiser: a prior, a denoiser, or any module or function. The network works on copies.
        noise_variance: σ², 0 for none; None to give it at each call.
        learn: True for the parts that keep state evolution valid ("denoiser", "noise", "gains"),
            or names from those, "damping" and "matrices".
        tied: the parts that all layers share, by the same names.
        damping: the weight of each new message; 1, the default, is no damping.
        variance_bounds: an interval for t₁ and t₂.
        divergence_bounds: an interval for the denoiser's α.
        measure_variance: read t₂ off the residual, as suits a denoiser that is no posterior mean.
        final_lmmse: end with one more LMMSE stage.
        self_tuning: fit the noise variance and the prior to each signal as the layers run (see
            :class:`SelfTuningLayer`). The damping is then 0.5 by default.

    >>> from unrolled_vamp import BernoulliGaussian, IIDGaussian
    >>> prior = BernoulliGaussian(density=0.1)
    >>> net = VAMP(IIDGaussian(250, 500), prior, noise_variance=0.0, depth=20)
    >>> x = prior.sample((4, 500), generator=0)
    >>> torch.allclose(net(net.operator(x)), x, atol=1e-4)
    True
    """

    def __init__(
        self,
        operator: Any,
        denoiser: Denoiser | Callable[..., Tensor],
        noise_variance: float | None = None,
        depth: int = 10,
        *,
        learn: Names = False,
        tied: Names | None = None,
        damping: float | None = None,
        variance_bounds: tuple[float, float] | None = None,
        divergence_bounds: tuple[float, float] | None = None,
        measure_variance: bool = False,
        final_lmmse: bool = False,
        self_tuning: bool = False,
    ) -> None:
        super().__init__(
            operator, 0.0 if self_tuning and noise_variance is None else noise_variance
        )
        if damping is None:
            damping = 0.5 if self_tuning else 1.0
        denoiser = as_denoiser(denoiser)
        default = _PARTS[:3] if isinstance(self.operator, SpectralOperator) else _PARTS[:2]
        if self_tuning and tied is None:
            tied = "denoiser"  # Only the first layer's prior is read, to start the fit.
        parts = Parts(depth, learn, tied, denoiser, _PARTS, default)
        self.self_tuning = bool(self_tuning)
        self.learn, self.tied = parts.learn, parts.tied
        self.is_complex = denoiser.is_complex
        self.measure_variance, self.final_lmmse = bool(measure_variance), bool(final_lmmse)
        bounds = Bounds(
            check_interval("variance_bounds", variance_bounds or (0, math.inf)),
            check_interval("divergence_bounds", divergence_bounds or (0, 1), high=1),
        )
        self.variance_bounds = bounds.variance if variance_bounds else None
        self.divergence_bounds = bounds.divergence if divergence_bounds else None
        layer_type = SelfTuningLayer if self_tuning else VAMPLayer
        layers = [
            layer_type(own_denoiser, stage, own_damping, bounds, self.measure_variance)
            for own_denoiser, stage, own_damping in zip(
                parts.deal("denoiser", denoiser),
                self._stages(parts),
                parts.dampings(damping),
                strict=True,
            )
        ]
        if final_lmmse:
            layers[-1].final = LMMSEStage().requires_grad_("noise" in self.learn)
        self.damping = float(damping)
        self.stack(layers)

    def _stages(self, parts: Parts) -> list[LMMSEStage]:
        stages = [LMMSEStage(noise) for noise in parts.deal("noise", Tunable(1.0))]
        if "gains" in parts.learn:
            if not isinstance(self.operator, SpectralOperator):
                raise InputError('learn="gains" needs a fixed matrix with known singular values.')
            for stage, gains in zip(stages, parts.deal("gains", SpectralGains()), strict=True):
                stage.gains = gains
        if "matrices" in parts.learn:
            if not isinstance(self.operator, Dense):
                raise InputError('learn="matrices" needs a fixed dense matrix.')
            factors = parts.deal("matrices", LearnedFactors(self.operator))
            for stage, matrices in zip(stages, factors, strict=True):
                stage.matrices = matrices
        return stages

    def first_message(self, zeros: Message, power: Tensor) -> Message:
        """The first (r₂, t₂): the prior's mean and variance, or else 0 and the signal's power."""
        message = zeros._replace(variance=power)
        if (moments := self.denoiser.moments()) is not None:
            mean, variance = (to_precision(moment, power) for moment in moments)
            message = Message(zeros.value + mean, variance.expand(power.shape), zeros.groups)
        first = self.layers[0]
        assert isinstance(first, VAMPLayer)
        return first.bounds.clip_variance(message, power)

    def start(self, measurement: Measurement, message: Message | None = None) -> VAMPState:
        power = measurement.power
        zeros = Message(zero_signals(measurement), power, measurement.operator.groups)
        if message is None:
            if not isinstance(measurement.operator, Dense):
                first = self.first_message(zeros, power)
            else:  # All signals start at one r₂, so the first product is needed only once.
                one = zeros.value.new_zeros(measurement.operator.input_shape)
                first = self.first_message(zeros._replace(value=one), power)
            return VAMPState(zeros.value, zeros, torch.zeros_like(power), first)
        given = _check_start(message, zeros)
        return VAMPState(given.value, given, torch.zeros_like(power), None)


def _check_start(message: Message, zeros: Message) -> Message:
    value = as_tensor(message[0], "start's value").to(zeros.value.device)
    variance = as_tensor(message[1], "start's variance").to(zeros.variance)
    if variance.shape == zeros.value.shape[: -zeros.groups.axes]:
        variance = variance.reshape(zeros.variance.shape)
    if value.is_complex() and not zeros.value.is_complex():
        raise InputError("start is complex, but A and y are real. Pass a complex y.")
    if is_at_hand(variance) and not (variance > 0).all():
        raise InputError("start's variance must be above 0.")
    try:
        return Message(
            value.to(zeros.value.dtype).expand(zeros.value.shape),
            variance.expand(zeros.variance.shape),
            zeros.groups,
        )
    except RuntimeError:
        raise InputError(
            f"start must be a value of shape {tuple(zeros.value.shape)} and one variance per "
            f"signal, not of shapes {tuple(value.shape)} and {tuple(variance.shape)}."
        ) from None
