"""Tests of whether a matrix's right singular vectors V look uniformly random (Haar).

Each compares a statistic with its spread under a Haar V. The margins were chosen by experiment, so
that a truly random matrix almost never fails. Passing proves nothing.
"""

import math

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2

_SAMPLED_COLUMNS = 512  # Only about this many columns are compared with all the others.


def uneven_columns(lengths: Tensor, squares: Tensor) -> Tensor:
    """Whether the squared column ``lengths`` (..., N) vary more than they would under a Haar V.

    Under a Haar V their variance is 2 Var(s²) / (N + 2). ``squares`` holds the squared singular
    values s², or any array with the same norm, such as the entries of the Gram matrix.
    """
    columns, mean = lengths.shape[-1], lengths.mean(-1)
    chance = 2 * (squares.square().sum(-1) / columns - mean.square()) / (columns + 2)
    allowed = chance * (1.5 + 14 / math.sqrt(columns)) + 1e-4 * mean.square()
    return lengths.var(-1, correction=0) > allowed


def has_uneven_columns(matrix: Tensor) -> Tensor:
    """:func:`uneven_columns` for matrices (..., M, N) whose singular values are not known."""
    gram = matrix.mH @ matrix if matrix.shape[-2] > matrix.shape[-1] else matrix @ matrix.mH
    return uneven_columns(abs2(matrix).sum(-2), gram.abs().flatten(-2))


@torch.no_grad()
def looks_haar(singular_values: Tensor, right: Tensor) -> bool:
    """Whether the singular vectors in the rows of ``right`` (R, N) look random.

    They do not if some columns of A weigh much more than others, or are zero, repeated or strongly
    correlated.
    """
    squares, columns = singular_values.square(), right.shape[1]
    # For a random V, the entries of V diag(w) Vᴴ − mean(w) I have variance Var(w) / N.
    weights = squares / (squares + squares.median())
    mean = weights.sum() / columns
    spread = weights.square().sum() / columns - mean**2 + 1e-6
    is_uneven = (weights @ abs2(right)).var(correction=0) > spread * (0.02 + 10 / columns)
    chosen = torch.arange(0, columns, 1 + columns // _SAMPLED_COLUMNS, device=right.device)
    rows = (right[:, chosen].mH * weights) @ right
    rows[torch.arange(len(chosen)), chosen] -= mean
    neighbours = (weights[:, None] * right[:, 1:].conj() * right[:, :-1]).sum() / columns
    are_alike = abs2(rows).max() > spread / columns * 100 * (1 + 10 / len(squares))
    return not (is_uneven or are_alike or abs2(neighbours) > spread * (0.01 + 50 / columns**2))
