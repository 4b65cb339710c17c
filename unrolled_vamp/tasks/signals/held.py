"""WarmVAMP's parts: an exact posterior mean, and the rule by which VAMP refines it."""

import torch
from torch import Tensor, nn

from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.tensors import abs2, matmul, to_double
from unrolled_vamp.core.values import FixedArray, Tunable
from unrolled_vamp.denoisers.vector_mixture import VectorMixture, posterior_shares
from unrolled_vamp.layers.base import Layer, State
from unrolled_vamp.layers.onsager import Rule
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.tasks.signals.convolutional import ConvDenoiser

_RELAXATION = 1.6  # The iteration is stable below 2.


def rotated_matrix(operator: Dense) -> Tensor:
    """diag(s) Vᴴ: the matrix as Uᴴy sees it, with no rows beyond its rank."""
    return to_double(operator.singular_values.value.unsqueeze(-1) * operator.right.value)


class MeasuredMixture(nn.Module):
    """The exact E[x | y] under a Gaussian mixture, for one matrix and any noise variance.

        x̂ = Σ P(k | y) (μₖ + Cₖ Aᴴ Sₖ⁻¹ (y − A μₖ)),    Sₖ = A Cₖ Aᴴ + σ² I

    ``matrix`` is (M, N), ``means`` (K, N), and ``crosses`` holds Cₖ Aᴴ, shaped (K, N, M).

    >>> one, matrix = torch.ones(1), torch.tensor([[1.0, 0.0]])
    >>> mixture = MeasuredMixture(matrix, one, torch.zeros(1, 2), torch.ones(1, 2, 1))
    >>> mixture(torch.tensor([[4.0]]), one)[0]
    tensor([[2., 2.]])
    """

    def __init__(self, matrix: Tensor, weights: Tensor, means: Tensor, crosses: Tensor) -> None:
        super().__init__()
        values, vectors = torch.linalg.eigh(matmul(matrix, crosses))
        self.weights, self.means = FixedArray(weights), FixedArray(means)
        self.measured_means = FixedArray(matmul(means, matrix.T))
        # Smaller eigenvalues are rounding error, by which zero noise would let us divide.
        self.variances = FixedArray(values.clamp_min(1e-14 * values.max()))
        self.modes, self.gains = FixedArray(vectors), FixedArray(matmul(crosses, vectors).mT)

    def _weigh(self, y: Tensor, noise_variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each component's share, and y − A μₖ with its variance in the eigenbasis of Sₖ."""
        spread = self.variances.like(y).unsqueeze(1) + noise_variance
        residuals = matmul(y - self.measured_means.like(y).unsqueeze(1), self.modes.like(y).conj())
        surprise = (abs2(residuals) / spread + spread.log()).sum(-1, keepdim=True)
        return (
            posterior_shares(self.weights.like(y), surprise, residuals.is_complex()),
            residuals,
            spread,
        )

    def variance(self, y: Tensor, noise_variance: Tensor, diagonals: Tensor) -> Tensor:
        """Var[x | y], (count, N), for the ``diagonals`` of the Cₖ, at the scale that y shows."""
        y, noise_variance = to_double(y), noise_variance.double()
        estimate, _ = self(y, noise_variance)
        total = torch.zeros_like(estimate.real)
        parts = self.means.like(y), self.gains.like(y), diagonals, *self._weigh(y, noise_variance)
        for mean, gains, diagonal, share, residual, spread in zip(*parts, strict=True):
            own = (diagonal - spread.reciprocal() @ abs2(gains)).relu()
            scale = ((abs2(residual) / spread).sum(-1, keepdim=True) + 4) / (y.shape[-1] + 4)
            # Noise beyond what was assumed shows most in the weakest modes.
            weights = spread.pow(-2)
            excess = (weights * (abs2(residual) - spread)).sum(-1, True) / weights.sum(-1, True)
            own = torch.maximum(scale * own, own + excess * (weights @ abs2(gains)))
            total += share * (own + abs2(mean + matmul(residual / spread, gains) - estimate))
        return total

    def forward(self, y: Tensor, noise_variance: Tensor) -> tuple[Tensor, Tensor]:
        """For y shaped (count, M): x̂, and Σ P(k | y) Sₖ⁻¹ (y − A μₖ), shaped as y."""
        modes, (shares, residuals, spread) = self.modes.like(y), self._weigh(y, noise_variance)
        # One product over all components' modes, so that no (K, count, N) tensor is formed.
        scores = (shares * residuals / spread).transpose(0, 1).flatten(1)
        mean = matmul(shares.squeeze(-1).T, self.means.like(y))
        estimate = mean + matmul(scores, self.gains.like(y).flatten(0, 1))
        return estimate, matmul(scores, modes.mT.flatten(0, 1))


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
