"""A matrix in the form that self-tuning needs: unit columns, none of them zero or repeated."""

from collections.abc import Callable

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite
from unrolled_vamp.core.tensors import abs2, full_precision, seeded, to_double, to_precision
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.matrices.dense import Dense, factorize
from unrolled_vamp.tasks.sparse.equations import Equations

# Unit columns with a larger inner product can replace each other in a sparse fit. VAMP, which has
# one variance for all entries, cannot see that. Chosen by experiment.
COHERENT = 0.45
# Columns at a smaller angle count as parallel. It is about ten roundings in single precision.
_PARALLEL_ANGLE = 1e-6
# Coherence is tested for this many columns at a time, so that the test can stop at the first pair.
_BLOCK_COLUMNS = 128
# So many columns, drawn at random, are compared with all the others.
_SAMPLED_COLUMNS = 16
# A sketch has this many rows. Where the columns' lengths are unknown, this many sketches give them
# to 9%.
_SKETCH_ROWS, _SKETCHES = 8, 8
# With independent signs, the columns' overlaps are within this share of their expected size.
_OVERLAP_TOLERANCE = 0.15
# Gaussian entries have the kurtosis 3, and a sample of them stays well below this.
_GAUSSIAN_KURTOSIS = 5.0


class ColumnGroups:
    """The factorization A = B C, where B has distinct unit columns.

    C has at most one entry in each column: unknown j adds ``factor[j]`` times itself to B's
    coefficient ``group[j]``. The ``expand`` methods turn results for B into results for A.

    Attributes:
        group, factor: (N,). Parallel columns share a group, and a zero column has the factor 0.
        leaders: the index in A of each group's first column, (n,).
        copies: the size of each unknown's group, (N,).
        is_zero, undetermined: which columns are zero, and which are zero or parallel to another.
        weights: the squared error in x that a unit squared error in each of B's coefficients
            causes, (n,).

    ``matrix`` may be a sketch Z A for a random Z, which keeps parallel columns parallel. It does
    not keep their lengths, so ``true_lengths`` then gives those.
    """

    def __init__(self, matrix: Tensor, true_lengths: Tensor | None = None) -> None:
        matrix = to_double(matrix.detach())
        largest = matrix.abs().amax(0)
        self.is_zero = largest == 0
        seen = (~self.is_zero).nonzero().squeeze(1)
        # Rows are much faster to index than columns. With entries up to 1, no square overflows.
        vectors = matrix.T[seen].contiguous().div_(largest[seen, None])
        lengths = torch.linalg.vector_norm(vectors, dim=1)
        leaders, phases = _find_parallel(vectors.div_(lengths.unsqueeze(1)))
        self.leaders, group = seen[leaders].unique(return_inverse=True)
        self.group = torch.zeros_like(largest, dtype=torch.long).index_copy(0, seen, group)
        factor = phases * lengths * largest[seen]
        if true_lengths is not None:
            factor = factor / factor[leaders].abs() * true_lengths[seen[leaders]]
        self.factor = matrix.new_zeros(len(largest)).index_copy(0, seen, factor)
        self.copies = group.bincount()[self.group]
        self.undetermined = self.is_zero | (self.copies > 1)
        self.inverse = torch.where(self.is_zero, 0, 1 / self.factor)
        shares = abs2(self.inverse) / self.copies
        self.weights = shares.new_zeros(len(self.leaders)).index_add(0, self.group, shares)

    def expand(self, estimate: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior mean and variance of x, from those of B's coefficients, in float64.

        Each of m parallel columns is equally likely to carry their group's whole coefficient. The
        unknown of a zero column is taken to be as large as the other unknowns are on average.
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

        For a parallel column, the interval covers everything from 0 to the group's coefficient.
        """
        centre, variance = to_double(centre)[:, self.group], variance.double()[:, self.group]
        is_shared = self.copies > 1
        centre = centre.where(~is_shared, centre / 2)
        variance = (variance + abs2(centre) * is_shared) * abs2(self.inverse)
        return centre * self.inverse, variance.masked_fill(self.is_zero, torch.inf)

    def expand_inclusion(self, active: Tensor) -> Tensor:
        """P(x ≠ 0 | y) for each unknown. For a zero column, it is the signal's density."""
        shared = active[:, self.group] / self.copies
        return torch.where(self.is_zero, active.mean(1, keepdim=True), shared)


class Design(ColumnGroups):
    """A matrix's column groups, with its distinct unit columns B as ``operator``.

    A tensor is factorized, and singular values below ``rounding`` times the largest are dropped.
    Of :class:`Equations`, only a few products are taken.

    Attributes:
        is_coherent: whether two columns of B are much alike. Without B's entries, only a sample of
            the columns is compared with the others.
        suits_amp: whether AMP is the better iteration. It needs entries of independent signs. With
            those it takes fewer products than VAMP without a factorization does, and it is more
            accurate where each column is concentrated on rows of its own.
        squares: |B|², if AMP is to have a variance for each entry.

    >>> design = Design(torch.tensor([[2.0, 0.0, -4.0, 0.0], [0.0, 0.0, 0.0, 1.0]]))
    >>> design.operator.columns, design.undetermined.tolist()
    (2, [True, True, True, False])
    """

    operator: Operator
    squares: Operator | None

    def __init__(
        self,
        matrix: Tensor | Equations,
        rounding: float = 0.0,
        factorize: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]] = factorize,
    ) -> None:
        self.is_coherent, self.is_factorized = False, isinstance(matrix, Tensor)
        if isinstance(matrix, Tensor):
            super().__init__(matrix)
            columns = (matrix.detach().T[self.leaders] / self.factor[self.leaders, None]).T
            with full_precision(columns):
                self.is_coherent = _is_coherent(columns)
            left, singular_values, right = factorize(columns)
            kept = slice(int((singular_values > singular_values[0] * rounding).sum()))
            self.operator = Dense.from_config(left[:, kept], singular_values[kept], right[kept])
        else:
            super().__init__(*_sketch(matrix))
            scales = self.inverse * 0
            scales[self.leaders] = self.inverse[self.leaders]
            self.operator = Equations(matrix.operator, matrix.gains, matrix.atoms, scales)
            self.operator.calibrate()
        self.suits_amp, self.squares = False, None
        if self.is_factorized or not self.operator.isotropic:
            with full_precision(self.weights):
                self._examine_sample()

    def columns(self, numbers: Tensor) -> Tensor:
        """These columns of B, one in each row."""
        units = torch.zeros(len(numbers), self.operator.columns, device=numbers.device)
        return self.operator.product(units.scatter_(1, numbers.unsqueeze(1), 1))

    def overlaps(self, numbers: Tensor, columns: Tensor) -> Tensor:
        """The squared inner products of these ``columns`` with each other one, (count, n)."""
        return abs2(self.operator.adjoint_product(columns)).scatter_(1, numbers.unsqueeze(1), 0)

    def _examine_sample(self) -> None:
        """Decide from a few columns which iteration suits B."""
        operator = self.operator
        numbers = torch.randperm(operator.columns, generator=seeded(0))[:_SAMPLED_COLUMNS]
        columns = self.columns(numbers := numbers.to(operator.device))
        overlaps, squares = self.overlaps(numbers, columns), abs2(columns)
        is_even = operator.rows * squares.square().sum(1).mean() < _GAUSSIAN_KURTOSIS
        self.squares = None if is_even else operator.squared()
        rows = squares.new_full(operator.output_shape, operator.columns / operator.rows)
        if self.squares is not None:
            rows = self.squares.product(squares.new_ones(operator.columns))
        # Under independent signs, two columns' squared inner product is that of their squares.
        expected = (squares * (rows - squares)).sum()
        is_independent = (overlaps.sum() - expected).abs() < _OVERLAP_TOLERANCE * expected
        # Entries that lean to one sign add up in B·1, whose mode is too strong for AMP.
        is_independent &= (
            abs2(operator.product(rows.new_ones(operator.columns))).sum() < 2 * operator.columns
        )
        # Rows that only differ in length do VAMP no harm, so they do not count here.
        kurtosis = squares.square().sum(1).mean() / (rows / operator.columns).square().sum()
        is_better = kurtosis > _GAUSSIAN_KURTOSIS or not self.is_factorized
        self.suits_amp = bool(is_independent and is_better and (is_even or self.squares))
        self.is_coherent |= not self.is_factorized and bool(overlaps.max() > COHERENT**2)


