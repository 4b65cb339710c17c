"""Detect examples that are overlapping windows of a recording, so that validation does not leak.

A window matches the next one when it is shifted one way, and not when it is shifted the other way.
Examples of one class are alike too, but equally so in both directions. Both tests here look for
that asymmetry, so neither mistakes a class for a recording. Their thresholds were chosen by
experiment.
"""

import math
from typing import Any

import numpy as np
import scipy.signal
import scipy.sparse.csgraph

# These bound the cost: the pairs of neighbours whose slopes are compared, and their entries.
_PAIRS, _COMPARED_ENTRIES = 256, 2**19


def overlap_order(examples: np.ndarray) -> tuple[np.ndarray, int, np.ndarray]:
    """An order of ``examples`` (count, N), their reach in it, and where each recording ends.

    It is the file's order, unless the examples are windows that have been shuffled. The reach is
    how far apart two may lie and share samples. Each example that shares none is a recording.

    >>> recording = np.random.default_rng(0).normal(size=2000)
    >>> windows = np.lib.stride_tricks.sliding_window_view(recording, 64)
    >>> overlap_order(windows[::4])[1:], overlap_order(windows[::64])[1]
    ((17, array([485])), 0)
    """
    (count, length), order = examples.shape, np.arange(len(examples))
    if count < 2 or length < 4:
        return order, 0, order + 1
    (first, second), reach = _continuations(examples), _reach_of_hop(examples)
    if len(first) < max(10, count / 10):  # So few copies may be chance.
        return order, reach, order[-1:] + 1 if reach else order + 1
    if not reach and np.median(abs(first - second)) > count / 5:
        # This ordering keeps linked rows close, which puts the windows back in a row.
        links = scipy.sparse.csr_array((np.ones(len(first)), (first, second)), (count, count))
        order = scipy.sparse.csgraph.reverse_cuthill_mckee(links).astype(np.int64)
    place = order.argsort()
    near, far = np.sort([place[first], place[second]], axis=0)
    furthest = np.quantile(far - near, 0.99, method="higher")
    # Rows a little further on still overlap, by fewer entries than were searched for.
    reach = max(reach, int(furthest + 1) * length // (length - _copy_size(length)))
    # A recording ends where every link that has begun has ended.
    spanning = (np.bincount(near, minlength=count) - np.bincount(far, minlength=count)).cumsum()
    return order, reach, np.flatnonzero(spanning == 0) + 1


def _reach_of_hop(x: np.ndarray) -> int:
    """The reach of windows at a fixed hop, even if each was then centred or scaled.

    The signs of each row's slopes are correlated with the next row's. The hop is the shift at which
    they agree most, if they agree significantly more than at the opposite shift.
    """
    # The pairs are drawn at random, since a regular step could coincide with the file's order.
    pairs = min(len(x) - 1, _PAIRS, max(16, _COMPARED_ENTRIES // x.shape[1]))
    rows = np.random.default_rng(0).choice(len(x) - 1, pairs, replace=False)
    first, second = (np.sign(np.diff(x[rows + k])).astype(np.complex128) for k in (0, 1))

    def by_shift(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return scipy.signal.fftconvolve(a, b[:, ::-1].conj(), axes=1).real.round(6)

    agreements, everywhere = by_shift(first, second), np.ones_like(first[:1])
    slopes = by_shift(abs(first).sum(0)[None], everywhere)
    slopes += by_shift(everywhere, abs(second).sum(0)[None])
    # At large shifts few slopes overlap. The added root keeps their chance agreement from winning.
    shares = agreements.sum(0) / (slopes[0] / 2 + math.sqrt(len(rows)))
    best = int(shares.argmax())
    excess = agreements[:, best] - agreements[:, -1 - best]
    # By Hoeffding's bound, chance passes this at any of the shifts once in a thousand files.
    chance = math.sqrt(2 * math.log(1000 * len(shares)) * (excess @ excess))
    if shares[best] < 0.25 or excess.sum() <= chance:
        return 0
    return (x.shape[1] - 1) // abs(best - len(shares) // 2)


def _continuations(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of rows (i, j) in which row j begins with a copy of the end of row i.

    These are unchanged windows at any hops, or a picture's patches, in any order.
    """
    length, size = x.shape[1], _copy_size(x.shape[1])
    places = length - size + 1
    # A random combination of each run of entries serves as its hash.
    weights = np.random.default_rng(0).normal(size=size)
    runs: Any = sum(weight * x[:, k : k + places].real for k, weight in enumerate(weights))
    # Zeros, flat stretches and patterns of two values recur anywhere.
    varies = np.count_nonzero(np.diff(np.sort(x[:, :size].real)), axis=1) >= 2
    beginnings, rows = np.unique(runs[varies, 0], return_index=True)
    first, hop = np.nonzero(np.isin(runs[:, 1:], beginnings))
    hop = hop + 1
    second = np.flatnonzero(varies)[rows[np.searchsorted(beginnings, runs[first, hop])]]
    goes_on = runs[first, -1] == runs[second, -1 - hop]
    is_rotation = (x[first, 0] == x[second, -hop]) & (x[first, hop - 1] == x[second, -1])
    return first[goes_on & ~is_rotation], second[goes_on & ~is_rotation]


def _copy_size(length: int) -> int:
    """How many entries two rows must share to count as overlapping."""
    return min(length // 2, max(8, min(32, length // 8)))
