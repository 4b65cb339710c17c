"""Whether examples are overlapping windows, and how far along the file the overlap reaches.

Examples of one class are alike too, but no more so with a shift to the left than to the right.
Both tests here look for that asymmetry, so neither takes a class for a recording.
"""

import math

import numpy as np
import scipy.signal

_PAIRS, _PROBES = 256, 64
_ENDING = 8  # Entries that must recur for a copy to count.
_SEARCHED_ENTRIES = 2**19  # on each side of a probe


def overlap_reach(examples: np.ndarray) -> int:
    """How many rows apart two of ``examples`` (count, N) may lie and still share samples.

    >>> recording = np.random.default_rng(0).normal(size=2000)
    >>> windows = np.lib.stride_tricks.sliding_window_view(recording, 64)
    >>> overlap_reach(windows[::4]), overlap_reach(windows[::64])
    (16, 0)
    """
    if len(examples) < 2 or examples.shape[1] < 4:
        return 0
    return max(_reach_of_hop(examples), _reach_of_copies(examples))


def _spread(count: int, most: int) -> np.ndarray:
    """Up to ``most`` rows from all over the file, at no regular step that its order could share."""
    return np.random.default_rng(0).choice(count, min(count, most), replace=False)


def _reach_of_hop(x: np.ndarray) -> int:
    """For windows at a fixed hop, even if each was then centred or scaled."""
    rows = _spread(len(x) - 1, min(_PAIRS, max(64, _SEARCHED_ENTRIES // x.shape[1])))
    first, second = (np.sign(np.diff(x[rows + k])).astype(np.complex128) for k in (0, 1))

    def by_shift(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return scipy.signal.fftconvolve(a, b[:, ::-1].conj(), axes=1).real.round(6)

    agreements, everywhere = by_shift(first, second), np.ones_like(first[:1])
    slopes = by_shift(abs(first).sum(0)[None], everywhere)
    slopes += by_shift(everywhere, abs(second).sum(0)[None])
    # The constant keeps a few slopes that agree by chance from beating many.
    shares = agreements.sum(0) / (slopes[0] / 2 + math.sqrt(len(rows)))
    best = int(shares.argmax())
    excess = agreements[:, best] - agreements[:, -1 - best]
    # By Hoeffding's bound, chance passes this at any of the shifts once in a thousand files.
    chance = math.sqrt(2 * math.log(1000 * len(shares)) * (excess @ excess))
    if shares[best] < 0.25 or excess.sum() <= chance:
        return 0
    return (x.shape[1] - 1) // abs(best - len(shares) // 2)


def _reach_of_copies(x: np.ndarray) -> int:
    """For unchanged windows at any hops, and for patches: an ending recurs on one side only."""
    length, radius = x.shape[1], max(2, _SEARCHED_ENTRIES // x.shape[1])
    size, found = min(_ENDING, length // 2), []
    for row in _spread(len(x), _PROBES):
        first, ending = max(0, row - radius), x[row, -size:]
        if (ending != ending[0]).any():  # Zeros and flat stretches recur anywhere.
            found.append(first + _rows_that_hold(x[first : row + radius + 1], ending) - row)
    found = [lags for lags in found if len(lags)]
    later = [lags.max() for lags in found if lags.min() > 0]
    earlier = [-lags.min() for lags in found if lags.max() < 0]
    more = max(later, earlier, key=len)
    if len(more) < 10 + 3 * (len(found) - len(more)):
        return 0
    # Windows a little further on share less than a whole ending.
    furthest = np.quantile(more, 0.75, method="higher")
    return int(furthest + 1) * (length - 1) // (length - size + 1)


def _rows_that_hold(x: np.ndarray, ending: np.ndarray) -> np.ndarray:
    """The rows in which these entries stand, anywhere but at the end."""
    places = x.shape[1] - len(ending)
    matches = np.ones((len(x), places), bool)
    for offset, entry in enumerate(ending):
        matches &= x[:, offset : offset + places] == entry
        if not matches.any():
            break
    return np.flatnonzero(matches.any(1))
