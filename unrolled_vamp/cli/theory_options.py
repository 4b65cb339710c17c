"""Options that ``predict`` and ``concentration`` share."""

import enum
from typing import Annotated

import typer


class Algorithm(enum.StrEnum):
    """The classical algorithms, each told the true prior."""

    vamp = "vamp"
    amp = "amp"


Model = Annotated[
    str | None, typer.Argument(help="A checkpoint. Without one, the classical algorithm.")
]
AlgorithmOption = Annotated[
    Algorithm | None, typer.Option(case_sensitive=False, help="Without a model. [default: vamp]")
]
Damping = Annotated[
    float | None, typer.Option(help="Without a model: the weight of a new message. [default: 1]")
]
MatrixFile = Annotated[str | None, typer.Option(help="A file that holds A.")]
Rows = Annotated[int | None, typer.Option(help="M of a random matrix. [default: 250]")]
Columns = Annotated[int | None, typer.Option(help="Its N. [default: 500]")]
ConditionNumber = Annotated[
    float | None, typer.Option(help="Its condition number. By default its entries are i.i.d.")
]
