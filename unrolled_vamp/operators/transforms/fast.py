"""Fast orthonormal transforms over the last axes of a real or complex tensor."""

import math
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import join_parts, split_parts


def _separable(transform: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Extend a real ``transform(x, *options)`` of the last axis to ``(x, axes=1, *options)``.

    The result transforms each of the last ``axes`` axes, and takes complex tensors too.
    """

    @wraps(transform)
    def along_axes(x: Tensor, axes: int = 1, *options: Any) -> Tensor:
        if x.numel() == 0:  # The FFT refuses an empty batch.
            return x
        parts = split_parts(x)
        for _ in range(axes):
            parts = transform(parts, *options).movedim(-1, -axes)
        return join_parts(parts)

    return along_axes


@_separable
def dct(x: Tensor) -> Tensor:
    """The orthonormal DCT-II. ``dct(x, axes)`` transforms the last ``axes`` axes.

    >>> dct(torch.ones(4)).abs().round()
    tensor([2., 0., 0., 0.])
    """
    # Makhoul (1980): one FFT of the even samples followed by the odd ones in reverse.
    cosine, sine = _twiddles(x)
    spectrum = torch.fft.fft(torch.cat([x[..., 0::2], x[..., 1::2].flip(-1)], -1), norm="ortho")
    parts = torch.view_as_real(spectrum)
    return parts[..., 0] * cosine + parts[..., 1] * sine


@_separable
def inverse_dct(x: Tensor) -> Tensor:
    """The inverse, and transpose, of :func:`dct`."""
    cosine, sine = _twiddles(x)
    turned = torch.view_as_complex(torch.stack([x * cosine, -x * sine], -1))
    reordered = torch.view_as_real(torch.fft.fft(turned, norm="ortho"))[..., 0]
    return torch.stack([reordered, reordered.flip(-1)], -1).flatten(-2)[..., : x.shape[-1]]


def _twiddles(x: Tensor) -> tuple[Tensor, Tensor]:
    """The real and imaginary parts of the factors between an FFT's outputs and the DCT's."""
    length = x.shape[-1]
    index = torch.arange(length, dtype=x.dtype, device=x.device)
    angle = index * (math.pi / (2 * length))
    norm = (1 + index.clamp(max=1)).sqrt()
    return norm * angle.cos(), norm * angle.sin()


def hadamard(x: Tensor, axes: int = 1) -> Tensor:
    """The orthonormal Walsh-Hadamard transform, its own inverse. Lengths are powers of two.

    >>> hadamard(torch.ones(4))
    tensor([2., 0., 0., 0.])
    """
    flat = x.flatten(-axes)
    for _ in range(flat.shape[-1].bit_length() - 1):
        even, odd = flat[..., 0::2], flat[..., 1::2]
        flat = torch.cat([even + odd, even - odd], -1)
    return flat.reshape(x.shape) / math.sqrt(flat.shape[-1])


@cache
def wavelet_filters(name: str) -> tuple[list[float], list[float]]:
    """The low-pass and high-pass taps of an orthogonal wavelet that PyWavelets knows."""
    import pywt

    if (
        name not in pywt.wavelist(kind="discrete")
        or name == "dmey"
        or not pywt.Wavelet(name).orthogonal
    ):
        raise InputError(
            f"wavelet must be orthogonal, as 'haar', 'db4', 'sym8' or 'coif2' are; got {name!r}."
        )
    wavelet = pywt.Wavelet(name)
    return wavelet.rec_lo, wavelet.rec_hi


def circular_filter(x: Tensor, taps: list[float], axis: int, spacing: int = 1) -> Tensor:
    """Correlate one axis with ``taps`` set ``spacing`` apart; ``-spacing`` is the transpose."""
    centre = (len(taps) - 1) // 2
    terms = (tap * x.roll((centre - index) * spacing, axis) for index, tap in enumerate(taps))
    return sum(terms, torch.zeros_like(x))


@_separable
def wavelet_split(x: Tensor, wavelet: str) -> Tensor:
    """One periodic wavelet level: along each axis, the coarse half and then the detail half.

    It is called as ``wavelet_split(x, axes, wavelet)``.
    """
    # The last sample of an odd length joins the coarse half as it is, which stays orthonormal.
    paired = x.shape[-1] // 2 * 2
    coarse, detail = (
        circular_filter(x[..., :paired], taps, -1)[..., ::2] for taps in wavelet_filters(wavelet)
    )
    return torch.cat([coarse, x[..., paired:], detail], -1)


@_separable
def wavelet_merge(x: Tensor, wavelet: str) -> Tensor:
    """The inverse, and transpose, of :func:`wavelet_split`."""
    half = x.shape[-1] // 2
    coarse, unpaired, detail = x.split([half, x.shape[-1] % 2, half], -1)
    low, high = (
        circular_filter(
            torch.stack([band, torch.zeros_like(band)], -1).flatten(-2), taps, -1, spacing=-1
        )
        for band, taps in zip((coarse, detail), wavelet_filters(wavelet), strict=True)
    )
    return torch.cat([low + high, unpaired], -1)
