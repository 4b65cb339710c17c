"""The inclusions and confidence intervals of ``reconstruct``, computed when they are first read."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2, matmul, to_precision
from unrolled_vamp.tasks.sparse.audit import Outcome
from unrolled_vamp.tasks.sparse.design import Design
from unrolled_vamp.tasks.sparse.sampling import sample
from unrolled_vamp.tasks.sparse.supports import Model, Signal

FIELDS = ("inclusion", "unbiased", "standard_error")
# The sampler's moves for each signal, which take about 0.2 s. Chosen by experiment.
_MOVES = 1000
# A prior that is fitted to fewer clear entries than this can come to include noise. By experiment.
_FEW_ENTRIES = 8


class EntryStatistics(NamedTuple):
    """What a result keeps of a chunk of signals, until its inclusions or intervals are read.

    The first five fields are those of :class:`Outcome`.
    """

    active: Tensor
    centre: Tensor
    centre_variance: Tensor
    modes: Tensor
    unreachable: Tensor
    known_noise: Tensor
    """σ² in the units of the scaled y if it is known, and otherwise 0."""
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
    design: Design, basis: Tensor | None, chunk: EntryStatistics, shape: tuple[int, ...]
) -> dict[str, Tensor]:
    """The ``FIELDS`` by name, for signals of this shape. Inclusions are the coefficients'."""
    active, centre, variance, scale = (
        field.to(design.group.device, copy=True)
        for field in (chunk.active, chunk.centre, chunk.centre_variance, chunk.scale)
    )
    if rows := chunk.needs_sampling.nonzero().flatten().tolist():
        model = Model.of(design)
        for row in rows:
            signal = Signal.of(chunk.modes[row], chunk.unreachable[row], chunk.known_noise[row])
            samples = sample(model, signal, active[row], _MOVES)
            active[row], centre[row], variance[row] = map(torch.from_numpy, samples[:3])
    centre, variance = design.expand_interval(centre, variance)
    if basis is not None:
        gains = abs2(basis).T
        centre, variance = matmul(centre, basis.T), variance.nan_to_num(posinf=0) @ gains
        # An entry to which an unmeasured coefficient contributes beyond rounding has no interval.
        variance = variance.masked_fill(gains[design.is_zero].sum(0) > 1e-24, torch.inf)
    fields = (
        design.expand_inclusion(active) * scale.sign().where(scale >= 0, torch.nan),
        (centre * scale).unflatten(1, shape),
        torch.where(variance.isinf(), variance, variance.sqrt() * scale).unflatten(1, shape),
    )
    return {
        name: to_precision(field, active).to(chunk.scale.device)
        for name, field in zip(FIELDS, fields, strict=True)
    }
