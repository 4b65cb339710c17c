"""Whether measurements look like the ones that a model was trained on.

A checkpoint records the range of a few summaries of its training measurements. Other units, an
added offset or a broken sensor put a signal far outside that range.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

# How far outside its recorded range a summary may lie, at the least.
MARGINS = {"level": math.log(2), "offset": 0.25, "peak": math.log(1.5)}


def summarize(y: Tensor) -> dict[str, Tensor]:
    """Per signal of ``(count, ...)``: log RMS, mean over RMS, and log of the peak over RMS."""
    y = y.detach().flatten(1).to(torch.promote_types(y.dtype, torch.float64))
    size = y.abs()
    level = size.square().mean(1).sqrt()
    return {
        "level": level.log(),
        "offset": y.mean(1).real / level,
        "peak": (size.amax(1) / level).log(),
    }


def measurement_statistics(y: Tensor) -> dict[str, list[float]]:
    """The range of each summary over ``y``, as JSON for a checkpoint's recipe."""
    finite = {name: value[value.isfinite()] for name, value in summarize(y).items()}
    return {
        name: [value.quantile(share).item() for share in (0.005, 0.995)]
        for name, value in finite.items()
        if len(value) > 1
    }


def unfamiliar(y: Tensor, statistics: Mapping[str, Sequence[float]]) -> dict[str, Tensor]:
    """For each summary, which signals lie outside its range by over half the range's width.

    >>> y = torch.randn(200, 50, generator=torch.Generator().manual_seed(0))
    >>> unfamiliar(torch.stack([y[0], 1000 * y[0]]), measurement_statistics(y))["level"]
    tensor([False,  True])
    """
    flags = {}
    for name, value in summarize(y).items():
        if name in statistics:
            low, high = statistics[name]
            margin = max(MARGINS[name], (high - low) / 2)
            flags[name] = value.isfinite() & ((value < low - margin) | (value > high + margin))
    return flags
