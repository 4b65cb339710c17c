"""The matrix of a linear map that is known only by its products."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.chunks import chunks
from unrolled_vamp.core.errors import InputError

Product = Callable[[Tensor], Tensor]
"""From a batch of flat vectors to a batch of flat vectors."""

_ROUNDING = 16 * torch.finfo(torch.float64).eps


def form_operator(operator: Any, name: str) -> Tensor:
    """The (M, N) entries of one of our operators, in double precision."""
    if operator.batch_shape:
        raise InputError(f"{name} holds one matrix for each signal, but this takes one for all.")

    def flat(product: Product, shape: tuple[int, ...]) -> Product:
        return lambda rows: product(rows.to(operator.device).unflatten(1, shape)).flatten(1)

    forward = flat(operator.product, operator.input_shape)
    adjoint = flat(operator.adjoint_product, operator.output_shape)
    return _form(forward, adjoint, math.prod(operator.output_shape), operator.columns)


def form_linear_operator(operator: Any) -> Tensor:
    """The entries of a SciPy or PyLops ``LinearOperator``, in its precision."""
    dtype = np.result_type(operator.dtype, float)

    # Not matmat: it hands a user's matvec an (N, 1) column, which many get wrong in silence.
    def each(product: Callable[[np.ndarray], np.ndarray]) -> Product:
        def on_rows(rows: Tensor) -> Tensor:
            results = [np.array(product(row)).ravel() for row in rows.numpy().astype(dtype)]
            return torch.from_numpy(np.array(results))

        return on_rows

    matrix = _form(each(operator.matvec), each(operator.rmatvec), *operator.shape)
    if operator.dtype in (np.float32, np.complex64):
        return matrix.to(torch.complex64 if matrix.is_complex() else torch.float32)
    return matrix


@torch.no_grad()
def _form(forward: Product, adjoint: Product, rows: int, columns: int) -> Tensor:
    """Row by row where that is less work and the adjoint is a true one, or else by columns."""
    probe = torch.randn(1, columns, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    expected, matrix = forward(probe), None

    def fits(found: Tensor, tolerance: float) -> bool:
        error = (probe.to(found) @ found.T - expected).norm()
        return not error > tolerance * expected.norm()

    # An adjoint may be missing, or be that of a map on real signals, which has no imaginary part.
    if rows < columns:
        with contextlib.suppress(NotImplementedError):
            matrix = _responses(adjoint, rows, columns).conj().resolve_conj()
    if matrix is None or not fits(matrix, 1e-5):
        matrix = _responses(forward, columns, rows).T
        if not fits(matrix, 1e-2):
            raise InputError("The operator is not linear: A (a + b) is not A a + A b.")
    # A transform leaves rounding errors where a column is zero.
    lengths = torch.linalg.vector_norm(matrix, dim=0)
    return matrix.masked_fill_(lengths < _ROUNDING * lengths.norm(), 0)


def _responses(product: Product, length: int, other_length: int) -> Tensor:
    """The products with the unit vectors of this length, one in each row."""
    places = torch.arange(length)
    batches = chunks(places, max(length, other_length))
    responses = torch.cat([product((places == some[:, None]).double()) for some in batches])
    return responses.to(torch.promote_types(responses.dtype, torch.float64))
