"""Training data and losses for detectors."""

import copy
from typing import Annotated, Any, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor
from torch.nn.functional import softplus

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import abs2, to_complex, to_double
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.matrices.matrix import times
from unrolled_vamp.tasks.wireless.constellations import QAM, Constellation
from unrolled_vamp.tasks.wireless.detection import SINGLE_SNR
from unrolled_vamp.tasks.wireless.detector import Detector
from unrolled_vamp.tasks.wireless.fading import Rayleigh
from unrolled_vamp.tasks.wireless.simulation import transmit
from unrolled_vamp.training.data import Batch, Data
from unrolled_vamp.training.losses import Loss
from unrolled_vamp.training.sections import Section

Correlation = Annotated[float, Field(ge=0, le=1)]
_CAPACITY_GRID_DB = torch.arange(-20, 100, 0.25)


class System(Section):
    """Rayleigh channels of one size. Each batch draws its settings evenly from their ranges.

    Attributes:
        snr_db: The range of the SNR for each receiver.
        margin_db: In its place, a range above the SNR at which the channels' capacity is the rate
            that is sent. One such range suits many correlations and constellations.
        correlation: One number or a range.
        qam: The order of the QAM that is sent, or several; by default the detector's own symbols.
        spread_db: Half of the batches have senders whose powers lie this far apart at most.
        prior_share: The share of the batches that come with a decoder's LLRs.
    """

    receivers: PositiveInt
    senders: PositiveInt
    snr_db: tuple[float, float] | None = None
    margin_db: tuple[float, float] | None = None
    correlation: Correlation | tuple[Correlation, Correlation] = 0.0
    qam: PositiveInt | Annotated[list[PositiveInt], Field(min_length=1)] | None = None
    spread_db: float = Field(default=0.0, ge=0, le=100)
    prior_share: float = Field(default=0.0, ge=0, le=1)

    @model_validator(mode="after")
    def _has_one_range(self) -> Self:
        if (self.snr_db is None) == (self.margin_db is None):
            raise ValueError("give either snr_db or margin_db")
        return self

    def draw(self, network: Network, count: int, generator: torch.Generator) -> Batch:
        """``count`` transmissions at one SNR, with the bits as x and a-priori LLRs as the side."""

        def within(span: Any) -> float:
            low, high = span if isinstance(span, tuple) else (span, span)
            return low + (high - low) * float(torch.rand((), generator=generator))

        points = own = copy.deepcopy(_detector(network).constellation).cpu()
        if self.qam is not None:
            orders = self.qam if isinstance(self.qam, list) else [self.qam]
            points = QAM(orders[int(within((0, len(orders))))])
        if points.order == own.order and not torch.equal(points.points, own.points):
            raise InputError(f"With qam: {own.order}, build the detector on QAM({own.order}).")
        channels = Rayleigh(self.receivers, self.senders, within(self.correlation))
        bits, x, H, *_ = transmit(channels, points, 0, count, generator)
        spread_db = max(within((-self.spread_db, self.spread_db)), 0)
        H = H * 10 ** (spread_db / 20 * (torch.rand(H[:, :1].shape, generator=generator) - 0.5))
        # A decoder's LLRs are about Gaussian, with a variance of twice their mean.
        deviation = within((0, 5)) if within((0, 1)) < self.prior_share else 0.0
        prior = deviation**2 * (0.5 - bits) + deviation * torch.randn(
            bits.shape, generator=generator
        )
        if self.snr_db is not None:
            variance = channels.noise_variance(within(self.snr_db)) * points.energy
        else:
            level = _capacity_db(H, points) + within(self.margin_db) - 2 * deviation
            variance = points.energy / 10 ** (level / 10)
        noise = torch.randn(count, self.receivers, dtype=H.dtype, generator=generator)
        y = times(H, to_complex(x)) + variance**0.5 * noise
        if self.senders * points.energy > SINGLE_SNR * variance:
            y = to_double(y)
        return Batch(bits.float(), y, H, variance, prior if deviation else None)


