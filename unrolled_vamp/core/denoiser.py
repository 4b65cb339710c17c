"""What a layer asks of a denoiser."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from unrolled_vamp.core.messages import Estimate, Message, Posterior, resolution

MAX_VARIANCE_RATIO = 1e8  # of a fitted variance to the signal's power


class Limits(NamedTuple):
    """What keeps a fit in its domain: the signal's power, and the range of the density."""

    power: Tensor
    least_share: float
    greatest_density: float

    def variance(self, variance: Tensor) -> Tensor:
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
    """How it was learned and how well it did, if it was."""

    def forward(self, message: Message) -> Estimate:
        """Return g(r, t), shaped as r, and ``message.groups.mean`` of ∂g/∂r."""
        raise NotImplementedError

    def denoise(self, message: Message) -> Tensor:
        """g(r, t) alone. Override it where the divergence costs a pass of its own."""
        return self(message).value

    def posterior(self, message: Message) -> Posterior:
        """g(r, t) with each entry's expected squared error. By default that is α t for all."""
        value, divergence = self(message)
        return Posterior(value, (divergence.abs() * message.variance).expand(value.shape))

    @property
    def takes_entry_variances(self) -> bool:
        """Whether t may differ from entry to entry, as it does under a balanced matrix."""
        return self.separable

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise ``InputError`` if it cannot denoise signals of this shape."""

    def fitted(self, limits: Limits, like: Tensor) -> Any:
        """A first fit to each signal, whose ``denoise`` also refits it. None if it has none."""
        return None

    def moments(self) -> tuple[Tensor, Tensor] | None:
        """The signal's mean (one number, or one per entry) and variance, if it knows them."""
        return None

    def kinks(self, variance: Tensor) -> Tensor:
        """The values of r at which ∂g/∂r jumps. State evolution splits its integrals there."""
        return variance.new_zeros(0)

    def turning_regions(self, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The centres and variances of the regions of r in which g bends."""
        return variance.new_zeros(1), variance.reshape(1)
