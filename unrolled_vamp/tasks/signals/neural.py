"""A neural posterior for one-dimensional signals: each entry's mean and variance, at any noise."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Estimate, Message, Posterior
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.denoisers.vector_mixture import VectorMixture

_STRIDE = 2  # Neighbours are paired into channels, which halves the work.
_CONTEXT = 8
MIN_LENGTH = 16


class _Stack(nn.Module):
    """Residual convolutions over (count, length, features), modulated by a context vector."""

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
        """The outputs (count, length, outputs), and the mean of the last hidden layer."""
        length, dtype = features.shape[1], features.dtype
        features = functional.pad(features.to(self.head.weight.dtype), (0, 0, 0, -length % _STRIDE))
        # As pictures one row high with the channels last, which CPUs convolve fastest.
        pairs = features.unflatten(1, (-1, _STRIDE)).flatten(2).unsqueeze(1).permute(0, 3, 1, 2)
        modulation = self.modulation(self.context(context.to(features.dtype)))
        shift, *gains = modulation[..., None, None].chunk(len(self.blocks) + 1, 1)
        hidden = _convolve(self.head, pairs) + shift
        for block, gain in zip(self.blocks, gains, strict=True):
            hidden = hidden + _convolve(block, functional.silu(hidden * (1 + gain)))
        output = _convolve(self.tail, hidden).squeeze(2).transpose(1, 2)
        output = output.unflatten(2, (_STRIDE, -1)).flatten(1, 2)[:, :length]
        return output.to(dtype), hidden[:, :_CONTEXT].mean((2, 3)).to(dtype)


def _convolve(layer: nn.Module, rows: Tensor) -> Tensor:
    assert isinstance(layer, nn.Conv1d)
    step = layer.dilation[0]
    return functional.conv2d(
        rows, layer.weight.unsqueeze(2), layer.bias, padding=(0, step), dilation=(1, step)
    )


@register
class NeuralDenoiser(Denoiser):
    """A Wiener filter w, with error m, corrected in frequency and then in time.

        w′ = w + F⁻¹ (g₁ F(r − w) + g₂ F(w − μ));    g = w′ + √m a;    v = m exp(b)

    The filter is that of ``gaussian``, scaled to the level of r.
    One CNN reads the spectrum and gives the gains g₁ and g₂. Another reads w′ and r − w′ and gives
    a and b. All they read is a ratio, so the signals' units do not matter. v is each entry's
    posterior variance, and the divergence is ⟨v⟩/t. Untrained, it is the Wiener filter.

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
        self.channels = check_count("channels", channels, low=_CONTEXT, high=512)
        self.spectral_channels = check_count(
            "spectral_channels", spectral_channels, low=_CONTEXT, high=512
        )
        mean, power = gaussian.moments()
        self.mean, self.power = FixedArray(mean), FixedArray(power)
        self.spread = FixedArray((gaussian.diagonals()[0] / power).sqrt())
        parts = 1 + self.is_complex
        self.in_frequency = _Stack(5, 2, 4, spectral_channels, (1, 2, 4, 8))
        self.in_time = _Stack(
            4 * parts + 1, parts + 1, 4 + _CONTEXT, channels, (1, 2, 4, 8, 16, 1, 2, 1)
        )

    def check_shape(self, shape: tuple[int, ...]) -> None:
        self.gaussian.check_shape(shape)

    def moments(self) -> tuple[Tensor, Tensor]:
        return self.mean.value, self.power.value

    def forward(self, message: Message) -> Estimate:
        (mean, variance), linear = self._posterior(message)
        # Near 1, as on signals unlike the examples, the Onsager step would blow the error up.
        own, most = (
            message.groups.mean(f) for f in (variance, (1 + linear).expand(mean.shape) / 2)
        )
        return Estimate(mean, (own / message.variance).minimum(most))

    def posterior(self, message: Message) -> Posterior:
        return self._posterior(message)[0]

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
        t = message.variance.expand(divergence.shape).reshape(-1, 1)
        error, deviation = divergence.reshape(-1, 1) * t, t.sqrt()
        # From here on, all is in noise deviations.
        kept, removed = (
            (f.reshape(-1, shape[-1]) / deviation) for f in (wiener - mean, message.value - wiener)
        )
        levels = [
            (t / power).log() / 4 + 1,
            scale.reshape(-1, 1).log() / 3,
            *(abs2(f).mean(-1, keepdim=True).log1p() / 3 for f in (kept, removed)),
        ]
        context = torch.cat(levels, -1).clamp(-4, 5)
        change, summary = self._filter(kept, removed, context)
        kept, removed = kept + change, removed - change
        size = (abs2(kept).mean(-1, keepdim=True) + 1).sqrt()
        steps = kept - torch.cat([kept[:, :1], kept[:, :-1]], -1)
        place = ((mean - mean.mean()) / power.sqrt()).expand(kept.shape)
        features = torch.stack([kept / size, _compand(steps), _compand(removed), place], -1)
        if self.is_complex:
            features = torch.view_as_real(features).flatten(-2)
        spread = self.spread.like(t).expand(kept.shape)
        features = torch.cat([features, spread.unsqueeze(-1)], -1)
        output, _ = self.in_time(features, torch.cat([context, summary], -1))
        step = torch.complex(output[..., 1], output[..., 2]) if self.is_complex else output[..., 1]
        correction = deviation * change + error.sqrt() * step
        variance = error * (8 * torch.tanh(output[..., 0] / 8)).exp()
        return Posterior(wiener + correction.reshape(shape), variance.reshape(shape)), divergence

    def _filter(self, kept: Tensor, removed: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """The change that the gains make, on twice the frequencies so that nothing wraps around."""
        length = kept.shape[-1]
        forth, back = (
            (torch.fft.fft, torch.fft.ifft)
            if self.is_complex
            else (torch.fft.rfft, torch.fft.irfft)
        )
        # Spectra are kept as real pairs, which ONNX can express.
        first, second = (
            torch.view_as_real(forth(functional.pad(f, (0, length)))) / math.sqrt(length)
            for f in (kept, removed)
        )
        energies = [
            (pair.square().sum(-1) + 0.1).log() / 3 for pair in (first, second, first + second)
        ]
        frequency = torch.linspace(0, 1, first.shape[1], dtype=context.dtype, device=context.device)
        places = [
            (4 * frequency - 2).expand(first.shape[:2]),
            (frequency + 0.01).log().expand(first.shape[:2]) / 2,
        ]
        gains, summary = self.in_frequency(torch.stack([*energies, *places], -1), context)
        # A gain on a strong band is scaled down, so that every output changes w by about the noise.
        gains = (
            gains
            * torch.stack([(f.square().sum(-1) + 4).rsqrt() for f in (first, second)], -1)
            * torch.stack([torch.ones_like(energies[0]), 2 + energies[1].relu() * 3], -1)
        )
        spectrum = torch.view_as_complex(gains[..., :1] * first + gains[..., 1:] * second)
        return back(spectrum)[:, :length] * math.sqrt(length), summary


def _compand(values: Tensor) -> Tensor:
    """Linear up to a few noise deviations, and then about their square root."""
    return values * (1 + abs2(values) / 9) ** -0.3
