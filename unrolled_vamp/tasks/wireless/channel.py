"""A small matrix whose solve keeps one variance for each entry of the signal."""

from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Correction, Groups, Message, resolution
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, matmul, to_precision
from unrolled_vamp.operators.matrices.matrix import Matrix, adjoint_times, times


class EachEntry(Groups):
    """Every entry has a variance of its own."""

    def mean(self, field: Tensor) -> Tensor:
        return field


class NormalEquations(NamedTuple):
    """AᴴA, Aᴴy and y, with a factorization for the next solve's variances if one is at hand."""

    gram: Tensor
    matched: Tensor
    y: Tensor
    factorization: "Factorization | None" = None


class Factorization(NamedTuple):
    """(AᴴA + diag(σ²/t))⁻¹ = Wᴴ W for W = ``whitener``, with each α and 1 − α."""

    whitener: Tensor
    divergence: Tensor
    complement: Tensor
    ratio: Tensor
    """σ²/t."""

    def overlap(self) -> Tensor:
        """Terms that sum to the log determinant of the posterior's correlation matrix."""
        pivots = self.whitener.diagonal(dim1=-2, dim2=-1).real
        return (pivots.square() * self.ratio / self.divergence).log()


@register
class Channel(Matrix):
    """Matrices (*batch, M, N) solved with a variance tₙ for each entry: expectation propagation.

    A few antennas do not average out as a large matrix does, so one shared variance is a poor
    guide there. The price is a Cholesky factorization, of order N³, whenever the variances change.

    >>> channel = Channel([[1.0, 0.0], [0.0, 3.0]])
    >>> prepared = channel.prepare(torch.zeros(2))
    >>> channel.solve(Message(torch.zeros(2), torch.ones(2)), prepared, torch.ones(1)).divergence
    tensor([0.5000, 0.1000])
    """

    def __init__(self, entries: TensorLike) -> None:
        super().__init__(entries)
        self.groups = EachEntry()

    def prepare(self, y: Tensor) -> NormalEquations:
        matrix = to_precision(self.entries, y)
        return NormalEquations(matmul(matrix.mH, matrix), self.adjoint_product(y), y)

    def balanced(self) -> "Channel":
        return self

    def observe(self, prepared: NormalEquations, y: Tensor) -> NormalEquations:
        return prepared._replace(matched=self.adjoint_product(y), y=y)

    def rounding(self, prepared: NormalEquations) -> Tensor:
        """The rounding error of AᴴA in each column: σ²/t must exceed it for a factor to exist."""
        gains = prepared.gram.diagonal(dim1=-2, dim2=-1).real
        return gains * ((16 + 2 * self.columns) * torch.finfo(gains.dtype).eps)

    def factorize(
        self, variance: Tensor, prepared: NormalEquations, noise_variance: Tensor, sure: bool = True
    ) -> Factorization:
        """The part of :meth:`solve` that depends on the variances alone.

        If an entry may be so ``sure`` that 1 − α is near rounding, that takes a product of its own.
        """
        ratio = torch.maximum(noise_variance / variance, self.rounding(prepared))
        system = prepared.gram + torch.zeros_like(ratio, dtype=prepared.gram.dtype)[..., None]
        system.diagonal(dim1=-2, dim2=-1).add_(ratio)
        # Transposed views are in LAPACK's own order, which saves it a transposing copy each way.
        upper = torch.linalg.cholesky_ex(system.mT, upper=True).L
        identity = torch.eye(self.columns, dtype=upper.dtype, device=upper.device)
        whitener = torch.linalg.solve_triangular(upper.mT, identity, upper=False, left=False)
        columns = whitener.mT
        parts = torch.view_as_real(columns).flatten(-2) if self.is_complex else columns
        divergence = ratio * torch.linalg.vector_norm(parts, dim=-1).square()
        if sure:
            complement = (whitener.conj() * matmul(whitener, prepared.gram)).real.sum(-2)
            complement = complement.clamp_min(resolution(ratio.dtype))
        else:
            complement = (1 - divergence).clamp_min(16 * torch.finfo(ratio.dtype).eps)
        return Factorization(whitener, divergence, complement, ratio)

    def solve(
        self, message: Message, prepared: NormalEquations, noise_variance: Tensor
    ) -> Correction:
        whitener, divergence, complement, _ = prepared.factorization or self.factorize(
            message.variance.expand(message.value.shape), prepared, noise_variance
        )
        # From the residual, so that the rounding of a strong sender spares the weak ones.
        residual = prepared.matched - times(prepared.gram, message.value)
        return Correction(
            adjoint_times(whitener, times(whitener, residual)), divergence, complement
        )
