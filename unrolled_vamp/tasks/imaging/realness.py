"""Fourier samples that show a real picture, each of which then also gives its mirror image."""

import weakref

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.solver import Solution
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.transforms.fourier import MaskedFourier
from unrolled_vamp.operators.transforms.patterns import mirror

_LEAST_PAIRS = 16
_TWINS: weakref.WeakKeyDictionary[Operator, Operator] = weakref.WeakKeyDictionary()


def shows_real_pictures(problem: Problem) -> Tensor:
    """Whether y(−k) is the conjugate of y(k), to within the noise or 1%. Shaped (*batch, 1)."""
    operator, y = problem.operator, problem.y.detach()
    axes, mask = len(operator.input_shape), operator.measured(y)
    assert mask is not None
    paired, noise = mask * mirror(mask, axes) > 0, problem.noise_variance
    if paired.sum() < _LEAST_PAIRS:
        return torch.zeros_like(noise, dtype=torch.bool)
    real, imaginary = (abs2(y + sign * mirror(y, axes).conj())[..., paired] / 4 for sign in (1, -1))
    power = (real + imaginary).mean(-1, keepdim=True)
    if not problem.noise_is_known:
        # A picture's own imaginary part fades with its spectrum, so faint samples show the noise.
        faint = real.topk(real.shape[-1] // 2, largest=False).indices
        noise = (2 * imaginary.gather(-1, faint).mean(-1, keepdim=True)).minimum(0.05 * power)
    return imaginary.mean(-1, keepdim=True) <= noise + 1e-4 * power


def as_real(problem: Problem) -> Problem:
    """The problem under a ``MaskedFourier`` with ``real=True``."""
    given = problem.operator
    assert isinstance(given, MaskedFourier)
    if given not in _TWINS or _TWINS[given].device != given.device:
        with torch.inference_mode(False):
            _TWINS[given] = MaskedFourier(given.mask.value, real=True)
    return problem._replace(operator=_TWINS[given])


def merged(is_real: Tensor, real: Solution, other: Solution) -> Solution:
    """The solution ``other``, with the results in ``real`` for the pictures that are real."""
    chosen, noise = other.problem.operator.per_signal(is_real), other.state.noise_variance
    if noise is not None and real.state.noise_variance is not None:
        noise = torch.where(is_real, real.state.noise_variance, noise)
    ones, others = ((run.state.estimate, run.state.denoised, *run.earlier) for run in (real, other))
    estimate, denoised, *earlier = (a.where(chosen, b) for a, b in zip(ones, others, strict=True))
    state = other.state._replace(estimate=estimate, denoised=denoised, noise_variance=noise)
    return other._replace(state=state, earlier=tuple(earlier))
