"""Operators that the Fourier transform makes diagonal: sampled spectra and circular blurs."""

from collections.abc import Callable

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_detached, check_nonzero
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.shapes import Shape, check_mask, check_shape
from unrolled_vamp.core.tensors import TensorLike, abs2, to_complex, to_double
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.transforms.patterns import mirror


class FourierDiagonal(Operator):
    """A = U diag(h) F, where F is the FFT, h is the ``response`` and U is unitary.

    ``power`` is the spectrum of AᴴA, which the solve inverts.
    """

    def __init__(self, response: Tensor, power: Tensor) -> None:
        super().__init__(tuple(response.shape), tuple(response.shape))
        self.response, self.power = FixedArray(response), FixedArray(power)

    def spectrum(self, x: Tensor) -> Tensor:
        """F x, orthonormal, with DC at index 0."""
        return self._transform(torch.fft.fftn, x)

    def signal(self, spectrum: Tensor, is_complex: bool) -> Tensor:
        """Fᴴ c, or its real part."""
        x = self._transform(torch.fft.ifftn, spectrum)
        return x if is_complex else x.real

    def _transform(self, fft: Callable[..., Tensor], x: Tensor) -> Tensor:
        axes = tuple(range(-len(self.input_shape), 0))
        return fft(x, dim=axes, norm="ortho") if x.numel() else to_complex(x)

    def energy(self, like: Tensor) -> Tensor:
        return abs2(self.response.like(like)).sum().reshape(1)

    def solve(self, message: Message, prepared: Tensor, noise_variance: Tensor) -> Correction:
        response, power = self.response.like(prepared), self.power.like(prepared)
        ratio = self.per_signal(noise_variance) / message.variance
        inverse = (power + ratio).reciprocal()
        residual = prepared - response * self.spectrum(message.value)
        # For a real signal, a complex sample is two real measurements with half the noise each.
        gains = response.conj() * (2 * inverse if self.real_signals else inverse)
        step = self.signal(gains * residual, message.value.is_complex())
        mean = self.groups.mean
        return Correction(step, mean(ratio * inverse), mean(power * inverse))


@register
class MaskedFourier(FourierDiagonal):
    """y = mask · FFT(x), orthonormal, with the mask in FFT order: DC is at [0, 0].

    x and y are (*batch, *mask.shape), and what y holds off the mask is ignored. With ``real``, x is
    known to be real, so each sample also gives its mirror image. The noise variance is E|w|².

    >>> MaskedFourier([1, 1, 0, 0])(torch.ones(4)).abs()
    tensor([2., 0., 0., 0.])
    """

    samples_spectrum = True

    def __init__(self, mask: TensorLike, real: bool = False) -> None:
        values = check_mask(mask)
        super().__init__(values, values + mirror(values, values.ndim) if real else values)
        self.real = self.real_signals = bool(real)
        self.is_complex, self.has_orthonormal_rows = True, not real
        self.rows = int(values.count_nonzero())

    @property
    def mask(self) -> FixedArray:
        """The measured frequencies."""
        return self.response

    def measured(self, like: Tensor) -> Tensor:
        return self.mask.like(like)

    def product(self, x: Tensor) -> Tensor:
        if self.real and x.is_complex():
            raise InputError("x is complex, but this MaskedFourier has real=True. Leave that out.")
        return self.mask.like(x) * self.spectrum(x)

    def adjoint_product(self, y: Tensor) -> Tensor:
        return self.signal(self.mask.like(y) * y, not self.real)


@register
class Convolution(FourierDiagonal):
    """y = kernel ∗ x, circular, with the kernel's centre at index ``length // 2`` of each axis.

    x and y are (*batch, *shape). This is a convolution, not a correlation: a single bright pixel
    becomes a copy of the kernel.

    >>> Convolution([1.0, 2.0, 3.0], 4)(torch.tensor([1.0, 0.0, 0.0, 0.0])).round().abs()
    tensor([2., 3., 0., 1.])
    """

    def __init__(self, kernel: TensorLike, shape: Shape) -> None:
        taps = to_double(check_nonzero("The kernel", check_detached("The kernel", kernel)))
        shape = check_shape("shape", shape)
        if taps.ndim != len(shape) or any(k > n for k, n in zip(taps.shape, shape, strict=True)):
            raise InputError(
                f"The kernel has shape {tuple(taps.shape)}, but it must have the axes of the "
                f"signal, {shape}, and be no larger. Leave colour channels out of the shape."
            )
        padded = taps.new_zeros(shape)
        padded[tuple(slice(length) for length in taps.shape)] = taps
        centred = padded.roll([-(length // 2) for length in taps.shape], tuple(range(taps.ndim)))
        response = torch.fft.fftn(centred)
        super().__init__(response, abs2(response))
        self.kernel, self.shape, self.is_complex = FixedArray(taps), shape, taps.is_complex()

    def product(self, x: Tensor) -> Tensor:
        spectrum = self.response.like(x) * self.spectrum(x)
        return self.signal(spectrum, self.is_complex or x.is_complex())

    def adjoint_product(self, y: Tensor) -> Tensor:
        spectrum = self.response.like(y).conj() * self.spectrum(y)
        return self.signal(spectrum, self.is_complex or y.is_complex())

    def prepare(self, y: Tensor) -> Tensor:
        return self.spectrum(y)
