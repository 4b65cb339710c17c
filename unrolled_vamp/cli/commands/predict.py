"""``unrolled-vamp predict``."""

import contextlib
import functools
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unrolled_vamp.cli import options, theory_options
from unrolled_vamp.cli.console import print_json, print_table
from unrolled_vamp.core.errors import InputError

if TYPE_CHECKING:
    from unrolled_vamp.cli.problem import Classical, Setting
    from unrolled_vamp.theory.design.regions import Regions

_DEPTH = 10
_DENSITIES = (0.01, 0.03, 0.06, 0.1, 0.2, 0.3, 0.45, 0.6)
_USUAL_TARGET_DB = -20.0
_ADVICE = {
    "easy": "VAMP reaches it, given enough layers",
    "hard": "a method exists, but no fast one is known",
    "impossible": "only more measurements or less noise can help",
}


def predict(
    model: theory_options.Model = None,
    algorithm: theory_options.AlgorithmOption = None,
    depth: Annotated[int | None, typer.Option(help="Without a model. [default: 10]")] = None,
    damping: theory_options.Damping = None,
    matrix: theory_options.MatrixFile = None,
    rows: theory_options.Rows = None,
    columns: theory_options.Columns = None,
    condition_number: theory_options.ConditionNumber = None,
    density: options.DensityOption = None,
    variance: options.VarianceOption = None,
    noise_variance: options.NoiseOption = None,
    target_db: Annotated[
        float | None, typer.Option(help="Find the fewest measurements that reach this NMSE.")
    ] = None,
    signals: Annotated[
        str | None, typer.Option(help="With a model: your own signals, in place of a prior.")
    ] = None,
    layout: options.LayoutOption = None,
    plot: options.PlotOption = None,
    json: options.JsonOption = False,
    device: options.DeviceOption = "cpu",
) -> None:
    """Predict the error at each layer by state evolution, and plot the phase diagram.

    With no arguments: VAMP on the standard problem (density 0.1, variance 1, noise variance 2e-5).
    The diagram shows where --target-db, or else -20 dB, is easy, hard or impossible.
    """
    import torch

    from unrolled_vamp.cli.plots import prediction_figure, save_figure
    from unrolled_vamp.cli.problem import Classical, setting, trained_on
    from unrolled_vamp.core.tensors import decibels
    from unrolled_vamp.theory.design.regions import density_of
    from unrolled_vamp.theory.evolution.recursion import state_evolution

    plot = options.plot_path(plot, "prediction")
    if target_db is not None and matrix is not None:
        raise InputError("--target-db varies the size of a random matrix, so not that of --matrix.")
    classical, signal = Classical(algorithm, depth, damping), (density, variance, noise_variance)
    random = rows, columns, condition_number
    if signals is not None:
        if model is None or any(option is not None for option in (*classical, density, variance)):
            raise InputError("--signals needs a model, which sets the layers and the prior.")
        from unrolled_vamp.cli.commands.predict_signals import predict_for_signals

        given = matrix, random, noise_variance, target_db, plot, json, device
        return predict_for_signals(model, signals, layout, *given)
    problem = setting(model, classical, signal, matrix, random, device, _DEPTH)
    with torch.no_grad():
        prediction = state_evolution(*problem, likelihood=trained_on(problem.net, "likelihood"))
    fewest, boundary = None, dict[float, float]()
    if target_db is not None:
        fewest, boundary = _fewest(problem, None if model else classical, target_db)

    nmse_db, mse = decibels(prediction.nmse).tolist(), prediction.mse.tolist()
    title = f"State evolution of {model or type(problem.net).__name__}"
    reached_db, optimal_db, found = _limits(problem, target_db)
    place = problem.matrix.rows / problem.matrix.columns, density_of(problem.prior)
    figure = prediction_figure(nmse_db, title, *place, boundary, target_db, optimal_db, found)
    save_figure(figure, plot)
    region = None if found is None else _region(reached_db, optimal_db, found.target_db)
    if json:
        result = {"predicted_nmse_db": nmse_db, "mse": mse, "fewest_measurements": fewest}
        limits = {"optimal_nmse_db": optimal_db, "reached_nmse_db": reached_db, "region": region}
        print_json(result | limits | {"plot": str(plot)})
        return
    errors = [f"{value:.4e}" for value in mse]
    print_table({"layer": range(1, len(mse) + 1), "NMSE (dB)": nmse_db, "MSE": errors}, title)
    if found is not None and region is not None:
        print(f"No method beats {optimal_db:.1f} dB, and deep VAMP ends at {reached_db:.1f} dB.")
        print(f"So {found.target_db:g} dB is {region}: {_ADVICE[region]}.")
    if fewest is not None:
        print(f"{target_db:g} dB takes {fewest} measurements of {problem.matrix.columns} unknowns.")
    print(f"Wrote {plot}")


def _limits(problem: "Setting", target_db: float | None) -> tuple[Any, Any, "Regions | None"]:
    """The NMSE in dB of deep VAMP and of the best method, and the regions, where they are known."""
    from unrolled_vamp.core.errors import OutsideTheory
    from unrolled_vamp.core.tensors import decibels
    from unrolled_vamp.theory.design.optimal import bayes_optimal
    from unrolled_vamp.theory.design.regions import regions

    net, prior, noise, matrix = problem
    with contextlib.suppress(OutsideTheory):
        if net.likelihood is None:
            limit, power = bayes_optimal(prior, matrix, noise), prior.power().detach()
            reached, optimal = (float(decibels(e / power)) for e in (limit.reached_mse, limit.mse))
            target_db = _USUAL_TARGET_DB if target_db is None else target_db
            return reached, optimal, regions(prior, matrix, noise, target_db)
    return None, None, None


def _region(reached_db: float, optimal_db: float, target_db: float) -> str:
    if reached_db <= target_db:
        return "easy"
    return "hard" if optimal_db <= target_db else "impossible"


def _fewest(
    problem: "Setting", classical: "Classical | None", target_db: float
) -> tuple[int, dict[float, float]]:
    """The fewest measurements for this problem, and the least M/N at other densities."""
    from unrolled_vamp.cli.problem import random_matrix
    from unrolled_vamp.core.errors import OutsideTheory
    from unrolled_vamp.priors.bernoulli_gaussian import BernoulliGaussian
    from unrolled_vamp.theory.design.measurements import TargetOutOfReach, fewest_measurements

    net, prior, noise, matrix = problem
    kind = getattr(matrix, "condition_number", None), matrix.is_complex
    goal: Any = target_db, noise, functools.partial(random_matrix, *kind)
    fewest, boundary = fewest_measurements(net, prior, matrix.columns, *goal), {}
    for density in _DENSITIES if isinstance(prior, BernoulliGaussian) else ():
        other = BernoulliGaussian(density, float(prior.components().variances[1]))
        net = classical.network(other, noise, _DEPTH) if classical else net
        with contextlib.suppress(TargetOutOfReach, OutsideTheory):
            boundary[density] = fewest_measurements(net, other, 256, *goal) / 256
    return fewest, boundary
