"""A mixture's exact posterior for signals that share an operator, but each miss some of y.

All signals share the modes U of each S = A C Aᴴ + σ² I. Leaving out the measurements G is the same
as filling them with their conditional means, which takes only a solve in the block (S⁻¹)_GG.
"""

from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2, is_eager_on_cpu, matmul, to_double
from unrolled_vamp.layers.base import State
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.tasks.signals.posterior import (
    SCALE_PSEUDO_COUNT,
    FoundNoise,
    MeasuredMixture,
    noise_posterior,
)
from unrolled_vamp.tasks.signals.starts import ExactStart

# The blocks stay positive definite in spite of rounding if no variance is under this share of the
# largest.
_LEAST_VARIANCE = 1e-12
# The gain is read from y with its gaps filled, as if at least this share of it were noise.
_FILLING_NOISE = 1e-4
# Signals are taken in chunks whose (count, M, N) tensors have about this many entries.
_CHUNK_ENTRIES = 2**20


def has_few_gaps(operator: Operator) -> bool:
    """Whether the operator is a shared one, less at most half of each signal's measurements."""
    if operator.unweighted is operator or operator.unweighted.batch_shape:
        return False
    if not is_eager_on_cpu(gains := _gains(operator, operator.batch_shape)):
        return False
    return bool(((gains == 0) | (gains == 1)).all() and (gains.real.mean(-1) >= 0.5).all())


def _gains(operator: Any, batch: tuple[int, ...]) -> Tensor:
    """The gain on each equation of the unweighted operator, shaped (count, equations)."""
    gains = operator.outer.gains.value.expand(*batch, *operator.output_shape)
    gains = operator.unweighted.as_equations(gains * (1 + 1j))
    return gains.reshape(-1, gains.shape[-1]).real


