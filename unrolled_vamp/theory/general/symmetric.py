"""AMP on a symmetric random matrix (Bayati and Montanari 2011; Berthier et al. 2017)."""

from typing import Any

import torch
from torch import Tensor, nn

from unrolled_vamp.core.tensors import seeded
from unrolled_vamp.theory.evolution.gaussian_process import GaussianProcess
from unrolled_vamp.theory.general import arguments
from unrolled_vamp.theory.general.functions import Functions, UserFunctions
from unrolled_vamp.theory.general.limit import GaussianLimit


class SymmetricRecursion(nn.Module):
    """mᵏ = fₖ(uᵏ, w);  uᵏ⁺¹ = W mᵏ − ⟨fₖ′⟩ mᵏ⁻¹, with m⁻¹ = 0.

    For W from the GOE, (u¹, u², …) tends to N(0, K) with Kₛ₊₁,ₜ₊₁ = E[fₛ(Zˢ, w) fₜ(Zᵗ, w)].

    Args:
        f: ``f(u, side)``, Lipschitz and entry by entry along the last axis, or a list with one
            function for each iteration. Autograd finds the derivative.
        depth: the number of iterations.

    >>> from unrolled_vamp.operators.random.lazy import LazyGOE
    >>> recursion = SymmetricRecursion(lambda u, side: torch.tanh(2 * u), depth=3)
    >>> start = torch.ones(20_000, dtype=torch.float64)
    >>> variances = recursion(LazyGOE(20_000), start).square().mean(-1)
    >>> predicted = recursion.state_evolution(start).covariance.diagonal()
    >>> torch.allclose(variances, predicted, rtol=0.05)
    True
    """

    def __init__(self, f: Functions, depth: int) -> None:
        super().__init__()
        self.depth = depth
        self.f = UserFunctions("f", f, depth)

    def forward(self, matrix: Any, start: Any, side: Any = None) -> Tensor:
        """The iterates u¹ … u^depth, (depth, *batch, N), from u⁰ = ``start``.

        The matrix is an array, an operator, or a function that multiplies by it.
        """
        u, side = arguments.vector(start), arguments.side_information(side)
        multiply = arguments.products(matrix, u, square=True, symmetric=True).forward
        iterates, previous = [], torch.zeros_like(u)
        for k in range(self.depth):
            m, slope = self.f(k, u, side)
            u, previous = multiply(m) - arguments.signal_mean(slope) * previous, m
            iterates.append(u)
        return torch.stack(iterates)

    def state_evolution(
        self, start: Any, side: Any = None, *, samples: int = arguments.SAMPLES, seed: int = 0
    ) -> GaussianLimit:
        """The law of u¹ … u^depth for entries distributed as those of ``start`` and ``side``.

        Expectations are means over ``samples`` draws, so they err by about 1/√samples.
        """
        u, side = arguments.repeated(start, samples), arguments.side_information(side)
        gaussian, iterates = GaussianProcess(seeded(seed, "state evolution")), []
        for k in range(self.depth):
            u = gaussian(self.f(k, u, side)[0])
            iterates.append(u)
        return GaussianLimit(torch.stack(iterates))
