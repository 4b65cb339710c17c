"""``unrolled-vamp predict``."""

import contextlib
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from unrolled_vamp.cli import options
from unrolled_vamp.cli.console import warn
from unrolled_vamp.core.errors import InputError, OutsideTheory

_DEPTH, _TARGET_DB = 10, -20.0  # The defaults of --depth and --target-db.
# The phase diagram shows the fewest measurements at these densities, for this many unknowns.
_PLOTTED_DENSITIES, _PLOTTED_COLUMNS = (0.01, 0.03, 0.06, 0.1, 0.2, 0.3, 0.45, 0.6), 256
# With --signals, the plot shows the error at these values of M/N.
_PLOTTED_RATIOS = (1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)
# State evolution averages over about this many entries of the signals at most, to stay quick.
_MOST_ENTRIES = 2**16
_ADVICE = {
    "easy": "VAMP reaches it, given enough layers",
    "hard": "a method exists, but no fast one is known",
    "impossible": "only more measurements or less noise can help",
}


def predict(
    context: typer.Context,
    model: options.OptionalModel = None,
    algorithm: options.Algorithm = None,
    depth: Annotated[int | None, typer.Option(help="Without a model. [default: 10]")] = None,
    damping: options.Damping = None,
    matrix: options.Matrix = None,
    rows: options.Rows = None,
    columns: options.Columns = None,
    condition_number: options.ConditionNumber = None,
    density: options.Density = None,
    variance: options.Variance = None,
    noise_variance: options.Noise = None,
    target_db: Annotated[
        float | None, typer.Option(help="Find the fewest measurements that reach this NMSE.")
    ] = None,
    signals: Annotated[
        str | None, typer.Option(help="With a model: your own signals, in place of a prior.")
    ] = None,
    layout: options.SignalLayout = None,
    plot: options.Plot = None,
    json: options.Json = False,
    device: options.Device = "cpu",
) -> None:
    """Predict the error at each layer by state evolution, and plot the phase diagram.

    With no arguments: VAMP on the standard problem (density 0.1, variance 1, noise variance 2e-5).
    The diagram shows where --target-db, or else -20 dB, is easy, hard or impossible.
    """
    import torch

    from unrolled_vamp.cli.plots import present
    from unrolled_vamp.cli.problem import network_to_study

    plot = options.plot_path(plot, "prediction")
    if target_db is not None and matrix is not None:
        raise InputError("--target-db varies the size of a random matrix. Leave out --matrix.")
    if signals is not None and (model is None or (density, variance) != (None, None)):
        raise InputError("--signals needs a model, which sets the layers and the prior.")
    net, study = network_to_study(context.params, _DEPTH), _for_signals if signals else _for_prior
    with torch.no_grad():
        figure, title, notes, result = study(net, context.params)
    table = {"layer": range(1, net.depth + 1), "NMSE (dB)": result["predicted_nmse_db"]}
    table["MSE"] = [f"{value:.4e}" for value in result["mse"]]
    present(figure, plot, title, table, notes, result if json else None)


def _for_prior(net: Any, given: Mapping[str, Any]) -> tuple[Any, str, list[Any], dict[str, Any]]:
    """The figure, its title, the notes and the JSON result, for signals from a scalar prior."""
    from unrolled_vamp.cli.plots import prediction_figure
    from unrolled_vamp.cli.problem import problem_to_study, trained_on
    from unrolled_vamp.core.tensors import decibels
    from unrolled_vamp.theory.design.optimal import bayes_optimal
    from unrolled_vamp.theory.design.regions import density_of, regions
    from unrolled_vamp.theory.evolution.recursion import state_evolution

    prior, noise, matrix = problem_to_study(net, given)
    target_db = given["target_db"]
    goal = _TARGET_DB if target_db is None else target_db
    prediction = state_evolution(
        net, prior, noise, matrix, likelihood=trained_on(net, "likelihood")
    )
    fewest, boundary = (
        (None, {}) if target_db is None else _fewest(net, prior, noise, matrix, given)
    )
    reached_db, optimal_db, diagram, region, notes = None, None, None, None, []
    # The limits are known only under Gaussian noise, and only for some priors and matrices.
    if net.likelihood is None:
        with contextlib.suppress(OutsideTheory):
            limit = bayes_optimal(prior, matrix, noise)
            diagram = regions(prior, matrix, noise, goal)
            reached_db, optimal_db = (
                float(decibels(mse / prior.power())) for mse in (limit.reached_mse, limit.mse)
            )
            region = (
                "easy" if reached_db <= goal else "hard" if optimal_db <= goal else "impossible"
            )
            notes = [
                f"No method beats {optimal_db:.1f} dB, and deep VAMP ends at {reached_db:.1f} dB.",
                f"So {goal:g} dB is {region}: {_ADVICE[region]}.",
            ]
    if fewest is not None:
        notes.append(f"{target_db:g} dB takes {fewest} measurements of {matrix.columns} unknowns.")
    nmse_db = decibels(prediction.nmse).tolist()
    title = f"State evolution of {given['model'] or type(net).__name__}"
    place = matrix.rows / matrix.columns, density_of(prior)
    figure = prediction_figure(nmse_db, title, *place, boundary, target_db, optimal_db, diagram)
    return (
        figure,
        title,
        notes,
        {
            "predicted_nmse_db": nmse_db,
            "mse": prediction.mse.tolist(),
            "fewest_measurements": fewest,
            "optimal_nmse_db": optimal_db,
            "reached_nmse_db": reached_db,
            "region": region,
        },
    )


