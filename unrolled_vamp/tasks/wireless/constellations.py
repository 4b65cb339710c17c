"""Constellations: symbol alphabets in which each point is labelled with bits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Estimate, Message, Posterior
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, abs2, as_tensor, to_complex
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.priors.base import Components
from unrolled_vamp.priors.mixtures import MAX_COMPONENTS, Discrete
from unrolled_vamp.tasks.wireless.bits import (
    NEGLIGIBLE,
    binary,
    bit_llrs,
    bit_scores,
    pattern_scores,
)


class Beliefs(NamedTuple):
    """A-priori LLRs as the side information that a :class:`Constellation` takes as a denoiser.

    A symbol has P independent parts: the real and the imaginary one for QAM, and otherwise just the
    symbol itself. Each part carries b bits, and so takes one of 2ᵇ levels.
    """

    bits: Tensor
    """log P(0) and log P(1), shaped (b, 2, P, *batch, N), up to a constant."""
    levels: Tensor
    """The levels' log-probabilities, shaped (2ᵇ, P, *batch, N), also up to a constant."""


@register
class Constellation(Discrete):
    """2ᵇ equally likely points. ``values[k]`` carries the bits of k, most significant first.

    As a denoiser it is the posterior mean over the points. ``spacing`` is the least distance
    between two points, and ``energy`` is their mean of |x|².

    >>> pulses = Constellation([-3, -1, 3, 1])
    >>> pulses.modulate([[1, 0], [0, 1]]), pulses.demodulate([2.6, -0.8]).tolist()
    (tensor([ 3., -1.]), [[1, 0], [0, 1]])
    """

    parts = 1
    """How many parts of a symbol are independent. Consecutive bits go to alternate parts."""

    def __init__(self, values: TensorLike) -> None:
        super().__init__(values)
        del self.probabilities  # Coded bits are 0 and 1 equally often, so these are not learned.
        points = self.values.value
        self.order = len(points)
        self.bits_per_symbol = _bits("The number of values", self.order)
        self.spacing = float((points[:, None] - points).abs().fill_diagonal_(math.inf).min())
        self.energy = float(abs2(points).mean())
        if self.spacing == 0:
            raise InputError("A constellation's values must all differ.")

    @property
    def points(self) -> Tensor:
        """The points, shaped (order,), in single precision."""
        return self.values.like(torch.empty(0, dtype=torch.float32))

    @property
    def labels(self) -> Tensor:
        """Each point's bits, shaped (order, bits_per_symbol)."""
        return binary(torch.arange(self.order, device=self.points.device), self.bits_per_symbol)

    def components(self) -> Components:
        points = self.values.like(torch.empty(0, dtype=torch.float64))
        zeros = torch.zeros_like(points.real)
        return Components(zeros + 1 / self.order, points, zeros)

    def indices(self, bits: Tensor) -> Tensor:
        """The index of the point that carries each row of ``bits``."""
        places = 2 ** torch.arange(self.bits_per_symbol - 1, -1, -1, device=bits.device)
        return (bits.long() * places).sum(-1)

    def modulate(self, bits: TensorLike) -> Tensor:
        """The points, shaped (...,), that carry 0/1 ``bits`` shaped (..., bits_per_symbol)."""
        digits = as_tensor(bits, "bits")
        if digits.shape[-1:] != (self.bits_per_symbol,):
            raise InputError(
                f"bits has shape {tuple(digits.shape)}, but its last axis must hold one symbol's "
                f"{self.bits_per_symbol}. Pass bits.reshape(-1, {self.bits_per_symbol})."
            )
        if not ((digits == 0) | (digits == 1)).all():
            raise InputError("bits must be 0 or 1.")
        return self.points.to(digits.device)[self.indices(digits)]

    def demodulate(self, symbols: TensorLike) -> Tensor:
        """The bits, shaped (..., bits_per_symbol), of the point nearest to each of ``symbols``."""
        r = as_tensor(symbols, "symbols")
        distances = abs2(r.unsqueeze(-1) - self.values.like(r).to(r.device))
        return binary(distances.argmin(-1), self.bits_per_symbol)

    def beliefs(self, llr: Tensor) -> Beliefs:
        """Convert a-priori LLRs, shaped (*batch, N, bits_per_symbol), to side information."""
        bits = bit_scores(llr.movedim(-1, 0).unflatten(0, (-1, self.parts)).contiguous())
        return Beliefs(bits, pattern_scores(bits))

    def scores(self, message: Message) -> tuple[Tensor, Tensor]:
        """Each part's levels and their log-likelihoods, (2ᵇ, P, *r.shape), for r = x + N(0, t)."""
        r = message.value.unsqueeze(0)
        half = 1.0 if r.is_complex() or self.is_complex else 0.5
        levels = self.values.like(r).reshape(-1, *(1,) * r.ndim)
        return levels, abs2(r - levels) * (-half / message.variance)

    def join(self, parts: Tensor) -> Tensor:
        """Put symbols together from their P parts, which lie along the first axis."""
        return parts[0]

    def posterior(self, message: Message, side: Beliefs | None = None) -> Posterior:
        levels, scores = self.scores(message)
        scores = scores if side is None else scores + side.levels
        shares = (scores - scores.detach().amax(0)).clamp_min(NEGLIGIBLE).exp()
        total = shares.sum(0)
        mean = (shares * levels).sum(0) / total
        variance = (shares * abs2(levels - mean)).sum(0) / total
        mean = self.join(mean)
        return Posterior(to_complex(mean) if message.value.is_complex() else mean, variance.sum(0))

    def forward(self, message: Message, side: Beliefs | None = None) -> Estimate:
        mean, variance = self.posterior(message, side)
        return Estimate(mean, message.groups.mean(variance / message.variance))

    def llr(self, message: Message, side: Beliefs | None = None) -> Tensor:
        """Each bit's log p(r | 0) / p(r | 1) for r = x + N(0, t): (*r.shape, bits_per_symbol)."""
        ratios = bit_llrs(self.scores(message)[1], None if side is None else side.bits)
        return ratios.flatten(0, 1).movedim(0, -1).contiguous()