def _sketch(equations: Equations) -> tuple[Tensor, Tensor]:
    """Z A for a Gaussian Z of a few rows, and the lengths of A's columns."""
    generator, squares = seeded(0, "sketch"), equations.entrywise(abs2)

    def draw() -> Tensor:
        mixers = torch.randn(_SKETCH_ROWS, equations.rows, generator=generator).double()
        return equations.adjoint_product(mixers.to(equations.device)).conj()

    sketch = check_finite("The matrix A", draw()).resolve_conj()
    if squares is not None:
        return sketch, squares.adjoint_product(sketch.real.new_ones(equations.rows)).sqrt()
    more = range(0 if equations.isotropic else _SKETCHES - 1)
    energies = torch.stack([abs2(sketch).mean(0), *(abs2(draw()).mean(0) for _ in more)]).mean(0)
    # A column that should be zero is left with the rounding errors of a transform.
    is_seen = energies > (4 * torch.finfo(torch.float32).eps) ** 2 * energies.mean()
    # Lengths that differ only by chance are taken to be equal, as they are in most transforms.
    logs, chance = energies[is_seen].log(), 2 / (_SKETCH_ROWS * _SKETCHES)
    is_even = logs.var() < 1.5 * chance and (logs - logs.mean()).square().max() < 64 * chance
    energies = energies[is_seen].mean().expand_as(energies) if is_even or not more else energies
    return sketch * is_seen, energies.sqrt()


