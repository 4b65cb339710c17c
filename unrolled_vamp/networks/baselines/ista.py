"""The proximal gradient baselines: ISTA, FISTA and LISTA."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_matrix_size, check_positive
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Groups
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.amp import AMPLayer
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.solver import Solution
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.baselines.proximal import (
    L1Proximal,
    LearnedGradient,
)
from unrolled_vamp.networks.error_estimate import ErrorEstimate
from unrolled_vamp.networks.parts import MAX_DEPTH
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.spectral import SpectralOperator


@torch.no_grad()
def gradient_step(operator: Operator) -> Tensor:
    """1/‖A‖₂², shaped (*batch_shape, 1), by power iteration unless the spectrum is known."""
    if isinstance(operator, SpectralOperator):
        return operator.singular_values.value.amax(-1, keepdim=True) ** -2
    shape, generator = (*operator.batch_shape, *operator.input_shape), torch.Generator()
    x = torch.randn(shape, dtype=torch.float64, generator=generator).to(operator.device)
    for _ in range(100):
        y = operator.product(x / Groups(len(operator.input_shape)).mean(abs2(x)).sqrt())
        x = operator.adjoint_product(y)
    return operator.columns / operator.sum_measurements(abs2(y))


@register
class ISTA(Network):
    """Iterative soft thresholding (Daubechies, Defrise and De Mol 2004) for the LASSO.

    Each of ``depth`` layers is x ← soft(x + η Aᴴ(y − A x), λ η), with η = 1/‖A‖₂² and the
    ``penalty`` λ of ½‖y − A x‖² + λ‖x‖₁. It maps y, (*batch, M), to x̂, (*batch, N).

    >>> ISTA(torch.eye(2), penalty=1.0, depth=1)(torch.tensor([0.5, 3.0]))
    tensor([0.0000, 2.0000])
    """

    solves = False

    def __init__(self, operator: Any, penalty: float, depth: int = 1000) -> None:
        super().__init__(operator)
        self.penalty = check_positive("penalty", penalty)
        self.step = None if self.operator is None else float(gradient_step(self.operator).min())
        self.stack(itertools.islice(self._layers(), check_count("depth", depth, high=MAX_DEPTH)))

    def _layers(self) -> Iterator[AMPLayer]:
        return itertools.repeat(AMPLayer(L1Proximal(self.penalty), None, corrected=False))

    def error_estimate(self, run: Solution) -> ErrorEstimate | None:
        """Its validation error, or more if the residual shows it (Bayati et al. 2013)."""
        problem, state = run.problem, run.state
        operator, x = problem.operator, state.estimate
        *_, validated_db = (self.recipe or {}).get("result", {}).get("nmse_db") or [None]
        if validated_db is None or operator is not self.operator or state.divergence is None:
            return None
        used = operator.signal_mean(state.divergence) * (operator.columns / operator.rows)
        misfit = operator.sum_measurements(abs2(problem.y - operator.product(x)))
        shown = misfit / operator.energy(x) / (1 - used).clamp_min(0.1).square()
        usual = operator.signal_mean(abs2(x)) * 10 ** (validated_db / 10)
        return ErrorEstimate(operator.per_signal(shown.maximum(usual)).expand(x.shape))

    def first_state(self, problem: Problem) -> State:
        operator, power = problem.operator, problem.power
        if operator is self.operator and self.step is not None:
            step = torch.full_like(power, self.step)
        else:
            step = operator.per_signal(gradient_step(operator)).to(power).expand(power.shape)
        return AMPLayer.start(problem, step, step)


@register
class FISTA(ISTA):
    """ISTA with Nesterov's momentum (Beck and Teboulle 2009).

    Step k starts from x + (aₖ₋₁ − 1)/aₖ (x − x_previous), with aₖ = (1 + √(1 + 4 aₖ₋₁²))/2.

    >>> FISTA(torch.eye(2), penalty=1.0, depth=3)(torch.tensor([0.5, 3.0]))
    tensor([0.0000, 2.0000])
    """

    def _layers(self) -> Iterator[AMPLayer]:
        proximal, weight = L1Proximal(self.penalty), 1.0
        while True:
            last, weight = weight, (1 + math.sqrt(1 + 4 * weight**2)) / 2
            yield AMPLayer(proximal, None, corrected=False, momentum=(last - 1) / weight)


@register
class LISTA(ISTA):
    """Learned ISTA (Gregor and LeCun 2010): x ← soft(S x + B y, θₖ).

    The layers share B and S, and each has its own threshold and its own factor on the gradient step
    within them. Untrained, it is :class:`ISTA`.

    >>> net = LISTA(torch.eye(2), penalty=1.0, depth=3)
    >>> sum(weight.numel() for weight in net.parameters() if weight.requires_grad)
    14
    """

    def __init__(self, operator: Any, penalty: float = 0.1, depth: int = 16) -> None:
        super().__init__(operator, penalty, depth)
        self.layers.requires_grad_()

    def _layers(self) -> Iterator[AMPLayer]:
        operator = self.operator
        if operator is None or operator.batch_shape or len(operator.input_shape) > 1:
            raise InputError("LISTA needs one fixed matrix that acts on vectors.")
        check_matrix_size(operator.columns, operator.columns)
        assert self.step is not None
        matrices = LearnedGradient(operator, self.step)
        while True:
            yield AMPLayer(L1Proximal(self.penalty), None, matrices=matrices, corrected=False)
