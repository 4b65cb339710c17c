"""The plots of ``evaluate`` and ``predict``."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from unrolled_vamp.io.atomic import atomic_write
from unrolled_vamp.theory.evaluation import Evaluation


def save_figure(figure: Figure, path: Path) -> None:
    """Write a figure to a new file, whole or not at all."""
    with atomic_write(path) as temporary:
        figure.savefig(temporary, dpi=130)


def layer_axes(figure: Figure, title: str, position: int = 111) -> Axes:
    """Axes for NMSE against the layer."""
    axes = figure.add_subplot(position, xlabel="layer", ylabel="NMSE (dB)")
    axes.set_title(title, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    return axes


def prediction_figure(nmse_db: list[float], title: str) -> Figure:
    """State evolution alone."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    layer_axes(figure, title).plot(range(1, len(nmse_db) + 1), nmse_db, "k.-")
    return figure


def evaluation_figure(result: Evaluation, title: str) -> Figure:
    """The measured error on state evolution, with the baselines."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = layer_axes(figure, title)
    layers = range(1, len(result.nmse_db) + 1)
    if result.predicted_nmse_db is not None:
        axes.plot(layers, result.predicted_nmse_db, "k-", label="state evolution")
    axes.plot(layers, result.median_nmse_db, "o", label="measured, median")
    axes.plot(layers, result.nmse_db, "x", label="measured, mean")
    for level, style, label in (
        (result.best_linear_db, "--", "best linear estimator"),
        (result.known_support_db, ":", "known support"),
    ):
        if level is not None:
            axes.axhline(level, color="grey", linestyle=style, label=label)
    axes.legend()
    return figure
