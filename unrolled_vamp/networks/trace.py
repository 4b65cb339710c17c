"""A record of every layer of one call."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.solver import Solution
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.health import health


class Trace(NamedTuple):
    """Every layer's results. Each tensor's first axis is the layer."""

    estimates: Tensor
    """x̂, shaped (depth, *batch, N)."""
    messages: Tensor
    """The denoiser's input r, shaped as the estimates."""
    variances: Tensor
    """The variance t that the denoiser was told: (depth, *batch), or per entry if it varies."""
    clipped: Tensor
    """Whether a guard or a bound acted on a signal, shaped (depth, *batch)."""
    diverged: Tensor
    """Whether the run has diverged, oscillates or fits y worse than zero does: (depth, *batch)."""
    states: tuple[State, ...]
    """The layers' whole states."""


def record(layers: Iterable[Any], runs: Iterable[Solution], likelihood: Likelihood | None) -> Trace:
    """Stack the runs, one for each layer."""
    runs = tuple(runs)
    problem, states = runs[0].problem, tuple(run.state for run in runs)
    axes = len(problem.operator.input_shape)
    shape = states[0].estimate.shape

    def clipped(layer: Any, state: Any) -> Tensor:
        if state.divergence is None:  # Then nothing was measured that a guard could act on.
            return state.estimate.new_zeros(shape[:-axes], dtype=torch.bool)
        return layer.clipped(state, problem).flatten(-axes).any(-1).expand(shape[:-axes])

    variances = [state.noisy.variance for state in states]
    if all(variance.shape[-axes:].numel() == 1 for variance in variances):
        variances = [v.flatten(-axes).squeeze(-1).expand(shape[:-axes]) for v in variances]
    else:
        variances = [variance.expand(shape) for variance in variances]
    return Trace(
        torch.stack([state.estimate for state in states]),
        torch.stack([state.noisy.value for state in states]),
        torch.stack(variances),
        torch.stack([clipped(*pair) for pair in zip(layers, states, strict=True)]),
        torch.stack([health(run, likelihood).failed for run in runs]),
        states,
    )
