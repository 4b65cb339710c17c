"""``unrolled-vamp error-rate``."""

import functools
import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unrolled_vamp.cli import options
from unrolled_vamp.cli.console import print_json, print_table
from unrolled_vamp.core.errors import InputError, OutsideTheory

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from unrolled_vamp.tasks.wireless.constellations import Constellation
    from unrolled_vamp.tasks.wireless.simulation import ErrorRate

_MAX_POINTS = 200


def error_rate(
    receivers: Annotated[int, typer.Option(min=1, max=4096, help="M, the antennas.")] = 64,
    senders: Annotated[int, typer.Option(min=1, max=2048, help="N, symbols at once.")] = 32,
    constellation: Annotated[str, typer.Option(help="Such as bpsk, qpsk, 8psk, 64qam.")] = "16qam",
    snr: Annotated[
        str, typer.Option(help="Per receiver, in dB: first:last:step, or a list such as 10,14.")
    ] = "8:16:2",
    correlation: Annotated[float, typer.Option(help="Between neighbouring antennas.")] = 0.0,
    model: Annotated[
        str | None, typer.Option(help="A trained detector to add: a checkpoint, or mimo.")
    ] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Add exhaustive detection.")] = False,
    errors: Annotated[int, typer.Option(min=1, help="Symbol errors to collect a point.")] = 200,
    max_vectors: Annotated[int, typer.Option(min=1, help="The most to send a point.")] = 30_000,
    plot: options.PlotOption = None,
    json: options.JsonOption = False,
    seed: options.SeedOption = 0,
    device: options.DeviceOption = "cpu",
) -> None:
    """Plot a MIMO detector's symbol error rate against SNR, beside LMMSE and state evolution.

    Each vector of symbols passes through a new Rayleigh channel.
    """
    from unrolled_vamp.cli.plots import save_figure
    from unrolled_vamp.io.checkpoint import load
    from unrolled_vamp.tasks.wireless import simulation
    from unrolled_vamp.tasks.wireless.detection import detect
    from unrolled_vamp.tasks.wireless.fading import Rayleigh

    plot, where = options.plot_path(plot, "error-rate"), options.usable_device(device)
    snrs, points = _snrs(snr), _constellation(constellation)
    channels = Rayleigh(receivers, senders, correlation)
    chosen: dict[str, dict[str, Any]] = {"lmmse": {"method": "lmmse"}, "vamp": {"method": "vamp"}}
    if model is not None:
        chosen["trained"] = {"model": load(model)}
    if exact:
        chosen["exact"] = {"method": "exact"}
    measure = functools.partial(
        simulation.error_rate, errors=errors, max_vectors=max_vectors, seed=seed, device=where
    )
    # SNR by SNR, so that a detector that cannot run says so at once.
    rates: dict[str, list[ErrorRate]] = {name: [] for name in chosen}
    for level in snrs:
        for name, settings in chosen.items():
            detector = functools.partial(detect, **settings)
            rates[name].append(measure(channels, points, level, detector))
    predicted, reason = None, None
    try:
        predicted = [simulation.predicted_error_rate(channels, points, level) for level in snrs]
    except OutsideTheory as error:
        reason = str(error)

    title = f"{constellation.upper()}, {receivers} receivers, {senders} senders"
    title += f", correlation {correlation:g}" if correlation else ""
    save_figure(_figure(snrs, rates, predicted, title), plot)
    if json:
        measured = {name: [rate._asdict() for rate in curve] for name, curve in rates.items()}
        extras = {"predicted": predicted, "outside_theory": reason, "plot": str(plot)}
        print_json({"snr_db": snrs, **measured, **extras})
        return
    table = {name: [_cell(rate) for rate in curve] for name, curve in rates.items()}
    if predicted is not None:
        table["predicted"] = [f"{rate:.1e}" for rate in predicted]
    heading = f"Symbol error rate ± standard error: {title}"
    print_table({"SNR (dB)": [f"{level:g}" for level in snrs], **table}, heading)
    print(f"{reason}\nWrote {plot}" if reason else f"Wrote {plot}")


def _cell(rate: "ErrorRate") -> str:
    if not rate.errors:
        return f"none in {rate.vectors:,}"
    return f"{rate.symbol:.1e} ±{rate.standard_error / rate.symbol:.0%}"


def _snrs(text: str) -> list[float]:
    try:
        if ":" in text:
            first, last, step = map(float, text.split(":"))
            count = min(int((last - first) / step + 1e-9) + 1, _MAX_POINTS + 1)
            levels = [round(first + step * index, 9) for index in range(count)]
        else:
            levels = [float(part) for part in text.replace(",", " ").split()]
    except (ValueError, ArithmeticError):
        levels = []
    if not 0 < len(levels) <= _MAX_POINTS:
        raise InputError(
            f"--snr must be first:last:step, such as 8:16:2, or a list such as 10,14, with at most "
            f"{_MAX_POINTS} values; not {text!r}."
        )
    return sorted(set(levels))


def _constellation(name: str) -> "Constellation":
    from unrolled_vamp.tasks.wireless.constellations import PSK, QAM

    plain = re.sub(r"[-_ ]", "", name.lower())
    plain = {"bpsk": "2psk", "qpsk": "4qam"}.get(plain, plain)
    match = re.fullmatch(r"(\d{1,9})(qam|psk)|(qam|psk)(\d{1,9})", plain)
    if match is None:
        raise InputError(f"--constellation must be like bpsk, qpsk, 8psk or 16qam, not {name!r}.")
    return (QAM if "qam" in plain else PSK)(int(match[1] or match[4]))


def _figure(
    snrs: list[float],
    rates: dict[str, list["ErrorRate"]],
    predicted: list[float] | None,
    title: str,
) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="SNR per receiver (dB)", ylabel="symbol error rate")
    axes.set_title(title, parse_math=False)
    axes.set(yscale="log", ylim=(min(_least(rates), 0.01) / 3, 1))
    labels = {"lmmse": "LMMSE", "vamp": "VAMP"}
    for (name, curve), marker in zip(rates.items(), "so^x", strict=False):
        values = [rate.symbol or float("nan") for rate in curve]
        spreads = [rate.standard_error for rate in curve]
        axes.errorbar(snrs, values, spreads, marker=marker, capsize=3, label=labels.get(name, name))
    if predicted is not None:
        axes.plot(snrs, predicted, "k--", label="state evolution (many antennas)")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def _least(rates: dict[str, list["ErrorRate"]]) -> float:
    return min(
        (rate.symbol for curve in rates.values() for rate in curve if rate.errors), default=1
    )
