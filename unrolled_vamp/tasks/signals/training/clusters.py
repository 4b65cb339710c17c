"""A Gaussian mixture over whole vectors, fitted to example signals."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2, matmul, seeded
from unrolled_vamp.denoisers.vector_mixture import VectorMixture, posterior_shares
from unrolled_vamp.tasks.signals.training.covariances import useful_rank
from unrolled_vamp.tasks.signals.training.examples import Examples

_MAX_NUMBERS = 2**24  # in all components' covariances
_MAX_SIGNALS = 10_000
_MIN_MEMBERS = 12
_DIMENSIONS = 64
_POOLED_FITS = 4
_PSEUDO_COUNTS = (30.0, 5.0, 1.0, 0.1, 1e-3)


class _Fit(NamedTuple):
    """Each signal's share in each component, and the made-up examples that each component gets."""

    error: float
    shares: Tensor
    pseudo_count: float
    white: bool


def fit_mixture(examples: Examples, gaussian: VectorMixture) -> VectorMixture | None:
    """The mixture that does best on the held-out signals; None if there is no room for one.

    It tries 2, 4, 8, ... components until more stop helping, and then pools several fits of the
    best size. Each covariance is shrunk towards ``gaussian``'s or towards a white one.
    """
    x = examples.signals[:: -(-len(examples.signals) // _MAX_SIGNALS)]
    generator, room = seeded(examples.seed, "clusters"), _MAX_NUMBERS // x.shape[1] ** 2
    # Clusters are found among the leading principal components, which is far cheaper.
    centred = x - x.mean(0)
    points = _principal(centred)
    fits: list[_Fit] = []
    for count in (2, 4, 8, 16, 32, 64):
        if count > min(room, len(x) / _MIN_MEMBERS):
            break
        if len(fits) > 3 and min(fit.error for fit in fits[-2:]) > min(f.error for f in fits[:-2]):
            break
        fits.append(_regularized(examples, gaussian, x, cluster(points, count, generator)))
    if not fits:
        return None
    best = min(fits, key=lambda fit: fit.error)
    if more := min(_POOLED_FITS, min(room, 128) // len(best.shares)) - 1:
        others = [cluster(points, len(best.shares), generator) for _ in range(more)]
        pooled = _regularized(examples, gaussian, x, torch.cat([best.shares, *others]))
        best = pooled if pooled.error < best.error - 0.05 else best
    identity = torch.eye(x.shape[1], dtype=torch.float64)
    sizes, means, scatters = _statistics(x, best.shares, identity)
    target = _target(gaussian, identity, best.white)
    covariances = _shrunk(scatters, sizes, target, best.pseudo_count)
    return VectorMixture.from_covariances(sizes, means, covariances, useful_rank(examples))


def _principal(centred: Tensor) -> Tensor:
    vectors = torch.linalg.eigh(centred.mH @ centred)[1] if len(centred.T) > _DIMENSIONS else None
    points = centred if vectors is None else centred @ vectors[:, -_DIMENSIONS:]
    return points / abs2(points).mean().sqrt()


def cluster(points: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """Each point's share in up to ``count`` Gaussians, (K, points), by k-means and then EM."""
    flat = torch.view_as_real(points).flatten(1) if points.is_complex() else points
    centres = flat[torch.randperm(len(flat), generator=generator)[:count]]
    for _ in range(5):
        shares = torch.eye(count, dtype=flat.dtype)[:, torch.cdist(flat, centres).argmin(1)]
        centres = shares @ flat / shares.sum(1, keepdim=True).clamp_min(1)
    identity = torch.eye(points.shape[1], dtype=flat.dtype)
    # A falling ridge keeps points free to change cluster, even where they are too few for a rank.
    for ridge in torch.logspace(0, -2.5, 20).tolist():
        sizes, means, scatters = _statistics(points, shares[shares.sum(1) > 0.5], identity)
        factors = torch.linalg.cholesky(scatters / sizes[:, None, None] + ridge * identity)
        whiteners = torch.linalg.solve_triangular(factors, identity.to(points.dtype), upper=False)
        distances = [
            abs2((points - mean) @ whitener.T).sum(1)
            for mean, whitener in zip(means, whiteners, strict=True)
        ]
        volumes = 2 * factors.diagonal(0, 1, 2).real.log().sum(1, keepdim=True)
        surprise = (torch.stack(distances) + volumes).unsqueeze(-1)
        shares = posterior_shares(sizes, surprise, points.is_complex()).squeeze(-1)
    return shares[shares.sum(1) > 0.5]


def _statistics(x: Tensor, shares: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each component's size, mean, and scatter matrix times ``matrix``."""
    sizes = shares.sum(1)
    means, scatters = matmul(shares, x) / sizes[:, None], []
    for share, mean in zip(shares, means, strict=True):
        members = share > 1e-4
        centred = x[members] - mean
        scatters.append(matmul(centred.T * share[members], matmul(centred.conj(), matrix)))
    return sizes, means, torch.stack(scatters)


def _target(gaussian: VectorMixture, matrix: Tensor, white: bool) -> Tensor:
    return gaussian.moments()[1] * matrix if white else gaussian.covariances_times(matrix)[0]


def _shrunk(scatters: Tensor, sizes: Tensor, target: Tensor, pseudo_count: float) -> Tensor:
    return (scatters + pseudo_count * target) / (sizes[:, None, None] + pseudo_count)


def _regularized(examples: Examples, gaussian: VectorMixture, x: Tensor, shares: Tensor) -> _Fit:
    """These clusters with the shrinkage that suits them."""
    adjoint = examples.matrix.mH
    sizes, means, scatters = _statistics(x, shares, adjoint)
    targets = {white: _target(gaussian, adjoint, white) for white in (False, True)}
    best = _Fit(math.inf, shares, _PSEUDO_COUNTS[0], False)
    for white, pseudo_count in itertools.product(targets, _PSEUDO_COUNTS):
        crosses = _shrunk(scatters, sizes, targets[white], pseudo_count)
        if (error := examples.mixture_error(sizes, means, crosses)) < best.error:
            best = _Fit(error, shares, pseudo_count, white)
    return best
