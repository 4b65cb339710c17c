"""Credible sets: small sets of similar columns, each of which probably holds an effect."""

import numpy as np

from unrolled_vamp.tasks.sparse.sampling import SupportSamples

# The probability that a set holds an effect, and the least correlation between two of its columns.
# Both are SuSiE's defaults (Wang, Sarkar, Carbonetto and Stephens 2020).
_LEVEL, _PURITY = 0.95, 0.5
# Only the likeliest columns are searched, which bounds the time: this many, and four for each
# expected effect. A set starts only at a column with at least the given inclusion.
_CANDIDATES, _LEAST_INCLUSION = 256, 0.01


def credible_sets(posterior: SupportSamples, columns: np.ndarray) -> list[np.ndarray]:
    """Disjoint sets of the unit ``columns``, (n, R), that 95% of the drawn supports intersect.

    A set starts at its likeliest column. A correlated column joins it if it is a substitute, which
    means that it is drawn at least twice as often when the set is not as when the set is. Any other
    column carries an effect of its own.
    """
    order = np.argsort(-posterior.inclusion, kind="stable")
    order = order[: _CANDIDATES + 4 * round(posterior.inclusion.sum())]
    inclusion, columns = posterior.inclusion[order], columns[order]
    is_drawn = np.transpose([np.isin(order, support) for support in posterior.supports]).copy()
    is_correlated = abs(columns @ columns.T) >= _PURITY

    sets, taken, tried = [], np.zeros(len(order), bool), inclusion < _LEAST_INCLUSION
    for first in range(len(order)):
        # `is_hit` marks the draws that contain a member.
        members, eligible, is_hit = [first], is_correlated[first] & ~taken, is_drawn[first]
        while not tried[first]:
            eligible[members[-1]] = False
            if min(is_hit.mean(), inclusion[members].sum()) >= _LEVEL:
                sets.append(order[members])
                taken[members] = True
                break
            if not eligible.any() or inclusion[members].sum() + inclusion[eligible].sum() < _LEVEL:
                break
            for column in np.flatnonzero(eligible):
                beside, instead = (
                    np.count_nonzero(is_drawn[column] & d) for d in (is_hit, ~is_hit)
                )
                if instead * is_hit.sum() >= 2 * beside * (~is_hit).sum():
                    members.append(int(column))
                    eligible, is_hit = eligible & is_correlated[column], is_hit | is_drawn[column]
                    break
                eligible[column] = False
        tried[members] = True
    return sets
