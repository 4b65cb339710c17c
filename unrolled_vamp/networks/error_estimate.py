"""The error that a run claims for itself, before any simulation corrects it."""

from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Groups
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.solver import Solution


class ErrorEstimate(NamedTuple):
    """Each entry's expected squared error, shaped as the estimate."""

    variance: Tensor
    is_calibrated: bool = False
    """Whether it was fitted to true errors, with the residual and the last layers in view."""


def denoiser_error(denoiser: Denoiser, run: Solution) -> ErrorEstimate:
    """Var[x | r₁], raised as far as r₁ − x₁ is larger than t₁ (1 − α₁) says it should be."""
    problem, state = run.problem, run.state
    r, t, groups = noisy = state.noisy
    if state.tuned is not None and state.tuned.prior is not None:
        variance = state.tuned.prior.posterior(noisy).variance
    else:
        side = () if problem.side is None else (problem.side,)
        variance = denoiser.posterior(noisy, *side).variance
    mean = Groups(groups.axes).mean
    excess = mean(abs2(r - state.denoised) / t) / (1 - mean(variance / t)).clamp_min(0.05)
    # A schedule's t₁ does not measure r₁'s error, so there the residual may lower the variance too.
    return ErrorEstimate(variance * (excess if state.divergence is None else excess.clamp_min(1)))


def raised_to(variance: Tensor, least: Tensor, run: Solution) -> Tensor:
    """The variances, with what their mean lacks of ``least`` (*batch, 1) added evenly."""
    operator = run.problem.operator
    return variance + operator.per_signal(torch.relu(least - operator.signal_mean(variance)))
