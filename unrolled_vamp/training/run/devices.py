"""Lightning Trainers for one device or many."""

import contextlib
import inspect
import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import (
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from torch.nn.parallel import DistributedDataParallel

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.errors import InputError

MAX_PROCESSES = 256


@dataclass(frozen=True)
class Hardware:
    """``devices`` processes on each of ``nodes`` machines, each process with one ``device``.

    ``compile`` says whether to compile the layers; None leaves it to the size of the job.
    """

    device: str | torch.device = "cpu"
    devices: int = 1
    nodes: int = 1
    compile: bool | None = None

    @property
    def ranks(self) -> int:
        """The number of processes in all."""
        devices = check_count("devices", self.devices, high=MAX_PROCESSES)
        return devices * check_count("nodes", self.nodes)

    @property
    def leads(self) -> bool:
        """Whether this process is the first, which alone writes and prints."""
        with as_a_library():
            return self.trainer().is_global_zero

    def trainer(self, steps: int = 1, *callbacks: Callback) -> Trainer:
        """A Trainer for one stage, which reads, writes and prints nothing of its own.

        Each stage needs a new one: DDP does not notice parameters that are unfrozen later.
        """
        try:
            device = torch.device(self.device)
        except RuntimeError:
            raise InputError(f"device must be cpu, cuda or cuda:N, not {self.device!r}.") from None
        if device.type == "mps":
            raise InputError("Training needs float64, which mps lacks. Use the device cpu.")
        numbered = device.type != "cpu" and device.index is not None
        try:
            return Trainer(
                accelerator=device.type,
                devices=[device.index + k for k in range(self.devices)]
                if numbered
                else self.devices,
                num_nodes=self.nodes,
                max_steps=steps,
                limit_val_batches=0,
                num_sanity_val_steps=0,
                callbacks=list(callbacks),
                # Under SLURM, Lightning resumes from any hpc_ckpt_*.ckpt that it finds there.
                default_root_dir=os.devnull,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                **self._distribution(),
            )
        except (MisconfigurationException, ValueError) as error:
            raise InputError(f"Cannot train on {self.devices} × {device}: {error}") from None

    def _distribution(self) -> dict[str, Any]:
        if self.ranks == 1:  # One process has no use for a cluster, even inside one.
            return {"plugins": [LightningEnvironment()]}
        # DDP would broadcast the buffers, and with them the matrix, at every step. The switch that
        # stops it has another name from torch 2.13 on.
        known = inspect.signature(DistributedDataParallel).parameters
        switch = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
        options: dict[str, Any] = {switch: False}
        # Lightning's own requeueing would ignore SIGTERM, and save a checkpoint that we never read.
        is_slurm = SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()
        plugins = [SLURMEnvironment(auto_requeue=False)] if is_slurm else []
        return {"strategy": DDPStrategy(**options), "plugins": plugins}


@contextlib.contextmanager
def as_a_library() -> Iterator[None]:
    """Silence Lightning's notes, and undo its changes to how the process handles signals.

    Lightning turns Ctrl-C and SIGTERM into a plain exit. Here Ctrl-C raises `KeyboardInterrupt`,
    and SIGTERM exits with the status that shells give it.
    """
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as exit_:
        if isinstance(exit_.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
        for number, handler in handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)
