"""The one loop over layers. Every network and every task configures it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar, cast

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Bounds
from unrolled_vamp.core.tensors import full_precision
from unrolled_vamp.layers.base import State
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.iterative import IterativeOperator
from unrolled_vamp.operators.workspace import WarmStart, with_workspace

Step = Callable[[State, Problem], State]
Tree = TypeVar("Tree")


class Solution(NamedTuple):
    """A run as it stands after some layer."""

    problem: Problem
    state: State
    earlier: tuple[Tensor, ...] = ()
    """The estimates of up to two layers before this one, the latest last."""
    iterations: Tensor | None = None
    """Under a stop, the number of layers that each signal ran."""
    converged: Tensor | None = None
    """Under a stop, whether it found each signal done, rather than out of layers or not finite."""


class Stop(Protocol):
    """Decides which signals are done. It is a named tuple, which holds its own state.

    The first axis of each of its tensors is the signal, so that finished signals can be dropped.
    """

    def update(
        self, before: State, after: State, problem: Problem, iteration: int
    ) -> tuple[Self, Tensor]:
        """Itself after this iteration, counted from 1, and which signals are done."""


class Readout(NamedTuple):
    """Forms the answer at the end: ``read(solution, states)`` returns the final solution."""

    read: Callable[[Solution, Sequence[State]], Solution]
    layers: Sequence[int] = ()
    """The layers, counted from 0, whose states ``read`` is given."""


class Blend(NamedTuple):
    """What a readout keeps in the state when it has blended the layers' answer with others.

    By convexity, the blend's squared error is at most ``kept`` times the layers' plus ``added``.
    """

    kept: Tensor
    """The share of the layers' answer, shaped (*batch, 1)."""
    added: Tensor
    """The sum of the other answers' variances, each times its share."""


def iterate(
    layers: Sequence[Step],
    problem: Problem,
    start: Callable[[Problem], State],
    stop: Stop | None = None,
    readout: Readout | None = None,
) -> Solution:
    """Run ``state = layer(state, problem)`` for each layer, from ``start(problem)``.

    With a ``stop``, y is shaped (count, ...) and the signals share one operator. Each signal then
    leaves the batch once it has converged or is no longer finite, and costs no more work.

    >>> from unrolled_vamp import VAMP, Gaussian
    >>> net = VAMP(torch.eye(2), Gaussian(), noise_variance=1.0)
    >>> class Still(NamedTuple):
    ...     def update(self, before, after, problem, iteration):
    ...         return self, (after.estimate - before.estimate).norm(dim=1) < 1e-5
    >>> problem = net.make_problem(torch.tensor([[2.0, 4.0], [0.0, 0.0]]))
    >>> solution = iterate(net.layers, problem, net.start, stop=Still())
    >>> solution.state.estimate[0], solution.iterations
    (tensor([1., 2.]), tensor([2, 1]))
    """
    for solution in each_layer(layers, problem, start, stop, readout):  # noqa: B007
        pass
    return solution


def each_layer(
    layers: Sequence[Step],
    problem: Problem,
    start: Callable[[Problem], State],
    stop: Stop | None = None,
    readout: Readout | None = None,
) -> Iterator[Solution]:
    """:func:`iterate`, yielding the solution after each layer. A layer runs only when asked for.

    Under a stop, each solution but the last holds only the signals that are still running.
    """
    if stop is not None and (problem.operator.batch_shape or (readout and readout.layers)):
        raise InputError("A stop needs one operator for all signals, and no readout of layers.")
    problem = problem._replace(guards=Bounds().variance_limits(problem.power))
    precision, kept = full_precision(problem.y), {}
    with precision:
        solution = Solution(problem, start(problem))
    batch = None if stop is None else _ShrinkingBatch(stop, problem)
    for index, layer in enumerate(layers):
        before, is_last = solution.state, index == len(layers) - 1
        earlier = (*solution.earlier[-1:], before.estimate.detach()) if index or batch else ()
        with precision:
            given = with_workspace(solution.problem, layers_left=len(layers) - 1 - index)
            state = before if before.is_exact else layer(before, given)
            solution = Solution(solution.problem, state, earlier)
            if batch is not None:
                solution, is_last = batch.drop_finished(solution, before, index + 1, is_last)
            if readout is not None and index in readout.layers:
                kept[index] = state
            if readout is not None and is_last:
                solution = readout.read(solution, [kept[index] for index in readout.layers])
        yield solution
        if is_last:
            return


class _ShrinkingBatch:
    """Sets finished signals aside, and puts all of them back in order at the end."""

    def __init__(self, stop: Stop, problem: Problem) -> None:
        self.stop, self.problem = stop, problem
        self.rows = torch.arange(len(problem.y), device=problem.y.device)
        self.finished: list[Any] = []

    def drop_finished(
        self, solution: Solution, before: State, iteration: int, is_last: bool
    ) -> tuple[Solution, bool]:
        """The running signals' solution and False, or, once all are done, the batch's and True."""
        problem, state = solution.problem, solution.state
        self.stop, converged = self.stop.update(before, state, problem, iteration)
        is_done = converged | ~state.estimate.flatten(1).sum(1).isfinite() | is_last
        if len(is_done) and not is_done.any():
            return solution, False
        done, going = is_done.nonzero().squeeze(1), (~is_done).nonzero().squeeze(1)
        warm_start = state.find(WarmStart)
        state, earlier = state.without(WarmStart), (solution.earlier[0], solution.earlier[-1])
        counts = torch.full_like(self.rows, iteration)
        self.finished.append(take((self.rows, state, earlier, counts, converged), done))
        if not len(going):
            rows, *fields = _join(self.finished)
            return Solution(self.problem, *take(tuple(fields), rows.argsort())), True
        # The signal is not the first axis of the probes, nor of a solve inside another operator.
        if warm_start is not None and isinstance(problem.operator, IterativeOperator):
            state = state.keeping(warm_start._replace(probes=None))
        self.rows, self.stop = take((self.rows, self.stop), going)
        return Solution(take(problem, going), *take((state, earlier[1:]), going)), False


def take(tree: Tree, rows: Tensor) -> Tree:
    """The given signals of a problem, or of each tensor in nested tuples. Scalars are shared."""
    whole: Any = tree
    if isinstance(whole, Problem) and (whole.y.ndim > 2 or not isinstance(whole.prepared, Tensor)):
        # Such an operator may have prepared y in a layout of its own.
        whole = _rebuilt(whole, [take(field, rows) for field in whole._replace(prepared=None)])
        return whole._replace(prepared=whole.operator.prepare(whole.y))
    if isinstance(whole, tuple):
        return _rebuilt(whole, [take(field, rows) for field in whole])
    return cast(Tree, whole[rows]) if isinstance(whole, Tensor) and whole.ndim else tree


def _join(trees: Sequence[Any]) -> Any:
    """The signals of several trees of one form, one after another."""
    first = trees[0]
    if isinstance(first, tuple):
        return _rebuilt(first, [_join(fields) for fields in zip(*trees, strict=True)])
    return torch.cat(list(trees)) if isinstance(first, Tensor) and first.ndim else first


def _rebuilt(like: tuple[Any, ...], fields: list[Any]) -> Any:
    return getattr(like, "_make", tuple)(fields)
