"""Parallel-beam tomography, by the Fourier slice theorem."""

import math

import numpy as np
import scipy.fft
import scipy.sparse
import scipy.special
import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_detached, check_number, check_vector
from unrolled_vamp.core.entries import Map
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.shapes import Shape, check_shape
from unrolled_vamp.core.tensors import TensorLike, as_tensor, join_parts, split_parts, to_precision
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.operators.iterative import IterativeOperator
from unrolled_vamp.operators.matrices.sparse import Entries, Pattern, sparse_product
from unrolled_vamp.tasks.imaging.operators.blur import filter_picture

# The spectrum is computed on a twofold oversampled grid, and interpolated with a Kaiser-Bessel
# window this many samples wide. That is accurate to 1e-4.
_TAPS = 5
# The window's shape parameter, from Beatty, Nishimura and Pauly (2005).
_BETA = math.pi * math.sqrt((0.75 * _TAPS) ** 2 - 0.8)
# The most interpolated frequencies. It allows 2048 × 2048 with 3000 views, which takes about 7 GB.
_MOST_SAMPLES = 2**23


@register
class Radon(IterativeOperator):
    """The sums of x along parallel rays, in scikit-image's geometry.

    x is (*batch, H, W) and y is (*batch, angles, W): the transpose of scikit-image's sinogram. At
    an angle θ, in degrees, a pixel falls on detector

        (column − W // 2) cos θ − (row − H // 2) sin θ + centre,

    where ``centre``, the detector under the axis of rotation, is W // 2 unless it is given. It may
    be a fraction. x is bilinear between its pixels. Each view comes from a line through x's
    spectrum, so a product costs little more than an FFT, and the adjoint is exact.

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
    ) -> None:
        shape, degrees = check_shape("shape", shape), _check_angles(angles)
        if len(shape) != 2:
            raise InputError(f"shape must be one slice's (H, W), not {shape}. Slices are a batch.")
        height, width = shape
        axis = width // 2 if centre is None else check_number("centre", centre, 0, width - 1)
        # The FFT makes each view periodic. The period is so long that no part of the picture wraps
        # around onto the detector.
        reach = math.hypot(height // 2, width // 2) + max(axis, width - 1 - axis)
        period = scipy.fft.next_fast_len(math.ceil(reach) + 8)
        if len(degrees) * period > _MOST_SAMPLES:
            raise InputError(
                f"{len(degrees)} views of a {height} x {width} slice are over the limit of "
                f"{_MOST_SAMPLES // period:,} views at that size. Bin the detector."
            )
        super().__init__(shape, (len(degrees), width), iterations, tolerance)
        self.shape, self.angles, self.centre = shape, degrees.tolist(), centre
        self.grid = [scipy.fft.next_fast_len(max(2 * n, _TAPS), real=True) for n in shape]

        # Frequencies run up to 1 cycle a pixel, not ½, since the detector's samples are aliased.
        frequency = np.arange(period) / period
        radians = np.deg2rad(degrees.numpy(force=True))[:, None]
        down, across = -np.sin(radians) * frequency, np.cos(radians) * frequency
        matrix = _interpolation(down.ravel(), across.ravel(), self.grid)
        matrices = matrix, matrix.T.tocsr()
        self.pattern, self.transposed_pattern = (
            Pattern(torch.from_numpy(m.indptr), torch.from_numpy(m.indices)) for m in matrices
        )
        self.weights, self.transposed_weights = (
            nn.Buffer(torch.from_numpy(m.data), persistent=False) for m in matrices
        )
        response = _pixel_spectrum(down, across) * np.exp(-2j * np.pi * frequency * axis)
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
        lines = sparse_product(spectrum.flatten(-2), *self._entries(x))
        lines = lines.unflatten(-1, (len(self.angles), -1)) * self.response.like(x)
        return join_parts(torch.fft.ifft(lines).real[..., :width])

    def adjoint_product(self, y: Tensor) -> Tensor:
        if y.numel() == 0:
            return y.new_zeros(*y.shape[:-2], *self.shape)
        (height, width), response = self.shape, self.response.like(y)
        lines = torch.fft.fft(split_parts(y), response.shape[-1], norm="forward") * response.conj()
        spectrum = sparse_product(lines.flatten(-2), *self._entries(y)[::-1])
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

    def _entries(self, like: Tensor) -> list[Entries]:
        """The interpolation matrix and its transpose, in the precision of ``like``."""
        return [
            (self.pattern, to_precision(self.weights, like)),
            (self.transposed_pattern, to_precision(self.transposed_weights, like)),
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


def _pixel_spectrum(down: np.ndarray, across: np.ndarray) -> np.ndarray:
    """The Fourier transform of a bilinear pixel, at these frequencies."""
    return (np.sinc(down) * np.sinc(across)) ** 2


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
