"""The inclusions and confidence intervals of ``reconstruct``, computed when they are first read."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2, to_precision
from unrolled_vamp.tasks.sparse.audit import Outcome
from unrolled_vamp.tasks.sparse.bases import Atoms
from unrolled_vamp.tasks.sparse.candidates import Observed, candidates
from unrolled_vamp.tasks.sparse.design import Design
from unrolled_vamp.tasks.sparse.sampling import sample

FIELDS = ("inclusion", "unbiased", "standard_error")
# The sampler's moves for each signal, which take about 0.2 s. Chosen by experiment.
_MOVES = 1000
# A prior that is fitted to fewer clear entries than this can come to include noise. By experiment.
_FEW_ENTRIES = 8


class EntryStatistics(NamedTuple):
    """What a result keeps of a chunk of signals, until its inclusions or intervals are read.

    The first four fields are those of :class:`Outcome`.
    """

    estimate: Tensor
    active: Tensor
    centre: Tensor
    centre_variance: Tensor
    observed: Observed
    """The scaled y, with its σ² only if that is known."""
    scale: Tensor
    """The number that y was divided by: 0 for a y of zeros, and NaN for one that is not finite."""
    needs_sampling: Tensor


def needs_sampling(design: Design, best: Outcome) -> Tensor:
    """For which signals VAMP's own inclusions cannot be trusted.

    That is so where columns are alike, where few entries stand out from the noise, and where the
    estimate comes from a Gaussian prior, which includes every entry.
    """
    # Noise alone exceeds this level somewhere in fewer than one signal in a hundred.
    threshold = 2 * math.log(100 * design.operator.columns) * best.centre_variance
    has_few = ((abs2(best.centre) > threshold).sum(1) < _FEW_ENTRIES) & (best.active > 0.5).any(1)
    return (has_few & ~best.is_good) | (best.active == 1).all(1) | design.is_coherent


def entry_fields(
    design: Design, atoms: Atoms | None, chunk: EntryStatistics, shape: tuple[int, ...]
) -> dict[str, Tensor]:
    """The ``FIELDS`` by name, for signals of this shape. Inclusions are the coefficients'."""
    estimate, active, centre, variance, scale, *observed = (
        field.to(design.group.device, copy=True)
        for field in (*chunk[:4], chunk.scale, *chunk.observed)
    )
    rows = chunk.needs_sampling.nonzero().flatten().tolist()
    for row, some, model, signal in candidates(design, Observed(*observed), estimate, centre, rows):
        samples = sample(model, signal, active[row, some], _MOVES)
        # The entries that are held fixed add an error, which only VAMP's variance counts.
        least = variance[row, some] * (not design.is_factorized)
        for field, values in zip((active, centre, variance), samples[:3], strict=True):
            field[row, some] = torch.from_numpy(values).to(field)
        variance[row, some] = variance[row, some].maximum(least)
    centre, variance = design.expand_interval(centre, variance)
    if atoms is not None:
        centre, variance = atoms.synthesize(centre), atoms.spread(variance.nan_to_num(posinf=0))
        # An entry to which an unmeasured coefficient contributes beyond rounding has no interval.
        variance = variance.masked_fill(atoms.spread(design.is_zero.double()) > 1e-24, torch.inf)
    fields = (
        design.expand_inclusion(active) * scale.sign().where(scale >= 0, torch.nan),
        (centre * scale).unflatten(1, shape),
        torch.where(variance.isinf(), variance, variance.sqrt() * scale).unflatten(1, shape),
    )
    return {
        name: to_precision(field, active).to(chunk.scale.device)
        for name, field in zip(FIELDS, fields, strict=True)
    }
