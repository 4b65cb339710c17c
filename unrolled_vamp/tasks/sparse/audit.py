"""The expected error of a run, with the parts that VAMP's own variances miss.

Those variances hold for a well-mixed matrix and a well-fitted prior. Each check below covers one
way in which that fails. It returns expected squared errors of the coefficients of the design's n
unit columns, shaped (count, n) or (count, 1).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Estimate, Message, extrinsic
from unrolled_vamp.core.tensors import abs2, to_double
from unrolled_vamp.evaluation.verdict import NOISY_SHARE, RELIABLE_NMSE
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.entry_variances import EntryVariances, cavity
from unrolled_vamp.layers.solver import Solution
from unrolled_vamp.layers.tuning import BOUNDS
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.health import health
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.priors.inclusion import inclusion
from unrolled_vamp.priors.mixtures import Gaussian
from unrolled_vamp.tasks.sparse.candidates import Observed, candidates
from unrolled_vamp.tasks.sparse.design import Design
from unrolled_vamp.tasks.sparse.supports import Model, Neighbours, Signal, SupportChoice, SupportFit

# These numbers were chosen by experiment. On a well-mixed matrix, a run that never settles is at
# the edge of recovery, and its error is about this many times its own variance.
_UNSETTLED_FACTOR = 2.5
# Short columns are checked where the columns' squared lengths differ by more than this factor.
_UNEVEN_WEIGHTS = 9.0
# A test statistic is beyond chance once it is this many standard errors above its mean.
_STANDARD_ERRORS = 3.0
# A wide matrix with no more modes than this cannot tell a dense part of x from noise.
_FEW_MODES = 48
# An estimate is dense if its denoiser's divergence is above this.
_DENSE_DIVERGENCE = 0.9


class Outcome(NamedTuple):
    """A run's result for the design's unit columns. Every field's first axis is the signal."""

    estimate: Tensor
    variance: Tensor
    active: Tensor
    """P(x ≠ 0 | y) for each entry, according to VAMP."""
    centre: Tensor
    """r₁, the unbiased estimate on which confidence intervals are centred."""
    centre_variance: Tensor
    modes: Tensor
    """As in :class:`Observed`."""
    unreachable: Tensor
    """The energy of that y outside the range of the matrix."""
    noise_variance: Tensor
    iterations: Tensor
    converged: Tensor
    error: Tensor
    """The expected ‖x̂ − x‖² for the user's own columns. It is infinite where the run diverged."""
    energy: Tensor
    """‖x̂‖² for the user's own columns."""
    ambiguous: Tensor
    """Whether most of the error comes from columns that can replace each other."""
    weak: Tensor
    """Whether most of the error comes from short columns."""
    health: Tensor
    """The three flags of :class:`Health`, (count, 3)."""

    @property
    def is_good(self) -> Tensor:
        """Whether the run is healthy and its expected error is small."""
        return (self.error <= RELIABLE_NMSE * self.energy) & ~self.health.any(1)


