"""Why an estimate is or is not reliable, and what to do about it."""

from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.networks.health import Health

# An estimate has failed above this NMSE, −10 dB. It is reliable if its predicted NMSE is below
# about a third of that, which leaves 5 dB for the error of the prediction.
FAILURE_NMSE, RELIABLE_NMSE = 0.1, 0.03
# A picture's error is compared with its variance, so that its brightness does not count. Half of
# the level of failure leaves the 3 dB by which the learned error map can be off.
RELIABLE_CONTRAST_NMSE = FAILURE_NMSE / 2
# Noise counts as strong above this share of the measurements' power.
NOISY_SHARE = 0.05


class Verdict(IntEnum):
    """One signal's verdict. Only ``RELIABLE`` vouches for the estimate.

    >>> Verdict.NOISY.reason
    'the noise is too strong'
    """

    reason: str
    advice: str

    def __new__(cls, code: int, reason: str = "", advice: str = "") -> "Verdict":
        verdict = int.__new__(cls, code)
        verdict._value_, verdict.reason, verdict.advice = code, reason, advice
        return verdict

    RELIABLE = 0, "the predicted error is small", ""
    NOT_FINITE = 1, "y is all NaN or missing, or holds infinity", "Repair or remove these signals."
    NOISY = 2, "the noise is too strong", "Average repeated measurements, or take more of them."
    TOO_DENSE = (
        3,
        "the signal is not sparse enough for what the matrix measures",
        "Take more measurements, name a basis in which the signal is sparse, or train a model on "
        "example signals.",
    )
    AMBIGUOUS = (
        4,
        "columns of the matrix are so alike that other signals fit as well",
        "Merge similar columns, use a coarser grid, or add measurements that tell them apart.",
    )
    UNDETERMINED = (
        5,
        "missing measurements, or zero or duplicate columns, leave a part of the signal unknown",
        "Remove or merge the undetermined unknowns, or measure them.",
    )
    WEAK_COLUMNS = (
        6,
        "the unknowns behind the shortest columns lie under the noise",
        "Measure those unknowns more strongly, or leave them out.",
    )
    DIVERGED = (
        7,
        "the iteration diverged",
        "Check that the matrix and the units are the right ones, or use more damping. A sparse or "
        "spatially coupled matrix needs AMP.",
    )
    UNFAMILIAR = (
        8,
        "the measurements look unlike those the model was trained on",
        "Check their units and offset, or train a model on such signals.",
    )
    INACCURATE = (
        9,
        "the model's predicted error is large",
        "Train a model on such signals and such noise, or take more measurements.",
    )
    UNCHECKED = (
        10,
        "this kind of network cannot predict its own error",
        "Evaluate it on known signals, or compare it with reconstruct(A, y).",
    )
    OSCILLATES = 11, "the iteration oscillates", "Use more damping, such as damping=0.5."
    MISFITS = (
        12,
        "the estimate does not fit the measurements",
        "Check that the matrix, the prior and the units are the right ones.",
    )
    UNKNOWN = (
        13,
        "the error is unknown, since the measurements cannot show it",
        "Give the noise variance, evaluate on known signals, or measure so that all entries mix.",
    )
    UNSCALED = (
        14,
        "the error is unknown, since signs with little or no noise do not show the size of x",
        "Compare directions, or add noise of a known variance before the signs are taken.",
    )
    OUTLIERS = (
        15,
        "the residual shows outliers among the measurements",
        "Use reconstruct, which sets outliers aside by default. If it leaves some, give them the "
        "weight 0, or pass likelihood=Outliers(noise_variance, fraction, outlier_variance) with "
        "rough guesses.",
    )
    UNEVEN_NOISE = (
        16,
        "the residual shows uneven noise, stronger in some measurements than in others",
        "Pass weights=, with the inverse of each measurement's noise variance.",
    )
    CORRELATED_NOISE = (
        17,
        "the residual shows correlated noise, such as a drift or a hum",
        "Whiten it: multiply A and y by the inverse Cholesky factor of the noise's covariance. If "
        "the noise is known to be white, check the operator.",
    )
    WRONG_OPERATOR = (
        18,
        "the residual is more than noise, which suggests a wrong operator",
        "Check that the matrix is the one that measured y, with its gains and the order of its "
        "rows, that the sensor is linear, and that a given noise variance is not too small.",
    )
    UNMEASURED = (
        19,
        "the measurements miss a part of the signal, as a simulation of them shows",
        "Measure the entries, frequencies or directions that are left out, widen the sensor's "
        "range, or make each measurement mix all entries with random signs. Under a sparse or "
        "spatially coupled matrix, use AMP, which gives each entry a variance of its own.",
    )


