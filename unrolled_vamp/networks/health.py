"""The one rule for a run's health: it diverged, it oscillates, or it does not fit y."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.solver import Solution
from unrolled_vamp.likelihoods.base import Likelihood

# These limits were chosen by experiment, far from what healthy runs show.
# A run has diverged if its misfit is this many times that of x = 0.
_FAR = 10.0
# Under a likelihood, y may not bound x. A run has then diverged at this many times its due power.
_RUNAWAY = 1e4
# A change between layers is an oscillation only above this share of the estimate's energy.
_SWING = 0.03
# A run has settled once its last change is below this share of the estimate's energy.
_SETTLED = 1e-3


class Health(NamedTuple):
    """What went wrong with each signal. Each field is shaped (*batch,)."""

    diverged: Tensor
    """x̂ is not finite, or has run away."""
    oscillates: Tensor
    """x̂ swings back to where it was two layers before, or jumps about and gets nowhere."""
    misfits: Tensor
    """x̂ fits y worse than zero does, or fits magnitudes worse than the run claims."""

    @property
    def failed(self) -> Tensor:
        return self.diverged | self.oscillates | self.misfits


def health(run: Solution, likelihood: Likelihood | None = None) -> Health:
    """Judge a run, with tensor operations alone. Without a ``likelihood``, y = A x + noise."""
    problem, state, earlier = run.problem, run.state, run.earlier
    operator, x = problem.operator, state.estimate
    energy = operator.signal_mean(abs2(x))
    # A final LMMSE stage can fit y whatever went before, so the denoiser's output is judged.
    z = operator.product(state.denoised)
    if likelihood is None:
        misfit = operator.sum_measurements(abs2(problem.y - z))
        blank = operator.sum_measurements(abs2(problem.y))
        allowed = torch.maximum(blank, 2 * operator.rows * problem.noise_variance)
        allowed = allowed.where(blank > 0, torch.inf)  # With y = 0, any misfit is allowed.
        ran_away = misfit > _FAR * allowed
        if len(earlier) == 2:  # The estimate may also grow in the null space of A.
            is_large = energy > _FAR * operator.signal_mean(problem.power)
            before, last = (operator.signal_mean(abs2(each)) for each in earlier)
            ran_away |= is_large & (energy > 2 * last) & (last > 2 * before)
    else:
        groups = operator.output_groups(z)
        vague, noise = map(operator.per_measurement, (problem.output_power, problem.noise_variance))
        fitted = likelihood.first_fit(problem)
        misfit, allowed = (
            groups.mean(likelihood.misfit(problem.y, Message(each, vague, groups), noise, *fitted))
            for each in (z, torch.zeros_like(z))
        )
        if likelihood.needs_start and state.output is not None:
            # Phase retrieval has false fixed points. They fit y better than zero does, but far
            # worse than their own variance v₁ predicts.
            noise = operator.per_measurement(state.noise_in(problem))
            allowed = allowed.minimum(2 * (state.output.variance + noise) + _SETTLED * allowed)
        misfit, allowed = (each.reshape(energy.shape) for each in (misfit, 1.1 * allowed))
        ran_away = energy > _RUNAWAY * operator.signal_mean(problem.power)
    oscillates = torch.zeros_like(ran_away)
    if len(earlier) == 2:
        before, last = (operator.signal_mean(abs2(x - each)) for each in earlier)
        turns_back = (last > _SWING * energy) & (before < 0.4 * last)
        if state.divergence is not None:  # Healthy AMP swings within its own error α t.
            turns_back &= last > operator.signal_mean(state.divergence * state.noisy.variance)
        oscillates = turns_back | ((last > 10 * _SWING * energy) & (before < 1.2 * last))
    diverged = ran_away | ~(energy + misfit).isfinite()
    return Health(*(flags.squeeze(-1) for flags in (diverged, oscillates, misfit > allowed)))


def has_settled(run: Solution) -> bool:
    """Whether no estimate moved in the last layer, so that none diverges or oscillates."""
    if not run.earlier:
        return False
    x, axes = run.state.estimate.detach(), tuple(range(-len(run.problem.operator.input_shape), 0))
    change, size = (torch.linalg.vector_norm(each, dim=axes) for each in (x - run.earlier[-1], x))
    return bool((change / size < _SETTLED**0.5).all())


def warn_of_failures(
    name: str, runs: Sequence[Solution], likelihood: Likelihood | None, is_complex: bool
) -> None:
    """Warn if any signal with finite measurements failed in these runs of the network ``name``."""
    failures = 0
    for run in runs:
        operator, y = run.problem.operator, run.problem.y
        is_finite = operator.sum_measurements(abs2(y)).isfinite().squeeze(-1)
        failures += int((health(run, likelihood).failed & is_finite).sum())
    if failures:
        operator = runs[0].problem.operator
        count = sum(run.state.estimate.numel() for run in runs) // operator.columns
        may_be_real = operator.is_complex and not (operator.real_signals or is_complex)
        warnings.warn(
            f"{name} diverged or oscillates on {failures:,} of {count:,} "
            "signals: assess(net, y) says which. Check the matrix, the prior and the noise. A "
            "sparse or spatially coupled matrix needs AMP; for any other, use VAMP with "
            "damping=0.5."
            + (" If the signals are real, pass RealDense(A)." if may_be_real else ""),
            stacklevel=6,
        )
