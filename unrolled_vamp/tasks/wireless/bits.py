"""Sums of probabilities over all patterns of some bits, computed in the log domain.

A score is a log-probability up to a constant. Patterns and bits lie along the first axis of every
tensor here, because torch sums a short axis much faster when it comes first.
"""

import torch
from torch import Tensor

NEGLIGIBLE = -40.0
"""The floor on the log of a term relative to the largest in its sum. exp(−40) is below the
rounding error of float64, and much smaller terms become subnormal numbers, which are slow."""
_CERTAIN_LLR = 1e30  # Replaces an infinite LLR, so that no sum meets ∞ − ∞.


def binary(indices: Tensor, bits: int) -> Tensor:
    """The binary digits of each index along a new last axis, most significant first."""
    return indices.unsqueeze(-1) >> torch.arange(bits - 1, -1, -1, device=indices.device) & 1


def log_add(a: Tensor, b: Tensor) -> Tensor:
    """log(exp a + exp b), several times faster than ``logaddexp`` where one term underflows."""
    return torch.maximum(a, b) + (a - b).abs().neg().clamp_min(NEGLIGIBLE).exp().log1p()


def log_sum(terms: Tensor) -> Tensor:
    """``logsumexp`` over the first axis, which is also faster where terms underflow."""
    top = terms.detach().amax(0)
    return top + (terms - top).clamp_min_(NEGLIGIBLE).exp_().sum(0).log()


def bit_scores(llr: Tensor) -> Tensor:
    """log P(0) and log P(1), shaped (bits, 2, ...), from LLRs (bits, ...), up to a constant.

    The likelier value scores exactly 0. Adding it to another score then loses no digits of that
    score, however large the LLR is.
    """
    llr = llr.clamp(-_CERTAIN_LLR, _CERTAIN_LLR)
    zero = llr.clamp(max=0)
    return torch.stack([zero, zero - llr], 1)


def pattern_scores(scores: Tensor) -> Tensor:
    """The log-probabilities (2^bits, ...) of independent bits with these :func:`bit_scores`."""
    total = scores.new_zeros(1, *scores.shape[2:])
    for bit in scores:
        total = (total.unsqueeze(1) + bit).flatten(0, 1)
    return total


def bit_llrs(scores: Tensor, priors: Tensor | None = None) -> Tensor:
    """Extrinsic LLRs (bits, ...), from the patterns' log-likelihoods (2^bits, ...).

    Each bit's LLR weighs the patterns by the ``priors`` (:func:`bit_scores`) of the other bits.

    >>> bit_llrs(torch.tensor([4.0, 2.0, 1.0, 1.0]).log()).exp()
    tensor([3.0000, 1.6667])
    """

    def sum_out(bit: int, zero: Tensor, one: Tensor) -> Tensor:
        if priors is None:
            return log_add(zero, one)
        return log_add(zero + priors[bit, 0], one + priors[bit, 1])

    # On entering each round, all earlier bits are already summed out of the scores.
    count, ratios = len(scores).bit_length() - 1, []
    for bit in range(count):
        sums = halves = scores.unflatten(0, (2, -1))
        for later in range(bit + 1, count):
            sums = sum_out(later, *sums.chunk(2, 1))
        ratios.append(sums[0, 0] - sums[1, 0])
        scores = sum_out(bit, *halves) if bit < count - 1 else scores
    return torch.stack(ratios)
