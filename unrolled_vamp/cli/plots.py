"""The plots of the commands, and how a command presents one beside its table."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from unrolled_vamp.cli.console import print_json, print_table
from unrolled_vamp.evaluation.measured import NORMAL_SCORES, Evaluation
from unrolled_vamp.io.atomic import atomic_write
from unrolled_vamp.tasks.wireless.simulation import ErrorRate
from unrolled_vamp.theory.concentration.deviations import Concentration
from unrolled_vamp.theory.design.phase import phase_transition
from unrolled_vamp.theory.design.regions import Regions

_CEILING_DB = 10.0  # The top of an NMSE axis on which a baseline diverges.


def present(
    figure: Figure,
    plot: Path,
    title: str | None,
    table: Mapping[str, Sequence[Any]],
    notes: Iterable[Any],
    json: Mapping[str, Any] | None,
) -> None:
    """Write the figure to ``plot``, and print ``json`` if there is any, or else the table.

    Each of the ``notes`` is a line below the table, and is left out if it is None or False.
    """
    with atomic_write(plot) as temporary:
        figure.savefig(temporary, dpi=130)
    if json is not None:
        print_json({**json, "plot": str(plot)})
    else:
        print_table(table, title)
        print(*filter(None, notes), f"Wrote {plot}", sep="\n")


def _new_figure(
    title: str, size: tuple[float, float], panels: int = 2, rows: int = 1, **settings: Any
) -> tuple[Figure, Axes]:
    """A figure for ``rows`` of ``panels``, and the first panel's axes, with a title and a grid."""
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.add_subplot(rows, panels, 1, **settings)
    axes.set_title(title, parse_math=False)  # It may hold a file's name, which is not TeX.
    axes.grid(alpha=0.3)
    return figure, axes


