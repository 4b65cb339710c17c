"""AMP on a rectangular Gaussian matrix (Bayati and Montanari 2011; Berthier et al. 2017)."""

import math
from typing import Any

import torch
from torch import nn

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.tensors import seeded
from unrolled_vamp.theory.evolution.gaussian_process import GaussianProcess
from unrolled_vamp.theory.general import arguments
from unrolled_vamp.theory.general.functions import Functions, UserFunctions
from unrolled_vamp.theory.general.limit import GaussianLimit, GaussianLimits, Iterates


class RectangularRecursion(nn.Module):
    """qᵏ = A eₖ(pᵏ) − (Σ eₖ′/M) gₖ₋₁(qᵏ⁻¹);  pᵏ⁺¹ = Aᵀ gₖ(qᵏ) − (Σ gₖ′/M) eₖ(pᵏ).

    For an M×N Gaussian A of variance 1/M both sequences tend to Gaussians, with
    E[QʲQᵏ] = (N/M) E[eⱼ eₖ] and E[Pʲ⁺¹Pᵏ⁺¹] = E[gⱼ gₖ].

    Args:
        e: ``e(p, side_p)`` on N entries, Lipschitz and entry by entry along the last axis, or a
            list with one function for each iteration. Autograd finds the derivative.
        g: ``g(q, side_q)``, likewise on M entries.
        depth: the number of iterations.

    >>> recursion = RectangularRecursion(lambda p, _: p, lambda q, _: q, depth=2)
    >>> limit = recursion.state_evolution(500, torch.ones(1000))
    >>> limit.q.covariance.diagonal().round(decimals=6).tolist()
    [2.0, 4.0]
    """

    def __init__(self, e: Functions, g: Functions, depth: int) -> None:
        super().__init__()
        self.depth = depth
        self.e, self.g = UserFunctions("e", e, depth), UserFunctions("g", g, depth)

    def forward(self, matrix: Any, start: Any, side_p: Any = None, side_q: Any = None) -> Iterates:
        """The iterates p¹ … p^depth and q⁰ … q^(depth−1), from p⁰ = ``start``."""
        p = arguments.vector(start)
        side_p, side_q = arguments.side_information((side_p, side_q))
        multiply, transpose, rows, _ = arguments.products(matrix, p, square=False)
        ps, qs, g = [], [], p.new_zeros(())
        for k in range(self.depth):
            e, slope = self.e(k, p, side_p)
            q = multiply(e) - slope.sum(-1, keepdim=True) / rows * g
            g, slope = self.g(k, q, side_q)
            p = transpose(g) - arguments.signal_mean(slope) * e
            ps.append(p)
            qs.append(q)
        return Iterates(torch.stack(ps), torch.stack(qs))

    def state_evolution(
        self,
        rows: int,
        start: Any,
        side_p: Any = None,
        side_q: Any = None,
        *,
        samples: int = arguments.SAMPLES,
        seed: int = 0,
    ) -> GaussianLimits:
        """The laws of both sequences for a matrix of ``rows`` × len(start).

        Expectations are means over ``samples`` draws, so they err by about 1/√samples.
        """
        rows = check_count("rows", rows, high=2**26)
        p = arguments.repeated(start, samples)
        side_p, side_q = arguments.side_information((side_p, side_q))
        generator = seeded(seed, "state evolution")
        to_q, to_p, ps, qs = GaussianProcess(generator), GaussianProcess(generator), [], []
        for k in range(self.depth):
            e = self.e(k, p, side_p)[0]
            q = to_q(e * math.sqrt(p.shape[-1] / rows), p.new_empty(*p.shape[:-1], rows))
            p = to_p(self.g(k, q, side_q)[0], p)
            ps.append(p)
            qs.append(q)
        return GaussianLimits(GaussianLimit(torch.stack(ps)), GaussianLimit(torch.stack(qs)))
