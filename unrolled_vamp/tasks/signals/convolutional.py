"""A convolutional denoiser for one-dimensional signals."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import abs2, to_complex, to_precision
from unrolled_vamp.denoisers.probed import ProbedDenoiser
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.priors.mixtures import Gaussian

_FEATURES = 3
_STRIDE = 2  # Neighbours are paired into channels, which halves the work.
_MAX_BLOCKS = 64


@register
class ConvDenoiser(ProbedDenoiser):
    """g(r, t) = w + √t · CNN(w, its differences, r − w, t), with w the ``prior``'s posterior mean.

    Untrained, it is that posterior mean. The prior also supplies the signals' mean and units. A
    :class:`VectorMixture` fixes the length; with a scalar prior, by default N(0, 1), any will do.
    The CNN has one residual convolution of three taps for each of the ``dilations``.

    >>> ConvDenoiser()(Message(torch.tensor([2.0, 4.0, 6.0]), torch.ones(1))).value.detach()
    tensor([1., 2., 3.])
    """

    def __init__(
        self,
        prior: VectorMixture | Prior | None = None,
        channels: int = 32,
        dilations: Sequence[int] = (1, 2, 4, 8, 16, 1),
        is_complex: bool = False,
    ) -> None:
        super().__init__()
        self.prior = Gaussian() if prior is None else prior
        if not isinstance(self.prior, VectorMixture | Prior):
            raise InputError(f"prior must be a VectorMixture or a scalar prior, not {prior!r}.")
        if not isinstance(dilations, Sequence) or not 1 <= len(dilations) <= _MAX_BLOCKS:
            raise InputError(f"dilations must be a list of 1 to {_MAX_BLOCKS} whole numbers.")
        self.dilations = [check_count("dilations", step, high=4096) for step in dilations]
        self.channels = check_count("channels", channels, high=512)
        self.is_complex = bool(is_complex) or self.prior.is_complex
        outputs = _STRIDE * (2 if self.is_complex else 1)
        self.head = nn.Conv1d(_FEATURES * outputs, channels, 3)
        self.blocks = nn.ModuleList(
            nn.Conv1d(channels, channels, 3, dilation=step) for step in self.dilations
        )
        self.tail = nn.Conv1d(channels, outputs, 3)
        self.noise_gains = nn.Parameter(torch.zeros(2, len(dilations), channels, 1, 1))
        for weight in self.tail.parameters():
            nn.init.zeros_(weight)
        with torch.no_grad():
            mean, variance = self.prior.moments()
            self.register_buffer("mean", torch.view_as_real(to_complex(mean)).clone())
            self.register_buffer("units", torch.stack([variance, _roughness(self.prior)]).sqrt())

    mean: Tensor
    units: Tensor

    def moments(self) -> tuple[Tensor, Tensor]:
        return self.prior.moments()

    def denoise(self, message: Message) -> Tensor:
        r, length = message.value, message.value.shape[-1]
        if message.groups.axes != 1 or (r.is_complex() and not self.is_complex):
            raise InputError(
                "ConvDenoiser takes one-dimensional signals, and complex ones only if it is built "
                "with is_complex=True."
            )
        base, deviation = self.prior(message).value, message.variance.sqrt()
        mean, (size, roughness) = to_precision(self.mean, r), to_precision(self.units, r)
        if self.is_complex:
            base, mean = to_complex(base), torch.view_as_complex(mean)
        centred = base - (mean if self.is_complex else mean[..., 0])
        steps = centred - torch.cat([centred[..., :1], centred[..., :-1]], -1)
        features = torch.stack([centred / size, steps / roughness / 2, (r - base) / deviation], -1)
        if self.is_complex:
            features = torch.view_as_real(features).flatten(-2)
        level = (deviation / roughness).log().mean(-1).expand(r.shape[:-1])
        change = self._network(features.reshape(-1, *features.shape[-2:]), level.reshape(-1))
        parts = change[:, :length].reshape(*r.shape, change.shape[-1])
        change = torch.complex(parts[..., 0], parts[..., 1]) if self.is_complex else parts[..., 0]
        return base + deviation * change

    def _network(self, features: Tensor, level: Tensor) -> Tensor:
        """From (count, N, features) to (count, N rounded up, 1 or 2)."""
        features = functional.pad(features, (0, 0, 0, -features.shape[1] % _STRIDE))
        # As pictures one row high with the channels last, which CPUs convolve fastest.
        pairs = features.unflatten(1, (-1, _STRIDE)).flatten(2).unsqueeze(1).permute(0, 3, 1, 2)
        offsets, slopes = self.noise_gains.to(features.dtype)
        gains = 1 + offsets + slopes * level.reshape(-1, 1, 1, 1, 1)
        hidden = _convolve(self.head, pairs)
        for block, gain in zip(self.blocks, gains.unbind(1), strict=True):
            assert isinstance(block, nn.Conv1d)
            hidden = hidden + _convolve(block, functional.silu(hidden * gain))
        output = _convolve(self.tail, hidden).squeeze(2).transpose(1, 2)
        return output.unflatten(2, (_STRIDE, -1)).flatten(1, 2)


def _convolve(layer: nn.Conv1d, rows: Tensor) -> Tensor:
    """The layer's convolution, in the precision of its input."""
    weight, bias = (parameter.to(rows.dtype) for parameter in layer.parameters())
    step = layer.dilation[0]
    return functional.conv2d(rows, weight.unsqueeze(2), bias, padding=(0, step), dilation=(1, step))


def _roughness(prior: VectorMixture | Prior) -> Tensor:
    """The variance of the difference between neighbouring entries."""
    variance = prior.moments()[1]
    if not 0 < variance < math.inf:
        raise InputError("The prior of a ConvDenoiser must have a variance above 0.")
    if isinstance(prior, Prior):
        return 2 * variance
    modes = (prior.variances.value * abs2(prior.bases.value.diff()).sum(-1)).sum(-1)
    others = 2 * (prior.length - prior.rank) * prior.floors.value
    return (prior.weights.value @ (modes + others) / prior.length).clamp_min(1e-12 * variance)
