"""Training on a folder of pictures: the data, and losses that count in PSNR."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Groups, Message
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.io.pictures import list_pictures, read_picture
from unrolled_vamp.networks.base import Network
from unrolled_vamp.tasks.imaging.training.collages import Collages, cut_tiles
from unrolled_vamp.tasks.imaging.training.problems import Problems
from unrolled_vamp.tasks.imaging.unet import UNetDenoiser
from unrolled_vamp.training.data import Batch, Data
from unrolled_vamp.training.losses import Loss

Family = Literal["scrambled", "blocks", "fourier", "blur", "pixels"]
_MIX: dict[Family, float] = {"scrambled": 2, "blocks": 3, "fourier": 2, "blur": 1.5, "pixels": 1.5}
_MOST_TILES = 4096  # 1 GB
_FLOOR = 3e-5  # An error of 45 dB, beyond which flat patches would dominate a loss in dB.
_LEAST_RATIO = 1e-4  # Of v to t. Otherwise one missed edge in a flat patch would swamp a batch.


class PictureData(Data):
    """Patches of the pictures in a folder, each batch under a new operator and noise.

    Attributes:
        folder: The pictures to train on, in any format that `read_picture` takes.
        validation_folder: The pictures that pick the best model; by default every fifth of
            ``folder``, which is then kept out of training.
        size: The side of a patch.
        collaged: The share of patches that get occluding shapes, to stretch a few pictures.
        phased: The share of patches that look like one part of a complex scan, with a smooth phase.
        operators: The families of operators and how often each is drawn. Without any, batches hold
            only patches, for a denoising loss.
        validation_size: Patches for each validation operator.
    """

    kind = "pictures"
    folder: Path
    validation_folder: Path | None = None
    size: int = Field(default=132, ge=16, le=512)
    collaged: float = Field(default=0.0, ge=0, le=1)
    phased: float = Field(default=0.0, ge=0, le=1)
    operators: dict[Family, PositiveFloat] = Field(default=_MIX)
    validation_size: int = Field(default=8, ge=1, le=1024)

    @functools.cached_property
    def _tiles(self) -> dict[str, Tensor]:
        paths = list_pictures(self.folder)
        held = (
            paths[::5] if self.validation_folder is None else list_pictures(self.validation_folder)
        )
        paths = [path for path in paths if path not in held]
        if not paths:
            raise InputError(f"{self.folder} needs two pictures or more: one is kept to validate.")
        return {"training": _read_tiles(paths), "validation": _read_tiles(held)}

    def _patches(self, part: str, network: Network, generator: torch.Generator) -> Collages:
        self._tiles[part] = self._tiles[part].to(next(network.parameters()).device)
        return Collages(
            self._tiles[part], self.size, int(torch.randint(2**62, (), generator=generator))
        )

    def draw(self, network: Network, count: int, generator: torch.Generator) -> Batch:
        x = self._patches("training", network, generator).draw(count, self.collaged, self.phased)
        if not self.operators:
            return Batch(x, x)
        weights = torch.tensor(list(self.operators.values()))
        family = list(self.operators)[int(torch.multinomial(weights, 1, generator=generator))]
        return self._measure(x, family, generator)

    def validation(self, network: Network, generator: torch.Generator) -> list[Batch]:
        patches = self._patches("validation", network, generator)
        if not self.operators:
            x = patches.draw(self.validation_size, collaged=0)
            return [Batch(x, x)]
        return [
            self._measure(patches.draw(self.validation_size, collaged=0), family, generator)
            for family in 2 * list(self.operators)
        ]

    def _measure(self, x: Tensor, family: Family, generator: torch.Generator) -> Batch:
        problems = Problems(self.size, generator)
        operator = getattr(problems, family)().to(x.device)
        variances = problems.noise_variances(family, len(x)).to(x.device)
        y = operator(x)
        noise = torch.randn(y.shape, generator=generator, dtype=y.dtype).to(y.device)
        y = y + variances.sqrt().reshape(-1, *(1,) * (y.ndim - 1)) * noise
        return Batch(x, y, operator, variances)


def _read_tiles(paths: list[Path]) -> Tensor:
    generator, tiles = torch.Generator().manual_seed(0), []
    for path in paths:
        picture = torch.from_numpy(read_picture(path))
        if picture.min() < 0 or picture.max() > 1:
            raise InputError(f"{path} holds values outside 0 to 1. Rescale it.")
        cut = cut_tiles(picture.reshape(-1, *picture.shape[-2:]), generator)
        share = max(1, _MOST_TILES // len(paths))
        tiles.append(cut[torch.randperm(len(cut), generator=generator)[:share]])
    return torch.cat(tiles)


def _log_error(estimate: Tensor, x: Tensor, floor: Tensor | float = _FLOOR) -> Tensor:
    return (abs2(estimate - x).mean((-2, -1)) + floor).log().mean()


class PictureLoss(Loss):
    """With ``bfloat16``, a U-Net convolves in 16 bits while the loss is computed."""

    bfloat16: bool = False

    @contextlib.contextmanager
    def _precision(self, network: Network) -> Iterator[None]:
        denoiser = network.denoiser
        if not isinstance(denoiser, UNetDenoiser):
            yield
            return
        before, denoiser.low_precision = denoiser.low_precision, self.bfloat16
        try:
            yield
        finally:
            denoiser.low_precision = before


class PictureReconstruction(PictureLoss):
    """The mean over patches of the log of their squared error: minus their mean PSNR.

    Attributes:
        intermediate: The weight of the earlier layers' mean loss, beside 1 for the last layer.
    """

    kind = "picture-reconstruction"
    intermediate: NonNegativeFloat = 0.1

    def _losses(self, network: Network, batch: Batch) -> Tensor:
        estimates = network.estimates(batch.y, batch.operator, batch.noise_variance)
        with self._precision(network):
            return torch.stack([_log_error(estimate, batch.x) for estimate in estimates])

    def __call__(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        losses = self._losses(network, batch)
        return losses[-1] + self.intermediate * losses[:-1].sum() / max(len(losses) - 1, 1)

    def errors(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        return self._losses(network, batch).exp() / abs2(batch.x).mean()


class PictureDenoising(PictureLoss):
    """Trains the denoiser alone, on noise whose level may differ from block to block.

    Attributes:
        deviations: The range of the noise's standard deviation, for pictures in [0, 1].
        variance_weight: The weight of ⟨e/v + log v⟩, which trains a denoiser's variance output v on
            its squared error e.
    """

    kind = "picture-denoising"
    deviations: tuple[PositiveFloat, PositiveFloat] = (0.005, 1.0)
    variance_weight: NonNegativeFloat = 0.0

    def __call__(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        noisy, floor = self._add_noise(batch.x)
        with self._precision(network):
            if not self.variance_weight:
                return _log_error(network.denoiser.denoise(noisy), batch.x, floor)
            estimate, variance = network.denoiser.posterior(noisy)
        error = abs2(estimate - batch.x).detach() / noisy.variance
        ratio = variance / noisy.variance + _LEAST_RATIO
        misfit = (error / ratio + ratio.log()).mean()
        return _log_error(estimate, batch.x, floor) + self.variance_weight * misfit

    def errors(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        noisy, floor = self._add_noise(batch.x)
        error = _log_error(network.denoiser.denoise(noisy), batch.x, floor).exp()
        return (error / abs2(batch.x).mean()).reshape(1)

    def _add_noise(self, x: Tensor) -> tuple[Message, Tensor]:
        """Noisy patches, and the error below which a patch stops counting in dB."""
        low, high = map(math.log, self.deviations)
        # A mean of two draws, since a reconstruction spends most of its layers in the middle.
        level = (low + (high - low) * torch.rand(2, len(x), 1, 1, device=x.device).mean(0)).exp()
        side = int(torch.randint(12, 48, ()))
        blocks = torch.randn(len(x), *(n // side + 1 for n in x.shape[1:]), device=x.device)
        blocks = (0.7 * blocks).exp() * torch.where(blocks < -2, 1e-3, 1.0)
        blocks = blocks.repeat_interleave(side, 1).repeat_interleave(side, 2)
        uneven = torch.rand_like(level) < 0.35
        deviation = level * torch.where(uneven, blocks[:, : x.shape[1], : x.shape[2]], 1.0)
        noisy = Message(x + deviation * torch.randn_like(x), deviation.square(), Groups(2))
        return noisy, 2e-3 * level.flatten()