def _capacity_db(H: Tensor, points: Constellation) -> float:
    """The symbols' energy over σ² at which the channels carry their bits, on average."""
    gains = torch.linalg.svdvals(H[:8]).square()[..., None] * 10 ** (_CAPACITY_GRID_DB / 10)
    is_short = (1 + gains).log2().sum(1).mean(0) < H.shape[-1] * points.bits_per_symbol
    return float(_CAPACITY_GRID_DB[is_short[:-1].sum()])


class ChannelData(Data):
    """Random bits through random channels. Each step takes one of the ``systems``.

    A batch's x holds bits, so train with the loss :class:`BitCrossEntropy`. Its size counts
    symbols, not vectors, so that every system takes a like share of the time.

    >>> data = ChannelData(systems=[{"receivers": 8, "senders": 4, "snr_db": (10, 20)}])
    >>> data.draw(Detector(QAM(16)), 100, torch.Generator()).y.shape
    torch.Size([25, 8])
    """

    kind = "channels"
    systems: list[System] = Field(min_length=1)

    def draw(self, network: Network, count: int, generator: torch.Generator) -> Batch:
        system = self.systems[int(torch.randint(len(self.systems), (), generator=generator))]
        return system.draw(network, max(1, count // system.senders), generator)

    def validation(self, network: Network, generator: torch.Generator) -> list[Batch]:
        return [
            system.draw(network, max(1, self.validation_size // 4 // system.senders), generator)
            for system in self.systems * 4
        ]


class BitCrossEntropy(Loss):
    """The cross-entropy of a detector's LLRs, over the root of the entropy that they claim.

    That keeps a low SNR from drowning a high one. ``caution`` adds so much to the cost of an error
    made with an LLR above 2, and such bits then claim about 1 + ``caution`` times their errors.
    """

    kind = "bit-cross-entropy"
    error_name = "bit cross-entropy"
    caution: NonNegativeFloat = 0.0

    def __call__(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        wrongness = self._wrongness(_for_batch(network, batch, data), batch)
        size = wrongness.detach().abs()
        entropy = (softplus(-size) + size * (-size).sigmoid()).mean()
        loss = (softplus(wrongness) + self.caution * (wrongness - 2).relu()).mean()
        return loss / (entropy + 1e-3).sqrt()

    def errors(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        """Over the root of LMMSE's cross-entropy, which is the same for every model."""
        detector = _for_batch(network, batch, data)
        nets = detector, Detector(detector.constellation, 1).to(batch.x.device)
        learned, linear = (softplus(self._wrongness(net, batch)).mean() for net in nets)
        return (learned / (linear + 1e-4).sqrt() + 1e-6).float().reshape(1)

    def _wrongness(self, detector: Detector, batch: Batch) -> Tensor:
        assert batch.noise_variance is not None
        llr = detector.llr(batch.y, batch.operator, batch.noise_variance, batch.side)
        return (2 * batch.x - 1) * llr


class SymbolError(BitCrossEntropy):
    """A detector's squared error at every layer, with weights that grow as the depth squared.

    Unlike the LLRs, it sees each step at which a detection goes wrong. The error is divided by the
    square root of LMMSE's. The best model is still the one with the least cross-entropy.
    """

    kind = "symbol-error"

    def __call__(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        detector = _for_batch(network, batch, data)
        points = detector.constellation
        x = points.modulate(batch.x)
        states = detector.states(detector.make_problem(*batch[1:]))
        errors = (
            torch.stack([abs2(each.estimate - x).mean() for each in states]) / points.spacing**2
        )
        weights = torch.arange(len(errors), device=errors.device).square()
        return (errors * weights).sum() / weights.sum().clamp_min(1) / (errors[0] + 1e-4).sqrt()


def _detector(network: Network) -> Detector:
    if not isinstance(network, Detector):
        raise InputError(f"Channels and bits train a Detector, not a {type(network).__name__}.")
    return network


def _for_batch(network: Network, batch: Batch, data: Data | None) -> Detector:
    """The network, set to the symbols that this batch's bits were sent with."""
    if not isinstance(data, ChannelData | None):
        raise InputError(f"A detector's loss needs data of the kind {ChannelData.kind}.")
    detector, order = _detector(network), 2 ** batch.x.shape[-1]
    if detector.constellation.order == order:
        return detector
    return detector.with_constellation(QAM(order))
