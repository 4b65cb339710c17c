"""A prior: a mixture of Gaussians and atoms, from which each entry is drawn independently."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite, check_positive, check_vector
from unrolled_vamp.core.denoiser import Denoiser, Limits
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Estimate, Message, Posterior
from unrolled_vamp.core.tensors import TensorLike, abs2, seeded, to_double, to_precision
from unrolled_vamp.priors.fitted import Components as Components
from unrolled_vamp.priors.fitted import FittedSparse


class Prior(Denoiser, ABC):
    """p(x) = Σ wₖ N(x; μₖ, vₖ). As a denoiser it is the posterior mean, with ∂g/∂r = Var[x|r] / t.

    On complex data each component is circular, with E|x − μₖ|² = vₖ. A new prior defines
    :meth:`components`; sampling, denoising and state evolution follow from that.

    Each parameter may have a value for each entry, in an array that broadcasts against x.
    Self-tuning then leaves the prior as it is given.
    """

    separable = is_posterior_mean = takes_entry_variances = True
    entry_shape: tuple[int, ...] = ()
    """The shape over which its parameters vary, or () if all entries share them."""

    @abstractmethod
    def components(self) -> Components:
        """The current components, in double precision."""

    def vary_over(self, *shapes: Sequence[int]) -> None:
        """Declare the parameters' shapes, without the axis of components."""
        try:
            self.entry_shape = tuple(torch.broadcast_shapes(*shapes))
        except RuntimeError:
            listed = " and ".join(str(tuple(shape)) for shape in shapes)
            raise InputError(f"The parameters are for entries of the shapes {listed}.") from None
        if self.entry_shape:  # State evolution then needs whole signals.
            self.separable = False

    def check_shape(self, shape: tuple[int, ...]) -> None:
        pairs = itertools.zip_longest(self.entry_shape[::-1], shape[::-1], fillvalue=0)
        if any(own not in (0, 1, length) for own, length in pairs):
            raise InputError(
                f"The prior's parameters have the shape {self.entry_shape}, but x has {shape}."
            )

    def moments(self) -> tuple[Tensor, Tensor]:
        """E[x], which may differ between entries, and the mean of Var[x] over them."""
        weights, means, variances = self.components()
        mean = (weights * means).sum(-1)
        return mean, (weights * (variances + abs2(means - mean[..., None]))).sum(-1).mean()

    def power(self) -> Tensor:
        """E|x|²."""
        mean, variance = self.moments()
        return abs2(mean).mean() + variance

    def fitted(self, limits: Limits, like: Tensor) -> Components | FittedSparse | None:
        """The starting point for self-tuning: this prior, scaled to each signal's power.

        A prior with an atom away from 0, such as a constellation, fixes the signal's units and is
        not scaled.
        """
        if self.entry_shape:
            return None
        power = limits.power
        weights, means, variances = (to_precision(field, power) for field in self.components())
        has_units = ((variances == 0) & (means != 0)).any()
        scale = torch.where(has_units, 1.0, power / self.power().to(power)).unsqueeze(-1)
        means = (means * scale.sqrt()).to(like.dtype)
        return Components(weights.expand(means.shape), means, variances * scale)

    def turning_regions(self, variance: Tensor) -> tuple[Tensor, Tensor]:
        _, means, variances = self.components()
        return means, variances + variance.reshape(1)

    @torch.no_grad()
    def sample(
        self,
        shape: int | Sequence[int],
        generator: torch.Generator | int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Draw entries on the CPU, from a generator or a seed. The dtype may be complex."""
        generator = seeded(generator, "signal")
        size = (shape,) if isinstance(shape, int) else tuple(shape)
        if self.is_complex:
            dtype = dtype.to_complex()
        normal = torch.randn(size, generator=generator, dtype=dtype)
        uniform = torch.rand(size, generator=generator, dtype=dtype.to_real())
        return self.transform(uniform, normal)

    def transform(self, uniform: Tensor, normal: Tensor) -> Tensor:
        """Turn uniform and standard normal random numbers into draws from the prior.

        The ``uniform`` numbers pick each entry's component, and the ``normal`` ones its value.
        """
        weights, means, variances = (to_precision(f.cpu(), normal) for f in self.components())
        if self.entry_shape:
            chosen = (uniform[..., None] >= weights.cumsum(-1)[..., :-1]).sum(-1, keepdim=True)
            values = means + variances.sqrt() * normal[..., None]
            return values.gather(-1, chosen).squeeze(-1)
        chosen = torch.bucketize(uniform, weights.cumsum(0)[:-1], right=True)
        return torch.addcmul(means.take(chosen), variances.sqrt().take(chosen), normal)

    def _mixture_for(self, message: Message) -> Components:
        """The components in the message's precision, shaped to broadcast against it."""
        axes = 1 + max(message.value.ndim, message.variance.ndim)
        fields = (to_precision(field, message.value) for field in self.components())
        return Components(*(field[(None,) * (axes - field.ndim)] for field in fields))

    def inclusion(self, message: Message) -> Tensor:
        """P(x ≠ 0 | r)."""
        return self._mixture_for(message).inclusion(message)

    def responsibilities(self, message: Message) -> Tensor:
        """P(component k | r), shaped (*r.shape, K)."""
        return self._mixture_for(message).component_posteriors(message)[0].movedim(0, -1)

    def posterior(self, message: Message) -> Posterior:
        """The mean and variance of each entry of x, given r = x + N(0, t)."""
        return self._mixture_for(message).posterior(message)

    def forward(self, message: Message) -> Estimate:
        mean, variance = self.posterior(message)
        return Estimate(mean, message.groups.mean(variance / message.variance))


def check_entries(name: str, given: TensorLike, low: float = -math.inf) -> Tensor:
    """As :func:`check_vector`, for a list that may have axes of entries in front of it."""
    array = check_finite(name, given)
    check_vector(name, array.flatten() if array.ndim else array, low)
    return to_double(array)


def positive(name: str, given: TensorLike | float, high: float = math.inf) -> float | Tensor:
    """One number in (0, high], or an array of them with one for each entry."""
    if np.ndim(given) == 0:
        return check_positive(name, given, high)
    array = check_entries(name, given, low=0)
    for extreme in array.aminmax():
        check_positive(name, extreme, high)
    return array


def normalized(name: str, given: TensorLike, count: int) -> Tensor:
    """Check that the last axis has ``count`` positive weights, and scale them to sum to 1."""
    weights = check_entries(name, given, low=0)
    if weights.shape[-1] != count:
        raise InputError(f"{name} has {weights.shape[-1]} entries, but {count} are needed.")
    if not weights.all():
        raise InputError(f"{name} must be above 0. Leave out the entries whose weight is 0.")
    return weights / weights.sum(-1, keepdim=True)
