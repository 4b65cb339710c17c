"""The limit of a random matrix: it turns vectors into Gaussians with the same covariance."""

from collections.abc import Callable

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2

Mean = Callable[[Tensor], Tensor]

# Keeps the covariance of a recursion that has converged positive definite.
_JITTER = 1e-12
_MATCHED_DRAWS = 32


class GaussianProcess:
    """Samples of Gaussians p₀, p₁, …, each drawn once its covariance with the earlier is known.

    The draws behind them are made exactly orthonormal, which removes most of the sampling error.

    Args:
        generator: the CPU source of the draws.
        mean: the average ⟨·⟩, keeping a shape that broadcasts.
    """

    def __init__(self, generator: torch.Generator | None, mean: Mean = torch.mean) -> None:
        self.generator, self.mean = generator, mean
        self.cholesky: list[Tensor] = []
        self.draws: list[Tensor] = []
        self.vectors: list[Tensor] = []

    def __call__(self, vector: Tensor, like: Tensor | None = None) -> Tensor:
        """The next pₖ with ⟨pⱼ pₖ⟩ = ⟨uⱼ uₖ⟩, for the next ``vector`` uₖ."""
        self.vectors.append(vector)
        covariances = torch.stack([self.inner(earlier, vector) for earlier in self.vectors])
        return self.draw(covariances, vector if like is None else like)

    def draw(self, covariances: Tensor, like: Tensor) -> Tensor:
        """The next pₖ, shaped as ``like``. The first axis holds E[p₀pₖ], …, E[pₖpₖ]."""
        row, variance = covariances[:0], covariances[-1]
        for earlier, covariance in zip(self.cholesky, covariances[:-1], strict=True):
            entry = (covariance - (earlier[:-1] * row).sum(0)) / earlier[-1]
            row = torch.cat([row, entry[None]])
        innovation = (variance - row.square().sum(0)).relu() + _JITTER * variance
        self.cholesky.append(torch.cat([row, innovation.clamp_min(1e-300).sqrt()[None]]))
        z = torch.randn(like.shape, generator=self.generator, dtype=like.dtype).to(like.device)
        for earlier in self.draws[-_MATCHED_DRAWS:]:
            z = z - self.inner(earlier, z) * earlier
        self.draws.append(z * self.mean(abs2(z)).rsqrt())
        sample = torch.zeros_like(z)
        for weight, z in zip(self.cholesky[-1], self.draws, strict=True):
            sample = sample + weight * z
        return sample

    def inner(self, left: Tensor, right: Tensor) -> Tensor:
        """⟨Re(a* b)⟩."""
        return self.mean((left.conj() * right).real)


def second_moments(iterates: Tensor) -> Tensor:
    """The (depth, depth) matrix of ⟨Re(aⱼ* aₖ)⟩ over all other axes of ``iterates``."""
    rows = iterates.flatten(1)
    moments = (rows.conj() @ rows.T).real / rows.shape[1]
    return (moments + moments.T) / 2
