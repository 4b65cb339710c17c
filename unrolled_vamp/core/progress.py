"""A progress bar for long work."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def shown(items: Iterable[Item], label: str, total: int | None, is_long: bool) -> Iterable[Item]:
    """The items, with a bar that vanishes at the end, if the work is long and on a terminal."""
    if not (is_long and (console := Console(stderr=True)).is_terminal):
        return items
    return track(items, label, total, console=console, transient=True)
