"""One iteration for pictures, in the form that the operator allows."""

from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Bounds, Groups
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.layers.lmmse import LMMSEStage
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.operators.base import Measurement
from unrolled_vamp.tasks.imaging.scheduled import ScheduledState, ScheduledStep
from unrolled_vamp.tasks.imaging.turned import Turned
from unrolled_vamp.tasks.imaging.unet import UNetDenoiser

DIVERGENCE_BOUNDS = (1e-4, 0.9)


class ImageLayer(VAMPLayer):
    """An undamped :class:`VAMPLayer`, with two other steps on the same denoiser.

    ``grouped`` is damped, for operators with a variance for each block: their blocks share one
    matrix, so their errors are not independent. ``scheduled`` is for operators that do not mix.
    """

    def __init__(self, denoiser: Denoiser, index: int, depth: int) -> None:
        if index and isinstance(denoiser, UNetDenoiser):
            denoiser = Turned(denoiser, index)
        bounds = Bounds(divergence=DIVERGENCE_BOUNDS)
        final = LMMSEStage() if index == depth - 1 else None
        super().__init__(denoiser, None, None, bounds, True, final)
        self.grouped = VAMPLayer(denoiser, None, Tunable(0.8), bounds, True, final)
        self.scheduled = ScheduledStep(index / max(depth - 1, 1))

    def forward(self, state: Any, measurement: Measurement) -> Any:
        if isinstance(state, ScheduledState):
            return self.scheduled(state, measurement, self.denoiser, self.final is not None)
        if type(measurement.operator.groups) is not Groups:
            return self.grouped(state, measurement)
        return super().forward(state, measurement)

    def clipped(self, state: Any, measurement: Measurement) -> Tensor:
        if isinstance(state, ScheduledState):
            return torch.zeros_like(state.noisy.variance, dtype=torch.bool)
        return super().clipped(state, measurement)
