"""Random operators of every kind that one network for pictures should serve.

The ranges here define the problems that the shipped network's error map was fitted to.
"""

import cmath
import functools
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.iterative import feasible
from unrolled_vamp.operators.transforms.blockwise import Blockwise
from unrolled_vamp.operators.transforms.diagonal import Diagonal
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

# A block matrix costs a factorization, and a CT geometry long solves. So each of those families has
# this many members, which are cached.
_CACHED_OPERATORS = 40


class RandomProblems:
    """Draws operators for square patches of one size. Each family has a method of its name.

    ``real`` says whether the patches are real. ``plane`` holds each pixel's place in [−1, 1]², as a
    complex number.

    >>> RandomProblems(16, torch.Generator().manual_seed(0)).scrambled().input_shape
    (16, 16)
    """

    def __init__(self, size: int, generator: torch.Generator, real: bool = True) -> None:
        self.shape, self.generator, self.real = (size, size), generator, real
        axis = torch.linspace(-1, 1, size)
        self.plane = torch.complex(*torch.meshgrid(axis, axis, indexing="ij"))

    def _uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * float(torch.rand((), generator=self.generator))

    def _log_uniform(self, low: float, high: float) -> float:
        return math.exp(self._uniform(math.log(low), math.log(high)))

    def scrambled(self) -> Operator:
        """Compressed sensing of the whole picture."""
        return ScrambledDCT(self.shape, self._log_uniform(0.04, 0.9), int(self._uniform(0, 2**24)))

    def blocks(self) -> Operator:
        """Compressed sensing of each block by one matrix."""
        return _block_operator(self.shape, int(self._uniform(0, _CACHED_OPERATORS)))

    def fourier(self) -> Operator:
        """Samples of the Fourier transform."""
        return MaskedFourier(self._frequency_mask(lines=0.5), self.real and self._uniform() < 0.75)

    def mri(self) -> Operator:
        """Cartesian MRI, with 2 to 9 coils on a ring about the object."""
        count = int(self._log_uniform(2, 10))
        turns = torch.arange(count) / count + self._uniform()
        places = self._uniform(1.1, 1.8) * torch.exp(2j * math.pi * turns)
        offsets = self.plane - places[:, None, None]
        maps = offsets.sgn() / (offsets.abs() + 0.2) ** self._uniform(1, 3)
        inside = self._ellipse(0.7, 1.2) < 1
        mask = self._frequency_mask(lines=0.6)
        mask |= frequency_radius(self.shape) < self._uniform(0, 0.06)
        return MultiCoil(inside * maps / maps.norm(dim=0), torch.fft.fftshift(mask))

    def ct(self) -> Operator:
        """Parallel-beam CT."""
        return _scanner(self.shape, int(self._uniform(0, _CACHED_OPERATORS)))

    def _ellipse(self, least: float, most: float) -> Tensor:
        """The distance from the middle, 1 on an ellipse with half-axes in this range."""
        turned = self.plane * cmath.exp(1j * self._uniform(0, math.pi))
        down, across = self._uniform(least, most), self._uniform(least, most)
        return torch.hypot(turned.real / down, turned.imag / across)

    def pictures_for(self, x: Tensor, family: str, operator: Operator) -> Tensor:
        """The patches as pictures that suit the operator.

        Most scans show an object in empty space, and a complex operator's pictures have a phase.
        """
        x = x[..., : operator.input_shape[0], : operator.input_shape[1]]
        if self.real and family in ("mri", "ct") and self._uniform() < 0.8:
            depth = (1 - self._ellipse(0.55, 0.95)) * self.shape[0]
            x = x * depth.sigmoid().to(x.device) * (depth > -6).to(x.device)
        if operator.is_complex and not operator.real_signals and not x.is_complex():
            heights, waves = torch.randn(2, 3, 1, 1, generator=self.generator, dtype=torch.cfloat)
            phase = (heights * torch.exp(2j * (waves * self.plane).real)).real.sum(0)
            # Tissues differ in phase, so another patch adds fine detail to the smooth phase.
            fine = self._log_uniform(0.01, 0.5) * x.roll(1, 0).flip(-1).mT
            x = x * torch.exp(1j * (phase.to(x.device) + fine))
        return feasible(operator, x)

    def _frequency_mask(self, lines: float) -> Tensor:
        """Whole lines with the probability ``lines``, or else points, with DC at [0, 0]."""
        ratio, choice = self._log_uniform(0.08, 0.45), self._uniform()
        line = torch.fft.fftfreq(self.shape[0])[:, None].expand(self.shape)
        if choice < 0.45 * lines:  # Regular lines and a full centre, as clinical scanners take.
            is_regular = (line * len(line)).round() % int(self._uniform(1, 7)) == 0
            mask = is_regular | (line.abs() < self._uniform(0.015, 0.08))
        elif choice < lines:
            mask = cartesian_mask(self.shape, ratio, self.generator, self._uniform(0, 2.5))
        elif choice < 0.9:
            mask = variable_density_mask(self.shape, ratio, self.generator, self._uniform(1, 3.5))
        else:
            mask = variable_density_mask(self.shape, ratio, self.generator, self._uniform(), 0)
        if self._uniform() < 0.25:  # Partial Fourier leaves out most of one half of the lines.
            mask &= line > -self._uniform(0.05, 0.3)
        mask[0, 0] = True  # Every scanner measures the mean.
        return mask.T if self._uniform() < 0.5 else mask

    def blur(self) -> Operator:
        """A Gaussian, motion or random blur: circular, or cropped and subsampled up to fourfold."""
        choice, reach = self._uniform(), (self.shape[0] - 1) // 2
        if choice < 0.55:
            kernel = gaussian_kernel(min(self._log_uniform(0.7, 3.2), reach / 4))
        elif choice < 0.8:
            kernel = motion_kernel(min(self._uniform(3, 25), reach), self._uniform(0, 180))
        else:
            side = min(int(self._uniform(3, 14)), reach - 2)
            kernel = random_mask((side, side), min(1, self._uniform(0.1, 1.5)), self.generator)
            # Weight in the corners would be taken for FFT order.
            kernel = pad(kernel, (1, 1, 1, 1))
        kernel, step = (
            kernel / kernel.sum(),
            1 if self._uniform() < 0.5 else int(self._uniform(2, 5)),
        )
        if self._uniform() < 0.5:
            return Convolution(kernel, self.shape)
        side = (self.shape[0] - max(len(kernel), step + 1)) // step + 1
        return Blur(kernel, (side, side), step)

    def pixels(self) -> Operator:
        """Super-resolution, denoising, or inpainting of single pixels or of square holes."""
        choice = self._uniform()
        if choice < 0.2:  # Super-resolution: each block gives its mean.
            side = int(self._uniform(2, 5))
            return Blockwise(torch.full((1, side**2), side**-2), side, self.shape)
        if choice < 0.55:  # One elliptical hole, or a third of the time only denoising.
            return Mask(self._ellipse(0.05, 0.5) > (self._uniform() < 0.67) - 1e-6)
        if choice < 0.88:
            return Mask(random_mask(self.shape, self._log_uniform(0.08, 0.9), self.generator))
        side = int(self._uniform(2, 9))
        coarse = random_mask(
            [n // side + 1 for n in self.shape], self._uniform(0.5, 0.9), self.generator
        )
        coarse[0, 0] = True  # A small patch must not be all hole.
        holes = coarse.repeat_interleave(side, 0).repeat_interleave(side, 1)
        return Mask(holes[: self.shape[0], : self.shape[1]])

    def uneven(self, operator: Operator) -> Operator:
        """The operator under uneven noise, whitened as a call with ``weights=`` whitens it.

        The weights are independent, or drift along y as those of shot noise do. Some may be 0.
        """
        logs = torch.randn(operator.output_shape, generator=self.generator)
        if self._uniform() < 0.5:
            logs = logs.cumsum(0).cumsum(-1)
        weights = (self._uniform(0.3, 2) * (logs - logs.mean()) / logs.std()).exp()
        missing = max(0, self._uniform(-0.1, 0.1))
        weights *= torch.rand(weights.shape, generator=self.generator) >= missing
        return Diagonal(weights.sqrt().to(operator.device)) @ operator

    def noise_variances(self, family: str, count: int) -> Tensor:
        """A variance for each patch. Its deviation is ordinary, faint or 0."""
        level, kind, is_faint = torch.rand(3, count, generator=self.generator)
        # The share with faint noise or none. Compressed sensing is often simulated so.
        quiet = {"scrambled": 0.5, "blocks": 0.6, "mri": 0.1}.get(family, 0.25)
        unit = {"mri": 0.4, "ct": self.shape[0] / 8}.get(family, 1)
        factor = torch.where(kind > quiet, 50**level, 20**-level * (is_faint > 0.5))
        return (2e-3 * unit * factor).square()


@functools.lru_cache(_CACHED_OPERATORS)
def _block_operator(shape: tuple[int, int], index: int) -> Operator:
    """Member ``index`` of the family "blocks". The sampling ratio grows with the index."""
    side = (33, 33, 33, 32, 33, 33, 22, 16)[index % 8]
    ratio = 0.04 + 0.5 * (index / _CACHED_OPERATORS) ** 1.7
    gaussian = torch.randn(
        side**2, round(ratio * side**2), generator=torch.Generator().manual_seed(index)
    )
    if index % 13 == 12:  # Patterns of zeros and ones see a block's mean far better than the rest.
        return Blockwise((gaussian.T > 0) * 2 / side, side, shape)
    return Blockwise(torch.linalg.qr(gaussian).Q.T, side, shape)


@functools.lru_cache(_CACHED_OPERATORS)
def _scanner(shape: tuple[int, int], index: int) -> Operator:
    """Member ``index`` of the family "ct". Later ones have fewer views. Two in five miss angles."""
    views = max(3, round(shape[0] * 0.07 ** (index / _CACHED_OPERATORS)))
    span = 180 if index % 5 < 3 else 60 + 37 * index % 100
    angles = torch.arange(views) * (span / views) + 37 * index
    is_real_scan = index % 2 == 1  # A real scan has pixels that average, and a positive picture.
    pixels = "means" if is_real_scan else "bilinear"
    return Radon(shape, angles, pixels=pixels, nonnegative=is_real_scan)
