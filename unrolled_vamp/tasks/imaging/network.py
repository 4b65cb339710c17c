"""One network for pictures under any operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_count, check_flag
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Bounds, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, abs2, full_precision, is_concrete
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.evaluation.assessment import assess
from unrolled_vamp.evaluation.result import Assessment
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.lmmse import LMMSEStage
from unrolled_vamp.layers.onsager import Onsager, Relaxation
from unrolled_vamp.layers.solver import Readout, Solution, Step
from unrolled_vamp.layers.splitting import Coefficients, Splitting
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.base import Solver
from unrolled_vamp.networks.error_estimate import ErrorEstimate
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.iterative import feasible
from unrolled_vamp.operators.workspace import WarmStart, warm_started, with_workspace
from unrolled_vamp.tasks.imaging.colour import in_rgb, opponent_colours, opponent_problem
from unrolled_vamp.tasks.imaging.error_map import ErrorMap
from unrolled_vamp.tasks.imaging.factored_error_map import FactoredErrorMap
from unrolled_vamp.tasks.imaging.input_checks import check_measurements
from unrolled_vamp.tasks.imaging.linearization import linearized, on_tangent
from unrolled_vamp.tasks.imaging.noise import PictureNoiseFinder, noise_network
from unrolled_vamp.tasks.imaging.noise_curve import found_weights, only_denoises
from unrolled_vamp.tasks.imaging.operator_features import OperatorFeatures, features_of
from unrolled_vamp.tasks.imaging.realness import as_real, merged, shows_real_pictures
from unrolled_vamp.tasks.imaging.rotated import layer_views
from unrolled_vamp.tasks.imaging.schedule import PictureSchedule, schedule_adviser
from unrolled_vamp.tasks.imaging.start import (
    ImageState,
    check_smooth_start,
    mixing_start,
    smooth_start,
)

_MAX_DEPTH = 1000
# A CNN's divergence can come near 1, where the Onsager step would divide by almost 0.
_BOUNDS = Bounds(divergence=(1e-4, 0.9))
_BLOCK_DAMPING = 0.8  # Blocks share one matrix, so their errors are not independent.
_REPEATS = 4  # How often each early layer runs for a picture that cannot be negative.


@register
class ImageNetwork(VAMP):
    """VAMP for pictures, which probes the operator and takes the form that is safe for it.

    It holds three stacks of :class:`VAMPLayer` on one denoiser. An operator mixes if its LMMSE
    stage turns any error into white noise, as a scrambled transform does. It gets VAMP with t₂ read
    off the residual (``layers``). One that mixes within blocks gets a variance for each block, and
    damping (``block_layers``). Masks, blurs and Fourier samples, on which plain VAMP collapses, get
    the :class:`Splitting` rule (``splitting_layers``). The network maps y,
    shaped (*batch, *operator.output_shape), to pictures (*batch, H, W).

    ``learned_schedule`` adds three small networks, which need training: they set the splitting's
    step sizes, find the noise level where none is given, and give :func:`assess` its error map. The
    denoiser then also sees a complex picture without its smooth phase. Without that option, a
    noise variance that is not given is 0, or what weak modes show. One that is given is never
    changed. A saved network loads frozen: call ``requires_grad_()`` to train it. Only older
    checkpoints set ``factored_error_map``.

    >>> from unrolled_vamp import Mask, WaveletShrinkage
    >>> picture, operator = torch.linspace(0, 1, 32).expand(32, 32), Mask(torch.eye(32) == 0)
    >>> estimate = ImageNetwork(None, WaveletShrinkage())(operator(picture), operator)
    >>> bool((estimate - picture).abs().mean() < 0.01)
    True
    """

    stacks = ("layers", "block_layers", "splitting_layers")

    def __init__(
        self,
        operator: Any,
        denoiser: Denoiser | Callable[..., Tensor],
        noise_variance: float | None = None,
        depth: int = 12,
        *,
        likelihood: Likelihood | None = None,
        learn: bool = False,
        learned_schedule: bool = False,
        factored_error_map: bool = False,
    ) -> None:
        depth = check_count("depth", depth, high=_MAX_DEPTH)
        super().__init__(
            operator, denoiser, noise_variance, 1, likelihood=likelihood, balance=False
        )
        self.learned_schedule = is_learned = check_flag("learned_schedule", learned_schedule)
        shared, likelihood = self.denoiser, self.likelihood
        adviser, weigh = (schedule_adviser(), noise_network()) if is_learned else (None, None)
        self.layers, self.block_layers, self.splitting_layers = (nn.ModuleList() for _ in range(3))
        for index in range(depth):
            view, block_view = layer_views(shared, index, is_learned)
            finder = None if weigh is None else PictureNoiseFinder(weigh, index)
            layer = functools.partial(VAMPLayer, likelihood=likelihood, noise_finder=finder)
            final = LMMSEStage(Tunable(1.0)) if index == depth - 1 else None
            rule = Onsager(None, _BOUNDS, measure_variance=True)
            self.layers.append(layer(view, LMMSEStage(Tunable(1.0)), rule, final=final))
            relaxation = Relaxation() if is_learned else None
            rule = Onsager(Tunable(_BLOCK_DAMPING), _BOUNDS, True, relaxation=relaxation)
            self.block_layers.append(layer(block_view, LMMSEStage(Tunable(1.0)), rule, final=final))
            splitting = Splitting(PictureSchedule(index, depth, adviser))
            self.splitting_layers.append(layer(view, rule=splitting))
        self.error_map = (
            (FactoredErrorMap if factored_error_map else ErrorMap)() if is_learned else None
        )
        for part in self.children():
            if part is not self.operator:
                part.requires_grad_(check_flag("learn", learn))
        self.features = None if self.operator is None else OperatorFeatures(self.operator)
        if self.operator is not None:
            self.to(self.operator.device)

    def config(self) -> dict[str, Any]:
        names = "operator", "denoiser", "noise_variance", "depth", "likelihood", "learned_schedule"
        older = {"factored_error_map": True} if isinstance(self.error_map, FactoredErrorMap) else {}
        return {name: getattr(self, name) for name in names} | older

    def for_operator(self, operator: Any, noise_variance: float | None = None) -> Self:
        """A copy with this operator as its own: probed once, and ready for export."""
        fixed = super().for_operator(operator, noise_variance)
        fixed.features = OperatorFeatures(fixed.operator_for(None))
        return fixed

    def with_denoiser(self, denoiser: Denoiser | Callable[..., Tensor]) -> Self:
        """A network with this denoiser, and with all else that this one has learned.

        So ``load("image").with_denoiser(module)`` has a trained schedule and finds the noise.
        """
        other = type(self)(**dict[str, Any](self.config(), denoiser=denoiser))
        weights = {key: w for key, w in self.state_dict().items() if ".denoiser." not in key}
        other.load_state_dict(weights, strict=False)
        return other.to(next(self.parameters()).device).train(self.training)

    def _owns(self, operator: Operator) -> bool:
        if self.operator is not None and torch.compiler.is_exporting():
            return operator.groups is self.operator.groups  # Export hands out proxies of modules.
        return operator is self.operator

    def colour(
        self,
        y: TensorLike,
        operator: Any = None,
        noise_variance: float | None = None,
        *,
        weights: TensorLike | None = None,
    ) -> Tensor:
        """Recover (*batch, 3, H, W) pictures whose channels were each measured by the operator.

        A plain call recovers the channels one by one. This recovers brightness and two colour
        differences, which are far smoother.
        """
        y, operator, noise, weights = self._in_opponent_colours(
            y, operator, noise_variance, weights
        )
        x = self(y, operator, noise, weights=weights)
        return opponent_colours(x, -1 - len(operator.input_shape), inverse=True)

    def assess_colour(
        self,
        y: TensorLike,
        operator: Any = None,
        noise_variance: float | None = None,
        *,
        weights: TensorLike | None = None,
    ) -> Assessment:
        """:meth:`colour` with its error map. A picture's verdict and noise are its brightness's."""
        y, operator, noise, weights = self._in_opponent_colours(
            y, operator, noise_variance, weights
        )
        return in_rgb(assess(self, y, operator, noise, weights=weights))

    def _in_opponent_colours(
        self, y: TensorLike, operator: Any, noise_variance: float | None, weights: TensorLike | None
    ) -> tuple[Tensor, Operator, TensorLike | None, Tensor | None]:
        """A colour call's checked arguments, for brightness and the two colour differences."""
        y, operator = self.checked(y, operator)
        finds = self._finds_weights(y, operator, noise_variance)
        y, noise, weights = opponent_problem(y, operator, noise_variance, weights, finds)
        return y, operator, noise, weights

    def _finds_weights(self, y: Tensor, operator: Operator, noise: TensorLike | None) -> bool:
        """Whether to look for shot noise. A network with an operator of its own reads no values."""
        is_unknown = noise is None and self.noise_variance is None and self.likelihood is None
        return is_unknown and not self._owns(operator) and only_denoises(operator, y)

    def make_problem(
        self,
        y: TensorLike,
        operator: Any = None,
        noise_variance: TensorLike | None = None,
        *,
        weights: TensorLike | None = None,
    ) -> Problem:
        problem = super().make_problem(y, operator, noise_variance, weights=weights)
        if weights is None and self._finds_weights(problem.y, problem.operator, noise_variance):
            weights, noise = found_weights(problem.y)
            if noise.any():  # Where some pictures' σ² is still unknown, the others' is a floor.
                problem = super().make_problem(y, operator, noise, weights=weights)
                return problem._replace(noise_is_known=bool(noise.all()))
        return problem

    def problem_for(
        self, y: Tensor, operator: Operator, noise_variance: TensorLike | None
    ) -> Problem:
        given = self.noise_variance if noise_variance is None else noise_variance
        problem = super().problem_for(y, operator, 0.0 if given is None else given)
        problem = problem._replace(noise_is_known=given is not None)
        if self.likelihood is None:
            check_measurements(problem.operator, problem.y)
        is_real = self._real_pictures(problem)
        return as_real(problem) if is_real is not None and is_real.all() else problem

    def _real_pictures(self, problem: Problem) -> Tensor | None:
        """Which pictures y shows to be real, under Fourier samples that allow complex ones.

        A network's own operator is taken as it is, since an exported program cannot branch on y.
        """
        operator = problem.operator
        may_be = operator.unweighted.samples_spectrum and not operator.real_signals
        if self._owns(operator) or not (may_be and is_concrete(problem.y)):
            return None
        return shows_real_pictures(problem)

    def solver_for(self, problem: Problem, message: Message | None = None) -> Solver:
        operator, likelihood = problem.operator, self.likelihood
        layers, start, _ = super().solver_for(problem, message)
        if not operator.groups.is_whole:
            layers = list(self.block_layers)
        if not (operator.is_stand_in or (likelihood and likelihood.needs_start)):
            with full_precision(problem.y):
                features = (self._owns(operator) and self.features) or features_of(operator)
            if features.mixes and not (features.has_strong_mean and likelihood):
                # From zero, blocks would spend two layers on finding their means.
                fits_means = self.learned_schedule and not (operator.groups.is_whole or likelihood)
                start = functools.partial(mixing_start, start, features, fits_means)
            else:
                check_smooth_start(features, problem, message)
                layers = list(self.splitting_layers)
                if operator.nonnegative:  # That bound fills in missing angles only slowly.
                    layers[:4] = [functools.partial(_repeated, layer) for layer in layers[:4]]
                start = functools.partial(smooth_start, features, self.learned_schedule)
        if hasattr(operator.unweighted, "tangent"):
            layers = [functools.partial(on_tangent, layer) for layer in layers]
        count = self.depth // 3 if getattr(self.denoiser, "for_pictures", False) else 0
        averaged = list(range(self.depth - count, self.depth))
        read = Readout(functools.partial(self._read, message), averaged)
        return Solver(layers[: self.depth], start, read)

    def _read(self, start: Message | None, solution: Solution, last: Sequence[State]) -> Solution:
        """The readout: the mean of the last third of the layers, whose errors partly cancel."""
        solution = solution._replace(problem=linearized(solution.problem, solution.state.denoised))
        problem, state, operator = solution.problem, solution.state, solution.problem.operator
        estimate, earlier = state.estimate, solution.earlier
        if len(last) > 1:
            estimate = torch.stack([each.estimate for each in last]).mean(0)
            if self.likelihood is None:
                estimate = _refitted(estimate, state, problem, self.learned_schedule)
        if self.likelihood is None and not operator.is_stand_in:
            # y = 0 sets no scale, so whatever a CNN made of it would be in arbitrary units.
            is_blank = operator.per_signal(operator.sum_measurements(abs2(problem.y)) == 0)
            estimate = feasible(operator, estimate).masked_fill(is_blank, 0)
            earlier = tuple(each.masked_fill(is_blank, 0) for each in earlier)
        solution = solution._replace(state=state._replace(estimate=estimate), earlier=earlier)
        is_real = self._real_pictures(problem)
        if is_real is None or not is_real.any():
            return solution
        # No picture may depend on the rest of its batch, so a mixed batch runs as both kinds.
        return merged(is_real, self.run(as_real(problem), start), solution)

    def error_estimate(self, run: Solution) -> ErrorEstimate | None:
        state, last = run.state, self.layers[-1].denoiser
        if self.error_map is None or state.find(ImageState) is None or self.likelihood is not None:
            return super().error_estimate(run)
        assert isinstance(last, Denoiser)
        variance = self.error_map(run, last.posterior(state.noisy).variance)
        return ErrorEstimate(variance, is_calibrated=True)


def _repeated(layer: Step, state: State, problem: Problem) -> State:
    for _ in range(_REPEATS):
        state = layer(state, problem)
    return state


def _refitted(mean: Tensor, state: State, problem: Problem, is_learned: bool) -> Tensor:
    """One LMMSE step from the layers' mean, with the variance ⟨|last estimate − mean|²⟩."""
    operator, noise, last = problem.operator, state.noise_in(problem), state.find(Coefficients)
    problem = warm_started(problem, state.find(WarmStart))
    variance = operator.groups.mean(abs2(state.estimate - mean)).detach() + 1e-8 * problem.power
    if is_learned and last is not None and last.final_variance is not None:
        variance = variance + last.final_variance
        problem = with_workspace(problem, budget=last.budget)
    return mean + operator.step(Message(mean, variance, operator.groups), problem.prepared, noise)
