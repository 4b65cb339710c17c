"""A matrix that is factorized at each call: one for each sample, or one that is learned."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_finite, check_matrix_size
from unrolled_vamp.core.entries import Map
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import (
    TensorLike,
    abs2,
    is_concrete,
    matmul,
    may_be_differentiated,
    to_double,
    to_precision,
)
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.matrices.balanced import Balanced, column_scales
from unrolled_vamp.operators.matrices.randomness import has_uneven_columns
from unrolled_vamp.operators.squares import uneven_squares


def times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Matrices (*batch, M, N) times vectors (*batch, N). Either may be real."""
    return matmul(vectors.unsqueeze(-2), matrices.mT).squeeze(-2)


def adjoint_times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """The matrices' conjugate transposes times vectors, with no conjugated copy of the matrices."""
    return matmul(vectors.conj().unsqueeze(-2), matrices).squeeze(-2).conj().resolve_conj()


class Eigenbasis(NamedTuple):
    """One call's factorization of A, from the eigenvectors of the smaller of A Aᴴ and AᴴA.

    A = ``left`` (M, R) @ ``right`` (R, N), and the square one of the two is unitary. In that basis
    the Gram matrix is diag(``squares``) + ``change``. The value of ``change`` is zero: it only
    carries the Gram matrix's gradient, and is None if none is needed. ``observed`` is leftᴴ y.
    """

    left: Tensor
    right: Tensor
    squares: Tensor
    change: Tensor | None
    observed: Tensor

    def observing(self, y: Tensor) -> "Eigenbasis":
        """The same factorization for another y."""
        return self._replace(observed=adjoint_times(self.left, y))

    def solve(self, message: Message, noise_variance: Tensor) -> Correction:
        """As :meth:`Operator.solve`."""
        left, right, squares, change, observed = self
        columns = right.shape[-1]
        ratio = noise_variance / message.variance
        inverse = (squares + ratio).reciprocal()
        predicted = times(right, message.value)
        if left.shape[-2] > columns:
            perturbation = 0 if change is None else times(change, predicted)
            predicted = squares * predicted + perturbation
        solution = first = inverse * (observed - predicted)
        unexplained, explained = ratio * inverse, squares * inverse
        if change is not None:
            # Expand the inverse, and its diagonal, to second order in `change` (Neumann series).
            for _ in range(2):
                solution = first - inverse * times(change, solution)
            expansion = change.diagonal(dim1=-2, dim2=-1).real - times(abs2(change), inverse)
            moved = unexplained * (inverse * expansion)
            unexplained, explained = unexplained - moved, explained + moved
        unseen = columns - squares.shape[-1]
        return Correction(
            adjoint_times(right, solution),
            (unseen + unexplained.sum(-1, keepdim=True)) / columns,
            explained.sum(-1, keepdim=True) / columns,
        )


def eigenbasis(entries: Tensor, y: Tensor) -> Eigenbasis:
    """The factorization of matrices (*batch, M, N), in the precision of y and with y observed."""
    tall = entries.shape[-2] > entries.shape[-1]
    wide = to_double(entries.mH if tall else entries)
    basis = torch.linalg.eigh(wide.detach() @ wide.detach().mH).eigenvectors
    scaled = basis.mH @ wide
    # The row norms give small singular values more accurately than the eigenvalues do.
    squares = to_precision(abs2(scaled.detach()).sum(-1), y)
    change = None
    if may_be_differentiated(wide):
        gram = scaled @ scaled.mH
        change = to_precision(gram - gram.detach(), y)
    left, right = (scaled.mH, basis.mH) if tall else (basis, scaled)
    modes = Eigenbasis(to_precision(left, y), to_precision(right, y), squares, change, y)
    return modes.observing(y)


@register
class Matrix(Operator):
    """Matrices of shape (*batch, M, N), one for each sample, that gradients can reach.

    A network makes one of any A that has batch axes or requires a gradient. Each call factorizes
    A once, in double precision; after that a layer costs two products. The eigenvectors are held
    fixed and the solve is expanded around them, so first and second derivatives in A are exact
    even where singular values repeat. An ``nn.Parameter`` is trained with its network.

    >>> Matrix([[[1.0, 2.0]], [[3.0, 4.0]]])(torch.ones(2, 2)).tolist()
    [[3.0], [7.0]]
    """

    entries: Tensor

    def __init__(self, entries: TensorLike) -> None:
        matrix = check_finite("The matrix A", entries)
        if matrix.ndim < 2 or 0 in matrix.shape[-2:]:
            raise InputError(
                f"The matrix A must have shape (*batch, M, N), not {tuple(matrix.shape)}."
            )
        rows, columns = check_matrix_size(*matrix.shape[-2:])
        super().__init__((columns,), (rows,))
        self.is_complex = matrix.is_complex()
        self.batch_shape = tuple(matrix.shape[:-2])
        if isinstance(matrix, nn.Parameter):
            self.entries = matrix
        else:
            self.register_buffer("entries", matrix)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Complex entries are cast as real pairs. Otherwise .double() would skip them, and
        # .to(torch.float32) would drop their imaginary parts.
        def cast(tensor: Tensor) -> Tensor:
            if not tensor.is_complex():
                return fn(tensor)
            pairs = fn(torch.view_as_real(tensor.resolve_conj()))
            return fn(tensor) if pairs.is_complex() else torch.view_as_complex(pairs)

        return super()._apply(cast, recurse)

    @property
    def has_gradient(self) -> bool:
        return self.entries.requires_grad

    def product(self, x: Tensor) -> Tensor:
        return times(to_precision(self.entries, x), x)

    def adjoint_product(self, y: Tensor) -> Tensor:
        return adjoint_times(to_precision(self.entries, y), y)

    def energy(self, like: Tensor) -> Tensor:
        matrix = to_precision(self.entries, like).resolve_conj()
        parts = torch.view_as_real(matrix).flatten(-2) if self.is_complex else matrix
        return torch.linalg.vector_norm(parts, dim=(-2, -1)).square().unsqueeze(-1)

    def entrywise(self, function: Map) -> Operator:
        return Matrix(function(to_double(self.entries)))

    def squared(self) -> Operator | None:
        """The entries may be changed between calls, so they are judged anew at each."""
        return None if torch.compiler.is_compiling() else uneven_squares(self)

    def balanced(self) -> Operator:
        """Each matrix is judged alone: one whose columns are of even length keeps scales of 1."""
        matrix = self.entries.detach()
        is_readable = is_concrete(matrix) and not matrix.is_meta
        if not (is_readable and (uneven := has_uneven_columns(matrix)).any()):
            return self
        scales = column_scales(matrix).where(uneven.unsqueeze(-1), 1.0)
        return Balanced(Matrix(self.entries / scales.unsqueeze(-2)), scales)

    def prepare(self, y: Tensor) -> Any:
        modes = eigenbasis(self.entries, y)
        if is_concrete(modes.squares) and not modes.squares.any(-1).all():
            raise InputError("A matrix is all zero, so its y says nothing about x. Leave it out.")
        return modes

    def observe(self, prepared: Any, y: Tensor) -> Any:
        return prepared.observing(y)

    def solve(self, message: Message, prepared: Any, noise_variance: Tensor) -> Correction:
        return prepared.solve(message, noise_variance)
