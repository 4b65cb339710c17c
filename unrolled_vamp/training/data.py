"""What training data is: batches, the sources that draw them, and their Lightning DataModule."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from pydantic import Field
from torch import Tensor, nn

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.training.sections import TaggedSection

TRAINING, VALIDATION, LOSS, MODEL = range(4)  # independent random streams under one seed


class Batch(NamedTuple):
    """Signals and their measurements. The next two fields, when set, go to the network's call."""

    x: Tensor
    y: Tensor
    operator: Operator | Tensor | None = None
    noise_variance: Tensor | float | None = None
    side: Tensor | None = None
    """What else is known of each signal, for a loss that passes it on."""
    weights: Tensor | None = None
    """The measurements' weights, which go to the network's call."""


class Data(TaggedSection):
    """A source of batches. A subclass sets `kind`, declares its settings and writes `draw`."""

    validation_size: int = Field(default=2000, ge=1, le=10**6)

    @abstractmethod
    def draw(self, network: Any, count: int, generator: torch.Generator) -> Batch:
        """Draw ``count`` examples for ``network``, with no randomness but the CPU ``generator``."""

    def validation(self, network: Any, generator: torch.Generator) -> list[Batch]:
        """The batches that pick the best model. They must be apart from what `draw` gives."""
        return [self.draw(network, self.validation_size, generator)]


def derive_seed(*key: int) -> int:
    """One seed for each tuple of numbers, so that no stream depends on what was drawn before."""
    return int(np.random.SeedSequence([len(key), *key]).generate_state(1, np.uint64)[0] >> 1)


def validation_batches(network: nn.Module, data: Data, seed: int) -> list[Batch]:
    """The validation set of a run: the same on every rank and at every step."""
    with torch.no_grad():
        batches = data.validation(
            network, torch.Generator().manual_seed(derive_seed(seed, VALIDATION))
        )
    # The mean error of an empty batch is NaN, which would make every model seem equally bad.
    batches = [batch for batch in batches if len(batch.x)]
    if not batches:
        raise InputError(f"{type(data).__name__} gave no signals to validate the training on.")
    return batches


class DataModule(LightningDataModule):
    """Serves any `Data` to a Lightning Trainer: ``steps`` fresh batches an epoch.

    Each batch is seeded from (seed, stage, rank, step), so ranks see different data and a resumed
    run sees what an unbroken one would. ``batch_size`` is global: the ranks share it.
    """

    def __init__(
        self,
        network: nn.Module,
        data: Data,
        batch_size: int = 128,
        steps: int = 100,
        seed: int = 0,
        stage: int = 0,
        first_step: int = 0,
    ) -> None:
        super().__init__()
        self.network, self.data = network, data
        self.batch_size, self.steps = batch_size, steps
        self.seed, self.stage, self.first_step = seed, stage, first_step

    def batch(self, step: int, rank: int = 0, ranks: int = 1) -> Batch:
        """This rank's share of one step's batch."""
        seed = derive_seed(self.seed, TRAINING, self.stage, rank, step)
        count = max(1, len(range(rank, self.batch_size, ranks)))
        with torch.no_grad():
            return self.data.draw(self.network, count, torch.Generator().manual_seed(seed))

    def train_dataloader(self) -> "_Epoch":
        return _Epoch(self)

    def val_dataloader(self) -> torch.utils.data.DataLoader[Batch]:
        batches = validation_batches(self.network, self.data, self.seed)
        # Lightning would share the batches out between the ranks if the loader had no such sampler.
        sampler = torch.utils.data.DistributedSampler[int](batches, 1, 0, shuffle=False)  # type: ignore[arg-type]
        return torch.utils.data.DataLoader(batches, None, sampler=sampler)  # type: ignore[arg-type]


class _Epoch:
    """The next ``steps`` batches, from wherever the Trainer stands."""

    def __init__(self, module: DataModule) -> None:
        self.module = module

    def __len__(self) -> int:
        return self.module.steps

    def __iter__(self) -> Iterator[Batch]:
        first, rank, ranks = self.module.first_step, 0, 1
        if (trainer := self.module.trainer) is not None:
            first += trainer.global_step * trainer.accumulate_grad_batches
            rank, ranks = trainer.global_rank, trainer.world_size
        for step in range(first, first + len(self)):
            yield self.module.batch(step, rank, ranks)
