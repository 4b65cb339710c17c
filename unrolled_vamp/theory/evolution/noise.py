"""Measurement noise of any distribution.

A random matrix mixes the noise's entries, so a prediction depends only on their mean square. The
rest of the distribution matters only to a simulation at a finite size.
"""

import math

import torch
from torch import Tensor
from torch.distributions import Distribution

from unrolled_vamp.core.checks import check_number
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import normal_like
from unrolled_vamp.priors.base import Prior

Noise = float | Prior | Distribution


def noise_power(noise: Noise) -> float:
    """E|w|² of a variance, a prior or a scalar ``torch.distributions`` distribution.

    >>> noise_power(torch.distributions.Laplace(0.0, 0.5))
    0.5
    """
    if isinstance(noise, Prior):
        return float(noise.power().detach())
    if not isinstance(noise, Distribution):
        return check_number("noise_variance", noise, low=0)
    if noise.batch_shape or noise.event_shape:
        raise InputError("The noise must be the distribution of one entry, with scalar parameters.")
    return check_number("The noise's mean square", noise.mean**2 + noise.variance)


def sample_noise(noise: Noise, like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Independent entries in the shape and dtype of ``like``, and on its device."""
    if isinstance(noise, Prior):
        return noise.sample(like.shape, generator, like.dtype).to(like.device)
    if not isinstance(noise, Distribution):
        return math.sqrt(noise_power(noise)) * normal_like(like, generator)
    with torch.random.fork_rng(devices=[]):  # A Distribution takes no generator.
        torch.default_generator.manual_seed(int(torch.randint(2**62, (), generator=generator)))
        parts = noise.sample(torch.Size((1 + like.is_complex(), *like.shape))).to(like.real)
    return torch.complex(*parts) / math.sqrt(2) if like.is_complex() else parts[0]
