"""One iteration for pictures, in the form that the operator allows."""

from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Bounds
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.layers.base import Layer, State
from unrolled_vamp.layers.lmmse import LMMSEStage
from unrolled_vamp.layers.onsager import Measured
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.tasks.imaging.scheduled import Scheduled
from unrolled_vamp.tasks.imaging.turned import Turned
from unrolled_vamp.tasks.imaging.unet import UNetDenoiser

_BOUNDS = Bounds(divergence=(1e-4, 0.9))


class ImageLayer(Layer):
    """Three :class:`VAMPLayer` s on one denoiser, of which the operator picks one.

    ``mixing`` is undamped. ``grouped`` is damped, for operators with a variance for each block:
    their blocks share one matrix, so their errors are not independent. ``scheduled`` is for
    operators that do not mix.
    """

    def __init__(
        self, denoiser: Denoiser, index: int, depth: int, likelihood: Likelihood | None
    ) -> None:
        super().__init__()
        if index and isinstance(denoiser, UNetDenoiser):
            denoiser = Turned(denoiser, index)
        self.denoiser, self.likelihood, is_last = denoiser, likelihood, index == depth - 1
        final = LMMSEStage(Tunable(1.0)) if is_last else None
        self.mixing, self.grouped = (
            VAMPLayer(
                denoiser,
                LMMSEStage(Tunable(1.0)),
                Measured(damping, _BOUNDS, True),
                likelihood=likelihood,
                final=final,
            )
            for damping in (None, Tunable(0.8))
        )
        rule = Scheduled(index / max(depth - 1, 1), is_last)
        self.scheduled = VAMPLayer(denoiser, rule=rule, likelihood=likelihood)

    def _form(self, state: State, problem: Problem) -> VAMPLayer:
        if state.memory is not None:
            return self.scheduled
        return self.mixing if problem.operator.groups.is_whole else self.grouped

    def forward(self, state: State, problem: Problem) -> State:
        return self._form(state, problem)(state, problem)

    def clipped(self, state: State, problem: Problem) -> Tensor:
        return self._form(state, problem).clipped(state, problem)

    def outside_theory(self) -> None:
        return None
