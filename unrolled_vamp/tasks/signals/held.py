"""The layers of WarmVAMP: an exact posterior mean, and VAMP iterations that refine it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2, matmul, to_double
from unrolled_vamp.core.values import FixedArray, Tunable
from unrolled_vamp.denoisers.vector_mixture import VectorMixture, posterior_shares
from unrolled_vamp.operators.base import Measurement
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.tasks.signals.convolutional import ConvDenoiser

_RELAXATION = 1.6  # The iteration is stable below 2.


class WarmState(NamedTuple):
    """An estimate, the denoiser's input that gave it, and the next denoiser's input r₁."""

    estimate: Tensor
    noisy: Message
    next_input: Tensor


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

    def forward(self, y: Tensor, noise_variance: Tensor) -> tuple[Tensor, Tensor]:
        """For y shaped (count, M): x̂, and Σ P(k | y) Sₖ⁻¹ (y − A μₖ), shaped as y."""
        modes, spread = self.modes.like(y), self.variances.like(y).unsqueeze(1) + noise_variance
        residuals = matmul(y - self.measured_means.like(y).unsqueeze(1), modes.conj())
        surprise = (abs2(residuals) / spread + spread.log()).sum(-1, keepdim=True)
        shares = posterior_shares(self.weights.like(y), surprise, residuals.is_complex())
        # One product over all components' modes, so that no (K, count, N) tensor is formed.
        scores = (shares * residuals / spread).transpose(0, 1).flatten(1)
        mean = matmul(shares.squeeze(-1).T, self.means.like(y))
        estimate = mean + matmul(scores, self.gains.like(y).flatten(0, 1))
        return estimate, matmul(scores, modes.mT.flatten(0, 1))


class PosteriorLayer(nn.Module):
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

    def forward(self, state: None, measurement: Measurement) -> WarmState:
        operator, y = measurement.operator, measurement.prepared
        assert isinstance(operator, Dense)
        noise, batch = measurement.noise_variance, y.shape[:-1]
        estimate, score = self.posterior(y.reshape(-1, y.shape[-1]), noise.reshape(-1, 1))
        t = self.variance.like(y)
        r = estimate + operator.synthesize(t * operator.singular_values.like(y) * score)
        estimate, r = (field.reshape(*batch, operator.columns) for field in (estimate, r))
        return WarmState(estimate, Message(r, t.expand(noise.shape), operator.groups), r)


class HeldLayer(nn.Module):
    """A damped VAMP iteration whose divergences are held near ½ and learned, not measured.

        x₁ = g(r₁, t₁);    r₂ = x₁ + c (x₁ − r₁);    x₂ = LMMSE(r₂, t₂);    r₁ ← r₁ + ρ (x₂ − x₁)

    c = α₁ / (1 − α₁) is the Onsager coefficient. At c = 1 this is relaxed ADMM, which stays stable
    where correlated signals make measured divergences run away. The estimate is x₁, moved to x₂
    along the directions that A measures well.
    """

    def __init__(self, denoiser: VectorMixture | ConvDenoiser, variance: float) -> None:
        super().__init__()
        self.denoiser = denoiser
        self.variance, self.linear_variance = Tunable(variance), Tunable(variance)
        self.onsager, self.relaxation = Tunable(1.0), Tunable(_RELAXATION)

    def forward(self, state: WarmState, measurement: Measurement) -> WarmState:
        operator, y, noise = measurement.operator, measurement.prepared, measurement.noise_variance
        r1, t2 = state.next_input, self.linear_variance.like(y).expand(noise.shape)
        noisy = Message(r1, self.variance.like(y).expand(noise.shape), operator.groups)
        x1 = self.denoiser.denoise(noisy)
        reflection = self.onsager.like(y) * (x1 - r1)
        gap = (
            reflection
            + operator.solve(Message(x1 + reflection, t2, operator.groups), y, noise).step
        )
        measured_gap = operator.solve(
            Message(-gap, t2, operator.groups), torch.zeros_like(y), noise
        ).step
        return WarmState(x1 + measured_gap, noisy, r1 + self.relaxation.like(y) * gap)
