"""Whether measurements look like the ones that a model was trained on.

A checkpoint records the range of a few summaries of its training measurements. Other units, an
added offset, a broken sensor or another kind of signal put a signal far outside that range.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# A summary may always lie this far outside its recorded range, even if that range is narrow.
MARGINS = {"level": math.log(2), "offset": 0.25, "peak": math.log(1.5), "quiet": math.log(1.5)}
# Structured signals leave some directions of y nearly empty, and signals of another kind do not.
# This many are recorded, if their energy is below this share of the mean and y is short enough.
_QUIET_DIRECTIONS = 8
_QUIET_SHARE = 0.02
_MAX_QUIET_LENGTH = 512


def summarize(y: Tensor, directions: list[list[float]] | None = None) -> dict[str, Tensor]:
    """Per signal of ``(count, ...)``: log RMS, mean over RMS, and log of the peak over RMS.

    With ``directions``, along which familiar measurements are quiet, also the log RMS along them.
    """
    y = y.detach().flatten(1).to(torch.promote_types(y.dtype, torch.float64))
    size = y.abs()
    level = size.square().mean(1).sqrt()
    summaries = {
        "level": level.log(),
        "offset": y.mean(1).real / level,
        "peak": (size.amax(1) / level).log(),
    }
    if directions:
        along = (y @ y.new_tensor(directions).T).abs().square().mean(1).sqrt()
        summaries["quiet"] = along.maximum(1e-4 * level).log()  # Below that lies rounding error.
    return summaries


def _quiet_directions(y: Tensor) -> list[list[float]] | None:
    """The directions with next to no energy, if the signals have such structure."""
    y = y.detach().flatten(1)
    count, length = y.shape
    if y.is_complex() or not 2 * _QUIET_DIRECTIONS <= length <= min(count / 3, _MAX_QUIET_LENGTH):
        return None
    y = y.double().nan_to_num(0, 0, 0)
    energies, directions = torch.linalg.eigh(y.T @ y)
    if energies[:_QUIET_DIRECTIONS].mean() > _QUIET_SHARE * energies.mean():
        return None
    return directions[:, :_QUIET_DIRECTIONS].T.round(decimals=8).tolist()


def measurement_statistics(y: Tensor) -> dict[str, Any]:
    """The range of each summary over ``y``, as JSON for a checkpoint's recipe."""
    directions = _quiet_directions(y[: len(y) // 2])  # The other half tests them.
    summaries = summarize(y, directions)
    finite = {name: value[value.isfinite()] for name, value in summaries.items()}
    return {"directions": directions} | {
        name: [value.quantile(share).item() for share in (0.005, 0.995)]
        for name, value in finite.items()
        if len(value) > 1
    }


def unfamiliar(y: Tensor, statistics: Mapping[str, Any]) -> dict[str, Tensor]:
    """For each summary, which signals lie outside its range by over half the range's width.

    >>> y = torch.randn(200, 50, generator=torch.Generator().manual_seed(0))
    >>> unfamiliar(torch.stack([y[0], 1000 * y[0]]), measurement_statistics(y))["level"]
    tensor([False,  True])
    """
    flags = {}
    for name, value in summarize(y, statistics.get("directions")).items():
        if name in statistics:
            low, high = statistics[name]
            margin = max(MARGINS[name], (high - low) / 2)
            too_low = (value < low - margin) & (name != "quiet")
            flags[name] = value.isfinite() & (too_low | (value > high + margin))
    return flags
