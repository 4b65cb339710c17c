"""The blur of a real camera, which reaches past the picture's edges."""

import math

import scipy.fft
import torch
from torch import Tensor
from torch.nn import functional

from unrolled_vamp.core.checks import check_count, check_detached, check_nonzero
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.shapes import Shape, check_shape
from unrolled_vamp.core.tensors import (
    TensorLike,
    as_tensor,
    join_parts,
    real_dtype,
    split_parts,
    to_double,
)
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.operators.iterative import IterativeOperator


@register
class Blur(IterativeOperator):
    """y = (kernel ∗ x)[::step, ::step], a "valid" convolution in which nothing wraps around.

    y is (*batch, *shape). x is larger by the size of the kernel, since light from beyond the edges
    of y is blurred into it. :meth:`crop` gives the part of x that lies under y. With ``step=2``,
    recovering x is super-resolution.

    The kernel is convolved, not correlated: a bright pixel becomes a copy of the kernel, whose
    centre is at index ``length // 2`` of each axis.

    >>> camera = Blur(torch.ones(3, 3) / 9, (4, 6), step=2)
    >>> camera.input_shape, camera.crop(torch.ones(9, 13)).shape
    ((9, 13), torch.Size([8, 12]))
    """

    def __init__(
        self,
        kernel: TensorLike,
        shape: Shape,
        step: int = 1,
        iterations: int = 200,
        tolerance: float | None = None,
    ) -> None:
        kernel, shape = _check_kernel(kernel), check_shape("shape", shape)
        if len(shape) != 2:
            raise InputError(f"shape must be y's (H, W), not {shape}. Leave colour channels out.")
        step = check_count("step", step, high=64)
        rows, columns = (math.ceil(max(step - length, 0) / 2) for length in kernel.shape)
        # A kernel smaller than the step is padded, so that x covers everything that crop returns.
        taps = functional.pad(kernel, (columns, columns, rows, rows))
        sides = [(n - 1) * step + k for n, k in zip(shape, taps.shape, strict=True)]
        super().__init__(check_shape("The shape of x", sides), shape, iterations, tolerance)
        self.kernel, self.shape, self.stride = FixedArray(kernel), shape, step
        self.margins = [length - 1 for length in taps.shape]
        self.padded = [scipy.fft.next_fast_len(side, real=True) for side in sides]
        self.response = FixedArray(torch.fft.rfft2(taps, self.padded))
        self.to(kernel.device)

    def config(self) -> dict[str, object]:
        names = ("kernel", "shape", "iterations", "tolerance")
        return {name: getattr(self, name) for name in names} | {"step": self.stride}

    def crop(self, x: TensorLike) -> Tensor:
        """The part of x that lies under y, shaped (*batch, step · H, step · W)."""
        x = as_tensor(x, "x")
        if x.shape[-2:] != self.input_shape:
            raise InputError(f"x has shape {tuple(x.shape)}, but must end in {self.input_shape}.")
        top, left = (margin // 2 - (self.stride - 1) // 2 for margin in self.margins)
        height, width = (self.stride * length for length in self.shape)
        return x[..., top : top + height, left : left + width]

    def energy(self, like: Tensor) -> Tensor:
        return (self.rows * self.kernel.like(like).square().sum()).reshape(1).to(real_dtype(like))

    def product(self, x: Tensor) -> Tensor:
        return filter_picture(x, self.response.like(x), self.padded)[self._sampled]

    def adjoint_product(self, y: Tensor) -> Tensor:
        spread = y.new_zeros(*y.shape[:-2], *self.input_shape)
        spread[self._sampled] = y
        return filter_picture(spread, self.response.like(y).conj(), self.padded)

    @property
    def _sampled(self) -> tuple:
        """The index of y within the full convolution."""
        return (..., *(slice(margin, None, self.stride) for margin in self.margins))


def filter_picture(x: Tensor, gains: Tensor, padded: list[int]) -> Tensor:
    """Filter x, zero-padded to the shape ``padded``, with a real kernel's ``rfft2``, ``gains``."""
    if x.numel() == 0:  # The FFT refuses an empty batch.
        return x
    filtered = torch.fft.irfft2(gains * torch.fft.rfft2(split_parts(x), padded), padded)
    return join_parts(filtered[..., : x.shape[-2], : x.shape[-1]])


def _check_kernel(kernel: TensorLike) -> Tensor:
    taps = to_double(check_nonzero("The kernel", check_detached("The kernel", kernel)))
    if taps.ndim != 2 or taps.is_complex():
        raise InputError(
            f"The kernel must be a real array with two axes, not of shape {tuple(taps.shape)} and "
            f"{taps.dtype}. For a blur along the rows alone, pass kernel[None]."
        )
    return check_centred(taps)


def check_centred(taps: Tensor) -> Tensor:
    """The kernel, or an error if it is in FFT order, which shifting makes far more compact."""
    if _spread(torch.fft.fftshift(taps)) < 0.35 * _spread(taps):
        raise InputError(
            f"The kernel's weight lies in its corners, but its centre must be in the middle, at "
            f"{[length // 2 for length in taps.shape]}. If it is in FFT order, pass "
            "torch.fft.fftshift(kernel). If it is meant so, pad it with zeros."
        )
    return taps


def _spread(taps: Tensor) -> Tensor:
    """The kernel's second moment about its middle."""
    rows, columns = (torch.arange(n, device=taps.device) - n // 2 for n in taps.shape)
    return (taps.abs() * (rows[:, None].square() + columns.square())).sum()
