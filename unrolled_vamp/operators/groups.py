"""Variance groups: the entries of a signal that share one variance and one divergence."""

import torch
from torch import Tensor
from torch.nn import functional

from unrolled_vamp.core.messages import Groups


class Blocks(Groups):
    """One group for each block of a signal of this shape. Blocks at the far edges may be smaller.

    >>> Blocks((2,), (5,)).mean(torch.tensor([1.0, 3.0, 5.0, 7.0, 9.0]))
    tensor([2., 2., 6., 6., 9.])
    """

    def __init__(self, block: tuple[int, ...], shape: tuple[int, ...]) -> None:
        super().__init__(len(shape))
        self.block, self.shape = block, shape
        self.grid = tuple(-(-length // side) for length, side in zip(shape, block, strict=True))

    def split(self, x: Tensor) -> Tensor:
        """(*batch, *shape) to (*batch, blocks, entries), padded with zeros, all row by row."""
        padding: list[int] = []
        for length, side in zip(self.shape, self.block, strict=True):
            padding = [0, -length % side, *padding]
        x = functional.pad(x, padding) if any(padding) else x
        first = x.ndim - self.axes
        for axis, (count, side) in enumerate(zip(self.grid, self.block, strict=True)):
            x = x.unflatten(first + 2 * axis, (count, side))
        x = x.permute(*range(first), *range(first, x.ndim, 2), *range(first + 1, x.ndim, 2))
        return x.flatten(-self.axes).flatten(first, -2)

    def join(self, blocks: Tensor) -> Tensor:
        """The transpose of :meth:`split`."""
        first = blocks.ndim - 2
        x = blocks.unflatten(-1, self.block).unflatten(first, self.grid)
        for axis in range(first, first + self.axes):
            x = x.movedim(first + self.axes, axis + 1).flatten(axis, axis + 1)
        return x[(..., *(slice(length) for length in self.shape))]

    def spread(self, statistic: Tensor) -> Tensor:
        """(*batch, blocks, 1) to (*batch, *shape), constant on each block."""
        return self.join(statistic.expand(*statistic.shape[:-1], torch.Size(self.block).numel()))

    def mean(self, field: Tensor) -> Tensor:
        sizes = self.split(field.new_ones(self.shape)).sum(-1, keepdim=True)
        return self.spread(self.split(field).sum(-1, keepdim=True) / sizes)


class Subbands(Groups):
    """One group for each subband of wavelet coefficients, as :class:`WaveletBasis` lays them out.

    >>> Subbands(axes=1, levels=2).mean(torch.arange(8.0))
    tensor([0.5000, 0.5000, 2.5000, 2.5000, 5.5000, 5.5000, 5.5000, 5.5000])
    """

    def __init__(self, axes: int, levels: int) -> None:
        super().__init__(axes)
        self.levels = levels

    def mean(self, field: Tensor) -> Tensor:
        return self._band_means(field, self.levels, self.axes)

    def _band_means(
        self, field: Tensor, levels: int, axes_left: int, coarse: bool = True
    ) -> Tensor:
        """Halve ``field`` along each axis in turn, and go on to the next level in the coarse part.

        ``axes_left`` axes are still to be halved at this level. ``coarse`` says whether ``field``
        is the low-pass half along all the others.
        """
        if levels == 0:
            return super().mean(field).expand(field.shape)
        if axes_left == 0:
            return self._band_means(field, levels - 1 if coarse else 0, self.axes)
        low, high = field.tensor_split(2, -axes_left)
        halves = [
            self._band_means(low, levels, axes_left - 1, coarse),
            self._band_means(high, levels, axes_left - 1, coarse=False),
        ]
        return torch.cat(halves, -axes_left)
