"""Finds what real tables hold besides data: rounding errors, repeated rows and stray cells."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.stats

from unrolled_vamp.core.entries import check_unmasked
from unrolled_vamp.core.errors import InputError

# The range of a column, over its largest value, that a few hundred roundings in float64 can cause,
# and that a few in float32 can.
_DOUBLE_ROUNDING, _SINGLE_ROUNDING = 1e-13, 3e-7
# A difference of large numbers, such as a duration from two timestamps, has their rounding errors.
# Those may be this large beside the difference, or this large in all if it should have been 0.
_CANCELLATION, _RESIDUE = 1e-3, 1e-10
# Such errors are a few units of the large numbers' last bit. So their range has at most this many
# significant bits, and they take about two values for each power of two that those numbers span.
_CANCELLATION_BITS, _CANCELLATION_VALUES = 6, 32

# The sum of the columns' entropies, over the entropy of the rows, is 1 for crossed factors, under 2
# for a one-hot code, 2 to 3 for nested codes, and p for p continuous columns.
_CATEGORICAL_REDUNDANCY = 2.99
# With this many distinct rows for each column, a fit to their means loses next to nothing. This is
# the usual rule of thumb for least squares.
_ROWS_PER_COLUMN = 10
# Equal rows are separate trials, as in binomial data, if at least a quarter of them have mixed
# labels, and if there are too many distinct rows for a linear model to learn them by heart.
_OUTCOMES_PER_ROW, _TRIAL_ROWS_PER_COLUMN = 1.25, 3
# y counts as continuous if this share of the distinct rows have a value of their own.
_CONTINUOUS_SHARE = 0.9
# Integer weights are expanded into about this many rows at most, which bounds their memory.
_MOST_COPIES = 100_000

# A stray cell is this many times further from its column's median than the bulk of the column
# reaches, which is about 8 deviations for a Gaussian. Strays are at most the given share of a
# column, and of the rows. All three were chosen by experiment.
_GAP, _STRAY_CELLS, _STRAY_ROWS = 3.0, 0.05, 0.1


def without_rounding(table: np.ndarray) -> np.ndarray:
    """The table, with each column that varies only by rounding errors made exactly constant."""
    low, spread, size = table.min(0), np.ptp(table, 0), abs(table).max(0)
    is_narrow = spread <= _CANCELLATION * size
    has_few_bits = np.ldexp(np.frexp(spread)[0], _CANCELLATION_BITS) % 1 == 0
    is_cancelled = has_few_bits & (is_narrow | (size < _RESIDUE))
    is_constant = spread <= _DOUBLE_ROUNDING * size
    is_exact = spread % 0.25 == 0  # Whole numbers, such as dates, have no rounding errors.
    for column in np.flatnonzero((is_cancelled | (spread <= _SINGLE_ROUNDING * size)) & ~is_exact):
        most = _CANCELLATION_VALUES if is_cancelled[column] else 5  # or two roundings either way
        is_constant[column] |= len(np.unique(table[:, column])) <= most
    return np.where(is_constant, low * is_narrow, table)


def distinct_rows(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first copy of each distinct row, and for every row the number of its distinct row.

    The distinct rows are numbered in an order that does not depend on the table's own.
    """
    rows = np.add(table, 0.0, order="C")  # Adding 0 turns −0 into 0, so that their bytes are equal.
    as_bytes = rows.view(f"V{rows[0].nbytes}").ravel()
    return np.unique(as_bytes, return_index=True, return_inverse=True)[1:]


def is_categorical(distinct: np.ndarray) -> bool:
    """Whether these distinct rows are combinations of a few categories, which recur by chance.

    If so, the columns hold little more information than it takes to tell the rows apart. Rows
    with far more information than that are equal only if they describe the same subject.
    """
    last, first = (scipy.stats.rankdata(distinct, method, axis=0) for method in ("max", "min"))
    entropies = -np.log((last - first + 1) / len(distinct)).mean(0)
    return bool(entropies.sum() <= _CATEGORICAL_REDUNDANCY * np.log(len(distinct)))


class Observations(NamedTuple):
    """The rows of a table whose noise can be taken to be independent."""

    X: np.ndarray
    y: np.ndarray
    """(rows, targets). Where rows were merged, this is their weighted mean."""
    weights: np.ndarray
    """The rows' weights, whose mean is 1."""
    scatter: np.ndarray
    """The variance of the merged rows' y about their mean, (rows, targets)."""
    origins: np.ndarray
    """The number of the first row of the user's table that each one stands for."""


