"""What commands print. Text from the user is never interpreted as markup."""

import contextlib
import io
import json
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table


def warn(message: str) -> None:
    """Print a warning on standard error, so that JSON on standard output stays valid."""
    print(f"Warning: {message}", file=sys.stderr)


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Print each warning and each of the library's log messages as one line.

    Characters that standard output cannot encode are escaped, as they are on standard error.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    notes, library = logging.StreamHandler(), logging.getLogger("unrolled_vamp")
    notes.setFormatter(logging.Formatter("Note: %(message)s"))
    with warnings.catch_warnings(), contextlib.ExitStack() as afterwards:
        afterwards.callback(library.setLevel, library.level)
        afterwards.callback(library.removeHandler, notes)
        library.setLevel(logging.INFO)
        library.addHandler(notes)
        warnings.showwarning = lambda message, *_: warn(str(message))
        yield


def print_table(columns: Mapping[str, Sequence[Any]], title: str | None = None) -> None:
    """Print columns of equal length under their names. Floats get two decimals."""
    headers = (Column(name, justify="right") for name in columns)
    table = Table(*headers, box=box.SIMPLE_HEAD, show_edge=False)
    for row in zip(*columns.values(), strict=True):
        table.add_row(*(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row))
    if title:
        print(title)
    Console(markup=False, highlight=False, emoji=False).print(table)


def print_json(result: Mapping[str, Any]) -> None:
    """Print strict JSON, in which NaN and the infinities become null."""
    print(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None)))


def print_reconstruction(
    lines: Sequence[Any], result: Mapping[str, Any], verdicts: Any, as_json: bool
) -> None:
    """Print the lines that are not None, or else ``result`` and the named verdicts as JSON."""
    from unrolled_vamp.evaluation.verdict import Verdict

    if as_json:
        names = [Verdict(code).name.lower() for code in verdicts.tolist()]
        print_json({**result, "unreliable": int(verdicts.count_nonzero()), "verdicts": names})
    else:
        print(*filter(None, lines), sep="\n")