def audit(
    design: Design, solution: Solution, likelihood: Likelihood | None, is_sparse: bool
) -> Outcome:
    """The outcome of a self-tuning run. Its support is checked only if its prior ``is_sparse``."""
    problem, state, _, iterations, converged = solution
    assert state.tuned and iterations is not None and converged is not None
    operator, weights, noise = design.operator, design.weights, state.noise_in(problem)
    prior, problem = state.tuned.prior, problem._replace(noise_variance=noise)
    checked = health(solution._replace(problem=problem), likelihood)
    noisy = cavity(state)
    variance, active = prior.posterior(noisy).variance.double(), prior.inclusion(state.noisy)
    if likelihood is None:
        variance += _hidden_noise(operator, state, problem)
        if state.find(EntryVariances) is None:  # The test needs one variance for all entries.
            variance += _hidden_variance(design, state, problem)
    else:  # The checks below then see y as the layers do: restated under Gaussian noise.
        _, problem = VAMPLayer(Gaussian(), likelihood=likelihood).observe(state, problem)
    if not design.is_coherent:
        variance[~converged] *= _UNSETTLED_FACTOR

    energy, own_error = abs2(state.estimate).double() @ weights, variance @ weights
    centre_variance = noisy.variance.double().expand(variance.shape).clone()
    seems_good = (own_error <= RELIABLE_NMSE * energy) & energy.isfinite() & is_sparse
    # Without the matrix at hand, a few similar columns may have gone unnoticed.
    may_be_alike = design.is_coherent or not (design.is_factorized or operator.isotropic)
    rows = (seems_good & (~converged | may_be_alike)).nonzero().flatten().tolist()
    modes, unreachable = problem.prepared, operator.unreachable(problem)
    if unreachable is None:
        modes, unreachable = problem.y, torch.zeros_like(noise)
    observed, estimate = Observed(modes, 0 * unreachable, problem.noise_variance), state.estimate
    for row, some, model, signal in candidates(design, observed, estimate, estimate, rows):
        exact = support_error(model, signal, estimate[row, some], active[row, some])
        variance[row, some] = variance[row, some].maximum(exact)
        centre_variance[row, some] = centre_variance[row, some].maximum(exact)
    error_with_supports = variance @ weights
    if weights.max() > _UNEVEN_WEIGHTS * weights.min():
        share = noisy.variance / state.noisy.variance
        variance = variance.maximum(share * _weak_column_error(state, active, weights))

    error = (variance @ weights).where(energy.isfinite(), torch.inf)
    error = error.nan_to_num(torch.inf, torch.inf)
    return Outcome(
        estimate=state.estimate,
        variance=variance,
        active=active,
        centre=state.noisy.value,
        centre_variance=centre_variance,
        modes=modes,
        unreachable=unreachable,
        noise_variance=noise.clone(),
        iterations=iterations,
        converged=converged,
        error=error,
        energy=energy.nan_to_num(0, 0),
        ambiguous=error_with_supports > 2 * own_error,
        weak=error > 2 * error_with_supports,
        health=torch.stack(checked, 1),
    )


def support_error(model: Model, signal: Signal, estimate: Tensor, active: Tensor) -> Tensor:
    """One estimate's error under the exact posterior on its support and the neighbouring ones.

    A neighbour has one column more, one fewer, or one exchanged. Where columns are alike, it may
    explain y as well as the support does, or the support itself may be nearly singular. The
    signal's noise variance must be known.
    """
    # Far more columns than the rank are as undetermined as twice the rank, and cost their cube.
    support = active.topk(int((active > 0.5).sum().clamp(1, 2 * len(signal.modes)))).indices
    log_gain = math.log1p(abs2(to_double(estimate[support])).mean() / signal.noise_variance)
    fit = SupportFit(model, signal, SupportChoice(support.numpy(force=True), 0, log_gain))
    error = Neighbours(fit).squared_error(estimate.numpy(force=True))
    return torch.from_numpy(error).to(estimate.device)


