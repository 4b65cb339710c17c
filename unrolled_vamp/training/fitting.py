"""Training in one call."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch
from torch import nn

from unrolled_vamp.core import registry
from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.networks.base import Network
from unrolled_vamp.training.data import Data
from unrolled_vamp.training.losses import Loss
from unrolled_vamp.training.run.devices import Hardware, as_a_library
from unrolled_vamp.training.run.folder import MODEL_FILE, claimed
from unrolled_vamp.training.run.loop import TrainingLoop
from unrolled_vamp.training.stages import Stage, as_list, depth_of


class FitOptions(TypedDict, total=False):
    """The keywords of `fit`, for functions that pass them on."""

    folder: str | os.PathLike[str] | None
    seed: int
    resume: bool
    device: str | torch.device | None
    devices: int
    nodes: int
    activation_checkpointing: bool
    compile: bool | None
    progress: bool
    notes: Mapping[str, Any] | None


class Run(NamedTuple):
    """What `fit` leaves."""

    network: Any
    """The network that was given, now with the weights that did best on validation data."""
    path: Path | None
    """Its checkpoint, if this process wrote one."""
    nmse_db: list[float]
    """Its validation error after each layer."""
    untrained_nmse_db: list[float]
    """The same before training."""
    skipped: int
    """The number of steps that were skipped because their gradient was not finite."""


def fit(
    network: nn.Module,
    data: Data,
    stages: Stage | Sequence[Stage] | None = None,
    *,
    folder: str | os.PathLike[str] | None = None,
    seed: int = 0,
    resume: bool = False,
    device: str | torch.device | None = None,
    devices: int = 1,
    nodes: int = 1,
    activation_checkpointing: bool = False,
    compile: bool | None = None,
    progress: bool = True,
    notes: Mapping[str, Any] | None = None,
    validate_by: Loss | None = None,
    finish: Callable[[Any], None] | None = None,
) -> Run:
    """Train whatever in ``network`` requires a gradient, in place.

    The network ends with the weights that did best on validation data, its untrained ones included.
    Any other ``nn.Module``, such as a denoiser, trains as a network of one layer. The stage's loss
    receives the module itself, and the default loss compares ``module(batch.y)`` with ``batch.x``.

    Args:
        data: a `PriorData`, `SignalData` or `PairData`, or a `Data` of your own.
        stages: one `Stage` or several, each going on from the last; by default `Stage()`.
        folder: where to keep ``model.safetensors``, the state to resume from and TensorBoard's
            logs. Without it nothing is written. An earlier run is never overwritten.
        resume: continue the run in ``folder``, to the weights that an unbroken run would reach.
            A folder that holds no run is an error.
        device: by default the one that the network is on.
        devices: processes on each machine. With several, Lightning starts this program again for
            each, so call `fit` from a script.
        nodes: the number of machines.
        activation_checkpointing: recompute each layer in the backward pass, to save memory.
        compile: whether to compile the layers; by default, in stages long enough to repay it.
        notes: more JSON for the checkpoint's recipe.
        validate_by: the loss whose errors pick the best model; by default the last stage's.
        finish: a function that changes the network in place once it has its best weights. The
            result is validated and saved. A resumed run calls it anew.

    >>> import unrolled_vamp as uvamp
    >>> from unrolled_vamp.training import PriorData
    >>> guess = uvamp.BernoulliGaussian(0.6)
    >>> net = uvamp.VAMP(uvamp.IIDGaussian(50, 100), guess, 1e-1, depth=3, learn=True)
    >>> data = PriorData(prior=uvamp.BernoulliGaussian(0.1), noise_variance=1e-4)
    >>> run = fit(net, data, Stage(steps=30, learning_rate=0.2), progress=False)
    >>> run.nmse_db[-1] < run.untrained_nmse_db[-1] - 3
    True
    """
    if not isinstance(network, nn.Module):
        raise InputError(
            f"fit trains a network, such as VAMP, or another nn.Module, not a "
            f"{type(network).__name__}."
        )
    if not isinstance(data, Data):
        raise InputError(
            f"data must be a PriorData, SignalData, PairData or other Data, not a "
            f"{type(data).__name__}. For an array, pass SignalData(signals=x, noise_variance=...)."
        )
    given: Sequence[Stage] = as_list(Stage() if stages is None else stages)
    recipe = {
        "model": _describe_model(network, must_save=folder is not None),
        "data": data.describe(),
        "stages": [stage.describe() for stage in given],
        "seed": check_count("seed", seed, low=0, high=2**63 - 1),
    } | json.loads(json.dumps(dict(notes or {})))
    home = next(chain(network.parameters(), network.buffers()), torch.empty(0)).device
    hardware = Hardware(home if device is None else device, devices, nodes, compile)
    schedule = _schedule(network, given, hardware.ranks)
    was_training = network.training
    was_checkpointing = {
        part: part.activation_checkpointing
        for part in network.modules()
        if isinstance(part, Network)
    }
    gpus = range(torch.cuda.device_count()) if "cuda" in str(hardware.device) else []
    try:
        for part in was_checkpointing:
            part.activation_checkpointing |= activation_checkpointing
        with (
            claimed(folder, resume, hardware.leads) as place,
            as_a_library(),
            torch.random.fork_rng(gpus),
            torch.enable_grad(),
        ):
            loop = TrainingLoop(
                network, data, schedule, recipe, hardware, place, resume, validate_by
            )
            loop.run(progress)
            if finish is not None:
                finish(network.to(home))
                loop.state.best_db = loop.validate()
                loop.write(with_model=True)
    finally:
        network.to(home).train(was_training).zero_grad()
        for part, setting in was_checkpointing.items():
            part.activation_checkpointing = setting
    network.recipe, state = loop.record(), loop.state  # type: ignore[assignment]
    path = loop.folder and loop.folder / MODEL_FILE
    return Run(network, path, state.best_db, state.untrained_db, state.skipped)


@contextlib.contextmanager
def preparing(options: FitOptions) -> Iterator[bool]:
    """Check and lock the folder and devices of a `fit`, around work that comes before that call.

    A mistake in them is then reported at once, and no other run can take the folder meanwhile.
    The context yields whether this process is the run's first, which alone writes and prints.
    """
    device, devices = options.get("device") or "cpu", options.get("devices", 1)
    leads = Hardware(device, devices, options.get("nodes", 1)).leads
    with claimed(options.get("folder"), options.get("resume", False), leads):
        yield leads


def _describe_model(network: nn.Module, must_save: bool) -> Any:
    """The model's registry tree with shapes in place of arrays, or only its class's name."""
    try:
        return registry.describe(network, lambda tensor: {"shape": list(tensor.shape)})
    except InputError:
        if must_save:  # Report it before the training, and not when the model is saved.
            raise
        return type(network).__name__


def _schedule(network: nn.Module, stages: Sequence[Stage], ranks: int) -> list[Stage]:
    """One stage for each run of the optimizer, all checked before the first starts."""
    schedule = []
    for number, stage in enumerate(stages, start=1):
        if stage.batch_size < ranks:
            raise InputError(f"{ranks} processes cannot share a batch_size of {stage.batch_size}.")
        parts = stage.expand(depth_of(network))
        parts = [part for part in parts if part.parameter_groups(network)]
        if not parts:
            raise InputError(
                f"Stage {number} trains nothing: its depth and only exclude everything."
            )
        schedule += parts
    return schedule
