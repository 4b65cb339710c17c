"""``unrolled-vamp evaluate``."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unrolled_vamp.cli import options
from unrolled_vamp.cli.console import print_json, print_table, warn
from unrolled_vamp.core.errors import InputError

if TYPE_CHECKING:
    from unrolled_vamp.evaluation.measured import Evaluation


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
    baseline: Annotated[
        list[str] | None,
        typer.Option(
            help="Also run ista, fista, lista (trained on the spot), no-onsager, no-onsager-fresh "
            "or another model. May be repeated."
        ),
    ] = None,
    count: Annotated[int, typer.Option(help="How many signals to draw.")] = 1000,
    seed: options.SeedOption = 0,
    layout: options.LayoutOption = None,
    plot: options.PlotOption = None,
    json: options.JsonOption = False,
    device: options.DeviceOption = "cpu",
) -> None:
    """Measure a model's error at each layer, beside state evolution and the baselines."""
    from unrolled_vamp.cli.plots import evaluation_figure, save_figure
    from unrolled_vamp.cli.problem import load_model, trained_on, true_noise_variance, true_prior
    from unrolled_vamp.core.tensors import as_tensor
    from unrolled_vamp.evaluation import measured as evaluation
    from unrolled_vamp.io.arrays import read_matrix, read_signals

    plot = options.plot_path(plot, "evaluation")
    net = load_model(model, device)
    ensemble = trained_on(net, "matrix")
    if net.operator is None and matrix is None and ensemble is None:
        raise InputError(f"{model} has no matrix of its own. Give one with --matrix.")
    given = as_tensor(read_matrix(matrix)) if matrix else None if net.operator else ensemble
    operator = net.operator_for(given).to(device)
    if signals is None and measurements is not None:
        raise InputError("--measurements needs --signals: the error is measured against them.")
    if signals is not None and (density, variance) != (None, None):
        raise InputError("--density and --variance describe drawn signals, so not --signals.")

    def read(file: str | None, shape: tuple[int, ...] = operator.input_shape) -> Any:
        if file is None:
            return None
        return read_signals(file, math.prod(shape), layout and layout.value).reshape(-1, *shape)

    truth = read(signals) if signals else true_prior(net, density, variance)
    if truth is None:
        raise InputError(f"{model} was not trained on a prior. Give test signals with --signals.")
    noise = true_noise_variance(net, noise_variance)
    rivals = {name: _baseline(name, device) for name in baseline or ()}
    if lista := [name for name, rival in rivals.items() if rival == "lista"]:
        rivals[lista[0]] = _trained_lista(operator, net.depth, truth, noise, seed, not json)
    result = evaluation.evaluate(
        net,
        truth,
        noise,
        measurements=read(measurements, operator.output_shape),
        operator=operator,
        examples=read(examples),
        baselines=rivals,
        likelihood=trained_on(net, "likelihood"),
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
        if result.best_linear_db is None and (linear := (net.recipe or {}).get("linear_nmse_db")):
            print(f"On the model's validation signals it was {linear:.2f} dB.")
        print(f"Wrote {plot}")


def _baseline(name: str, device: str) -> Any:
    from unrolled_vamp.cli.problem import load_model
    from unrolled_vamp.evaluation.comparisons import BASELINES

    if name.lower() in (*BASELINES, "lista"):
        return name.lower()
    try:
        return load_model(name, device)
    except (InputError, OSError) as error:
        known = ", ".join((*BASELINES, "lista"))
        raise InputError(f"--baseline takes {known}, or a model. {error}") from None


def _trained_lista(
    operator: Any, depth: int, prior: Any, noise: float | None, seed: int, progress: bool
) -> Any:
    from unrolled_vamp.priors.base import Prior
    from unrolled_vamp.training.lista import train_lista

    if not isinstance(prior, Prior) or noise is None:
        raise InputError("LISTA is trained on a prior. For other signals, give a trained model.")
    return train_lista(operator, prior, noise, depth, seed=seed, progress=progress)


def _print_evaluation(result: "Evaluation", title: str) -> None:
    columns: dict[str, Any] = {
        "layer": range(1, len(result.nmse_db) + 1),
        "mean": result.nmse_db,
        "median": result.median_nmse_db,
    }
    if result.predicted_nmse_db is not None:
        columns[str(result.prediction_method)] = result.predicted_nmse_db
    if result.band_db is not None and result.within_band is not None:
        columns["95% band"] = [f"{low:.1f} to {high:.1f}" for low, high in result.band_db]
        columns["in band"] = [f"{share:.0%}" for share in result.within_band]
    print_table(columns, f"{title}. NMSE in dB.")
    if result.band_db is not None:
        print("At this N, chance leaves 95% of the signals in the band. Far fewer is not chance.")
    for name, errors in result.baselines_db.items():
        print(f"{name}, {len(errors)} layers: {errors[-1]:.2f} dB")
    if result.no_prediction_reason:
        print(result.no_prediction_reason)
    if result.known_support_db is not None:
        print(f"Known support: {result.known_support_db:.2f} dB")
    if result.best_linear_db is not None:
        print(f"Best linear estimator: {result.best_linear_db:.2f} dB")
    else:
        print("For the best linear estimator's error, give training signals with --examples.")