@register
class QAM(Constellation):
    """Square quadrature amplitude modulation with unit mean energy.

    The Gray labels are those of 5G (3GPP TS 38.211, section 5.1): bits 0, 2, 4, ... set the real
    part and bits 1, 3, 5, ... the imaginary part.

    >>> QAM(16).modulate([0, 1, 1, 0]) * math.sqrt(10)
    tensor(3.-1.j)
    """

    parts = 2

    def __init__(self, order: int = 16) -> None:
        bits = _bits("order", order)
        if bits % 2:
            raise InputError(
                f"QAM's order must be 4, 16, 64, 256, 1024 or 4096, not {order}. Use PSK({order}), "
                "or Constellation(values) for points of your own."
            )
        scale = math.sqrt(1.5 / (order - 1))  # This gives the grid of odd integers unit energy.
        labels = binary(torch.arange(order), bits)
        real, imaginary = (scale * _amplitudes(labels[:, part::2]) for part in (0, 1))
        super().__init__(torch.complex(real, imaginary))
        axis_labels = binary(torch.arange(math.isqrt(order)), bits // 2)
        self.levels = FixedArray(scale * _amplitudes(axis_labels))

    def scores(self, message: Message) -> tuple[Tensor, Tensor]:
        r = to_complex(message.value)
        parts = torch.stack([r.real, r.imag])
        levels = self.levels.like(r).reshape(-1, *(1,) * parts.ndim)
        return levels, (parts - levels).square() * (-1 / message.variance)

    def join(self, parts: Tensor) -> Tensor:
        return torch.complex(*parts)


@register
class PSK(Constellation):
    """Phase-shift keying: the points exp(2πi k / order), with the Gray label k XOR (k >> 1).

    ``PSK(2)`` is BPSK. Its points, +1 for bit 0 and −1 for bit 1, are real.

    >>> PSK(2).points, PSK(8).demodulate([1j]).tolist()
    (tensor([ 1., -1.]), [[0, 1, 1]])
    """

    def __init__(self, order: int = 4) -> None:
        _bits("order", order)
        steps = torch.arange(order)
        angles = (steps ^ (steps >> 1)).argsort().double() * (2 * math.pi / order)
        super().__init__(angles.cos() if order == 2 else torch.complex(angles.cos(), angles.sin()))


def _bits(name: str, order: int) -> int:
    """log₂ of a constellation's order, which must be a power of 2."""
    bits = check_count(name, order, low=2, high=MAX_COMPONENTS).bit_length() - 1
    if order != 2**bits:
        raise InputError(f"{name} must be a power of 2, not {order}.")
    return bits


def _amplitudes(labels: Tensor) -> Tensor:
    """The odd integer that each row of Gray-coded bits stands for on one axis of QAM.

    With sᵢ = 1 − 2 bᵢ, three bits give s₀ (4 − s₁ (2 − s₂)), and other lengths likewise.
    """
    amplitudes = torch.zeros(len(labels), dtype=torch.float64)
    for place, bit in enumerate(labels.flip(1).T):
        amplitudes = (1 - 2 * bit) * (2**place - amplitudes)
    return amplitudes
