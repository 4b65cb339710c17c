"""The error of an exact posterior mean, by simulation. It has no iteration to follow."""

import math
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import abs2, to_double
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.random.ensembles import Ensemble, Spectrum
from unrolled_vamp.theory.evolution.driver import Evolution
from unrolled_vamp.theory.evolution.noise import Noise, noise_power, sample_noise
from unrolled_vamp.theory.evolution.signals import Signals

# These limits on a simulation's cost were chosen by experiment.
_MOST_DRAWS = 8
_ENTRIES = 2**18  # The number of signal entries over all draws, under one fixed matrix.
_MATRIX_WORK = 2**27  # The sum of M² N over all matrices that are drawn from an ensemble.


def simulate(
    net: Network, x: Tensor, noise: Noise, matrix: Any, generator: torch.Generator | None
) -> Evolution:
    """Measure and recover x (1, count, N) several times, under new matrices if an ensemble."""
    if isinstance(matrix, Spectrum):
        raise InputError("This network is predicted by simulation: give a matrix or an ensemble.")
    is_drawn = isinstance(matrix, Ensemble)
    draws = _MATRIX_WORK / (matrix.rows**2 * matrix.columns) if is_drawn else _ENTRIES / x.numel()
    told, errors = noise_power(noise) if net.noise_variance is None else None, []
    for _ in range(min(_MOST_DRAWS, math.ceil(draws))):
        operator = net.operator_for(matrix.sample(generator) if is_drawn else matrix).to(x.device)
        y = operator(x[0])
        errors.append(to_double(net(y + sample_noise(noise, y, generator), operator, told) - x[0]))
    signals = Signals(x.expand(len(errors), *x.shape[1:]), generator)
    depth, error = net.depth, torch.stack(errors)
    mse = signals.groups.mean(abs2(error)).reshape(1, -1).expand(depth, -1)
    zeros, covariances = torch.zeros_like(mse), mse[0, :, None, None].expand(3, -1, depth, depth)
    return Evolution(
        signals, mse, mse, mse, zeros, zeros, [None] * depth, [error] * depth, covariances
    )
