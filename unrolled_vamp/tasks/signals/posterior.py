"""The exact posterior under a Gaussian mixture, for an operator that is formed as a matrix."""

import torch
from torch import Tensor, nn

from unrolled_vamp.core.tensors import abs2, matmul
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.denoisers.vector_mixture import posterior_shares
from unrolled_vamp.tasks.signals.noise import SCALE_PSEUDO_COUNT

# The blocks of S⁻¹ at the gaps stay positive definite in spite of rounding if no variance is under
# this share of the largest.
_LEAST_VARIANCE = 1e-12
# A component that is less likely than this for every signal adds nothing to a variance.
_NEGLIGIBLE_SHARE = 1e-9


class MeasuredMixture(nn.Module):
    """The exact E[x | y] under a Gaussian mixture, for one matrix and any noise variance.

        x̂ = Σ P(k | y) (μₖ + Cₖ Aᴴ Sₖ⁻¹ (y − A μₖ)),    Sₖ = A Cₖ Aᴴ + σ² I

    ``matrix`` is (M, N), ``means`` (K, N), and ``crosses`` holds Cₖ Aᴴ, shaped (K, N, M). In all
    methods y is (count, M) and a noise variance is (count, 1). Leading axes of ``matrix`` give
    several matrices. They come first in y too, and after K in all else. A row of zeros is no
    measurement.

    Attributes:
        variances, modes: the eigenvalues (K, M) and eigenvectors (K, M, M) of each A Cₖ Aᴴ.
        gains: Cₖ Aᴴ times each of those eigenvectors, as rows: (K, M, N).
        rows: Aᴴ times each eigenvector of the first component, conjugated: (M, N).
        spread: the first component's variance of each entry of A x, shaped (1, M).

    >>> one, matrix = torch.ones(1), torch.tensor([[1.0, 0.0]])
    >>> mixture = MeasuredMixture(matrix, one, torch.zeros(1, 2), torch.ones(1, 2, 1))
    >>> mixture(torch.tensor([[4.0]]), one)[0]
    tensor([[2., 2.]])
    """

    def __init__(self, matrix: Tensor, weights: Tensor, means: Tensor, crosses: Tensor) -> None:
        super().__init__()
        grams, is_row = matmul(matrix, crosses), matrix.any(-1)
        spreads = grams.diagonal(dim1=-2, dim2=-1).real
        # A row of zeros gets a variance above all others, which tells nothing of the noise.
        values, vectors = torch.linalg.eigh(
            grams + torch.diag_embed(~is_row * spreads.sum(-1, keepdim=True).amax(0))
        )
        self.weights, self.means = FixedArray(weights), FixedArray(means)
        self.measured_means = FixedArray(matmul(means, matrix.mT).movedim(-2, 0))
        # Smaller eigenvalues are rounding error, which must not be divided by when σ² is zero.
        self.variances = FixedArray(values.maximum(1e-14 * values[..., -1:].amax(0)))
        self.modes, self.gains = FixedArray(vectors), FixedArray(matmul(crosses, vectors).mT)
        self.rows = FixedArray(matmul(vectors[0].mH, matrix), persistent=False)
        self.spread = FixedArray(spreads[0].unsqueeze(-2), persistent=False)

    def residuals(self, y: Tensor) -> Tensor:
        """y − A μₖ in the modes of Sₖ, shaped (K, count, M)."""
        return matmul(y - self.measured_means.like(y).unsqueeze(-2), self.modes.like(y).conj())

    def e_step(self, y: Tensor, noise_variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """P(k | y), shaped (K, count, 1), then y − A μₖ and its variance in the modes of Sₖ."""
        residuals = self.residuals(y)
        variances = self.variances.like(y).unsqueeze(-2) + noise_variance
        energy = (abs2(residuals) / variances + variances.log()).sum(-1, keepdim=True)
        shares = posterior_shares(self.weights.like(y), energy, residuals.is_complex())
        return shares, residuals, variances

    def estimate(self, shares: Tensor, scores: Tensor) -> Tensor:
        """x̂, from P(k | y) and from Sₖ⁻¹ (y − A μₖ) in the modes of Sₖ."""
        mean = matmul(shares.squeeze(-1).movedim(0, -1), self.means.like(scores))
        return mean + _summed(shares * scores, self.gains.like(scores))

    def forward(self, y: Tensor, noise_variance: Tensor) -> tuple[Tensor, Tensor]:
        """x̂, and the score Σ P(k | y) Sₖ⁻¹ (y − A μₖ), which is shaped as y."""
        shares, residuals, variances = self.e_step(y, noise_variance)
        scores = residuals / variances
        return self.estimate(shares, scores), _summed(shares * scores, self.modes.like(y).mT)


def _summed(rows: Tensor, matrices: Tensor) -> Tensor:
    """Σₖ rowsₖ @ matricesₖ, as one product, so that no (K, count, N) tensor is formed."""
    return matmul(rows.movedim(0, -2).flatten(-2), matrices.movedim(0, -3).flatten(-3, -2))


class DensePosterior:
    """A ``model``'s posterior for y, shaped (count, M), of which the entries ``is_kept`` count.

    ``diagonals`` (K, N) are those of the Cₖ. If the model ``has_gaps``, its matrix still holds the
    rows that a signal lacks. Leaving out those rows G is the same as filling them with their
    conditional means, which takes only a solve in the block (S⁻¹)_GG. So signals with gaps of their
    own share one factorization.

    Attributes:
        count: each signal's number of measurements.
        energy, centred, spread: the sums over them of |y|², |y − A μ|² and Var[A x].
        gaps: the rows of each component's modes at each signal's gaps, padded with zeros to the
            most gaps g: (K, count, g, M).
    """

    def __init__(
        self,
        model: MeasuredMixture,
        diagonals: Tensor,
        y: Tensor,
        is_kept: Tensor,
        has_gaps: bool = False,
    ) -> None:
        self.model, self.diagonals, self.y, self.has_gaps = model, diagonals, y, has_gaps
        self.residuals, self.weights = model.residuals(y * is_kept), model.weights.like(y)
        self.is_complex, self.count = self.residuals.is_complex(), is_kept.sum(-1, keepdim=True)
        centred = y - model.measured_means.like(y)[0].unsqueeze(-2)
        self.energy, self.centred, self.spread = (
            (field * is_kept).sum(-1, keepdim=True)
            for field in (abs2(y), abs2(centred), model.spread.like(y))
        )
        if has_gaps:
            is_gap, places = (~is_kept).to(y.real).topk(y.shape[-1] - int(self.count.min()))
            self.gaps = model.modes.like(y)[:, places].mul_(is_gap.unsqueeze(-1))
            self.padding = torch.diag_embed(1 - is_gap)

    def _solve(self, noise: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
        """dᴴ S⁻¹ d, log det S, then S⁻¹ d and S⁻¹ in the modes, and the factor of (S⁻¹)_GG."""
        variances = self.model.variances.like(self.y).unsqueeze(-2) + noise
        residuals, factor, gap_term = self.residuals, None, 0.0
        if self.has_gaps:
            variances = variances.maximum(_LEAST_VARIANCE * variances[..., -1:].amax(0))
            scaled = self.gaps / variances.unsqueeze(-2)
            factor = torch.linalg.cholesky_ex(scaled @ self.gaps.mH + self.padding).L
            pulls = matmul(residuals.unsqueeze(-2), scaled.mT).mT
            fills = torch.cholesky_solve(pulls, factor.to(pulls))
            residuals = residuals - matmul(fills.mT, self.gaps.conj()).squeeze(-2)
            gap_term = 2 * factor.diagonal(dim1=-2, dim2=-1).real.log().sum(-1, keepdim=True)
        misfit, log_determinant = (
            field.sum(-1, keepdim=True) for field in (abs2(residuals) / variances, variances.log())
        )
        return misfit, log_determinant + gap_term, residuals / variances, 1 / variances, factor

    def _lost(self, k: int, precisions: Tensor, factor: Tensor | None, rows: Tensor) -> Tensor:
        """L, by which the gaps make S⁻¹ = diag(precisions) − Lᴴ L in the modes of component k."""
        scaled = self.gaps[k, rows] * precisions[k, rows].unsqueeze(-2)
        assert factor is not None
        return torch.linalg.solve_triangular(factor[k, rows], scaled, upper=False)

    def likelihood_terms(self, noises: Tensor) -> list[tuple[Tensor, Tensor]]:
        """dᴴ Sₖ⁻¹ d and log det Sₖ, each shaped (K, count, 1), at each of several σ²."""
        return [self._solve(noise)[:2] for noise in noises]

    def mean(self, noise: Tensor) -> Tensor:
        """E[x | y]."""
        misfit, log_determinant, scores, *_ = self._solve(noise)
        shares = posterior_shares(self.weights, misfit + log_determinant, self.is_complex)
        return self.model.estimate(shares, scores)

    def wiener(self, noise: Tensor) -> tuple[Tensor, ...]:
        """For one Gaussian: x̂, Aᴴ S⁻¹ d, Tr(Aᴴ S⁻¹ A), Tr(A C Aᴴ S⁻¹), its MSE and dᴴ S⁻¹ d."""
        misfit, _, scores, precisions, factor = self._solve(noise)
        rows, gains = self.model.rows.like(self.y), self.model.gains.like(self.y)[0].conj()
        trace, explained = (
            precisions[0] @ abs2(each).sum(-1, keepdim=True) for each in (rows, gains)
        )
        freedom = self.count - noise * precisions[0].sum(-1, keepdim=True)
        if self.has_gaps:
            lost = self._lost(0, precisions, factor, torch.arange(len(self.y)))
            drops = [
                abs2(each).sum((-2, -1))[:, None]
                for each in (matmul(lost, rows), matmul(lost, gains), lost)
            ]
            trace, explained, freedom = (
                trace - drops[0],
                explained - drops[1],
                freedom + noise * drops[2],
            )
        error = self.diagonals.to(trace).mean() - explained / rows.shape[-1]
        estimate = self.model.estimate(torch.ones_like(misfit), scores)
        return estimate, matmul(scores[0], rows.conj()), trace, freedom, error, misfit[0]

    def variance(self, noise: Tensor) -> Tensor:
        """Var[x | y], shaped (count, N). It needs double precision, and reads values.

        Each component's variance is adjusted to its residual, which may show a signal of another
        scale than the component's, or more noise than was assumed.
        """
        model, y = self.model, self.y
        misfit, log_determinant, scores, precisions, factor = self._solve(noise)
        shares = posterior_shares(self.weights, misfit + log_determinant, self.is_complex)
        estimate = model.estimate(shares, scores)
        scales = (misfit + SCALE_PSEUDO_COUNT) / (self.count + SCALE_PSEUDO_COUNT)
        total = torch.zeros_like(estimate.real)
        for k, (mean, gains) in enumerate(
            zip(model.means.like(y), model.gains.like(y), strict=True)
        ):
            # With P = S⁻¹, these are diag(C Aᴴ P A C), diag(C Aᴴ P² A C), Tr P and Tr P².
            powers = precisions[k], precisions[k].square()
            explained, reach = (power @ abs2(gains) for power in powers)
            trace, squares = (power.sum(-1, keepdim=True) for power in powers)
            if self.has_gaps:
                rows = shares[k, :, 0] > _NEGLIGIBLE_SHARE
                lost = self._lost(k, precisions, factor, rows)
                twice = lost @ lost.mH @ lost - 2 * lost * precisions[k, rows].unsqueeze(-2)
                once, again = (matmul(each, gains.conj()) for each in (lost, twice))
                explained[rows] -= abs2(once).sum(-2)
                reach[rows] += (once.conj() * again).real.sum(-2)
                trace[rows, 0] -= abs2(lost).sum((-2, -1))
                squares[rows, 0] += (lost.conj() * twice).real.sum((-2, -1))
            within = (self.diagonals[k] - explained).relu()
            # Noise beyond what was assumed shows most in the weakest modes. One standard error of
            # that estimate is put down to chance.
            excess = (
                abs2(scores[k]).sum(-1, keepdim=True) - trace - (2 * squares).sqrt()
            ) / squares
            within = torch.maximum(scales[k] * within, within + excess * reach)
            total += shares[k] * (within + abs2(mean + matmul(scores[k], gains) - estimate))
        return total
