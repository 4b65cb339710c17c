"""Training a prior as a denoiser, with no matrix."""

import math

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.transforms.mask import Mask
from unrolled_vamp.tasks.signals.learned import LearnedPrior
from unrolled_vamp.training.data import Batch, Data
from unrolled_vamp.training.losses import Loss
from unrolled_vamp.training.stages import Stage

_BATCH_ENTRIES = 2**13
_STEPS = 3000
_JUDGED_LEVELS = 6


class Bench(Network):
    """Holds a prior while `fit` trains it. Its checkpoint is the prior alone."""

    def __init__(self, prior: LearnedPrior) -> None:
        super().__init__(Mask(torch.ones(prior.length)), 0.0)
        self.stack([VAMPLayer(prior)])
        # A prior with no weights still needs one, to say which precision it is trained in.
        self.layers.register_parameter(
            "precision", nn.Parameter(torch.zeros(0), requires_grad=False)
        )

    @property
    def saved_as(self) -> nn.Module:
        return self.denoiser


class PosteriorLoss(Loss):
    """Trains a denoiser's mean g and variances v on x + N(0, t), at all noise levels at once.

        ⟨e⟩/⟨v⟩ + 0.1 ⟨e/v + log v⟩,    e = |g − x|²

    The first term trains only g, and the second only v.

    Attributes:
        snr_db: The range of each signal's ratio of its own variance to t.
        rescaled: The share of the signals that are made up to 20 times louder or quieter.
    """

    kind = "posterior"
    error_name = "denoising NMSE"
    snr_db: tuple[float, float] = (-8.0, 40.0)
    rescaled: NonNegativeFloat = 0.1

    def _noisy(self, x: Tensor, place: Tensor) -> Message:
        """``place`` runs from 0 to 1 over the range of SNR."""
        own = abs2(x - x.mean(-1, keepdim=True)).mean(-1, keepdim=True)
        low, high = self.snr_db
        variance = (own + 1e-4 * own.median() + 1e-8 * abs2(x).mean()) * 10 ** (
            -(low + (high - low) * place) / 10
        )
        return Message(x + variance.sqrt() * torch.randn_like(x), variance)

    def __call__(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        x = batch.x
        chosen, gain, place = torch.rand(3, len(x), 1, device=x.device).to(x.real)
        x = x * torch.where(chosen < self.rescaled, 20 ** (2 * gain - 1), 1.0)
        mean, variance = network.denoiser.posterior(self._noisy(x, place))
        errors, usual = abs2(mean - x), variance.mean(-1, keepdim=True).detach()
        return (errors / usual).mean() + 0.1 * (
            errors.detach() / variance + (variance / usual).log()
        ).mean()

    def errors(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        return self.error(network.denoiser, batch.x).reshape(1)

    def error(self, denoiser: Denoiser, x: Tensor) -> Tensor:
        """The geometric mean, over the range of SNR, of the denoiser's NMSE."""
        places = (torch.arange(_JUDGED_LEVELS) + 0.5) / _JUDGED_LEVELS
        errors = [
            abs2(denoiser.denoise(self._noisy(x, place.to(x.real))) - x).mean() for place in places
        ]
        return (torch.stack(errors) / abs2(x).mean() + 1e-30).log().mean().exp()


def posterior_stage(length: int, steps: int | None, share: float = 1.0) -> Stage:
    """The stage that trains a neural denoiser for signals of this length, or a ``share`` of it."""
    batch = min(64, max(2, _BATCH_ENTRIES // length))
    # Fewer steps where each sees more, and where the Wiener filter is the dearer part.
    full = _STEPS * min(1.0, _BATCH_ENTRIES / (batch * length), 1024 / math.sqrt(1024 * length))
    count = steps or round(full)
    return Stage(
        steps=min(count, round(share * full)) if share < 1 else count,
        batch_size=batch,
        learning_rate=6e-3,
        optimizer="muon",
        only=["denoiser.model"],
        loss=PosteriorLoss(),
        validate_every=max(250, count // 10),
    )
