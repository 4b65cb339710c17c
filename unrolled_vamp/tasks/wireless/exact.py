"""Exact detection, by trying every vector of symbols."""

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import abs2, matmul, to_double, to_precision
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.matrices.matrix import adjoint_times
from unrolled_vamp.tasks.wireless.bits import binary, bit_llrs
from unrolled_vamp.tasks.wireless.channel import Channel
from unrolled_vamp.tasks.wireless.constellations import Constellation

MAX_BITS = 20


def check_enumerable(constellation: Constellation, senders: int) -> int:
    """The number of symbol vectors, if they are few enough to try."""
    bits = senders * constellation.bits_per_symbol
    if bits > MAX_BITS:
        raise InputError(
            f"Exact detection would try 2^{bits} vectors of symbols, and the limit is "
            f'2^{MAX_BITS}. Use the method "vamp".'
        )
    return 2**bits


def exact_llr(problem: Problem, constellation: Constellation) -> Tensor:
    """Each bit's true extrinsic LLR, log p(y | 0) / p(y | 1): (*batch, N, bits_per_symbol)."""
    channel, y = problem.operator, problem.y
    shape = (channel.columns, constellation.bits_per_symbol)
    count = check_enumerable(constellation, channel.columns)
    bits = binary(torch.arange(count, device=y.device), shape[0] * shape[1]).unflatten(-1, shape)
    candidates = constellation.values.like(to_double(y))[constellation.indices(bits)]
    # From the residuals themselves: through HᴴH, a strong sender would drown the weak ones.
    assert isinstance(channel, Channel)
    matrix, y = to_double(channel.entries), to_double(y)
    if channel.rows > channel.columns:  # Then the cost does not grow with the receivers.
        basis, matrix = torch.linalg.qr(matrix)
        y = adjoint_times(basis, y)
    residuals = matmul(candidates, matrix.mT) - y.unsqueeze(-2)
    scores = abs2(residuals).sum(-1) * ((-1.0 if y.is_complex() else -0.5) / problem.noise_variance)
    priors = None
    if problem.side is not None:  # From (b, 2, P, *batch, N) to (N b P, 2, *batch).
        priors = problem.side.bits.transpose(1, 2).movedim(-1, 0).flatten(0, 2)
    llr = bit_llrs(scores.movedim(-1, 0).contiguous(), priors)
    return to_precision(llr, problem.y).movedim(0, -1).unflatten(-1, shape)
