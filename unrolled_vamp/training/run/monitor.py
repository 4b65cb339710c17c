"""What a run shows while it trains: a progress bar, and curves for TensorBoard."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from rich import progress
from rich.console import Console
from torch import nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import OutsideTheory
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import decibels
from unrolled_vamp.networks.base import Network
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.evolution.recursion import state_evolution
from unrolled_vamp.training.data import Batch, Data
from unrolled_vamp.training.run.events import EventFile
from unrolled_vamp.training.stages import layers_of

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
    if len(separable) < len(denoisers) or batch.y.ndim < 2:  # or there are no signals
        return None
    from matplotlib import cm, colors, ticker
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5, 4), layout="constrained")
    axes = figure.subplots()
    shades = cm.ScalarMappable(colors.Normalize(1, network.depth), "viridis")
    states = network.states(network.make_problem(batch.y, batch.operator, batch.noise_variance))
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
    """Shows a run that stands at ``step`` of ``steps``. Without ``logs`` it writes nothing."""

    def __init__(self, logs: Path | None, show_bar: bool, step: int, steps: int) -> None:
        self.logs, self.first_step = logs, step
        self.files: dict[str, EventFile] = {}
        self.bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.fields[errors]}"),
            console=Console(stderr=True),
            refresh_per_second=4,
            disable=not show_bar,
        )
        self.task = self.bar.add_task("training", total=steps, completed=step, errors="")

    def __enter__(self) -> Self:
        if not self.bar.disable and self.bar.console.is_terminal:
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar.live.is_started:
            self.bar.stop()

    def _events(self, name: str) -> EventFile:
        # Equal tags in two folders share a chart: that puts the prediction beside the measurement.
        if name not in self.files:
            assert self.logs is not None
            self.files[name] = EventFile(self.logs / name, self.first_step)
        return self.files[name]

    def stepped(self, step: int, loss: torch.Tensor) -> None:
        """Count an optimizer step."""
        self.bar.update(self.task, completed=step)
        if self.logs is not None and step % 10 == 0:
            self._events("measured").scalars({"training/loss": loss.item()}, step)

    def validated(
        self, step: int, errors_db: Sequence[float], best_db: float, network: nn.Module, data: Data
    ) -> None:
        """Show each layer's validation error, beside its state evolution."""
        summary = f"validation {errors_db[-1]:.2f} dB, best {best_db:.2f} dB"
        self.bar.update(self.task, errors=summary)
        if not self.bar.disable and not self.bar.console.is_terminal:  # a log file gets lines
            total = int(self.bar.tasks[0].total or 0)
            self.bar.console.print(f"step {step}/{total}: {summary}", soft_wrap=True)
        if self.logs is None:
            return
        curves = {"measured": errors_db, "state-evolution": predicted_nmse_db(network, data) or []}
        for name, curve in curves.items():
            layers = enumerate(curve, start=len(layers_of(network)) - len(curve) + 1)
            if points := {f"nmse_db/layer_{k:02}": db for k, db in layers if math.isfinite(db)}:
                self._events(name).scalars(points, step)

    def show_shrinkers(self, step: int, network: nn.Module, batch: Batch) -> None:
        """Add a picture of the learned shrinkers."""
        if self.logs is None or not isinstance(network, Network):
            return
        if (figure := draw_shrinkers(network, batch)) is not None:
            figure.savefig(png := io.BytesIO(), format="png")
            self._events("measured").image("shrinkers", png.getvalue(), step)
