"""The proximal gradient baselines: ISTA, FISTA and LISTA."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_matrix_size, check_positive
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Groups, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.networks.base import Network, zero_signals
from unrolled_vamp.networks.baselines.proximal import (
    GradientLayer,
    GradientState,
    L1Proximal,
    LearnedGradient,
)
from unrolled_vamp.networks.parts import MAX_DEPTH
from unrolled_vamp.operators.base import Measurement, Operator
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

    def _layers(self) -> Iterator[GradientLayer]:
        return itertools.repeat(GradientLayer(L1Proximal(self.penalty)))

    def start(self, measurement: Measurement, message: Message | None = None) -> GradientState:
        if message is not None:
            raise InputError(f"{type(self).__name__} starts from x = 0. Only VAMP takes a start.")
        operator, power, x = measurement.operator, measurement.power, zero_signals(measurement)
        if operator is self.operator and self.step is not None:
            step = torch.full_like(power, self.step)
        else:
            step = operator.per_signal(gradient_step(operator)).to(power).expand(power.shape)
        return GradientState(x, Message(x, step, Groups(len(operator.input_shape))), x)


@register
class FISTA(ISTA):
    """ISTA with Nesterov's momentum (Beck and Teboulle 2009).

    Step k starts from x + (aₖ₋₁ − 1)/aₖ (x − x_previous), with aₖ = (1 + √(1 + 4 aₖ₋₁²))/2.

    >>> FISTA(torch.eye(2), penalty=1.0, depth=3)(torch.tensor([0.5, 3.0]))
    tensor([0.0000, 2.0000])
    """

    def _layers(self) -> Iterator[GradientLayer]:
        proximal, weight = L1Proximal(self.penalty), 1.0
        yield GradientLayer(proximal)
        while True:
            last, weight = weight, (1 + math.sqrt(1 + 4 * weight**2)) / 2
            yield GradientLayer(proximal, (last - 1) / weight)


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

    def _layers(self) -> Iterator[GradientLayer]:
        operator = self.operator
        if operator is None or operator.batch_shape or len(operator.input_shape) > 1:
            raise InputError("LISTA needs one fixed matrix that acts on vectors.")
        check_matrix_size(operator.columns, operator.columns)
        assert self.step is not None
        matrices = LearnedGradient(operator, self.step)
        while True:
            yield GradientLayer(L1Proximal(self.penalty), matrices=matrices)
