"""A learned prior's starts for operators that are too large to form, or differ by signal."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2, normal_like, seeded, to_complex
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.starts import Start
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.matrices.dense import PlainMatrix
from unrolled_vamp.tasks.signals.levels import Levels
from unrolled_vamp.tasks.signals.starts import (
    ExactStart,
    exact_state,
    fixed_point_state,
    strong_mean_mode,
)
from unrolled_vamp.tasks.signals.stationary import StationaryGaussian
from unrolled_vamp.tasks.signals.wiener import WienerSolver

# Variances are means over so many simulated errors: the first number where S is factorized, and the
# second where each costs a solve. The 95% band then holds 94.6% and 93% of the entries.
_DRAWS, _COSTLY_DRAWS = 64, 16
# The search for σ² begins at this share of y's variation, and falls by at most this factor a round.
_FIRST_NOISE, _NOISE_FALL, _NOISE_ROUNDS = 1e-2, 30, 4
# A signal may be this many times as rough as the examples before the rest is put down to noise.
# Too small a σ² costs little, but too large a one smooths what was measured well.
_ROUGHNESS = 2.0
# The covariance is scaled to a signal whose energy is off by more than this factor.
_USUAL_ENERGY = 30
# The belief that a signal has that scale counts as this many measurements.
_PSEUDO_COUNT = 4


class _GaussianClaim(NamedTuple):
    """The mean variance that the Gaussian's own denoiser would claim at the start's t₁."""

    variance: Tensor


class WienerStart(Start):
    """The Wiener estimate under a ``gaussian`` N(μ, C), from the operator's products alone.

    Each trace and variance is read off the same solve for simulated measurements, whose seed is
    fixed. Unless it ``is_exact``, the start goes on to VAMP's fixed point under that Gaussian, as
    :class:`GaussianStart` does.
    """

    def __init__(
        self, gaussian: VectorMixture | StationaryGaussian, operator: Operator, is_exact: bool
    ) -> None:
        super().__init__()
        self.gaussian, self.is_exact = gaussian, is_exact
        self.mean_mode = None if is_exact else strong_mean_mode(operator, operator.isotropic)

    def forward(self, problem: Problem) -> State:
        operator, run = problem.operator, _Simulation(self.gaussian, problem)
        noise = problem.noise_variance / run.scale
        if not problem.noise_is_known:
            noise = run.likeliest_noise(noise)
        z, gain = run.solve(noise, len(run.x) // 8), run.scale.sqrt()
        linear = run.mean + operator.per_signal(gain) * run.solver.colour(z[0])
        if self.is_exact:
            return exact_state(linear, run.scale * noise, problem)
        # z is √C u. For a simulated y, the energy of u is Tr(Aᴴ S⁻¹ A) on average.
        values = self.gaussian.eigenvalues().to(noise)
        u = self.gaussian.filtered(z, lambda each: (each + 1e-10 * values.mean()).rsqrt())
        trace = abs2(u[1:]).sum(-1, keepdim=True).mean(0)
        state = fixed_point_state(
            linear, gain * u[0], trace, values, run.scale * noise, problem, self.mean_mode
        )
        t = operator.signal_mean(state.noisy.variance)
        claim = (t * values / (values + t / run.scale)).mean(-1, keepdim=True)
        return state.keeping(_GaussianClaim(operator.per_signal(claim)))

    def corrected(self, variance: Tensor, state: State, problem: Problem) -> Tensor:
        """Each variance times the factor by which VAMP's claim would be off under the Gaussian.

        That widens the band in a gap, even where each signal has gaps of its own.
        """
        claim = state.find(_GaussianClaim)
        if claim is None or problem.operator.isotropic:
            return variance
        return variance * self.variance(state, problem) / claim.variance

    def variance(self, state: State, problem: Problem) -> Tensor:
        """The Wiener estimate's squared error on simulated signals, scaled to each true one."""
        run = _Simulation(self.gaussian, problem)
        z = run.solve(state.noise_in(problem) / run.scale, len(run.x))
        energies = abs2(z).sum(-1, keepdim=True) + _PSEUDO_COUNT
        errors = abs2(run.solver.colour(z[1:]) - run.x).mean(0)
        return errors * problem.operator.per_signal(run.scale * energies[0] / energies[1:].mean(0))


