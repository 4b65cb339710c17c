"""The particles that stand for the entries of a long signal."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Groups
from unrolled_vamp.core.tensors import abs2, to_double
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.evolution.quadrature import WeightedNodes
from unrolled_vamp.theory.evolution.rotation import Space

PARTICLES = 2**17
_TAIL_WIDTH = 2.0
_TINY = 1e-300


class Pooled(Groups):
    """The first axis holds draws of one signal's entries, which share one mean."""

    def mean(self, field: Tensor) -> Tensor:
        return super().mean(field).mean(0, keepdim=True)

    @property
    def is_whole(self) -> bool:
        return True


class Signals:
    """The true ``x``, (draws, count, *shape): each of ``count`` has a recursion of its own.

    With a ``prior``, the particles have ``weights``, and a separable denoiser's averages come from
    quadrature. The denoiser runs in the precision of the x that is given.
    """

    def __init__(
        self,
        x: Tensor,
        generator: torch.Generator | None,
        prior: Prior | None = None,
        weights: Tensor | None = None,
    ) -> None:
        self.like, self.x, self.generator, self.prior = x, to_double(x), generator, prior
        self.groups = Pooled(x.ndim - 2) if weights is None else WeightedNodes(weights)
        self.space = Space(self.x, x.shape[1] / x.numel() if weights is None else weights)
        self.power = self.groups.mean(abs2(self.x))

    def gaussian(self, index: int = 0) -> Tensor:
        """Fresh standard normal numbers, one for each particle."""
        x = self.x
        return torch.randn(x.shape, generator=self.generator, dtype=x.dtype).to(x.device)


def affordable(axes: int) -> int:
    """How many particles a run under a likelihood gets. Its time grows as their number × axes²."""
    return PARTICLES >> min(3, axes // 40)


def population(
    prior: Prior, shape: Sequence[int], like: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Signals (draws, 1, *shape) from the prior, with its components in their exact shares."""
    draws = -(-2 * PARTICLES // math.prod(shape))
    keys = torch.rand(*shape[:-1], draws * shape[-1], generator=generator)
    uniform = ((keys.argsort(-1) + 0.5) / keys.shape[-1]).unflatten(-1, (draws, -1)).movedim(-2, 0)
    normal = torch.randn(draws, *shape, generator=generator, dtype=like.dtype)
    return (
        prior.transform(uniform.contiguous().to(normal.real), normal)
        .detach()
        .unsqueeze(1)
        .to(like.device)
    )


def prior_samples(
    prior: Prior, is_complex: bool, widened: bool = False, size: int = PARTICLES
) -> tuple[Tensor, Tensor, Tensor]:
    """Sobol points for x and a unit Gaussian z, as many in each component, with their weights.

    ``widened`` draws z wider and weighs it back, which reaches errors of probability 1e-12.
    """
    weights, means, variances = (field[:, None] for field in prior.components())
    count, parts = (
        2 ** max(8 if size == PARTICLES else 4, int(math.log2(size / len(weights)))),
        1 + is_complex,
    )
    uniform = torch.quasirandom.SobolEngine(2 * parts, scramble=True, seed=0).draw(
        count, dtype=torch.float64
    )
    z, u = torch.special.ndtri(uniform + 2.0**-31).to(weights.device).T.split(parts)
    shares = torch.ones_like(z[0])
    if widened:
        z, shares = _TAIL_WIDTH * z, torch.exp((1 - _TAIL_WIDTH**2) / 2 * z.square().sum(0))
    z, u = (torch.complex(*pair) / math.sqrt(2) if is_complex else pair[0] for pair in (z, u))
    u = u - u.mean()
    u = u / abs2(u).mean().sqrt()  # The first two moments are then exact.
    x = means + variances.clamp_min(_TINY).sqrt() * (variances > 0) * u
    return x.flatten(), z.repeat(len(weights)), (weights * shares / shares.sum()).flatten()
