"""Self-tuning: a step of expectation-maximization in each layer (Fletcher and Schniter 2017)."""

from typing import NamedTuple

from torch import Tensor

from unrolled_vamp.core.denoiser import MAX_VARIANCE_RATIO, Denoiser, Limits
from unrolled_vamp.core.messages import Bounds, Message, resolution
from unrolled_vamp.layers.base import State, Tuned
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.likelihoods.scale import scale_test
from unrolled_vamp.operators.base import Problem

BOUNDS = Bounds(divergence=(1e-4, 0.95), ceiling=MAX_VARIANCE_RATIO)
"""Self-tuning layers use these bounds, because the fit can run away without any."""


class Tuning(NamedTuple):
    """Fits the prior, the likelihood and, unless it is known, the noise to each signal.

    The layer's prior only sets the family and the first guess. The likelihood's parameters are
    first guesses too.
    """

    first_noise_share: float = 0.01
    """The first guess of σ², as a share of the power of A x."""
    density_ceiling: float = 1.0
    """The most non-zeros that a sparse prior may expect, as a share of the rank."""

    def limits(self, problem: Problem) -> Limits:
        # More non-zeros than the rank cannot be recovered, and a fit that drifts there stays.
        operator = problem.operator
        least, share = 1 / max(operator.columns, 4), operator.rank / operator.columns
        return Limits(
            problem.power, least, max(least, min(1 - least, self.density_ceiling * share))
        )

    def begin(
        self, state: State, problem: Problem, denoiser: Denoiser, likelihood: Likelihood | None
    ) -> State:
        """The state with the first guesses of the prior and of σ², before any layer has run."""
        operator, noise = problem.operator, problem.noise_variance
        prior = denoiser.fitted(self.limits(problem), state.estimate)
        if state.noise_variance is not None:  # The start has estimated it.
            noise = state.noise_variance
        elif not problem.noise_is_known and (likelihood is None or likelihood.fits_noise):
            noise = noise.maximum(self.first_noise_share * problem.output_power)
        unreachable = operator.unreachable(problem) if likelihood is None else None
        fitted = () if likelihood is None else likelihood.first_fit(problem)
        return state._replace(noise_variance=noise, tuned=Tuned(prior, fitted, unreachable))

    def refit_likelihood(self, state: State, problem: Problem, likelihood: Likelihood) -> State:
        """The state with the likelihood's parameters refitted to y and the belief about A x."""
        assert state.output and state.tuned and state.noise_variance is not None
        if not (likelihood.fits_noise or likelihood.keeps_units):
            return _resized(state, problem, likelihood)
        before = problem.operator.per_measurement(state.noise_variance)
        after, fitted = likelihood.refit(problem.y, state.output, before, state.tuned.likelihood)
        noise: Tensor = after.reshape(state.noise_variance.shape)
        if problem.noise_is_known:
            noise = state.noise_variance
        elif after is not before:
            power = problem.output_power
            noise = noise.clamp(power * resolution(power.dtype), power)
        return state._replace(noise_variance=noise, tuned=state.tuned._replace(likelihood=fitted))


def refit_noise(state: State, problem: Problem) -> tuple[State, Problem]:
    """Self-tuning's noise finder: a step of EM on σ², from the residual of r₂."""
    assert state.message and state.tuned and state.noise_variance is not None
    before = problem._replace(noise_variance=state.noise_variance)
    after = problem.operator.fit_noise(state.message, before, state.tuned.unreachable)
    noise = after.noise_variance.clamp_max(problem.output_power).maximum(problem.noise_variance)
    return state._replace(noise_variance=noise), after


def _resized(state: State, problem: Problem, likelihood: Likelihood) -> State:
    """The state with its messages scaled to the size of x that y shows.

    EM could find that size through the prior's variance alone, but in hundreds of steps.
    """
    assert state.message and state.output
    operator, factor = problem.operator, scale_test(likelihood, problem, state.output).factor

    def scaled(message: Message, c: Tensor) -> Message:
        return Message(c * message.value, c.square() * message.variance, message.groups)

    return state._replace(
        message=scaled(state.message, operator.per_signal(factor)),
        output=scaled(state.output, operator.per_measurement(factor)),
    )
