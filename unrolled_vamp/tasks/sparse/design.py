"""A matrix in the form that self-tuning needs: unit columns, none of them zero or repeated."""

from collections.abc import Callable

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2, seeded, to_double, to_precision
from unrolled_vamp.operators.matrices.dense import Dense, factorize

# Columns more alike than this can stand in for each other, which VAMP's one variance cannot see.
COHERENT = 0.45
_PARALLEL = 1e-6
_BLOCK = 128


class Design:
    """A = B C, where B has distinct unit columns and C has at most one entry in each column.

    Unknown j adds ``factor[j]`` times itself to B's coefficient ``group[j]``. The factor of a zero
    column is 0, and parallel columns share a group. Singular values below ``rounding`` times the
    largest are dropped.

    >>> design = Design(torch.tensor([[2.0, 0.0, -4.0, 0.0], [0.0, 0.0, 0.0, 1.0]]))
    >>> design.operator.columns, design.undetermined.tolist()
    (2, [True, True, True, False])
    """

    def __init__(
        self,
        matrix: Tensor,
        rounding: float = 0.0,
        factorize: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]] = factorize,
    ) -> None:
        matrix = to_double(matrix.detach())
        largest = matrix.abs().amax(0)
        self.is_zero = largest == 0
        seen = (~self.is_zero).nonzero().squeeze(1)
        vectors = matrix.T[seen].contiguous()  # Rows are much faster to pick than columns.
        vectors /= largest[seen, None]  # so that no square overflows
        lengths = torch.linalg.vector_norm(vectors, dim=1)
        vectors /= lengths.unsqueeze(1)
        leaders, phases = _find_parallel(vectors)
        distinct, group = leaders.unique(return_inverse=True)
        columns = (vectors if len(distinct) == len(seen) else vectors[distinct]).T

        self.group = torch.zeros_like(largest, dtype=torch.long).index_copy(0, seen, group)
        factor = phases * lengths * largest[seen]
        self.factor = matrix.new_zeros(len(largest)).index_copy(0, seen, factor)
        self.copies = group.bincount()[self.group]
        self.undetermined = self.is_zero | (self.copies > 1)
        self.inverse = torch.where(self.is_zero, 0, 1 / self.factor)
        # What a squared error in each of B's coefficients amounts to in the user's units.
        shares = abs2(self.inverse) / self.copies
        self.weights = shares.new_zeros(len(distinct)).index_add(0, self.group, shares)
        self.is_coherent = _is_coherent(columns)
        left, singular_values, right = factorize(columns)
        kept = slice(int((singular_values > singular_values[0] * rounding).sum()))
        self.operator = Dense.from_config(left[:, kept], singular_values[kept], right[kept])

    def expand(self, estimate: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior mean and variance of x, from those of B's coefficients, in float64.

        Any one of m parallel columns may have given their coefficient. An unknown behind a zero
        column is taken to be as large as the others are on average.
        """
        estimate, variance = to_double(estimate)[:, self.group], variance.double()[:, self.group]
        if not self.undetermined.any():
            return estimate * self.inverse, variance * abs2(self.inverse)
        share = 1 / self.copies.double()
        mean = estimate * (self.inverse * share)
        variance = (variance + abs2(estimate) * (1 - share)) * (abs2(self.inverse) * share)
        typical = (abs2(mean) + variance).sum(1, keepdim=True) / (~self.is_zero).sum()
        return mean, torch.where(self.is_zero, typical, variance)

    def expand_interval(self, centre: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The centre and variance of each unknown's confidence interval, in float64.

        That of a parallel column reaches from none of their coefficient to all of it.
        """
        centre, variance = to_double(centre)[:, self.group], variance.double()[:, self.group]
        is_shared = self.copies > 1
        centre = centre.where(~is_shared, centre / 2)
        variance = (variance + abs2(centre) * is_shared) * abs2(self.inverse)
        return centre * self.inverse, variance.masked_fill(self.is_zero, torch.inf)

    def expand_inclusion(self, active: Tensor) -> Tensor:
        """P(x ≠ 0 | y) for each unknown: behind a zero column, the signal's density."""
        shared = active[:, self.group] / self.copies
        return torch.where(self.is_zero, active.mean(1, keepdim=True), shared)


def _find_parallel(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """For each unit row, the first one parallel to it, and the phase between the two."""
    probe = torch.randn(vectors.shape[1], generator=seeded(0), dtype=torch.float64).to(vectors)
    sizes, order = (vectors @ probe).abs().sort()  # parallel rows become neighbours
    close = (sizes.diff() <= 8 * _PARALLEL).nonzero().squeeze(1)
    overlap = torch.linalg.vecdot(vectors[order[close]], vectors[order[close + 1]]).abs()
    is_new = torch.ones_like(order, dtype=torch.bool)
    is_new[close + 1] = 1 - overlap > _PARALLEL**2 / 2
    run = is_new.cumsum(0) - 1
    firsts = order.new_zeros(len(order)).scatter_reduce(0, run, order, "amin", include_self=False)
    leaders = torch.empty_like(order).index_copy(0, order, firsts[run])
    phases, copies = vectors.new_ones(len(order)), order[run.bincount()[run] > 1]
    phases[copies] = torch.linalg.vecdot(vectors[leaders[copies]], vectors[copies]).sgn()
    return leaders, phases


def _is_coherent(columns: Tensor) -> bool:
    """Whether any two unit columns are alike; assumed where looking would outlast the SVD."""
    rows, count = columns.shape
    if count > max(16 * rows, 8192):
        return True
    columns = to_precision(columns, torch.empty(0))
    for start in range(0, count, _BLOCK):
        overlaps = columns[:, start : start + _BLOCK].mH @ columns[:, start:]
        if abs2(overlaps.fill_diagonal_(0)).max() > COHERENT**2:
            return True
    return False
