"""The plots of ``evaluate``, ``predict`` and ``concentration``."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from unrolled_vamp.evaluation.measured import NORMAL_SCORES, Evaluation
from unrolled_vamp.io.atomic import atomic_write
from unrolled_vamp.theory.concentration.deviations import Concentration
from unrolled_vamp.theory.design.phase import phase_transition
from unrolled_vamp.theory.design.regions import Regions

_CEILING_DB = 10.0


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


def prediction_figure(
    nmse_db: list[float],
    title: str,
    ratio: float,
    density: float,
    boundary: Mapping[float, float],
    target_db: float | None,
    optimal_db: float | None = None,
    regions: Regions | None = None,
) -> Figure:
    """State evolution, and the problem's place in the phase diagram.

    ``boundary`` maps densities to the least M/N at which the network reaches ``target_db``.
    """
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    axes = layer_axes(figure, title, 121)
    axes.plot(range(1, len(nmse_db) + 1), nmse_db, "k.-")
    if optimal_db is not None:
        label = f"the best of any method: {optimal_db:.1f} dB"
        # Far below, the line would squeeze the curve flat.
        shown = optimal_db if optimal_db > min(nmse_db) - 100 else np.nan
        axes.plot([0.5, len(nmse_db) + 0.5], [shown] * 2, "--", color="grey", label=label)
        axes.legend()
    axes = figure.add_subplot(122, xlabel="measurements per unknown, M/N", title="Phase diagram")
    ratios = np.linspace(1e-3, 1, 200)
    limits = [phase_transition(each).sparsity for each in ratios]
    axes.plot(ratios, limits, ":", color="C0", label="ℓ₁ recovers real x below this, without noise")
    if boundary:
        sparsities = [share / least for share, least in boundary.items()]
        label = f"this network reaches {target_db:g} dB below this"
        axes.plot(list(boundary.values()), sparsities, ".-", color="C4", label=label)
    axes.plot(ratio, density / ratio, "k*", markersize=12, label="this problem")
    axes.set(ylabel="non-zeros per measurement, k/M", xlim=(0, None), ylim=(0, None))
    if regions is not None:
        _shade(axes, regions)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower right", ncols=2)
    return figure


def _shade(axes: Axes, regions: Regions) -> None:
    """Each region over the one before. Nothing lies beyond k = N."""
    axes.set(xlim=(0, regions.widest), ylim=(0, 1.05 * axes.get_ylim()[1]))
    axes.set_title(f"Phase diagram for an NMSE of {regions.target_db:g} dB")
    densities = np.linspace(regions.densities[0], 1, 300)
    for least, colour, label in (
        ([1e-6] * len(regions.easy), "#f4c7c3", "impossible for any method"),
        (regions.possible, "#fce8b2", "hard: a method exists, but VAMP stalls"),
        (regions.easy, "#c9e7c9", "easy: VAMP reaches it, given enough layers"),
    ):
        edge = np.interp(densities, regions.densities, least)
        dense = np.geomspace(edge[-1], regions.widest, 300)
        ratios = np.concatenate([edge[:1], edge, dense, dense[-1:]])
        heights = np.concatenate([[0], densities / edge, 1 / dense, [0]])
        axes.fill(ratios, heights, color=colour, linewidth=0, label=label, zorder=0)


def evaluation_figure(result: Evaluation, title: str) -> Figure:
    """The measured error on state evolution and its band, and a QQ plot of r − x."""
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    axes, layers = layer_axes(figure, title, 121), range(1, len(result.nmse_db) + 1)
    if result.predicted_nmse_db is not None:
        axes.plot(
            layers,
            result.predicted_nmse_db,
            "k-" if len(layers) > 1 else "k_",
            label=result.prediction_method,
        )
    if result.band_db is not None:
        low, high = np.transpose(result.band_db)
        axes.fill_between(layers, low, high, color="k", alpha=0.1, label="95% of runs at this N")
    axes.plot(layers, result.median_nmse_db, "o", label="measured, median")
    axes.plot(layers, result.nmse_db, "x", label="measured, mean")
    for name, errors in result.baselines_db.items():
        axes.plot(range(1, len(errors) + 1), errors, ".-", linewidth=1, label=name.lstrip("_"))
    for level, style, label in (
        (result.best_linear_db, "--", "best linear estimator"),
        (result.known_support_db, ":", "known support"),
    ):
        if level is not None:
            axes.axhline(level, color="grey", linestyle=style, label=label)
    # A baseline that diverges would squeeze all else into a line.
    lowest, highest = axes.get_ylim()
    if lowest < 0 and highest > _CEILING_DB:
        axes.set_ylim(axes.dataLim.ymin - 2, _CEILING_DB)
    for text in axes.legend(fontsize="small").get_texts():
        text.set_parse_math(False)

    axes = figure.add_subplot(122, xlabel="normal quantile", ylabel="quantile of (r − x) / RMS")
    axes.set_title("The denoiser's input error: on the line if Gaussian")
    axes.axline((0, 0), slope=1, color="k", linewidth=1)
    for layer in sorted({1, (len(layers) + 1) // 2, len(layers)}):
        axes.plot(NORMAL_SCORES, result.input_quantiles[layer - 1], ".", label=f"layer {layer}")
    axes.legend()
    return figure


def concentration_figure(study: Concentration, title: str) -> Figure:
    """The mean deviation against N, and the last layer's tail against N ε²."""
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    rates, tails = figure.subplots(1, 2)
    sizes, depth = np.array(study.sizes), len(study.predicted)
    spread = (study.deviations.mean(1) / study.predicted.abs()).numpy()
    for layer in np.unique(np.linspace(0, depth - 1, 6).round().astype(int)):
        label = f"layer {layer + 1}: slope {study.slope.value[layer]:.2f}"
        colour = colormaps["viridis"](0.9 * layer / depth)
        rates.plot(sizes, spread[:, layer], "o-", color=colour, label=label)
    rates.plot(sizes, 0.7 * spread[0, 0] * (sizes / sizes[0]) ** -0.5, "k--", label="slope −½")
    rates.set(xscale="log", yscale="log", xlabel="N", ylabel="mean deviation / prediction")
    rates.set_title(title, parse_math=False)
    rates.legend(fontsize="small")
    for size in study.sizes:
        scaled, probability = study.tail(size)
        tails.step(scaled[:, -1], probability, label=f"N = {size}")
    prefactor, rate = (float(constant.value[-1]) for constant in study.constants)
    grid = np.linspace(0, tails.get_xlim()[1], 100)
    tails.plot(grid, prefactor * np.exp(-rate * grid), "k--", label="empirical fit C exp(−c N ε²)")
    tails.set(yscale="log", ylim=(0.7 / study.losses.shape[1], 1.2), title=f"Tail at layer {depth}")
    tails.set(xlabel="N ε²", ylabel="share of runs that deviate by ε or more")
    tails.legend(fontsize="small")
    return figure
