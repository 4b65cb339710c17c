"""The numbers in what users pass for an array. Other libraries are known by their interfaces."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.masked import MaskedTensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.forming import form_linear_operator, form_operator

MAX_MATRIX_ENTRIES = 2**28


def entries(array: Any, name: str) -> Tensor:
    """A plain, dense tensor of any dtype."""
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
        return form_linear_operator(array)
    elif hasattr(array, "adjoint_product"):  # One of our operators
        check_size((array.rows, array.columns))
        return form_operator(array, name)
    elif hasattr(array, "sample") and hasattr(array, "spectrum"):  # One of our ensembles
        return array.sample()
    try:
        values = _numbers(array)
        return torch.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be a rectangular array of numbers, not this {type(array).__name__}."
        ) from error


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
            f"{name} has masked entries, and a mask is not read. Leave them out (for measurements, "
            "with their rows of A), or fill them in."
        )


def _has_masked_entries(array: Any) -> bool:
    if isinstance(array, list | tuple):
        is_plain = set(map(type, array)) <= {float, int, complex}  # Far faster than a call each.
        return not is_plain and any(map(_has_masked_entries, array))
    if isinstance(array, MaskedTensor):
        return not array.get_mask().to_dense().all()
    return isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array)


def _numbers(array: Any) -> np.ndarray:
    """NumPy's view of it. Objects, which a frame of mixed columns gives, are read as numbers."""
    values = np.asarray(array)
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
    """A pandas frame or series. Its columns may be boolean, nullable, categorical or sparse."""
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
