"""Detect examples that are overlapping windows of a recording, so that validation does not leak.

A window matches the next one when it is shifted one way, and not when it is shifted the other way.
Examples of one class are alike too, but equally so in both directions. Both tests here look for
that asymmetry, so neither mistakes a class for a recording. Their thresholds were chosen by
experiment.
"""

import math

import numpy as np
import scipy.signal

# These bound the cost: the pairs of neighbours that are compared, the rows whose last entries are
# searched for, and the entries that are searched on each side of such a row.
_PAIRS, _PROBES, _SEARCHED_ENTRIES = 256, 64, 2**19
_ENDING = 8
"""A row's last entries must recur in this number to count as a copy."""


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


def _random_rows(count: int, most: int) -> np.ndarray:
    """Up to ``most`` of ``count`` rows. A regular step could coincide with the file's order."""
    return np.random.default_rng(0).choice(count, min(count, most), replace=False)


def _reach_of_hop(x: np.ndarray) -> int:
    """The reach of windows at a fixed hop, even if each was then centred or scaled.

    The signs of each row's slopes are correlated with the next row's. The hop is the shift at which
    they agree most, if they agree significantly more than at the opposite shift.
    """
    rows = _random_rows(len(x) - 1, min(_PAIRS, max(64, _SEARCHED_ENTRIES // x.shape[1])))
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


def _reach_of_copies(x: np.ndarray) -> int:
    """The reach of unchanged windows at any hops, and of a picture's patches.

    A row's last entries then recur inside later rows only, or inside earlier rows only.
    """
    length, radius = x.shape[1], max(2, _SEARCHED_ENTRIES // x.shape[1])
    size, found = min(_ENDING, length // 2), []
    for row in _random_rows(len(x), _PROBES):
        first, ending = max(0, row - radius), x[row, -size:]
        if (ending != ending[0]).any():  # Zeros and flat stretches recur anywhere.
            found.append(first + _rows_that_hold(x[first : row + radius + 1], ending) - row)
    found = [lags for lags in found if len(lags)]
    later = [lags.max() for lags in found if lags.min() > 0]
    earlier = [-lags.min() for lags in found if lags.max() < 0]
    more = max(later, earlier, key=len)
    if len(more) < 10 + 3 * (len(found) - len(more)):
        return 0
    # Rows a little further on still overlap, by fewer entries than were searched for.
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
