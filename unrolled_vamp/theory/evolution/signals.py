"""Particles: samples that represent the entries of a long signal."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Groups, Weighted
from unrolled_vamp.core.tensors import abs2, normal_like, to_double
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.evolution.rotation import Space, root

PARTICLES = 2**17
"""The usual number of particles. Sampling then moves a damped curve by about 0.01 dB."""
_TAIL_WIDTH = 2.0  # Importance sampling with this deviation reaches about 8 deviations.


class Pooled(Groups):
    """One group for each signal, which also spans that signal's draws along the first axis."""

    def mean(self, field: Tensor) -> Tensor:
        return super().mean(field).mean(0, keepdim=True)

    @property
    def is_whole(self) -> bool:
        return True


class Signals:
    """The true signals ``x``, shaped (draws, count, *shape), on which the layers run.

    Each of the ``count`` signals has a recursion of its own. Its draws get independent noise, and
    are averaged together as if they formed one longer signal.

    Args:
        x: the signals. The denoiser runs in their precision, and everything else in double.
        generator: the source of the Gaussian noise.
        prior: the distribution of x, if the denoiser's averages are to come from quadrature.
        weights: each particle's probability; by default they are equally likely.
    """

    def __init__(
        self,
        x: Tensor,
        generator: torch.Generator | None,
        prior: Prior | None = None,
        weights: Tensor | None = None,
    ) -> None:
        self.like, self.x, self.generator, self.prior = x, to_double(x), generator, prior
        self.groups = Pooled(x.ndim - 2) if weights is None else Weighted(weights)
        self.space = Space(self.x, x.shape[1] / x.numel() if weights is None else weights)
        self.power = self.groups.mean(abs2(self.x))

    def gaussian(self, index: int = 0) -> Tensor:
        """Fresh standard normal numbers, one for each particle. ``index`` is ignored."""
        x = self.x
        return normal_like(x, self.generator)


def affordable_particles(axes: int) -> int:
    """The number of particles for a run under a likelihood, whose time grows as particles × axes².

    It halves for every 40 axes, three times at most. Both numbers were chosen by experiment.
    """
    return PARTICLES >> min(3, axes // 40)


def stratified_signals(
    prior: Prior, shape: Sequence[int], like: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Draws (draws, 1, *shape) from the prior, stratified so that each component has its share."""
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


def sobol_normals(count: int, dimensions: int, seed: int, first: int = 0) -> Tensor:
    """Quasi-random standard normal points: their coordinates from ``first`` on, one in each row."""
    sobol = torch.quasirandom.SobolEngine(dimensions, scramble=True, seed=seed)
    # The points are multiples of 2⁻³⁰. Half a step keeps them off 0, whose quantile is −∞.
    return torch.special.ndtri(sobol.draw(count, dtype=torch.float64).T[first:] + 2.0**-31)


def prior_samples(
    prior: Prior, is_complex: bool, widened: bool = False, size: int = PARTICLES
) -> tuple[Tensor, Tensor, Tensor]:
    """About ``size`` quasi-random samples of x and of a unit Gaussian z, with their weights.

    Each of the prior's components gets the same number of samples, however rare it is. With
    ``widened``, z is importance sampled, which resolves events of probability down to 1e-12.
    """
    weights, means, variances = (field[:, None] for field in prior.components())
    # Sobol points are balanced only in powers of 2.
    count = 2 ** max(8 if size == PARTICLES else 4, int(math.log2(size / len(weights))))
    parts = 2 if is_complex else 1
    z, u = sobol_normals(count, 2 * parts, seed=0).to(weights.device).split(parts)
    width = _TAIL_WIDTH if widened else 1.0
    z, shares = width * z, torch.softmax((1 - width**2) / 2 * z.square().sum(0), 0)
    z, u = (torch.complex(*pair) / math.sqrt(2) if is_complex else pair[0] for pair in (z, u))
    # Standardizing u makes each component's mean and variance exact.
    x = means + root(variances) * (variances > 0) * (u - u.mean()) / u.std(correction=0)
    return x.flatten(), z.repeat(len(weights)), (weights * shares).flatten()
