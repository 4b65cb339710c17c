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
    """Hold out ``fraction`` of ``examples`` (count, ...), from all over the file.

    So a file that is sorted by class has every class on both sides. Overlapping windows are held
    out in blocks, and those that share samples with a block do not train.

    A ``reach`` says that the examples are windows in the order of time, which overlap up to so many
    rows apart. The last ones are then held out, since a model is used on what comes later.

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
    order, reach = overlap_order(rows)
    # If nearly all the windows overlap, the gaps shrink until a fifth of the windows can train.
    reach = max(0, min(reach, total - held - max(2, total // 5)))
    # Each block loses ``reach`` rows on either side. Up to ten blocks may each be as short as one
    # gap, and more than ten must be four times as long. The gaps take at most half the other rows.
    blocks = max(1, min(10, held // reach), held // (4 * reach)) if reach else held
    while blocks > 1 and 2 * reach * blocks > (total - held) / 2:
        blocks //= 2
    validates, trains = torch.zeros(total, dtype=torch.bool), torch.ones(total, dtype=torch.bool)
    for block in range(blocks):
        size = held * (block + 1) // blocks - held * block // blocks
        before, through = ((total - held) * k // blocks for k in (block, block + 1))
        # The golden ratio places the blocks irregularly, in case classes take turns in the file.
        early = int((blocks - 1 - block) * _GOLDEN_RATIO % 1 * (through - before + 1))
        start = held * block // blocks + through - early
        validates[start : start + size] = True
        trains[max(0, start - reach) : start + size + reach] = False
    place = torch.from_numpy(order.argsort())
    return Split(trains[place].nonzero()[:, 0], validates[place].nonzero()[:, 0])
