"""Runs of the self-tuning layer, from the quickest to the most careful, and their errors."""

from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Message, resolution
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.evaluation.verdict import NOISY_SHARE, RELIABLE_NMSE
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.onsager import Onsager
from unrolled_vamp.layers.solver import Step, iterate, take
from unrolled_vamp.layers.tuning import BOUNDS, Tuning
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.health import Health, health
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.priors.bernoulli_gaussian import BernoulliGaussian
from unrolled_vamp.priors.mixtures import Gaussian, GaussianMixture
from unrolled_vamp.tasks.sparse.audit import (
    hidden_noise,
    hidden_variance,
    support_error,
    weak_column_error,
)
from unrolled_vamp.tasks.sparse.design import Design

PRIORS = ("auto", "sparse", "mixture")
TOLERANCE = 1e-5
_CLEAR_NMSE = 1e-3
_UNEVEN_WEIGHTS = 9.0
_SLOW = 0.25
# On a well-mixed matrix, a run that never settles is at the edge of recovery, and too sure.
_UNSETTLED = 2.5
# A run has stalled if, this far from the signal, t₁ keeps within a tenth for so many full steps.
_FAR_NMSE, _PATIENCE = 0.2, 8


class Attempt(NamedTuple):
    """One way to run. ``density`` and ``ceiling`` are the first and most non-zeros per rank."""

    prior: str
    damping: float
    iterations: int
    density: float = 0.25
    noise_share: float = 0.01
    ceiling: float = 1.0

    def layer(self, design: Design, likelihood: Likelihood | None) -> VAMPLayer:
        operator = design.operator
        density = self.density * operator.singular_values.shape[0] / operator.columns
        prior: Prior = Gaussian() if self.prior == "gaussian" else BernoulliGaussian(density)
        if self.prior == "mixture":  # zeros, small entries, and large ones of either sign
            weights = [1 - 2 * density, density, density / 2, density / 2]
            prior = GaussianMixture(weights, [0, 0, 0.7, -0.7], [0, 0.02, 0.5, 0.5])
        rule, tuning = (
            Onsager(Tunable(self.damping), BOUNDS),
            Tuning(self.noise_share, self.ceiling),
        )
        layer = VAMPLayer(prior, rule=rule, likelihood=likelihood, tuning=tuning)
        return layer.to(operator.device)


# Expecting too few non-zeros keeps the iteration moving, and often out of a false fixed point.
GREEDY = Attempt("sparse", 0.5, 250, 0.2, 1e-4, ceiling=0.2)
LINEAR = Attempt("gaussian", 1.0, 30)


def plan(design: Design, prior: str, likelihood: Likelihood | None) -> dict[Attempt, Step]:
    """The attempts in order, with their layers. A signal goes on only while it is unreliable."""
    family = "mixture" if prior == "mixture" else "sparse"
    attempts = [] if design.is_coherent else [Attempt(family, 0.85, 60)]
    attempts += [Attempt(family, 0.5, 150), Attempt(family, _SLOW, 300, 0.4, 1e-4)]
    if prior == "auto" and not design.is_coherent:
        attempts.append(Attempt("mixture", 0.6, 100))
    if design.operator.singular_values.shape[0] < design.operator.columns:
        attempts.append(GREEDY)
    return {attempt: attempt.layer(design, likelihood) for attempt in (*attempts, LINEAR)}


class Outcome(NamedTuple):
    """An attempt's result for the unit columns. Every field's first axis is the signal."""

    estimate: Tensor
    variance: Tensor
    active: Tensor
    centre: Tensor
    """r₁, the unbiased estimate on which confidence intervals are centred."""
    centre_variance: Tensor
    modes: Tensor
    """Uᴴy, where y is restated under Gaussian noise if it has a likelihood."""
    unreachable: Tensor
    noise_variance: Tensor
    iterations: Tensor
    converged: Tensor
    error: Tensor
    """The expected ‖x̂ − x‖² in the user's units; infinite where the run diverged."""
    energy: Tensor
    """‖x̂‖² in the user's units."""
    ambiguous: Tensor
    """Whether most of the error comes from columns that stand in for each other."""
    weak: Tensor
    """Whether most of it comes from short columns."""
    diverged: Tensor
    oscillates: Tensor
    misfits: Tensor

    @property
    def is_good(self) -> Tensor:
        return (self.error <= RELIABLE_NMSE * self.energy) & ~self.health.failed

    @property
    def health(self) -> Health:
        return Health(self.diverged, self.oscillates, self.misfits)


