"""The parts of AMP with a variance for each entry (Rangan 2011)."""

from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Bounds, Message, resolution
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.base import State
from unrolled_vamp.operators.base import Operator, Problem

# While A x̂ is far less certain than y, a step on σ² is mostly chance, and may point below 0. So σ²
# falls to no less than this share in a layer, which is still faster than the error falls.
_FASTEST_FALL = 0.25
# The running mean spans about twenty layers, which is several of the turns that it averages.
_MEMORY = 0.95


class EntryVariances(NamedTuple):
    """What AMP keeps between layers when each entry has a variance."""

    squares: Operator
    """|A|²."""
    damping: float
    """The weight of the new values, in layers that have none of their own."""
    damped: tuple[Tensor, ...]
    """The x from which r steps, s = z/(v + σ²), and the precision 1/(v + σ²)."""
    sums: tuple[Tensor, ...]
    """The running sums of the layers' weights, and of their weighted r and t."""


def with_running_mean(state: State, problem: Problem) -> tuple[State, Message]:
    """The state with its (r, t) added to the running sums, and the mean (r, t) of the layers.

    Under a thin matrix, entries that share their strongest rows take turns to explain them, however
    much they are damped. The mean of the turns is up to 4 dB better than any one. Each layer counts
    as the inverse of its own variance, so that the early ones leave no trace.
    """
    assert state.message is not None
    kept, (r, t, groups) = state.get(EntryVariances), state.noisy
    error = groups.mean(state.message.variance) / problem.power
    weight = error.clamp_min(resolution(error.dtype)).reciprocal()
    pairs = zip(kept.sums, (torch.ones_like(weight), r, t), strict=True)
    total, r, t = sums = tuple(_MEMORY * old + weight * new for old, new in pairs)
    return state.keeping(kept._replace(sums=sums)), Message(r / total, t / total, groups)


def cavity(state: State) -> Message:
    """The state's (r, t), without the part of t that an entry's own variance has caused.

    That variance comes back through the entry's rows, times the sum of their squared shares in 1/t.
    It matters for error bars where a column has few non-zeros.
    """
    kept, (r, t, groups) = state.find(EntryVariances), state.noisy
    if not (kept and kept.squares.is_thin and (fourth_powers := kept.squares.entrywise(abs2))):
        return state.noisy
    assert state.divergence is not None
    precision = kept.damped[2].double()
    totals = kept.squares.adjoint_product(precision).square().clamp_min(1e-300)
    shares = fourth_powers.adjoint_product(precision.square()) / totals
    return Message(r, t / (1 + shares.to(t) * state.divergence), groups)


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
