"""The runs of AMP and VAMP that ``reconstruct`` tries in turn, and how it picks among them.

All of it works on a :class:`Design`, whose n columns have unit length and whose rank is R. The
numbers in this module were chosen by experiment, on problems like those of
``benchmarks/hard_problems.py``.
"""

import functools
import warnings
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Message, resolution
from unrolled_vamp.core.progress import shown
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.evaluation.verdict import RELIABLE_NMSE
from unrolled_vamp.layers.amp import AMPLayer
from unrolled_vamp.layers.base import Layer, State
from unrolled_vamp.layers.onsager import Onsager
from unrolled_vamp.layers.output import belief_from
from unrolled_vamp.layers.solver import Step, each_layer, take
from unrolled_vamp.layers.tuning import BOUNDS, Tuning
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.priors.bernoulli_gaussian import BernoulliGaussian
from unrolled_vamp.priors.mixtures import Gaussian, GaussianMixture
from unrolled_vamp.tasks.sparse.audit import Outcome, audit
from unrolled_vamp.tasks.sparse.design import Design

PRIORS = ("auto", "sparse", "mixture")
# A run has not converged while a step changes the estimate by more than this share of its norm.
_TOLERANCE = 1e-5
# The greedy attempt counts only if it predicts a smaller NMSE than this.
_CLEAR_NMSE = 1e-3
# A run has stalled if, above this NMSE, t₁ stays within a tenth for _PATIENCE / damping steps.
_FAR_NMSE, _PATIENCE = 0.2, 8
# Under a flat start's t₂, the weakest mode alone is expected to hold this many times y's energy.
_FLAT_MARGIN = 1e3
# Only columns closer than 1e-6 rad are merged. There such a t₂ is about 1e16 times x's power.
_BOUNDS = BOUNDS._replace(ceiling=1e16)


class Attempt(NamedTuple):
    """The settings of one run."""

    prior: str
    """The family that is fitted: "sparse", "mixture" or "gaussian"."""
    damping: float
    iterations: int
    density: float = 0.25
    """The first guess of the number of non-zeros, as a share of the rank."""
    tuning: Tuning = Tuning()
    adaptive: bool = False
    """Whether a signal that oscillates is damped further."""
    is_amp: bool = False
    """Whether the layer is AMP's. That damps itself, so ``damping`` only sets the patience."""
    robust: bool = False
    """Whether AMP is to expect outliers."""

    def layer(self, design: Design, likelihood: Likelihood | None) -> Layer:
        density = self.density * design.operator.rank / design.operator.columns
        prior: Prior = Gaussian() if self.prior == "gaussian" else BernoulliGaussian(density)
        if self.prior == "mixture":  # Zeros, small entries, and large entries of either sign.
            weights = [1 - 2 * density, density, density / 2, density / 2]
            prior = GaussianMixture(weights, [0, 0, 0.7, -0.7], [0, 0.02, 0.5, 0.5])
        if self.is_amp:
            amp = AMPLayer(prior, Tunable(1.0), tuning=self.tuning, robust=self.robust)
            return amp.to(design.operator.device)
        rule = Onsager(Tunable(self.damping), _BOUNDS, adaptive=self.adaptive)
        layer = VAMPLayer(prior, rule=rule, likelihood=likelihood, tuning=self.tuning)
        return layer.to(design.operator.device)


# Expecting too few non-zeros keeps the iteration moving, and often takes it past a false fixed
# point. Its prior is wrong on purpose, so its predicted error counts only when it is very small.
GREEDY = Attempt(
    "sparse",
    damping=0.5,
    iterations=250,
    density=0.2,
    tuning=Tuning(first_noise_share=1e-4, density_ceiling=0.2),
)
# Ridge regression, which cannot diverge. It replaces only an estimate that is far worse than zero.
LINEAR = Attempt("gaussian", 1.0, 30)


def plan(design: Design, prior: str, likelihood: Likelihood | None) -> dict[Attempt, Step]:
    """The attempts for this matrix, in order, with their layers.

    Where columns are alike, VAMP wanders among supports without oscillating, which adaptive
    damping does not notice, so the second attempt is a slow one. On a well-mixed matrix a failure
    lies with the prior, so the second attempt fits a richer one. AMP goes first where it suits the
    matrix.
    """
    family = "mixture" if prior == "mixture" else "sparse"
    attempts = [Attempt(family, 0.5 if design.is_coherent else 0.85, 150, adaptive=True)]
    if design.is_coherent:
        attempts.append(Attempt(family, 0.25, 300, 0.4, Tuning(first_noise_share=1e-4)))
    elif prior == "auto":
        attempts.append(Attempt("mixture", 0.6, 100))
    if design.operator.rank < design.operator.columns:
        attempts.append(GREEDY)
    if design.suits_amp and likelihood is None:
        families = (family, "mixture") if prior == "auto" else (family,)
        attempts[:0] = [Attempt(each, 0.25, 300, is_amp=True) for each in families]
    return {attempt: attempt.layer(design, likelihood) for attempt in (*attempts, LINEAR)}


