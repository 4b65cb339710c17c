"""The linear half of AMP with a variance for each entry (Rangan 2011)."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Bounds, Groups
from unrolled_vamp.operators.base import Operator, Problem

# While A x̂ is far less certain than y, a step on σ² is mostly chance, and may point below 0. So σ²
# falls to no less than this share in a layer, which is still faster than the error falls.
_FASTEST_FALL = 0.25


class EachEntry(Groups):
    """Each entry is a group of its own, so a denoiser returns the derivative of each."""

    def mean(self, field: Tensor) -> Tensor:
        return field


class EntryVariances(NamedTuple):
    """What AMP keeps between layers when each entry has a variance. The tensors are damped."""

    squares: Operator
    """|A|²."""
    damping: float
    """The weight of the new values, in layers that have none of their own."""
    point: Tensor | None = None
    """The x̂ from which r steps."""
    score: Tensor | None = None
    """s = z/(v + σ²), where v = |A|² Var[x] is the variance of A x̂."""
    precision: Tensor | None = None
    """1/(v + σ²)."""

    def towards(self, new: tuple[Tensor, Tensor, Tensor], weight: Tensor | None) -> Self:
        """Itself, moved towards a new point, score and precision. The first are taken whole."""
        if self.point is None or (weight is None and self.damping == 1):
            return self._make((*self[:2], *new))
        moved = (
            torch.lerp(old, each, self.damping if weight is None else weight.to(each.dtype))  # type: ignore[call-overload]
            for old, each in zip(self[2:], new, strict=True)
        )
        return self._make((*self[:2], *moved))


def entry_steps(squares: Operator, precision: Tensor, problem: Problem) -> Tensor:
    """t = 1/(|A|²ᵀ precision), within the guards. An unmeasured entry gets the largest."""
    low, high = Bounds().variance_limits(problem.power)
    return squares.adjoint_product(precision).clamp(1 / high, 1 / low).reciprocal()


def scored_noise(energy: Tensor, variance: Tensor, noise: Tensor, problem: Problem) -> Tensor:
    """σ² after a step of Fisher scoring on z ~ N(0, v + σ²), for the ``energy`` |z|² and this v.

        σ² ← Σ w (|z|² − v) / Σ w,    w = (v + σ²)⁻²

    If all rows have one v, then v + σ² becomes ‖z‖²/M, which is the textbook's variance.
    """
    operator, mask = problem.operator, problem.operator.measured(variance)
    weights = (1 + variance / operator.per_measurement(noise)) ** -2
    weights = weights if mask is None else weights * mask
    excess, total = map(operator.sum_measurements, (weights * (energy - variance), weights))
    return (excess / total).maximum(_FASTEST_FALL * noise).maximum(problem.noise_variance)
