"""The columns among which each signal's supports are compared: all, or the few that matter."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.tasks.sparse.design import COHERENT, Design
from unrolled_vamp.tasks.sparse.supports import Model, Signal

# Without a factorization, the candidates are so many of a signal's strongest entries, and up to so
# many columns that are like those. A signal with far more entries than that is its own average, and
# the simulation shows how often such entries go astray.
_STRONGEST, _RIVALS = 16, 112


class Observed(NamedTuple):
    """The measurements of a batch, restated under Gaussian noise, as the supports need them."""

    modes: Tensor
    """Uᴴy, or y itself if the design is not factorized."""
    unreachable: Tensor
    """The energy of y outside the range of U."""
    noise_variance: Tensor
    """σ², or 0 if it is to be integrated out."""


def candidates(
    design: Design, observed: Observed, estimate: Tensor, centre: Tensor, rows: Sequence[int]
) -> Iterator[tuple[int, Tensor | slice, Model, Signal]]:
    """For each of these signals: its row, its candidate columns, and their model and measurements.

    The strongest entries are those of the largest ``centre``. All entries that are no candidates
    are held at their ``estimate``.
    """
    whole = Model.of(design) if design.is_factorized and rows else None
    for row in rows:
        y, unreachable, noise = (field[row] for field in observed)
        if whole is not None:
            yield row, slice(None), whole, Signal.of(y, unreachable, noise)
            continue
        numbers = abs2(centre[row]).topk(min(_STRONGEST, centre.shape[1])).indices
        columns = design.columns(numbers)
        overlaps = design.overlaps(numbers, columns).amax(0).index_fill(0, numbers, 0)
        rivals = overlaps.topk(min(_RIVALS, int((overlaps > COHERENT**2).sum()))).indices
        if len(rivals):
            numbers = torch.cat([numbers, rivals])
            columns = torch.cat([columns, design.columns(rivals)])
        y = y - design.operator.product(estimate[row].index_fill(0, numbers, 0))
        part = Dense(columns.T)
        modes = part.rotate(y)
        signal = Signal.of(modes, abs2(y - part.unrotate(modes)).sum(), noise)
        yield row, numbers, Model.of(design, (numbers, part)), signal