class GappedStart(ExactStart):
    """:class:`ExactStart` for the unweighted form of an operator that :func:`has_few_gaps`."""

    def _chunks(self, problem: Problem) -> list[tuple["_Gaps", Tensor, Tensor]]:
        """Each chunk's posterior, gains and noise variances, in the examples' units."""
        operator, chunks = problem.operator, []
        y, noise = map(to_double, self.equations(problem._replace(operator=operator.unweighted)))
        is_gap = _gains(operator, problem.y.shape[: -len(operator.output_shape)]) == 0
        size = max(_CHUNK_ENTRIES // self.matrix.value.numel(), 1)
        for own, gaps, least in zip(
            *(each.split(size) for each in (y, is_gap, noise)), strict=True
        ):
            share = (
                (least / abs2(own).mean(-1, keepdim=True)).nan_to_num(1).clamp(_FILLING_NOISE, 1)
            )
            rough = share * self.zero_mean.variances.like(y).mean()
            filled = _Gaps(self.zero_mean, own, gaps).filled(rough)
            gain = self._gain(filled, least, problem.noise_is_known)
            chunks.append((_Gaps(self.posterior, own / gain, gaps), gain, least / gain.square()))
        return chunks

    def forward(self, problem: Problem) -> State:
        estimates, noises = [], []
        for posterior, gain, least in self._chunks(problem):
            found = FoundNoise(least, least, least)
            if not problem.noise_is_known:
                found = posterior.find_noise(least)
            estimates.append(gain * posterior.mean(found.cautious))
            noises.append(gain.square() * torch.stack(found))
        return self._ending(torch.cat(estimates).to(problem.zeros()), torch.cat(noises, 1), problem)

    def variance(self, state: State, problem: Problem) -> Tensor:
        chunks, noise = self._chunks(problem), self.noise_share * state.get(FoundNoise).mean
        noises = noise.reshape(-1, 1).split(len(chunks[0][1]))
        variances = [
            gain.square() * posterior.variance(own / gain.square(), self.diagonals.value.double())
            for (posterior, gain, _), own in zip(chunks, noises, strict=True)
        ]
        return torch.cat(variances).reshape(state.estimate.shape).to(noise)


class _Gaps:
    """A ``model``'s posterior for y, (count, M), without the entries at which ``is_gap`` holds.

    Attributes:
        rows: the rows of each component's U at each signal's gaps, padded with zeros to the most
            gaps g: (K, count, g, M).
        residuals: y − A μ in those modes, whatever the gaps hold: (K, count, M).
    """

    def __init__(self, model: MeasuredMixture, y: Tensor, is_gap: Tensor) -> None:
        self.model, self.y, self.measured = model, y, (~is_gap).sum(-1, keepdim=True)
        is_used, places = is_gap.to(y.real).topk(int(is_gap.sum(-1).max()))
        self.rows = model.modes.like(y)[:, places] * is_used.unsqueeze(-1)
        self.padding = torch.diag_embed(1 - is_used)
        _, self.residuals, self.variances = model.e_step(y, y.real.new_zeros(()))

    @property
    def half(self) -> float:
        return 1.0 if self.residuals.is_complex() else 0.5

    def _solve(self, noise: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """log p(k, y), then S⁻¹ (y − A μ) and S⁻¹ in the modes, and the factor of (S⁻¹)_GG."""
        variances = (self.variances + noise).clamp_min(_LEAST_VARIANCE * self.variances.max())
        precisions = variances.reciprocal()
        scaled = self.rows * precisions.unsqueeze(-2)
        factor = torch.linalg.cholesky_ex(scaled @ self.rows.mH + self.padding).L
        pulls = (self.residuals.unsqueeze(-2) @ scaled.mT).mT
        fills = torch.cholesky_solve(pulls, factor)
        residuals = self.residuals - (fills.mT @ self.rows.conj()).squeeze(-2)
        energy = (abs2(residuals) * precisions + variances.log()).sum(-1, keepdim=True)
        energy = energy + 2 * factor.diagonal(dim1=-2, dim2=-1).real.log().sum(-1, keepdim=True)
        weights = self.model.weights.like(self.y)
        return (
            weights.log()[:, None, None] - self.half * energy,
            residuals * precisions,
            precisions,
            factor,
        )

    def filled(self, noise: Tensor) -> Tensor:
        """y with its conditional means in the gaps, under one component of mean 0."""
        _, scores, precisions, _ = self._solve(noise)
        return matmul(scores / precisions, self.model.modes.like(self.y).mT)[0]

    def _means(self, scores: Tensor) -> Tensor:
        """Each component's E[x | y], shaped (K, count, N)."""
        return self.model.means.like(self.y)[:, None] + matmul(
            scores, self.model.gains.like(self.y)
        )

    def mean(self, noise: Tensor) -> Tensor:
        """E[x | y]."""
        evidence, scores, _, _ = self._solve(noise)
        return (evidence.softmax(0) * self._means(scores)).sum(0)

    @torch.no_grad()
    def find_noise(self, least: Tensor) -> FoundNoise:
        """As without gaps, though each σ² that is tried costs a factorization."""

        def terms(noise: Tensor) -> tuple[Tensor, Tensor]:
            _, scores, precisions, factor = self._solve(noise)
            gaps = 2 * factor.diagonal(dim1=-2, dim2=-1).real.log().sum(-1, keepdim=True)
            misfit = (abs2(scores) / precisions).sum(-1, keepdim=True)
            return misfit, gaps - precisions.log().sum(-1, keepdim=True)

        weights = self.model.weights.like(self.y)
        return noise_posterior(terms, weights, self.y, self.measured, self.half, least)

    def variance(self, noise: Tensor, diagonals: Tensor) -> Tensor:
        """Var[x | y], with the adjustments of :meth:`MeasuredMixture.variance`."""
        evidence, scores, precisions, factors = self._solve(noise)
        shares, means, withins = evidence.softmax(0), self._means(scores), []
        # The inverse of the measured part of S, in the modes, is diag(precision) − lostᴴ lost.
        losses = torch.linalg.solve_triangular(factors, self.rows, upper=False)
        parts = self.model.gains.like(self.y).conj(), diagonals, scores, precisions, losses
        for gains, diagonal, score, precision, loss in zip(*parts, strict=True):
            lost = loss * precision.unsqueeze(-2)
            through = matmul(lost, gains)
            within = (diagonal - precision @ abs2(gains) + abs2(through).sum(-2)).relu()
            misfit = (abs2(score) / precision).sum(-1, keepdim=True)
            scale = (misfit + SCALE_PSEUDO_COUNT) / (self.measured + SCALE_PSEUDO_COUNT)
            drops = abs2(lost).sum(-2)
            trace = (precision - drops).sum(-1, keepdim=True)
            squares = (precision * (precision - 2 * drops)).sum(-1, keepdim=True)
            squares = squares + abs2(lost @ lost.mH).sum((-2, -1)).unsqueeze(-1)
            excess = (abs2(score).sum(-1, keepdim=True) - trace) / squares
            reach = abs2(precision.unsqueeze(-1) * gains - lost.mH @ through).sum(-2)
            withins.append(torch.maximum(scale * within, within + excess * reach))
        return (shares * (torch.stack(withins) + abs2(means - (shares * means).sum(0)))).sum(0)
