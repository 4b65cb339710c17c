"""What a run shows while it trains: a progress bar, and curves for TensorBoard."""

import io
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from rich import progress
from rich.console import Console
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import OutsideTheory
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import decibels
from unrolled_vamp.io.atomic import naming_failures
from unrolled_vamp.networks.base import Network
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.evolution.recursion import state_evolution
from unrolled_vamp.training.data import Batch, Data
from unrolled_vamp.training.stages import depth_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@torch.no_grad()
def predicted_nmse_db(network: Any, data: Data) -> list[float] | None:
    """State evolution's NMSE for each layer, where the data has a prior and the theory holds."""
    prior, noise_variance = getattr(data, "prior", None), getattr(data, "noise_variance", None)
    has_operator = isinstance(network, Network) and network.operator is not None
    if not has_operator or not isinstance(prior, Prior) or noise_variance is None:
        return None
    try:
        mse = state_evolution(network, prior, noise_variance).mse
    except OutsideTheory:
        return None
    return decibels(mse.cpu() / prior.power().cpu()).tolist()


@torch.no_grad()
def draw_shrinkers(network: Network, batch: Batch) -> "Figure | None":
    """Each layer's denoiser at the variance that it meets, if the denoisers act entry by entry."""
    denoisers = [getattr(layer, "denoiser", None) for layer in network.layers]
    separable = [each for each in denoisers if isinstance(each, Denoiser) and each.separable]
    # Training on state evolution has no signals, and its batch is a placeholder with one axis.
    if len(separable) < len(denoisers) or batch.y.ndim < 2:
        return None
    from matplotlib import cm, colors, ticker
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5, 4), layout="constrained")
    axes = figure.subplots()
    shades = cm.ScalarMappable(colors.Normalize(1, network.depth), "viridis")
    problem = batch.y, batch.operator, batch.noise_variance
    states = network.states(network.make_problem(*problem, weights=batch.weights))
    for number, (denoiser, state) in enumerate(zip(separable, states, strict=True), start=1):
        variance = state.noisy.variance.nanmedian().reshape(1)
        sizes = torch.linspace(-8, 8, 401).to(variance)
        inputs = (sizes * variance.sqrt()).to(state.noisy.value.dtype)
        outputs = denoiser(Message(inputs, variance)).value.real / variance.sqrt()
        axes.plot(sizes.cpu(), outputs.cpu(), color=shades.to_rgba(np.array(number)), linewidth=1)
    axes.set(xlabel="r / √t", ylabel="g(r, t) / √t")
    figure.colorbar(shades, ax=axes, label="layer", ticks=ticker.MaxNLocator(integer=True))
    return figure


class Monitor:
    """Shows a run that stands at ``step`` of ``steps``. Without ``logs`` it writes nothing.

    A terminal shows the progress bar inside ``with monitor.bar``. A log file gets a line for each
    validation.
    """

    def __init__(self, logs: Path | None, show: bool, step: int, steps: int) -> None:
        self.logs, self.first_step, self.steps = logs, step, steps
        self.file_name = f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
        self.console = Console(stderr=True, quiet=not show)
        has_bar = show and self.console.is_terminal
        self.bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.fields[errors]}"),
            console=self.console if has_bar else Console(quiet=True),
            refresh_per_second=4,
            disable=not has_bar,
        )
        self.task = self.bar.add_task("training", total=steps, completed=step, errors="")

    def _log(self, name: str, step: int, *values: Summary.Value) -> None:
        """Append to the TensorBoard run of this name. Equal tags in two runs share a chart.

        `SummaryWriter` is not used, because it writes from a thread of its own. On a full disk that
        thread dies, and training can be left waiting for it.
        """
        if self.logs is None or not values:
            return
        path = self.logs / name / self.file_name
        events = [Event(wall_time=time.time(), step=step, summary=Summary(value=values))]
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # The restart hides what a stopped run logged after its last save.
            restart = Event(step=self.first_step + 1, session_log=SessionLog(status="START"))
            events = [Event(wall_time=time.time(), file_version="brain.Event:2"), restart, *events]
        with naming_failures(path), path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())

    def stepped(self, step: int, loss: torch.Tensor) -> None:
        """Count an optimizer step, and log the loss of every tenth."""
        self.bar.update(self.task, completed=step)
        if self.logs is not None and step % 10 == 0:
            self._log(
                "measured", step, Summary.Value(tag="training/loss", simple_value=loss.item())
            )

    def validated(
        self, step: int, errors_db: Sequence[float], best_db: float, network: nn.Module, data: Data
    ) -> None:
        """Show each layer's validation error, beside its state evolution."""
        summary = f"validation {errors_db[-1]:.2f} dB, best {best_db:.2f} dB"
        self.bar.update(self.task, errors=summary)
        if not self.console.is_terminal:
            self.console.print(f"step {step}/{self.steps}: {summary}", soft_wrap=True)
        predicted_db = None if self.logs is None else predicted_nmse_db(network, data)
        for name, curve in {"measured": errors_db, "state-evolution": predicted_db or []}.items():
            # A loss may report only the last layers' errors.
            points = [
                Summary.Value(tag=f"nmse_db/layer_{layer:02}", simple_value=error)
                for layer, error in enumerate(curve, start=depth_of(network) - len(curve) + 1)
                if math.isfinite(error)
            ]
            self._log(name, step, *points)

    def show_shrinkers(self, step: int, network: nn.Module, batch: Batch) -> None:
        """Add a picture of the learned shrinkers."""
        if (
            self.logs
            and isinstance(network, Network)
            and (figure := draw_shrinkers(network, batch))
        ):
            figure.savefig(png := io.BytesIO(), format="png")
            image = Summary.Image(encoded_image_string=png.getvalue())
            self._log("measured", step, Summary.Value(tag="shrinkers", image=image))
