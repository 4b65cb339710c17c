"""``unrolled-vamp export``."""

from pathlib import Path
from typing import Annotated

import typer

from unrolled_vamp.cli import options
from unrolled_vamp.core.errors import InputError


def export(
    model: options.ModelArgument,
    out: Annotated[Path, typer.Option(help="The file to write: .pt2 or .onnx.")],
    matrix: Annotated[str | None, typer.Option(help="A, for a model that has none.")] = None,
    noise_variance: Annotated[
        float | None, typer.Option(help="The noise variance to fix, if not the model's.")
    ] = None,
    device: options.DeviceOption = "cpu",
) -> None:
    """Write a model as a program that torch or onnxruntime runs alone, for any batch size."""
    from unrolled_vamp.cli.problem import load_network
    from unrolled_vamp.deploy import export as programs
    from unrolled_vamp.io.arrays import read_matrix

    net = load_network(model, finds_noise=noise_variance is None)
    if net.operator is None and matrix is None:
        raise InputError(
            f"{model} has no operator of its own. Give --matrix, or in Python call "
            "unrolled_vamp.export(net, path, operator)."
        )
    operator = None if matrix is None else read_matrix(matrix)
    programs.export(net, out, operator, noise_variance, device=options.usable_device(device))
    print(f"Wrote {out}")
