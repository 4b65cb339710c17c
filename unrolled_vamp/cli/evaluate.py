"""``unrolled-vamp evaluate``."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unrolled_vamp.cli import options
from unrolled_vamp.cli.console import print_json, print_table, warn
from unrolled_vamp.core.errors import InputError

if TYPE_CHECKING:
    from unrolled_vamp.theory.evaluation import Evaluation


def evaluate(
    model: options.ModelArgument,
    signals: Annotated[
        str | None, typer.Option(help="True signals. By default they are drawn from the prior.")
    ] = None,
    measurements: Annotated[
        str | None, typer.Option(help="The signals' measurements. By default they are simulated.")
    ] = None,
    examples: Annotated[
        str | None, typer.Option(help="Training signals, to fit the best linear estimator to.")
    ] = None,
    matrix: Annotated[str | None, typer.Option(help="A, for a model that has none.")] = None,
    density: options.DensityOption = None,
    variance: options.VarianceOption = None,
    noise_variance: options.NoiseOption = None,
    count: Annotated[int, typer.Option(help="How many signals to draw.")] = 1000,
    seed: options.SeedOption = 0,
    layout: options.LayoutOption = None,
    plot: options.PlotOption = None,
    json: options.JsonOption = False,
    device: options.DeviceOption = "cpu",
) -> None:
    """Measure a model's error at each layer, beside state evolution and the baselines."""
    from unrolled_vamp.cli.plots import evaluation_figure, save_figure
    from unrolled_vamp.cli.problem import true_noise_variance, true_prior
    from unrolled_vamp.core.tensors import as_tensor
    from unrolled_vamp.io.arrays import read_matrix, read_signals
    from unrolled_vamp.io.checkpoint import load
    from unrolled_vamp.theory import evaluation

    plot = options.plot_path(plot, "evaluation")
    net = load(model, options.usable_device(device))
    if net.operator is None and matrix is None:
        raise InputError(f"{model} has no matrix of its own. Give one with --matrix.")
    operator = net.operator_for(matrix and as_tensor(read_matrix(matrix)).to(device))
    if signals is None and measurements is not None:
        raise InputError("--measurements needs --signals: the error is measured against them.")
    if signals is not None and (density, variance) != (None, None):
        raise InputError("--density and --variance describe drawn signals, so not --signals.")

    def read(file: str | None, length: int) -> Any:
        return None if file is None else read_signals(file, length, layout and layout.value)

    truth = read(signals, operator.columns) if signals else true_prior(net, density, variance)
    if truth is None:
        raise InputError(f"{model} was not trained on a prior. Give test signals with --signals.")
    result = evaluation.evaluate(
        net,
        truth,
        true_noise_variance(net, noise_variance),
        measurements=read(measurements, operator.rows),
        operator=operator,
        examples=read(examples, operator.columns),
        count=count,
        seed=seed,
    )
    title = f"{Path(model).name}: {result.signals} signals, {operator.rows} x {operator.columns}"
    save_figure(evaluation_figure(result, title), plot)
    if result.diverged:
        warn(f"{result.diverged} of {result.signals} signals diverged.")
    if json:
        print_json(dataclasses.asdict(result) | {"plot": str(plot)})
    else:
        _print_evaluation(result, title)
        print(f"Wrote {plot}")


def _print_evaluation(result: "Evaluation", title: str) -> None:
    columns: dict[str, Any] = {
        "layer": range(1, len(result.nmse_db) + 1),
        "mean": result.nmse_db,
        "median": result.median_nmse_db,
    }
    if result.predicted_nmse_db is not None:
        columns["state evolution"] = result.predicted_nmse_db
    print_table(columns, f"{title}. NMSE in dB.")
    if result.no_prediction_reason:
        print(result.no_prediction_reason)
    if result.known_support_db is not None:
        print(f"Known support: {result.known_support_db:.2f} dB")
    if result.best_linear_db is not None:
        print(f"Best linear estimator: {result.best_linear_db:.2f} dB")
    else:
        print("For the best linear estimator's error, give training signals with --examples.")
