"""A prior: a mixture of Gaussians and atoms, from which each entry is drawn independently."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_vector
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
    """

    separable = is_posterior_mean = True

    @abstractmethod
    def components(self) -> Components:
        """The current components, in double precision."""

    def moments(self) -> tuple[Tensor, Tensor]:
        """E[x] and Var[x]."""
        weights, means, variances = self.components()
        mean = (weights * means).sum()
        return mean, (weights * (variances + abs2(means - mean))).sum()

    def power(self) -> Tensor:
        """E|x|²."""
        mean, variance = self.moments()
        return abs2(mean) + variance

    def fitted(self, limits: Limits, like: Tensor) -> Components | FittedSparse:
        """The starting point for self-tuning: this prior, scaled to each signal's power.

        A prior with an atom away from 0, such as a constellation, fixes the signal's units and is
        not scaled.
        """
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
        chosen = torch.bucketize(uniform, weights.cumsum(0)[:-1], right=True)
        return torch.addcmul(means.take(chosen), variances.sqrt().take(chosen), normal)

    def _mixture_for(self, message: Message) -> Components:
        """The components in the message's precision, shaped to broadcast against it."""
        shape = (1,) * max(message.value.ndim, message.variance.ndim)
        fields = (to_precision(field, message.value) for field in self.components())
        return Components(*(field.reshape(*shape, -1) for field in fields))

    def responsibilities(self, message: Message) -> Tensor:
        """P(component k | r), shaped (*r.shape, K)."""
        return self._mixture_for(message).component_posteriors(message)[0].movedim(0, -1)

    def posterior(self, message: Message) -> Posterior:
        """The mean and variance of each entry of x, given r = x + N(0, t)."""
        return self._mixture_for(message).posterior(message)

    def forward(self, message: Message) -> Estimate:
        mean, variance = self.posterior(message)
        return Estimate(mean, message.groups.mean(variance / message.variance))


def normalized(name: str, given: TensorLike, count: int) -> Tensor:
    """Check that there are ``count`` positive weights, and scale them to sum to 1."""
    weights = to_double(check_vector(name, given, low=0))
    if len(weights) != count:
        raise InputError(f"{name} has {len(weights)} entries, but {count} are needed.")
    if not weights.all():
        raise InputError(f"{name} must be above 0. Leave out the entries whose weight is 0.")
    return weights / weights.sum()
