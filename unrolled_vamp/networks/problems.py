"""From a call's y and noise variance to the :class:`Problem` that its layers share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_number
from unrolled_vamp.core.chunks import chunk_size
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import resolution
from unrolled_vamp.core.tensors import (
    TensorLike,
    abs2,
    as_tensor,
    full_precision,
    is_eager_on_cpu,
    real_dtype,
    to_complex,
    to_precision,
)
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.operators.base import Operator, Problem

# A piece holds at least this many signals. With fewer, a matrix product waits for memory.
_PIECE_SIGNALS = 256


def cache_sized_pieces(y: TensorLike, operator: Operator) -> Sequence[TensorLike]:
    """On a CPU, a batch of many vectors runs faster in pieces whose temporaries stay cached."""
    if not (isinstance(y, Tensor) and is_eager_on_cpu(y)) or operator.batch_shape:
        return [y]
    if y.shape[1:] != operator.output_shape:
        return [y]
    count = len(y) // max(_PIECE_SIGNALS, chunk_size(operator.columns))
    return y.tensor_split(count) if count > 1 else [y]


def linear_problem(
    y: Tensor, operator: Operator, noise_variance: TensorLike, is_complex: bool, solves: bool
) -> Problem:
    """The problem y = A x + Gaussian noise. With ``solves``, y is prepared for the LMMSE stage."""
    least_share = _rounding_share(y) / operator.rows
    y = to_precision(y, y)
    if operator.is_complex or is_complex:
        y = to_complex(y)
    with full_precision(y):
        energy = operator.sum_measurements(abs2(y))
        noise = noise_per_signal(noise_variance, energy)
        # With y = 0 nothing sets a scale, and any will do.
        energy = torch.where(energy > 0, energy, torch.where(noise > 0, noise, 1.0))
        power = operator.per_signal(energy / operator.energy(y))
        prepared = operator.prepare(y) if solves else y
        return Problem(operator, y, prepared, noise.clamp_min(energy * least_share), power)


def likelihood_problem(
    y: Tensor,
    operator: Operator,
    noise_variance: TensorLike,
    is_complex: bool,
    likelihood: Likelihood,
    moments: tuple[Tensor, Tensor] | None,
    fits_prior: bool,
) -> Problem:
    """The problem in which a likelihood makes y from A x.

    Such a y, as signs or counts, need not be in the units of A x. So the power of x comes from the
    prior's ``moments``, unless there are none or the prior is to be fitted.
    """
    problem = linear_problem(_checked(likelihood, y, operator), operator, 0.0, is_complex, True)
    if not y.is_complex() and problem.y.is_complex() and likelihood.keeps_parts:
        raise InputError(
            "A x is complex, but y is real. Pass both converters' outputs, as real + 1j * imag."
        )
    power, noise = problem.power, noise_per_signal(noise_variance, problem.noise_variance)
    shown = likelihood.power(problem.y, operator.output_groups(problem.y))
    if shown is not None:
        shown = shown.reshape(noise.shape)
        noise = noise.maximum(_rounding_share(y) * shown)
    if shown is not None and (fits_prior or not (moments or likelihood.keeps_units)):
        power = power * operator.per_signal(shown / problem.output_power).clamp_min(1e-12)
    elif moments is not None:
        mean, variance = (to_precision(moment.detach(), power) for moment in moments)
        power = (abs2(mean).mean() + variance.mean()).expand(power.shape)
    return problem._replace(noise_variance=noise, power=power)


def noise_per_signal(given: TensorLike, like: Tensor) -> Tensor:
    """A noise variance that is one number or one for each signal, shaped ``like``: (*batch, 1)."""
    if isinstance(given, int | float):
        return torch.full_like(like, check_number("noise_variance", given, low=0))
    noise = as_tensor(given, "noise_variance")
    # Reading a value on a GPU would stall it; there a negative variance counts as zero.
    if noise.is_complex() or (
        is_eager_on_cpu(noise) and not (noise.isfinite() & (noise >= 0)).all()
    ):
        raise InputError("noise_variance must be real, finite and at least 0.")
    batch = like.shape[:-1]
    while noise.ndim > len(batch) and noise.shape[-1] == 1:
        noise = noise.squeeze(-1)
    try:
        noise = noise.expand(batch)
    except RuntimeError:
        raise InputError(
            f"noise_variance has shape {tuple(noise.shape)}, but it must be one number or one "
            f"per signal: {tuple(batch)}. For a variance v of each measurement, pass "
            "noise_variance=1 and weights=1 / v."
        ) from None
    return noise.unsqueeze(-1).to(like.device, real_dtype(like))


def _rounding_share(y: Tensor) -> float:
    """The share of y's power that rounding adds as noise, in its storage or in the arithmetic."""
    return max(torch.finfo(y.dtype).eps ** 2 / 12, resolution(real_dtype(y)))


def _checked(likelihood: Likelihood, y: Tensor, operator: Operator) -> Tensor:
    """y as the likelihood takes it. Entries that a mask leaves out need not be valid readings."""
    if (mask := operator.measured(y)) is None:
        return likelihood.check(y)
    axes = len(operator.output_shape)
    first = y.flatten(-axes).gather(-1, mask.expand(y.shape).flatten(-axes).argmax(-1, True))
    return likelihood.check(torch.where(mask > 0, y, operator.per_measurement(first)))
