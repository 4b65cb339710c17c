"""The bases in which a signal may be sparse, and the matrix that measures their coefficients."""

import math

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite, check_matrix, check_matrix_size
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import TensorLike, abs2, matmul, seeded, to_double, to_precision
from unrolled_vamp.operators.transforms.bases import Basis, DCTBasis, WaveletBasis

_LONGEST_TO_FORM = 4096  # A named basis for longer signals stays a fast transform alone.
_DRAWS = 64  # Without Ψ's entries, so many draws give each entry's standard deviation to 9%.


class Atoms:
    """Ψ in x = Ψ c, with ``count`` unit columns, for signals of this shape. x and c are flat.

    A named basis has a fast ``transform``. A given one, or a small one, has a ``matrix``.

    >>> Atoms("haar", (2,)).synthesize(torch.eye(2)).round(decimals=2)
    tensor([[ 0.7100,  0.7100],
            [ 0.7100, -0.7100]])
    """

    def __init__(self, basis: str | TensorLike, shape: tuple[int, ...]) -> None:
        self.shape, self.count = shape, math.prod(shape)
        self.transform = _named(basis.lower(), shape) if isinstance(basis, str) else None
        self.matrix, self.is_complex = torch.empty(0), False
        if self.transform is not None and self.count > _LONGEST_TO_FORM:
            return
        atoms = to_double(check_finite("basis", self.transform or basis))
        if atoms.ndim != 2 or len(atoms) != self.count:
            raise InputError(
                f"basis has shape {tuple(atoms.shape)}, but it needs {self.count} rows: one column "
                "for each vector of the basis."
            )
        lengths = torch.linalg.vector_norm(atoms, dim=0)
        self.matrix = atoms[:, lengths > 0] / lengths[lengths > 0]
        self.count, self.is_complex = self.matrix.shape[1], atoms.is_complex()

    def synthesize(self, c: Tensor) -> Tensor:
        """Ψ c."""
        if self.transform is None:
            return matmul(c, to_precision(self.matrix, c).to(c.device).T)
        return self.transform.product(c.unflatten(-1, self.shape)).flatten(-len(self.shape))

    def analyze(self, x: Tensor) -> Tensor:
        """Ψᴴ x."""
        if self.transform is None:
            return matmul(x, to_precision(self.matrix, x).to(x.device).conj())
        return self.transform.adjoint_product(x.unflatten(-1, self.shape)).flatten(-len(self.shape))

    def spread(self, variance: Tensor) -> Tensor:
        """|Ψ|² v: the variances of x, if the coefficients are independent with the variances v."""
        if self.matrix.numel():
            return variance @ abs2(self.matrix).to(variance).T
        generator, deviation = seeded(0, "basis"), variance.sqrt()
        signs = (torch.randn(self.count, generator=generator).sign() for _ in range(_DRAWS))
        draws = (self.synthesize(deviation * each.to(deviation)) for each in signs)
        return sum(map(abs2, draws), torch.zeros_like(variance)) / _DRAWS

    def measured_by(self, matrix: Tensor, rounding: float) -> Tensor:
        """A Ψ, with exact zeros for the columns that are no longer than their own rounding error.

        ``rounding`` is the relative precision of A's entries. Without the zeros, scaling to unit
        columns would turn a coefficient that A does not measure into one that it seems to.
        """
        check_matrix_size(len(matrix), self.count)
        product, energies = self.analyze(matrix.conj()).conj(), abs2(matrix).sum(0)
        squares = abs2(self.matrix).to(energies)
        energies = energies @ squares if squares.numel() else energies.mean()
        error = 4 * rounding * energies.sqrt() + 1e-14 * matrix.norm()
        return check_matrix(product * (torch.linalg.vector_norm(product, dim=0) > error))


def _named(name: str, shape: tuple[int, ...]) -> Basis:
    """The orthonormal basis of this name. A wavelet has as many levels as its filters allow."""
    import pywt

    wavelets = [n for family in ("haar", "db", "sym", "coif") for n in pywt.wavelist(family)]
    if name not in ("dct", *wavelets):
        raise InputError(
            f"basis {name!r} is not known. Name 'dct' or an orthogonal wavelet ('haar', 'db4', "
            "'sym8', 'coif2' and so on), or give a matrix."
        )
    if name == "dct":
        return DCTBasis(shape)
    return WaveletBasis(shape, name, pywt.dwtn_max_level(shape, name))
