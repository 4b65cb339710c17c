"""Compiling a step when the job is large enough to repay it."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Step = TypeVar("Step", bound=Callable[..., Any])

BREAK_EVEN = 1e10
"""Entries times layers. Compiling takes about 30 s and saves about 3 ns on each."""


class _Compiled:
    """The compiled step, or the eager one from the moment compiling fails."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self.eager = step
        self.current = torch.compile(step, dynamic=True)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        try:
            return self.current(*arguments, **options)
        except torch._dynamo.exc.BackendCompilerFailed:  # No C++ compiler, as a rule.
            self.current = self.eager
            return self.eager(*arguments, **options)


def compiled_if_repaid(step: Step, work: float) -> Step:
    """``step``, compiled if it will process ``work`` entries in all and that repays the wait."""
    return cast(Step, _Compiled(step)) if work >= BREAK_EVEN else step
