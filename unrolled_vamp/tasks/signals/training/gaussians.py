"""One Gaussian, or a mixture of Gaussians over whole vectors, fitted to example signals.

A sample covariance from few examples is noisy. Each one is therefore shrunk towards a simpler
target covariance, by the weight that gives the least error on the held-out signals.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import scipy.ndimage
import torch
from torch import Tensor

from unrolled_vamp.core.chunks import chunks
from unrolled_vamp.core.tensors import abs2, matmul, seeded
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.tasks.signals.learned import is_small
from unrolled_vamp.tasks.signals.posterior import MeasuredMixture
from unrolled_vamp.tasks.signals.stationary import BASES, StationaryGaussian, periodogram
from unrolled_vamp.tasks.signals.training.examples import MAX_RANK, Examples

# The weights of the target that are tried for one Gaussian.
_SHRINKAGES = (1.0, 0.7, 0.4, 0.2, 0.05, 1e-2, 1e-3, 1e-5, 1e-8, 0.0)
# The numbers of neighbouring frequencies over which a large signal's periodogram may be averaged,
# and the most directions of its covariance of low rank.
_SMOOTHINGS, _MAX_DIRECTIONS = (1, 3, 9, 27), 256
# In a mixture the target counts as this many extra examples, so small components shrink more.
_PSEUDO_COUNTS = (30.0, 5.0, 1.0, 0.1, 1e-3)
# These bound a mixture's cost: the entries of all its covariances together, the signals that it is
# fitted to, and the principal components among which its clusters are found.
_MAX_ENTRIES, _MAX_SIGNALS, _MAX_DIMENSIONS = 2**24, 10_000, 64
# The fewest signals per component, and the most clusterings and components in a pooled mixture.
# All three were chosen by experiment.
_MIN_MEMBERS, _MAX_POOLED, _MAX_COMPONENTS = 12, 4, 128


class _Shrinkage(NamedTuple):
    """The covariance (1 − weight) C + weight · target, and its held-out error in dB."""

    error: float
    target: Tensor
    weight: Any


def mean_signal(signals: Tensor, channels: int = 1) -> Tensor:
    """The examples' mean, or one constant for each channel if its pattern could be chance."""
    mean = signals.mean(0)
    level = mean.view(channels, -1).mean(1).repeat_interleave(len(mean) // channels)
    # Chance alone gives the mean a pattern of 1/count of the variance. We ask for 20 times that.
    chance = min(0.5, 20 / len(signals)) * abs2(signals - mean).mean()
    return mean if abs2(mean - level).mean() > chance else level


def stationary_bases(grid: tuple[int, ...], is_complex: bool) -> dict[str, Tensor]:
    """Bases, as orthonormal rows, in which a stationary signal's coefficients hardly correlate."""
    identity = torch.eye(math.prod(grid), dtype=torch.float64).unflatten(1, grid)
    cosines, waves = (inverse(identity, len(grid) - 1).flatten(1) for _, inverse in BASES.values())
    # Hartley's cos + sin is the real form of the Fourier basis.
    return {"cosine": cosines, "Fourier": waves if is_complex else waves.real + waves.imag}


def fit_gaussian(examples: Examples) -> VectorMixture | StationaryGaussian:
    """The Gaussian whose linear estimator does best on the held-out signals.

    Its covariance is shrunk towards a white or a stationary one. With few examples that is several
    dB better than the sample covariance. Large signals get a stationary covariance or one of low
    rank, since neither takes an N×N matrix.
    """
    mean = mean_signal(examples.signals, examples.grid[0])
    centred, one = examples.signals - mean, torch.ones(1, dtype=torch.float64)
    if not is_small(examples.shape):
        models: Iterable[VectorMixture | StationaryGaussian] = itertools.chain(
            _stationary(examples, mean, _SMOOTHINGS), [_low_rank(centred, mean)]
        )
        return min(models, key=lambda model: examples.error(examples.as_prior(model)))
    sample = (centred.T @ centred.conj() / len(centred))[None]
    crosses = matmul(sample, examples.matrix.mH)
    trials = _try_shrinkages(
        examples, one, mean[None], crosses, _targets(examples, mean), _SHRINKAGES
    )
    # Errors within 0.02 dB are decided for more shrinkage, which is safer on unseen signals.
    best = min(trials, key=lambda trial: trial.error - 0.02 * trial.weight**0.25)
    return _shrunk_mixture(examples, one, mean[None], sample, best)


def _stationary(
    examples: Examples, mean: Tensor, widths: Sequence[int]
) -> Iterator[StationaryGaussian]:
    """The examples' periodogram in each basis, averaged over so many frequencies on each axis."""
    centred, axes = (examples.signals - mean).unflatten(1, examples.grid), len(examples.grid) - 1
    for basis, edges in (("cosine", "reflect"), ("Fourier", "wrap")):
        spectrum = periodogram(centred, basis).numpy()
        for width in widths:
            smooth = spectrum
            for axis in range(axes):
                smooth = scipy.ndimage.convolve1d(smooth, [1 / width] * width, axis, mode=edges)
            yield StationaryGaussian(mean, smooth, basis)


def _low_rank(centred: Tensor, mean: Tensor) -> VectorMixture:
    """Probabilistic PCA. Half of the examples give the directions, and the rest their variances."""
    first, second = centred.tensor_split(2)
    bases = torch.linalg.svd(first[:_MAX_DIRECTIONS], full_matrices=False).Vh
    variances = abs2(matmul(second, bases.mH)).mean(0)
    floor = (abs2(second).sum(1).mean() - variances.sum()).relu() / (len(mean) - len(bases))
    return VectorMixture([1.0], mean[None], bases[None], variances[None], floor[None])


def _targets(examples: Examples, mean: Tensor) -> Iterator[Tensor]:
    """A white covariance with each channel's power, and a stationary one in each basis."""
    identity = torch.eye(len(mean), dtype=mean.dtype)
    powers = abs2(examples.signals - mean).mean(0).view(examples.grid[0], -1)
    yield powers.mean(1).repeat_interleave(powers.shape[1]) * identity
    for gaussian in _stationary(examples, mean, widths=[1]):
        yield gaussian.covariances_times(identity)[0]


def fit_mixture(
    examples: Examples, gaussian: VectorMixture | StationaryGaussian
) -> VectorMixture | None:
    """The mixture that does best on the held-out signals, or None if two components are too many.

    It tries 2, 4, 8, ... components until more stop helping, and then pools several clusterings
    of the best size. The covariances are shrunk towards that of ``gaussian`` or a white one.

    Later signals may have drifted away from every cluster, which held-out ones do not show. So one
    more component covers all the examples, and has half of the weight.
    """
    x = examples.signals[:: math.ceil(len(examples.signals) / _MAX_SIGNALS)]
    affordable = min(_MAX_COMPONENTS, _MAX_ENTRIES // x.shape[1] ** 2)
    counts = [k for k in (2, 4, 8, 16, 32, 64) if k <= min(affordable, len(x) / _MIN_MEMBERS)]
    if not counts:
        return None
    identity = torch.eye(x.shape[1], dtype=torch.float64)
    targets = gaussian.covariances_times(identity)[0], gaussian.moments()[1] * identity

    def best_shrinkage(clusters: Tensor) -> tuple[_Shrinkage, Tensor]:
        responsibilities = torch.cat([clusters, clusters.sum(0, keepdim=True)])
        sizes, means, crosses = _moments(x, responsibilities, examples.matrix.mH)
        weights = [count / (count + sizes[:, None, None]) for count in _PSEUDO_COUNTS]
        trials = _try_shrinkages(examples, sizes, means, crosses, targets, weights)
        return min(trials, key=lambda trial: trial.error), responsibilities

    points, generator = _principal_components(x), seeded(examples.seed, "clusters")
    fits = []
    for count in counts:
        fits.append(best_shrinkage(_cluster(points, count, generator)))
        errors = [shrinkage.error for shrinkage, _ in fits]
        if len(errors) > 3 and min(errors[-2:]) > min(errors[:-2]):
            break
    best, responsibilities = min(fits, key=lambda fit: fit[0].error)
    clusters = responsibilities[:-1]
    if more := min(_MAX_POOLED, affordable // len(clusters)) - 1:
        others = [_cluster(points, len(clusters), generator) for _ in range(more)]
        pooled = best_shrinkage(torch.cat([clusters, *others]))
        if pooled[0].error < best.error - 0.05:  # A smaller gain in dB does not repay the size.
            best, responsibilities = pooled
    return _shrunk_mixture(examples, *_moments(x, responsibilities, identity), best)


def _try_shrinkages(
    examples: Examples,
    sizes: Tensor,
    means: Tensor,
    crosses: Tensor,
    targets: Iterable[Tensor],
    weights: Sequence[float] | Sequence[Tensor],
) -> Iterator[_Shrinkage]:
    """Judge each target at each weight. ``crosses`` holds each sample covariance times Aᴴ."""
    for target in targets:
        target_cross = matmul(target, examples.matrix.mH)
        for weight in weights:
            shrunk = (1 - weight) * crosses + weight * target_cross
            yield _Shrinkage(examples.mixture_error(sizes, means, shrunk), target, weight)


def _shrunk_mixture(
    examples: Examples, sizes: Tensor, means: Tensor, covariances: Tensor, shrinkage: _Shrinkage
) -> VectorMixture:
    # M measurements say little about many more than M eigenvectors, so the others are merged.
    rank = max(512, 2 * len(examples.matrix)) if examples.has_matrix else MAX_RANK
    shrunk = (1 - shrinkage.weight) * covariances + shrinkage.weight * shrinkage.target
    return VectorMixture.from_covariances(sizes, means, shrunk, rank)


def _principal_components(x: Tensor) -> Tensor:
    """The signals' leading principal components, scaled to a mean square of 1."""
    points = x - x.mean(0)
    if points.shape[1] > _MAX_DIMENSIONS:
        points = points @ torch.linalg.eigh(points.mH @ points)[1][:, -_MAX_DIMENSIONS:]
    return points / abs2(points).mean().sqrt()


def _cluster(points: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """P(component | point), shaped (K, points), for K ≤ ``count`` Gaussians: k-means, then EM."""
    flat = torch.view_as_real(points).flatten(1) if points.is_complex() else points
    centres = flat[torch.randperm(len(flat), generator=generator)[:count]]
    for _ in range(5):
        members = torch.eye(count, dtype=flat.dtype)[:, torch.cdist(flat, centres).argmin(1)]
        centres = members @ flat / members.sum(1, keepdim=True).clamp_min(1)
    identity = torch.eye(points.shape[1], dtype=flat.dtype)
    # The E-step takes the points for measurements under A = I, with a noise that falls from step
    # to step. That keeps them free to change cluster, even where a covariance is singular.
    for noise in torch.logspace(0, -2.5, 20).double():
        occupied = members[members.sum(1) > 0.5]
        mixture = MeasuredMixture(identity, *_moments(points, occupied, identity))
        parts = chunks(points, len(occupied) * len(identity))
        members = torch.cat([mixture.e_step(part, noise)[0] for part in parts], 1).squeeze(-1)
    return members[members.sum(1) > 0.5]


def _moments(x: Tensor, responsibilities: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The M-step: each component's size, its mean, and its covariance times ``matrix``."""
    sizes = responsibilities.sum(1)
    means, scatters = matmul(responsibilities, x) / sizes[:, None], []
    for weights, mean in zip(responsibilities, means, strict=True):
        is_member = weights > 1e-4  # The other signals would add nothing but cost.
        centred = x[is_member] - mean
        scatters.append(matmul(centred.T * weights[is_member], matmul(centred.conj(), matrix)))
    return sizes, means, torch.stack(scatters) / sizes[:, None, None]