def observations(
    X: np.ndarray, y: np.ndarray, sample_weight: Any, are_labels: bool = False
) -> Observations:
    """The independent rows of a table. An integer weight gives the same as so many copies.

    Rows with equal features share whatever the features do not explain, so they become one row
    with their mean y and their total weight. That leaves weighted least squares unchanged, and a
    row that is left out has no copy to be predicted from. Labels have no mean, so only rows with
    equal labels are merged. Rows that fall into a few categories are separate subjects, and stay
    apart.
    """
    weights = checked_weights(sample_weight, len(X))
    used = np.flatnonzero(weights)
    X, y, weights = without_rounding(X[used]), without_rounding(y[used]), weights[used]
    firsts, group = distinct_rows(X)
    pairs = distinct_rows(np.c_[group, y])
    has_repeats = len(firsts) < len(X) or weights.max() > 1
    are_subjects = has_repeats and _are_subjects(X[firsts], len(pairs[0]), are_labels)
    if are_subjects or are_labels:
        firsts, group = pairs
    # Equal values of a continuous y are copies. Those of a rating or a count are not, and neither
    # are those of a y that is an exact function of the category.
    values = len(distinct_rows(y)[0])
    is_discrete = are_labels or values < _CONTINUOUS_SHARE * len(firsts) or values <= X.shape[1] + 1
    copies = np.ones(len(firsts), int)
    if are_subjects and is_discrete:
        counts = np.bincount(group, None if (weights % 1).any() else weights)
        copies = np.ceil(counts * min(1, max(_MOST_COPIES, len(X)) / counts.sum())).astype(int)
    totals = np.bincount(group, weights)
    averaging = scipy.sparse.csr_array((weights / totals[group], (group, np.arange(len(X)))))
    means = y[firsts] + averaging @ (y - y[firsts][group])  # This is exact for copies.
    scatter = averaging @ np.square(y - means[group])
    rows = np.arange(len(firsts)).repeat(copies)
    shares = (totals / copies)[rows]
    return Observations(
        X[firsts[rows]], means[rows], shares / shares.mean(), scatter[rows], used[firsts[rows]]
    )


def _are_subjects(distinct: np.ndarray, outcomes: int, are_labels: bool) -> bool:
    """Whether equal rows count in full. ``outcomes`` is the number of distinct pairs (row, y)."""
    rows, columns = distinct.shape
    if not are_labels:
        return rows <= _ROWS_PER_COLUMN * columns and is_categorical(distinct)
    are_trials = outcomes >= _OUTCOMES_PER_ROW * rows and rows >= _TRIAL_ROWS_PER_COLUMN * columns
    return are_trials or is_categorical(distinct)


def checked_weights(sample_weight: Any, rows: int) -> np.ndarray:
    """A weight for each row, of which at least two are above 0."""
    check_unmasked(sample_weight, "sample_weight")
    weights = np.asarray(1.0 if sample_weight is None else sample_weight, dtype=np.float64)
    if weights.shape not in ((), (rows,)):
        raise InputError(f"sample_weight has shape {weights.shape}, but X has {rows} rows.")
    if not (np.isfinite(weights).all() and (weights >= 0).all()):
        raise InputError("sample_weight must be finite and not negative.")
    weights = np.broadcast_to(weights, rows)
    if np.count_nonzero(weights) < 2:
        raise InputError("sample_weight is zero for all rows, or all but one. A fit needs two.")
    return weights


def bulk(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and how far from it the cells that are not strays reach.

    A wide gap parts the strays from the rest of the column. Without such a gap, the reach is
    infinite. Cells that equal the median are not counted, so a rare indicator has no strays.
    """
    median = np.median(table, 0)
    distances = abs(table - median)
    ranked = -np.sort(-distances, 0)[: int(np.ceil(_STRAY_CELLS * len(table))) + 1]
    varying = (distances > _DOUBLE_ROUNDING * abs(median)).sum(0)
    may_stray = np.arange(len(ranked) - 1)[:, None] < np.round(_STRAY_CELLS * varying)
    is_gap = may_stray & (ranked[:-1] > _GAP * ranked[1:])
    return median, np.where(is_gap, ranked[1:], np.inf).min(0, initial=np.inf)


def has_stray_cell(table: np.ndarray) -> np.ndarray:
    """Which rows have a stray cell. If many do, only the furthest count."""
    median, reach = bulk(table)
    excess = (abs(table - median) / reach).max(1)
    return excess > max(_GAP, np.quantile(excess, 1 - _STRAY_ROWS) * (1 - 1e-9))