Case = tuple[Tensor | bool, Verdict]


def allowed_picture_error(pictures: Tensor, axes: int) -> Tensor:
    """The largest mean squared error that is reliable, for pictures along the last ``axes``."""
    pixels = pictures.flatten(-axes)
    return RELIABLE_CONTRAST_NMSE * abs2(pixels - pixels.mean(-1, keepdim=True)).mean(-1)


def judge(
    error: Tensor,
    energy: Tensor,
    is_finite: Tensor,
    health: Health,
    *,
    objections: Sequence[Case] = (),
    causes: Sequence[Case] = (),
    blind_spots: Sequence[Case] = (),
    allowed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each signal's predicted NMSE and verdict, from its expected ‖x̂ − x‖² and its ‖x̂‖².

    Args:
        is_finite: whether its measurements are.
        objections: what makes it unreliable whatever its error is.
        causes: what may explain a large error, the likeliest first.
        blind_spots: what makes a small error unknown. Its predicted NMSE is then NaN.
        allowed: the largest error that is reliable; by default ``RELIABLE_NMSE`` of the energy.
    """
    is_large = ~(error <= (RELIABLE_NMSE * energy if allowed is None else allowed))
    cases = [
        (~is_finite, Verdict.NOT_FINITE),
        *objections,
        *((is_large & holds, verdict) for holds, verdict in causes),
        (health.diverged, Verdict.DIVERGED),
        (health.oscillates, Verdict.OSCILLATES),
        (health.misfits, Verdict.MISFITS),
        (is_large, Verdict.INACCURATE),
        *blind_spots,
    ]
    verdicts = torch.zeros_like(is_finite, dtype=torch.long)
    for holds, verdict in reversed(cases):
        verdicts = verdicts.masked_fill(torch.ones_like(is_finite) & holds, int(verdict))
    predicted = torch.where(error == 0, 0.0, error / (error + energy)).nan_to_num(1.0)
    predicted = predicted.masked_fill(health.misfits | health.oscillates & ~is_large, 1.0)
    for holds, _ in blind_spots:
        predicted = predicted.masked_fill(~is_large & holds, torch.nan)
    return predicted.masked_fill(~is_finite | health.diverged, torch.inf), verdicts


def list_some(indices: Tensor, first: int = 0, most: int = 20) -> str:
    """Indices as text, counted from ``first``."""
    shown = ", ".join(str(index + first) for index in indices[:most].tolist())
    return shown if len(indices) <= most else f"{shown} and {len(indices) - most:,} more"


def summarize(verdicts: Tensor, first: int = 0) -> str:
    """How many signals are unreliable, which ones, why, and what to do.

    >>> print(summarize(torch.tensor([0, 1, 0])))
    1 of 3 signals unreliable.
      1 (signal 1): y is all NaN or missing, or holds infinity. Repair or remove these signals.
    """
    verdicts = verdicts.flatten()
    lines = [f"{int(verdicts.count_nonzero()):,} of {len(verdicts):,} signals unreliable."]
    for verdict in map(Verdict, verdicts[verdicts > 0].unique().tolist()):
        rows = (verdicts == verdict).nonzero().squeeze(1)
        which = f"signal{'s' * (len(rows) > 1)} {list_some(rows, first, 5)}"
        lines.append(f"  {len(rows):,} ({which}): {verdict.reason}. {verdict.advice}")
    return "\n".join(lines)
