"""The posterior under one Gaussian, from an operator's products alone."""

from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2, normal_like, seeded, to_double
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.conjugate_gradients import ridge_regression
from unrolled_vamp.tasks.signals.noise import SCALE_PSEUDO_COUNT

# Variances are means over the first number of simulated errors, so that the 95% band holds 93% of
# the entries. A trace is a sum over all entries, and needs only the second number.
_DRAWS, _TRACE_DRAWS = 16, 2
# A solve ends once its steps are this share of the posterior's deviation, or after so many.
_ACCURACY, _ITERATIONS = 0.02, 300


class MatrixFreePosterior:
    """:class:`DensePosterior` for a ``gaussian`` N(μ, C), by conjugate gradients.

        z = √C Aᴴ S⁻¹ d  minimizes  ‖d − A √C z‖² + σ² ‖z‖²

    So for d = y − A μ, the Wiener estimate is μ + √C z. Traces and variances are read off the same
    solve for simulated measurements, whose seed is fixed. A noise variance is that of one equation.

    Attributes:
        x, signals, units: draws of x − μ, their A (x − μ), and as many noises of variance 1.
    """

    def __init__(self, gaussian: Any, problem: Problem, y: Tensor) -> None:
        self.gaussian, self.operator = gaussian, (operator := problem.operator)
        zeros, parts, generator = problem.zeros(), operator.equations // operator.rows, seeded(0)
        self.is_complex, self.weights = zeros.is_complex(), y.real.new_ones(1)
        self.centre = gaussian.moments()[0].to(zeros)
        self.misfit = y - operator.product(zeros + self.centre.view(operator.input_shape))
        draws = (_DRAWS, *(1,) * (y.ndim - len(operator.output_shape)))
        white = normal_like(zeros.new_empty(*draws, operator.columns), generator)
        self.x = gaussian.filtered(white, torch.sqrt)
        self.signals = self._product(white).expand(_DRAWS, *y.shape)
        units = parts**0.5 * normal_like(y.new_empty(*draws, *operator.output_shape), generator)
        self.units = operator.check_measurements(units.expand(_DRAWS, *y.shape))
        self.count, self.spread = (
            parts * operator.measurement_count(y),
            self._sum(self.signals).mean(0),
        )
        self.energy, self.centred = self._sum(y), self._sum(self.misfit)

    def _sum(self, measurements: Tensor) -> Tensor:
        return self.operator.sum_measurements(abs2(measurements))

    def _product(self, z: Tensor) -> Tensor:
        x = self.gaussian.filtered(z, torch.sqrt)
        return self.operator.product(x.unflatten(-1, self.operator.input_shape))

    def _adjoint(self, misfit: Tensor) -> Tensor:
        back = self.operator.adjoint_product(misfit).flatten(-len(self.operator.input_shape))
        return self.gaussian.filtered(back, torch.sqrt)

    def _solve(self, noise: Tensor, draws: int) -> tuple[Tensor, Tensor, Tensor]:
        """z for y and for so many ``draws``, then x̂, and the draws' mean squared errors."""
        deviation = self.operator.per_measurement(noise).sqrt()
        targets = torch.cat(
            [self.misfit[None], self.signals[:draws] + deviation * self.units[:draws]]
        )
        ridge = noise.expand(len(targets), *noise.shape)
        z, _ = ridge_regression(
            self._product, self._adjoint, targets, ridge, _ITERATIONS, 1e-9, None, _ACCURACY
        )
        x = self.gaussian.filtered(z, torch.sqrt)
        return z, self.centre + x[0], abs2(x[1:] - self.x[:draws]).mean(0)

    def likelihood_terms(self, noises: Tensor) -> list[tuple[Tensor, Tensor]]:
        """dᴴ S⁻¹ d and log det S at each σ², by Lanczos quadrature on A C Aᴴ.

        One recurrence from d and one from each of a few noises serve every σ². They resolve as
        small an eigenvalue as a solve does, and a σ² below that is only bounded.
        """
        operator, per_y = self.operator, self.operator.per_measurement
        vector = to_double(torch.cat([self.misfit[None], self.units[:_TRACE_DRAWS]]))
        lengths, diagonal, before = [], [], torch.zeros_like(vector)
        for _ in range(min(_ITERATIONS, operator.equations)):
            lengths.append(self._sum(vector).sqrt())
            unit = vector / per_y(lengths[-1].clamp_min(1e-150))
            z = self._adjoint(unit)
            diagonal.append(abs2(z).sum(-1, keepdim=True))
            vector = self._product(z) - per_y(diagonal[-1]) * unit - per_y(lengths[-1]) * before
            before = unit
        below = torch.cat(lengths, -1)[..., 1:].diag_embed(-1)
        values, vectors = torch.linalg.eigh(torch.cat(diagonal, -1).diag_embed() + below)
        shares = vectors[..., 0, :].square()
        return [
            (
                self.centred * (shares / total)[:1].sum(-1, keepdim=True),
                self.count * (shares * total.log())[1:].sum(-1, keepdim=True).mean(0, keepdim=True),
            )
            for total in (values.relu() + noise for noise in noises)
        ]

    def mean(self, noise: Tensor) -> Tensor:
        """E[x | y], as flat vectors."""
        return self._solve(noise, 0)[1]

    def wiener(self, noise: Tensor) -> tuple[Tensor, ...]:
        """x̂, u = Aᴴ S⁻¹ d, Tr(Aᴴ S⁻¹ A), Tr(A C Aᴴ S⁻¹), ⟨Var[x | y]⟩ and dᴴ S⁻¹ d."""
        z, estimate, errors = self._solve(noise, _TRACE_DRAWS)
        # z is √C u. For a simulated y, the energies of u and z are those traces on average.
        floor = 1e-10 * self.gaussian.moments()[1].to(noise)
        u = self.gaussian.filtered(z, lambda values: (values + floor).rsqrt())
        traces = (abs2(each[1:]).sum(-1, keepdim=True).mean(0) for each in (u, z))
        return estimate, u[0], *traces, errors.mean(-1, keepdim=True), self.count * self._scale(z)

    def variance(self, noise: Tensor) -> Tensor:
        """The estimate's squared error on simulated signals, scaled to each true one."""
        z, _, errors = self._solve(noise, _DRAWS)
        return errors * self._scale(z)

    def _scale(self, z: Tensor) -> Tensor:
        """How many times more the true signal varies than the draws."""
        energies = abs2(z).sum(-1, keepdim=True) + SCALE_PSEUDO_COUNT
        return energies[0] / energies[1:].mean(0)