def _modes(operator: Operator, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The s² above 0, how many modes of y have each, and how many hold only noise."""
    values, shares, _ = operator.singular_spectrum()
    counts = (operator.columns * shares * (values > 0)).to(like)
    return values.square().to(like), counts, (operator.rows - counts.sum()).round().relu()


def _hidden_variance(design: Design, state: State, problem: Problem) -> Tensor:
    """The variance τ of a dense part of x that was taken for noise.

    Mode i of the residual y − A r₂ has the variance sᵢ² τ + σ². Noise is white but signal is not,
    so one step of Fisher scoring finds τ, with σ² as a nuisance parameter. One LMMSE step gives the
    sums over the modes. τ counts only where it exceeds t₂ beyond doubt. A few modes cannot tell the
    two apart, so there all strong noise counts, unless its level is known.
    """
    assert state.message and state.divergence is not None
    operator, message, noise = design.operator, state.message, problem.noise_variance.double()
    if design.suits_amp:  # AMP forms no r₂.
        denoised = Estimate(state.denoised, BOUNDS.clip_divergence(state.divergence))
        message = extrinsic(denoised, state.noisy)
    (r, t, _), step = message, operator.step(message, problem.prepared, problem.noise_variance)
    squares, counts, noise_modes = _modes(operator, noise)
    # The derivatives of each mode's log variance in σ² and in τ, both times σ².
    by_noise = noise / (squares * t + noise)
    by_signal = squares * by_noise

    def total(field: Tensor) -> Tensor:
        return (counts * field).sum(1, keepdim=True)

    misfit = abs2(problem.y - operator.product(r + step)).sum(1, True)
    noise_score = misfit / noise - total(by_noise) - noise_modes
    overlap = total(by_signal * by_noise) / (total(by_noise**2) + noise_modes)
    signal_score = noise * abs2(step).sum(1, True) / t.double() ** 2 - total(by_signal)
    score = signal_score - overlap * noise_score
    information = total(by_signal**2) - overlap * total(by_signal * by_noise)
    standard_error = ((1.0 if problem.y.is_complex() else 2.0) * information).sqrt()
    is_certain = (information > 1) & (score > _STANDARD_ERRORS * standard_error)
    found = torch.where(is_certain, noise * score / information, 0.0)
    if problem.noise_is_known or operator.rank > min(_FEW_MODES, operator.columns - 1):
        return found
    as_signal = noise * (operator.rows / operator.columns)
    return torch.where(as_signal > NOISY_SHARE * problem.power, found.maximum(as_signal), found)


def _hidden_noise(operator: Operator, state: State, problem: Problem) -> Tensor:
    """The error from noise that was taken for signal.

    A dense estimate from a square matrix fits any y, so an estimated σ² may really be as large as
    its standard error. A known σ² stays as it is, but whatever the residual shows beyond it and
    beyond chance reaches the estimate through the denoiser's divergence.
    """
    assert state.divergence is not None
    noise, divergence = problem.noise_variance.double(), state.divergence.mean(1, True)
    if problem.noise_is_known:
        misfit = abs2(problem.y - operator.product(state.estimate)).mean(1, True)
        allowed = noise * (1 + _STANDARD_ERRORS * math.sqrt(2 / operator.rows))
        return divergence * (misfit - allowed).relu()
    if not (is_dense := divergence > _DENSE_DIVERGENCE).any():  # This may save a Lanczos run.
        return torch.zeros_like(noise)
    squares, counts, noise_modes = _modes(operator, noise)
    power = abs2(state.estimate).double().mean(1, True)
    information = (counts / (squares * power + noise) ** 2).sum(1, keepdim=True)
    information += noise_modes / noise.square()
    doubt = ((1.0 if problem.y.is_complex() else 2.0) / information).sqrt()
    error = (counts * doubt * power / (squares * power + doubt)).sum(1, True) / operator.columns
    return torch.where(is_dense & (doubt > noise), error, 0.0)


def _weak_column_error(state: State, active: Tensor, weights: Tensor) -> Tensor:
    """The error if the non-zeros of x have one size in the user's units, unless y says otherwise.

    Scaling to unit columns assumes that short columns have large unknowns. If they do not, those
    unknowns lie under the noise, and their absence from the estimate is no evidence that they are
    zero. So a Bernoulli-Gaussian is fitted to r₁ under each assumption, and the evidence decides.
    """
    noisy = Message(to_double(state.noisy.value), state.noisy.variance.double())
    half = 1.0 if noisy.value.is_complex() else 0.5
    log_evidences = []
    for slab_shape in (torch.ones_like(weights), 1 / weights):
        share, second_moment = active.double(), abs2(noisy.value)
        for _ in range(8):  # Steps of EM, which starts from VAMP's own inclusions.
            density = share.mean(1, keepdim=True).clamp(1e-6, 1 - 1e-6)
            slab = slab_shape * (share * second_moment / slab_shape).mean(1, True) / density
            share, gain = inclusion(noisy, density.logit(), slab)
            second_moment = gain * (gain * abs2(noisy.value) + noisy.variance)
        ratio = half * (abs2(noisy.value) * gain / noisy.variance - (slab / noisy.variance).log1p())
        log_evidences.append((-density).log1p().logaddexp(density.log() + ratio).sum(1, True))
    mean = share * gain * noisy.value
    error = share * second_moment - abs2(mean) + abs2(mean - state.estimate)
    return torch.where(log_evidences[1] > log_evidences[0], error, 0.0)
