"""Training the CNN as a denoiser, with no matrix."""

import math
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.tasks.signals.neural import NeuralDenoiser
from unrolled_vamp.tasks.signals.own_module import StandardizedModule
from unrolled_vamp.tasks.signals.stationary import StationaryGaussian
from unrolled_vamp.training.data import MODEL, Batch, Data, derive_seed
from unrolled_vamp.training.losses import Loss
from unrolled_vamp.training.stages import Stage

# The CNN's training, chosen by experiment to take about two CPU-minutes.
_BATCH_ENTRIES, _STEPS, _LEARNING_RATE = 2**13, 3000, 6e-3
# However large the signals are, it gets this many steps, and so its trial gets a fifth of them.
_LEAST_STEPS = 500


def _trained(network: Any) -> Any:
    """The denoiser that a loss trains: a network's, or a prior's part for standardized channels."""
    denoiser = getattr(network, "denoiser", network)
    return getattr(denoiser, "standardized", None) or denoiser


class PosteriorLoss(Loss):
    """Trains a denoiser's mean g and variances v on x + N(0, t), at all noise levels at once.

        ⟨e⟩/⟨v⟩ + 0.1 ⟨e/v + log v⟩,    e = |g − x|²

    The first term trains only g, and the second only v. The loss takes a denoiser, or a network
    whose layers share one.

    Attributes:
        snr_db: The range, in dB, of the ratio of each signal's own variance to t.
        rescaled: The share of the signals that are made up to 20 times louder or quieter.
        channels: The number of channels in a flat signal. Each varies around a mean of its own.
    """

    kind = "posterior"
    error_name = "denoising NMSE"
    snr_db: tuple[float, float] = (-8.0, 40.0)
    rescaled: NonNegativeFloat = 0.1
    channels: PositiveInt = 1

    def _noisy(self, x: Tensor, position: Tensor) -> Message:
        """Add noise at the SNR that lies at ``position``, from 0 to 1, within ``snr_db``."""
        own = x.unflatten(-1, (self.channels, -1)).var(-1, correction=0).mean(-1, keepdim=True)
        own = own + 1e-4 * own.median() + 1e-8 * abs2(x).mean()  # Flat signals get noise too.
        low, high = self.snr_db
        variance = own * 10 ** (-(low + (high - low) * position) / 10)
        return Message(x + variance.sqrt() * torch.randn_like(x), variance)

    def __call__(self, network: Any, batch: Batch, data: Data | None) -> Tensor:
        chosen, gain, position = torch.rand(3, len(batch.x), 1, device=batch.x.device).to(
            batch.x.real
        )
        x = batch.x * torch.where(chosen < self.rescaled, 20 ** (2 * gain - 1), 1.0)
        mean, variance = _trained(network).posterior(self._noisy(x, position))
        errors, unit = abs2(mean - x), variance.mean(-1, keepdim=True).detach()
        variance_loss = errors.detach() / variance + (variance / unit).log()
        return (errors / unit).mean() + 0.1 * variance_loss.mean()

    def errors(self, network: Any, batch: Batch, data: Data | None) -> Tensor:
        """The geometric mean of the denoiser's NMSE at six SNRs, spread evenly over the range."""
        denoiser = _trained(network)
        x, positions = batch.x, (torch.arange(6) + 0.5).to(batch.x.real) / 6
        errors = [abs2(denoiser.denoise(self._noisy(x, each)) - x).mean() for each in positions]
        return (torch.stack(errors) / abs2(x).mean() + 1e-30).log().mean(0, keepdim=True).exp()


class ModuleLoss(PosteriorLoss):
    """Trains a user's module, whose variances may be missing: log⟨e⟩ + 0.1 ⟨e/v + log v⟩."""

    kind = "module"

    def __call__(self, network: Any, batch: Batch, data: Data | None) -> Tensor:
        noisy = self._noisy(batch.x, torch.rand_like(batch.x.real[:, :1]))
        model = _trained(network).model
        mean, variance = model.unguarded(noisy)
        # The second estimate trains only the module's share, beside that of the Wiener estimate.
        blend, _ = model.guarded(noisy, mean.detach(), None, clamps=False)
        errors, blended = (abs2(each - batch.x) / noisy.variance for each in (mean, blend))
        loss = (errors.mean(-1) + 1e-3).log().mean() + (blended.mean(-1) + 1e-3).log().mean()
        if variance is None:
            return loss
        ratio = variance / noisy.variance
        return loss + 0.1 * (errors.detach() / ratio + ratio.log()).mean()


def untrained_cnn(
    gaussian: VectorMixture | StationaryGaussian, seed: int, shape: tuple[int, ...] | None = None
) -> NeuralDenoiser:
    """A CNN on this Gaussian, whose initial weights depend on the seed alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, MODEL))
        return NeuralDenoiser(gaussian, shape=shape)


def batch_size(length: int, least: int) -> int:
    """How many signals of this length a training step takes."""
    return min(64, max(least, _BATCH_ENTRIES // length))


def posterior_stage(
    cnn: NeuralDenoiser | StandardizedModule,
    steps: int | None,
    share: float = 1.0,
    channels: int = 1,
    recovered: int = 0,
) -> Stage:
    """The stage that trains this CNN or module, or a ``share`` of that stage.

    If each validation runs a whole network on so many ``recovered`` signals, they are spaced to
    take about a tenth of the time.
    """
    length = cnn.gaussian.length
    batch = batch_size(length, least=2)
    # Long signals get fewer steps, because each step sees more entries, and because beyond 1024
    # entries a dense Wiener filter costs more than the CNN.
    filtering = math.sqrt(1024 / length) if isinstance(cnn.gaussian, VectorMixture) else 1.0
    full = max(_LEAST_STEPS, _STEPS * min(1.0, _BATCH_ENTRIES / (batch * length), filtering))
    count = steps or round(full)
    return Stage(
        steps=min(count, round(share * full)) if share < 1 else count,
        batch_size=batch,
        learning_rate=_LEARNING_RATE,
        optimizer="muon",
        loss=PosteriorLoss(channels=cnn.shape[0])
        if isinstance(cnn, NeuralDenoiser)
        else ModuleLoss(channels=channels),
        validate_every=max(250, count // 10, 50 * recovered // batch),
    )
