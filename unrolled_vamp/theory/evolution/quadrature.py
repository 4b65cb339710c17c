"""Quadrature over r = x + N(0, τ). The nodes form a message that a separable denoiser can take."""

import math

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Message, Weighted
from unrolled_vamp.priors.base import Prior

# The edges of the panels, in standard deviations: out to 12 on the real line, and to a radius of 9
# in the complex plane. The spacings are not round, so that no edge falls on a round threshold.
_REAL_EDGES = torch.arange(51, dtype=torch.float64) * 0.2377
_COMPLEX_EDGES = torch.arange(20, dtype=torch.float64) * 0.4753
# The numbers of points in a panel and of angles in the plane were chosen by experiment.
_ABSCISSAE, _WEIGHTS = (torch.from_numpy(part) for part in np.polynomial.legendre.leggauss(6))
_ANGLES = 48


def noisy_nodes(
    prior: Prior,
    variance: Tensor,
    denoiser: Denoiser,
    assumed: Tensor,
    is_complex: bool,
    scale: Tensor | float = 1.0,
) -> Message:
    """Nodes for r = x + N(0, ``variance``), as a message whose variance is ``assumed``.

    The message's ``groups.mean`` weights the nodes, so it gives an expectation over r.

    Each of the prior's components gets Gauss-Legendre panels in the distance from its mean. They
    are split at the denoiser's kinks, and refined wherever the denoiser or the true posterior
    varies on a smaller scale than the component. Fixed Gauss-Hermite nodes miss both, which moves
    the result by up to 1 dB. The kinks are placed for a denoiser whose input is ``scale`` times r.
    """
    grid = (_COMPLEX_EDGES if is_complex else _REAL_EDGES).to(variance.device)
    weights, means, variances = prior.components()
    regions = denoiser.turning_regions(assumed)
    centres = torch.cat([means, regions[0] / scale]).detach()
    widths = torch.cat([variances + variance, regions[1] / scale**2]).detach().sqrt()
    kinks = denoiser.kinks(assumed) / scale
    directions = grid.new_tensor([1.0, -1.0])
    if is_complex:
        # With every centre at 0 the integrand depends on |r| alone, so one angle is enough.
        turns = torch.arange(_ANGLES if centres.any() else 1, dtype=grid.dtype, device=grid.device)
        directions = torch.exp(2j * math.pi * (turns + 0.5) / _ANGLES)
    nodes, masses = [], []
    for weight, mean, spread in zip(weights, means, variances + variance, strict=True):
        own = grid * spread.detach().sqrt()
        # A region gets panels of its own if it is under half as wide as this component.
        narrow = widths < own[1] / grid[1] / 2
        offsets = torch.cat([-grid, grid]) * widths[narrow, None]
        refined = ((centres[narrow, None] - mean.detach()).abs() + offsets).abs().flatten()
        # The kinks are not detached: a threshold affects the divergence only by moving them.
        edges = torch.cat([torch.cat([own, refined]).unique(), (kinks - mean).abs()])
        radii, lengths = _panels(edges[edges <= own[-1]].sort().values)
        if is_complex:
            density = 2 * radii / spread * torch.exp(-radii.square() / spread)
        else:
            density = 2 * torch.exp(-radii.square() / (2 * spread)) / (2 * math.pi * spread).sqrt()
        nodes.append((mean + directions[:, None] * radii).flatten())
        masses.append((weight * density * lengths / len(directions)).repeat(len(directions)))
    return Message(torch.cat(nodes), assumed.reshape(1), Weighted(torch.cat(masses)))


def _panels(edges: Tensor) -> tuple[Tensor, Tensor]:
    """The Gauss-Legendre points and weights for the intervals between sorted edges."""
    half = edges.diff().unsqueeze(-1) / 2
    points = edges[:-1, None] + half * (1 + _ABSCISSAE.to(edges.device))
    return points.flatten(), (half * _WEIGHTS.to(edges.device)).flatten()
