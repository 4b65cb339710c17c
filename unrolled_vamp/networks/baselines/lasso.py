"""AMP and VAMP whose fixed point is the LASSO's solution for a given penalty."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_positive
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.layers.amp import AMPLayer, amp_step
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.solver import Solution
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.baselines.proximal import L1Proximal
from unrolled_vamp.networks.parts import MAX_DEPTH
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Operator, Problem

_TOLERATED_VIOLATION = 0.01


def violation(operator: Operator, y: Tensor, x: Tensor, penalty: float) -> Tensor:
    """The largest distance of an entry of Aᴴ(y − A x)/λ from the subgradient of |x|."""
    pull = operator.adjoint(y - operator(x)) / penalty
    distance = torch.where(x == 0, (pull.abs() - 1).relu(), (pull - x.sgn()).abs())
    return distance.flatten(-len(operator.input_shape)).amax(-1)


class _LassoSolver(Network):
    """A network that promises the LASSO's solution, and so warns when it has not got there."""

    penalty: float

    def warn(self, runs: Sequence[Solution]) -> None:
        distances = [violation(p.operator, p.y, s.estimate, self.penalty) for p, s, *_ in runs]
        unsolved = torch.cat([~(each.flatten() <= _TOLERATED_VIOLATION) for each in distances])
        if unsolved.any():
            warnings.warn(
                f"{int(unsolved.sum())} of {len(unsolved)} signals have not reached the LASSO's "
                f"solution in {self.depth} layers. Raise depth or the penalty.",
                stacklevel=5,
            )

    def error_estimate(self, run: Solution) -> None:
        return None  # Its variances are step sizes.

    def outside_theory(self, operator: Any = None) -> str:
        return "its variances are step sizes; theory.lasso_risk gives its limit"


@register
class LassoAMP(_LassoSolver):
    """Solves min ½‖y − A x‖² + λ‖x‖₁, with the ``penalty`` λ, by AMP (Montanari 2012).

    The threshold follows θ ← λ + θ ‖x‖₀/M. Like any AMP it needs a matrix with independent,
    zero-mean entries. It maps y, (*batch, M), to x̂, (*batch, N); ``theory.lasso_violation`` tells
    how far that is from the solution.

    >>> from unrolled_vamp import IIDGaussian, theory
    >>> net, y = LassoAMP(IIDGaussian(50, 100), penalty=1.0), torch.ones(50, dtype=torch.float64)
    >>> bool(theory.lasso_violation(net.operator, y, net(y), penalty=1.0) < 1e-6)
    True
    """

    solves = False

    def __init__(
        self, operator: Any, penalty: float, depth: int = 500, *, damping: float = 0.8
    ) -> None:
        super().__init__(operator)
        self.penalty = check_positive("penalty", penalty)
        self.damping = check_positive("damping", damping, high=1.0)
        layer = AMPLayer(L1Proximal(self.penalty), None, Tunable(self.damping))
        self.stack([layer] * check_count("depth", depth, high=MAX_DEPTH))

    def first_state(self, problem: Problem) -> State:
        operator = problem.operator
        step = operator.per_signal(amp_step(operator, problem.y))
        # The first threshold is one deviation of the first r − x above the least one.
        deviation = (problem.power * (operator.columns / operator.rows)).sqrt()
        return AMPLayer.start(problem, step, step + deviation / self.penalty)


@register
class LassoVAMP(_LassoSolver, VAMP):
    """Solves min ½‖y − A x‖² + λ‖x‖₁, with the ``penalty`` λ, by VAMP, for any matrix.

    The LMMSE stage takes σ² = 1 and the denoiser thresholds at λ t₁: it is ADMM that sets its own
    step sizes. Shapes are as for :class:`LassoAMP`.

    >>> LassoVAMP(torch.eye(2), penalty=1.0)(torch.tensor([0.5, 3.0]))
    tensor([0.0000, 2.0000])
    """

    def __init__(
        self, operator: Any, penalty: float, depth: int = 500, *, damping: float = 0.5
    ) -> None:
        self.penalty = check_positive("penalty", penalty)
        # An empty or a full support would leave a step size of zero or infinity.
        bounds = (1e-3, 0.99)
        proximal = L1Proximal(self.penalty)
        super().__init__(
            operator,
            proximal,
            1.0,
            depth,
            tied=True,
            damping=damping,
            divergence_bounds=bounds,
            balance=False,
        )

    def problem_for(
        self, y: Tensor, operator: Operator, noise_variance: TensorLike | None
    ) -> Problem:
        """The variances here are step sizes, whose scale is 1/s² whatever y and the noise are."""
        problem = super().problem_for(y, operator, None)
        operator, ones = problem.operator, torch.ones_like(problem.noise_variance)
        step = operator.per_signal(ones * operator.columns / operator.energy(problem.y))
        return problem._replace(noise_variance=ones, power=step)
