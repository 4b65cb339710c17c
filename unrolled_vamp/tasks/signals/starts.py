"""A learned prior's start, which conditions the examples' Gaussian or mixture on y."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Bounds, Message
from unrolled_vamp.core.tensors import abs2, is_eager_on_cpu, to_double, to_precision
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.mean_mode import MeanMode
from unrolled_vamp.layers.onsager import AdaptiveDamping
from unrolled_vamp.layers.shaped import Coloured, Shaping
from unrolled_vamp.layers.starts import LinearEstimate, Start
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.convert import as_matrix
from unrolled_vamp.operators.matrices.dense import factorize
from unrolled_vamp.operators.matrices.matrix import Matrix
from unrolled_vamp.operators.matrices.randomness import looks_haar
from unrolled_vamp.tasks.signals.fixed_point import bisected
from unrolled_vamp.tasks.signals.matrix_free import MatrixFreePosterior
from unrolled_vamp.tasks.signals.noise import find_noise
from unrolled_vamp.tasks.signals.posterior import DensePosterior, MeasuredMixture

# The first damping of r₁ under an operator that does not mix, unless the messages are shaped.
# Chosen by experiment.
_UNMIXED_WEIGHT = 0.5
# A linear estimate's expected error is at least this share of the signal's variance. That covers
# rounding, and a covariance that is too sure of itself.
_LEAST_ERROR = 1e-4
# Signals with matrices or gaps of their own are taken in chunks, in which the components' matrices
# have about this many entries.
_CHUNK_ENTRIES = 2**21


class _Conditioned(NamedTuple):
    """What the start leaves in the state, for the error bars."""

    noise_variance: Tensor
    """The given σ², or the mean of its posterior."""
    claim: Tensor | float = 1.0
    """The mean variance that the Gaussian's own denoiser would claim at its fixed point."""


