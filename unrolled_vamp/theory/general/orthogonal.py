"""The recursion behind VAMP, on a Haar matrix (Rangan, Schniter and Fletcher 2017)."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import as_tensor, full_precision, seeded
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

Scale = Callable[[Tensor], Tensor | float]
Precision = Callable[[Tensor, Tensor], Tensor | float]


def _vamp_scale(divergence: Tensor) -> Tensor:
    return 1 / (1 - divergence)


def _vamp_precision(precision: Tensor, divergence: Tensor) -> Tensor:
    return precision * (1 - divergence) / divergence


class OrthogonalRecursion(nn.Module):
    """Two divergence-free steps, joined by an orthogonal matrix V.

        p = V u;    α₁ = ⟨f_p′⟩;   v = C₁(α₁) (f_p(p, w_p, γ₁) − α₁ p);   γ₂ = Γ₁(γ₁, α₁)
        q = Vᵀ v;   α₂ = ⟨f_q′⟩;   u = C₂(α₂) (f_q(q, w_q, γ₂) − α₂ q);   γ₁ = Γ₂(γ₂, α₂)

    For a Haar V both sequences tend to Gaussians, with E[PⱼPₖ] = E[UⱼUₖ] and E[QⱼQₖ] = E[VⱼVₖ].

    Args:
        f_p: ``f_p(p, side_p, precision)``, Lipschitz and entry by entry along the last axis, or
            a list with one function for each iteration. Autograd finds the derivative.
        f_q: ``f_q(q, side_q, precision)``, likewise.
        depth: the number of iterations.
        scales: C₁ and C₂; by default VAMP's 1/(1 − α).
        precisions: Γ₁ and Γ₂; by default VAMP's γ (1 − α)/α.
        first: which of the two lines runs first. ``start`` is u for "p", and v for "q".

    >>> from unrolled_vamp.operators.random.lazy import LazyHaar
    >>> f = lambda p, side, precision: torch.sin(p) / 2
    >>> recursion = OrthogonalRecursion(f, f, depth=2)
    >>> start = torch.full((20_000,), 2.0, dtype=torch.float64)
    >>> variances = recursion(LazyHaar(torch.ones(20_000), 20_000), start).q.square().mean(-1)
    >>> torch.allclose(variances[0], recursion.state_evolution(start).q.covariance[0, 0], rtol=0.05)
    True
    """

    def __init__(
        self,
        f_p: Functions,
        f_q: Functions,
        depth: int,
        *,
        scales: tuple[Scale, Scale] = (_vamp_scale, _vamp_scale),
        precisions: tuple[Precision, Precision] = (_vamp_precision, _vamp_precision),
        first: Literal["p", "q"] = "p",
    ) -> None:
        super().__init__()
        if first not in ("p", "q"):
            raise InputError(f'first must be "p" or "q", not {first!r}.')
        for name, pair in (("scales", scales), ("precisions", precisions)):
            if callable(pair) or len(pair) != 2 or not all(map(callable, pair)):
                raise InputError(f"{name} must be two functions: one for p and one for q.")
        self.f_p, self.f_q = UserFunctions("f_p", f_p, depth), UserFunctions("f_q", f_q, depth)
        self.depth, self.scales, self.precisions, self.first = depth, scales, precisions, first

    def forward(
        self, matrix: Any, start: Any, side_p: Any = None, side_q: Any = None, precision: Any = 1.0
    ) -> Iterates:
        """The iterates p and q, each (depth, *batch, N), from ``start`` and its ``precision``."""
        start = real_vectors("start", start)
        operator = operator_for(matrix, start, square=True)
        rotations = operator, operator.adjoint
        with full_precision(start):
            lengths = rotations[self.first == "q"](start).norm(dim=-1)
            if not torch.allclose(lengths, start.norm(dim=-1), rtol=1e-3):
                raise InputError("The matrix must be orthogonal, but it changes the norm of start.")
            return self._iterate(rotations, -1, start, (side_p, side_q), precision)

    def state_evolution(
        self,
        start: Any,
        side_p: Any = None,
        side_q: Any = None,
        precision: Any = 1.0,
        *,
        samples: int = SAMPLES,
        seed: int = 0,
    ) -> GaussianLimits:
        """The laws of both sequences for entries distributed as those of the arguments.

        Expectations are means over ``samples`` draws, so they err by about 1/√samples.
        """
        start, generator = repeated(start, samples), seeded(seed, "state evolution")
        gaussians = [GaussianProcess(generator, start.shape[-1]) for _ in "pq"]
        iterates = self._iterate(gaussians, None, start, (side_p, side_q), precision)
        return GaussianLimits(*map(GaussianLimit, iterates))

    def _iterate(
        self,
        rotations: Sequence[Function],
        axis: int | None,
        vector: Tensor,
        sides: tuple[Any, Any],
        precision: Any,
    ) -> Iterates:
        """The divergences are means over ``axis``: each signal's entries, or None for all."""
        sides, functions = side_information(sides), (self.f_p, self.f_q)
        precision = as_tensor(precision, "precision")
        iterates: tuple[list[Tensor], list[Tensor]] = [], []
        for k in range(self.depth):
            for half in (0, 1) if self.first == "p" else (1, 0):
                precision = torch.as_tensor(precision, dtype=vector.dtype, device=vector.device)
                rotated = rotations[half](vector)
                value, slope = functions[half](k, rotated, sides[half], precision)
                divergence = slope.mean(axis, keepdim=axis is not None)
                vector = self.scales[half](divergence) * (value - divergence * rotated)
                precision = self.precisions[half](precision, divergence)
                if vector.shape != rotated.shape or not vector.isfinite().all():
                    raise InputError(
                        f"C{half + 1} must give one finite number for each signal, but does not "
                        f"at iteration {k}, where α is {float(divergence.detach().mean()):.6g}."
                    )
                iterates[half].append(rotated)
        return Iterates(*map(torch.stack, iterates))
