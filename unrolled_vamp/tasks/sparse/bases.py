"""The bases in which a signal may be sparse, and the matrix that measures their coefficients."""

import math

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite, check_matrix, check_matrix_size
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import TensorLike, abs2, matmul, to_double


def basis_matrix(basis: str | TensorLike, shape: tuple[int, ...]) -> Tensor:
    """Ψ in x = Ψ c, shaped (N, K) with unit columns, for signals of this shape.

    >>> basis_matrix("haar", (2,)).round(decimals=2).tolist()
    [[0.71, 0.71], [0.71, -0.71]]
    """
    size = math.prod(shape)
    atoms = to_double(
        check_finite("basis", _named(basis, shape) if isinstance(basis, str) else basis)
    )
    if atoms.ndim != 2 or len(atoms) != size:
        raise InputError(
            f"basis has shape {tuple(atoms.shape)}, but it needs {size} rows: one column for each "
            "vector of the basis."
        )
    lengths = torch.linalg.vector_norm(atoms, dim=0)
    return atoms[:, lengths > 0] / lengths[lengths > 0]


def in_basis(matrix: Tensor, basis: Tensor, rounding: float) -> Tensor:
    """A Ψ, with exact zeros for the columns that are no longer than their own rounding error.

    ``rounding`` is the relative precision of A's entries. Without the zeros, scaling to unit
    columns would turn a coefficient that A does not measure into one that it seems to.
    """
    check_matrix_size(len(matrix), basis.shape[1])
    product = matmul(matrix, basis)
    error = 4 * rounding * (abs2(matrix).sum(0) @ abs2(basis)).sqrt() + 1e-14 * matrix.norm()
    return check_matrix(product * (torch.linalg.vector_norm(product, dim=0) > error))


def _named(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """The orthogonal basis of this name. Row i is the transform of an impulse at entry i."""
    import pywt
    import scipy.fft

    name, size = name.lower(), math.prod(shape)
    wavelets = [n for family in ("haar", "db", "sym", "coif") for n in pywt.wavelist(family)]
    if name not in ("dct", *wavelets):
        raise InputError(
            f"basis {name!r} is not known. Name 'dct' or an orthogonal wavelet ('haar', 'db4', "
            "'sym8', 'coif2' and so on), or give a matrix."
        )
    check_matrix_size(size, size)
    impulses, axes = np.eye(size).reshape(size, *shape), tuple(range(1, len(shape) + 1))
    if name == "dct":
        return scipy.fft.dctn(impulses, axes=axes, norm="ortho").reshape(size, -1)
    bands = pywt.wavedecn(impulses, name, mode="periodization", axes=axes)
    return pywt.coeffs_to_array(bands, axes=axes)[0].reshape(size, -1)
