"""Layers under an operator that is not linear, which offers its tangent at any picture."""

from torch import Tensor

from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.solver import Step
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.product import Product


def linearized(problem: Problem, x: Tensor) -> Problem:
    """The linear problem that holds near x. A linear problem is returned as it is."""
    operator = problem.operator
    if (tangent_at := getattr(operator.unweighted, "tangent", None)) is None:
        return problem
    tangent, offset = tangent_at(x)
    if isinstance(operator, Product):  # The problem has weights.
        tangent, offset = operator.outer @ tangent, operator.outer.product(offset)
    y = problem.y - offset
    return problem._replace(operator=tangent, y=y, prepared=tangent.prepare(y))


def on_tangent(layer: Step, state: State, problem: Problem) -> State:
    """One layer, on the problem as it is near the last denoiser's output."""
    return layer(state, linearized(problem, state.denoised))
