"""A small CNN over signals of one to three axes, which a context vector steers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

# Neighbouring entries along the last axis are paired into channels, which halves the work.
_STRIDE = 2
SUMMARY = 8
"""The number of hidden channels whose means a CNN gives as its summary."""


class ModulatedCNN(nn.Module):
    """Residual dilated convolutions over a signal, whose channels a context vector modulates.

    It maps features (count, *lengths, inputs) and a context (count, context) to (count, *lengths,
    outputs), for signals of so many ``axes``. The last layer starts at zero, so the untrained
    output is zero.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        context: int,
        channels: int,
        dilations: Sequence[int],
        axes: int = 1,
    ) -> None:
        super().__init__()
        layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1]
        self.head = layer(_STRIDE * inputs, channels, 3, padding=1)
        self.blocks = nn.ModuleList(layer(channels, channels, 3, 1, d, d) for d in dilations)
        self.tail = layer(channels, _STRIDE * outputs, 3, padding=1)
        self.context = nn.Sequential(nn.Linear(context, 32), nn.SiLU())
        self.modulation = nn.Linear(32, channels * (len(dilations) + 1))
        for weight in (*self.tail.parameters(), *self.modulation.parameters()):
            nn.init.zeros_(weight)

    def forward(self, features: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and a summary: the means over the signal of a few last hidden channels."""
        length, dtype = features.shape[-2], features.dtype
        features = functional.pad(features.to(self.head.weight.dtype), (0, 0, 0, -length % _STRIDE))
        pairs = features.unflatten(-2, (-1, _STRIDE)).flatten(-2)
        # Vectors become pictures one row high. With channels last, CPUs convolve those fastest.
        pairs = (pairs.unsqueeze(1) if pairs.ndim == 3 else pairs).movedim(-1, 1)
        modulation = self.modulation(self.context(context.to(features.dtype)))
        modulation = modulation.unflatten(1, (-1, *(1,) * (pairs.ndim - 2)))
        shift, *gains = modulation.chunk(len(self.blocks) + 1, 1)
        hidden = _convolve(self.head, pairs) + shift
        for block, gain in zip(self.blocks, gains, strict=True):
            hidden = hidden + _convolve(block, functional.silu(hidden * (1 + gain)))
        output = _convolve(self.tail, hidden).movedim(1, -1).unflatten(-1, (_STRIDE, -1))
        output = output.flatten(1 if features.ndim == 3 else -3, -2)[..., :length, :]
        return output.to(dtype), hidden[:, :SUMMARY].flatten(2).mean(2).to(dtype)


def _convolve(layer: Any, features: Tensor) -> Tensor:
    """Apply a convolution. A ``Conv1d`` gets pictures of one row."""
    if layer.weight.ndim > 3:
        return layer(features)
    step = layer.dilation[0]
    return functional.conv2d(
        features, layer.weight.unsqueeze(2), layer.bias, padding=(0, step), dilation=(1, step)
    )
