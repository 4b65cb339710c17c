"""Self-tuning: a step of expectation-maximization in each layer (Fletcher and Schniter 2017)."""

from typing import NamedTuple

from torch import Tensor

from unrolled_vamp.core.denoiser import MAX_VARIANCE_RATIO, Denoiser, Limits
from unrolled_vamp.core.messages import Bounds, Message, resolution
from unrolled_vamp.layers.base import State, Tuned
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.likelihoods.size import size_test
from unrolled_vamp.operators.base import Problem

BOUNDS = Bounds(divergence=(1e-4, 0.95), ceiling=MAX_VARIANCE_RATIO)
"""Without them a fit can run away."""


class Tuning(NamedTuple):
    """Fits the noise, the prior and the likelihood to each signal. Each refits itself.

    The first layer's prior only sets the family and the start. The call's noise variance is a
    floor. Under a likelihood it is a first guess, as that likelihood's other parameters are.
    """

    first_noise_share: float = 0.01
    """The first σ², as a share of the power of A x."""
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
        """The state with a first fit."""
        operator, noise = problem.operator, problem.noise_variance
        prior = denoiser.fitted(self.limits(problem), state.estimate)
        if state.noise_variance is not None:  # The start has found one.
            noise = state.noise_variance
        elif likelihood is None or likelihood.fits_noise:
            noise = noise.maximum(self.first_noise_share * problem.output_power)
        unreachable = operator.unreachable(problem) if likelihood is None else None
        return state._replace(noise_variance=noise, tuned=Tuned(prior, (), unreachable))

    def refit_noise(self, state: State, problem: Problem) -> Problem:
        """The problem with the Gaussian noise that the residual of r₂ shows."""
        assert state.message and state.tuned and state.noise_variance is not None
        before = problem._replace(noise_variance=state.noise_variance)
        after = problem.operator.fit_noise(state.message, before, state.tuned.unreachable)
        noise = after.noise_variance.clamp_max(problem.output_power)
        return after._replace(noise_variance=noise.maximum(problem.noise_variance))

    def refit_likelihood(self, state: State, problem: Problem, likelihood: Likelihood) -> State:
        """The state with the likelihood that its belief about A x shows."""
        assert state.output and state.tuned and state.noise_variance is not None
        if not (likelihood.fits_noise or likelihood.keeps_units):
            return _resized(state, problem, likelihood)
        before = problem.operator.per_measurement(state.noise_variance)
        after, fitted = likelihood.refit(problem.y, state.output, before, state.tuned.likelihood)
        noise: Tensor = after.reshape(state.noise_variance.shape)
        if after is not before:
            power = problem.output_power
            noise = noise.clamp(power * resolution(power.dtype), power)
        return state._replace(noise_variance=noise, tuned=state.tuned._replace(likelihood=fitted))


def _resized(state: State, problem: Problem, likelihood: Likelihood) -> State:
    """The messages, scaled as y asks. Through the prior alone, EM takes hundreds of steps to."""
    assert state.message and state.output
    operator, factor = problem.operator, size_test(likelihood, problem, state.output).factor

    def scaled(message: Message, c: Tensor) -> Message:
        return Message(c * message.value, c.square() * message.variance, message.groups)

    return state._replace(
        message=scaled(state.message, operator.per_signal(factor)),
        output=scaled(state.output, operator.per_measurement(factor)),
    )
