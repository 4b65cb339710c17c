"""Whether ``reconstruct`` is faster with a factorization of A, or from A's products alone.

Costs are counted in the multiplications of a dense product with a few vectors. The numbers were
measured on one core, and need only be right to a factor of two or so.
"""

import math

from unrolled_vamp.core.entries import MAX_MATRIX_ENTRIES
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.matrices.dense import Dense, PlainMatrix
from unrolled_vamp.operators.matrices.matrix import Matrix
from unrolled_vamp.operators.matrices.sparse import Sparse
from unrolled_vamp.operators.streamed import LargeMatrix
from unrolled_vamp.tasks.sparse.design import Design
from unrolled_vamp.tasks.sparse.equations import Equations

# Factorizing an M×N matrix costs about as much as this many times min(M, N) products.
_FACTORIZATION = 8
# Up to this cost, which is a few seconds, a matrix is always factorized. Its checks are then exact.
_SMALL_COST = 2**36
_FACTORIZED, _AMP = 60, 120  # The products for each signal, with the factors and under AMP.
# What a stored entry of a sparse matrix costs, and an entry in one stage of a fast transform.
_SCATTERED = 20
_LONGEST_SIDE = 2**25  # The vectors that examine such a matrix take 10 GB.


def is_small(rows: int, columns: int) -> bool:
    """Whether a matrix is factorized even for one signal. One past any memory is refused."""
    if max(rows, columns) > _LONGEST_SIDE:
        raise InputError(
            f"A {rows} x {columns} matrix is over the limit of {_LONGEST_SIDE:,} rows or columns."
        )
    size = rows * columns
    return size <= MAX_MATRIX_ENTRIES and _FACTORIZATION * min(rows, columns) * size <= _SMALL_COST


def repays_factorization(operator: Operator, design: Design, signals: int) -> bool:
    """Whether so many signals are done sooner with the factors of this unfactorized design."""
    rows, columns = operator.equations, operator.columns
    if rows * columns > MAX_MATRIX_ENTRIES:
        return False
    products = _AMP
    if isinstance(equations := design.operator, Equations) and not design.suits_amp:
        # A solve takes about as many steps as Lanczos does, and a run about as many layers.
        products = 2 * (equations.quadrature().weights.numel() // len(equations.probes)) ** 2
    parts = (part for part in operator.modules() if isinstance(part, Operator))
    without = signals * products * sum(map(_product_cost, parts))
    with_factors = (_FACTORIZATION * min(rows, columns) + signals * _FACTORIZED) * rows * columns
    return with_factors < without


def _product_cost(operator: Operator) -> float:
    """An operator that stores no matrix is taken to be a fast transform."""
    if isinstance(operator, Dense | PlainMatrix | Matrix | LargeMatrix):
        return operator.rows * operator.columns
    if isinstance(operator, Sparse):
        return _SCATTERED * operator.values.shape[0]
    return _SCATTERED * operator.columns * math.log2(operator.columns)
