"""The Wiener estimate under any operator, also one for each signal."""

import math
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2, to_double
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.conjugate_gradients import ridge_regression
from unrolled_vamp.operators.product import Product

# S is factorized if neither it nor C has more than this many entries, and the batch's matrices
# together have at most that many. Beyond them, conjugate gradients are faster or smaller.
_MAX_ENTRIES, _MAX_BATCH_ENTRIES = 2**21, 2**25
# Their solve ends once its steps are this share of the posterior's deviation, or after so many.
_ACCURACY, _ITERATIONS = 0.02, 300


class WienerSolver:
    """Solves one problem's systems in S = A C Aᴴ + σ² I, where C is the ``gaussian``'s covariance.

        z = √C Aᴴ S⁻¹ d  minimizes  ‖d − A √C z‖² + σ² ‖z‖²

    So for d = y − A μ, the Wiener estimate is μ + √C z.

    Attributes:
        gram: each signal's A C Aᴴ in double precision, or None if conjugate gradients do without.
    """

    def __init__(self, gaussian: Any, problem: Problem) -> None:
        self.gaussian, self.operator = gaussian, (operator := problem.operator)
        y, columns, self.gram = problem.y, operator.columns, None
        side = max(columns, math.prod(operator.output_shape))
        is_small = side**2 <= _MAX_ENTRIES and y.numel() * side <= _MAX_BATCH_ENTRIES
        if is_small and operator.rows == operator.equations:
            identity = to_double(torch.eye(columns).to(y))
            crosses = self._measured(gaussian.filtered(identity, lambda values: values), problem)
            self.gram = self._measured(crosses.movedim(-1, 0).conj(), problem).movedim(-1, -2)
            if isinstance(operator, Product) and operator.unweighted is not operator:
                gains = operator.outer.product(identity.real.new_ones(operator.output_shape))
                gains = gains.flatten(-len(operator.output_shape))
                self.gram = gains.unsqueeze(-1) * self.gram * gains.conj().unsqueeze(-2)

    def _measured(self, rows: Tensor, problem: Problem) -> Tensor:
        """A times each flat signal in ``rows`` (count, ..., N), as (*batch, count, M).

        Any gains on A are left out, so that signals which differ only in those share the work.
        """
        operator = self.operator.unweighted
        axes = problem.y.ndim - len(operator.output_shape)
        rows = rows if rows.ndim > 2 else rows.reshape(len(rows), *(1,) * axes, -1)
        products = operator.product(rows.unflatten(-1, operator.input_shape))
        return products.flatten(-len(operator.output_shape)).movedim(0, -2)

    def colour(self, z: Tensor) -> Tensor:
        """√C z, in the shape of the operator's signals."""
        return self.gaussian.filtered(z, torch.sqrt).unflatten(-1, self.operator.input_shape)

    def _product(self, z: Tensor) -> Tensor:
        return self.operator.product(self.colour(z))

    def _adjoint(self, misfit: Tensor) -> Tensor:
        back = self.operator.adjoint_product(misfit).flatten(-len(self.operator.input_shape))
        return self.gaussian.filtered(back, torch.sqrt)

    def __call__(self, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """z and ‖d − A √C z‖² for several ``targets`` d, each of which is shaped as y."""
        operator = self.operator
        if self.gram is None:
            # A complex measurement of a real signal is two equations, each with half the noise.
            ridge = (noise * operator.rows / operator.equations).expand(len(targets), *noise.shape)
            z, _ = ridge_regression(
                self._product, self._adjoint, targets, ridge, _ITERATIONS, 1e-9, None, _ACCURACY
            )
            return z, operator.sum_measurements(abs2(targets - self._product(z)))
        # The floor keeps S positive definite in spite of rounding.
        diagonal = self.gram.diagonal(dim1=-2, dim2=-1).real
        ridge = noise.double().maximum(1e-12 * diagonal.amax(-1, keepdim=True))
        system = self.gram.expand(*noise.shape[:-1], -1, -1).clone()
        system.diagonal(dim1=-2, dim2=-1).add_(ridge)
        columns = to_double(targets).flatten(-len(operator.output_shape)).movedim(0, -1)
        scores = torch.cholesky_solve(columns, torch.linalg.cholesky_ex(system).L).movedim(-1, 0)
        z = self._adjoint(scores.unflatten(-1, operator.output_shape)).to(targets.dtype)
        return z, abs2(ridge * scores).sum(-1, keepdim=True).to(noise)
