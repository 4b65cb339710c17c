"""WarmVAMP's parts: an exact posterior mean, and the rule by which VAMP refines it."""

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.tensors import to_double
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.layers.base import Layer, State
from unrolled_vamp.layers.onsager import Rule
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.tasks.signals.convolutional import ConvDenoiser
from unrolled_vamp.tasks.signals.posterior import MeasuredMixture

_RELAXATION = 1.6  # The iteration is stable below 2.


def rotated_matrix(operator: Dense) -> Tensor:
    """diag(s) Vᴴ: the matrix as Uᴴy sees it, with no rows beyond its rank."""
    return to_double(operator.singular_values.value.unsqueeze(-1) * operator.right.value)


class PosteriorLayer(Layer):
    """E[x | y] under ``prior``, and the message r₁ = x̂ + t Aᴴ S⁻¹ (y − A μ) for the next layer.

    For one Gaussian, that message is VAMP's fixed point: the Wiener filter maps it back to x̂.
    """

    def __init__(
        self,
        operator: Dense,
        prior: VectorMixture,
        denoiser: VectorMixture | ConvDenoiser,
        variance: float,
    ) -> None:
        super().__init__()
        matrix = rotated_matrix(operator).to(prior.weights.value.device)
        crosses = prior.covariances_times(matrix.mH)
        self.posterior = MeasuredMixture(matrix, prior.weights.value, prior.means.value, crosses)
        self.denoiser, self.variance = denoiser, Tunable(variance)

    def forward(self, state: State, problem: Problem) -> State:
        operator, y = problem.operator, problem.prepared
        assert isinstance(operator, Dense)
        noise, batch = problem.noise_variance, y.shape[:-1]
        estimate, score = self.posterior(y.reshape(-1, y.shape[-1]), noise.reshape(-1, 1))
        t = self.variance.like(y)
        r = estimate + operator.synthesize(t * operator.singular_values.like(y) * score)
        estimate, r = (field.reshape(*batch, operator.columns) for field in (estimate, r))
        return State(estimate, Message(r, t.expand(noise.shape), operator.groups), estimate)


class Held(Rule):
    """A damped Onsager rule whose divergences are held near ½ and learned, not measured.

        x₁ = g(r₁, t₁);    r₂ = x₁ + c (x₁ − r₁);    x₂ = LMMSE(r₂, t₂);    r₁ ← r₁ + ρ (x₂ − x₁)

    c = α₁ / (1 − α₁) is the Onsager coefficient. At c = 1 this is relaxed ADMM, which stays stable
    where correlated signals make measured divergences run away. The estimate is x₁, moved to x₂
    along the directions that A measures well.
    """

    measures = False

    def __init__(self, variance: float) -> None:
        super().__init__()
        self.variance, self.linear_variance = Tunable(variance), Tunable(variance)
        self.onsager, self.relaxation = Tunable(1.0), Tunable(_RELAXATION)

    def _told(self, r: Tensor, variance: Tunable, problem: Problem) -> Message:
        return Message(r, variance.like(r).expand(problem.power.shape), problem.operator.groups)

    def plan(self, state: State, problem: Problem) -> tuple[State, Problem]:
        if state.message is None:
            state = state._replace(noisy=self._told(state.noisy.value, self.variance, problem))
        return state, problem

    def to_denoiser(self, linear: Correction, state: State, problem: Problem) -> Message:
        assert state.message is not None
        gap = state.message.value + linear.step - state.denoised
        return self._told(state.noisy.value + state.memory * gap, self.variance, problem)

    def to_lmmse(
        self, new: State, old: State, linear: Correction | None, problem: Problem
    ) -> State:
        operator, _, y, noise, *_ = problem
        x = new.denoised
        reflection = self.onsager.like(y) * (x - new.noisy.value)
        message = self._told(x + reflection, self.linear_variance, problem)
        gap = reflection + operator.step(message, y, noise)
        measured_gap = operator.step(message._replace(value=-gap), torch.zeros_like(y), noise)
        return new._replace(
            estimate=x + measured_gap, message=message, memory=self.relaxation.like(y)
        )
