"""Exact detection, by trying every vector of symbols."""

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import matmul
from unrolled_vamp.operators.base import Measurement
from unrolled_vamp.tasks.wireless.constellations import Constellation, binary, bit_llrs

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


def exact_llr(measurement: Measurement, constellation: Constellation) -> Tensor:
    """Each bit's true log P(0 | y) / P(1 | y), shaped (*batch, N, bits_per_symbol)."""
    channel, y = measurement.operator, measurement.y
    shape = (channel.columns, constellation.bits_per_symbol)
    count = check_enumerable(constellation, channel.columns)
    bits = binary(torch.arange(count, device=y.device), shape[0] * shape[1]).unflatten(-1, shape)
    candidates = constellation.values.like(y)[constellation.indices(bits)]
    # ‖y − H x‖² − ‖y‖² = Re xᴴ (HᴴH x − 2 Hᴴy), whose cost does not grow with the receivers.
    gram, matched = measurement.prepared
    pull = matmul(candidates, gram.mT) - 2 * matched.unsqueeze(-2)
    scores = (candidates.conj() * pull).real.sum(-1) / -measurement.noise_variance
    return bit_llrs(scores.movedim(-1, 0) * (1.0 if y.is_complex() else 0.5)).unflatten(-1, shape)
