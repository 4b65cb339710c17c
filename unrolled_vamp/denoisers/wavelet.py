"""Wavelet shrinkage: a denoiser for pictures and 1-D signals that needs no training."""

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_positive
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Estimate, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.operators.transforms.fast import circular_filter, wavelet_filters


@register
class WaveletShrinkage(Denoiser):
    """Each detail c of an undecimated wavelet transform becomes c · max(0, 1 − λ² t / |c|²).

    That is the non-negative garrote, averaged over all shifts of the signal. It acts on the last
    two axes of a picture of any size, or on the last axis of a vector, and its divergence needs no
    probe. ``threshold`` is λ.

    >>> ripple = torch.tensor([1.1, 0.9, 1.1, 0.9])
    >>> WaveletShrinkage()(Message(ripple, torch.tensor([0.01]))).value
    tensor([1.0000, 1.0000, 1.0000, 1.0000])
    """

    def __init__(self, wavelet: str = "haar", levels: int = 4, threshold: float = 2.2) -> None:
        super().__init__()
        self.wavelet, self.filters = wavelet, wavelet_filters(wavelet)
        self.levels = check_count("levels", levels, high=12)
        self.threshold = Tunable(check_positive("threshold", threshold))

    def forward(self, message: Message) -> Estimate:
        r, variance, groups = message
        axes = min(groups.axes, 2)
        # Limit the levels: a filter longer than the signal would change the noise's variance.
        longest = min(r.shape[-axes:]) // len(self.filters[0])
        cutoff = self.threshold.like(r).square() * variance
        value, slope = self._shrink(r, cutoff, axes, 0, min(self.levels, longest.bit_length()))
        return Estimate(value, groups.mean(slope))

    def _shrink(
        self, coarse: Tensor, cutoff: Tensor, axes: int, level: int, levels: int
    ) -> tuple[Tensor, Tensor]:
        """Denoise the coarse band of ``level`` recursively. Returns it and its derivative."""
        if level == levels:
            return coarse, torch.ones_like(coarse.real)
        bands = [coarse]
        for axis in range(-axes, 0):
            bands = [circular_filter(b, f, axis, 2**level) for b in bands for f in self.filters]
        shrunk = [self._shrink(bands[0], cutoff, axes, level + 1, levels)]
        shrunk += [_garrote(band, cutoff) for band in bands[1:]]
        bands = [value for value, _ in shrunk]
        low, high = self.filters
        for axis in reversed(range(-axes, 0)):
            bands = [
                (
                    circular_filter(a, low, axis, -(2**level))
                    + circular_filter(b, high, axis, -(2**level))
                )
                / 2
                for a, b in zip(bands[::2], bands[1::2], strict=True)
            ]
        return bands[0], torch.stack([slope for _, slope in shrunk]).mean(0)


def _garrote(detail: Tensor, cutoff: Tensor) -> tuple[Tensor, Tensor]:
    """c · max(0, 1 − cutoff / |c|²), and its derivative in c."""
    energy = abs2(detail)
    share = cutoff / torch.maximum(energy, cutoff)
    slope = torch.ones_like(share) if detail.is_complex() else 1 + share
    return detail * (1 - share), slope * (energy > cutoff)
