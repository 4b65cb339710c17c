"""A record of every layer of one call."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.operators.base import Measurement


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
    """Whether an estimate is not finite or fits y worse than zero does, shaped (depth, *batch)."""
    states: tuple[Any, ...]
    """The layers' whole states."""


def diverged(estimate: Tensor, measurement: Measurement) -> Tensor:
    """Whether ‖y − A x̂‖ ≤ ‖y‖ fails, as it also does for NaN. Shaped (*batch,)."""
    operator, y = measurement.operator, measurement.y
    misfit = operator.sum_measurements(abs2(y - operator.product(estimate)))
    fits = (misfit <= operator.sum_measurements(abs2(y))) & misfit.isfinite()
    return ~fits.squeeze(-1)


def record(layers: Iterable[nn.Module], states: Iterable[Any], measurement: Measurement) -> Trace:
    """Stack the layers' states, each with an ``estimate`` and a ``noisy`` message."""
    states = tuple(states)
    axes = len(measurement.operator.input_shape)
    shape = states[0].estimate.shape

    def clipped(layer: Any, state: Any) -> Tensor:
        if not hasattr(layer, "clipped"):
            return state.estimate.new_zeros(shape[:-axes], dtype=torch.bool)
        return layer.clipped(state, measurement).flatten(-axes).any(-1).expand(shape[:-axes])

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
        torch.stack([diverged(state.estimate, measurement) for state in states]),
        states,
    )
