"""The limit of a general recursion for large N, in which the iterates are jointly Gaussian."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from unrolled_vamp.theory.evolution.covariances import (
    innovation_variances,
    second_moments,
    stopping_depth,
)
from unrolled_vamp.theory.evolution.rotation import root

_JITTER = 1e-12  # This relative ridge keeps a converged recursion's covariance positive definite.
_ORTHOGONAL_DRAWS = 32  # A draw is made orthogonal to this many earlier ones, to bound the cost.


class GaussianProcess:
    """The limit of a random matrix: it maps u₀, u₁, … to Gaussians pₖ with ⟨pⱼ pₖ⟩ = ⟨uⱼ uₖ⟩.

    With L the Cholesky factor of that covariance, pₖ = Σⱼ Lₖⱼ zⱼ for standard normal vectors zⱼ.
    They are made exactly orthonormal, which removes most of the sampling error.

    Args:
        generator: the CPU source of the draws.
        rows: the length of each p.
        gain: a factor on the covariance.
    """

    def __init__(self, generator: torch.Generator | None, rows: int, gain: float = 1.0) -> None:
        self.generator, self.rows, self.gain = generator, rows, gain
        self.cholesky = torch.zeros(0, 0, dtype=torch.float64)
        self.inputs: list[Tensor] = []
        self.draws: list[Tensor] = []

    def __call__(self, u: Tensor) -> Tensor:
        """The next p, shaped (*batch, rows), for the next u, shaped (*batch, N)."""
        self.inputs.append(u)
        covariances = self.gain * torch.stack([(earlier * u).mean() for earlier in self.inputs])
        factor, variance = self.cholesky.to(u), covariances[-1:]
        row = torch.linalg.solve_triangular(factor, covariances[:-1, None], upper=False)[:, 0]
        row = torch.cat([row, root((variance - row @ row).relu() + _JITTER * variance)])
        self.cholesky = torch.cat([pad(factor, (0, 1)), row[None]])
        z = torch.randn(*u.shape[:-1], self.rows, generator=self.generator, dtype=u.dtype).to(u)
        for earlier in self.draws[-_ORTHOGONAL_DRAWS:]:
            z = z - (earlier * z).mean() * earlier
        self.draws.append(z * z.square().mean().rsqrt())
        return sum(map(torch.mul, row, self.draws), torch.zeros_like(z))


class GaussianLimit(NamedTuple):
    """The joint law of one sequence of iterates as N grows: Gaussian with mean zero."""

    samples: Tensor
    """(depth, draws, N). Entry n goes with entry n of the side information, so the mean of any
    loss over them is that loss's limit."""

    @property
    def covariance(self) -> Tensor:
        """(depth, depth): the covariance across iterations."""
        return second_moments(self.samples)

    @property
    def innovations(self) -> Tensor:
        """(depth,): the variance of each iterate given the earlier ones."""
        return innovation_variances(self.covariance)

    def stopping_depth(self, tolerance: float) -> int | None:
        """The first iteration whose variance or innovation is below ``tolerance``, if any."""
        return stopping_depth(self.covariance, tolerance=tolerance)


class Iterates(NamedTuple):
    """The two sequences of a two-sided recursion, each (depth, *batch, length)."""

    p: Tensor
    q: Tensor


class GaussianLimits(NamedTuple):
    """The laws of the two sequences of a two-sided recursion, which are independent."""

    p: GaussianLimit
    q: GaussianLimit

    def stopping_depth(self, tolerance: float) -> int | None:
        """The first iteration at which the stopping rule fires on either side, if any."""
        return stopping_depth(self.p.covariance, self.q.covariance, tolerance=tolerance)
