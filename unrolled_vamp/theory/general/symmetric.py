"""AMP on a symmetric random matrix (Bayati and Montanari 2011; Berthier et al. 2017)."""

from typing import Any

import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_count, check_positive
from unrolled_vamp.core.tensors import full_precision, seeded
from unrolled_vamp.networks.parts import MAX_DEPTH
from unrolled_vamp.operators.base import Operator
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
from unrolled_vamp.theory.general.limit import GaussianLimit, GaussianProcess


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
        self.depth, self.f = depth, UserFunctions("f", f, depth)

    def forward(self, matrix: Any, start: Any, side: Any = None) -> Tensor:
        """The iterates u¹ … u^depth, (depth, *batch, N), from u⁰ = ``start``.

        The matrix is an array, an operator, or a function that multiplies by it.
        """
        u = real_vectors("start", start)
        if isinstance(matrix, Operator) or not callable(matrix):
            matrix = operator_for(matrix, u, square=True)
        return self._iterate(matrix, u, side, onsager=True)

    def state_evolution(
        self, start: Any, side: Any = None, *, samples: int = SAMPLES, seed: int = 0
    ) -> GaussianLimit:
        """The law of u¹ … u^depth for entries distributed as those of ``start`` and ``side``.

        Expectations are means over ``samples`` draws, so they err by about 1/√samples.
        """
        u = repeated(start, samples)
        gaussians = GaussianProcess(seeded(seed, "state evolution"), u.shape[-1])
        return GaussianLimit(self._iterate(gaussians, u, side, onsager=False))

    def _iterate(self, multiply: Function, u: Tensor, side: Any, onsager: bool) -> Tensor:
        """The limit is the same recursion, with Gaussians for W m and with no Onsager term."""
        iterates, previous, side = [], u.new_zeros(()), side_information(side)
        with full_precision(u):
            for k in range(self.depth):
                m, slope = self.f(k, u, side)
                u, previous = multiply(m) - onsager * slope.mean(-1, keepdim=True) * previous, m
                iterates.append(u)
        return torch.stack(iterates)


def synchronization(strength: float, depth: int) -> SymmetricRecursion:
    """AMP for Z₂ synchronization, which finds x in {±1}ᴺ from Y = (λ/N) x xᵀ + W for a GOE W.

        m = tanh(u);    u ← λ Y m − λ² ⟨1 − m²⟩ m_previous

    That is the symmetric recursion with f = λ tanh, where λ is the ``strength``. Call it on Y and
    a start u = γ x + √γ Z. The estimate of x is tanh(u).

    >>> synchronization(strength=1.5, depth=10)(torch.eye(4), torch.ones(4)).shape
    torch.Size([10, 4])
    """
    strength = check_positive("strength", strength)
    return SymmetricRecursion(lambda u, side: strength * torch.tanh(u), depth)


def synchronization_overlaps(strength: float, depth: int, start: float) -> Tensor:
    """The predicted overlap q = ⟨x tanh(u)⟩ after each iteration, (depth,), from γ = ``start``.

    The spike adds γ x to the Gaussian u, so q = E tanh(γ + √γ Z) and γ ← λ² q.

    >>> round(float(synchronization_overlaps(1.5, depth=30, start=0.1)[-1]), 3)
    0.692
    """
    strength, gamma = check_positive("strength", strength), check_positive("start", start)
    z, overlaps = torch.linspace(-10, 10, 2001, dtype=torch.float64), []
    for _ in range(check_count("depth", depth, high=MAX_DEPTH) + 1):
        # E tanh equals E tanh² for this Gaussian, and the latter cannot round to less than 0.
        overlaps.append(torch.softmax(-z * z / 2, 0) @ torch.tanh(gamma + gamma**0.5 * z).square())
        gamma = strength**2 * float(overlaps[-1])
    return torch.stack(overlaps[1:])
