"""How to split a large batch into chunks, so that temporary arrays stay small."""

import torch
from torch import Tensor

# The number of entries in a chunk's largest temporary array. Both were chosen by experiment. A CPU
# is fastest while temporaries fit in its cache, and a GPU needs large arrays to keep it busy.
CPU_ENTRIES = 2**19
GPU_ENTRIES = 2**24


def chunk_size(entries_each: int, device: torch.device | str = "cpu") -> int:
    """How many items to process at once, if each needs a temporary of ``entries_each`` entries.

    >>> chunk_size(1024), chunk_size(1024, "cuda"), chunk_size(10**9)
    (512, 16384, 1)
    """
    budget = CPU_ENTRIES if torch.device(device).type == "cpu" else GPU_ENTRIES
    return max(1, budget // max(1, entries_each))


def chunks(items: Tensor, entries_each: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Split ``items`` along ``dim`` into chunks of :func:`chunk_size` items, for their device.

    An empty batch gives one empty chunk, so the results can always be concatenated.

    >>> [len(chunk) for chunk in chunks(torch.zeros(5, 3), entries_each=2**18)]
    [2, 2, 1]
    """
    return items.split(chunk_size(entries_each, items.device), dim)
