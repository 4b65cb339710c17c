"""``unrolled-vamp export``."""

from pathlib import Path
from typing import Annotated

import typer

from unrolled_vamp.cli import options


def export(
    model: options.Model,
    out: Annotated[Path, typer.Option(help="The file to write: .pt2 or .onnx.")],
    matrix: Annotated[str | None, typer.Option(help="A, for a model that has none.")] = None,
    noise_variance: Annotated[
        float | None, options.noise_option("The noise variance to fix, if not the model's.")
    ] = None,
    device: options.Device = "cpu",
) -> None:
    """Write a model as a program that torch or onnxruntime runs alone, for any batch size."""
    from unrolled_vamp.cli.problem import load_network, operator_of
    from unrolled_vamp.deploy import export as programs

    net = load_network(model, finds_noise=noise_variance is None)
    operator = operator_of(net, model, matrix)
    programs.export(net, out, operator if matrix else None, noise_variance, device=device)
    print(f"Wrote {out}")
