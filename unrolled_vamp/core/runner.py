"""How the independent pieces of a long computation are run."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Runner:
    """Runs pieces of work one after another. The command line's ``Job`` shares and stores them.

    A result holds only tensors, numbers and plain containers, so that it can be stored.

    >>> list(Runner().map(abs, [-1, 2]))
    [1, 2]
    """

    done = 0
    """How many pieces came before the one that is running."""

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """``work(item)`` for each item, in order."""
        for item in items:
            yield work(item)
            self.done += 1

    def finish(self) -> None:
        """Say that no more pieces follow. Of several processes, only the first goes on."""
