"""``unrolled-vamp predict MODEL --signals``: the error on the user's own signals, against M."""

import functools
import math
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from unrolled_vamp.cli.console import print_json, print_table, warn
from unrolled_vamp.cli.plots import layer_axes, save_figure
from unrolled_vamp.cli.problem import load_model, random_matrix, true_noise_variance
from unrolled_vamp.core.checks import check_finite
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays import read_matrix, read_signals
from unrolled_vamp.theory.design.measurements import fewest_measurements
from unrolled_vamp.theory.evolution.recursion import state_evolution

_MOST_ENTRIES = 2**16
_PLOTTED_SHARES = (1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)


@torch.no_grad()
def predict_for_signals(
    model: str,
    signals: str,
    layout: str | None,
    file: str | None,
    random: tuple[int | None, int | None, float | None],
    noise_variance: float | None,
    target_db: float | None,
    plot: Path,
    as_json: bool,
    device: str,
) -> None:
    """``random`` is (M, N, condition number), in place of the matrix in ``file`` or the model's."""
    net, (rows, columns, condition_number) = load_model(model, device), random
    matrix = net.operator if file is None else net.operator_for(read_matrix(file)).to(device)
    length = matrix.columns if matrix else getattr(net.denoiser, "length", columns)
    x = check_finite(signals, read_signals(signals, length, layout))
    x, length = x[:: math.ceil(x.numel() / _MOST_ENTRIES)], x.shape[1]
    if columns not in (None, length) or (file and any(random)):
        raise InputError("The signals or --matrix set the size, so leave out --rows and --columns.")
    if (noise := true_noise_variance(net, noise_variance)) is None:
        warn("This is for measurements with no noise. For yours, give --noise-variance.")
        noise = 0.0
    is_complex = x.is_complex() or bool(matrix and matrix.is_complex and not matrix.real_signals)
    ensemble = functools.partial(random_matrix, condition_number, is_complex)
    fewest, errors = None, dict[int, float]()
    if target_db is not None:
        fewest = fewest_measurements(net, x, length, target_db, noise, ensemble, errors)
        for each in {math.ceil(share * length) for share in _PLOTTED_SHARES} - set(errors):
            errors[each] = float(state_evolution(net, x, noise, ensemble(each, length)).nmse_db[-1])
    studied: Any = matrix
    if matrix is None or rows or condition_number or fewest:
        if not (rows := rows or fewest or (matrix.rows if matrix else None)):
            raise InputError(f"{model} has no matrix. Give --matrix, --rows or --target-db.")
        studied = ensemble(rows, length)
    prediction, errors = state_evolution(net, x, noise, studied), dict(sorted(errors.items()))
    nmse_db, layers = prediction.nmse_db.tolist(), range(1, net.depth + 1)
    title = f"{Path(model).name}, M = {studied.rows}, by {prediction.method}"

    figure = Figure(figsize=(10 if errors else 5.5, 4), layout="constrained")
    layer_axes(figure, title, 121 if errors else 111).plot(layers, nmse_db, "k.-")
    if fewest is not None and target_db is not None:
        axes = figure.add_subplot(122, xlabel="measurements, M", ylabel="NMSE (dB)")
        axes.plot(list(errors), list(errors.values()), "k.-", label="predicted")
        axes.axhline(target_db, color="grey", linestyle="--", label="target")
        axes.plot(fewest, errors[fewest], "*", markersize=14, label=f"fewest: M = {fewest}")
        axes.set_title(f"{len(x)} signals of {length} entries")
        axes.grid(alpha=0.3)
        axes.legend()
    save_figure(figure, plot)
    if as_json:
        result = {"predicted_nmse_db": nmse_db, "mse": prediction.mse.tolist(), "plot": str(plot)}
        by_rows = {"fewest_measurements": fewest, "nmse_db_by_measurements": errors}
        print_json(result | by_rows | {"method": prediction.method})
        return
    print_table({"layer": layers, "NMSE (dB)": nmse_db}, title)
    if fewest is not None:
        print(f"{target_db:g} dB takes {fewest} measurements of {length} unknowns.")
    print(f"Wrote {plot}")
