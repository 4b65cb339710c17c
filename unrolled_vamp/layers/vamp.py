"""One VAMP iteration."""

from collections.abc import Callable

from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.layers.base import Layer, State, has_moved
from unrolled_vamp.layers.lmmse import LMMSEStage
from unrolled_vamp.layers.onsager import Onsager, Rule
from unrolled_vamp.layers.output import (
    belief_after,
    belief_from_start,
    first_belief,
    restated_problem,
)
from unrolled_vamp.layers.tuning import Tuning, refit_noise
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.workspace import WarmStart, solutions_in, warm_started, with_workspace

NoiseFinder = Callable[[State, Problem], tuple[State, Problem]]
"""Puts an estimate of σ² in the state. It may leave work in the problem for the solve to reuse."""


class VAMPLayer(Layer):
    """One VAMP iteration: an LMMSE stage, then a denoiser, each with its Onsager correction.

        (r₁, t₁) = extrinsic(LMMSE(r₂, t₂));    x₁ = g(r₁, t₁);    (r₂, t₂) = extrinsic(x₁)

    Args:
        rule: the Onsager steps; by default the textbook's, :class:`Onsager`.
        likelihood: how y comes from z = A x. It answers the LMMSE stage's message (p₁, v₁) about z
            with (p₂, v₂) = extrinsic(E[z | y, p₁, v₁]), which takes the place of y and σ².
        noise: a tunable factor on that likelihood's σ².
        tuning: fits the noise, the prior and the likelihood to each signal.
        noise_finder: estimates σ² where the call does not give it; under ``tuning``, by EM.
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
        noise_finder: NoiseFinder | None = None,
        final: LMMSEStage | None = None,
    ) -> None:
        super().__init__()
        self.lmmse = LMMSEStage() if lmmse is None else lmmse
        self.denoiser = denoiser
        self.rule = Onsager() if rule is None else rule
        self.likelihood, self.noise, self.tuning, self.final = likelihood, noise, tuning, final
        uses_em = noise_finder is None and tuning is not None and likelihood is None
        self.noise_finder = refit_noise if uses_em else noise_finder
        if noise is not None and likelihood is None:
            raise InputError("noise is a factor on a likelihood's σ². Give it to the LMMSEStage.")
        if tuning is not None and not denoiser.is_posterior_mean:
            raise InputError(
                f"Self-tuning fits a prior, and {type(denoiser).__name__} is not a prior. "
                "Start it from BernoulliGaussian() or a GaussianMixture."
            )
        measures_variance = getattr(self.rule, "measure_variance", False)
        if tuning is not None and (
            measures_variance or self.lmmse.matrices or not self.rule.measures
        ):
            raise InputError(
                'Self-tuning cannot be combined with measure_variance, learn="matrices" or the '
                "splitting rule, since each of those would also fit the residual."
            )

    def forward(self, state: State, problem: Problem) -> State:
        problem = warm_started(problem, state.find(WarmStart))
        if self.likelihood or self.noise_finder:  # Both read A x₂, which must fit y in full.
            problem = with_workspace(problem, in_full=True)
        state, with_noise = self.find_noise(state, problem)  # σ²
        state, with_noise = self.rule.plan(state, with_noise)
        state, as_gaussian = self.observe(state, with_noise)  # (p₂, v₂)
        new, linear, belief = state, None, None
        if state.message is not None:  # Otherwise the run starts at the denoiser.
            measures = self.rule.measures or self.likelihood is not None
            linear = self.lmmse(state.message, as_gaussian, measures)  # x₂, α₂
            if self.likelihood is not None:
                belief = belief_after(linear, state.message.value, as_gaussian)  # (p₁, v₁)
            new = self.rule.to_denoiser(linear, state, as_gaussian)  # (r₁, t₁)
        new = self.denoise(new.noisy, new, with_noise)  # x₁, α₁
        if self.likelihood is not None:
            new = new._replace(output=belief or belief_from_start(self.likelihood, new, with_noise))
        new = self.rule.to_lmmse(new, state, linear, as_gaussian)  # (r₂, t₂)
        if self.final is not None:
            assert new.message is not None
            if self.likelihood is None:  # What the noise finder prepared suits only the old r₂.
                as_gaussian = as_gaussian._replace(prepared=problem.prepared)
            new = new._replace(
                estimate=new.message.value + self.final(new.message, as_gaussian).step
            )
        warm_start = solutions_in(problem)
        return new if warm_start is None else new.keeping(warm_start)

    def find_noise(self, state: State, problem: Problem) -> tuple[State, Problem]:
        """The state with a new estimate of σ² unless that is known, and the problem with it."""
        if self.tuning is not None and state.tuned is None:
            state = self.tuning.begin(state, problem, self.denoiser, self.likelihood)
        elif self.noise_finder is not None and not problem.noise_is_known:
            state, problem = self.noise_finder(state, problem)
        if self.likelihood is None and state.noise_variance is not None:
            problem = problem._replace(noise_variance=state.noise_variance)
        return state, problem

    def observe(self, state: State, problem: Problem) -> tuple[State, Problem]:
        """The problem as y = A x + Gaussian noise. A likelihood restates y and σ² as (p₂, v₂)."""
        likelihood = self.likelihood
        if likelihood is None:
            return state, problem
        if state.output is None:
            state = state._replace(output=first_belief(likelihood, self.denoiser, state, problem))
        if self.tuning is not None and state.message is not None:
            state = self.tuning.refit_likelihood(state, problem, likelihood)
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
            state = state._replace(tuned=tuned._replace(prior=prior))
        elif self.rule.measures or problem.side is not None:
            return super().denoise(noisy, state, problem)
        else:
            value, divergence = self.denoiser.denoise(noisy), None
        return state._replace(estimate=value, noisy=noisy, denoised=value, divergence=divergence)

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
