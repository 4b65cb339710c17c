"""``unrolled-vamp concentration``."""

import enum
from typing import Annotated, Any

import typer

from unrolled_vamp.cli import options, theory_options
from unrolled_vamp.cli.console import print_json, print_table, warn
from unrolled_vamp.core.errors import InputError, OutsideTheory


class LossName(enum.StrEnum):
    """Pseudo-Lipschitz losses φ(x̂, x), as the theorem asks."""

    squared = "squared"
    absolute = "absolute"
    product = "product"


_LOSSES = {
    LossName.squared: lambda estimate, x: (estimate - x).abs().square(),
    LossName.absolute: lambda estimate, x: (estimate - x).abs(),
    LossName.product: lambda estimate, x: (estimate.conj() * x).real,
}


def concentration(
    model: theory_options.Model = None,
    algorithm: theory_options.AlgorithmOption = None,
    depth: Annotated[int | None, typer.Option(help="Without a model. [default: 6]")] = None,
    damping: theory_options.Damping = None,
    matrix: theory_options.MatrixFile = None,
    rows: theory_options.Rows = None,
    columns: theory_options.Columns = None,
    condition_number: theory_options.ConditionNumber = None,
    density: options.DensityOption = None,
    variance: options.VarianceOption = None,
    noise_variance: options.NoiseOption = None,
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
    seed: options.SeedOption = 0,
    plot: options.PlotOption = None,
    json: options.JsonOption = False,
    device: options.DeviceOption = "cpu",
) -> None:
    """Measure how far single runs stray from state evolution as N grows.

    The runs use matrices of each size with the shape and spectrum of the given one. With no
    arguments: 6 layers of VAMP on the standard problem.
    """
    from unrolled_vamp.cli.plots import concentration_figure, save_figure
    from unrolled_vamp.cli.problem import Classical, setting
    from unrolled_vamp.core.checks import check_positive
    from unrolled_vamp.theory.concentration.deviations import check_probability
    from unrolled_vamp.theory.concentration.study import SIZES, TRIALS, concentration_study

    plot = options.plot_path(plot, "concentration")
    chosen, trials = (
        SIZES if sizes is None else _numbers(sizes),
        TRIALS if trials is None else trials,
    )
    check_positive("--within", within)
    check_probability(probability, trials * len(set(chosen)))
    classical, signal = Classical(algorithm, depth, damping), (density, variance, noise_variance)
    random = rows, columns, condition_number
    problem = setting(model, classical, signal, matrix, random, device, default_depth=6)
    study = concentration_study(
        *problem, sizes=chosen, trials=trials, loss=_LOSSES[loss], seed=seed
    )
    try:
        needed = study.size_for(within, probability, relative=True).tolist()
    except OutsideTheory as error:
        needed = None
        warn(str(error))

    title = f"{model or type(problem.net).__name__}, {loss} loss, {trials} runs at each size"
    save_figure(concentration_figure(study, title), plot)
    fitted = {"slope": study.slope, "C": study.constants.prefactor, "c": study.constants.rate}
    if json:
        result: dict[str, Any] = {"sizes": study.sizes, "trials": trials, "loss": loss}
        for name, (value, error_bar) in fitted.items():
            key = name if name == "slope" else f"empirical_{name}"
            result |= {key: value.tolist(), f"{key}_error": error_bar.tolist()}
        result |= {"predicted": study.predicted.tolist()}
        result |= {"mean_deviation": study.deviations.mean(1).tolist(), "within": within}
        print_json(result | {"probability": probability, "size_needed": needed, "plot": str(plot)})
        return
    table: dict[str, Any] = {"layer": range(1, len(study.predicted) + 1)}
    table["predicted"] = [f"{value:.2e}" for value in study.predicted.tolist()]
    for name, (value, error_bar) in fitted.items():
        form = "{:.2e} ± {:.0e}" if name == "c" else "{:.2f} ± {:.2f}"
        table[name] = list(map(form.format, value.tolist(), error_bar.tolist()))
    if needed is not None:
        table["N needed"] = [f"{size:,.0f}" for size in needed]
    print_table(table, f"{title}: N = {', '.join(map(str, study.sizes))}")
    print("slope: of the mean deviation against N, on log axes. The theory's rate is -0.5.")
    print("C, c: an empirical fit of P(deviation >= e) = C exp(-c N e^2), not a proven bound.")
    if needed is not None:
        print(f"N needed: for {probability:.4g} of the runs to be within {100 * within:g}%.")
    print(f"Wrote {plot}")


def _numbers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise InputError(
            f"--sizes must be whole numbers such as 1024,4096, not {text!r}."
        ) from None
