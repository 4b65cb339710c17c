"""Random operators of every kind that one network for pictures should serve."""

import functools
import math

import torch
from torch import Tensor

from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.transforms.blockwise import Blockwise
from unrolled_vamp.operators.transforms.fourier import Convolution, MaskedFourier
from unrolled_vamp.operators.transforms.mask import Mask
from unrolled_vamp.operators.transforms.patterns import (
    cartesian_mask,
    gaussian_kernel,
    motion_kernel,
    random_mask,
    variable_density_mask,
)
from unrolled_vamp.operators.transforms.scrambled import ScrambledDCT

_BLOCK_OPERATORS = 40  # Each costs a factorization, so they are used again.


class Problems:
    """Draws operators on square patches of one size. Each method is one family."""

    def __init__(self, size: int, generator: torch.Generator) -> None:
        self.shape, self.generator = (size, size), generator

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * float(torch.rand((), generator=self.generator))

    def log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def scrambled(self) -> Operator:
        return ScrambledDCT(self.shape, self.log_uniform(0.04, 0.6), int(self.uniform(0, 2**24)))

    def blocks(self) -> Operator:
        return _block_operator(self.shape, int(self.uniform(0, _BLOCK_OPERATORS)))

    def fourier(self) -> Operator:
        ratio, choice = self.log_uniform(0.08, 0.45), self.uniform()
        if choice < 0.3:
            mask = cartesian_mask(self.shape, ratio, self.generator, self.uniform(0, 2.5))
            mask = mask.T if self.uniform() < 0.5 else mask
        elif choice < 0.9:
            mask = variable_density_mask(self.shape, ratio, self.generator, self.uniform(1, 3.5))
        else:
            mask = variable_density_mask(self.shape, ratio, self.generator, self.uniform(), 0)
        return MaskedFourier(mask, real=True)

    def blur(self) -> Operator:
        choice, reach = self.uniform(), (self.shape[0] - 1) // 2
        if choice < 0.55:
            kernel = gaussian_kernel(min(self.log_uniform(0.7, 3.2), reach / 4))
        elif choice < 0.8:
            kernel = motion_kernel(min(self.uniform(3, 25), reach), self.uniform(0, 180))
        else:
            side = min(int(self.uniform(3, 14)), reach)
            kernel = random_mask((side, side), min(1, self.uniform(0.1, 1.5)), self.generator)
        return Convolution(kernel / kernel.sum(), self.shape)

    def pixels(self) -> Operator:
        choice = self.uniform()
        if choice < 0.1:  # Enlarging.
            side = int(self.uniform(2, 5))
            return Blockwise(torch.full((1, side**2), side**-2), side, self.shape)
        if choice < 0.8:
            return Mask(random_mask(self.shape, self.log_uniform(0.08, 0.9), self.generator))
        side = int(self.uniform(2, 9))
        coarse = random_mask(
            [n // side + 1 for n in self.shape], self.uniform(0.5, 0.9), self.generator
        )
        holes = coarse.repeat_interleave(side, 0).repeat_interleave(side, 1)
        return Mask(holes[: self.shape[0], : self.shape[1]])

    def noise_variances(self, family: str, count: int) -> Tensor:
        """One for each patch. Compressed sensing is often simulated without noise; blur is not."""
        draws = torch.rand(2, count, generator=self.generator)
        silent = {"scrambled": 0.7, "blocks": 0.75, "blur": 0.05}.get(family, 0.25)
        return (2e-3 * 25 ** draws[0]).square() * (draws[1] > silent)


@functools.lru_cache(_BLOCK_OPERATORS)
def _block_operator(shape: tuple[int, int], index: int) -> Operator:
    side = (33, 33, 33, 32, 33, 33, 22, 16)[index % 8]
    ratio = 0.04 + 0.5 * (index / _BLOCK_OPERATORS) ** 1.7
    gaussian = torch.randn(
        side**2, round(ratio * side**2), generator=torch.Generator().manual_seed(index)
    )
    if index % 13 == 12:  # Patterns of zeros and ones see a block's mean far better than the rest.
        return Blockwise((gaussian.T > 0) * 2 / side, side, shape)
    return Blockwise(torch.linalg.qr(gaussian).Q.T, side, shape)