def solve(
    design: Design,
    steps: dict[Attempt, Step],
    problem: Problem,
    wanted: Tensor,
    likelihood: Likelihood | None,
) -> Outcome:
    """For each signal, the attempt with the least expected error. Only ``wanted`` ones retry."""
    first, *later = steps
    best = run(first, steps[first], design, problem, likelihood)
    for attempt in later:
        rows = (wanted & ~best.is_good).nonzero().squeeze(1)
        if not len(rows):
            break
        if attempt.damping == _SLOW and not design.is_coherent:
            # On a well-mixed matrix, damping cannot move a run that noise or density holds.
            is_noisy = (best.noise_variance > NOISY_SHARE * problem.output_power).squeeze(1)
            is_held = best.converged & (is_noisy | (best.error > 2 * _FAR_NMSE * best.energy))
            rows = rows[~is_held[rows]]
        if not len(rows):
            continue
        outcome = run(attempt, steps[attempt], design, take(problem, rows), likelihood)
        iterations = best.iterations.index_add(0, rows, outcome.iterations)
        if attempt is LINEAR:  # blind to sparsity, so only for estimates far worse than zero
            better = best.error[rows] >= 2 * (outcome.energy + outcome.error)
        elif attempt is GREEDY:  # its prior is wrong, so only a clear success counts
            better = outcome.converged & (outcome.error <= _CLEAR_NMSE * outcome.energy)
        else:
            better = outcome.is_good | (outcome.error < best.error[rows])
        for field, new in zip(best, outcome, strict=True):
            field[rows[better]] = new[better]
        best = best._replace(iterations=iterations)
    return best


class _AtRest(NamedTuple):
    """The stop of an attempt: a signal has converged once it has come to rest, or has stalled."""

    damping: float
    anchor: Tensor
    """The t₁ near which each signal has stayed."""
    since: Tensor
    """The iteration since which it has stayed there."""

    def update(
        self, before: State, after: State, problem: Problem, iteration: int
    ) -> tuple["_AtRest", Tensor]:
        assert after.divergence is not None
        change, energy = (
            abs2(x).mean(1) for x in (after.estimate - before.estimate, after.estimate)
        )
        level = after.noisy.variance.squeeze(1)
        # A precise estimate must settle to well within its own error.
        error = after.divergence.squeeze(1) * level
        enough = (1e-3 * error).clamp(energy * (resolution(level.dtype) / 4), energy * TOLERANCE**2)
        converged = (level > 0.95 * before.noisy.variance.squeeze(1)) & (change <= enough)
        is_poor = error > 2 * RELIABLE_NMSE * energy
        if not is_poor.any():
            return self, converged
        is_near = is_poor & ((level - self.anchor).abs() < 0.1 * self.anchor)
        anchor, since = self.anchor.where(is_near, level), self.since.where(is_near, iteration)
        is_still = is_near & (change <= 1e-6 * error)
        has_stalled = (since <= iteration - _PATIENCE / self.damping) & (error > _FAR_NMSE * energy)
        return self._replace(anchor=anchor, since=since), converged | is_still | has_stalled


def _from_zero(problem: Problem) -> State:
    return State.before(Message(problem.zeros(), problem.power), problem)


def run(
    attempt: Attempt, layer: Step, design: Design, problem: Problem, likelihood: Likelihood | None
) -> Outcome:
    """Make one attempt, and check what it says of its own error."""
    power = problem.power.squeeze(1)
    stop = _AtRest(attempt.damping, power, torch.zeros_like(power, dtype=torch.long))
    problem = problem._replace(noise_is_known=False)
    solution = iterate([layer] * attempt.iterations, problem, _from_zero, stop)
    _, state, _, iterations, converged = solution
    assert iterations is not None and converged is not None
    assert state.tuned is not None and state.noise_variance is not None
    noise = state.noise_variance
    checked = health(solution._replace(problem=problem._replace(noise_variance=noise)), likelihood)
    own, active = (
        state.tuned.prior.posterior(state.noisy).variance,
        state.tuned.prior.inclusion(state.noisy),
    )
    weights = design.weights
    energy = abs2(state.estimate).double() @ weights
    if likelihood is None:
        variance = own + (hidden_variance(state, problem) + hidden_noise(state, problem))
    else:  # The checks below then see y as the layers do: restated under Gaussian noise.
        variance, (_, problem) = (
            own.double(),
            VAMPLayer(Gaussian(), likelihood=likelihood).observe(state, problem),
        )
        state = state._replace(noise_variance=problem.noise_variance)
    if not design.is_coherent and not converged.all():
        variance[~converged] *= _UNSETTLED
    centre_variance = state.noisy.variance.double().expand(own.shape).clone()

    before = variance @ weights
    doubted = (before <= RELIABLE_NMSE * energy) & (~converged | design.is_coherent)
    if attempt is not LINEAR and doubted.any():
        rows = doubted.nonzero().squeeze(1)
        audited = support_error(take(state, rows), take(problem, rows), active[rows])
        variance[rows] = variance[rows].maximum(audited)
        centre_variance[rows] = centre_variance[rows].maximum(audited)
    audited_error = variance @ weights
    if weights.max() > _UNEVEN_WEIGHTS * weights.min():
        variance = variance.maximum(weak_column_error(state, active, weights))

    error = (
        (variance @ weights).where(energy.isfinite(), torch.inf).nan_to_num(torch.inf, torch.inf)
    )
    return Outcome(
        state.estimate,
        variance,
        active,
        state.noisy.value,
        centre_variance,
        problem.prepared,
        design.operator.unreachable(problem),
        noise,
        iterations,
        converged,
        error,
        energy.nan_to_num(0, 0),
        audited_error > 2 * before,
        error > 2 * audited_error,
        *checked,
    )
