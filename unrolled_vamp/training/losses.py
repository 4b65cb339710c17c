"""What training minimizes, and the error on validation data that picks the best model."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Groups, Message
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.amp import LearnedAdjoint, amp_step
from unrolled_vamp.networks.base import Network
from unrolled_vamp.training.data import Batch, Data
from unrolled_vamp.training.sections import TaggedSection

_DIAGONAL_WEIGHT = 30.0
"""`Decorrelation`'s extra weight on diag(B A) = 1, which ALISTA imposes as a constraint."""


class Loss(TaggedSection):
    """A loss. A subclass sets `kind`, declares its settings and writes ``__call__``."""

    error_name: ClassVar[str] = "NMSE"
    """What `errors` measures."""

    @abstractmethod
    def __call__(self, network: Any, batch: Batch, data: Data | None) -> Tensor:
        """The number to minimize. ``network`` is already cut to the stage's depth."""

    def errors(self, network: Any, batch: Batch, data: Data | None) -> Tensor:
        """Each layer's validation error, by default its NMSE. The last picks the best model."""
        errors = [abs2(estimate - batch.x).mean() for estimate in _estimates(network, batch)]
        return torch.stack(errors) / abs2(batch.x).mean()


def _estimates(network: nn.Module, batch: Batch, every_layer: bool = True) -> list[Tensor]:
    """A network's estimates of x after its layers, or the one output ``module(y)`` of a module."""
    if not isinstance(network, Network):
        return [network(batch.y)]
    problem = batch.y, batch.operator, batch.noise_variance
    if every_layer:
        estimates = list(network.estimates(*problem, weights=batch.weights))
    else:
        estimates = [network(*problem, weights=batch.weights)]
    return [network.aligned(estimate, batch.x) for estimate in estimates]


def log_nmse(estimate: Tensor, x: Tensor, per_signal: bool = False) -> Tensor:
    """log(Σ‖x̂ − x‖² / Σ‖x‖²), whose gradient is equally large at any error and in any units.

    With ``per_signal`` the logarithm comes before the mean over the first axis.

    >>> log_nmse(torch.zeros(2, 3), torch.ones(2, 3))
    tensor(0.)
    """
    errors = abs2(estimate - x)
    error = errors.flatten(1).mean(1) if per_signal else errors.mean()
    tiny = torch.finfo(error.dtype).tiny
    return (error + tiny).log().mean() - (abs2(x).mean() + tiny).log()


def weigh_layers(losses: Tensor, intermediate: float) -> Tensor:
    """The last layer's loss, plus ``intermediate`` times the mean loss of the earlier layers."""
    return losses[-1] + intermediate * losses[:-1].sum() / max(1, len(losses) - 1)


class Reconstruction(Loss):
    """The logarithm of the NMSE of the network's estimate.

    Attributes:
        intermediate: The weight of the earlier layers' mean loss, beside 1 for the last layer.
        per_signal: Average the signals' errors in dB, so that the hardest do not dominate.
    """

    kind = "reconstruction"
    intermediate: NonNegativeFloat = 0.0
    per_signal: bool = False

    def __call__(self, network: Any, batch: Batch, data: Data | None) -> Tensor:
        estimates = _estimates(network, batch, every_layer=self.intermediate > 0)
        losses = torch.stack([log_nmse(each, batch.x, self.per_signal) for each in estimates])
        return weigh_layers(losses, self.intermediate)


class Denoising(Loss):
    """Trains the layers' denoisers alone, on x + N(0, t), at a fraction of the network's cost.

    Attributes:
        snr_db: The range of each signal's ratio, in dB, of the batch's variance to t.
    """

    kind = "denoising"
    snr_db: tuple[float, float] = (0.0, 40.0)

    def __call__(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        x, (low, high) = batch.x, self.snr_db
        power = abs2(x - x.mean()).mean()
        shape = len(x), *(1,) * (x.ndim - 1)
        snr_db = low + (high - low) * torch.rand(shape, dtype=power.dtype, device=x.device)
        variance = power * 10 ** (-snr_db / 10)
        noisy = Message(x + variance.sqrt() * torch.randn_like(x), variance, Groups(x.ndim - 1))
        denoisers: dict[Any, None] = dict.fromkeys(layer.denoiser for layer in network.layers)
        losses = [log_nmse(each.denoise(noisy), x, per_signal=True) for each in denoisers]
        return torch.stack(losses).mean()


class Decorrelation(Loss):
    """Moves LAMP's B towards a pseudo-inverse, by ‖B A − I‖² + ε ‖B‖² with a heavy diagonal.

    That is ALISTA's choice of weights (Liu, Chen, Wang and Yin 2019), for A with unit columns.
    The NMSE's gradient is weak along A's small singular values and finds this B very slowly. This
    loss uses no signals, so its gradient has no noise, and a few seconds of it give a good start.

    Attributes:
        regularization: ε. A larger one keeps B nearer to a multiple of Aᴴ.
    """

    kind = "decorrelation"
    regularization: NonNegativeFloat = 0.01

    def __call__(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        matrices = [part for part in network.modules() if isinstance(part, LearnedAdjoint)]
        if not matrices or (operator := network.operator) is None:
            raise InputError('The decorrelation loss needs an AMP network with learn="matrices".')
        step = amp_step(operator, batch.y.real)
        signals, measurements = (
            torch.eye(size, dtype=batch.y.dtype, device=batch.y.device)
            for size in (operator.columns, operator.rows)
        )
        columns = operator.product(signals)
        losses = []
        for matrix in matrices:
            b = operator.adjoint_product(measurements) + matrix.change.like(measurements)
            misfits = abs2(step * columns @ b - signals)
            misfit = misfits.sum() + _DIAGONAL_WEIGHT * misfits.trace()
            losses.append(misfit + self.regularization * step * abs2(b).sum())
        return torch.stack(losses).mean() / operator.columns
