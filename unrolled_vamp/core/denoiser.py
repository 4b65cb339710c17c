"""The interface between a layer and its denoiser."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.messages import Estimate, Message, Posterior, resolution
from unrolled_vamp.core.tensors import abs2, seeded

# Self-tuning keeps a fitted variance below this multiple of the signal's power.
MAX_VARIANCE_RATIO = 1e8
# The probes of a derivative: their number, and their length in deviations of the noise.
_PROBES, _STEP = 6, 0.2
# This share of the variance is spread evenly, since an entry with a derivative of 0 can still err.
_EVEN = 0.1


class Limits(NamedTuple):
    """The bounds on a prior's parameters while self-tuning fits them to each signal.

    Variances are bounded relative to the signal's mean square, ``power``. A sparse prior's density
    stays between ``least_density`` and ``greatest_density``.
    """

    power: Tensor
    least_density: float
    greatest_density: float

    def variance(self, variance: Tensor) -> Tensor:
        """The variance, clipped to lie above rounding error and below absurd sizes."""
        least = self.power * resolution(self.power.dtype)
        return variance.clamp(least, self.power * MAX_VARIANCE_RATIO)


class Denoiser(nn.Module):
    """An estimator g(r, t) of x from r = x + N(0, t) that also returns its divergence.

    >>> import torch
    >>> class Halve(Denoiser):
    ...     separable = True
    ...     def forward(self, message):
    ...         return Estimate(message.value / 2, torch.full_like(message.variance, 0.5))
    >>> Halve()(Message(torch.ones(2), torch.ones(1))).value
    tensor([0.5000, 0.5000])
    """

    separable: bool = False
    """Whether it acts entry by entry, so that state evolution can integrate it exactly."""
    is_posterior_mean: bool = False
    """Whether it is E[x | r] under some prior, so that self-tuning can trust its variances."""
    tied: bool = False
    """Whether a network's layers share one copy by default, as suits one with many weights."""
    is_complex: bool = False
    """Whether it gives complex estimates even of real input."""
    recipe: dict[str, Any] | None = None
    """For a learned denoiser, the settings and the scores of its training."""

    def forward(self, message: Message) -> Estimate:
        """Return g(r, t), shaped as r, and ``message.groups.mean`` of ∂g/∂r."""
        raise NotImplementedError

    def denoise(self, message: Message) -> Tensor:
        """g(r, t) alone. Override it where the divergence costs a pass of its own."""
        return self(message).value

    def posterior(self, message: Message) -> Posterior:
        """g(r, t) with each entry's expected squared error, by default t ∂gᵢ/∂rᵢ.

        That is the posterior variance if g is a posterior mean (Tweedie's formula). Probes of
        random signs find how the derivative differs between entries, and its mean stays α.
        """
        (r, t, groups), (value, divergence) = message, self(message)
        shape, generator = (_PROBES, *r.shape[-groups.axes :]), seeded(0, "derivative")
        probes = 2 * torch.randint(2, shape, generator=generator).to(t) - 1
        step = _STEP * t.sqrt()
        changes = [self.denoise(message._replace(value=r + step * p)) - value for p in probes]
        each = torch.stack(
            [p * change.real / step for p, change in zip(probes, changes, strict=True)]
        )
        slopes = smooth = each.mean(0)
        for axis in range(-groups.axes, 0):
            smooth = (smooth + smooth.roll(1, axis) + smooth.roll(-1, axis)) / 3
        # Unless g is separable, the probes disagree. Neighbours are averaged as far as they do.
        chance = groups.mean(abs2(each - slopes).mean(0)) / (_PROBES - 1)
        weight = chance / groups.mean(abs2(slopes - smooth)).clamp_min(1e-30)
        slopes = slopes.lerp(smooth, weight.clamp_max(1))
        mean = groups.mean(slopes.relu())
        shares = torch.where(mean > 0, slopes.relu() / mean, 1.0)
        return Posterior(value, divergence.abs() * t * (_EVEN + (1 - _EVEN) * shares))

    @property
    def takes_entry_variances(self) -> bool:
        """Whether t may differ from entry to entry, as it does under a balanced matrix."""
        return self.separable

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise ``InputError`` if it cannot denoise signals of this shape."""

    def fitted(self, limits: Limits, like: Tensor) -> Any:
        """The prior from which self-tuning starts, or None if there are no parameters to fit.

        The result holds parameters for each signal. Its ``denoise(message, limits)`` returns the
        estimate, and the prior after one step of EM. ``like`` has the dtype of the signals.
        """
        return None

    def moments(self) -> tuple[Tensor, Tensor] | None:
        """The signal's mean (one number, or one per entry) and variance, if it knows them."""
        return None

    def kinks(self, variance: Tensor) -> Tensor:
        """The values of r at which ∂g/∂r jumps. State evolution splits its integrals there."""
        return variance.new_zeros(0)

    def turning_regions(self, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The centres and squared widths of the regions where g bends, for quadrature."""
        return variance.new_zeros(1), variance.reshape(1)
