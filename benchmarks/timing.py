"""Timing that a busy machine disturbs as little as possible."""

import statistics
import time

import torch


def median_seconds(*functions, repeats=21):
    """Each function's median time. They take turns, so that a slow spell hits all alike."""
    times = [[] for _ in functions]
    for _ in range(repeats):
        for function, record in zip(functions, times, strict=True):
            function()  # Its weights are then in cache, as they are in a loop over batches.
            synchronize()
            start = time.perf_counter()
            function()
            synchronize()
            record.append(time.perf_counter() - start)
    return [statistics.median(record) for record in times]


def synchronize():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