class ConditionalStart(Start):
    """Starts at E[x | y] under ``gaussians``, which are a mixture or one Gaussian N(μ, C).

    If that ``is_exact``, it ends the run. Otherwise C is scaled to each signal, and the start goes
    on to VAMP's fixed point under that Gaussian. From the prior's moments instead, VAMP runs away
    on strongly correlated signals. With S = A C Aᴴ + σ² I, that fixed point is

        u = Aᴴ S⁻¹ (y − A μ);    r₁ = μ + C u + t* u;    t₁ = ⟨|t* u|²⟩ / (1 − α)

    where t* solves ⟨1/(λ + t*)⟩ = Tr(Aᴴ S⁻¹ A)/N. If the operator ``is_formed`` as a matrix, the
    solve is a :class:`DensePosterior`, and otherwise a :class:`MatrixFreePosterior`.

    Attributes:
        matrix, gains: the operator is Diagonal(gains) @ matrix, with gains only if each signal has
            its own. Either is None where there is none.
        model: the factorization, if all signals share the matrix.
        coloured: the operator for :class:`Shaped`, if the start ``shapes_messages``. It does so
            only under an operator that is formed and does not mix.
    """

    matrix: FixedArray | None
    gains: FixedArray | None
    model: MeasuredMixture | None
    coloured: Coloured | None

    def __init__(
        self,
        gaussians: Any,
        operator: Operator,
        is_exact: bool,
        is_formed: bool,
        shapes_messages: bool,
        channels: int,
    ) -> None:
        super().__init__()
        self.gaussians, self.is_exact, self.mixes = gaussians, is_exact, operator.isotropic
        self.channels = channels
        self.matrix = self.gains = self.model = self.coloured = self.mean_mode = None
        if is_formed:
            self._form(operator, shapes_messages)
        if not is_exact:
            ones = torch.ones(operator.batch_shape + operator.input_shape, device=operator.device)
            mean_mode = MeanMode(operator, _as_signals(ones, operator))
            self.mean_mode = mean_mode if mean_mode.is_strong(self.mixes) else None

    def _form(self, operator: Any, shapes_messages: bool) -> None:
        """Form the matrix, and do the work on it that does not depend on y."""
        base = operator.unweighted if operator.batch_shape else operator
        matrix = entries = equations_matrix(base).to(self.gaussians.means.value.device)
        self.matrix, self.diagonals = FixedArray(matrix), FixedArray(self.gaussians.diagonals())
        if base is not operator:
            gains = operator.outer.gains.value.expand(*operator.batch_shape, *base.output_shape)
            # Both parts of a complex measurement have its gain.
            self.gains = FixedArray(base.as_equations(gains.abs() * (1 + 1j)).real)
        if not base.batch_shape:
            self.model = self._factorized(matrix)
        if self.is_exact:
            return
        if not (self.mixes or operator.batch_shape):
            self.mixes = looks_haar(*factorize(matrix)[1:])
        if shapes_messages and not (self.mixes or operator.has_gradient):
            if self.gains is not None:
                entries = self.gains.value.unsqueeze(-1) * matrix
            self.coloured = Coloured(operator, entries, self.gaussians)

    def _factorized(self, matrix: Tensor) -> MeasuredMixture:
        mixture = self.gaussians
        crosses = mixture.covariances_times(matrix.flatten(0, -2).mH)
        crosses = crosses.unflatten(-1, matrix.shape[:-1]).movedim(1, -2)
        return MeasuredMixture(matrix, mixture.weights.value, mixture.means.value, crosses)

    def _posteriors(
        self, problem: Problem, y: Tensor, noise: Tensor
    ) -> Iterator[tuple[Any, Tensor]]:
        """The posteriors that cover a batch y, each with its signals' noise variances."""
        operator: Any = problem.operator
        if self.matrix is None:
            yield MatrixFreePosterior(self.gaussians, problem, y), noise
            return
        matrix, diagonals = self.matrix.like(y), self.diagonals.like(y)
        batch, shape = noise.shape[:-1], matrix.shape[-2:]
        if self.gains is not None and operator.outer.is_complex:
            y = y * operator.outer.gains.like(y).sgn().conj()
        y, noise = operator.as_equations(y).reshape(-1, shape[0]), noise.reshape(-1, 1)
        if not operator.batch_shape:
            assert self.model is not None
            yield DensePosterior(self.model, diagonals, y, matrix.any(-1)), noise
            return
        y, noise, matrices = to_double(y), noise.double(), self.matrix.like(noise.double())
        gains = torch.ones_like(y.real)
        if self.gains is not None:
            gains = self.gains.like(y).expand(*batch, -1).reshape(y.shape)
        has_gaps = is_eager_on_cpu(gains) and len(y) > 0 and gains.equal(gains.sign())
        size = max(_CHUNK_ENTRIES // (len(diagonals) * math.prod(shape)), 1)
        parts = y, noise, gains, matrices.expand(*batch, *shape).reshape(-1, *shape)
        for own, least, gain, matrix in zip(*(each.split(size) for each in parts), strict=True):
            if self.model is not None and has_gaps:
                yield DensePosterior(self.model, diagonals, own, gain > 0, has_gaps), least
            else:
                matrix = gain.unsqueeze(-1) * matrix
                model, is_kept = self._factorized(matrix), matrix.any(-1).unsqueeze(1)
                yield DensePosterior(model, diagonals, own[:, None], is_kept), least[:, None]

    def _each(
        self, read: Callable[[Any, Tensor], Sequence[Tensor]], problem: Problem, noise: Tensor
    ) -> list[Tensor]:
        """The tensors of ``read(posterior, σ²)`` for all signals, each shaped (*batch, size).

        ``read`` works in the examples' units, and its σ² is that of one equation.
        """
        y = to_precision(problem.y, noise) / problem.operator.per_measurement(_gain(problem))
        parts = [read(*pair) for pair in self._posteriors(problem, y, noise / _noise_unit(problem))]
        return [
            to_precision(torch.cat(each).reshape(*noise.shape[:-1], each[0].shape[-1]), problem.y)
            for each in zip(*parts, strict=True)
        ]

    def forward(self, problem: Problem) -> State:
        def condition(posterior: Any, least: Tensor) -> Sequence[Tensor]:
            scale = torch.ones_like(least)
            if not self.is_exact:  # C is to explain the energy of y − A μ beyond the noise.
                noise = posterior.count * least.detach()
                scale = (posterior.centred.detach() - noise).maximum(0.1 * noise) / posterior.spread
            cautious, median, mean = (
                (least,) * 3 if problem.noise_is_known else find_noise(posterior, scale, least)
            )
            if self.is_exact:
                return median, mean, posterior.mean(cautious)
            *fields, error, misfit = posterior.wiener(cautious / scale)
            # The expected error is raised for a y that is rougher than C says.
            error = error.maximum(_LEAST_ERROR * self.gaussians.moments()[1].to(error))
            # The layers refit σ². Only if A mixes do they bring down one that is too large.
            found = median if self.mixes else cautious
            return found, mean, *fields, scale, error * scale.maximum(misfit / posterior.count)

        found, mean, estimate, *rest = self._each(condition, problem, problem.noise_variance)
        unit, estimate = _noise_unit(problem), (_gain(problem) * estimate).view_as(problem.zeros())
        state = State(
            estimate=estimate,
            noisy=Message(estimate, problem.power, problem.operator.groups),
            denoised=estimate,
            noise_variance=None if problem.noise_is_known else unit * found,
            is_exact=self.is_exact,
            parts=(_Conditioned(unit * mean),),
        )
        return state if self.is_exact else self._at_fixed_point(state, problem, *rest)

    def _at_fixed_point(self, state: State, problem: Problem, *fields: Tensor) -> State:
        """The Wiener estimate's state, with its (r₁, t₁) and the parts that the layers need."""
        (u, trace, freedom, scale, error), linear, power = fields, state.estimate, problem.power
        values, gain = self.gaussians.eigenvalues().to(trace), _gain(problem)

        def noise_in(t: Tensor) -> Tensor:
            """The variance of r₁ − x that r₁ = x̂ + t u shows."""
            return abs2(gain * t * u).mean(-1, True) / (t / (values + t)).mean(-1, True)

        t = bisected(values, lambda t: (1 / (values + t)).sum(-1, True) > trace)
        # Under a random matrix this t is the same. Under others the layers may end near either.
        even = bisected(values, lambda t: (values / (values + t)).sum(-1, True) > freedom)
        r = linear + (gain * t * u).view_as(linear)
        noisy = Message(r, noise_in(t).view_as(power), state.noisy.groups)
        noisy = Bounds().clip_variance(noisy, power)
        last = noise_in(even) + 1e-12 * power.view_as(t)
        claim = (last * values / (values + last / (gain.square() * scale))).mean(-1, True)
        weight = 1.0 if self.mixes or self.coloured else _UNMIXED_WEIGHT
        parts = (
            state.get(_Conditioned)._replace(claim=claim.view_as(power)),
            LinearEstimate(linear, noisy, gain.square() * error, noise_in(t.maximum(even))),
            AdaptiveDamping(torch.full_like(power, weight), torch.zeros_like(linear)),
            self.mean_mode,
            self.coloured and Shaping(self.coloured, self.coloured.prepare(problem.y)),
        )
        return state._replace(noisy=noisy, parts=tuple(part for part in parts if part is not None))

    def variance(self, state: State, problem: Problem) -> Tensor:
        noise = state.get(_Conditioned).noise_variance
        noise = noise if self.matrix is None else noise.double()
        (variance,) = self._each(lambda each, own: [each.variance(own)], problem, noise)
        return (_gain(problem).square() * variance).view_as(state.estimate)

    def corrected(self, variance: Tensor, state: State, problem: Problem) -> Tensor:
        """Each variance times the factor by which VAMP's claim would be off under the Gaussian.

        That widens the band in a gap, even where each signal has gaps of its own. A signal that has
        fallen back to the Wiener estimate claims no less than that estimate's error.
        """
        operator, linear = problem.operator, state.get(LinearEstimate)
        if not self.mixes:
            # The Gaussian's variances already differ between channels, which must not count twice.
            each = variance.flatten(-len(operator.input_shape)).unflatten(-1, (self.channels, -1))
            means = each.mean(-1, keepdim=True)
            factors = (means.mean(-2, keepdim=True) / means).nan_to_num(1)
            variance = (each * factors).view_as(variance)
            variance = variance * self.variance(state, problem) / state.get(_Conditioned).claim
        is_linear = operator.signal_mean(abs2(state.denoised - linear.value)) == 0
        lacking = (linear.error - operator.signal_mean(variance)).relu()
        return variance + operator.per_signal(is_linear * lacking)


def _gain(problem: Problem) -> Tensor:
    """Each signal's amplitude over the examples', which the prior has found, as (*batch, 1)."""
    noise = problem.noise_variance
    return torch.ones_like(noise) if problem.side is None else problem.side.view_as(noise)


def _noise_unit(problem: Problem) -> Tensor:
    """The σ² of y for which each equation has a noise of variance 1 in the examples' units.

    A complex measurement of a real signal is two equations, each with half the noise.
    """
    return _gain(problem).square() * problem.operator.equations / problem.operator.rows


def _as_signals(x: Tensor, operator: Operator) -> Tensor:
    return x + 0j if operator.is_complex and not operator.real_signals else x


def equations_matrix(operator: Operator) -> Tensor:
    """The matrices (*batch, M, N) that map x to ``operator.as_equations(y)``, in float64."""
    if isinstance(operator, Matrix):
        return to_double(operator.entries.detach())
    if operator.batch_shape:
        units = _as_signals(torch.eye(operator.columns, device=operator.device).double(), operator)
        shape = (-1, *(1,) * len(operator.batch_shape), *operator.input_shape)
        columns = operator.product(units.view(shape)).detach()
    else:
        columns = to_double(as_matrix(operator)).T.unflatten(1, operator.output_shape)
    return operator.as_equations(columns).movedim(0, -1)
