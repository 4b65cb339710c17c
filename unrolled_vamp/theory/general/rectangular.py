"""AMP on a rectangular Gaussian matrix (Bayati and Montanari 2011; Berthier et al. 2017)."""

from typing import Any

import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.tensors import full_precision, seeded
from unrolled_vamp.theory.general.arguments import (
    SAMPLES,
    Function,
    Functions,
    UserFunctions,
    operator_for,
    real_vectors,
    repeated,
    side_information,
)
from unrolled_vamp.theory.general.limit import (
    GaussianLimit,
    GaussianLimits,
    GaussianProcess,
    Iterates,
)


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
        p = real_vectors("start", start)
        operator = operator_for(matrix, p, square=False)
        return self._iterate(operator, operator.adjoint, p, (side_p, side_q), onsager=True)

    def state_evolution(
        self,
        rows: int,
        start: Any,
        side_p: Any = None,
        side_q: Any = None,
        *,
        samples: int = SAMPLES,
        seed: int = 0,
    ) -> GaussianLimits:
        """The laws of both sequences for a matrix of ``rows`` × len(start).

        Expectations are means over ``samples`` draws, so they err by about 1/√samples.
        """
        rows, p = check_count("rows", rows, high=2**26), repeated(start, samples)
        generator, columns = seeded(seed, "state evolution"), p.shape[-1]
        to_q = GaussianProcess(generator, rows, gain=columns / rows)
        to_p = GaussianProcess(generator, columns)
        iterates = self._iterate(to_q, to_p, p, (side_p, side_q), onsager=False)
        return GaussianLimits(*map(GaussianLimit, iterates))

    def _iterate(
        self, multiply: Function, transpose: Function, p: Tensor, sides: Any, onsager: bool
    ) -> Iterates:
        """The limit is the same recursion, with Gaussians for the products and no Onsager terms."""
        (side_p, side_q), iterates, g = side_information(sides), [], p.new_zeros(1)
        with full_precision(p):
            for k in range(self.depth):
                e, slope = self.e(k, p, side_p)
                # g has M entries, except at k = 0, where it is zero.
                q = multiply(e) - onsager * slope.sum(-1, keepdim=True) / g.shape[-1] * g
                g, slope = self.g(k, q, side_q)
                p = transpose(g) - onsager * slope.mean(-1, keepdim=True) * e
                iterates.append((p, q))
        return Iterates(*map(torch.stack, zip(*iterates, strict=True)))
