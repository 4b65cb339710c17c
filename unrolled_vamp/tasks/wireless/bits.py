"""Sums over all patterns of some bits, in logarithms.

Patterns and bits lie along the first axis, since a short axis is summed much faster in front.
"""

import torch
from torch import Tensor

NEGLIGIBLE = -40.0
"""The log of a share that no sum can notice. Smaller ones turn subnormal, which is slow."""
_CERTAIN = 1e30  # stands in for an infinite LLR, so that no sum meets ∞ − ∞


def binary(indices: Tensor, bits: int) -> Tensor:
    """The binary digits of each index along a new last axis, most significant first."""
    return indices.unsqueeze(-1) >> torch.arange(bits - 1, -1, -1, device=indices.device) & 1


def log_add(a: Tensor, b: Tensor) -> Tensor:
    """log(exp a + exp b), several times faster than ``logaddexp`` where one term underflows."""
    return torch.maximum(a, b) + (a - b).abs().neg().clamp_min(NEGLIGIBLE).exp().log1p()


def log_sum(terms: Tensor) -> Tensor:
    """``logsumexp`` over the first axis, likewise faster."""
    top = terms.detach().amax(0)
    return top + (terms - top).clamp_min(NEGLIGIBLE).exp().sum(0).log()


def bit_scores(llr: Tensor) -> Tensor:
    """log P(0) and log P(1), shaped (bits, 2, ...), from LLRs (bits, ...), up to a constant.

    The likelier value scores exactly 0, so a huge LLR rounds nothing away that it is added to.
    """
    llr = llr.clamp(-_CERTAIN, _CERTAIN)
    zero = llr.clamp(max=0)
    return torch.stack([zero, zero - llr], 1)


def pattern_scores(scores: Tensor) -> Tensor:
    """The log-probabilities (2^bits, ...) of independent bits with these :func:`bit_scores`."""
    total, *rest = scores
    for bit in rest:
        total = (total.unsqueeze(1) + bit).flatten(0, 1)
    return total


def bit_llrs(scores: Tensor, priors: Tensor | None = None) -> Tensor:
    """Extrinsic LLRs (bits, ...), from the patterns' log-likelihoods (2^bits, ...).

    Each bit's LLR weighs the patterns by the ``priors`` (:func:`bit_scores`) of the other bits.

    >>> bit_llrs(torch.tensor([4.0, 2.0, 1.0, 1.0]).log()).exp()
    tensor([3.0000, 1.6667])
    """

    def without(bit: int, zero: Tensor, one: Tensor) -> Tensor:
        if priors is None:
            return log_add(zero, one)
        return log_add(zero + priors[bit, 0], one + priors[bit, 1])

    count, ratios = len(scores).bit_length() - 1, []
    for bit in range(count):
        sums = halves = scores.unflatten(0, (2, -1))
        for later in range(bit + 1, count):
            sums = without(later, *sums.chunk(2, 1))
        ratios.append(sums[0, 0] - sums[1, 0])
        if bit < count - 1:
            scores = without(bit, *halves)
    return torch.stack(ratios)
