"""A user's own module as the model of a learned prior."""

from typing import Any

import torch
from torch import Tensor, nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Groups, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.shapes import Shape, check_shape
from unrolled_vamp.core.tensors import abs2, to_precision
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.denoisers.fixed_level import Outputs
from unrolled_vamp.denoisers.probed import ModuleDenoiser
from unrolled_vamp.tasks.signals.neural import NeuralDenoiser

# On average, a posterior mean is no further from the Wiener estimate than x is. One signal's may be
# this many times further, in energy. Chosen by experiment.
_FURTHEST = 2.0
# The module's share is learned at noise levels from 1e-5 to 10 times the signals' variance, a
# decade apart. An optimizer's step moves it this many times as far as it moves a weight.
_DECADES, _SHARE_SPEED = range(-5, 2), 10.0


@register
class StandardizedModule(ModuleDenoiser):
    """g(r, t) = w + β(t) (μ + s · module((r − μ)/s, t/s²) − w), for flat signals of this ``shape``.

    μ and s² are the mean and the mean variance of ``gaussian``, the examples' Gaussian. So the
    module sees numbers of size 1 in any units. The Gaussian also gives a network its start, and w
    is its Wiener estimate. The module's share β starts at 0, and training raises it at the noise
    levels where the module improves on w. It is lowered for a signal on which the module strays.
    """

    module: nn.Module
    sample: Any = NeuralDenoiser.sample  # That sampler needs only a posterior and a Gaussian.

    def __init__(self, module: nn.Module, gaussian: Any, shape: Shape) -> None:
        if isinstance(module, Denoiser) or not isinstance(module, nn.Module):
            raise InputError(f"model must be a plain nn.Module, not a {type(module).__name__}.")
        super().__init__(module, step=0.02, for_pictures=False)  # The module may be in float32.
        self.gaussian, self.shape = gaussian, check_shape("shape", shape)
        self.is_complex = gaussian.is_complex
        self.mean, self.power = map(FixedArray, gaussian.moments())
        self.shares = nn.Parameter(torch.zeros(1 + len(_DECADES)))

    def moments(self) -> tuple[Tensor, Tensor]:
        return self.mean.value, self.power.value

    def mean_and_variance(self, message: Message) -> Outputs:
        return self.guarded(message, *self.unguarded(message))

    def guarded(
        self, message: Message, mean: Tensor, variance: Tensor | None, clamps: bool = True
    ) -> Outputs:
        """g(r, t) from the module's answer. Training must not clamp β, or it could get stuck."""
        r, t, groups = message
        # The Gaussian is scaled up to the energy of a signal that is louder than the examples.
        scale = ((groups.mean(abs2(r - self.mean.like(r))) - t) / self.power.like(r)).clamp_min(1)
        wiener, divergence = self.gaussian(message._replace(variance=t / scale))
        limit = _FURTHEST * divergence * t
        decade = (t / self.power.like(r)).log10().clamp(_DECADES[0], _DECADES[-1])
        nearness, shares = (1 - (decade - t.new_tensor(_DECADES)).abs()).relu(), self.shares.to(t)
        share = _SHARE_SPEED * (shares[0] + (nearness * shares[1:]).sum(-1, keepdim=True))
        trust = (
            (share.clamp(0, 1) if clamps else share)
            * limit
            / groups.mean(abs2(mean - wiener)).maximum(limit)
        )
        mean = wiener + trust * (mean - wiener)
        return mean, None if variance is None else torch.lerp(divergence * t, variance, trust)

    def unguarded(self, message: Message) -> Outputs:
        """The module's own answer, in the signals' units. Training fits this."""
        r, t, _ = message
        mean, power = self.mean.like(r), self.power.like(r)
        weight = next(self.module.parameters(), r)
        value = to_precision((r - mean) / power.sqrt(), weight).unflatten(-1, self.shape)
        level = to_precision(t / power, weight).unflatten(-1, (1,) * len(self.shape))
        x, variance = super().mean_and_variance(Message(value, level, Groups(len(self.shape))))
        x = mean + power.sqrt() * x.reshape(r.shape)
        return x, None if variance is None else power * variance.reshape(r.shape).to(t)
