"""The ``unrolled-vamp`` program."""

import re
import sys
from collections.abc import Sequence

import typer

from unrolled_vamp.cli.commands.concentration import concentration
from unrolled_vamp.cli.commands.error_rate import error_rate
from unrolled_vamp.cli.commands.evaluate import evaluate
from unrolled_vamp.cli.commands.export import export
from unrolled_vamp.cli.commands.picture import picture
from unrolled_vamp.cli.commands.predict import predict
from unrolled_vamp.cli.commands.reconstruct import reconstruct
from unrolled_vamp.cli.commands.train import train, train_pictures
from unrolled_vamp.cli.console import reporting
from unrolled_vamp.core.errors import InputError

app = typer.Typer(
    help="Recover x from y = A x + w with AMP and VAMP, classical or learned.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    train,
    evaluate,
    reconstruct,
    predict,
    concentration,
    picture,
    train_pictures,
    error_rate,
    export,
):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. A mistake that the user can mend ends it with one message and status 1."""
    try:
        with reporting():
            app(arguments, prog_name="unrolled-vamp")
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        # Torch reports a failed allocation, and a rank that no longer answers, as a RuntimeError.
        if isinstance(error, MemoryError) or re.search("(allocate|out of) memory", str(error)):
            cause = "there is not enough memory for a problem of this size."
        elif re.search("(closed|reset) by peer|Broken pipe|monitoredBarrier", str(error)):
            cause = "another rank has stopped. To go on, run the command again with --resume."
        else:
            raise
        print(f"Error: {cause}", file=sys.stderr)
        sys.exit(1)
