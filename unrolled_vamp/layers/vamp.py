"""One VAMP iteration."""

from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.layers.base import Layer, State, has_moved
from unrolled_vamp.layers.lmmse import LMMSEStage
from unrolled_vamp.layers.onsager import Measured, Rule
from unrolled_vamp.layers.output import (
    belief_after,
    belief_from_start,
    first_belief,
    restated_problem,
)
from unrolled_vamp.layers.tuning import Tuning
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.operators.base import Problem


class VAMPLayer(Layer):
    """One VAMP iteration: an LMMSE stage, then a denoiser, each with its Onsager correction.

        (r₁, t₁) = extrinsic(LMMSE(r₂, t₂));    x₁ = g(r₁, t₁);    (r₂, t₂) = extrinsic(x₁)

    Args:
        rule: the Onsager steps; by default the textbook's, :class:`Measured`.
        likelihood: restates y as A x plus Gaussian noise: (p₂, v₂) = extrinsic(E[z | y, p₁, v₁]).
        noise: a tunable factor on that likelihood's σ².
        tuning: fits the noise, the prior and the likelihood to each signal.
        final: a stage whose answer to the new r₂ is the estimate.

    >>> import torch
    >>> from unrolled_vamp import VAMP, Gaussian
    >>> net = VAMP(torch.eye(2), Gaussian(), 1.0)
    >>> problem = net.make_problem(torch.tensor([2.0, 4.0]))
    >>> VAMPLayer(Gaussian())(net.start(problem), problem).estimate
    tensor([1., 2.])
    """

    def __init__(
        self,
        denoiser: Denoiser,
        lmmse: LMMSEStage | None = None,
        rule: Rule | None = None,
        *,
        likelihood: Likelihood | None = None,
        noise: Tunable | None = None,
        tuning: Tuning | None = None,
        final: LMMSEStage | None = None,
    ) -> None:
        super().__init__()
        self.lmmse = LMMSEStage() if lmmse is None else lmmse
        self.denoiser = denoiser
        self.rule = Measured() if rule is None else rule
        self.likelihood, self.noise, self.tuning, self.final = likelihood, noise, tuning, final
        if noise is not None and likelihood is None:
            raise InputError("noise is a factor on a likelihood's σ². Give it to the LMMSEStage.")
        if tuning is not None and not denoiser.is_posterior_mean:
            raise InputError(
                f"Self-tuning fits a prior, and {type(denoiser).__name__} is none. "
                "Start it from BernoulliGaussian() or a GaussianMixture."
            )
        measures_variance = getattr(self.rule, "measure_variance", False)
        if tuning is not None and (
            measures_variance or self.lmmse.matrices or not self.rule.measures
        ):
            raise InputError(
                'Self-tuning goes with neither measure_variance, learn="matrices" nor held Onsager '
                "coefficients: each would explain the same residual."
            )

    def forward(self, state: State, problem: Problem) -> State:
        rule = self.rule
        state, problem = rule.plan(state, problem)
        state, observed = self.observe(state, problem)
        noisy, linear, output = state.noisy, None, None
        if state.message is not None:  # Or else the start is at the denoiser.
            linear = self.lmmse(state.message, observed, rule.measures or bool(self.likelihood))
            if self.likelihood is not None:
                output = belief_after(linear, state.message.value, observed)
            noisy = rule.to_denoiser(linear, state, observed)
        new = self.denoise(noisy, state, problem)
        if linear is None and self.likelihood is not None:
            output = belief_from_start(self.likelihood, new, problem)
        if output is not state.output:
            new = new._replace(output=output)
        new = rule.to_lmmse(new, state, linear, observed)
        if self.final is None:
            return new
        assert new.message is not None
        if self.likelihood is None:  # Tuning has prepared y for the old r₂ alone.
            observed = observed._replace(prepared=problem.prepared)
        return new._replace(estimate=new.message.value + self.final(new.message, observed).step)

    def observe(self, state: State, problem: Problem) -> tuple[State, Problem]:
        """The problem as y = A x + Gaussian noise, after a step of tuning."""
        tuning, likelihood = self.tuning, self.likelihood
        if tuning is not None and state.tuned is None:
            state = tuning.begin(state, problem, self.denoiser, likelihood)
        elif tuning is not None and likelihood is None:
            problem = tuning.refit_noise(state, problem)
            state = state._replace(noise_variance=problem.noise_variance)
        if likelihood is None:
            if state.noise_variance is not None:
                problem = problem._replace(noise_variance=state.noise_variance)
            return state, problem
        if state.output is None:
            state = state._replace(output=first_belief(likelihood, self.denoiser, state, problem))
        if tuning is not None and state.message is not None:
            state = tuning.refit_likelihood(state, problem, likelihood)
        noise = state.noise_in(problem)
        if self.noise is not None:
            noise = noise * self.noise.like(noise)
        fitted = state.tuned.likelihood if state.tuned else ()
        restated = likelihood(
            problem.y, state.output, problem.operator.per_measurement(noise), *fitted
        )
        return state, restated_problem(restated, problem)

    def denoise(self, noisy: Message, state: State, problem: Problem) -> State:
        tuned = state.tuned
        if self.tuning is not None and tuned is not None and tuned.prior is not None:
            (value, divergence), prior = tuned.prior.denoise(noisy, self.tuning.limits(problem))
            tuned = tuned._replace(prior=prior)
            return State(value, noisy, value, divergence, *state[4:7], tuned, state.memory)
        if self.rule.measures:
            return super().denoise(noisy, state, problem)
        value = self.denoiser.denoise(noisy)
        return State(value, noisy, value, None, *state[4:])

    def onsager(self, state: State) -> Tensor | None:
        return self.rule.coefficient(state)

    def clipped(self, state: State, problem: Problem) -> Tensor:
        return self.rule.clipped(state, problem)

    @property
    def mixes_layers(self) -> bool:
        return self.rule.mixes_layers

    def outside_theory(self) -> str | None:
        if has_moved(self.lmmse.matrices):
            return "its learned matrices are no longer independent of the errors they act on"
        return self.rule.outside_theory()

    def extra_repr(self) -> str:
        return "" if self.tuning is None else repr(self.tuning)
