"""Options that several commands share."""

import enum
import itertools
import os
from pathlib import Path
from typing import Annotated

import typer

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.atomic import check_unused
from unrolled_vamp.io.layout import Layout


def _usable_device(name: str) -> str:
    """The name, if this machine has such a device and it computes in float64, as MPS does not."""
    import torch

    try:
        torch.zeros(1, dtype=torch.float64, device=name).cpu()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).splitlines()[0][:200].rstrip(".")
        raise InputError(f"--device {name} cannot be used: {reason}. Use --device cpu.") from None
    return name


def _variance(value: float | None) -> float | None:
    from unrolled_vamp.core.checks import check_number

    return None if value is None else check_number("--noise-variance", value, low=0)


def noise_option(text: str) -> typer.models.OptionInfo:
    """The option ``--noise-variance`` with this help. It refuses what is no variance."""
    return typer.Option(help=text, callback=_variance)


Device = Annotated[
    str, typer.Option(help="Where to compute: cpu, cuda, cuda:1, ...", callback=_usable_device)
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]
Seed = Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seed of every random draw.")]
Plot = Annotated[
    Path | None, typer.Option(help="The plot's file. By default a new one in this folder.")
]
SignalLayout = Annotated[
    Layout | None,
    typer.Option(help="Whether each signal is a row or a column, where the shape cannot tell."),
]
Model = Annotated[
    str,
    typer.Argument(
        help="A network's or a prior's file, a run's folder, or a shipped name such as lvamp."
    ),
]

# The true problem, where it differs from the one that the model was trained on.
Density = Annotated[
    float | None, typer.Option(help="The true share of non-zero entries, if not the model's.")
]
Variance = Annotated[
    float | None, typer.Option(help="The true variance of those entries, if not the model's.")
]
Noise = Annotated[float | None, noise_option("The true noise variance, if not the model's.")]

# What `predict` and `concentration` study.
OptionalModel = Annotated[
    str | None, typer.Argument(help="A checkpoint. Without one, the classical algorithm.")
]
AlgorithmName = enum.StrEnum("AlgorithmName", "vamp amp")
Algorithm = Annotated[
    AlgorithmName | None,
    typer.Option(case_sensitive=False, help="Without a model. [default: vamp]"),
]
Damping = Annotated[
    float | None, typer.Option(help="Without a model: the weight of a new message. [default: 1]")
]
Matrix = Annotated[str | None, typer.Option(help="A file that holds A.")]
Rows = Annotated[int | None, typer.Option(help="M of a random matrix. [default: 250]")]
Columns = Annotated[int | None, typer.Option(help="Its N. [default: 500]")]
ConditionNumber = Annotated[
    float | None, typer.Option(help="Its condition number. By default its entries are i.i.d.")
]


def plot_path(given: Path | None, stem: str) -> Path:
    """The given path if it is free, or else the first free one of stem.png, stem-2.png, ..."""
    names = (f"{stem}-{n}.png" if n > 1 else f"{stem}.png" for n in itertools.count(1))
    path = given or Path(next(itertools.filterfalse(os.path.lexists, names)))
    if path.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg", ".jpeg"):
        raise InputError(f"The plot {path} must end in .png, .pdf, .svg or .jpg.")
    return check_unused(path)
