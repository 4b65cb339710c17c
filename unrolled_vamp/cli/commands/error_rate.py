"""``unrolled-vamp error-rate``."""

import functools
import re
from typing import Annotated, Any

import typer

from unrolled_vamp.cli import options
from unrolled_vamp.core.errors import InputError, OutsideTheory

_MOST_POINTS = 200  # On a curve. More are a slip in --snr.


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
    plot: options.Plot = None,
    json: options.Json = False,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
) -> None:
    """Plot a MIMO detector's symbol error rate against SNR, beside LMMSE and state evolution.

    Each vector of symbols passes through a new Rayleigh channel.
    """
    from unrolled_vamp.cli.plots import error_rate_figure, present
    from unrolled_vamp.io.checkpoint import load
    from unrolled_vamp.tasks.wireless import simulation
    from unrolled_vamp.tasks.wireless.detection import detect
    from unrolled_vamp.tasks.wireless.fading import Rayleigh

    plot, snrs = options.plot_path(plot, "error-rate"), _snrs(snr)
    points, channels = _constellation(constellation), Rayleigh(receivers, senders, correlation)
    detectors = {name: functools.partial(detect, method=name) for name in ("lmmse", "vamp")}
    if model is not None:
        detectors["trained"] = functools.partial(detect, model=load(model))
    if exact:
        detectors["exact"] = functools.partial(detect, method="exact")
    measure = functools.partial(
        simulation.error_rate, errors=errors, max_vectors=max_vectors, seed=seed, device=device
    )
    # The SNR is the outer loop, so that a detector that cannot run fails before much work is done.
    rows = [
        {name: measure(channels, points, level, detector) for name, detector in detectors.items()}
        for level in snrs
    ]
    rates = {name: [row[name] for row in rows] for name in detectors}
    table = {"SNR (dB)": [f"{level:g}" for level in snrs]}
    table |= {name: [_cell(rate) for rate in curve] for name, curve in rates.items()}
    predicted, reason = None, None
    try:
        predicted = [simulation.predicted_error_rate(channels, points, level) for level in snrs]
        table["predicted"] = [f"{rate:.1e}" for rate in predicted]
    except OutsideTheory as error:
        reason = str(error)

    title = f"{constellation.upper()}, {receivers} receivers, {senders} senders"
    title += f", correlation {correlation:g}" if correlation else ""
    measured = {name: [rate._asdict() for rate in curve] for name, curve in rates.items()}
    result = {"snr_db": snrs, **measured, "predicted": predicted, "outside_theory": reason}
    present(
        error_rate_figure(snrs, rates, predicted, title),
        plot,
        f"Symbol error rate ± standard error: {title}",
        table,
        notes=[reason],
        json=result if json else None,
    )


def _cell(rate: Any) -> str:
    """A measured error rate, as the table shows it."""
    if not rate.errors:
        return f"none in {rate.vectors:,}"
    return f"{rate.symbol:.1e} ±{rate.standard_error / rate.symbol:.0%}"


def _snrs(text: str) -> list[float]:
    """The levels that ``--snr`` names, in rising order."""
    try:
        if ":" in text:
            first, last, step = map(float, text.split(":"))
            count = min(int((last - first) / step + 1e-9) + 1, _MOST_POINTS + 1)
            levels = [round(first + step * index, 9) for index in range(count)]
        else:
            levels = [float(part) for part in text.replace(",", " ").split()]
    except (ValueError, ArithmeticError):
        levels = []
    if not 0 < len(levels) <= _MOST_POINTS:
        raise InputError(
            f"--snr must be first:last:step, such as 8:16:2, or a list such as 10,14, with at most "
            f"{_MOST_POINTS} values; not {text!r}."
        )
    return sorted(set(levels))


def _constellation(name: str) -> Any:
    """The constellation for a name such as bpsk, 16-QAM or psk8."""
    from unrolled_vamp.tasks.wireless.constellations import PSK, QAM

    plain = re.sub(r"[-_ ]", "", name.lower())
    plain = {"bpsk": "2psk", "qpsk": "4qam"}.get(plain, plain)
    match = re.fullmatch(r"(\d{1,9})(qam|psk)|(qam|psk)(\d{1,9})", plain)
    if match is None:
        raise InputError(f"--constellation must be like bpsk, qpsk, 8psk or 16qam, not {name!r}.")
    return (QAM if "qam" in plain else PSK)(int(match[1] or match[4]))
