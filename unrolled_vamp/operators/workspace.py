"""What the layers tell an iterative operator's solves, and what those pass to the next layer."""

from typing import Any, NamedTuple

from torch import Tensor

from unrolled_vamp.operators.base import Problem


class WarmStart(NamedTuple):
    """The last solutions of conjugate gradients, from which the next layer's solves start."""

    step: Tensor | None = None
    probes: Tensor | None = None
    precision: Tensor | None = None
    """The 1/t₁ of each signal's last short solve, or 0 if its last solve was a full one."""


class Workspace(NamedTuple):
    """What an iterative operator prepares: y, and how its solves are to run."""

    y: Tensor
    solutions: dict[str, Tensor | None] | None = None
    """One layer's own copy of a :class:`WarmStart`, which that layer's solves update."""
    budget: int | None = None
    """The most steps of a solve, for layers that lose nothing if the next one finishes it."""
    layers_left: int = 0
    """How many layers follow this one, and so can make up for a short solve."""
    in_full: bool = False
    """Whether short solves are ruled out, however many layers are left."""
    extrinsic_step: Tensor | None = None
    """r₁ − r₂ from the solve that estimated σ². A solve at the same r₂ reuses it."""


def with_workspace(problem: Problem, **fields: Any) -> Problem:
    """The problem with these fields of its :class:`Workspace` replaced, if it has one."""
    if not isinstance(problem.prepared, Workspace):
        return problem
    return problem._replace(prepared=problem.prepared._replace(**fields))


def warm_started(problem: Problem, warm_start: WarmStart | None) -> Problem:
    """The problem whose solves begin at ``warm_start``, which itself stays as it is."""
    solutions = {} if warm_start is None else dict(zip(WarmStart._fields, warm_start, strict=True))
    return with_workspace(problem, solutions=solutions)


def solutions_in(problem: Problem) -> WarmStart | None:
    """Where the solves of a :func:`warm_started` problem have got to, if they are iterative."""
    solutions = problem.prepared.solutions if isinstance(problem.prepared, Workspace) else None
    return None if solutions is None else WarmStart(**solutions)
