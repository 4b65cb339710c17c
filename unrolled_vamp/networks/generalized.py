"""Generalized VAMP, classical or learned."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Groups, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, abs2, as_tensor, to_precision
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.denoisers.probed import as_denoiser
from unrolled_vamp.layers.generalized import GeneralizedState, GeneralizedVAMPLayer, output_power
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.likelihoods.intervals import IntervalLikelihood
from unrolled_vamp.networks.base import Network, zero_signals
from unrolled_vamp.networks.parts import Names, Parts
from unrolled_vamp.networks.trace import Trace
from unrolled_vamp.operators.base import Measurement

_PARTS = ("denoiser", "likelihood", "noise", "damping")
_RUNAWAY = 1e4  # an estimate's power beside the expected one


@register
class GeneralizedVAMP(Network):
    """VAMP for y drawn entry by entry from p(y | A x) (Schniter, Rangan and Fletcher 2016).

    It maps y, shaped (*batch, M), to x̂, (*batch, N); see :class:`GeneralizedVAMPLayer`. A
    ``noise_variance`` given at a call replaces the likelihood's own.

    Args:
        operator: A, as an array, an operator or an ensemble; None to give it at each call.
        denoiser: a prior, a denoiser, or any module or function.
        likelihood: how y comes from A x, such as ``Sign()`` or ``Quantizer(3, step)``.
        learn: True for the parts that keep state evolution valid ("denoiser", "likelihood",
            "noise"), or names from those and "damping".
        tied: the parts that all layers share, by the same names.
        damping: the weight of each new message; 1 is no damping.

    >>> from unrolled_vamp import BernoulliGaussian, IIDGaussian, Sign
    >>> prior = BernoulliGaussian(density=0.1)
    >>> net = GeneralizedVAMP(IIDGaussian(400, 100), prior, Sign())
    >>> x = prior.sample(100, generator=0)
    >>> bool(torch.cosine_similarity(net(net.operator(x) > 0), x, dim=0) > 0.99)
    True
    """

    def __init__(
        self,
        operator: Any,
        denoiser: Denoiser | Callable[..., Tensor],
        likelihood: Likelihood,
        depth: int = 20,
        *,
        learn: Names = False,
        tied: Names | None = None,
        damping: float = 1.0,
    ) -> None:
        if not isinstance(likelihood, Likelihood):
            raise InputError(
                "likelihood must be a Likelihood, such as Sign() or GaussianNoise(noise_variance), "
                f"not a {type(likelihood).__name__}."
            )
        super().__init__(operator, likelihood.noise_variance)
        denoiser = as_denoiser(denoiser)
        parts = Parts(depth, learn, tied, denoiser, _PARTS, _PARTS[:3])
        self.learn, self.tied = parts.learn, parts.tied
        self.is_complex = denoiser.is_complex
        self.stack(
            GeneralizedVAMPLayer(output, VAMPLayer(own_denoiser, damping=own_damping), noise)
            for output, own_denoiser, own_damping, noise in zip(
                parts.deal("likelihood", likelihood),
                parts.deal("denoiser", denoiser),
                parts.dampings(damping),
                parts.deal("noise", Tunable(1.0)),
                strict=True,
            )
        )
        self.damping = float(damping)

    @property
    def likelihood(self) -> Likelihood:
        """The first layer's likelihood."""
        likelihood = self.layers[0].likelihood
        assert isinstance(likelihood, Likelihood)
        return likelihood

    def for_operator(self, operator: Any, noise_variance: float | None = None) -> Self:
        fixed = super().for_operator(operator, noise_variance)
        for module in fixed.modules():
            if isinstance(module, Likelihood):
                module.noise_variance = fixed.noise_variance or 0.0
        return fixed

    def measure(
        self, y: TensorLike, operator: Any = None, noise_variance: TensorLike | None = None
    ) -> Measurement:
        measurement = super().measure(y, operator, noise_variance)
        operator, promoted = measurement.operator, measurement.y
        if promoted.is_complex() and operator.real_signals:
            raise InputError("Generalized VAMP cannot take complex measurements of real signals.")
        if isinstance(self.likelihood, IntervalLikelihood) and (
            promoted.is_complex() != as_tensor(y, "y").is_complex()
        ):
            raise InputError(
                "A x is complex, but y is real. Pass both converters' outputs, as real + 1j * imag."
            )
        # A converter's output has a scale of its own, so y sets no power and no noise floor.
        power = measurement.power
        if (moments := self.denoiser.moments()) is not None:
            mean, variance = (to_precision(moment.detach(), power) for moment in moments)
            power = (abs2(mean).mean() + variance.mean()).expand(power.shape)
        noise = self.noise_per_signal(noise_variance, measurement.noise_variance)
        return measurement._replace(
            y=self.likelihood.check(promoted), noise_variance=noise, power=power
        )

    def first_message(self, zeros: Message, power: Tensor) -> Message:
        """The first (r₂, t₂): the prior's mean and variance, or else 0 and the signal's power."""
        if (moments := self.denoiser.moments()) is None:
            return zeros
        mean, variance = (to_precision(moment, power) for moment in moments)
        return Message(zeros.value + mean, variance.clamp_min(1e-12 * power), zeros.groups)

    def start(self, measurement: Measurement, message: Message | None = None) -> GeneralizedState:
        if message is not None:
            raise InputError("Generalized VAMP starts from its prior, and takes no start.")
        operator, power = measurement.operator, measurement.power
        first = self.first_message(
            Message(zero_signals(measurement), power, operator.groups), power
        )
        output = Message(
            operator.product(first.value),
            output_power(measurement, first.variance),
            Groups(len(operator.output_shape)),
        )
        return GeneralizedState(first.value, first, torch.zeros_like(power), first, output)

    def trace(self, *arguments: Any, **options: Any) -> Trace:
        """As for any network, but ``diverged`` marks estimates that are not finite or run away.

        A x̂ need not be near y here, so their distance says nothing.
        """
        trace = super().trace(*arguments, **options)
        axes = trace.estimates.ndim - trace.diverged.ndim
        expected = self.measure(*arguments, **options).power
        power = Groups(axes).mean(abs2(trace.estimates))
        return trace._replace(diverged=~(power <= _RUNAWAY * expected).flatten(-axes).squeeze(-1))
