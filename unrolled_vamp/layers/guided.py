"""A denoiser that knows enough of its signals to choose the parts of its network."""

from typing import Any

from torch import Tensor, nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Bounds
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.onsager import Rule
from unrolled_vamp.operators.base import Operator, Problem


class Start(nn.Module):
    """A start that was worked out for one operator."""

    mixes: bool = True
    """Whether the operator mixes as a random one does, so that the layers' variances are true."""

    def forward(self, problem: Problem, finds_noise: bool) -> State:
        """The state before the first layer, for y = A x + Gaussian noise."""
        raise NotImplementedError

    def variance(self, state: State, problem: Problem) -> Tensor:
        """Each entry's posterior variance, where the start is exact."""
        raise NotImplementedError


class Guided(Denoiser):
    """``VAMP`` asks it for its depth, damping, rule and start, and for side information."""

    depth: int
    damping: float
    is_exact: bool
    """Whether its start is the posterior mean under Gaussian noise, to which no layer can add."""
    has_start: bool

    def adapt(self, operator: Operator) -> Operator:
        """The form of an operator that suits its signals."""
        raise NotImplementedError

    def rule(self, damping: Tunable | None, bounds: Bounds, measure_variance: bool) -> Rule:
        """The Onsager rule of one layer."""
        raise NotImplementedError

    def side(self, problem: Problem) -> Any:
        """What it is to be told of each signal."""
        raise NotImplementedError

    def start(self, operator: Operator) -> Start:
        """Its start under this operator, if it ``has_start``."""
        raise NotImplementedError

    def limit_start(
        self, problem: Problem, x: Tensor, gaussian: Tensor, noise_variance: float
    ) -> State:
        """That start on state evolution's stand-in, from the true x and σ² and unit noise."""
        raise NotImplementedError
