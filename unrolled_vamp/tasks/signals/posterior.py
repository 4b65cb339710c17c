"""The exact posterior under a Gaussian mixture, for one matrix."""

import torch
from torch import Tensor, nn

from unrolled_vamp.core.tensors import abs2, matmul, to_double
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.denoisers.vector_mixture import posterior_shares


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

    def explain(self, y: Tensor, noise_variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each component's share, and y − A μₖ with its variance in the eigenbasis of Sₖ."""
        spread = self.variances.like(y).unsqueeze(1) + noise_variance
        residuals = matmul(y - self.measured_means.like(y).unsqueeze(1), self.modes.like(y).conj())
        surprise = (abs2(residuals) / spread + spread.log()).sum(-1, keepdim=True)
        return (
            posterior_shares(self.weights.like(y), surprise, residuals.is_complex()),
            residuals,
            spread,
        )

    def likeliest_noise(self, y: Tensor, scale: Tensor, least: Tensor) -> Tensor:
        """The σ², (count, 1), that explains y best under the covariances times ``scale``.

        A y that cannot tell gets one well below the weakest mode, and none is below ``least``.
        """
        _, residuals, variances = self.explain(y, y.real.new_zeros(()))
        energies, half = abs2(residuals), 1.0 if residuals.is_complex() else 0.5
        power = abs2(y).mean(-1, keepdim=True)
        best, chosen = torch.full_like(power, -torch.inf), least
        for share in torch.logspace(-9, 0, 28).tolist():
            noise = (share * power).maximum(least)
            spread = scale * variances + noise
            surprise = (energies / spread + spread.log()).sum(-1, keepdim=True)
            evidence = (self.weights.like(y).log()[:, None, None] - half * surprise).logsumexp(0)
            # A slight preference for more noise picks the upper end of a range that fits alike.
            evidence = evidence + 0.25 * noise.log()
            best, chosen = best.maximum(evidence), torch.where(evidence > best, noise, chosen)
        return chosen

    def variance(self, y: Tensor, noise_variance: Tensor, diagonals: Tensor) -> Tensor:
        """Var[x | y], (count, N), for the ``diagonals`` of the Cₖ, at the scale that y shows."""
        y, noise_variance = to_double(y), noise_variance.double()
        estimate, _ = self(y, noise_variance)
        total = torch.zeros_like(estimate.real)
        parts = self.means.like(y), self.gains.like(y), diagonals, *self.explain(y, noise_variance)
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
        modes, (shares, residuals, spread) = self.modes.like(y), self.explain(y, noise_variance)
        # One product over all components' modes, so that no (K, count, N) tensor is formed.
        scores = (shares * residuals / spread).transpose(0, 1).flatten(1)
        mean = matmul(shares.squeeze(-1).T, self.means.like(y))
        estimate = mean + matmul(scores, self.gains.like(y).flatten(0, 1))
        return estimate, matmul(scores, modes.mT.flatten(0, 1))
