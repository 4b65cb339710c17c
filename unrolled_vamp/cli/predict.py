"""``unrolled-vamp predict``."""

import enum
from typing import Annotated, Any

import typer

from unrolled_vamp.cli import options
from unrolled_vamp.cli.console import print_json, print_table
from unrolled_vamp.core.errors import InputError


class Algorithm(enum.StrEnum):
    """The classical algorithms, each told the true prior."""

    vamp = "vamp"
    amp = "amp"


def predict(
    model: Annotated[
        str | None, typer.Argument(help="A checkpoint. Without one, the classical algorithm.")
    ] = None,
    algorithm: Annotated[
        Algorithm | None,
        typer.Option(case_sensitive=False, help="Without a model. [default: vamp]"),
    ] = None,
    depth: Annotated[int | None, typer.Option(help="Without a model. [default: 10]")] = None,
    matrix: Annotated[str | None, typer.Option(help="A file that holds A.")] = None,
    rows: Annotated[int | None, typer.Option(help="M of a random matrix. [default: 250]")] = None,
    columns: Annotated[int | None, typer.Option(help="Its N. [default: 500]")] = None,
    condition_number: Annotated[
        float | None, typer.Option(help="Its condition number. By default its entries are i.i.d.")
    ] = None,
    density: options.DensityOption = None,
    variance: options.VarianceOption = None,
    noise_variance: options.NoiseOption = None,
    plot: options.PlotOption = None,
    json: options.JsonOption = False,
    device: options.DeviceOption = "cpu",
) -> None:
    """Predict the error at each layer by state evolution, with no simulation.

    With no arguments: VAMP on the standard problem (density 0.1, variance 1, noise variance 2e-5).
    """
    import torch

    from unrolled_vamp.cli.plots import prediction_figure, save_figure
    from unrolled_vamp.cli.problem import true_noise_variance, true_prior
    from unrolled_vamp.core.tensors import as_tensor
    from unrolled_vamp.io.arrays import read_matrix
    from unrolled_vamp.io.checkpoint import load
    from unrolled_vamp.networks.amp import AMP
    from unrolled_vamp.networks.base import Network
    from unrolled_vamp.networks.vamp import VAMP
    from unrolled_vamp.operators.ensembles import Haar, IIDGaussian
    from unrolled_vamp.priors.bernoulli_gaussian import BernoulliGaussian
    from unrolled_vamp.theory.evaluation import decibels
    from unrolled_vamp.theory.evolution import state_evolution

    plot = options.plot_path(plot, "prediction")
    net: Network
    if model is None:
        assumed = BernoulliGaussian(_or(density, 0.1), _or(variance, 1.0))
        noise_variance, layers = _or(noise_variance, 2e-5), _or(depth, 10)
        if algorithm is Algorithm.amp:
            net = AMP(None, assumed, layers)
        else:
            net = VAMP(None, assumed, noise_variance, layers)
    elif (algorithm, depth) != (None, None):
        raise InputError("--algorithm and --depth do not apply to a model, which has its own.")
    else:
        net = load(model)
    net.to(options.usable_device(device))
    prior = true_prior(net, density, variance)
    if prior is None:
        raise InputError(f"{model} was not trained on a prior. Describe one with --density.")

    source: Any = net.operator
    is_random = (rows, columns, condition_number) != (None, None, None)
    if matrix is not None and is_random:
        raise InputError("Give --matrix, or --rows, --columns and --condition-number, not both.")
    if matrix is not None:
        source = as_tensor(read_matrix(matrix)).to(device)
    elif is_random or source is None:
        own = (250, 500) if source is None else (source.rows, source.columns)
        shape = _or(rows, own[0]), _or(columns, own[1])
        source = IIDGaussian(*shape) if condition_number is None else Haar(*shape, condition_number)
    with torch.no_grad():
        noise_variance = true_noise_variance(net, noise_variance)
        prediction = state_evolution(net, prior, noise_variance, source)

    nmse_db, mse = decibels(prediction.nmse).tolist(), prediction.mse.tolist()
    title = f"State evolution of {model or type(net).__name__}"
    save_figure(prediction_figure(nmse_db, title), plot)
    if json:
        print_json({"predicted_nmse_db": nmse_db, "mse": mse, "plot": str(plot)})
    else:
        layer_numbers = range(1, net.depth + 1)
        errors = [f"{value:.4e}" for value in mse]
        print_table({"layer": layer_numbers, "NMSE (dB)": nmse_db, "MSE": errors}, title)
        print(f"Wrote {plot}")


def _or(value: Any, default: Any) -> Any:
    return default if value is None else value
