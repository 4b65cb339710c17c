"""Exact detection, which sums the likelihood over every vector of symbols."""

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import matmul, to_double, to_precision
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.matrices.matrix import adjoint_times
from unrolled_vamp.tasks.wireless.bits import binary, bit_llrs, log_sum, pattern_scores
from unrolled_vamp.tasks.wireless.constellations import Constellation

MAX_BITS = 20
"""The most bits in a vector. At this limit, one vector's table of scores takes up to 8 MB."""


def count_candidates(constellation: Constellation, senders: int) -> int:
    """The number of possible symbol vectors. It is an error if they are too many to enumerate."""
    if (bits := senders * constellation.bits_per_symbol) > MAX_BITS:
        raise InputError(
            f"Exact detection would try 2^{bits} vectors of symbols, and the limit is "
            f'2^{MAX_BITS}. Use the method "vamp".'
        )
    return 2**bits


def exact_llr(problem: Problem, constellation: Constellation) -> Tensor:
    """Each bit's true extrinsic LLR, log p(y | 0) / p(y | 1), shaped (count, N, bits_per_symbol).

    The problem holds ``count`` vectors y, each with its own channel H. The senders are split into
    two halves, so that H x = H₁ x₁ + H₂ x₂. The products are formed once for each half, and only
    the distances ‖(H₁ x₁ − y) + H₂ x₂‖² are formed for every pair (x₁, x₂). Summing that table
    over one half gives the likelihoods of the other, from which its LLRs follow.
    """
    matrix, y = to_double(problem.operator.get_buffer("entries")), to_double(problem.y)
    if problem.operator.rows > problem.operator.columns:
        # Rotating y into the range of H makes the cost independent of the number of receivers.
        basis, matrix = torch.linalg.qr(matrix)
        y = adjoint_times(basis, y)
    # In these units, a squared distance is a negative log-likelihood.
    unit = (problem.noise_variance.double() * (1 if y.is_complex() else 2)).sqrt()[..., None]
    first, second = (_products(half, constellation) for half in matrix.tensor_split(2, -1))
    first, second = (_coordinates(half / unit, problem.y) for half in (first - y[:, None], second))

    # The table is (patterns of x₁, patterns of x₂, count). It is summed from the residuals, since
    # expanding the square would lose weak senders in the rounding error of strong ones.
    scores = first.new_zeros(first.shape[1], *second.shape[1:])
    for residual in map(torch.add, first.unsqueeze(2), second):
        scores.addcmul_(residual, residual, value=-1)

    # A-priori scores are reordered from (b, 2, P, count, N) to (all bits of a vector, 2, count).
    senders, side = problem.operator.columns, problem.side
    priors = scores.new_zeros(senders * constellation.bits_per_symbol, 2, 1)
    priors = priors if side is None else side.bits.transpose(1, 2).movedim(-1, 0).flatten(0, 2)
    first_priors, second_priors = priors.tensor_split([len(scores).bit_length() - 1])
    llr = [
        bit_llrs(log_sum(table if side is None else table + pattern_scores(others)[:, None]), own)
        for table, own, others in (
            (scores.transpose(0, 1), first_priors, second_priors),
            (scores, second_priors, first_priors),
        )
        if len(own)  # With one sender, the second half is empty.
    ]
    return torch.cat(llr).T.unflatten(-1, (senders, -1))


def _products(matrix: Tensor, constellation: Constellation) -> Tensor:
    """H x for every vector x of symbols, in the order of its bits: (count, patterns, M)."""
    shape = matrix.shape[-1], constellation.bits_per_symbol
    patterns = torch.arange(constellation.order ** shape[0], device=matrix.device)
    bits = binary(patterns, shape[0] * shape[1]).unflatten(-1, shape)
    return matmul(constellation.values.like(matrix)[constellation.indices(bits)], matrix.mT)


def _coordinates(vectors: Tensor, like: Tensor) -> Tensor:
    """Vectors (count, patterns, M) as (real coordinates, patterns, count), which sums fastest."""
    real = torch.view_as_real(vectors).flatten(-2) if vectors.is_complex() else vectors
    return to_precision(real, like).permute(2, 1, 0).contiguous()
