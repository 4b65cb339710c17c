"""Any operator as the plain matrix that ``reconstruct`` solves with, without forming it."""

import math

import torch
from torch import Tensor

from unrolled_vamp.core.entries import Map
from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.tensors import abs2, seeded, to_precision
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.iterative import IterativeOperator
from unrolled_vamp.operators.matrices.dense import PlainMatrix
from unrolled_vamp.operators.workspace import Workspace
from unrolled_vamp.tasks.sparse.bases import Atoms

# The most steps of conjugate gradients in a layer. The next layer goes on from where they end.
_MOST_STEPS = 50


class Equations(IterativeOperator):
    """diag(``gains``) · A · Ψ · diag(``scales``), less the rows and columns whose factor is 0.

    It maps (count, columns) to (count, rows), whatever the shapes of A are. There is a gain for
    each of A's equations, and a scale for each of the ``atoms`` of Ψ.

    >>> from unrolled_vamp import Diagonal
    >>> Equations(Diagonal([[1.0, 2.0, 3.0]]), torch.tensor([1.0, 0.0, 10.0]))(torch.ones(1, 3))
    tensor([[ 1., 30.]])
    """

    def __init__(
        self,
        operator: Operator,
        gains: Tensor,
        atoms: Atoms | None = None,
        scales: Tensor | None = None,
    ) -> None:
        if scales is None:
            scales = gains.new_ones(operator.columns if atoms is None else atoms.count)
        self.kept_rows, self.kept_columns = gains.nonzero()[:, 0], scales.nonzero()[:, 0]
        super().__init__((len(self.kept_columns),), (len(self.kept_rows),), _MOST_STEPS, None)
        self.operator, self.gains, self.atoms, self.scales = operator, gains, atoms, scales
        self.probes = self.probes.to(gains.device)  # This sets its device.
        is_complex = operator.is_complex and not operator.real_signals
        self.is_complex = is_complex or (atoms is not None and atoms.is_complex)
        is_rotated = atoms is None or atoms.transform is not None
        self.isotropic = operator.isotropic and is_rotated
        self._has_exact_solve = (
            not isinstance(operator, IterativeOperator | PlainMatrix)
            and operator.groups.is_whole
            and operator.equations == operator.rows
            and is_rotated
            and bool((gains == 1).all() and (scales == scales[0]).all())
        )

    def product(self, x: Tensor) -> Tensor:
        equations = self.operator.as_equations(self.operator.product(self._signal(x)))
        return (to_precision(self.gains, x) * equations)[..., self.kept_rows]

    def adjoint_product(self, y: Tensor) -> Tensor:
        return self._coefficients(self.operator.adjoint_product(self._measurements(y)))

    def solve(self, message: Message, prepared: Workspace, noise_variance: Tensor) -> Correction:
        if not self._has_exact_solve:
            return super().solve(message, prepared, noise_variance)
        operator, square = self.operator, float(abs2(self.scales[0]))
        variance = operator.per_signal(message.variance * square)
        step, *shares = operator.solve(
            Message(self._signal(message.value), variance, operator.groups),
            operator.prepare(self._measurements(prepared.y)),
            noise_variance,
        )
        return Correction(self._coefficients(step) / square, *map(operator.signal_mean, shares))

    def entrywise(self, function: Map) -> Operator | None:
        is_mixed = self.atoms is not None or self.operator.equations > self.operator.rows
        inner = None if is_mixed else self.operator.entrywise(function)
        return inner and Equations(inner, function(self.gains), None, function(self.scales))

    def picks_entries(self) -> bool:
        """Whether each row has one entry. Only then is (A u)² = (A u²) (A 1) for a random u."""
        u = 1 + torch.rand(self.columns, generator=seeded(0), dtype=torch.float64)
        ones, first, second = self.product(torch.stack([u**0, u, u**2]).to(self.device))
        return torch.allclose(first * first, second * ones, rtol=1e-6, atol=0)

    def skips_entries(self) -> bool:
        """Whether a column is zero, but for the rounding errors of a transform."""
        u = torch.randn(self.rows, generator=seeded(0), dtype=torch.float64)
        sizes = self.adjoint_product(u.to(self.device)).abs()
        return bool(sizes.min() <= 1e-14 * sizes.max())

    def _signal(self, x: Tensor) -> Tensor:
        whole = to_precision(self.scales, x) * _placed(x, self.kept_columns, len(self.scales))
        whole = whole if self.atoms is None else self.atoms.synthesize(whole)
        return whole.unflatten(-1, self.operator.input_shape)

    def _coefficients(self, signal: Tensor) -> Tensor:
        """The adjoint of :meth:`_signal`."""
        flat = signal.flatten(-len(self.operator.input_shape))
        flat = flat if self.atoms is None else self.atoms.analyze(flat)
        return (to_precision(self.scales, flat).conj() * flat)[..., self.kept_columns]

    def _measurements(self, y: Tensor) -> Tensor:
        """The adjoint of the steps that follow A in :meth:`product`."""
        operator, shape = self.operator, self.operator.output_shape
        rows = to_precision(self.gains, y) * _placed(y, self.kept_rows, len(self.gains))
        if operator.equations > operator.rows:
            rows = torch.complex(*rows.chunk(2, -1))
        size = math.prod(shape)
        numbers = torch.arange(size, dtype=torch.float64, device=y.device).view(shape)
        places = operator.as_equations(numbers)[: operator.rows].long()
        return _placed(rows, places, size).unflatten(-1, shape)


def _placed(values: Tensor, places: Tensor, length: int) -> Tensor:
    """Rows of this length, with the ``values`` at these places and zeros elsewhere."""
    return values.new_zeros(*values.shape[:-1], length).index_copy(-1, places, values)
