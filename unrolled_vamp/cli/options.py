"""Options that several commands share."""

import itertools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.atomic import check_unused
from unrolled_vamp.io.layout import Layout

if TYPE_CHECKING:
    import torch


LayoutOption = Annotated[
    Layout | None,
    typer.Option(help="Whether each signal is a row or a column, where the shape cannot tell."),
]
DeviceOption = Annotated[str, typer.Option(help="Where to compute: cpu, cuda, cuda:1, ...")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]
SeedOption = Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seed of every random draw.")]
PlotOption = Annotated[
    Path | None, typer.Option(help="The plot's file. By default a new one in this folder.")
]
DensityOption = Annotated[
    float | None, typer.Option(help="The true share of non-zero entries, if not the model's.")
]
VarianceOption = Annotated[
    float | None, typer.Option(help="The true variance of those entries, if not the model's.")
]
NoiseOption = Annotated[
    float | None, typer.Option(help="The true noise variance, if not the model's.")
]
ModelArgument = Annotated[
    str,
    typer.Argument(
        help="A network's or a prior's file, a run's folder, or a shipped name such as lvamp."
    ),
]


def usable_device(name: str) -> "torch.device":
    """The device of this name, if this machine has it."""
    import torch

    try:
        torch.zeros(1, device=name).cpu()
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0][:200]
        raise InputError(f"--device {name} cannot be used: {reason}") from None
    try:
        torch.zeros(1, dtype=torch.float64, device=name)
    except (TypeError, RuntimeError):  # as on Apple's MPS
        raise InputError(
            f"--device {name} cannot be used: it holds no float64. Use --device cpu."
        ) from None
    return torch.device(name)


def plot_path(given: Path | None, stem: str) -> Path:
    """The given path if it is free, or else the first free one of stem.png, stem-2.png, ..."""
    if given is None:
        names = (f"{stem}-{n}.png" if n > 1 else f"{stem}.png" for n in itertools.count(1))
        given = Path(next(itertools.filterfalse(os.path.lexists, names)))
    if given.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg", ".jpeg"):
        raise InputError(f"The plot {given} must end in .png, .pdf, .svg or .jpg.")
    return check_unused(given)
