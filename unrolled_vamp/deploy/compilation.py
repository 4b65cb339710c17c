"""Compiling a step when the job is large enough to repay it."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Step = TypeVar("Step", bound=Callable[..., Any])

BREAK_EVEN = 1e10
"""The signal entries times layers from which a step is compiled.

Compiling takes about 30 s, and saves about 3 ns for each entry in each layer.
"""


class _Compiled:
    """The compiled step, or the eager one from the moment compiling fails."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self.eager = self.current = step
        with contextlib.suppress(RuntimeError):  # On a Python that torch cannot compile for.
            self.current = torch.compile(step, dynamic=True)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        try:
            return self.current(*arguments, **options)
        except RuntimeError:  # This is all that a missing compiler and too old a GPU both raise.
            if self.current is self.eager:
                raise
        result = self.eager(*arguments, **options)  # If the step itself is at fault, this raises.
        self.current = self.eager
        return result


def compiled_if_repaid(step: Step, work: float) -> Step:
    """``step``, compiled if it will process ``work`` entries in all and that repays the wait."""
    # Under torch 2.11, a compiled function that returns a State gives an empty one.
    is_compiled = work >= BREAK_EVEN and torch.__version__ >= "2.13"
    return cast(Step, _Compiled(step)) if is_compiled else step
