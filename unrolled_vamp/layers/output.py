"""The Onsager steps on z = A x, by which a likelihood enters a VAMP layer."""

import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import WHOLE_VECTOR, Bounds, Correction, Message, extrinsic
from unrolled_vamp.core.tensors import to_precision
from unrolled_vamp.layers.base import State
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.likelihoods.scale import scale_test
from unrolled_vamp.operators.base import Problem


def belief_from(message: Message, problem: Problem) -> Message:
    """(p₁, v₁) = (A r₂, t₂ ‖A‖_F² / M), where no layer has left a better belief about z."""
    operator, y = problem.operator, problem.y
    variance = operator.per_measurement(problem._replace(power=message.variance).output_power)
    mean = operator.product(message.value).expand(y.shape)
    return Message(mean, variance, operator.output_groups(y))


def first_belief(
    likelihood: Likelihood, denoiser: Denoiser, state: State, problem: Problem
) -> Message:
    """The belief about z before any LMMSE stage: the likelihood's own start, if it needs one."""
    if likelihood.needs_start and state.message is not None:
        mean, _ = denoiser.moments() or (problem.zeros(), None)
        return _guarded(likelihood.start(problem, to_precision(mean, problem.y)), problem)
    return belief_from(state.message or state.noisy, problem)


def belief_from_start(likelihood: Likelihood, state: State, problem: Problem) -> Message | None:
    """The belief about z from the denoised start that the user gave, if the likelihood needs one.

    It comes from x₁ and not from r₂, because under a Gaussian prior r₂ is just the prior's mean.
    """
    if not likelihood.needs_start:
        return None
    _, variance, groups = state.noisy
    share = 1.0 if state.divergence is None else state.divergence.clamp(1e-3, 1)
    return belief_from(Message(state.denoised, share * variance, groups), problem)


def restated_problem(restated: Message, problem: Problem) -> Problem:
    """The problem with (p₂, v₂) in place of y and σ²."""
    operator = problem.operator
    p, variance, _ = _guarded(restated, problem)
    if (mask := operator.measured(p)) is not None:
        p = p * mask
    noise = variance.flatten(-len(operator.output_shape))
    return problem._replace(
        y=p, prepared=operator.observe(problem.prepared, p), noise_variance=noise
    )


def belief_after(linear: Correction, r: Tensor, observed: Problem) -> Message:
    """(p₁, v₁) = extrinsic(A x₂), whose divergence in p₂ is (1 − α₂) N / M."""
    operator, p = observed.operator, observed.y
    explained = operator.signal_mean(linear.complement) * operator.columns_per_equation(p)
    share = operator.per_measurement(explained)
    eps = torch.finfo(share.dtype).eps
    rest = (1 - share).clamp_min(128 * eps)
    variance = operator.per_measurement(observed.noise_variance)
    restated = Message(p, variance, operator.output_groups(p))
    step = operator.product(r + linear.step) - p
    belief = extrinsic(Correction(step, share, rest), restated)
    # The Onsager step divides by 1 − α, which amplifies rounding errors. v₁ must cover them.
    rounding = operator.per_measurement(observed.output_power) * (4 * eps / rest).square()
    return _guarded(belief._replace(variance=belief.variance.maximum(rounding)), observed)


def size_doubt(
    likelihood: Likelihood | None, problem: Problem, estimate: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """The NMSE that an estimate's size alone is expected to cause, and may cause: (*batch,)."""
    if likelihood is None or likelihood.fits_noise:
        none = torch.zeros_like(problem.noise_variance).squeeze(-1)
        return none, none
    belief = belief_from(Message(estimate, variance.to(problem.power.dtype), WHOLE_VECTOR), problem)
    size = scale_test(likelihood, problem, _guarded(belief, problem))
    return size.spread.squeeze(-1), (size.spread + size.offset).squeeze(-1)


def _guarded(message: Message, problem: Problem) -> Message:
    return Bounds().clip_variance(message, problem.operator.per_measurement(problem.output_power))
