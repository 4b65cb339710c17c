"""Random wireless channels."""

import itertools
import math

import torch
from torch import Tensor

from unrolled_vamp.core.checks import MAX_MATRIX_ENTRIES, check_count, check_number
from unrolled_vamp.core.errors import InputError, OutsideTheory
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import seeded
from unrolled_vamp.operators.random.ensembles import IIDGaussian, Spectrum


@register
class Rayleigh(IIDGaussian):
    """Channels from ``columns`` senders to ``rows`` receivers, with CN(0, 1/rows) entries.

    With a ``correlation`` ρ, antennas i and j are correlated by ρ^|i−j| (the Kronecker model with
    exponential correlation). One number serves both ends; a pair is (receivers, senders).

    >>> channels = Rayleigh(8, 4, correlation=0.5)
    >>> channels.batch(100, seed=0).shape, channels.noise_variance(snr_db=10)
    (torch.Size([100, 8, 4]), 0.05)
    """

    def __init__(
        self,
        rows: int,
        columns: int,
        correlation: float | tuple[float, float] = 0.0,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(rows, columns, seed=seed, is_complex=True)
        ends = correlation if isinstance(correlation, tuple | list) else (correlation,) * 2
        if len(ends) != 2:
            raise InputError("correlation must be one number, or a pair (receivers, senders).")
        self.correlation = tuple(check_number("correlation", end, low=0, high=1) for end in ends)

    def batch(
        self,
        count: int,
        seed: int | torch.Generator | None = None,
        dtype: torch.dtype = torch.complex64,
    ) -> Tensor:
        """``count`` independent channels, (count, M, N). With no seed, each call draws anew."""
        most = 4 * MAX_MATRIX_ENTRIES // (self.rows * self.columns)
        shape = (check_count("count", count, low=0, high=most), self.rows, self.columns)
        channels = torch.randn(shape, dtype=dtype.to_complex(), generator=seeded(seed, "channels"))
        for axis, correlation in zip((1, 2), self.correlation, strict=True):
            # A first-order autoregression along the array has exactly this correlation.
            for before, antenna in itertools.pairwise(channels.unbind(axis) if correlation else ()):
                antenna.mul_(math.sqrt(1 - correlation**2)).add_(before, alpha=correlation)
        return channels.div_(math.sqrt(self.rows))

    def noise_variance(self, snr_db: float) -> float:
        """The σ² at which each receiver sees this SNR from symbols of unit energy: N / (M SNR)."""
        snr_db = check_number("snr_db", snr_db, low=-200, high=200)
        return self.columns / self.rows / 10 ** (snr_db / 10)

    def _draw(self, generator: torch.Generator | None) -> Tensor:
        return self.batch(1, generator, torch.complex128)[0]

    def spectrum(self) -> Spectrum:
        if any(self.correlation):
            raise OutsideTheory(
                "State evolution is for uncorrelated channels, not correlated ones."
            )
        return super().spectrum()