def as_equations(matrix: Tensor, operator: Operator) -> Tensor:
    """The rows of an operator's matrix that are measured. For real x, a complex row gives two."""
    return operator.as_equations(matrix.T.unflatten(1, operator.output_shape)).T


def _find_parallel(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """For each unit row, the index of the first row parallel to it, and the phase between them."""
    probe = torch.randn(vectors.shape[1], generator=seeded(0), dtype=torch.float64).to(vectors)
    # Parallel rows have equally large products with a random vector, and so sort side by side.
    sizes, order = (vectors @ probe).abs().sort()
    close = (sizes.diff() <= 8 * _PARALLEL_ANGLE).nonzero().squeeze(1)
    overlap = torch.linalg.vecdot(vectors[order[close]], vectors[order[close + 1]]).abs()
    is_new = torch.ones_like(order, dtype=torch.bool)
    is_new[close + 1] = 1 - overlap > _PARALLEL_ANGLE**2 / 2
    run = is_new.cumsum(0) - 1
    firsts = order.new_zeros(len(order)).scatter_reduce(0, run, order, "amin", include_self=False)
    leaders = torch.empty_like(order).index_copy(0, order, firsts[run])
    phases, copies = vectors.new_ones(len(order)), order[run.bincount()[run] > 1]
    phases[copies] = torch.linalg.vecdot(vectors[leaders[copies]], vectors[copies]).sgn()
    return leaders, phases


def _is_coherent(columns: Tensor) -> bool:
    """Whether any two unit columns are alike. It is assumed if the test would outlast the SVD."""
    rows, count = columns.shape
    if count > max(16 * rows, 8192):
        return True
    columns = to_precision(columns, torch.empty(0, dtype=torch.float32))
    for start in range(0, count, _BLOCK_COLUMNS):
        overlaps = columns[:, start : start + _BLOCK_COLUMNS].mH @ columns[:, start:]
        if abs2(overlaps.fill_diagonal_(0)).max() > COHERENT**2:
            return True
    return False
