"""What commands print. Users' text is never read as markup."""

import contextlib
import io
import json
import logging
import math
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table


def warn(message: str) -> None:
    """Print a warning on standard error, which leaves JSON output whole."""
    print(f"Warning: {message}", file=sys.stderr)


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Print warnings and the readers' notes in a line each, on streams of any encoding."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does already
    notes, readers = logging.StreamHandler(), logging.getLogger("unrolled_vamp")
    notes.setFormatter(logging.Formatter("Note: %(message)s"))
    level = readers.level
    readers.setLevel(logging.INFO)
    readers.addHandler(notes)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: warn(str(message))
            yield
    finally:
        readers.removeHandler(notes)
        readers.setLevel(level)


def print_table(columns: Mapping[str, Sequence[Any]], title: str | None = None) -> None:
    """Print columns of equal length under their names. Floats get two decimals."""
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for column in table.columns:
        column.justify = "right"
    for row in zip(*columns.values(), strict=True):
        table.add_row(*(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row))
    if title:
        print(title)
    Console(markup=False, highlight=False, emoji=False).print(table)


def print_json(result: Mapping[str, Any]) -> None:
    """Print strict JSON: a number that is not finite becomes null."""
    print(json.dumps(_finite(result), allow_nan=False))


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
