"""A Gaussian whose covariance is the same everywhere in a signal, and so needs no N×N matrix."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite, check_names
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Estimate, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, abs2, seeded, to_double
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.operators.transforms.fast import dct, inverse_dct

# Each basis's orthonormal transform over the last axes, and its inverse. Cosines suit signals that
# were cut from longer ones. Fourier's waves suit periodic signals, and channels that lag others.
BASES: dict[str, tuple[Callable[[Tensor, int], Tensor], ...]] = {
    "cosine": (dct, inverse_dct),
    "Fourier": (
        lambda x, axes: torch.fft.fftn(x, dim=tuple(range(-axes, 0)), norm="ortho"),
        lambda c, axes: torch.fft.ifftn(c, dim=tuple(range(-axes, 0)), norm="ortho"),
    ),
}


@register
class StationaryGaussian(Denoiser):
    """The Wiener filter for signals whose coefficients in a ``basis`` correlate only by channel.

    A signal has the shape (channels, *axes), and is handled as a flat vector of N entries, as is
    its ``mean``. ``spectrum``, shaped (*axes, channels, channels), holds the channels' covariance
    at each frequency. The basis is "cosine" or "Fourier". The signals are complex if the mean is.

    >>> only_constants = StationaryGaussian(torch.zeros(2), [[[1.0]], [[0.0]]], "cosine")
    >>> only_constants(Message(torch.tensor([4.0, 0.0]), torch.ones(1))).value
    tensor([1.0000, 1.0000])
    """

    tied = is_posterior_mean = True
    count = 1
    """The number of Gaussians, as for a :class:`VectorMixture`."""

    def __init__(self, mean: TensorLike, spectrum: TensorLike, basis: str) -> None:
        super().__init__()
        mean, spectrum = check_finite("mean", mean), to_double(check_finite("spectrum", spectrum))
        check_names("basis", [basis], BASES)
        self.shape = (*spectrum.shape[-1:], *spectrum.shape[:-2])
        self.length, self.basis, self.is_complex = math.prod(self.shape), basis, mean.is_complex()
        if spectrum.ndim < 3 or spectrum.shape[-2] != self.shape[0] or mean.shape != (self.length,):
            raise InputError("spectrum and mean must be (*axes, channels, channels) and (N,).")
        self.mean, self.spectrum = FixedArray(mean), FixedArray(spectrum)
        values, vectors = torch.linalg.eigh(spectrum)
        self.variances = FixedArray(values.relu(), persistent=False)
        self.vectors = FixedArray(vectors, persistent=False)

    def eigenvalues(self) -> Tensor:
        """All N eigenvalues of the covariance."""
        return self.variances.value.flatten()

    def _coefficients(self, x: Tensor) -> Tensor:
        """x (*batch, N) along the eigenvectors of the covariance, as (*batch, *axes, channels)."""
        axes = len(self.shape) - 1
        spectra = BASES[self.basis][0](x.unflatten(-1, self.shape), axes).movedim(-axes - 1, -1)
        return (self.vectors.like(x).conj() * spectra.unsqueeze(-1)).sum(-2)

    def energies(self, x: Tensor) -> Tensor:
        """The energy of x (*batch, N) at each of those eigenvalues."""
        return abs2(self._coefficients(x)).flatten(-len(self.shape))

    def filtered(self, x: Tensor, gain: Callable[[Tensor], Tensor]) -> Tensor:
        """gain(C) x for x (*batch, N). ``gain`` maps the eigenvalues (N,) to (*batch, N) gains."""
        if x.numel() == 0:  # The FFT refuses an empty batch.
            return x
        gains = gain(self.variances.like(x).flatten()).unflatten(-1, self.variances.shape)
        spectra = (self.vectors.like(x) * (gains * self._coefficients(x)).unsqueeze(-2)).sum(-1)
        axes = len(self.shape) - 1
        result = BASES[self.basis][1](spectra.movedim(-1, -axes - 1), axes).flatten(-axes - 1)
        return result if self.is_complex or x.is_complex() else result.real

    def covariances_times(self, matrix: Tensor) -> Tensor:
        """C times an (N, M) matrix, shaped (1, N, M)."""
        return self.filtered(matrix.T, lambda values: values).T.unsqueeze(0)

    def as_mixture(self) -> VectorMixture:
        """The same Gaussian, with its covariance as an N×N matrix."""
        mean = self.mean.value
        covariances = self.covariances_times(to_double(torch.eye(self.length).to(mean)))
        return VectorMixture.from_covariances(mean.real.new_ones(1), mean[None], covariances)

    def diagonals(self) -> Tensor:
        """Each channel's mean variance, at all its entries, shaped (1, N)."""
        variances = self.spectrum.value.diagonal(dim1=-2, dim2=-1).real.flatten(0, -2)
        return variances.mean(0).repeat_interleave(len(variances)).unsqueeze(0)

    def moments(self) -> tuple[Tensor, Tensor]:
        return self.mean.value, self.variances.value.mean()

    def sample(self, count: int, generator: torch.Generator | int | None = None) -> Tensor:
        """Draw signals, shaped (count, N), from a CPU generator or a seed."""
        dtype = torch.complex64 if self.is_complex else torch.float32
        white = torch.randn(count, self.length, generator=seeded(generator, "signal"), dtype=dtype)
        white = white.to(self.mean.value.device)
        return self.mean.like(white) + self.filtered(white, torch.sqrt)

    def forward(self, message: Message) -> Estimate:
        r, t = message.value, message.variance
        values = self.variances.like(r).flatten()
        removed = self.filtered(r - self.mean.like(r), lambda values: t / (values + t))
        divergence = (values / (values + t)).mean(-1, keepdim=True)
        return Estimate(r - removed, divergence.expand(*r.shape[:-1], 1))


def periodogram(centred: Tensor, basis: str) -> Tensor:
    """The mean ``spectrum`` of signals of mean zero, which are shaped (count, channels, *axes)."""
    coefficients = BASES[basis][0](centred, centred.ndim - 2).movedim((1, 0), (-2, -1))
    return coefficients @ coefficients.mH / len(centred)
