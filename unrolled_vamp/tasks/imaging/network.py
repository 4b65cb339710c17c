"""One network for pictures under any operator."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_flag
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, abs2, as_tensor, is_concrete
from unrolled_vamp.layers.base import State
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.claims import ErrorEstimate
from unrolled_vamp.networks.health import Run
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.transforms.fast import dct, inverse_dct
from unrolled_vamp.operators.transforms.fourier import MaskedFourier
from unrolled_vamp.tasks.imaging.error_map import ErrorMap
from unrolled_vamp.tasks.imaging.finishing import pixel_means, with_grain
from unrolled_vamp.tasks.imaging.layer import ImageLayer
from unrolled_vamp.tasks.imaging.mistakes import refuse_mistakes
from unrolled_vamp.tasks.imaging.noise import NoiseFinder
from unrolled_vamp.tasks.imaging.operators.coils import MultiCoil
from unrolled_vamp.tasks.imaging.operators.radon import Radon
from unrolled_vamp.tasks.imaging.profile import Profile, profile_of
from unrolled_vamp.tasks.imaging.realness import as_real, merged, shows_real_pictures
from unrolled_vamp.tasks.imaging.rules import Levelled, budgeted, schedule_adviser
from unrolled_vamp.tasks.imaging.start import Scene, smooth_start
from unrolled_vamp.tasks.imaging.unet import UNetDenoiser

_MAX_DEPTH = 1000


@register
class ImageNetwork(VAMP):
    """VAMP for pictures, which probes the operator and takes the form that is safe for it.

    An operator that mixes, such as a scrambled transform, gets plain VAMP. One that mixes within
    blocks gets a variance for each block, and damping. Masks, blurs and Fourier samples, on which
    plain VAMP collapses, get a :class:`Scheduled` rule. All share one denoiser. The network maps y,
    shaped (*batch, *operator.output_shape), to pictures (*batch, H, W).

    ``advised`` adds three small networks, which need training: they set the schedule, find the
    noise level where none is given, and give :func:`assess` its error map. The denoiser then also
    sees a complex picture without its smooth phase. Otherwise a noise variance that is not given is
    0, or what a blur shows. A saved network loads frozen: call ``requires_grad_()`` to train it.

    >>> from unrolled_vamp import Mask, WaveletShrinkage
    >>> picture, operator = torch.linspace(0, 1, 32).expand(32, 32), Mask(torch.eye(32) == 0)
    >>> estimate = ImageNetwork(None, WaveletShrinkage())(operator(picture), operator)
    >>> bool((estimate - picture).abs().mean() < 0.01)
    True
    """

    def __init__(
        self,
        operator: Any,
        denoiser: Denoiser | Callable[..., Tensor],
        noise_variance: float | None = None,
        depth: int = 12,
        *,
        likelihood: Likelihood | None = None,
        learn: bool = False,
        advised: bool = False,
    ) -> None:
        depth = check_count("depth", depth, high=_MAX_DEPTH)
        super().__init__(
            operator, denoiser, noise_variance, 1, likelihood=likelihood, balance=False
        )
        shared, likelihood = self.denoiser, self.likelihood
        del self.layers[0]
        self.advised = check_flag("advised", advised)
        advisers = (schedule_adviser(), NoiseFinder()) if advised else ()
        layers = [ImageLayer(shared, index, depth, likelihood, *advisers) for index in range(depth)]
        if advised:
            layers[-1].error_map = ErrorMap()
        self.stack(layers)
        self.layers.requires_grad_(check_flag("learn", learn))
        self.profile = None if self.operator is None else Profile(self.operator)

    def config(self) -> dict[str, Any]:
        names = ("operator", "denoiser", "noise_variance", "depth", "likelihood", "advised")
        return {name: getattr(self, name) for name in names}

    def for_operator(self, operator: Any, noise_variance: float | None = None) -> Self:
        """A copy with this operator as its own: probed once, and ready for export."""
        fixed = super().for_operator(operator, noise_variance)
        fixed.profile = Profile(fixed.operator_for(None))
        return fixed

    def _owns(self, operator: Operator) -> bool:
        if self.operator is not None and torch.compiler.is_exporting():
            return operator.groups is self.operator.groups  # Export hands out proxies of modules.
        return operator is self.operator

    def colour(
        self, y: TensorLike, operator: Any = None, noise_variance: float | None = None
    ) -> Tensor:
        """Recover (*batch, 3, H, W) pictures whose channels were each measured by the operator.

        A plain call recovers the channels one by one. This recovers brightness and two colour
        differences, which are far smoother.
        """
        operator = self.operator_for(operator)
        y = operator.check_measurements(as_tensor(y, "y"))
        axis = -1 - len(operator.output_shape)
        if y.ndim < -axis or y.shape[axis] != 3:
            raise InputError(f"y must end in {(3, *operator.output_shape)}, not {tuple(y.shape)}.")
        opponents = self(dct(y.movedim(axis, -1)).movedim(-1, axis), operator, noise_variance)
        axis = -1 - len(operator.input_shape)
        return inverse_dct(opponents.movedim(axis, -1)).movedim(-1, axis)

    def make_problem(
        self, y: TensorLike, operator: Any = None, noise_variance: TensorLike | None = None
    ) -> Problem:
        given = self.noise_variance if noise_variance is None else noise_variance
        problem = super().make_problem(y, operator, 0.0 if given is None else given)
        problem = problem._replace(noise_is_known=given is not None)
        if self.likelihood is None:
            refuse_mistakes(problem.operator, problem.y)
        is_real = self._real_pictures(problem)
        return as_real(problem) if is_real is not None and is_real.all() else problem

    def _real_pictures(self, problem: Problem) -> Tensor | None:
        """Which pictures are real though their operator does not say so, if y can show that."""
        operator = problem.operator
        may_be = isinstance(operator, MaskedFourier) and not operator.real
        if self._owns(operator) or not (may_be and is_concrete(problem.y)):
            return None
        return shows_real_pictures(problem)

    def start(self, problem: Problem, message: Message | None = None) -> State:
        if problem.operator.is_stand_in or (self.likelihood and self.likelihood.needs_start):
            return super().start(problem, message)
        own = self.profile if self._owns(problem.operator) else None
        profile = profile_of(problem.operator) if own is None else own
        if profile.mixes and not (profile.levels and self.likelihood):
            scene = Scene(profile, True, problem.noise_variance)
            state = super().start(problem, message)._replace(memory=scene)
            # From zero, blocks would spend two layers on finding their means.
            has_blocks = self.advised and not (problem.operator.groups.is_whole or self.likelihood)
            if state.message is None or not (profile.levels or has_blocks):
                return state
            return Levelled().remeasure(state, problem, level=True)
        if message is not None:
            raise InputError("Under this operator the network finds its own start. Leave it out.")
        if not profile.sees_mean and is_concrete(problem.y):
            warnings.warn(
                "The operator does not measure the picture's mean, so the estimate's is arbitrary. "
                "If this is a Fourier mask with DC in its centre, pass torch.fft.ifftshift(mask).",
                stacklevel=2,
            )
        return smooth_start(problem, profile, self.advised)

    def states(self, problem: Problem, start: Message | None = None) -> Iterator[State]:
        """Each layer's state. With a U-Net, the last estimate is the mean of the last third."""
        is_real = self._real_pictures(problem)
        if is_real is None or not is_real.any():
            return self._states(problem, start)
        # So that no picture depends on the rest of its batch, this runs as both kinds.
        both = zip(self._states(as_real(problem), start), self._states(problem, start), strict=True)
        return (merged(is_real, real, other, problem) for real, other in both)

    def _states(self, problem: Problem, start: Message | None) -> Iterator[State]:
        averaged = self.depth // 3 if isinstance(self.denoiser, UNetDenoiser) else 0
        operator, last = problem.operator, []
        # y = 0 sets no scale, so whatever a CNN made of it would be in arbitrary units.
        is_blank = operator.per_signal(operator.sum_measurements(abs2(problem.y)) == 0)
        for index, state in enumerate(super().states(problem, start)):
            if index >= self.depth - averaged:
                last.append(state.estimate)
            if len(last) == averaged > 1:
                mean = torch.stack(last).mean(0)
                if self.likelihood is None:
                    mean = _refitted(mean, state, problem, self.advised)
                state = state._replace(estimate=mean)
            if self.likelihood is None and not operator.is_stand_in:
                state = state._replace(estimate=state.estimate.masked_fill(is_blank, 0))
            yield state

    def claim(self, run: Run) -> ErrorEstimate | None:
        state = run.state
        if not self.advised or state.memory is None or self.likelihood is not None:
            return super().claim(run)
        last = self.layers[-1]
        assert isinstance(last, ImageLayer) and last.error_map is not None
        variance = last.error_map(run, last.denoiser.posterior(state.noisy).variance)
        return ErrorEstimate(variance, assumes_mixing=False, is_calibrated=True)


def _refitted(mean: Tensor, state: State, problem: Problem, advised: bool) -> Tensor:
    """The mean after an LMMSE step as large as the disagreement: without noise, it fits y."""
    operator, prepared = problem.operator, problem.prepared
    noise = state.noise_in(problem)
    variance = operator.groups.mean(abs2(state.estimate - mean)).detach() + 1e-8 * problem.power
    if advised and state.memory is not None and not state.memory.mixes:
        variance, prepared = variance + state.memory.settings.last_variance, budgeted(prepared)
    x = mean + operator.step(Message(mean, variance, operator.groups), prepared, noise)
    if advised and isinstance(operator, MultiCoil):
        return with_grain(x, operator, problem.y - operator.product(x), noise)
    return pixel_means(x, problem.y, noise) if advised and isinstance(operator, Radon) else x
