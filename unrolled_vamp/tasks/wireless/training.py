"""Training data and losses for detectors."""

import copy
from typing import Annotated, Any, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor
from torch.nn.functional import softplus

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import to_complex, to_double
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.matrices.matrix import times
from unrolled_vamp.tasks.wireless.constellations import QAM, Constellation
from unrolled_vamp.tasks.wireless.detection import SINGLE_PRECISION_SNR
from unrolled_vamp.tasks.wireless.detector import Detector
from unrolled_vamp.tasks.wireless.fading import Rayleigh
from unrolled_vamp.tasks.wireless.simulation import transmit
from unrolled_vamp.training.data import Batch, Data
from unrolled_vamp.training.losses import Loss
from unrolled_vamp.training.sections import Section

Correlation = Annotated[float, Field(ge=0, le=1)]
_CAPACITY_GRID_DB = torch.arange(-20, 100, 0.25)  # The SNRs at which the capacity is evaluated.


class System(Section):
    """Rayleigh channels of one size. Each batch draws its settings uniformly from their ranges.

    Attributes:
        snr_db: The range of the SNR for each receiver.
        margin_db: An alternative to ``snr_db``. It is measured from the SNR at which the channels'
            capacity equals the transmitted rate, so one range suits many correlations and
            constellations.
        correlation: The antennas' correlation, as one number or a range.
        qam: The order of the QAM that is sent, or several; by default the detector's own symbols.
        spread_db: The largest difference between the senders' powers. Half of the batches have
            equal powers.
        prior_share: The share of the batches that come with a-priori LLRs, as from a decoder.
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
        """``count`` transmissions at one SNR. The batch's x holds bits, and its side their LLRs."""

        def uniform(span: Any) -> float:
            low, high = span if isinstance(span, tuple) else (span, span)
            return low + (high - low) * float(torch.rand((), generator=generator))

        points = own = copy.deepcopy(_detector(network).constellation).cpu()
        if self.qam is not None:
            orders = self.qam if isinstance(self.qam, list) else [self.qam]
            points = QAM(orders[int(uniform((0, len(orders))))])
        if points.order == own.order and not torch.equal(points.points, own.points):
            raise InputError(f"With qam: {own.order}, build the detector on QAM({own.order}).")
        channels = Rayleigh(self.receivers, self.senders, uniform(self.correlation))
        bits, x, H, *_ = transmit(channels, points, 0, count, generator)
        spread_db = max(uniform((-self.spread_db, self.spread_db)), 0)
        H = H * 10 ** (spread_db / 20 * (torch.rand(H[:, :1].shape, generator=generator) - 0.5))
        # A decoder's LLRs are about Gaussian, with a variance of twice their mean. At a deviation
        # of 5, fewer than 1% of them have the wrong sign.
        deviation = uniform((0, 5)) if uniform((0, 1)) < self.prior_share else 0.0
        prior = deviation**2 * (0.5 - bits) + deviation * torch.randn(
            bits.shape, generator=generator
        )
        if self.snr_db is not None:
            variance = channels.noise_variance(uniform(self.snr_db)) * points.energy
        else:
            # A-priori LLRs make detection easier, so the SNR is lowered, by 2 dB for each unit of
            # their deviation. That rate was chosen by experiment.
            level = _capacity_db(H, points) + uniform(self.margin_db) - 2 * deviation
            variance = points.energy / 10 ** (level / 10)
        noise = torch.randn(count, self.receivers, dtype=H.dtype, generator=generator)
        y = times(H, to_complex(x)) + variance**0.5 * noise
        if self.senders * points.energy > SINGLE_PRECISION_SNR * variance:
            y = to_double(y)
        return Batch(bits.float(), y, H, variance, prior if deviation else None)


def _capacity_db(H: Tensor, points: Constellation) -> float:
    """The E|x|²/σ², in dB, at which the first 8 channels' mean capacity is the transmitted rate."""
    gains = torch.linalg.svdvals(H[:8]).square()[..., None] * 10 ** (_CAPACITY_GRID_DB / 10)
    is_below_rate = (1 + gains).log2().sum(1).mean(0) < H.shape[-1] * points.bits_per_symbol
    return float(_CAPACITY_GRID_DB[is_below_rate[:-1].sum()])


class ChannelData(Data):
    """Random bits through random channels. Each step takes one of the ``systems``.

    A batch's x holds bits, so train with the loss :class:`BitCrossEntropy`. A batch's size
    counts symbols and not vectors, so that a step takes a similar time on every system.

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
    """The cross-entropy of a detector's LLRs, divided by the square root of their own entropy.

    The division keeps batches at a low SNR from outweighing those at a high one.

    Attributes:
        caution: The weight of an extra penalty, |LLR| − 2, on each wrong bit whose |LLR| is above
            2. After training, such LLRs claim about 1 + ``caution`` times their true errors.
    """

    kind = "bit-cross-entropy"
    error_name = "bit cross-entropy"
    caution: NonNegativeFloat = 0.0

    def __call__(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        log_odds = _log_odds_of_error(_for_batch(network, batch, data), batch)
        size = log_odds.detach().abs()
        entropy = (softplus(-size) + size * (-size).sigmoid()).mean()
        loss = (softplus(log_odds) + self.caution * (log_odds - 2).relu()).mean()
        return loss / (entropy + 1e-3).sqrt()  # The floor bounds the weight of an error-free batch.

    def errors(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        """The cross-entropy over the square root of LMMSE's, so that models can be compared."""
        detector = _for_batch(network, batch, data)
        nets = detector, Detector(detector.constellation, 1).to(batch.x.device)
        learned, linear = (softplus(_log_odds_of_error(net, batch)).mean() for net in nets)
        return (learned / (linear + 1e-4).sqrt() + 1e-6).float().reshape(1)


def _log_odds_of_error(detector: Detector, batch: Batch) -> Tensor:
    """Each bit's LLR, with the sign that makes it positive where the bit is decided wrongly."""
    assert batch.noise_variance is not None
    llr = detector.llr(batch.y, batch.operator, batch.noise_variance, batch.side)
    return (2 * batch.x - 1) * llr


def _detector(network: Network) -> Detector:
    if not isinstance(network, Detector):
        raise InputError(f"Channels and bits train a Detector, not a {type(network).__name__}.")
    return network


def _for_batch(network: Network, batch: Batch, data: Data | None) -> Detector:
    """The network, with the constellation that this batch's bits were sent with."""
    if not isinstance(data, ChannelData | None):
        raise InputError(f"A detector's loss needs data of the kind {ChannelData.kind}.")
    detector, order = _detector(network), 2 ** batch.x.shape[-1]
    is_own = detector.constellation.order == order
    return detector if is_own else detector.with_constellation(QAM(order))
