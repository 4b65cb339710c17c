"""One iteration for pictures, in the form that the operator allows."""

import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Bounds
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.layers.base import Layer, State
from unrolled_vamp.layers.lmmse import LMMSEStage
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.tasks.imaging.error_map import ErrorMap
from unrolled_vamp.tasks.imaging.noise import NoiseFinder
from unrolled_vamp.tasks.imaging.perceptron import Perceptron
from unrolled_vamp.tasks.imaging.rules import Levelled, Relaxed, Scheduled
from unrolled_vamp.tasks.imaging.turned import Paired, Turned
from unrolled_vamp.tasks.imaging.unet import UNetDenoiser

_BOUNDS = Bounds(divergence=(1e-4, 0.9))


class ImageLayer(Layer):
    """Three :class:`VAMPLayer` s on one denoiser, of which the operator picks one.

    ``mixing`` is undamped. ``grouped`` is damped, for operators with a variance for each block:
    their blocks share one matrix, so their errors are not independent. ``scheduled`` is for
    operators that do not mix. With a ``noise_finder``, every second layer first finds the noise
    level anew, unless it is known.
    """

    def __init__(
        self,
        denoiser: Denoiser,
        index: int,
        depth: int,
        likelihood: Likelihood | None,
        adviser: Perceptron | None = None,
        noise_finder: NoiseFinder | None = None,
    ) -> None:
        super().__init__()
        paired = None
        if isinstance(denoiser, UNetDenoiser):
            if adviser is not None and denoiser.variance_output:
                paired = Paired(denoiser, index)
            denoiser = Turned(denoiser, index) if index else denoiser
        self.denoiser, self.likelihood, is_last = denoiser, likelihood, index == depth - 1
        self.index, self.noise_finder = index, noise_finder
        self.error_map: ErrorMap | None = None
        final = LMMSEStage(Tunable(1.0)) if is_last else None
        for_blocks = Levelled if adviser is None else Relaxed
        self.mixing, self.grouped = (
            VAMPLayer(g, LMMSEStage(Tunable(1.0)), rule, likelihood=likelihood, final=final)
            for g, rule in (
                (denoiser, Levelled(None, _BOUNDS, True)),
                (paired or denoiser, for_blocks(Tunable(0.8), _BOUNDS, True)),
            )
        )
        rule = Scheduled(index / max(depth - 1, 1), is_last, adviser)
        self.scheduled = VAMPLayer(denoiser, rule=rule, likelihood=likelihood)

    def _form(self, state: State, problem: Problem) -> VAMPLayer:
        if state.memory is not None and not state.memory.mixes:
            return self.scheduled
        return self.mixing if problem.operator.groups.is_whole else self.grouped

    def finds_noise(self, state: State, problem: Problem) -> bool:
        """Whether it finds the noise level from this state."""
        if self.noise_finder is None or problem.noise_is_known or state.memory is None:
            return False
        # Ample weak modes tell nearly the same at every layer, and each look costs a solve.
        return self.index % 6 == 3 if state.memory.profile.is_ample else self.index % 2 == 1

    def forward(self, state: State, problem: Problem) -> State:
        form = self._form(state, problem)
        if self.noise_finder is not None and self.finds_noise(state, problem):
            with torch.no_grad():
                noise = self.noise_finder(state, problem)
            state = state._replace(noise_variance=noise)
            if isinstance(form.rule, Levelled):
                state = form.rule.remeasure(state, problem._replace(noise_variance=noise))
        return form(state, problem)

    def clipped(self, state: State, problem: Problem) -> Tensor:
        return self._form(state, problem).clipped(state, problem)

    def outside_theory(self) -> None:
        return None
