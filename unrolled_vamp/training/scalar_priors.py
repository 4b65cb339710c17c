"""Scalar priors fitted to the entries of example signals, or to their coefficients."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import TensorLike, abs2, matmul, seeded, to_double
from unrolled_vamp.priors.base import Components
from unrolled_vamp.priors.mixtures import GaussianMixture

# These bound the cost: the entries in which atoms are counted, and those on which EM runs.
_MAX_VALUES, _MAX_FITTED = 2**16, 2**13
# An atom is a value that at least this share of the entries have. Only the commonest are kept.
_ATOM_SHARE, _MAX_ATOMS = 0.02, 16


def fit_prior(values: TensorLike) -> GaussianMixture:
    """A scalar prior for the entries of an array of any shape, real or complex.

    Each value that makes up 2% of the entries, as zero does in sparse signals, is an atom. The rest
    get up to five Gaussians by EM, as many as the Bayesian information criterion supports.

    >>> prior = fit_prior([0.0] * 98 + [1.0, 3.0])
    >>> [field.tolist() for field in prior.components()]
    [[0.98, 0.02], [0.0, 2.0], [0.0, 1.0]]
    """
    values = to_double(check_finite("values", values).detach().cpu()).flatten().resolve_conj()
    if len(values) == 0:
        raise InputError("values is empty, so there is nothing to fit a prior to.")
    values = values[torch.randperm(len(values), generator=seeded(0, "entries"))[:_MAX_VALUES]]
    found = np.unique(values.numpy(), return_inverse=True, return_counts=True)
    distinct, places, counts = map(torch.from_numpy, found)
    commonest = counts.argsort(descending=True, stable=True)[:_MAX_ATOMS]
    atoms = commonest[counts[commonest] >= max(3, _ATOM_SHARE * len(values))]
    shares, rest = counts[atoms].double() / len(values), values[~torch.isin(places, atoms)]
    parts = [Components(shares, distinct[atoms], torch.zeros_like(shares))]
    if len(rest):
        floor = max(1e-14 * float(abs2(values).mean()), 1e-300)
        _, best = min(_gaussian_fits(rest[:_MAX_FITTED], floor), key=lambda fit: fit[0])
        parts.append(best._replace(weights=best.weights * len(rest) / len(values)))
    return GaussianMixture(*(torch.cat(fields) for fields in zip(*parts, strict=True)))


def _gaussian_fits(values: Tensor, floor: float) -> Iterator[tuple[float, Components]]:
    """Mixtures fitted by EM, each after half its Bayesian information criterion.

    EM starts from equal groups of the values. Sorted by distance from the median, they suit heavy
    tails, and sorted by value they suit several modes. No variance falls below ``floor``.
    """
    half = 1.0 if values.is_complex() else 0.5
    tails, modes = (values - median(values)).abs(), values.real
    for count, key in [(1, tails), (2, tails), (3, tails), (5, tails), (2, modes), (4, modes)]:
        if count > max(1, len(values) // 20):  # Each component needs 20 values.
            continue
        groups = key.argsort().argsort() * count // len(values)
        shares = torch.eye(count, dtype=torch.float64)[:, groups]
        for _ in range(60 if count > 1 else 1):
            sizes = shares.sum(1).clamp_min(1e-9)
            means = matmul(shares, values) / sizes
            distances = abs2(values - means[:, None])
            variances = ((shares * distances).sum(1) / sizes).clamp_min(floor)[:, None]
            logits = sizes.log()[:, None] - half * (distances / variances + variances.log())
            shares = logits.softmax(0)
        # Each component has three parameters, and each parameter costs ½ log n.
        criterion = 1.5 * count * math.log(len(values)) - float(logits.logsumexp(0).sum())
        yield criterion, Components(sizes / sizes.sum(), means, variances.squeeze(1))


def median(values: Tensor) -> Tensor:
    """The median along the first axis. That of complex values is taken part by part."""
    if values.is_complex():
        return torch.complex(median(values.real), median(values.imag))
    return values.median(0).values
