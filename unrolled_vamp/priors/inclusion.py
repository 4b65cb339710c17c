"""The probability that an entry of a sparse signal is not zero."""

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2

# Beyond this logit a sigmoid is 1 even in float64, and computing it underflows, which is slow.
_CERTAIN = 40.0


def weigh(message: Message, log_odds: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
    """P(x ≠ 0 | r), the gain k = v / (v + t), |r|² and k / t."""
    r, t, _ = message
    half, gain = 1.0 if r.is_complex() else 0.5, variance / (variance + t)
    # A ratio of the two densities would overflow in float32, so stay with logits.
    at_zero = torch.sub(log_odds, torch.log1p(variance / t), alpha=half)
    energy, rate = abs2(r), gain / t
    logits = torch.addcmul(at_zero, energy, rate, value=half).clamp_max_(_CERTAIN)
    return logits.sigmoid_(), gain, energy, rate


def inclusion(message: Message, log_odds: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """P(x ≠ 0 | r) for each entry, and the Wiener gain v / (v + t) of the non-zero ones.

    ``log_odds`` = logit ρ and ``variance`` = v broadcast as the message's variance does.
    """
    active, gain, *_ = weigh(message, log_odds, variance)
    return active, gain


def joint_log_odds(message: Message, log_odds: Tensor, variance: Tensor) -> Tensor:
    """The logit of P(x ≠ 0 | r), (*batch, 1, N), where a column of x is zero as a whole."""
    r, t, groups = message
    check_two_axes(groups.axes)
    evidence = abs2(r) * (variance / (variance + t) / t) - torch.log1p(variance / t)
    return log_odds + (1.0 if r.is_complex() else 0.5) * evidence.sum(-2, keepdim=True)


def check_two_axes(axes: int) -> None:
    """Refuse signals that are not (L, N)."""
    if axes != 2:
        raise InputError(
            "JointlySparse takes signals of shape (L, N). Give the network "
            "MultipleVectors(A, L) in place of A, and y of shape (*batch, L, M)."
        )
