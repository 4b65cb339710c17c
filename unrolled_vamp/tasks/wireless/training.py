"""Training data and a loss for detectors."""

import copy

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn.functional import softplus

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.networks.base import Network
from unrolled_vamp.tasks.wireless.constellations import QAM
from unrolled_vamp.tasks.wireless.detector import Detector
from unrolled_vamp.tasks.wireless.fading import Rayleigh
from unrolled_vamp.tasks.wireless.simulation import transmit
from unrolled_vamp.training.data import Batch, Data
from unrolled_vamp.training.losses import Loss
from unrolled_vamp.training.sections import Section


class System(Section):
    """Rayleigh channels of one size, at SNRs drawn evenly from the range ``snr_db``.

    ``qam`` is the order of the QAM that is sent; by default the detector's own symbols are.
    """

    receivers: PositiveInt
    senders: PositiveInt
    snr_db: tuple[float, float]
    correlation: float = Field(default=0.0, ge=0, le=1)
    qam: PositiveInt | None = None

    def draw(self, network: Network, count: int, generator: torch.Generator) -> Batch:
        """``count`` transmissions at one SNR, with the bits as x."""
        channels = Rayleigh(self.receivers, self.senders, self.correlation)
        own = copy.deepcopy(_detector(network).constellation).cpu()
        points = own if self.qam is None else QAM(self.qam)
        low, high = self.snr_db
        snr_db = low + (high - low) * float(torch.rand((), generator=generator))
        if points.order == own.order and not torch.equal(points.points, own.points):
            raise InputError(f"With qam: {self.qam}, build the detector on QAM({self.qam}).")
        sent = transmit(channels, points, snr_db, count, generator)
        return Batch(sent.bits.float(), sent.y, sent.H, sent.noise_variance)


class ChannelData(Data):
    """Random bits through random channels. Each step takes one of the ``systems``.

    A batch's x holds bits, so train with the loss :class:`SymbolError`. Its size counts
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
            system.model_copy(update={"snr_db": (sum(system.snr_db) / 2,) * 2}).draw(
                network, max(1, self.validation_size // system.senders), generator
            )
            for system in self.systems
        ]


class SymbolError(Loss):
    """A detector's squared error at every layer, with weights that grow as the depth squared.

    The last layer alone would not do: its gradient is blind to the early step at which a detection
    goes wrong. The error is divided by the square root of LMMSE's, so that a low SNR does not drown
    a high one. The best model is the one whose LLRs have the least cross-entropy, scaled likewise.
    """

    kind = "symbol-error"
    error_name = "bit cross-entropy"

    def __call__(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        detector = _for_batch(network, batch, data)
        points = detector.constellation
        x = points.modulate(batch.x)
        estimates = detector.estimates(batch.y, batch.operator, batch.noise_variance)
        errors = torch.stack([abs2(each - x).mean() for each in estimates]) / points.spacing**2
        weights = torch.arange(len(errors), device=errors.device).square()
        return (errors * weights).sum() / weights.sum().clamp_min(1) / (errors[0] + 1e-4).sqrt()

    def errors(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        detector, signs = _for_batch(network, batch, data), 2 * batch.x - 1
        assert batch.noise_variance is not None
        learned, linear = (
            softplus(signs * net.llr(batch.y, batch.operator, batch.noise_variance)).mean()
            for net in (detector, Detector(detector.constellation, 1).to(signs.device))
        )
        return (learned / (linear + 1e-4).sqrt() + 1e-6).reshape(1)


def _detector(network: Network) -> Detector:
    if not isinstance(network, Detector):
        raise InputError(f"Channels and bits train a Detector, not a {type(network).__name__}.")
    return network


def _for_batch(network: Network, batch: Batch, data: Data | None) -> Detector:
    """The network, set to the symbols that this batch's bits were sent with."""
    if not isinstance(data, ChannelData | None):
        raise InputError(f"The {SymbolError.kind} loss needs data of the kind {ChannelData.kind}.")
    detector, order = _detector(network), 2 ** batch.x.shape[-1]
    if detector.constellation.order == order:
        return detector
    return detector.with_constellation(QAM(order))
