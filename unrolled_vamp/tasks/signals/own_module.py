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
# The module's share is learned for modes whose variance is 1e-3 to 1e6 times the noise's, a decade
# apart. An optimizer's step moves it this many times as far as it moves a weight.
_DECADES, _SHARE_SPEED = range(-3, 7), 10.0


@register
class StandardizedModule(ModuleDenoiser):
    """g(r, t) = w + β(C/t) (μ + s · module((r − μ)/s, t/s²) − w), for flat signals of a ``shape``.

    ``gaussian`` is the examples' N(μ, C), s² its mean variance and w its Wiener estimate. So the
    module sees numbers of size 1 in any units. β is the module's share in each mode of C. It starts
    at 0, and training raises it where the module improves on w. A gap would amplify whatever else
    the module adds. β is also lowered for a signal on which the module strays.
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
        limit, shares = _FURTHEST * divergence * t, _SHARE_SPEED * self.shares.to(t)

        def share(values: Tensor) -> Tensor:
            decade = (values / t).clamp(10.0 ** _DECADES[0], 10.0 ** _DECADES[-1]).log10()
            nearness = (1 - (decade.unsqueeze(-1) - t.new_tensor(_DECADES)).abs()).relu()
            total = shares[0] + nearness @ shares[1:]
            return total.clamp(0, 1) if clamps else total

        distance = groups.mean(abs2(mean - wiener))
        blend = wiener + limit / distance.maximum(limit) * self.gaussian.filtered(
            mean - wiener, share
        )
        trust = (1 - groups.mean(abs2(mean - blend)) / distance.clamp_min(1e-30)).relu()
        return blend, None if variance is None else torch.lerp(divergence * t, variance, trust)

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
