"""How far a network has got through its pieces of work, layer by layer."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import Progress

if TYPE_CHECKING:
    from unrolled_vamp.networks.base import Network

_SECONDS_BETWEEN_LINES = 5.0


@contextlib.contextmanager
def following(network: "Network", count: int) -> Iterator[Callable[[Iterable], Iterator]]:
    """Yield a function to pass the ``count`` pieces through, as the network works on each.

    Standard error gets a bar if it is a terminal, and otherwise a line now and then.
    """
    console = Console(stderr=True)
    done, calls, expected = 0, 0, network.depth
    printed = time.monotonic()

    def show(share: float) -> None:
        nonlocal printed
        bar.update(task, completed=share)
        is_due = time.monotonic() - printed > _SECONDS_BETWEEN_LINES or share in (0, 1)
        if bar.disable and is_due:
            printed = time.monotonic()
            print(f"Reconstructing: {round(100 * share, 1):g}%", file=sys.stderr, flush=True)

    def after_layer(*_: Any) -> None:
        nonlocal calls
        calls += 1
        show((done + min(calls / (expected + 1), 0.99)) / count)

    def each(pieces: Iterable) -> Iterator:
        nonlocal done, calls, expected
        show(0)
        for piece in pieces:
            yield piece
            done, calls, expected = done + 1, 0, calls
        show(1)

    with contextlib.ExitStack() as stack:
        bar = Progress(console=console, transient=True, disable=not console.is_terminal)
        task = stack.enter_context(bar).add_task("Reconstructing", total=1)
        for layer in (layer for name in network.stacks for layer in getattr(network, name)):
            stack.enter_context(layer.register_forward_hook(after_layer))
        yield each
