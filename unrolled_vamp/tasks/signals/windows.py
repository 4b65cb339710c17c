"""A recording cut into overlapping windows, and their results joined again."""

import math

import torch
from torch import Tensor

from unrolled_vamp.core.chunks import chunks
from unrolled_vamp.core.errors import InputError

# A window's temporary arrays count as this many copies of it, when windows are put into chunks.
_COPIES = 32


class Windows:
    """The half-overlapping windows of recordings y (*batch, ..., samples), and their averages.

    A window's place is the number of its recording, and its first sample.

    Attributes:
        places, empty: the places of the windows that hold a measurement, and of the others.
    """

    def __init__(self, y: Tensor, weights: Tensor, shape: tuple[int, ...]) -> None:
        *others, self.size = shape
        self.shape, samples = y.shape, y.shape[-1]
        # A recording that is shorter than a window is continued by a gap.
        padding = 0, max(0, self.size - samples)
        self.y, self.weights = (
            torch.nn.functional.pad(each.reshape(-1, *others, samples), padding)
            for each in (y, weights)
        )
        last = self.y.shape[-1] - self.size
        starts = torch.tensor([*range(0, last, max(1, self.size // 2)), last])
        places = torch.cartesian_prod(torch.arange(len(self.y)), starts)
        holds_any = torch.cat([self.cut(p)[1].flatten(1).any(1).cpu() for p in self.chunks(places)])
        if not holds_any.any():
            raise InputError("Every sample of the recording is missing.")
        self.places, self.empty = places[holds_any], places[~holds_any]
        # Hann's window, moved by half a sample so that it is nowhere zero.
        self.taper = (
            torch.sin((torch.arange(self.size) + 0.5) * math.pi / self.size).to(weights) ** 2
        )
        self.sums = [torch.zeros_like(each) for each in (self.y, self.weights, self.weights)]
        self.total = self.taper.new_zeros(self.y.shape[-1])
        for start in starts.tolist():
            self.total[start : start + self.size] += self.taper

    def chunks(self, places: Tensor) -> tuple[Tensor, ...]:
        """These places, in chunks that are small enough to recover at once."""
        return chunks(places, _COPIES * self.y[0, ..., : self.size].numel())

    def cut(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """The windows of y and of its weights at these places."""
        values, weights = (
            each.unfold(-1, self.size, 1)[places[:, 0], ..., places[:, 1], :]
            for each in (self.y, self.weights)
        )
        return values.nan_to_num(), weights

    def add(self, places: Tensor, *fields: Tensor) -> None:
        """Add the estimates, the variances and how far the weights were lowered to the sums."""
        for total, field in zip(self.sums, fields, strict=True):
            tapered = (self.taper * field).expand(len(places), *field.shape[1:-1], self.size)
            for (row, start), window in zip(places.tolist(), tapered, strict=True):
                total[row, ..., start : start + self.size] += window

    def averages(self) -> tuple[Tensor, ...]:
        """The means of those three fields, shaped as y."""
        return tuple(
            s.div_(self.total)[..., : self.shape[-1]].reshape(self.shape) for s in self.sums
        )
