"""A neural posterior for one-dimensional signals: each entry's mean and variance, at any noise."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Estimate, Message, Posterior
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import abs2, full_precision, seeded
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.likelihoods.base import normal_like

# Neighbouring entries are paired into channels, which halves the work.
_STRIDE = 2
# The number of hidden channels whose means the spectral CNN passes on to the CNN in time.
_SUMMARY = 8
# Sampling goes from 6 down to 1e-4 times the signals' variance, in this many geometric steps.
_SAMPLING_LEVELS = math.log10(6), -4.0, 24
# Shorter signals leave a CNN too little to convolve, so none is tried on them.
MIN_LENGTH = 16


class ModulatedCNN(nn.Module):
    """Residual dilated convolutions along a signal, whose channels a context vector modulates.

    It maps features (count, length, inputs) and a context (count, context) to (count, length,
    outputs). The last layer starts at zero, so the untrained output is zero.
    """

    def __init__(
        self, inputs: int, outputs: int, context: int, channels: int, dilations: Sequence[int]
    ) -> None:
        super().__init__()
        self.head = nn.Conv1d(_STRIDE * inputs, channels, 3)
        self.blocks = nn.ModuleList(nn.Conv1d(channels, channels, 3, dilation=d) for d in dilations)
        self.tail = nn.Conv1d(channels, _STRIDE * outputs, 3)
        self.context = nn.Sequential(nn.Linear(context, 32), nn.SiLU())
        self.modulation = nn.Linear(32, channels * (len(dilations) + 1))
        for weight in (*self.tail.parameters(), *self.modulation.parameters()):
            nn.init.zeros_(weight)

    def forward(self, features: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and a summary: the means along the signal of a few last hidden channels."""
        length, dtype = features.shape[1], features.dtype
        features = functional.pad(features.to(self.head.weight.dtype), (0, 0, 0, -length % _STRIDE))
        # The signals become pictures one row high with channels last, which CPUs convolve fastest.
        pairs = features.unflatten(1, (-1, _STRIDE)).flatten(2).unsqueeze(1).permute(0, 3, 1, 2)
        modulation = self.modulation(self.context(context.to(features.dtype)))
        shift, *gains = modulation[..., None, None].chunk(len(self.blocks) + 1, 1)
        hidden = _convolve(self.head, pairs) + shift
        for block, gain in zip(self.blocks, gains, strict=True):
            hidden = hidden + _convolve(block, functional.silu(hidden * (1 + gain)))
        output = _convolve(self.tail, hidden).squeeze(2).transpose(1, 2)
        output = output.unflatten(2, (_STRIDE, -1)).flatten(1, 2)[:, :length]
        return output.to(dtype), hidden[:, :_SUMMARY].mean((2, 3)).to(dtype)


def _convolve(layer: Any, rows: Tensor) -> Tensor:
    """Apply a ``Conv1d`` to pictures of one row, with padding that keeps their length."""
    step = layer.dilation[0]
    return functional.conv2d(
        rows, layer.weight.unsqueeze(2), layer.bias, padding=(0, step), dilation=(1, step)
    )


