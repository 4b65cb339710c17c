"""VAMP and learned VAMP."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_interval
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Bounds, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, full_precision
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.denoisers.probed import as_denoiser
from unrolled_vamp.layers import tuning
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.lmmse import LearnedFactors, LMMSEStage, SpectralGains
from unrolled_vamp.layers.onsager import Onsager, Rule
from unrolled_vamp.layers.shaped import Shaped
from unrolled_vamp.layers.solver import Readout, Solution
from unrolled_vamp.layers.starts import SignalModel, Start, fall_back, given_start, moment_start
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.base import Network, Solver
from unrolled_vamp.networks.error_estimate import ErrorEstimate
from unrolled_vamp.networks.parts import Names, Parts
from unrolled_vamp.networks.problems import likelihood_problem
from unrolled_vamp.networks.weights import with_even_rows
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.iterative import IterativeOperator
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.priors.bernoulli_gaussian import BernoulliGaussian

_PARTS = ("denoiser", "likelihood", "noise", "gains", "damping", "matrices", "rule")
# Under a learned prior with a start, t₂ stays above this share of what the residual shows. A share
# well below 1 leaves a run on signals like the examples as it is.
_LEARNED_VARIANCE_FLOOR = 1 / 3


@register
class VAMP(Network):
    """Vector approximate message passing (Rangan, Schniter and Fletcher 2017), unrolled.

    Each of ``depth`` layers is an LMMSE stage and a denoiser (see :class:`VAMPLayer`). Untrained,
    the network is the classical algorithm. It maps y, shaped (*batch, M), to x̂, (*batch, N).

    Args:
        operator: A, as an (M, N) array, an operator or an ensemble; None to give it at each call.
        denoiser: a prior, a denoiser, or any module or function. The network works on copies.
        noise_variance: σ², 0 for none; None to give it at each call. It replaces a likelihood's.
        depth: 10, unless a learned prior or the likelihood asks for another.
        likelihood: how y comes from A x, such as ``Sign()``; by default, by Gaussian noise.
        learn: True learns what keeps state evolution valid: the denoiser, a factor on the noise,
            and the likelihood if there is one, or else gains on A's singular values. Or list any of
            "denoiser", "noise", "likelihood", "gains", "damping", "matrices" and "rule".
        tied: the parts that all layers share, by the same names.
        damping: the weight of each new message; 1 is none, and the default unless a learned
            prior or the likelihood asks for some. A learned prior also damps adaptively.
        variance_bounds: an interval for t₁ and t₂.
        divergence_bounds: an interval for the denoiser's α.
        measure_variance: read t₂ off the residual, as suits a denoiser that is no posterior mean.
        final_lmmse: end with one more LMMSE stage.
        self_tuning: fit the prior, the likelihood and a noise variance that is not given to each
            signal as the layers run (see :class:`Tuning`). A scalar prior is then damped by 0.5.
        finds_noise: whether self-tuning estimates σ², with ``noise_variance`` as its floor. By
            default it does only if none is given. One that is given to a call is never changed.
        balance: where the columns differ in length, give each entry a variance of its own (see
            :class:`Balanced`), and under magnitudes give the rows one length. False is the
            textbook algorithm on any matrix.
        rule: a :class:`Rule` in place of the :class:`Onsager` that the options above describe.
        initializer: a :class:`Start` in place of the prior's moments.
        readout: a module that forms the answer from the last layer's solution, as the ``read`` of
            a :class:`Readout` does.

    >>> from unrolled_vamp import BernoulliGaussian, IIDGaussian
    >>> prior = BernoulliGaussian(density=0.1)
    >>> net = VAMP(IIDGaussian(250, 500), prior, noise_variance=0.0, depth=20)
    >>> x = prior.sample((4, 500), generator=0)
    >>> torch.allclose(net(net.operator(x)), x, atol=1e-4)
    True
    """

    def __init__(
        self,
        operator: Any,
        denoiser: Denoiser | Callable[..., Tensor],
        noise_variance: float | None = None,
        depth: int | None = None,
        *,
        likelihood: Likelihood | None = None,
        learn: Names = False,
        tied: Names | None = None,
        damping: float | None = None,
        variance_bounds: tuple[float, float] | None = None,
        divergence_bounds: tuple[float, float] | None = None,
        measure_variance: bool = False,
        final_lmmse: bool = False,
        self_tuning: bool = False,
        finds_noise: bool | None = None,
        balance: bool = True,
        rule: Rule | None = None,
        initializer: Start | None = None,
        readout: nn.Module | None = None,
    ) -> None:
        if not isinstance(likelihood, Likelihood | None):
            raise InputError(
                "likelihood must be a Likelihood, such as Sign() or GaussianNoise(noise_variance), "
                f"not a {type(likelihood).__name__}."
            )
        if finds_noise and not self_tuning:
            raise InputError("finds_noise needs self_tuning=True.")
        if finds_noise is None:
            finds_noise = self_tuning and noise_variance is None
        if noise_variance is None and (likelihood or self_tuning):
            noise_variance = likelihood.noise_variance if likelihood else 0.0
        super().__init__(operator, noise_variance)
        denoiser = as_denoiser(denoiser)
        model = denoiser if isinstance(denoiser, SignalModel) else None
        self.is_exact = model is not None and model.is_exact and not (likelihood or initializer)
        if depth is None:
            depth = 10 if model is None else 1 if self.is_exact else model.depth
            depth = max(depth, likelihood.depth if likelihood else 0)
        if damping is None:
            damping = model.damping if model else 0.5 if self_tuning else 1.0
            damping = min(damping, likelihood.damping if likelihood else 1.0)
        if self_tuning and tied is None:
            tied = "denoiser"  # Only the first layer's prior is read, to start the fit.
        has_modes = self.operator is not None and self.operator.modes(torch.empty(0)) is not None
        usual = ("denoiser", "noise", *(("likelihood",) if likelihood else ("gains",) * has_modes))
        parts = Parts(depth, learn, tied, denoiser, _PARTS, usual)
        if likelihood is None and "likelihood" in parts.learn:
            raise InputError('learn names "likelihood", but the network has none.')
        self.learn, self.tied, self.is_complex = parts.learn, parts.tied, denoiser.is_complex
        self.self_tuning, self.finds_noise = bool(self_tuning), bool(finds_noise)
        self.balance, self._has_own_rule = bool(balance), rule is not None
        self.initializer, self.readout = copy.deepcopy((initializer, readout))
        self.measure_variance, self.final_lmmse = bool(measure_variance), bool(final_lmmse)
        self._balances = balance and denoiser.takes_entry_variances and "matrices" not in self.learn
        if self.operator is not None and not self.operator.has_gradient:
            self.operator = self._adapted(self.operator, denoiser)
        usual_bounds = tuning.BOUNDS if self_tuning else Bounds()
        bounds = usual_bounds._replace(
            variance=check_interval("variance_bounds", variance_bounds or usual_bounds.variance),
            divergence=check_interval(
                "divergence_bounds", divergence_bounds or usual_bounds.divergence, high=1
            ),
        )
        self.variance_bounds = bounds.variance if variance_bounds else None
        self.divergence_bounds = bounds.divergence if divergence_bounds else None
        has_start = model is not None and model.has_start
        # These options need the LMMSE stage's message to be about x itself.
        is_white = likelihood or measure_variance or final_lmmse or "matrices" in self.learn
        onsager = functools.partial(
            Shaped if has_start and not is_white else Onsager,
            bounds=bounds,
            measure_variance=self.measure_variance,
            adaptive=has_start,
            variance_floor=_LEARNED_VARIANCE_FLOOR * has_start,
        )
        layers = [
            VAMPLayer(
                own_denoiser,
                stage,
                own_rule,
                likelihood=own_likelihood,
                noise=noise,
                tuning=tuning.Tuning() if self_tuning else None,
                noise_finder=getattr(own_rule, "find_noise", None) if self_tuning else None,
            )
            for own_denoiser, stage, own_rule, own_likelihood, noise in zip(
                parts.per_layer("denoiser", denoiser),
                self._stages(parts, learns_noise=likelihood is None),
                parts.per_layer("rule", rule) if rule else map(onsager, parts.dampings(damping)),
                parts.per_layer("likelihood", likelihood),
                parts.per_layer("noise", None if likelihood is None else Tunable(1.0)),
                strict=True,
            )
        ]
        if final_lmmse:
            layers[-1].final = LMMSEStage(Tunable(1.0)).requires_grad_("noise" in self.learn)
        self.damping = float(damping)
        self.stack(layers)
        self._prepare_own_problem()
        for layer in layers if self_tuning else ():
            if isinstance(layer.denoiser, BernoulliGaussian):  # Each signal sets the scale.
                layer.denoiser.variance.requires_grad_(False)

    @property
    def rule(self) -> nn.Module | None:
        """The first layer's copy of the rule that the network was given, if it was given one."""
        return self.layers[0].get_submodule("rule") if self._has_own_rule else None

    def _stages(self, parts: Parts, learns_noise: bool) -> list[LMMSEStage]:
        noises = parts.per_layer("noise", Tunable(1.0))
        stages = [LMMSEStage(n if learns_noise else n.requires_grad_(False)) for n in noises]
        if "gains" in parts.learn:
            if self.operator is None or self.operator.modes(torch.empty(0)) is None:
                raise InputError('learn="gains" needs a fixed matrix with known singular values.')
            for stage, gains in zip(stages, parts.per_layer("gains", SpectralGains()), strict=True):
                stage.gains = gains
        if "matrices" in parts.learn:
            if not isinstance(self.operator, Dense):
                raise InputError('learn="matrices" needs a fixed dense matrix.')
            factors = parts.per_layer("matrices", LearnedFactors(self.operator))
            for stage, matrices in zip(stages, factors, strict=True):
                stage.matrices = matrices
        return stages

    def _prepare_own_problem(self) -> None:
        """Work out once what depends on the network's own operator and noise."""
        own, self.own_start = self.operator, None
        if own is not None and not own.has_gradient and self.initializer is None:
            self.own_start = self._start_for(own)
        if isinstance(own, IterativeOperator) and own.has_one_spectrum:
            own.quadrature()  # A compiled call could not find it.
        for module in self.layers.modules():
            if isinstance(module, Likelihood):
                module.noise_variance = self.noise_variance or 0.0

    def for_operator(self, operator: Any, noise_variance: float | None = None) -> Self:
        fixed = super().for_operator(operator, noise_variance)
        fixed.finds_noise &= noise_variance is None
        fixed._prepare_own_problem()
        return fixed

    def adapt(self, operator: Operator) -> Operator:
        return self._adapted(operator, self.denoiser)

    def _adapted(self, operator: Operator, denoiser: Denoiser) -> Operator:
        operator = denoiser.adapt(operator) if isinstance(denoiser, SignalModel) else operator
        return operator.balanced() if self._balances else operator

    def _start_for(self, operator: Operator) -> Start | None:
        denoiser = self.denoiser
        # A prior's exact start is no longer exact under a likelihood, and is then not used.
        if self.initializer is not None or (
            not (isinstance(denoiser, SignalModel) and denoiser.has_start)
            or denoiser.is_exact != self.is_exact
        ):
            return self.initializer
        # torch.export wraps modules, so `operator is self.operator` fails. Their groups are shared.
        is_own = self.operator is not None and operator.groups is self.operator.groups
        return (is_own and self.own_start) or denoiser.start(operator)

    def problem_for(
        self, y: Tensor, operator: Operator, noise_variance: TensorLike | None
    ) -> Problem:
        if self.balance and self.likelihood and self.likelihood.evens_rows:
            y, even = with_even_rows(y, operator)
            operator = operator if even is operator else self.adapt(even)
        if operator.has_gradient:  # Its columns may have changed since the last call.
            operator = self.adapt(operator)
        likelihood, denoiser = self.likelihood, self.denoiser
        if likelihood is not None:
            noise, moments = self.noise_for(noise_variance), denoiser.moments()
            problem = likelihood_problem(
                y, operator, noise, self.is_complex, likelihood, moments, self.self_tuning
            )
        else:
            problem = super().problem_for(y, operator, noise_variance)
        if self.finds_noise and noise_variance is None:
            problem = problem._replace(noise_is_known=False)
        if likelihood is None and isinstance(denoiser, SignalModel):
            with full_precision(y):
                problem = problem._replace(side=denoiser.side(problem))
        return problem

    def solver_for(self, problem: Problem, message: Message | None = None) -> Solver:
        start = self.first_state if message is None else functools.partial(given_start, message)
        # Under a likelihood the start sees only an approximate problem, and is no safe answer.
        read = self.readout or (None if self.likelihood else fall_back)
        return Solver(list(self.layers), start, Readout(read) if read else None)

    def first_state(self, problem: Problem) -> State:
        # A tuned prior's units are unknown, so it starts at the power that y implies.
        moments = None if self.self_tuning else self.denoiser.moments()
        state = moment_start(moments, problem, Bounds(self.variance_bounds or Bounds().variance))
        if (start := self._start_for(problem.operator)) is None:
            return state
        # A start expects Gaussian noise, so under a likelihood it gets y as the layers restate it.
        if self.likelihood is not None:
            _, problem = VAMPLayer(self.denoiser, likelihood=self.likelihood).observe(
                state, problem
            )
            problem = problem._replace(noise_is_known=True)
        return start(problem).keeping(start)  # For its error bars.

    def outside_theory(self, operator: Any = None) -> str | None:
        if self.initializer or self.untuned().readout:
            return "it has a start or a readout of its own"
        if getattr(self.denoiser, "has_start", False) and (self.self_tuning or self.likelihood):
            return "its prior's start is covered for Gaussian noise of a given variance alone"
        return super().outside_theory(operator)

    def error_estimate(self, run: Solution) -> ErrorEstimate | None:
        start = run.state.find(Start)
        if run.state.is_exact and start:
            return ErrorEstimate(start.variance(run.state, run.problem))
        own = super().error_estimate(run)
        if own and start and self.likelihood is None:
            return ErrorEstimate(start.corrected(own.variance, run.state, run.problem))
        return own