class _Simulation:
    """A problem beside simulated ones, all in the units of the Gaussian's own signals.

    Attributes:
        mean, scale: μ, and each signal's factor on C.
        centred: (y − A μ) / √scale.
        x, signals, units: draws of x − μ, their A (x − μ), and as many noises of variance 1.
    """

    def __init__(self, gaussian: VectorMixture | StationaryGaussian, problem: Problem) -> None:
        self.operator, self.solver = problem.operator, WienerSolver(gaussian, problem)
        operator, y, zeros = problem.operator, problem.y, problem.zeros()
        count, generator = _COSTLY_DRAWS if self.solver.gram is None else _DRAWS, seeded(0, "start")
        draws = (count, *(1,) * (y.ndim - len(operator.output_shape)))
        self.x = self.solver.colour(
            normal_like(zeros.new_empty(*draws, operator.columns), generator)
        )
        self.signals = operator.product(self.x).expand(count, *y.shape)
        units = normal_like(y.new_empty(*draws, *operator.output_shape), generator)
        self.units = operator.check_measurements(units.expand(count, *y.shape))
        self.mean = zeros + gaussian.moments()[0].reshape(operator.input_shape).to(zeros)
        centred = y - operator.product(self.mean)
        noise = self._energy(self.units) * problem.noise_variance
        scale = (self._energy(centred[None]) - noise).maximum(0.1 * noise) / self._energy(
            self.signals
        )
        self.scale = scale.where(scale.log().abs() > math.log(_USUAL_ENERGY), 1.0).detach()
        self.centred = centred / operator.per_measurement(self.scale).sqrt()

    def _energy(self, measurements: Tensor) -> Tensor:
        """The mean energy of several y for each signal."""
        return self.operator.sum_measurements(abs2(measurements)).mean(0)

    def solve(self, noise: Tensor, count: int) -> Tensor:
        """z for the true y, and then for ``count`` simulated ones."""
        deviation = self.operator.per_measurement(noise).sqrt()
        drawn = self.signals[:count] + deviation * self.units[:count]
        return self.solver(torch.cat([self.centred[None], drawn]), noise)[0]

    @torch.no_grad()
    def likeliest_noise(self, least: Tensor) -> Tensor:
        """σ² by Fisher's scoring: the residual is that of a signal plus σ² times a unit noise's."""
        count = len(self.x) // 8
        targets = torch.cat([self.centred[None], self.signals[:count], self.units[:count]])
        most = self._energy(self.centred[None]) / self._energy(self.units)
        noise = (_FIRST_NOISE * most).maximum(least)
        for _ in range(_NOISE_ROUNDS):
            left = self.solver(targets, noise)[1].split([1, count, count])
            own, signal, unit = (each.mean(0) for each in left)
            noise = ((own - _ROUGHNESS * signal) / unit).fmax(noise / _NOISE_FALL)
            noise = noise.minimum(most).maximum(least)
        return noise


class EachExactStart(Start):
    """:class:`ExactStart` for each signal in turn, under that signal's own matrix."""

    def __init__(self, mixture: VectorMixture, levels: Levels | None) -> None:
        super().__init__()
        self.mixture, self.levels = mixture, levels

    def _each(self, problem: Problem, variance: bool) -> tuple[Tensor, Tensor]:
        """The estimates, or else their variances, and the noise variances."""
        operator, zeros, y = problem.operator, problem.zeros(), problem.y
        axes, columns = len(operator.output_shape), operator.columns
        units = torch.eye(columns).to(zeros).unflatten(1, operator.input_shape)
        units = units.reshape(columns, *(1,) * (y.ndim - axes), *operator.input_shape)
        # Each signal's equations are the rows of [A y].
        rows = torch.cat([operator.product(units).expand(columns, *y.shape), y[None]])
        rows = rows.reshape(columns + 1, -1, math.prod(operator.output_shape)).movedim(0, -1)
        share, results, noises = operator.rows / operator.equations, [], []
        for equations, noise in zip(rows, problem.noise_variance.reshape(-1, 1), strict=True):
            equations = equations[equations[:, :-1].any(1)]
            if share < 1:
                equations = torch.cat([to_complex(equations).real, to_complex(equations).imag])
            matrix, measured = PlainMatrix(equations[:, :-1].detach()), equations[:, -1]
            own = Problem(matrix, measured, measured, share * noise, noise)
            own = own._replace(noise_is_known=problem.noise_is_known)
            start = ExactStart(self.mixture, matrix, self.levels)
            state = start(own)
            results.append(start.variance(state, own) if variance else state.estimate)
            noises.append(state.noise_variance / share)
        return torch.stack(results).reshape(zeros.shape), torch.stack(noises)

    def forward(self, problem: Problem) -> State:
        return exact_state(*self._each(problem, variance=False), problem)

    def variance(self, state: State, problem: Problem) -> Tensor:
        return self._each(problem, variance=True)[0]
