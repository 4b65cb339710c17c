"""Conversion of whatever a user passes as an array into a plain tensor.

Arrays of other libraries are recognized by their methods, so that none of them has to be imported.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.masked import MaskedTensor

from unrolled_vamp.core.chunks import chunks
from unrolled_vamp.core.errors import InputError

MAX_MATRIX_ENTRIES = 2**28  # 2 GiB in double precision

Map = Callable[[Tensor], Tensor]
"""A function from a batch of signals to a batch of signals."""


def entries(array: Any, name: str) -> Tensor:
    """The array as a dense tensor of any dtype. ``name`` is what error messages call it."""
    if isinstance(array, Tensor) and not isinstance(array, MaskedTensor):
        if array.layout == torch.strided:
            return array
        check_size(array.shape)
        return array.to_dense()
    check_unmasked(array, name)
    if isinstance(array, MaskedTensor):
        return entries(array.get_data(), name)
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(array, pandas.DataFrame | pandas.Series):
        array = _frame_numbers(array, name)
    elif hasattr(array, "tocoo"):  # SciPy's sparse matrices
        check_size(array.shape)
        array = array.toarray()
    elif hasattr(array, "matvec"):  # A LinearOperator of SciPy or PyLops
        check_size(array.shape)
        return _scipy_operator_matrix(array)
    elif hasattr(array, "adjoint_product"):  # One of our operators
        check_size((array.rows, array.columns))
        return _operator_matrix(array, name)
    elif hasattr(array, "sample") and hasattr(array, "spectrum"):  # One of our ensembles
        return array.sample()
    try:
        values = _numbers(array)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be a rectangular array of numbers, not this {type(array).__name__}."
        ) from error
    check_unmasked(values, name)  # A netCDF variable shows its mask only once it has been read.
    return torch.from_numpy(np.array(values, values.dtype.newbyteorder("="), order="C"))


def masked_as_nan(array: Any) -> Any:
    """The array with NaN in place of its masked entries, or of a frame's missing values."""
    if isinstance(array, MaskedTensor):
        return array.get_data().where(array.get_mask(), torch.nan)
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(array, pandas.DataFrame | pandas.Series):
        is_missing = array.isna().to_numpy()
        return np.where(is_missing, np.nan, _frame_numbers(array.fillna(0), "y"))
    if isinstance(array, Sequence) and _has_masked_entries(array):
        return [masked_as_nan(item) for item in array]
    if hasattr(array, "__array__") and not isinstance(array, Tensor):
        array = np.asanyarray(array)  # A netCDF variable, for one, reads as a masked array.
    if np.ma.isMaskedArray(array):
        return np.where(np.ma.getmaskarray(array), np.nan, np.ma.getdata(array))
    return array


def check_size(shape: Sequence[int]) -> None:
    """Refuse a matrix that is too large to form."""
    if math.prod(map(int, shape)) > MAX_MATRIX_ENTRIES:
        raise InputError(
            f"A {' x '.join(map(str, shape))} matrix is over the limit of {MAX_MATRIX_ENTRIES:,} "
            "entries. Use a structured or matrix-free operator."
        )


def check_unmasked(array: Any, name: str) -> None:
    """Refuse masked entries, whose hidden values a conversion would expose."""
    if _has_masked_entries(array):
        raise InputError(
            f"{name} has masked entries, and a mask is not read. Fill them in. For measurements, "
            "give them the weight 0, or call assess or reconstruct, which read the mask."
        )


