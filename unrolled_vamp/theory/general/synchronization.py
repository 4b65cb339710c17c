"""Z₂ synchronization: find x in {±1}ᴺ from Y = (λ/N) x xᵀ + W, with W from the GOE."""

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_positive
from unrolled_vamp.networks.parts import MAX_DEPTH
from unrolled_vamp.theory.general.symmetric import SymmetricRecursion


def synchronization(strength: float, depth: int) -> SymmetricRecursion:
    """m = tanh(u);  u ← λ Y m − λ² ⟨1 − m²⟩ m_previous: the symmetric recursion with f = λ tanh.

    Call it on Y and a start u = γ x + √γ Z. The estimate of x is tanh(u).

    >>> synchronization(strength=1.5, depth=10)(torch.eye(4), torch.ones(4)).shape
    torch.Size([10, 4])
    """
    strength = check_positive("strength", strength)
    return SymmetricRecursion(lambda u, side: strength * torch.tanh(u), depth)


def synchronization_overlaps(strength: float, depth: int, start: float) -> Tensor:
    """The predicted ⟨x tanh(u)⟩ after each iteration, from γ = ``start``.

    The spike adds γ x to the Gaussian u, so q = E tanh(γ + √γ Z) and γ ← λ² q.

    >>> round(float(synchronization_overlaps(1.5, depth=30, start=0.1)[-1]), 3)
    0.692
    """
    strength, gamma = check_positive("strength", strength), check_positive("start", start)
    overlaps = [_overlap(gamma)]
    for _ in range(check_count("depth", depth, high=MAX_DEPTH)):
        overlaps.append(_overlap(strength**2 * overlaps[-1]))
    return torch.tensor(overlaps[1:], dtype=torch.float64)


def _overlap(gamma: float) -> float:
    z = torch.linspace(-10, 10, 2001, dtype=torch.float64)
    # E tanh = E tanh² here, and the square cannot round to less than 0.
    return float(torch.softmax(-z.square() / 2, 0) @ torch.tanh(gamma + gamma**0.5 * z).square())
