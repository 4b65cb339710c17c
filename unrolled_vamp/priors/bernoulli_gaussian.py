"""The sparse prior."""

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.constants import constant
from unrolled_vamp.core.denoiser import Limits
from unrolled_vamp.core.messages import Estimate, Message, Posterior
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, reusable_buffer
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.priors.base import Components, Prior, positive
from unrolled_vamp.priors.fitted import FittedSparse
from unrolled_vamp.priors.inclusion import inclusion_terms, sparse_posterior


@register
class BernoulliGaussian(Prior):
    """p(x) = (1 − ρ) δ(x) + ρ N(x; 0, v), with ``density`` ρ and slab ``variance`` v.

    Its posterior mean is π k r, where k = v / (v + t) and π = P(x ≠ 0 | r). Both ρ and v can be
    learned, and either may be an array with a value for each entry.

    >>> prior = BernoulliGaussian(density=0.1, variance=1.0)
    >>> prior(Message(torch.tensor([0.0, 2.0]), torch.tensor([0.01]))).value
    tensor([0.0000, 1.9802])
    """

    joint = False
    """Whether each column of a signal is zero as a whole, as in :class:`JointlySparse`."""

    def __init__(
        self, density: float | TensorLike = 0.1, variance: float | TensorLike = 1.0
    ) -> None:
        super().__init__()
        self.initial_density = share = positive("density", density, high=1.0)
        # Training changes the odds ρ / (1 − ρ), since any positive odds give a valid density.
        self.odds = Tunable(share / (1 - share + 1e-30))
        self.variance = Tunable(positive("variance", variance))
        self.vary_over(np.shape(density), np.shape(variance))

    def config(self) -> dict[str, object]:
        return {"density": self.initial_density, "variance": self.variance}

    @property
    def density(self) -> Tensor:
        """The current ρ."""
        return torch.sigmoid(self.odds.value.log())

    def components(self) -> Components:
        log_odds, variance = self.odds.value.log(), self.variance.value
        return Components(
            torch.stack([-log_odds, log_odds], -1).sigmoid(),
            variance.new_zeros(2),
            torch.stack([torch.zeros_like(variance), variance], -1),
        )

    def moments(self) -> tuple[Tensor, Tensor]:
        odds = self.odds.value
        variance = (self.variance.value * odds / (odds + constant(1.0, odds))).mean()
        return torch.zeros_like(variance), variance

    def fitted(self, limits: Limits, like: Tensor) -> FittedSparse | None:
        if self.entry_shape:
            return None
        power = limits.power
        density = self.density.to(power).clamp(limits.least_density, limits.greatest_density)
        return FittedSparse(density.expand(power.shape), power / density, self.joint)

    def posterior(self, message: Message) -> Posterior:
        r = message.value
        return sparse_posterior(message, self.odds.like(r).log(), self.variance.like(r), self.joint)

    def forward(self, message: Message) -> Estimate:
        if self.entry_shape:
            return super().forward(message)
        # The divergence is ⟨Var[x|r]⟩ / t = k ⟨π + π (1 − π) k |r|² / t⟩. This is the solver's
        # inner loop, so it makes few passes over r and reuses one buffer for them.
        r = message.value
        active, gain, energy, rate = inclusion_terms(
            message, self.odds.like(r).log(), self.variance.like(r)
        )
        scratch = reusable_buffer(energy, active)
        scatter = torch.addcmul(energy, energy, active, value=-1, out=scratch)
        scatter = torch.mul(scatter, rate, out=scratch)
        divergence = gain * message.groups.mean(torch.addcmul(active, active, scatter, out=scratch))
        shrink = torch.mul(active, gain, out=scratch)
        estimate = torch.mul(shrink, r, out=None if r.is_complex() else scratch)
        return Estimate(estimate, divergence)
