"""Small sets of similar columns that each hold an effect."""

import numpy as np

from unrolled_vamp.tasks.sparse.sampling import Posterior

LEVEL = 0.95
_PURITY = 0.5  # the least correlation within a set, as in SuSiE
_CANDIDATES = 256


def credible_sets(posterior: Posterior, columns: np.ndarray) -> list[np.ndarray]:
    """Disjoint sets of the unit ``columns``, (n, R), that 95% of the drawn supports meet.

    A set grows from its likeliest column, by those that take its place in the draws that miss it.
    """
    order = np.argsort(-posterior.inclusion, kind="stable")
    order = order[: _CANDIDATES + 4 * round(posterior.inclusion.sum())]
    inclusion, columns = posterior.inclusion[order], columns[order]
    places = np.full(len(posterior.inclusion), len(order))
    places[order] = np.arange(len(order))
    drawn = np.zeros((len(order) + 1, len(posterior.supports)), bool)
    for draw, support in enumerate(posterior.supports):
        drawn[places[support], draw] = True
    alike = abs(columns @ columns.T) >= _PURITY

    sets, taken, tried = [], np.zeros(len(order), bool), inclusion < 0.01
    for lead in range(len(order)):
        members, rivals, met = [lead], alike[lead] & ~taken, drawn[lead]
        while not tried[lead]:
            rivals[members[-1]] = False
            if min(met.mean(), inclusion[members].sum()) >= LEVEL:
                sets.append(order[members])
                taken[members] = True
                break
            if not rivals.any() or inclusion[members].sum() + inclusion[rivals].sum() < LEVEL:
                break
            for rival in np.flatnonzero(rivals):
                beside, instead = (np.count_nonzero(drawn[rival] & each) for each in (met, ~met))
                if instead * met.sum() >= 2 * beside * (~met).sum():
                    members.append(int(rival))
                    rivals, met = rivals & alike[rival], met | drawn[rival]
                    break
                rivals[rival] = False  # It is another effect.
        tried[members] = True
    return sets
