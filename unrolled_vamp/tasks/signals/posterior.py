"""The exact posterior under a Gaussian mixture, for one matrix."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.tensors import abs2, matmul, to_double
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.denoisers.vector_mixture import posterior_shares

# The noise variances that are tried, as fractions of y's mean square: three in each decade.
_NOISE_FRACTIONS = [10 ** (step / 3) for step in range(-27, 1)]
# The prior on an unknown log σ² grows as this power of σ². Where y gives only an upper limit, the
# posterior's median is then a sixteenth of that limit.
_NOISE_PRIOR_EXPONENT = 0.25
# An estimate assumes this quantile of an unknown noise, since too little costs little, and too much
# smooths what was measured well. Chosen on spectra, heartbeats and simulated loads.
_CAUTIOUS_QUANTILE = 0.03
# The belief that a signal has its component's scale counts as this many measurements.
SCALE_PSEUDO_COUNT = 4


class FoundNoise(NamedTuple):
    """Three readings of the noise's posterior, which are far apart where y only bounds it."""

    cautious: Tensor
    """A low quantile, to estimate x with."""
    median: Tensor
    """The σ² to report."""
    mean: Tensor
    """The σ² for error bars."""


def noise_posterior(
    terms: Callable[[Tensor], tuple[Tensor, Tensor]],
    weights: Tensor,
    y: Tensor,
    measured: Tensor | int,
    half: float,
    least: Tensor,
) -> FoundNoise:
    """What the ``measured`` entries of each y show of σ² ≥ ``least``, under a mixture.

        d = y − A μₖ ~ N(0, c Sₖ),    Sₖ = A Cₖ Aᴴ + ρ I,    σ² = c ρ

    Each signal has its own factor c, so that one which varies more than the examples is not taken
    for a noisy one. Under an inverse gamma prior on c, y has Student's density. The estimate of x
    depends on ρ alone. ``terms(ρ)`` gives dᴴ Sₖ⁻¹ d and log det Sₖ, each (K, count, 1), and
    ``half`` is 1/2 for real numbers and 1 for complex ones.
    """
    fractions, count = least.new_tensor(_NOISE_FRACTIONS), measured + SCALE_PSEUDO_COUNT
    ratios = (fractions[:, None, None] * abs2(y).sum(-1, keepdim=True) / measured).fmax(least)
    evidences, noises = [], []
    for ratio in ratios:
        misfit, log_determinant = terms(ratio)
        factor = (misfit + SCALE_PSEUDO_COUNT) / count
        joint = weights.log()[:, None, None] - half * (log_determinant + count * factor.log())
        evidences.append(joint.logsumexp(0) + _NOISE_PRIOR_EXPONENT * ratio.log())
        noises.append(ratio * (joint.softmax(0) * factor).sum(0))
    shares, each = torch.stack(evidences).softmax(0), torch.stack(noises).maximum(least)
    low, middle = ((shares.cumsum(0) < q).sum(0, True) for q in (_CAUTIOUS_QUANTILE, 0.5))
    return FoundNoise(ratios.gather(0, low)[0], each.gather(0, middle)[0], (shares * each).sum(0))


class MeasuredMixture(nn.Module):
    """The exact E[x | y] under a Gaussian mixture, for one matrix and any noise variance.

        x̂ = Σ P(k | y) (μₖ + Cₖ Aᴴ Sₖ⁻¹ (y − A μₖ)),    Sₖ = A Cₖ Aᴴ + σ² I

    ``matrix`` is (M, N), ``means`` (K, N), and ``crosses`` holds Cₖ Aᴴ, shaped (K, N, M). In all
    methods y is (count, M) and a noise variance is (count, 1).

    Attributes:
        variances, modes: the eigenvalues (K, M) and eigenvectors (K, M, M) of each A Cₖ Aᴴ.
        gains: Cₖ Aᴴ times each of those eigenvectors, as rows: (K, M, N).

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
        # Smaller eigenvalues are rounding error, which must not be divided by when σ² is zero.
        self.variances = FixedArray(values.clamp_min(1e-14 * values.max()))
        self.modes, self.gains = FixedArray(vectors), FixedArray(matmul(crosses, vectors).mT)

    def e_step(self, y: Tensor, noise_variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """P(k | y), shaped (K, count, 1), then y − A μₖ and its variance in the modes of Sₖ."""
        variances = self.variances.like(y).unsqueeze(1) + noise_variance
        residuals = matmul(y - self.measured_means.like(y).unsqueeze(1), self.modes.like(y).conj())
        energy = (abs2(residuals) / variances + variances.log()).sum(-1, keepdim=True)
        shares = posterior_shares(self.weights.like(y), energy, residuals.is_complex())
        return shares, residuals, variances

    def forward(self, y: Tensor, noise_variance: Tensor) -> tuple[Tensor, Tensor]:
        """x̂, and the score Σ P(k | y) Sₖ⁻¹ (y − A μₖ), which is shaped as y."""
        shares, residuals, variances = self.e_step(y, noise_variance)
        # One product runs over all components' modes, so that no (K, count, N) tensor is formed.
        scores = (shares * residuals / variances).transpose(0, 1).flatten(1)
        mean = matmul(shares.squeeze(-1).T, self.means.like(y))
        estimate = mean + matmul(scores, self.gains.like(y).flatten(0, 1))
        return estimate, matmul(scores, self.modes.like(y).mT.flatten(0, 1))

    def find_noise(self, y: Tensor, scale: Tensor | float, least: Tensor) -> FoundNoise:
        """:func:`noise_posterior` for each y, with the covariances times ``scale``."""
        _, residuals, variances = self.e_step(y, y.real.new_zeros(()))
        squares = abs2(residuals)

        def terms(noise: Tensor) -> tuple[Tensor, Tensor]:
            total = scale * variances + noise
            return (squares / total).sum(-1, keepdim=True), total.log().sum(-1, keepdim=True)

        half = 1.0 if residuals.is_complex() else 0.5
        return noise_posterior(terms, self.weights.like(y), y, y.shape[-1], half, least)

    def variance(self, y: Tensor, noise_variance: Tensor, diagonals: Tensor) -> Tensor:
        """Var[x | y], shaped (count, N), given the ``diagonals`` (K, N) of the Cₖ.

        Each component's variance is adjusted to its residual, which may show a signal of another
        scale than the component's, or more noise than was assumed.
        """
        y, noise_variance = to_double(y), noise_variance.double()
        estimate, _ = self(y, noise_variance)
        total = torch.zeros_like(estimate.real)
        parts = self.means.like(y), self.gains.like(y), diagonals, *self.e_step(y, noise_variance)
        for mean, gains, diagonal, share, residual, variances in zip(*parts, strict=True):
            within = (diagonal - variances.reciprocal() @ abs2(gains)).relu()
            misfit = (abs2(residual) / variances).sum(-1, keepdim=True)
            scale = (misfit + SCALE_PSEUDO_COUNT) / (y.shape[-1] + SCALE_PSEUDO_COUNT)
            # Noise beyond what was assumed shows most in the weakest modes.
            weights = variances.pow(-2)
            excess = (weights * (abs2(residual) - variances)).sum(-1, True) / weights.sum(-1, True)
            within = torch.maximum(scale * within, within + excess * (weights @ abs2(gains)))
            total += share * (within + abs2(mean + matmul(residual / variances, gains) - estimate))
        return total
