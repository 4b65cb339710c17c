"""One run of training: its stages in turn, with validation and saving between steps."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import nn

from unrolled_vamp.core.tensors import decibels
from unrolled_vamp.evaluation.out_of_distribution import measurement_statistics
from unrolled_vamp.networks.base import Network
from unrolled_vamp.training.data import (
    LOSS,
    Batch,
    Data,
    DataModule,
    derive_seed,
    validation_batches,
)
from unrolled_vamp.training.losses import Loss, Reconstruction
from unrolled_vamp.training.module import NetworkModule
from unrolled_vamp.training.run.devices import Hardware
from unrolled_vamp.training.run.folder import LOG_FOLDER, STATE_FILE
from unrolled_vamp.training.run.monitor import Monitor
from unrolled_vamp.training.run.state import TrainingState, restore, snapshot
from unrolled_vamp.training.stages import Stage

BREAK_EVEN = 1e9
"""The signal entries times layers from which a stage is compiled.

Compiling takes about 30 s, and saves about 50 ns for each entry in each layer.
"""


class TrainingLoop(Callback):
    """Runs each stage in a Lightning Trainer, and as its callback validates and saves the run.

    Every rank validates on the same data and keeps the same state. The first alone writes.
    """

    def __init__(
        self,
        network: nn.Module,
        data: Data,
        stages: Sequence[Stage],
        recipe: dict[str, Any],
        hardware: Hardware,
        folder: Path | None,
        resume: bool,
        judge: Loss | None,
    ) -> None:
        self.network, self.data, self.stages, self.hardware = network, data, stages, hardware
        self.seed: int = recipe["seed"]
        trainer = hardware.trainer()
        self.device, self.leads = trainer.strategy.root_device, trainer.is_global_zero
        self.folder = folder if self.leads else None
        self.judge = judge or (stages[-1].loss if stages else Reconstruction())

        self.batches = validation_batches(network.to(self.device), data, self.seed)
        errors, weights = self.validate(), snapshot(network)
        self.state = TrainingState(
            recipe, _fingerprint(self.batches[0]), errors, errors, weights, weights
        )
        if folder is not None and resume and (folder / STATE_FILE).exists():
            self.state = self.state.resumed_from(folder)
        if self.folder is not None:
            self.state.adopt_model(self.folder)
        self.statistics = _measurement_statistics(network, self.batches)

    @property
    def steps_done(self) -> int:
        """Optimizer steps so far, over all stages."""
        return sum(stage.steps for stage in self.stages[: self.state.stage]) + self.state.step

    def run(self, show_bar: bool) -> None:
        """Train to the end, and leave the best weights in the network."""
        state, network = self.state, self.network
        logs = self.folder and self.folder / LOG_FOLDER
        steps = sum(stage.steps for stage in self.stages)
        self.monitor = Monitor(logs, show_bar and self.leads, self.steps_done, steps)
        try:
            restore(network, state.best)
            self.write(with_model=True)
            with self.monitor.bar:
                if self.steps_done == 0:
                    self.monitor.validated(0, state.best_db, state.best_db[-1], network, self.data)
                restore(network, state.weights)
                while state.stage < len(self.stages):
                    self._train(self.stages[state.stage])
                restore(network.to(self.device).eval(), state.best)
                self.monitor.show_shrinkers(steps, network, self._on_device(self.batches[0]))
            self.write(with_model=True)
        finally:
            restore(network, state.best)

    def _train(self, stage: Stage) -> None:
        state, network = self.state, self.network
        data = stage.data or self.data
        module = NetworkModule(network.train(), stage, data, self._compiles(stage))
        module.first_step, module.skipped = state.step, state.skipped
        remaining = stage.steps - state.step
        batches = DataModule(
            network, data, stage.batch_size, remaining, self.seed, state.stage, state.step
        )
        trained = {p for group in stage.parameter_groups(network) for p in group["params"]}
        frozen = nn.ParameterList(
            p for p in network.parameters() if p.requires_grad and p not in trained
        )
        try:
            frozen.requires_grad_(False)
            self.hardware.trainer(remaining, self).fit(module, datamodule=batches)
        finally:
            frozen.requires_grad_(True)

    def _compiles(self, stage: Stage) -> bool:
        if self.hardware.compile is not None:
            return self.hardware.compile
        # Without an operator of its own, shapes may change from batch to batch and recompile.
        if not isinstance(self.network, Network) or self.network.operator is None:
            return False
        # The whole stage counts, so that a resumed run rounds as an unbroken one does.
        signals = stage.steps * stage.batch_size / self.hardware.ranks
        return signals * self.network.operator.columns * (stage.depth or 1) >= BREAK_EVEN

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        optimizer = trainer.optimizers[0]
        optimizer.load_state_dict(optimizer.state_dict() | {"state": self.state.optimizer})

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._seed_torch(self.state.stage, trainer.global_rank, self.state.step)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any
    ) -> None:
        assert isinstance(module, NetworkModule)
        state, stage = self.state, module.stage
        state.step += 1
        self.monitor.stepped(self.steps_done, outputs["loss"])
        if not stage.validates_after(state.step):
            return
        errors = trainer.strategy.broadcast(self.validate())
        state.weights, state.skipped = snapshot(self.network), module.skipped
        state.optimizer = trainer.optimizers[0].state_dict()["state"]
        if improved := errors[-1] < state.best_db[-1]:
            state.best, state.best_db, state.best_step = state.weights, errors, self.steps_done
        if state.step == stage.steps:
            state.stage, state.step, state.optimizer = state.stage + 1, 0, {}
        self.write(with_model=improved)
        self.monitor.validated(self.steps_done, errors, state.best_db[-1], self.network, self.data)
        self.network.train()

    @torch.no_grad()
    def validate(self) -> list[float]:
        """Each layer's validation error in dB, by the last stage's measure. NaN counts as worst."""
        self._seed_torch()
        self.network.to(self.device).eval()
        errors = [
            self.judge.errors(self.network, self._on_device(b), self.data) for b in self.batches
        ]
        levels = decibels(torch.stack(errors).double().mean(0))
        return levels.nan_to_num(math.inf, math.inf).tolist()

    def record(self) -> dict[str, Any]:
        """The checkpoint's recipe: what was asked for, and what came of it."""
        state = self.state
        result = {
            "nmse_db": [value if math.isfinite(value) else None for value in state.best_db],
            "error_name": self.judge.error_name,
            "best_step": state.best_step,
            "skipped_steps": state.skipped,
            "finished": state.stage == len(self.stages),
        }
        return self.statistics | state.recipe | {"result": result}

    def write(self, with_model: bool) -> None:
        """Save the state and, if asked, the network as it is, in a run that has a folder."""
        if self.folder is not None and with_model:
            self.state.write_with_model(self.folder, self.network, self.record())
        elif self.folder is not None:
            self.state.write(self.folder)

    def _on_device(self, batch: Batch) -> Batch:
        return move_data_to_device(batch, self.device)

    def _seed_torch(self, *key: int) -> None:
        """Dropout and a loss's own noise must also come out the same in a resumed run."""
        seed = derive_seed(self.seed, LOSS, *key)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)


def _fingerprint(batch: Batch) -> list[float]:
    """Weighted sums of |x| and |y|. Unlike a hash, they survive another machine's rounding."""
    sizes = [field.flatten().abs().double().cpu() for field in (batch.x, batch.y)]
    return [float(size @ torch.linspace(1, 2, len(size), dtype=size.dtype)) for size in sizes]


def _measurement_statistics(network: nn.Module, batches: Sequence[Batch]) -> dict[str, Any]:
    """What y looks like under a network's own operator, to flag inputs out of distribution."""
    if not isinstance(network, Network) or any(
        b.operator is not None or b.y.ndim < 2 for b in batches
    ):
        return {}
    return {"measurements": measurement_statistics(torch.cat([batch.y for batch in batches]))}
