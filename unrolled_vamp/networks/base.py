"""What all networks share: checking a call, and handing it to the solver."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_number
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import (
    TensorLike,
    as_tensor,
    full_precision,
    is_eager_on_cpu,
)
from unrolled_vamp.core.values import Offset, twin
from unrolled_vamp.layers.base import Layer, State
from unrolled_vamp.layers.solver import Readout, Solution, Step, each_layer, iterate
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.error_estimate import ErrorEstimate, denoiser_error
from unrolled_vamp.networks.health import has_settled, warn_of_failures
from unrolled_vamp.networks.problems import cache_sized_pieces, linear_problem
from unrolled_vamp.networks.trace import Trace, record
from unrolled_vamp.networks.weights import (
    capped_weights,
    check_weights,
    warn_if_per_measurement,
    whitened,
)
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.convert import as_operator, is_same_map
from unrolled_vamp.operators.sharded import assembled

_ABOUT_OWN_MATRIX = ("measurements", "result")  # These entries of a recipe hold for no other.


class Solver(NamedTuple):
    """How a network solves one problem: the arguments that it gives :func:`iterate`."""

    layers: Sequence[Any]
    start: Callable[[Problem], State]
    readout: Readout | None = None


class Network(nn.Module):
    """A stack of layers, each a step ``layer(state, problem) -> state``, and their operator.

    Subclasses call :meth:`stack` and define :meth:`first_state`. One that chooses its layers, its
    start or a readout for each problem also defines :meth:`solver_for`.
    """

    solves: bool = True
    """Whether the layers use the operator's LMMSE solve, and so need a noise variance."""
    is_complex: bool = False
    """Whether estimates are complex even for real A and y."""
    is_exact: bool = False
    """Whether its start is already the posterior mean."""
    activation_checkpointing: bool = False
    """Whether to recompute each layer in the backward pass instead of keeping its activations."""
    stacks: tuple[str, ...] = ("layers",)
    """The attributes that hold its layers. It may have one stack for each kind of operator."""
    recipe: dict[str, Any] | None = None
    """How the network was trained, if it was loaded from a checkpoint that says."""

    def __init__(self, matrix: Any, noise_variance: float | None = None) -> None:
        super().__init__()
        self.noise_variance = (
            None if noise_variance is None else check_number("noise_variance", noise_variance, 0)
        )
        self.operator = None if matrix is None else as_operator(matrix, self.solves)
        self.layers = nn.ModuleList()

    @property
    def depth(self) -> int:
        """The number of layers."""
        return len(self.layers)

    @property
    def denoiser(self) -> Denoiser:
        """The first layer's denoiser."""
        denoiser = next(iter(self.layers)).denoiser
        assert isinstance(denoiser, Denoiser)
        return denoiser

    def stack(self, layers: Iterable[nn.Module]) -> None:
        """Add layers, on the operator's device."""
        self.layers.extend(layers)
        if self.operator is not None:
            self.layers.to(self.operator.device)
            self.denoiser.check_shape(self.operator.input_shape)

    @property
    def likelihood(self) -> Likelihood | None:
        """The likelihood of the first layer that has one. None means Gaussian noise."""
        return next(
            filter(None, (getattr(layer, "likelihood", None) for layer in self.layers)), None
        )

    @property
    def has_learned_matrices(self) -> bool:
        """Whether its layers hold matrices with a column for each of its own measurements."""
        return any(isinstance(module, Offset) for module in self.modules())

    def aligned(self, estimate: Tensor, x: Tensor) -> Tensor:
        """Estimates of x (count, *shape), each with its sign or phase where y cannot tell that."""
        likelihood = self.likelihood
        return estimate if likelihood is None else likelihood.aligned(estimate, x, x.ndim - 1)

    def first_state(self, problem: Problem) -> State:
        """The network's own start."""
        raise NotImplementedError

    def solver_for(self, problem: Problem, message: Message | None = None) -> Solver:
        """The layers, start and readout for this problem. ``message`` is the user's own start."""
        if message is not None:
            raise InputError(f"{type(self).__name__} makes its own start. Only VAMP takes one.")
        return Solver(list(self.layers), self.first_state)

    def start(self, problem: Problem, message: Message | None = None) -> State:
        """The state before the first layer: its own, or one at a ``message`` for the denoiser."""
        return self.solver_for(problem, message).start(problem)

    def matrix_weights(self) -> Iterator[Tensor]:
        """The weights that, once trained, suit the network's own matrix and no other."""
        for module in self.modules():
            if getattr(module, "suits_one_matrix", False):
                yield from (*module.parameters(), *module.buffers())

    def untuned(self) -> Self:
        """The network without a readout that tunes it to one matrix. It shares all its weights.

        State evolution predicts this network, and the error bars of a tuned one start from its own.
        """
        is_tuned = getattr(getattr(self, "readout", None), "blends", False)
        return twin(self, readout=None) if is_tuned else self

    def outside_theory(self, operator: Any = None) -> str | None:
        """Why state evolution does not hold for it under this operator, if it does not."""
        for layer in self.layers:
            if not isinstance(layer, Layer):
                return f"it has layers of type {type(layer).__name__}"
            if reason := layer.outside_theory():
                return reason
        return None

    def error_estimate(self, run: Solution) -> ErrorEstimate | None:
        """What it expects of the last layer's error. None if it cannot know."""
        denoiser = self.layers[-1].denoiser
        assert isinstance(denoiser, Denoiser)
        return denoiser_error(denoiser, run)

    def forward(
        self,
        y: TensorLike,
        operator: Any = None,
        noise_variance: TensorLike | None = None,
        *,
        weights: TensorLike | None = None,
        start: Message | None = None,
    ) -> Tensor:
        """Estimate x, shaped (*batch, N), from y, shaped (*batch, M), in y's precision.

        ``operator`` and ``noise_variance`` (a number, or one per signal) replace the network's own
        for this call. ``weights`` broadcast against y: measurement i has the noise variance σ²/wᵢ,
        and is missing where wᵢ = 0. ``start`` is a message for the first denoiser, in place of the
        usual start.
        """
        uses_own_settings = all(each is None for each in (operator, noise_variance, weights, start))
        runs = []
        for piece in cache_sized_pieces(y, self.operator_for(None)) if uses_own_settings else [y]:
            problem = self.make_problem(piece, operator, noise_variance, weights=weights)
            run = self.run(problem, start)
            runs.append(run)
        estimate = run.state.estimate
        if len(runs) > 1:
            estimate = torch.cat([run.state.estimate for run in runs])
        may_read_values = is_eager_on_cpu(estimate) and not (
            self.training and estimate.requires_grad
        )
        if may_read_values and not all(map(has_settled, runs)):
            self.warn(runs)
        if isinstance(y, Tensor) and y.dtype in (torch.float16, torch.bfloat16):
            return estimate if estimate.is_complex() else estimate.to(y.dtype)
        return estimate

    @torch.no_grad()
    def warn(self, runs: Sequence[Solution]) -> None:
        """Warn if any signal in a call's runs diverged or oscillates."""
        warn_of_failures(type(self).__name__, runs, self.likelihood, self.is_complex)

    def estimates(
        self,
        y: TensorLike,
        operator: Any = None,
        noise_variance: TensorLike | None = None,
        *,
        weights: TensorLike | None = None,
    ) -> Iterator[Tensor]:
        """Each layer's estimate in turn. A layer runs only when its estimate is asked for."""
        for state in self.states(self.make_problem(y, operator, noise_variance, weights=weights)):
            yield state.estimate

    def trace(
        self,
        y: TensorLike,
        operator: Any = None,
        noise_variance: TensorLike | None = None,
        *,
        weights: TensorLike | None = None,
        start: Message | None = None,
    ) -> Trace:
        """Run as a call does, and keep every layer's estimate, message, variance and flags."""
        problem = self.make_problem(y, operator, noise_variance, weights=weights)
        layers, first, readout = self.solver_for(problem, start)
        runs = each_layer(self._steps(layers), problem, first, readout=readout)
        with full_precision(problem.y):
            return record(layers, runs, self.likelihood)

    def run(self, problem: Problem, start: Message | None = None) -> Solution:
        """The solution after the last layer."""
        layers, first, readout = self.solver_for(problem, start)
        return iterate(self._steps(layers), problem, first, readout=readout)

    def runs(self, problem: Problem, start: Message | None = None) -> Iterator[Solution]:
        """The solution after each layer."""
        layers, first, readout = self.solver_for(problem, start)
        return each_layer(self._steps(layers), problem, first, readout=readout)

    def states(self, problem: Problem, start: Message | None = None) -> Iterator[State]:
        """Each layer's state in turn."""
        return (run.state for run in self.runs(problem, start))

    def _steps(self, layers: Sequence[Step]) -> Sequence[Step]:
        """The layers, each recomputed in the backward pass under activation checkpointing."""
        if not (self.activation_checkpointing and torch.is_grad_enabled()):
            return layers
        checkpoint = torch.utils.checkpoint.checkpoint
        return [functools.partial(checkpoint, layer, use_reentrant=False) for layer in layers]

    def make_problem(
        self,
        y: TensorLike,
        operator: Any = None,
        noise_variance: TensorLike | None = None,
        *,
        weights: TensorLike | None = None,
    ) -> Problem:
        """Check one call's arguments and do the work that its layers share."""
        y, operator = self.checked(y, operator)
        y, weights, _ = assembled(operator, y, weights)
        warn_if_per_measurement(noise_variance, y, operator)
        if weights is None:
            return self.problem_for(y, operator, noise_variance)
        weights, is_learned = check_weights(weights, y).expand(y.shape), self.has_learned_matrices
        weights = capped_weights(weights, operator) if is_learned and not self.solves else weights
        y, operator = whitened(y, operator, weights, self.likelihood, keeps_rows=is_learned)
        return self.problem_for(y, self.adapt(operator), noise_variance)._replace(weights=weights)

    def checked(self, y: TensorLike, operator: Any) -> tuple[Tensor, Operator]:
        """A call's y and operator, on one device, or an error if their shapes disagree."""
        given, operator = operator, self.operator_for(operator)
        if not isinstance(y, Tensor):
            y = as_tensor(y, "y").to(next(self.parameters(), torch.empty(0)).device)
        if not isinstance(given, Operator | Tensor | None) and operator.device != y.device:
            operator = operator.to(y.device)  # An array that is no tensor follows y.
        return operator.check_measurements(y), operator

    def problem_for(
        self, y: Tensor, operator: Operator, noise_variance: TensorLike | None
    ) -> Problem:
        """The problem for a y and an operator that have been checked, and whitened if need be."""
        noise = self.noise_for(noise_variance)
        return linear_problem(y, operator, noise, self.is_complex, self.solves)

    def adapt(self, operator: Operator) -> Operator:
        """The form of an operator that suits the layers."""
        return operator

    def operator_for(self, given: Any) -> Operator:
        """The operator that a call uses: the given one, or else the network's own."""
        own = self.operator
        if given is None or given is own:
            if own is None:
                raise InputError("This network has no matrix of its own: call net(y, operator).")
            return own
        converted = as_operator(given, self.solves)
        operator = self.adapt(converted)
        if own is None:
            return operator
        is_fitted = any(weight.any() for weight in self.matrix_weights())
        # The network's own form of a matrix, such as a balanced one, is more than its array says.
        is_richer = converted is not given and type(converted) is not type(own)
        if (is_fitted or is_richer) and is_same_map(own, operator):
            return own
        if is_fitted:
            raise InputError(
                "This network's weights were fitted to its own matrix, and this is another matrix "
                "(or one that needs a gradient). Train a network for it, or one with A=None, which "
                "serves any matrix."
            )
        return operator

    def for_operator(self, operator: Any, noise_variance: float | None = None) -> Self:
        """A copy that has this operator, and this noise variance if given, as its own."""
        operator = self.operator_for(operator)
        fixed = copy.deepcopy(self, {id(self.operator): self.operator})
        fixed.operator = operator
        if self.recipe and operator is not self.operator:
            fixed.recipe = {k: v for k, v in self.recipe.items() if k not in _ABOUT_OWN_MATRIX}
        if noise_variance is not None:
            fixed.noise_variance = check_number("noise_variance", noise_variance, low=0)
        return fixed.to(operator.device)

    def noise_for(self, given: TensorLike | None) -> TensorLike:
        """The noise variance that a call uses: the given one, or else the network's own."""
        value = self.noise_variance if given is None else given
        if value is None and self.solves:
            raise InputError(
                "noise_variance is needed: give it to the network or to this call, 0 for no noise."
            )
        return 0.0 if value is None else value
