"""A neural posterior for whole signals: each entry's mean and variance, at any noise."""

import itertools
import math

import torch
from torch import Tensor
from torch.nn import functional

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Estimate, Message, Posterior
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.shapes import Shape, check_shape
from unrolled_vamp.core.tensors import abs2, full_precision, normal_like, seeded
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.tasks.signals.cnn import SUMMARY, ModulatedCNN
from unrolled_vamp.tasks.signals.stationary import StationaryGaussian

# The dilations of the CNN on signals of one, two and three axes. Each kernel has three entries
# along each axis, so the layers are fewer where the axes are more.
_DILATIONS = (1, 2, 4, 8, 16, 1, 2, 1), (1, 2, 4, 1, 1), (1, 2, 1)
# A divergence may exceed its bound by this much, so that chance leaves a sound run alone.
_DIVERGENCE_SLACK = 0.25
# Sampling goes from 6 down to 1e-4 times the signals' variance, in this many geometric steps.
_SAMPLING_LEVELS = math.log10(6), -4.0, 24
# Shorter signals leave a CNN too little to convolve, so none is tried on them.
MIN_LENGTH = 16


@register
class NeuralDenoiser(Denoiser):
    """A Wiener filter, corrected by one CNN in frequency and then by another in time.

        w′ = w + F⁻¹ (g₁ F(r − w) + g₂ F(w − μ));    x̂ = w′ + √m a;    v = m exp(b)

    w is the Wiener estimate under ``gaussian`` = N(μ, C), with C scaled to the energy of r − μ, and
    m is its mean squared error. F is the Fourier transform. The first CNN reads the spectra and
    gives the gains g₁ and g₂. The second reads w′ and r − w′ and gives a and b for each entry.
    Both read only ratios, so the signals' units do not matter. v is each entry's posterior
    variance, and the divergence is ⟨v⟩/t. Untrained, it is the Wiener filter.

    r is (*batch, N), and t is (*batch, 1). Those N entries are a signal of the ``shape`` (channels,
    *lengths), by default (1, N). Signals of two or three lengths get the second CNN alone.
    ``channels`` and ``spectral_channels`` are the CNNs' widths. The constants that compress their
    inputs bring those to a size of about 1. Trained weights depend on them.

    >>> white = VectorMixture.from_covariances([1.0], torch.zeros(1, 4), torch.eye(4)[None])
    >>> r = torch.full((4,), 2**0.5)  # as large as a signal and a noise of variance 1 each
    >>> NeuralDenoiser(white).posterior(Message(r, torch.ones(1))).variance.detach()
    tensor([0.5000, 0.5000, 0.5000, 0.5000])
    """

    tied = is_posterior_mean = True

    def __init__(
        self,
        gaussian: VectorMixture | StationaryGaussian,
        channels: int = 32,
        spectral_channels: int = 16,
        shape: Shape | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(gaussian, VectorMixture | StationaryGaussian) or gaussian.count != 1:
            raise InputError("NeuralDenoiser starts from one Gaussian, such as a VectorMixture.")
        self.shape = check_shape("shape", shape or (1, gaussian.length))
        if math.prod(self.shape) != gaussian.length or len(self.shape) not in (2, 3, 4):
            raise InputError(
                f"shape must be the channels and one to three lengths of {gaussian.length} entries."
            )
        self.gaussian, self.is_complex = gaussian, gaussian.is_complex
        self.channels = check_count("channels", channels, low=SUMMARY, high=512)
        self.spectral_channels = check_count(
            "spectral_channels", spectral_channels, low=SUMMARY, high=512
        )
        mean, power = gaussian.moments()
        self.mean, self.power = FixedArray(mean), FixedArray(power)
        self.spread = FixedArray((gaussian.diagonals()[0] / power).sqrt())
        parts, count, axes = 1 + self.is_complex, self.shape[0], len(self.shape) - 1
        self.in_frequency = (
            ModulatedCNN(3 * count + 2, 2 * count, 4, spectral_channels, (1, 2, 4, 8))
            if axes == 1
            else None
        )
        self.in_time = ModulatedCNN(
            count * (4 * parts + 1),
            count * (parts + 1),
            4 + SUMMARY * (axes == 1),
            channels,
            _DILATIONS[axes - 1],
            axes,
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
        average, centre = message.groups.mean, self.mean.like(mean)
        ceiling = average((1 + wiener_divergence).expand(mean.shape) / 2)
        # Nor does a posterior mean err more than the best multiple of r, so its divergence is at
        # most the share of r that it keeps. A larger one would feed −r back, and grow each layer.
        r = message.value - centre
        kept = average((r.conj() * (mean - centre)).real) / average(abs2(r)).maximum(
            message.variance
        )
        ceiling = ceiling.minimum(kept.relu() + _DIVERGENCE_SLACK)
        return Estimate(mean, (average(variance) / message.variance).minimum(ceiling))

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
        kept, removed, mean, spread = (
            f.unflatten(-1, self.shape)
            for f in (kept, removed, mean[None], self.spread.like(t)[None])
        )
        change = torch.zeros_like(kept)
        if self.in_frequency is not None:
            change, summary = self._filter(kept, removed, context)
            context = torch.cat([context, summary], -1)
        kept, removed, lengths = kept + change, removed - change, tuple(range(2, kept.ndim))
        # The CNN in time also reads the Gaussian's mean and deviation at each entry, which tell it
        # where in the signal it is.
        size = (abs2(kept).mean(lengths, keepdim=True) + 1).sqrt()
        differences = kept - torch.cat([kept[..., :1], kept[..., :-1]], -1)
        profile = ((mean - mean.mean(lengths, keepdim=True)) / power.sqrt()).expand(kept.shape)
        features = torch.stack([kept / size, _compand(differences), _compand(removed), profile], -1)
        if self.is_complex:
            features = torch.view_as_real(features).flatten(-2)
        features = torch.cat([features, spread.expand(kept.shape).unsqueeze(-1)], -1)
        # The CNN sees the features of all channels side by side.
        output, _ = self.in_time(features.movedim(1, -2).flatten(-2), context)
        output = output.unflatten(-1, (self.shape[0], -1)).movedim(-2, 1).flatten(1, -2)
        step = torch.complex(output[..., 1], output[..., 2]) if self.is_complex else output[..., 1]
        correction = deviation * change.flatten(1) + error.sqrt() * step
        # The tanh bounds the exponent, so that a bad training step cannot overflow.
        variance = error * (8 * torch.tanh(output[..., 0] / 8)).exp()
        return Posterior(wiener + correction.reshape(shape), variance.reshape(shape)), divergence

    def _filter(self, kept: Tensor, removed: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """w′ − w, and the spectral CNN's summary.

        The signals are (count, channels, length). They are padded to twice their length, so that
        the filter does not wrap around.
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
        frequency = torch.linspace(0, 1, first.shape[2], dtype=context.dtype, device=context.device)
        positions = torch.stack([4 * frequency - 2, (frequency + 0.01).log() / 2])
        features = torch.cat([*energies, positions.expand(kept.shape[0], -1, -1)], 1)
        assert self.in_frequency is not None
        gains, summary = self.in_frequency(features.mT, context)
        gains = gains.unflatten(-1, (-1, 2)).transpose(1, 2)
        # A gain on a strong band is scaled down, so that every output changes w by about the noise.
        gains = (
            gains
            * torch.stack([(f.square().sum(-1) + 4).rsqrt() for f in (first, second)], -1)
            * torch.stack([torch.ones_like(energies[0]), 2 + energies[1].relu() * 3], -1)
        )
        spectrum = torch.view_as_complex(gains[..., :1] * first + gains[..., 1:] * second)
        return inverse(spectrum)[..., :length] * math.sqrt(length), summary


def _compand(values: Tensor) -> Tensor:
    """Compress large values: linear up to about 3, and as their power 0.4 beyond."""
    return values * (1 + abs2(values) / 9) ** -0.3