def _layer_figure(
    title: str,
    size: tuple[float, float],
    predicted_db: Sequence[float] | None,
    label: str | None = None,
    panels: int = 2,
    rows: int = 1,
) -> tuple[Figure, Axes]:
    """A figure whose first panel shows the NMSE against the layer, as state evolution predicts."""
    figure, axes = _new_figure(title, size, panels, rows, xlabel="layer", ylabel="NMSE (dB)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if predicted_db is not None:
        axes.plot(range(1, len(predicted_db) + 1), predicted_db, "k.-", label=label)
    return figure, axes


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
    figure, axes = _layer_figure(title, (11, 4.8), nmse_db)
    if optimal_db is not None:
        label = f"the best of any method: {optimal_db:.1f} dB"
        # A line far below the curve would flatten it, so then only the legend shows it.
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
    """Fill the impossible, hard and easy regions, each over the one before, up to k = N."""
    axes.set(
        title=f"Phase diagram for an NMSE of {regions.target_db:g} dB",
        xlim=(0, regions.widest),
        ylim=(0, 1.05 * axes.get_ylim()[1]),
    )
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


def measurements_figure(
    nmse_db: list[float], title: str, errors: Mapping[int, float], target_db: Any, fewest: Any
) -> Figure:
    """State evolution and, if there are ``errors``, the last layer's NMSE in dB against M."""
    figure, _ = _layer_figure(title, (10 if errors else 5.5, 4), nmse_db, panels=2 if errors else 1)
    if errors:
        axes = figure.add_subplot(122, xlabel="measurements, M", ylabel="NMSE (dB)")
        axes.plot(list(errors), list(errors.values()), "k.-", label="predicted")
        axes.axhline(target_db, color="grey", linestyle="--", label="target")
        axes.plot(fewest, errors[fewest], "*", markersize=14, label=f"fewest: M = {fewest}")
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def evaluation_figure(result: Evaluation, title: str) -> Figure:
    """The measured error on state evolution and its band, a QQ plot of r − x, and error bars."""
    figure, axes = _layer_figure(
        title, (15, 8), result.predicted_nmse_db, result.prediction_method, panels=3, rows=2
    )
    layers = range(1, len(result.nmse_db) + 1)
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
    # A baseline that diverges would flatten every other curve.
    lowest, highest = axes.get_ylim()
    if lowest < 0 and highest > _CEILING_DB:
        axes.set_ylim(axes.dataLim.ymin - 2, _CEILING_DB)
    for text in axes.legend(fontsize="small").get_texts():
        text.set_parse_math(False)

    axes = figure.add_subplot(
        232,
        title="The denoiser's input error: on the line if Gaussian",
        xlabel="normal quantile",
        ylabel="quantile of (r − x) / RMS",
    )
    axes.axline((0, 0), slope=1, color="k", linewidth=1)
    for layer in sorted({1, (len(layers) + 1) // 2, len(layers)}):
        axes.plot(NORMAL_SCORES, result.input_quantiles[layer - 1], ".", label=f"layer {layer}")
    axes.legend()
    _draw_error_bars(figure, result)
    return figure


def _draw_error_bars(figure: Figure, result: Evaluation) -> None:
    """Claimed against true coverage in the third panel, and three signals in the second row."""
    axes = figure.add_subplot(
        233,
        title="Coverage: " + ("below the line is overconfident" if result.coverage else "unknown"),
        xlabel="the band's level",
        ylabel="share of entries inside it",
    )
    axes.plot([0, 1], [0, 1], "k", linewidth=1)
    if result.coverage:
        axes.plot(list(result.coverage), list(result.coverage.values()), "o-")
    for place, name, (x, estimate, low, high) in zip(
        (234, 235, 236), ("The best", "A typical", "The worst"), result.shown, strict=True
    ):
        axes = figure.add_subplot(place, title=f"{name} signal", xlabel="entry")
        if result.coverage:
            axes.fill_between(range(len(x)), low, high, alpha=0.3, linewidth=0, label="95% band")
        axes.plot(x, "k", linewidth=1, label="true")
        axes.plot(estimate, linewidth=1, label="estimate")
    axes.legend(fontsize="small")


def concentration_figure(study: Concentration, title: str) -> Figure:
    """The mean deviation against N, and the last layer's tail against N ε²."""
    figure, rates = _new_figure(
        title,
        (11, 4.2),
        xscale="log",
        yscale="log",
        xlabel="N",
        ylabel="mean deviation / prediction",
    )
    sizes, depth = np.array(study.sizes), len(study.predicted)
    spread = (study.deviations.mean(1) / study.predicted.abs()).numpy()
    for layer in np.unique(np.linspace(0, depth - 1, 6).round().astype(int)):
        label = f"layer {layer + 1}: slope {study.slope.value[layer]:.2f}"
        colour = colormaps["viridis"](0.9 * layer / depth)
        rates.plot(sizes, spread[:, layer], "o-", color=colour, label=label)
    rates.plot(sizes, 0.7 * spread[0, 0] * (sizes / sizes[0]) ** -0.5, "k--", label="slope −½")
    rates.legend(fontsize="small")
    tails = figure.add_subplot(
        122,
        title=f"Tail at layer {depth}",
        xlabel="N ε²",
        ylabel="share of runs that deviate by ε or more",
        yscale="log",
        ylim=(0.7 / study.losses.shape[1], 1.2),
    )
    for size in study.sizes:
        scaled, probability = study.tail(size)
        tails.step(scaled[:, -1], probability, label=f"N = {size}")
    prefactor, rate = (float(constant.value[-1]) for constant in study.constants)
    grid = np.linspace(0, tails.get_xlim()[1], 100)
    tails.plot(grid, prefactor * np.exp(-rate * grid), "k--", label="empirical fit C exp(−c N ε²)")
    tails.legend(fontsize="small")
    return figure


def error_rate_figure(
    snrs: list[float], rates: Mapping[str, list[ErrorRate]], predicted: Any, title: str
) -> Figure:
    """Each detector's symbol error rate against the SNR, and the rate that is ``predicted``."""
    seen = [rate.symbol for curve in rates.values() for rate in curve if rate.errors]
    figure, axes = _new_figure(
        title,
        (6, 4),
        panels=1,
        xlabel="SNR per receiver (dB)",
        ylabel="symbol error rate",
        yscale="log",
        ylim=(min([*seen, 0.01]) / 3, 1),
    )
    for (name, curve), marker in zip(rates.items(), "so^x", strict=False):
        values = [rate.symbol or np.nan for rate in curve]
        label = name.upper() if name in ("lmmse", "vamp") else name
        spreads = [rate.standard_error for rate in curve]
        axes.errorbar(snrs, values, spreads, marker=marker, capsize=3, label=label)
    if predicted is not None:
        axes.plot(snrs, predicted, "k--", label="state evolution (many antennas)")
    axes.legend()
    return figure