def _has_masked_entries(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        holds_objects = array.dtype == object
        return np.ma.is_masked(array) or (holds_objects and _has_masked_entries(list(array.flat)))
    if isinstance(array, Sequence) and not isinstance(array, str | memoryview):
        # Comparing the types first is much faster than a recursive call for each number.
        is_plain = set(map(type, array)) <= {float, int, complex}
        return not is_plain and any(map(_has_masked_entries, array))
    return isinstance(array, MaskedTensor) and not array.get_mask().to_dense().all()


def _numbers(array: Any) -> np.ndarray:
    """The array in NumPy, with its mask if it has one. Python objects are read as numbers."""
    values = np.asanyarray(array)
    if values.dtype == object:
        if any(item is None or isinstance(item, str | bytes) for item in values.flat):
            raise TypeError("text or None")
        values = np.array(values.tolist())
    if values.dtype == object:  # Decimals and fractions
        values = values.astype(float)
    if values.dtype.kind not in "biufc":
        raise TypeError(values.dtype)
    return values


def _frame_numbers(table: Any, name: str) -> np.ndarray:
    """The numbers in a pandas frame or series, also of boolean, nullable or sparse columns."""
    if table.size == 0:
        return np.empty(table.shape)
    if table.ndim == 2:
        is_plain = all(isinstance(d, np.dtype) and d.kind in "iufc" for d in set(table.dtypes))
        if is_plain and not table.isna().to_numpy().any():
            return table.to_numpy()
        return np.column_stack([_frame_numbers(column, name) for _, column in table.items()])
    label = name if table.name is None else f"{name}: column {str(table.name)!r}"
    if (missing := table.isna().to_numpy()).any():
        raise InputError(
            f"{label} has a missing value (nan) in row {table.index[missing.argmax()]}. Fill it "
            "in, or drop it."
        )
    try:
        return _numbers(table)
    except (TypeError, ValueError):
        raise InputError(
            f"{label} holds {table.dtype} values, not numbers. Drop it, or convert it."
        ) from None


def _operator_matrix(operator: Any, name: str) -> Tensor:
    """The (M, N) matrix of one of this library's operators, in double precision."""
    if operator.batch_shape:
        raise InputError(f"{name} holds one matrix for each signal, but this takes one for all.")

    def flat(product: Map, shape: tuple[int, ...]) -> Map:
        return lambda rows: product(rows.to(operator.device).unflatten(1, shape)).flatten(1)

    forward = flat(operator.product, operator.input_shape)
    adjoint = flat(operator.adjoint_product, operator.output_shape)
    return _form_matrix(forward, adjoint, math.prod(operator.output_shape), operator.columns)


def _scipy_operator_matrix(operator: Any) -> Tensor:
    """The matrix of a SciPy or PyLops ``LinearOperator``, in the operator's precision."""
    dtype = torch.complex128 if np.issubdtype(operator.dtype, np.complexfloating) else torch.float64
    matrix = _form_matrix(
        lambda x: apply_to_rows(operator.matvec, x.to(dtype)),
        lambda y: apply_to_rows(operator.rmatvec, y.to(dtype)),
        *operator.shape,
    )
    if operator.dtype in (np.float32, np.complex64):
        return matrix.to(torch.complex64 if matrix.is_complex() else torch.float32)
    return matrix


def apply_to_rows(function: Callable[[np.ndarray], np.ndarray], rows: Tensor) -> Tensor:
    """Apply a NumPy function of one vector, such as ``matvec``, to each row of a 2-D tensor.

    SciPy's ``matmat`` would hand the user's function an (N, 1) column, for which many functions
    silently give a wrong result. The function may overwrite its input or reuse its output.
    """
    results = [function(row).flatten() for row in rows.numpy(force=True).copy()]
    return entries(results, "The operator's output")


@torch.no_grad()
def _form_matrix(forward: Map, adjoint: Map, rows: int, columns: int) -> Tensor:
    """The matrix of a linear map on flat vectors, from its products with unit vectors.

    A wide matrix takes fewer products row by row, through the adjoint. But the adjoint may be
    missing, or may drop the imaginary part, so the result is tested on a random vector. If it
    fails, the matrix is formed column by column.
    """
    probe = torch.randn(1, columns, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    expected, matrix = forward(probe), None

    def fits(found: Tensor, tolerance: float) -> bool:
        error = (probe.to(found) @ found.T - expected).norm()
        return not error > tolerance * expected.norm()

    if rows < columns:
        with contextlib.suppress(NotImplementedError):
            matrix = _unit_responses(adjoint, rows, columns).conj().resolve_conj()
    if matrix is None or not fits(matrix, 1e-5):
        matrix = _unit_responses(forward, columns, rows).T
        if not fits(matrix, 1e-2):
            raise InputError("The operator is not linear: A (a + b) is not A a + A b.")
    # A fast transform leaves rounding errors in a column that should be exactly zero.
    lengths = torch.linalg.vector_norm(matrix, dim=0)
    return matrix.masked_fill_(lengths < 16 * torch.finfo(lengths.dtype).eps * lengths.norm(), 0)


def _unit_responses(product: Map, length: int, other_length: int) -> Tensor:
    """The products with all unit vectors of this length, one in each row."""
    places = torch.arange(length)
    batches = chunks(places, max(length, other_length))
    responses = torch.cat([product((places == some[:, None]).double()) for some in batches])
    return responses.to(torch.promote_types(responses.dtype, torch.float64))
