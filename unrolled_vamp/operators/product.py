"""The product B @ A of two operators, with the fastest solve that their structure allows."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.entries import Map
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import abs2, may_be_differentiated, to_precision
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.iterative import IterativeOperator
from unrolled_vamp.operators.matrices.balanced import Balanced
from unrolled_vamp.operators.matrices.dense import Dense, PlainMatrix
from unrolled_vamp.operators.matrices.matrix import Matrix, eigenbasis
from unrolled_vamp.operators.random.ensembles import Spectrum
from unrolled_vamp.operators.transforms.diagonal import Diagonal
from unrolled_vamp.operators.transforms.mask import Mask
from unrolled_vamp.operators.transforms.scrambled import Scrambled

# Each signal's own matrix is factorized if it has at most this many entries. For a larger one, that
# takes longer than conjugate gradients do.
_LARGEST_PER_SIGNAL = 2**17


def compose(outer: Operator, inner: Operator) -> Operator:
    """``outer @ inner``, which applies ``inner`` first."""
    if isinstance(outer, Diagonal):
        gains = outer.gains.value.to(inner.device)
        if gains.ndim == 1 and (matrix := stored_matrix(inner)) is not None:
            gains = Diagonal(gains, inner.output_shape).gains.value  # This checks their number.
            return formed(gains.unsqueeze(-1) * matrix, inner)
        return with_gains(gains, inner)
    if outer.input_shape != inner.output_shape:
        raise InputError(
            f"In B @ A, A gives the shape {inner.output_shape}, but B takes {outer.input_shape}."
        )
    if outer.real_signals and inner.is_complex:
        raise InputError("In B @ A, A gives complex values, but B takes real ones.")
    is_fixed = not (outer.batch_shape or inner.batch_shape or outer.has_gradient)
    is_fixed &= not (inner.has_gradient or outer.real_signals or inner.real_signals)
    if is_fixed and len(inner.input_shape) == len(outer.output_shape) == 1:
        if (matrix := stored_matrix(inner)) is not None:
            return formed(outer.product(matrix.T).T, inner)
        if (matrix := stored_matrix(outer)) is not None and not inner.isotropic:
            return Dense(inner.adjoint_product(matrix.conj()).conj())
    has_own_solve = outer.groups.is_whole and not isinstance(outer, PlainMatrix | IterativeOperator)
    if has_own_solve and inner.has_orthonormal_rows and inner.rows == outer.columns:
        return OrthonormalProduct(outer, inner)
    return IterativeProduct(outer, inner)


def with_gains(gains: Tensor, inner: Operator) -> Operator:
    """Diagonal(gains) @ inner, for gains that broadcast against y. It reads no value."""
    outer = Diagonal(gains, inner.output_shape)
    if isinstance(inner, Diagonal):
        every_entry = Mask(gains.new_ones(inner.shape, dtype=torch.bool))
        return with_gains(gains * inner.gains.value, every_entry)
    if isinstance(inner, Product) and isinstance(inner.outer, Diagonal):
        return with_gains(gains * inner.outer.gains.value, inner.inner)
    if isinstance(inner, Balanced):
        return Balanced(with_gains(gains, inner.operator), inner.scales.value)
    if inner.has_orthonormal_rows and not (inner.real_signals or inner.batch_shape):
        mask = inner.measured(gains)
        return OrthonormalProduct(
            Diagonal(gains * (1 if mask is None else mask), outer.shape), inner
        )
    is_cheap = len(outer.batch_shape) == 0 or inner.rows * inner.columns <= _LARGEST_PER_SIGNAL
    if isinstance(inner, Matrix | PlainMatrix) or (type(inner) is Dense and is_cheap):
        return MatrixProduct(outer, inner)
    return IterativeProduct(outer, inner)


def stored_matrix(operator: Operator) -> Tensor | None:
    """The entries of an operator that is one fixed, dense matrix, or None for any other."""
    if isinstance(operator, Balanced) and isinstance(operator.operator, Dense):
        return operator.matrix()
    return operator.matrix() if isinstance(operator, Dense | PlainMatrix) else None


def formed(matrix: Tensor, inner: Operator) -> Operator:
    """The operator with these entries, which are B @ ``inner``, of the same kind as ``inner``."""
    kind: Any = type(inner.operator if isinstance(inner, Balanced) else inner)
    operator = kind(matrix)
    operator.isotropic = inner.isotropic  # A factor on the left keeps V uniformly random.
    return operator


class Product(Operator):
    """y = outer(inner(x)). Subclasses add the solve, and ``outer @ inner`` chooses among them.

    Where ``outer`` is a :class:`Diagonal`, an entry of y with a gain of 0 is no measurement. Then
    ``rows`` is only an upper bound, and :meth:`measurement_count` gives each signal's M.
    """

    def __init__(self, outer: Operator, inner: Operator, *options: Any) -> None:
        super().__init__(inner.input_shape, outer.output_shape, *options)
        self.outer, self.inner = outer, inner
        self.batch_shape = tuple(torch.broadcast_shapes(outer.batch_shape, inner.batch_shape))
        self.is_complex = outer.is_complex or inner.is_complex
        # A scrambled transform's rows are in the order of their frequencies. Gains that change
        # smoothly along them make a filter, which mixes each entry of x with only a few others.
        self.isotropic = inner.isotropic and not isinstance(inner, Scrambled)
        self.real_signals = inner.real_signals or outer.real_signals
        self.nonnegative = inner.nonnegative
        self.rows = inner.rows if isinstance(outer, Diagonal) else outer.rows

    def config(self) -> dict[str, Operator]:
        return {"outer": self.outer, "inner": self.inner}

    @property
    def has_gradient(self) -> bool:
        return self.outer.has_gradient or self.inner.has_gradient

    @property
    def unweighted(self) -> Operator:
        return self.inner if isinstance(self.outer, Diagonal) else self

    def product(self, x: Tensor) -> Tensor:
        return self.outer.product(self.inner.product(x))

    def adjoint_product(self, y: Tensor) -> Tensor:
        return self.inner.adjoint_product(self.outer.adjoint_product(y))

    def entrywise(self, function: Map) -> Operator | None:
        if not (isinstance(self.outer, Diagonal) and (inner := self.inner.entrywise(function))):
            return None
        return Product(Diagonal(function(self.outer.gains.value), self.output_shape), inner)

    def squared(self) -> Operator | None:
        """Weights make a new product at every call, so it reuses the squares that A has kept."""
        if not (isinstance(self.outer, Diagonal) and (inner := self.inner.squared())):
            return super().squared()
        squares = Product(Diagonal(abs2(self.outer.gains.value), self.output_shape), inner)
        squares.is_thin = inner.is_thin
        return squares

    def measured(self, like: Tensor) -> Tensor | None:
        if not isinstance(self.outer, Diagonal):
            return self.outer.measured(like)
        mask, own = self.outer.squares(like).sign(), self.inner.measured(like)
        return mask if own is None else mask * own

    def measurement_count(self, like: Tensor) -> Tensor | int:
        mask = self.measured(like)
        return self.rows if mask is None else self.sum_measurements(mask)

    def as_equations(self, y: Tensor) -> Tensor:
        if isinstance(self.outer, Diagonal):
            return self.inner.as_equations(y)
        return super().as_equations(y)


@register
class OrthonormalProduct(Product):
    """B @ Q, where Q has orthonormal rows. The solve is B's own, at Q r, and so it is exact.

    x₂ − r₂ = Qᴴ step_B(Q r₂);    N (1 − α₂) = N_B (1 − α_B)
    """

    def energy(self, like: Tensor) -> Tensor:
        return self.outer.energy(like)

    def prepare(self, y: Tensor) -> Any:
        return self.outer.prepare(y)

    def observe(self, prepared: Any, y: Tensor) -> Any:
        return self.outer.observe(prepared, y)

    def solve(self, message: Message, prepared: Any, noise_variance: Tensor) -> Correction:
        outer, share = self.outer, self.outer.columns / self.columns
        variance = outer.per_signal(self.signal_mean(message.variance))
        seen = Message(self.inner.product(message.value), variance, outer.groups)
        step, *shares = outer.solve(seen, prepared, noise_variance)
        divergence, complement = (share * self.per_signal(outer.signal_mean(s)) for s in shares)
        return Correction(self.inner.adjoint_product(step), 1 - share + divergence, complement)

    def singular_spectrum(self) -> Spectrum:
        if isinstance(self.outer, Diagonal) and not self.batch_shape:
            gains = self.outer.squares(self.outer.gains.value).flatten().sqrt()
            modes: Tensor | None = gains[gains > 0]
        else:
            modes = self.outer.modes(torch.empty(0, dtype=torch.float64))
        if modes is None:
            return super().singular_spectrum()
        return Spectrum.of(modes, int(self.measurement_count(modes)), self.columns)


class _Lazy:
    """Calling it gives ``make()``, which is computed at the first call only."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make, self.made = make, None

    def __call__(self) -> Any:
        self.made = self.made or self.make()
        return self.made