def solve(
    design: Design,
    steps: dict[Attempt, Step],
    problem: Problem,
    wanted: Tensor,
    likelihood: Likelihood | None,
) -> Outcome:
    """Each signal's outcome of its first good attempt, or else of that with the least error.

    A signal goes on to the next attempt only if it is ``wanted`` and still unreliable.
    """
    first, *later = steps
    best = _run(first, steps[first], design, problem, likelihood)
    # Where AMP suits the matrix, VAMP takes over only the signals on which AMP breaks down. If the
    # entries are uneven, VAMP's claims are untrue, so there only divergence counts.
    is_sound = (
        best.converged & ~best.health.any(1) if design.squares is None else ~best.health[:, 0]
    )
    keeps_amp = first.is_amp & is_sound
    for attempt in later:
        is_suited = (keeps_amp == attempt.is_amp) | (attempt is LINEAR)
        rows = (wanted & is_suited & ~best.is_good).nonzero().squeeze(1)
        if not len(rows):
            continue
        outcome = _run(attempt, steps[attempt], design, take(problem, rows), likelihood)
        iterations = best.iterations.index_add(0, rows, outcome.iterations)
        if attempt is LINEAR:
            better = best.error[rows] >= 2 * (outcome.energy + outcome.error)
        elif attempt is GREEDY:
            better = outcome.converged & (outcome.error <= _CLEAR_NMSE * outcome.energy)
        else:
            better = outcome.is_good | (outcome.error < best.error[rows])
        for field, new in zip(best, outcome, strict=True):
            field[rows[better]] = new[better]
        best = best._replace(iterations=iterations)
    return best


def _run(
    attempt: Attempt, layer: Step, design: Design, problem: Problem, likelihood: Likelihood | None
) -> Outcome:
    power = problem.power.squeeze(1)
    stop = _AtRest(attempt.damping, attempt.is_amp, power, torch.zeros_like(power).long())
    is_flat = (
        design.is_coherent
        and design.operator.rank < design.operator.rows
        and attempt is not LINEAR
        and not (likelihood and likelihood.needs_start)
    )
    start: Callable[[Problem], State] = _flat_start if is_flat else _zero_start
    if attempt.is_amp:
        start = functools.partial(AMPLayer.start_with, design.squares)
    runs = each_layer([layer] * attempt.iterations, problem, start, stop)
    with warnings.catch_warnings():  # The next layer finishes a solve that falls short.
        warnings.filterwarnings("ignore", "Conjugate gradients")
        (solution,) = deque(shown(runs, "Iterating", None, not design.is_factorized), 1)
        return audit(design, solution, likelihood, is_sparse=attempt is not LINEAR)


def _zero_start(problem: Problem) -> State:
    return State.before(Message(problem.zeros(), problem.power), problem)


def _flat_start(problem: Problem) -> State:
    """r₂ = 0 with a t₂ so large that the first layers solve least squares.

    VAMP has one variance for all entries. Once that is small, x hardly moves along the difference
    of two similar columns, and whatever y holds there is taken for noise. This start gets such
    directions right before damping lets t₂ fall. It needs more rows than the rank, so that y shows
    the noise level meanwhile.
    """
    usual, (s, shares, _) = (
        Message(problem.zeros(), problem.power),
        problem.operator.singular_spectrum(),
    )
    energy = problem.operator.columns * (shares * s.square()).sum()
    factor = min(_FLAT_MARGIN * float(energy / s[s > 0].min() ** 2), _BOUNDS.ceiling)
    flat = usual._replace(variance=factor * problem.power)
    # Cancellation does not make A x any larger, so a likelihood's first belief is the usual one.
    return State.before(flat, problem, output=belief_from(usual, problem))


class _AtRest(NamedTuple):
    """The stop of an attempt: a signal is done once it has come to rest, or has stalled."""

    damping: float
    flickers: bool
    """Whether a few entries may never rest, so that a stall also ends a good run."""
    anchor: Tensor
    """The t₁ near which each signal has stayed."""
    since: Tensor
    """The iteration since which it has stayed there."""

    def update(
        self, before: State, after: State, problem: Problem, iteration: int
    ) -> tuple["_AtRest", Tensor]:
        assert after.divergence is not None and before.message and after.message
        change, energy = (
            abs2(after.estimate - before.estimate).mean(1),
            abs2(after.estimate).mean(1),
        )
        level, error = (
            after.noisy.variance.mean(1),
            (after.divergence * after.noisy.variance).mean(1),
        )
        # After a flat start the estimate rests at least squares while t₂ is still falling.
        # The slowest attempt's damping lets t₂ fall to 0.56 of itself in a step, just below 0.6.
        is_falling = after.message.variance.mean(1) < 0.6 * before.message.variance.mean(1)
        is_steady = ~is_falling & (level > 0.95 * before.noisy.variance.mean(1))
        # A precise estimate must settle to well within its own error, as far as rounding allows.
        # Where large entries of x cancel in y, the tolerance is relative to the size that y shows.
        tolerated = _TOLERANCE**2 * energy.minimum(problem.power.squeeze(1))
        enough = tolerated.minimum(1e-3 * error).maximum(energy * resolution(level.dtype) / 4)
        converged = is_steady & (change <= enough)
        is_poor = ~is_falling & ((error > 2 * RELIABLE_NMSE * energy) | self.flickers)
        is_near = is_poor & ((level - self.anchor).abs() < 0.1 * self.anchor)
        anchor, since = self.anchor.where(is_near, level), self.since.where(is_near, iteration)
        is_still = is_near & (change <= 1e-6 * error)  # A poor estimate needs less precision.
        # In between, a coupled matrix's wave may pause for long, and then move on.
        may_stall = (error > _FAR_NMSE * energy) | (error < RELIABLE_NMSE * energy) & self.flickers
        has_stalled = (since <= iteration - _PATIENCE / self.damping) & may_stall
        return self._replace(anchor=anchor, since=since), converged | is_still | has_stalled
