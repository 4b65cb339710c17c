"""Which examples train and which validate."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import to_precision
from unrolled_vamp.training.overlap import overlap_order

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class Split(NamedTuple):
    """Row numbers, in rising order. A row that overlaps a validation row is in neither."""

    training: Tensor
    validation: Tensor


def split_examples(examples: Tensor, fraction: float = 0.1, reach: int | None = None) -> Split:
    """Hold out ``fraction`` of ``examples`` (count, ...) to validate on.

    Separate examples come from all over the file, so one that is sorted by class has every class on
    both sides. Overlapping windows come from the end of each recording, since a model is used on
    what comes later. Those that share samples with them do not train.

    A ``reach`` says that the examples are one recording's windows in the order of time, which
    overlap up to so many rows apart. Without it, the overlaps are found from the numbers.

    >>> split_examples(torch.eye(20)[:, :3], fraction=0.2).validation
    tensor([ 0,  8, 11, 19])
    """
    total = len(examples)
    if total < 2:
        raise InputError(f"Training needs at least 2 example signals, not {total}.")
    held = min(total - 1, math.ceil(fraction * total))
    if reach is not None:
        return Split(torch.arange(max(2, total - held - reach)), torch.arange(total - held, total))
    rows = to_precision(examples, examples).reshape(total, -1).numpy(force=True)
    order, reach, ends = overlap_order(rows)
    # If nearly all the windows overlap, the gaps shrink until a fifth of the windows can train.
    reach = max(0, min(reach, total - held - max(2, total // 5)))
    # Each block loses ``reach`` rows on either side. Up to ten blocks may each be as short as one
    # gap, and more than ten must be four times as long. The gaps take at most half the other rows.
    blocks = max(1, min(10, held // reach), held // (4 * reach)) if reach else held
    while blocks > 1 and 2 * reach * blocks > (total - held) / 2:
        blocks //= 2
    validates, trains = torch.zeros(total, dtype=torch.bool), torch.ones(total, dtype=torch.bool)
    start = total
    for block in reversed(range(blocks)):
        size = held * (block + 1) // blocks - held * block // blocks
        before, through = ((total - held) * k // blocks for k in (block, block + 1))
        # The golden ratio places the blocks irregularly, in case classes take turns in the file.
        early = int((blocks - 1 - block) * _GOLDEN_RATIO % 1 * (through - before + 1))
        stop = held * block // blocks + through - early + size
        # The block moves to the end of its recording, or up to the block that is already there.
        start = min(start, int(ends[ends.searchsorted(stop)])) - size
        validates[start : start + size] = True
        trains[max(0, start - reach) : start + size + reach] = False
    place = torch.from_numpy(order.argsort())
    return Split(trains[place].nonzero()[:, 0], validates[place].nonzero()[:, 0])
