"""Fourier samples that show a real picture, each of which then also gives its mirror image."""

import weakref
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.solver import Solution
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.product import Product
from unrolled_vamp.operators.transforms.fourier import MaskedFourier
from unrolled_vamp.operators.transforms.patterns import mirror

_LEAST_PAIRS = 16
_TWINS: weakref.WeakKeyDictionary[Operator, Operator] = weakref.WeakKeyDictionary()


def shows_real_pictures(problem: Problem) -> Tensor:
    """Whether y(−k) is the conjugate of y(k), to within the noise or 1%. Shaped (*batch, 1)."""
    operator, y = problem.operator, problem.y.detach()
    axes, noise = len(operator.input_shape), problem.noise_variance
    gains = operator.check_measurements(y.real.new_ones(operator.batch_shape + y.shape[-axes:]))
    gains = operator.outer.product(gains) if isinstance(operator, Product) else gains
    other = mirror(gains, axes)
    is_paired = gains * other != 0

    def part(sign: int) -> Tensor:
        """The power of the real or the imaginary part, as if both samples had a gain of 1."""
        both = abs2(other.conj() * y + sign * gains * mirror(y, axes).conj())
        return (both / (2 * (abs2(gains) + abs2(other)))).where(is_paired, torch.nan).flatten(-axes)

    real, imaginary = part(1), part(-1)
    power = (real + imaginary).nanmean(-1, keepdim=True)
    if not problem.noise_is_known:
        # A picture's own imaginary part fades with its spectrum, so faint samples show the noise.
        faint = imaginary.where(real <= real.nanmedian(-1, keepdim=True).values, torch.nan)
        noise = (2 * faint.nanmean(-1, keepdim=True)).minimum(0.05 * power)
    is_real = imaginary.nanmean(-1, keepdim=True) <= noise + 1e-4 * power
    return is_real & (operator.sum_measurements(is_paired) >= _LEAST_PAIRS)


def as_real(problem: Problem) -> Problem:
    """The problem under a ``MaskedFourier`` with ``real=True``, and any gains that it had."""
    operator = problem.operator
    given: Any = operator.unweighted
    if given not in _TWINS or _TWINS[given].device != given.device:
        with torch.inference_mode(False):
            _TWINS[given] = MaskedFourier(given.mask.value, real=True)
    real = operator.outer @ _TWINS[given] if isinstance(operator, Product) else _TWINS[given]
    return problem._replace(operator=real, prepared=real.prepare(problem.y))


def merged(is_real: Tensor, real: Solution, other: Solution) -> Solution:
    """The solution ``other``, with the results in ``real`` for the pictures that are real."""
    chosen, noise = other.problem.operator.per_signal(is_real), other.state.noise_variance
    if noise is not None and real.state.noise_variance is not None:
        noise = torch.where(is_real, real.state.noise_variance, noise)
    ones, others = ((run.state.estimate, run.state.denoised, *run.earlier) for run in (real, other))
    estimate, denoised, *earlier = (a.where(chosen, b) for a, b in zip(ones, others, strict=True))
    (r, t, _), noisy = real.state.noisy, other.state.noisy
    noisy = noisy._replace(
        value=r.where(chosen, noisy.value), variance=t.where(chosen, noisy.variance)
    )
    state = other.state._replace(
        estimate=estimate, noisy=noisy, denoised=denoised, noise_variance=noise
    )
    return other._replace(state=state, earlier=tuple(earlier))