@register
class NeuralDenoiser(Denoiser):
    """A Wiener filter, corrected by one CNN in frequency and then by another in time.

        w′ = w + F⁻¹ (g₁ F(r − w) + g₂ F(w − μ));    x̂ = w′ + √m a;    v = m exp(b)

    w is the Wiener estimate under ``gaussian`` = N(μ, C), with C scaled to the energy of r − μ, and
    m is its mean squared error. F is the Fourier transform. The first CNN reads the spectra and
    gives the gains g₁ and g₂. The second reads w′ and r − w′ and gives a and b for each entry.
    Both read only ratios, so the signals' units do not matter. v is each entry's posterior
    variance, and the divergence is ⟨v⟩/t. Untrained, it is the Wiener filter.

    r is (*batch, N), and t is (*batch, 1). The constants that compress the CNNs' inputs bring them
    to a size of about 1. Trained weights depend on them.

    >>> white = VectorMixture.from_covariances([1.0], torch.zeros(1, 4), torch.eye(4)[None])
    >>> r = torch.full((4,), 2**0.5)  # as large as a signal and a noise of variance 1 each
    >>> NeuralDenoiser(white).posterior(Message(r, torch.ones(1))).variance.detach()
    tensor([0.5000, 0.5000, 0.5000, 0.5000])
    """

    tied = is_posterior_mean = True

    def __init__(
        self, gaussian: VectorMixture, channels: int = 32, spectral_channels: int = 16
    ) -> None:
        super().__init__()
        if not isinstance(gaussian, VectorMixture) or gaussian.count != 1:
            raise InputError("NeuralDenoiser starts from a VectorMixture of one Gaussian.")
        self.gaussian, self.is_complex = gaussian, gaussian.is_complex
        self.channels = check_count("channels", channels, low=_SUMMARY, high=512)
        self.spectral_channels = check_count(
            "spectral_channels", spectral_channels, low=_SUMMARY, high=512
        )
        mean, power = gaussian.moments()
        self.mean, self.power = FixedArray(mean), FixedArray(power)
        self.spread = FixedArray((gaussian.diagonals()[0] / power).sqrt())
        parts = 1 + self.is_complex
        self.in_frequency = ModulatedCNN(5, 2, 4, spectral_channels, (1, 2, 4, 8))
        self.in_time = ModulatedCNN(
            4 * parts + 1, parts + 1, 4 + _SUMMARY, channels, (1, 2, 4, 8, 16, 1, 2, 1)
        )

    def check_shape(self, shape: tuple[int, ...]) -> None:
        self.gaussian.check_shape(shape)

    def moments(self) -> tuple[Tensor, Tensor]:
        return self.mean.value, self.power.value

    def forward(self, message: Message) -> Estimate:
        with full_precision(message.value):
            (mean, variance), wiener_divergence = self._posterior(message)
        # On signals unlike the examples ⟨v⟩/t can come near 1, where the Onsager step would blow
        # up the error. So it is kept below the midpoint of 1 and the Wiener filter's divergence.
        ceiling = message.groups.mean((1 + wiener_divergence).expand(mean.shape) / 2)
        return Estimate(mean, (message.groups.mean(variance) / message.variance).minimum(ceiling))

    def posterior(self, message: Message) -> Posterior:
        with full_precision(message.value):
            return self._posterior(message)[0]

    @torch.no_grad()
    def sample(self, count: int, generator: torch.Generator | int | None = None) -> Tensor:
        """Draw signals (count, N) as a diffusion model does, from a CPU generator or a seed.

        At each of some falling noise levels t, x is drawn around g(r, t), and r moves towards x:
        r ← x + a (r − x) + √(t′ (1 − a)) Z, where t′ is the next level and a = t′/t.
        """
        generator = seeded(generator, "signal")
        x = self.gaussian.sample(count, generator)
        levels = self.power.like(x) * torch.logspace(*_SAMPLING_LEVELS).to(x.real)[:, None]
        r = x + levels[0].sqrt() * normal_like(x, generator)
        for t, lower in itertools.pairwise(levels):
            mean, variance = self.posterior(Message(r, t.expand(count, 1)))
            # The Wiener filter's error on a Gaussian draw has the covariance that x is to get.
            other = self.gaussian.sample(count, generator)
            wiener, share = self.gaussian(Message(other + t.sqrt() * normal_like(x, generator), t))
            x = mean + (other - wiener) * (variance / (share * t)).sqrt()
            r = (
                x
                + lower / t * (r - x)
                + (lower * (1 - lower / t)).sqrt() * normal_like(x, generator)
            )
        return x

    def _posterior(self, message: Message) -> tuple[Posterior, Tensor]:
        """The posterior, and the Wiener filter's divergence."""
        shape = message.value.shape
        if message.value.is_complex() and not self.is_complex:
            raise InputError(
                "This prior was learned on real signals. For a complex matrix, pass RealDense(A)."
            )
        mean, power = self.mean.like(message.value), self.power.like(message.value)
        energy = abs2(message.value - mean).mean(-1, keepdim=True)
        scale = (energy - message.variance).maximum(0.1 * message.variance) / power
        wiener, divergence = self.gaussian(message._replace(variance=message.variance / scale))
        if wiener.numel() == 0:  # The FFT refuses an empty batch.
            return Posterior(wiener, wiener.real), divergence
        t = message.variance.expand(divergence.shape).reshape(-1, 1)
        error, deviation = divergence.reshape(-1, 1) * t, t.sqrt()
        # The parts of r − μ that the filter keeps and removes, in units of the noise's deviation.
        kept, removed = (
            (f.reshape(-1, shape[-1]) / deviation) for f in (wiener - mean, message.value - wiener)
        )
        # The CNNs' context is the noise level, the signal's scale and the two parts' energies.
        levels = [
            (t / power).log() / 4 + 1,
            scale.reshape(-1, 1).log() / 3,
            *(abs2(f).mean(-1, keepdim=True).log1p() / 3 for f in (kept, removed)),
        ]
        context = torch.cat(levels, -1).clamp(-4, 5)
        change, summary = self._filter(kept, removed, context)
        kept, removed = kept + change, removed - change
        # The CNN in time also reads the Gaussian's mean and deviation at each entry, which tell it
        # where in the signal it is.
        size = (abs2(kept).mean(-1, keepdim=True) + 1).sqrt()
        differences = kept - torch.cat([kept[:, :1], kept[:, :-1]], -1)
        profile = ((mean - mean.mean()) / power.sqrt()).expand(kept.shape)
        features = torch.stack([kept / size, _compand(differences), _compand(removed), profile], -1)
        if self.is_complex:
            features = torch.view_as_real(features).flatten(-2)
        spread = self.spread.like(t).expand(kept.shape)
        features = torch.cat([features, spread.unsqueeze(-1)], -1)
        output, _ = self.in_time(features, torch.cat([context, summary], -1))
        step = torch.complex(output[..., 1], output[..., 2]) if self.is_complex else output[..., 1]
        correction = deviation * change + error.sqrt() * step
        # The tanh bounds the exponent, so that a bad training step cannot overflow.
        variance = error * (8 * torch.tanh(output[..., 0] / 8)).exp()
        return Posterior(wiener + correction.reshape(shape), variance.reshape(shape)), divergence

    def _filter(self, kept: Tensor, removed: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """w′ − w, and the spectral CNN's summary.

        The signals are padded to twice their length, so that the filter does not wrap around.
        """
        length = kept.shape[-1]
        transform, inverse = (
            (torch.fft.fft, torch.fft.ifft)
            if self.is_complex
            else (torch.fft.rfft, torch.fft.irfft)
        )
        # Spectra are kept as real pairs, which ONNX can express.
        first, second = (
            torch.view_as_real(transform(functional.pad(f, (0, length)))) / math.sqrt(length)
            for f in (kept, removed)
        )
        energies = [
            (pair.square().sum(-1) + 0.1).log() / 3 for pair in (first, second, first + second)
        ]
        frequency = torch.linspace(0, 1, first.shape[1], dtype=context.dtype, device=context.device)
        positions = [
            (4 * frequency - 2).expand(first.shape[:2]),
            (frequency + 0.01).log().expand(first.shape[:2]) / 2,
        ]
        gains, summary = self.in_frequency(torch.stack([*energies, *positions], -1), context)
        # A gain on a strong band is scaled down, so that every output changes w by about the noise.
        gains = (
            gains
            * torch.stack([(f.square().sum(-1) + 4).rsqrt() for f in (first, second)], -1)
            * torch.stack([torch.ones_like(energies[0]), 2 + energies[1].relu() * 3], -1)
        )
        spectrum = torch.view_as_complex(gains[..., :1] * first + gains[..., 1:] * second)
        return inverse(spectrum)[:, :length] * math.sqrt(length), summary


def _compand(values: Tensor) -> Tensor:
    """Compress large values: linear up to about 3, and as their power 0.4 beyond."""
    return values * (1 + abs2(values) / 9) ** -0.3
