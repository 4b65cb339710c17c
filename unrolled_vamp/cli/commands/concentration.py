"""``unrolled-vamp concentration``."""

import enum
import re
from typing import Annotated, Any

import typer

from unrolled_vamp.cli import options
from unrolled_vamp.cli.console import warn
from unrolled_vamp.core.errors import InputError, OutsideTheory

# Pseudo-Lipschitz losses φ(x̂, x), as the concentration theorem requires.
LossName = enum.StrEnum("LossName", "squared absolute product")
_LOSSES = {
    "squared": lambda estimate, x: (estimate - x).abs().square(),
    "absolute": lambda estimate, x: (estimate - x).abs(),
    "product": lambda estimate, x: (estimate.conj() * x).real,
}


def concentration(
    context: typer.Context,
    model: options.OptionalModel = None,
    algorithm: options.Algorithm = None,
    depth: Annotated[int | None, typer.Option(help="Without a model. [default: 6]")] = None,
    damping: options.Damping = None,
    matrix: options.Matrix = None,
    rows: options.Rows = None,
    columns: options.Columns = None,
    condition_number: options.ConditionNumber = None,
    density: options.Density = None,
    variance: options.Variance = None,
    noise_variance: options.Noise = None,
    sizes: Annotated[
        str | None, typer.Option(help="The values of N, such as 1024,4096,16384.")
    ] = None,
    trials: Annotated[int | None, typer.Option(help="Runs at each size. [default: 200]")] = None,
    loss: Annotated[
        LossName, typer.Option(case_sensitive=False, help="The loss between the estimate and x.")
    ] = LossName.squared,
    within: Annotated[
        float, typer.Option(help="Find the N that stays within this share of the prediction.")
    ] = 0.1,
    probability: Annotated[float, typer.Option(help="With this probability.")] = 0.95,
    seed: options.Seed = 0,
    plot: options.Plot = None,
    json: options.Json = False,
    device: options.Device = "cpu",
) -> None:
    """Measure how far single runs stray from state evolution as N grows.

    The runs use matrices of each size with the shape and spectrum of the given one. With no
    arguments: 6 layers of VAMP on the standard problem.
    """
    from unrolled_vamp.cli.plots import concentration_figure, present
    from unrolled_vamp.cli.problem import network_to_study, problem_to_study
    from unrolled_vamp.core.checks import check_positive
    from unrolled_vamp.theory.concentration.deviations import check_probability
    from unrolled_vamp.theory.concentration.study import SIZES, TRIALS, concentration_study

    plot, trials = options.plot_path(plot, "concentration"), TRIALS if trials is None else trials
    if sizes is not None and not re.fullmatch(r"[\d, ]*", sizes):
        raise InputError(f"--sizes must be whole numbers such as 1024,4096, not {sizes!r}.")
    chosen = SIZES if sizes is None else [int(size) for size in re.findall(r"\d+", sizes)]
    check_positive("--within", within)
    check_probability(probability, trials * len(set(chosen)))
    net = network_to_study(context.params, default_depth=6)
    problem = problem_to_study(net, context.params)
    study = concentration_study(
        net, *problem, sizes=chosen, trials=trials, loss=_LOSSES[loss], seed=seed
    )
    try:
        needed = study.size_for(within, probability, relative=True).tolist()
    except OutsideTheory as error:
        needed = None
        warn(str(error))

    predicted = study.predicted.tolist()
    result: dict[str, Any] = {
        "sizes": study.sizes,
        "trials": trials,
        "loss": loss,
        "predicted": predicted,
        "mean_deviation": study.deviations.mean(1).tolist(),
        "within": within,
        "probability": probability,
        "size_needed": needed,
    }
    table = {"layer": range(1, net.depth + 1), "predicted": [f"{v:.2e}" for v in predicted]}
    for name, key, form, (value, error_bar) in (
        ("slope", "slope", "{:.2f} ± {:.2f}", study.slope),
        ("C", "empirical_C", "{:.2f} ± {:.2f}", study.constants.prefactor),
        ("c", "empirical_c", "{:.2e} ± {:.0e}", study.constants.rate),
    ):
        result |= {key: value.tolist(), f"{key}_error": error_bar.tolist()}
        table[name] = list(map(form.format, value.tolist(), error_bar.tolist()))
    if needed:
        table["N needed"] = [f"{size:,.0f}" for size in needed]
    title = f"{model or type(net).__name__}, {loss} loss, {trials} runs at each size"
    present(
        concentration_figure(study, title),
        plot,
        f"{title}: N = {', '.join(map(str, study.sizes))}",
        table,
        notes=[
            "slope: of the mean deviation against N, on log axes. The theory's rate is -0.5.",
            "C, c: an empirical fit of P(deviation >= e) = C exp(-c N e^2), not a proven bound.",
            needed
            and f"N needed: for {probability:.4g} of the runs to be within {100 * within:g}%.",
        ],
        json=result if json else None,
    )
