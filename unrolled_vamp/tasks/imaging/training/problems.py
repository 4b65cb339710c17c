"""Random operators of every kind that one network for pictures should serve."""

import cmath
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
    frequency_radius,
    gaussian_kernel,
    motion_kernel,
    random_mask,
    variable_density_mask,
)
from unrolled_vamp.operators.transforms.scrambled import ScrambledDCT
from unrolled_vamp.tasks.imaging.operators.blur import Blur
from unrolled_vamp.tasks.imaging.operators.coils import MultiCoil
from unrolled_vamp.tasks.imaging.operators.radon import Radon
from unrolled_vamp.tasks.imaging.profile import confine

_KEPT_OPERATORS = 40  # Each costs a factorization or long solves, so they are used again.


class Problems:
    """Draws operators on square patches of one size. Each method is one family."""

    def __init__(self, size: int, generator: torch.Generator, real: bool = True) -> None:
        self.shape, self.generator, self.real = (size, size), generator, real
        axis = torch.linspace(-1, 1, size)
        self.plane = torch.complex(*torch.meshgrid(axis, axis, indexing="ij"))

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * float(torch.rand((), generator=self.generator))

    def log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def scrambled(self) -> Operator:
        return ScrambledDCT(self.shape, self.log_uniform(0.04, 0.9), int(self.uniform(0, 2**24)))

    def blocks(self) -> Operator:
        return _block_operator(self.shape, int(self.uniform(0, _KEPT_OPERATORS)))

    def fourier(self) -> Operator:
        return MaskedFourier(self._samples(lines=0.3), self.real and self.uniform() < 0.85)

    def mri(self) -> Operator:
        count = int(self.log_uniform(2, 10))
        turns = torch.arange(count) / count + self.uniform()
        places = self.uniform(1.1, 1.8) * torch.exp(2j * math.pi * turns)
        offsets = self.plane - places[:, None, None]
        maps = offsets.sgn() / (offsets.abs() + 0.2) ** self.uniform(1, 3)
        inside = self._oval(0.7, 1.2) < 1
        mask = self._samples(lines=0.5)
        mask |= frequency_radius(self.shape) < self.uniform(0, 0.06)
        return MultiCoil(inside * maps / maps.norm(dim=0), torch.fft.fftshift(mask))

    def ct(self) -> Operator:
        return _scanner(self.shape, int(self.uniform(0, _KEPT_OPERATORS)))

    def _oval(self, least: float, most: float) -> Tensor:
        """The distance from the middle, 1 on an ellipse with half-axes in this range."""
        turned = self.plane * cmath.exp(1j * self.uniform(0, math.pi))
        down, across = self.uniform(least, most), self.uniform(least, most)
        return torch.hypot(turned.real / down, turned.imag / across)

    def subject(self, x: Tensor, family: str, operator: Operator) -> Tensor:
        """The patches as this operator's pictures: a scanner sees an object in empty space."""
        x = x[..., : operator.input_shape[0], : operator.input_shape[1]]
        if self.real and family in ("mri", "ct") and self.uniform() < 0.8:
            depth = (1 - self._oval(0.55, 0.95)) * self.shape[0]
            x = x * depth.sigmoid().to(x.device) * (depth > -6).to(x.device)
        if operator.is_complex and not operator.real_signals and not x.is_complex():
            heights, waves = torch.randn(2, 3, 1, 1, generator=self.generator, dtype=torch.cfloat)
            phase = (heights * torch.exp(2j * (waves * self.plane).real)).real.sum(0)
            fine = self.log_uniform(0.01, 0.5) * x.roll(1, 0).flip(-1).mT  # As tissues differ.
            x = x * torch.exp(1j * (phase.to(x.device) + fine))
        return confine(operator, x)

    def _samples(self, lines: float) -> Tensor:
        ratio, choice = self.log_uniform(0.08, 0.45), self.uniform()
        if choice < lines:
            mask = cartesian_mask(self.shape, ratio, self.generator, self.uniform(0, 2.5))
            mask = mask.T if self.uniform() < 0.5 else mask
        elif choice < 0.9:
            mask = variable_density_mask(self.shape, ratio, self.generator, self.uniform(1, 3.5))
        else:
            mask = variable_density_mask(self.shape, ratio, self.generator, self.uniform(), 0)
        return mask

    def blur(self) -> Operator:
        choice, reach = self.uniform(), (self.shape[0] - 1) // 2
        if choice < 0.55:
            kernel = gaussian_kernel(min(self.log_uniform(0.7, 3.2), reach / 4))
        elif choice < 0.8:
            kernel = motion_kernel(min(self.uniform(3, 25), reach), self.uniform(0, 180))
        else:
            side = min(int(self.uniform(3, 14)), reach)
            kernel = random_mask((side, side), min(1, self.uniform(0.1, 1.5)), self.generator)
        kernel, step = kernel / kernel.sum(), 1 if self.uniform() < 0.75 else 2
        if self.uniform() < 0.5:
            return Convolution(kernel, self.shape)
        side = (self.shape[0] - max(len(kernel), step + 1)) // step + 1
        return Blur(kernel, (side, side), step)

    def pixels(self) -> Operator:
        choice = self.uniform()
        if choice < 0.1:  # Enlarging.
            side = int(self.uniform(2, 5))
            return Blockwise(torch.full((1, side**2), side**-2), side, self.shape)
        if choice < 0.2:  # Denoising, and now and then one hole.
            return Mask(self._oval(0.05, 0.4) > (self.uniform() < 0.5) - 1e-6)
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
        silent = {"scrambled": 0.5, "blocks": 0.6, "blur": 0.05, "mri": 0.05}
        unit = {"mri": 0.4, "ct": self.shape[0] / 8}.get(family, 1)
        return (2e-3 * unit * 50 ** draws[0]).square() * (draws[1] > silent.get(family, 0.25))


@functools.lru_cache(_KEPT_OPERATORS)
def _block_operator(shape: tuple[int, int], index: int) -> Operator:
    side = (33, 33, 33, 32, 33, 33, 22, 16)[index % 8]
    ratio = 0.04 + 0.5 * (index / _KEPT_OPERATORS) ** 1.7
    gaussian = torch.randn(
        side**2, round(ratio * side**2), generator=torch.Generator().manual_seed(index)
    )
    if index % 13 == 12:  # Patterns of zeros and ones see a block's mean far better than the rest.
        return Blockwise((gaussian.T > 0) * 2 / side, side, shape)
    return Blockwise(torch.linalg.qr(gaussian).Q.T, side, shape)


@functools.lru_cache(_KEPT_OPERATORS)
def _scanner(shape: tuple[int, int], index: int) -> Operator:
    views = max(3, round(shape[0] * 0.07 ** (index / _KEPT_OPERATORS)))
    span = 180 if index % 7 else 100 + 2 * index
    return Radon(shape, torch.arange(views) * (span / views) + 37 * index)
