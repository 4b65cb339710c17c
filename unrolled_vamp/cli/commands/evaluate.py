"""``unrolled-vamp evaluate``."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from unrolled_vamp.cli import options
from unrolled_vamp.cli.console import warn
from unrolled_vamp.core.errors import InputError


def evaluate(
    model: options.Model,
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
    density: options.Density = None,
    variance: options.Variance = None,
    noise_variance: options.Noise = None,
    baseline: Annotated[
        list[str] | None,
        typer.Option(
            help="Also run ista, fista, lista (trained on the spot), no-onsager, no-onsager-fresh "
            "or another model. May be repeated."
        ),
    ] = None,
    count: Annotated[int, typer.Option(help="How many signals to draw.")] = 1000,
    seed: options.Seed = 0,
    layout: options.SignalLayout = None,
    plot: options.Plot = None,
    json: options.Json = False,
    device: options.Device = "cpu",
) -> None:
    """Measure a model's error and error bars, beside state evolution and the baselines."""
    from unrolled_vamp.cli import problem
    from unrolled_vamp.cli.plots import evaluation_figure, present
    from unrolled_vamp.evaluation import measured
    from unrolled_vamp.io.arrays import read_signals
    from unrolled_vamp.priors.base import Prior

    plot, net = options.plot_path(plot, "evaluation"), problem.load_estimator(model, device)
    operator = problem.operator_of(net, model, matrix, problem.trained_on(net, "matrix")).to(device)
    if signals is None and measurements is not None:
        raise InputError("--measurements needs --signals: the error is measured against them.")
    if signals is not None and (density, variance) != (None, None):
        raise InputError("--density and --variance are for drawn signals. Leave out --signals.")

    def read(file: str | None, shape: tuple[int, ...] = operator.input_shape) -> Any:
        return read_signals(file, math.prod(shape), layout).reshape(-1, *shape) if file else None

    truth = read(signals) if signals else problem.true_prior(net, density, variance)
    if truth is None:
        raise InputError(f"{model} was not trained on a prior. Give test signals with --signals.")
    noise = problem.true_noise_variance(net, noise_variance)
    baselines = {name: _baseline(name, device) for name in baseline or ()}
    for name in [name for name, each in baselines.items() if each == "lista"]:
        from unrolled_vamp.training.lista import train_lista

        if not isinstance(truth, Prior) or noise is None:
            raise InputError(
                "LISTA is trained on a prior. For other signals, give a trained model."
            )
        baselines[name] = train_lista(
            operator, truth, noise, net.depth, seed=seed, progress=not json
        )
    result = measured.evaluate(
        net,
        truth,
        noise,
        measurements=read(measurements, operator.output_shape),
        operator=operator,
        examples=read(examples),
        baselines=baselines,
        likelihood=problem.trained_on(net, "likelihood"),
        count=count,
        seed=seed,
    )
    if result.diverged:
        warn(f"{result.diverged} of {result.signals} signals diverged.")
    title = f"{Path(model).name}: {result.signals} signals, {operator.rows} x {operator.columns}"
    present(
        evaluation_figure(result, title),
        plot,
        f"{title}. NMSE in dB.",
        _table(result),
        notes=_notes(result, (net.recipe or {}).get("linear_nmse_db")),
        json={k: v for k, v in vars(result).items() if k != "shown"} if json else None,
    )


def _baseline(name: str, device: str) -> Any:
    """The name of a built-in baseline in lower case, or else the model of that name."""
    from unrolled_vamp.cli.problem import load_estimator
    from unrolled_vamp.evaluation.comparisons import BASELINES

    known = (*BASELINES, "lista")
    try:
        return name.lower() if name.lower() in known else load_estimator(name, device)
    except (InputError, OSError) as error:
        raise InputError(f"--baseline takes {', '.join(known)}, or a model. {error}") from None


def _table(result: Any) -> dict[str, Any]:
    """The columns of an ``Evaluation``, with a row for each layer."""
    layers = range(1, len(result.nmse_db) + 1)
    columns = {"layer": layers, "mean": result.nmse_db, "median": result.median_nmse_db}
    if result.predicted_nmse_db is not None:
        columns[str(result.prediction_method)] = result.predicted_nmse_db
    if result.band_db is not None and result.within_band is not None:
        columns["95% band"] = [f"{low:.1f} to {high:.1f}" for low, high in result.band_db]
        columns["in band"] = [f"{share:.0%}" for share in result.within_band]
    return columns


def _notes(result: Any, validated_linear_db: float | None) -> Iterator[str | None]:
    """The lines below the table of an ``Evaluation``."""
    if result.band_db is not None:
        yield "At this N, chance leaves 95% of the signals in the band. Far fewer is not chance."
    for name, errors in result.baselines_db.items():
        yield f"{name}, {len(errors)} layers: {errors[-1]:.2f} dB"
    if "untuned" in result.baselines_db and result.prediction_method not in (None, "simulation"):
        yield "The prediction is for the untuned layers. The last row measures the tuned answer."
    if result.short_solves and result.predicted_nmse_db is not None:
        yield (
            f"The first {result.short_solves} layers stop conjugate gradients early to save "
            "products. The prediction is for full solves, so only the last layers agree with it."
        )
    yield result.no_prediction_reason
    if result.coverage is not None:
        yield (
            f"The error bars claim {result.claimed_nmse_db:.2f} dB, and their 95% band holds "
            f"{result.coverage[0.95]:.1%} of the entries."
        )
    if result.known_support_db is not None:
        yield f"Known support: {result.known_support_db:.2f} dB"
    if result.best_linear_db is not None:
        yield (
            f"Best linear estimator: {result.best_linear_db:.2f} dB (Wiener), against the model's "
            f"{result.nmse_db[-1]:.2f} dB"
        )
    else:
        yield "For the best linear estimator's error, give training signals with --examples."
        if validated_linear_db:
            yield f"On the model's validation signals it was {validated_linear_db:.2f} dB."