@register
class MatrixProduct(Product):
    """Diagonal(gains) @ A, with gains or a matrix for each signal.

    It is factorized once, at a call's first solve. AMP needs no solve, and nor may a learned prior.
    """

    def _entries(self, like: Tensor) -> Tensor:
        inner: Any = self.inner
        return to_precision(inner.entries if isinstance(inner, Matrix) else inner.matrix(), like)

    def energy(self, like: Tensor) -> Tensor:
        lengths = abs2(self._entries(like)).sum(-1).sqrt()
        return self.sum_measurements(abs2(self.outer.product(lengths)))

    def prepare(self, y: Tensor) -> Any:
        gains = self.outer.product(y.real.new_ones(self.output_shape))
        basis = _Lazy(lambda: eigenbasis(gains.unsqueeze(-1) * self._entries(y), y))
        if self.has_gradient or may_be_differentiated(y):
            basis()  # A checkpointed layer must do the same work when it is run again.
        return basis

    def observe(self, prepared: Any, y: Tensor) -> Any:
        return _Lazy(lambda: prepared().observing(y))

    def solve(self, message: Message, prepared: Any, noise_variance: Tensor) -> Correction:
        return prepared().solve(message, noise_variance)


@register
class IterativeProduct(Product, IterativeOperator):
    """B @ A by conjugate gradients, with A's groups, support and limits on a solve."""

    def __init__(self, outer: Operator, inner: Operator) -> None:
        super().__init__(
            outer,
            inner,
            getattr(inner, "iterations", 200),
            getattr(inner, "tolerance", None),
            copy.copy(inner.groups),  # A network knows its own operator by this object.
            getattr(inner, "support", None),
            getattr(inner, "probes", None),  # torch.vmap allows no new draw.
        )
        self.probes = self.probes.to(inner.device)
        # The probes show how much B amplifies, and A's own energy gives the rest exactly.
        with torch.no_grad():
            before = inner.product(self._probes(self.batch_shape, torch.float32))
            after = outer.sum_measurements(abs2(outer.product(before))).mean(0)
            self.amplification = after / inner.sum_measurements(abs2(before)).mean(0)

    def energy(self, like: Tensor) -> Tensor:
        energy = self.inner.energy(like)
        return energy * self.amplification.to(energy)

    def preconditioner(self, ridge: Tensor) -> Map | None:
        if isinstance(self.outer, Diagonal) and isinstance(self.inner, IterativeOperator):
            return self.inner.preconditioner(ridge / self.amplification.to(ridge))
        return None