def _fewest(
    net: Any, prior: Any, noise: Any, matrix: Any, given: Mapping[str, Any]
) -> tuple[int, dict[float, float]]:
    """The fewest measurements that reach the target, and the least M/N at other densities."""
    from unrolled_vamp.cli.problem import network_to_study, random_matrix
    from unrolled_vamp.priors.bernoulli_gaussian import BernoulliGaussian
    from unrolled_vamp.theory.design.measurements import TargetOutOfReach, fewest_measurements

    kind = getattr(matrix, "condition_number", None), matrix.is_complex
    goal: Any = given["target_db"], noise, functools.partial(random_matrix, *kind)
    fewest, boundary = fewest_measurements(net, prior, matrix.columns, *goal), {}
    for density in _PLOTTED_DENSITIES if isinstance(prior, BernoulliGaussian) else ():
        other = BernoulliGaussian(density, float(prior.components().variances[1]))
        # A classical algorithm is told each density. A trained model stays as it is.
        net = net if given["model"] else network_to_study({**given, "density": density}, _DEPTH)
        with contextlib.suppress(TargetOutOfReach, OutsideTheory):
            boundary[density] = (
                fewest_measurements(net, other, _PLOTTED_COLUMNS, *goal) / _PLOTTED_COLUMNS
            )
    return fewest, boundary


def _for_signals(net: Any, given: Mapping[str, Any]) -> tuple[Any, str, list[Any], dict[str, Any]]:
    """As :func:`_for_prior`, for the signals in the file of ``--signals``."""
    from unrolled_vamp.cli.plots import measurements_figure
    from unrolled_vamp.cli.problem import random_matrix, true_noise_variance
    from unrolled_vamp.core.checks import check_finite
    from unrolled_vamp.io.arrays import read_matrix, read_signals
    from unrolled_vamp.theory.design.measurements import fewest_measurements
    from unrolled_vamp.theory.evolution.recursion import state_evolution

    file, rows, columns, condition_number, target_db = (
        given[name] for name in ("matrix", "rows", "columns", "condition_number", "target_db")
    )
    matrix = net.operator_for(read_matrix(file)).to(given["device"]) if file else net.operator
    length = matrix.columns if matrix else getattr(net.denoiser, "length", columns)
    x = check_finite(given["signals"], read_signals(given["signals"], length, given["layout"]))
    x, length = x[:: math.ceil(x.numel() / _MOST_ENTRIES)], x.shape[1]
    if columns not in (None, length) or (file and (rows or columns or condition_number)):
        raise InputError("The signals or --matrix set the size, so leave out --rows and --columns.")
    if (noise := true_noise_variance(net, given["noise_variance"])) is None:
        warn("This is for measurements with no noise. For yours, give --noise-variance.")
        noise = 0.0
    is_complex = x.is_complex() or bool(matrix and matrix.is_complex and not matrix.real_signals)
    ensemble = functools.partial(random_matrix, condition_number, is_complex)
    fewest, errors = None, dict[int, float]()
    if target_db is not None:  # The search leaves the NMSE at each M that it tries in `errors`.
        fewest = fewest_measurements(net, x, length, target_db, noise, ensemble, errors)
        for each in {math.ceil(ratio * length) for ratio in _PLOTTED_RATIOS} - set(errors):
            errors[each] = float(state_evolution(net, x, noise, ensemble(each, length)).nmse_db[-1])
    if matrix is None and not (rows or fewest):
        raise InputError(f"{given['model']} has no matrix. Give --matrix, --rows or --target-db.")
    if rows or condition_number or fewest:
        matrix = ensemble(rows or fewest or matrix.rows, length)
    prediction, errors = state_evolution(net, x, noise, matrix), dict(sorted(errors.items()))
    nmse_db = prediction.nmse_db.tolist()
    title = f"{Path(given['model']).name}, M = {matrix.rows}, by {prediction.method}"
    notes = [fewest and f"{target_db:g} dB takes {fewest} measurements of {length} unknowns."]
    return (
        measurements_figure(nmse_db, title, errors, target_db, fewest),
        title,
        notes,
        {
            "predicted_nmse_db": nmse_db,
            "mse": prediction.mse.tolist(),
            "fewest_measurements": fewest,
            "nmse_db_by_measurements": errors,
            "method": prediction.method,
        },
    )
