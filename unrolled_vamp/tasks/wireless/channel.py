"""A small matrix whose LMMSE solve takes a separate variance for each entry of the signal."""

from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Correction, EachEntry, Message, resolution
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, matmul, to_precision
from unrolled_vamp.operators.matrices.matrix import Matrix, adjoint_times, times


class NormalEquations(NamedTuple):
    """AᴴA and Aᴴy, and optionally a factorization that already fits the next solve's variances."""

    gram: Tensor
    matched: Tensor
    factorization: "Factorization | None" = None


class Factorization(NamedTuple):
    """The part of a solve that depends on the variances t and not on the message's value.

    Attributes:
        whitener: the triangular W with Wᴴ W = (AᴴA + diag(σ²/t))⁻¹.
        divergence: α for each entry.
        complement: 1 − α for each entry.
        ratio: σ²/t for each entry.
    """

    whitener: Tensor
    divergence: Tensor
    complement: Tensor
    ratio: Tensor

    def log_determinant_terms(self) -> Tensor:
        """Terms, one for each entry, that sum to log det of the posterior correlation matrix."""
        pivots = self.whitener.diagonal(dim1=-2, dim2=-1).real
        return (pivots.square() * self.ratio / self.divergence).log()


@register
class Channel(Matrix):
    """Matrices (*batch, M, N) solved with a variance tₙ for each entry: expectation propagation.

    With few antennas, the entries' errors differ too much for one shared variance to describe them.
    The price is a Cholesky factorization, of order N³, whenever the variances change.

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
        return NormalEquations(matmul(matrix.mH, matrix), self.adjoint_product(y))

    def balanced(self) -> "Channel":
        return self

    def rounding(self, prepared: NormalEquations) -> Tensor:
        """A bound on the rounding error of AᴴA in each column, shaped (*batch, N).

        The Cholesky factorization may fail unless σ²/t exceeds it. That error grows in proportion
        to N, and the two constants were chosen by experiment.
        """
        gains = prepared.gram.diagonal(dim1=-2, dim2=-1).real
        return gains * ((16 + 2 * self.columns) * torch.finfo(gains.dtype).eps)

    def factorize(
        self,
        variance: Tensor,
        prepared: NormalEquations,
        noise_variance: Tensor,
        tiny_variances: bool = True,
    ) -> Factorization:
        """The part of :meth:`solve` that depends on the variances alone.

        With ``tiny_variances``, some may be so small that α is within rounding error of 1. Then
        1 − α is computed by a matrix product instead of by a subtraction.
        """
        ratio = torch.maximum(noise_variance / variance, self.rounding(prepared))
        system = prepared.gram + torch.zeros_like(ratio, dtype=prepared.gram.dtype)[..., None]
        system.diagonal(dim1=-2, dim2=-1).add_(ratio)
        # Transposed views are in LAPACK's own order, which avoids a copy of input and output.
        upper = torch.linalg.cholesky_ex(system.mT, upper=True).L
        identity = torch.eye(self.columns, dtype=upper.dtype, device=upper.device)
        whitener = torch.linalg.solve_triangular(upper.mT, identity, upper=False, left=False)
        columns = whitener.mT
        parts = torch.view_as_real(columns).flatten(-2) if self.is_complex else columns
        divergence = ratio * torch.linalg.vector_norm(parts, dim=-1).square()
        if tiny_variances:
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
        # Solving for the step from the residual, and not for x itself, keeps the rounding error of
        # a strong sender out of the weak ones.
        residual = prepared.matched - times(prepared.gram, message.value)
        return Correction(
            adjoint_times(whitener, times(whitener, residual)), divergence, complement
        )
