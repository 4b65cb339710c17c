"""The posterior of a sparse signal, p(x) = (1 − ρ) δ(x) + ρ N(x; 0, v), given r = x + N(0, t).

The inclusion probability is π = P(x ≠ 0 | r). A non-zero entry has the posterior N(k r, k t), where
k = v / (v + t) is the Wiener gain.
"""

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message, Posterior
from unrolled_vamp.core.tensors import abs2

# Beyond this logit a sigmoid is 1 even in float64, and computing it underflows, which is slow.
_MAX_LOGIT = 40.0


def inclusion_terms(message: Message, log_odds: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
    """π and k for independent entries, followed by |r|² and k / t, which callers can reuse."""
    r, t, _ = message
    half, gain = 1.0 if r.is_complex() else 0.5, variance / (variance + t)
    # The ratio of the two densities would overflow in float32, so this works with its logarithm.
    logit_at_zero = torch.sub(log_odds, torch.log1p(variance / t), alpha=half)
    energy, rate = abs2(r), gain / t
    logits = torch.addcmul(logit_at_zero, energy, rate, value=half).clamp_max_(_MAX_LOGIT)
    return logits.sigmoid_(), gain, energy, rate


def inclusion(
    message: Message, log_odds: Tensor, variance: Tensor, joint: bool = False
) -> tuple[Tensor, ...]:
    """The inclusion probability π and the gain k.

    ``log_odds`` = logit ρ and ``variance`` = v broadcast as the message's variance does.

    With ``joint``, a signal is (L, N) and each of its columns is zero as a whole. Then π has the
    shape (*batch, 1, N).
    """
    if not joint:
        return inclusion_terms(message, log_odds, variance)[:2]
    r, t, groups = message
    check_two_axes(groups.axes)
    half, gain = 1.0 if r.is_complex() else 0.5, variance / (variance + t)
    evidence = abs2(r) * (gain / t) - torch.log1p(variance / t)
    return (log_odds + half * evidence.sum(-2, keepdim=True)).sigmoid(), gain


def sparse_posterior(
    message: Message, log_odds: Tensor, variance: Tensor, joint: bool
) -> Posterior:
    """E[x | r] = π k r and Var[x | r] = π (k t + (1 − π) |k r|²). See :func:`inclusion`."""
    active, gain = inclusion(message, log_odds, variance, joint)
    slab_mean = gain * message.value
    scatter = gain * message.variance + (1 - active) * abs2(slab_mean)
    return Posterior(active * slab_mean, active * scatter)


def check_two_axes(axes: int) -> None:
    """Refuse signals that are not (L, N)."""
    if axes != 2:
        raise InputError(
            "JointlySparse takes signals of shape (L, N). Give the network "
            "MultipleVectors(A, L) in place of A, and y of shape (*batch, L, M)."
        )
