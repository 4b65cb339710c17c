"""Tomography with parallel or fan beams, by the Fourier slice theorem."""

import math

import numpy as np
import scipy.fft
import scipy.sparse
import scipy.special
import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import (
    check_count,
    check_detached,
    check_flag,
    check_number,
    check_vector,
)
from unrolled_vamp.core.entries import Map
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.shapes import Shape, check_shape
from unrolled_vamp.core.tensors import TensorLike, as_tensor, join_parts, split_parts, to_precision
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.operators.iterative import IterativeOperator
from unrolled_vamp.operators.matrices.sparse import Entries, Pattern, sparse_product
from unrolled_vamp.tasks.imaging.operators.blur import filter_picture
from unrolled_vamp.tasks.imaging.operators.fan import parallel_rays

# The spectrum is computed on a twofold oversampled grid, and interpolated with a Kaiser-Bessel
# window this many samples wide. That is accurate to 1e-4.
_TAPS = 5
# The window's shape parameter, from Beatty, Nishimura and Pauly (2005).
_BETA = math.pi * math.sqrt((0.75 * _TAPS) ** 2 - 0.8)
# The most interpolated frequencies. It allows 2048 × 2048 with 3000 views, which takes about 7 GB.
_MOST_SAMPLES = 2**23


@register
class Radon(IterativeOperator):
    """The integrals of x along rays, in scikit-image's geometry.

    x is (*batch, H, W) and y is (*batch, angles, detectors): the transpose of scikit-image's
    sinogram. At an angle θ, in degrees, a pixel lies across and along the beam at

        s = (column − W // 2) cos θ − (row − H // 2) sin θ,
        t = (column − W // 2) sin θ + (row − H // 2) cos θ.

    It falls on detector centre + s in a parallel beam, and centre + s d/(d − t) in a fan. Each
    parallel view comes from a line through x's spectrum, so a product costs little more than an
    FFT, and the adjoint is exact. A fan's rays are interpolated between close parallel views.

    Args:
        centre: the detector under the axis of rotation, which may be a fraction. By default it is
            ``detectors // 2``.
        detectors: how many there are, by default W. Each is one pixel wide at the axis.
        source_distance: d, the distance in pixels from a fan's source to the axis. The detector is
            flat.
        pixels: "bilinear" if x holds samples of a bilinear object and y integrals along thin lines,
            as in a simulation. "means" if x holds the mean over each pixel and y the mean over each
            detector, as in a real scan.
        nonnegative: whether x is an attenuation, which the picture network then keeps at 0 or more.

    >>> point = torch.zeros(9, 9)
    >>> point[4, 6] = 1
    >>> Radon((9, 9), [0, 90, 180])(point).argmax(-1)
    tensor([6, 4, 2])
    """

    def __init__(
        self,
        shape: Shape,
        angles: TensorLike,
        centre: float | None = None,
        iterations: int = 200,
        tolerance: float | None = None,
        *,
        detectors: int | None = None,
        source_distance: float | None = None,
        pixels: str = "bilinear",
        nonnegative: bool = False,
    ) -> None:
        shape, degrees = check_shape("shape", shape), _check_angles(angles)
        if len(shape) != 2:
            raise InputError(f"shape must be one slice's (H, W), not {shape}. Slices are a batch.")
        if pixels not in ("bilinear", "means"):
            raise InputError(f'pixels must be "bilinear" or "means", not {pixels!r}.')
        width = shape[1] if detectors is None else check_count("detectors", detectors)
        axis = width // 2 if centre is None else check_number("centre", centre, 0, width - 1)
        super().__init__(shape, (len(degrees), width), iterations, tolerance)
        self.shape, self.angles, self.centre = shape, degrees.tolist(), centre
        self.detectors, self.source_distance, self.pixels = detectors, source_distance, pixels
        self.nonnegative = check_flag("nonnegative", nonnegative)
        # Beam hardening and scatter bend a real scan's line integrals by a few percent.
        self.model_error = 0.02 if pixels == "means" else 0.0
        self.grid = [scipy.fft.next_fast_len(max(2 * n, _TAPS), real=True) for n in shape]

        # The FFT makes each view periodic. The period is so long that no part of the picture wraps
        # around onto the detector.
        radius = math.hypot(shape[0] // 2, shape[1] // 2)
        period = scipy.fft.next_fast_len(math.ceil(radius + max(axis, width - 1 - axis)) + 8)
        radians = np.deg2rad(degrees.numpy(force=True))
        self.fan: _SparseMap | None = None
        if source_distance is not None:
            offsets, axis = np.arange(width) - axis, 0
            radians, matrix = parallel_rays(radians, offsets, source_distance, radius, period)
            self.fan = _SparseMap(matrix)
        if len(radians) * period > _MOST_SAMPLES:
            raise InputError(
                f"{len(radians)} parallel views of a {shape[0]} x {shape[1]} slice are over the "
                f"limit of {_MOST_SAMPLES // period:,} views at that size. Bin the detector."
            )

        # Frequencies run up to 1 cycle a pixel, not ½, since the detector's samples are aliased.
        frequency = np.arange(period) / period
        down, across = np.outer(-np.sin(radians), frequency), np.outer(np.cos(radians), frequency)
        self.lines = _SparseMap(_interpolation(down.ravel(), across.ravel(), self.grid))
        response = _pixel_spectrum(down, across, pixels) * np.exp(-2j * np.pi * frequency * axis)
        response[:, 1:] *= 2  # This counts the negative frequencies, which are the conjugates.
        taper = np.outer(*map(_taper, shape, self.grid))
        # Rounded to single precision, so that float32 and float64 inputs see the same matrix.
        self.response = FixedArray(torch.from_numpy(response).to(torch.complex64), persistent=False)
        self.taper = FixedArray(torch.from_numpy(taper).float(), persistent=False)
        self.to(degrees.device).calibrate()

    def check_measurements(self, y: TensorLike) -> Tensor:
        y = as_tensor(y, "y")
        if y.shape[-2:] == self.output_shape[::-1] != self.output_shape:
            raise InputError(
                f"y has shape {tuple(y.shape)}, but it must end in {self.output_shape}: a row for "
                "each angle. Swap its last two axes, as for a sinogram from scikit-image."
            )
        return super().check_measurements(y)

    def product(self, x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x.new_zeros(*x.shape[:-2], *self.output_shape)
        (height, width), (rows, columns) = self.shape, self.grid
        padded = nn.functional.pad(
            split_parts(x) * self.taper.like(x), (0, columns - width, 0, rows - height)
        )
        spectrum = torch.fft.fft2(padded.roll((-(height // 2), -(width // 2)), (-2, -1)))
        response = self.response.like(x)
        lines = self.lines(spectrum.flatten(-2)).unflatten(-1, response.shape) * response
        if self.fan is None:
            return join_parts(torch.fft.ifft(lines).real[..., : self.output_shape[1]])
        views = 2 * torch.fft.ifft(lines, 2 * response.shape[1]).real  # Two samples a pixel.
        return join_parts(self.fan(views.flatten(-2)).unflatten(-1, self.output_shape))

    def adjoint_product(self, y: Tensor) -> Tensor:
        if y.numel() == 0:
            return y.new_zeros(*y.shape[:-2], *self.shape)
        (height, width), response = self.shape, self.response.like(y)
        count, period = response.shape
        if self.fan is None:
            lines = torch.fft.fft(split_parts(y), period, norm="forward")
        else:
            views = self.fan.transposed(split_parts(y).flatten(-2)).unflatten(-1, (count, -1))
            lines = 2 * torch.fft.fft(views, norm="forward")[..., :period]
        spectrum = self.lines.transposed((lines * response.conj()).flatten(-2))
        padded = torch.fft.ifft2(spectrum.unflatten(-1, self.grid), norm="forward").real
        x = padded.roll((height // 2, width // 2), (-2, -1))[..., :height, :width]
        return join_parts(x * self.taper.like(y))

    def preconditioner(self, ridge: Tensor) -> Map:
        """The ramp filter, made flat above the frequency at which the views no longer overlap.

        Each view measures one line through the spectrum, so AᴴA is roughly a filter whose gain is
        the density of those lines.
        """
        down = torch.fft.fftfreq(self.grid[0], dtype=ridge.dtype, device=ridge.device)[:, None]
        across = torch.fft.rfftfreq(self.grid[1], dtype=ridge.dtype, device=ridge.device)
        side = max(self.shape)
        overlap = len(self.angles) / (math.pi * torch.hypot(down, across).clamp_min(0.5 / side))
        power = overlap.clamp_min(1.5 * side)
        gains = (power + self.per_signal(ridge)).reciprocal()
        return lambda x: filter_picture(x, gains, self.grid)


class _SparseMap(nn.Module):
    """A real sparse matrix on the last axis. It derives from the geometry, and so is not saved."""

    def __init__(self, matrix: scipy.sparse.csr_array) -> None:
        super().__init__()
        matrices = matrix, matrix.T.tocsr()
        self.pattern, self.transposed_pattern = (
            Pattern(torch.from_numpy(m.indptr), torch.from_numpy(m.indices)) for m in matrices
        )
        self.values, self.transposed_values = (
            nn.Buffer(torch.from_numpy(m.data), persistent=False) for m in matrices
        )

    def forward(self, x: Tensor) -> Tensor:
        return sparse_product(x, *self._entries(x))

    def transposed(self, y: Tensor) -> Tensor:
        return sparse_product(y, *self._entries(y)[::-1])

    def _entries(self, like: Tensor) -> list[Entries]:
        """The matrix and its transpose, in the precision of ``like``."""
        return [
            (self.pattern, to_precision(self.values, like)),
            (self.transposed_pattern, to_precision(self.transposed_values, like)),
        ]


def _check_angles(angles: TensorLike) -> Tensor:
    degrees = check_vector("angles", check_detached("angles", angles))
    if degrees.is_complex():
        raise InputError("angles must be real numbers of degrees.")
    span = float(degrees.max() - degrees.min())
    if 0 < span < 2.01 * math.pi and degrees.abs().max() < 4 * math.pi and degrees.frac().any():
        raise InputError(
            f"The angles span only {span:.3g}, so they look like radians, but they must be "
            "degrees. Pass numpy.rad2deg(angles). If the scan is really so narrow, add 360."
        )
    return degrees.double()


def _pixel_spectrum(down: np.ndarray, across: np.ndarray, pixels: str) -> np.ndarray:
    """The Fourier transform of one pixel as the detector sees it, at these frequencies.

    A bilinear object's means over the pixels are its samples filtered by (1, 6, 1)/8 along each
    axis. So "means" undoes that filter, and then averages over a detector's width.
    """
    bilinear = (np.sinc(down) * np.sinc(across)) ** 2
    if pixels == "bilinear":
        return bilinear
    averaging = (3 + np.cos(2 * np.pi * down)) * (3 + np.cos(2 * np.pi * across)) / 16
    return bilinear / averaging * np.sinc(np.hypot(down, across))


def _interpolation(down: np.ndarray, across: np.ndarray, grid: list[int]) -> scipy.sparse.csr_array:
    """The matrix that reads a spectrum on ``grid`` at these frequencies, in cycles a pixel."""
    places, weights = [], []
    for frequency, length in ((down, grid[0]), (across, grid[1])):
        position = frequency[:, None] * length
        nearest = np.ceil(position - _TAPS / 2) + np.arange(_TAPS)
        height = np.sqrt(np.maximum(1 - (2 * (nearest - position) / _TAPS) ** 2, 0))
        places.append((nearest % length).astype(np.int32))
        weights.append((scipy.special.i0(_BETA * height) / np.sinh(_BETA)).astype(np.float32))
    indices = places[0][:, :, None] * np.int32(grid[1]) + places[1][:, None, :]
    values = weights[0][:, :, None] * weights[1][:, None, :]
    starts = np.arange(len(down) + 1, dtype=np.int32) * np.int32(_TAPS**2)
    size = (len(down), math.prod(grid))
    matrix = scipy.sparse.csr_array((values.ravel(), indices.ravel(), starts), size)
    matrix.sort_indices()
    return matrix


def _taper(length: int, grid: int) -> np.ndarray:
    """The deapodization of gridding: one over the window's Fourier transform, at each pixel."""
    root = np.sqrt(_BETA**2 - (np.pi * _TAPS * (np.arange(length) - length // 2) / grid) ** 2)
    return root * np.sinh(_BETA) / (_TAPS * np.sinh(root))
