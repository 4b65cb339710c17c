"""Training on state evolution, which draws no signals and costs the same for any N."""

import functools
from typing import Any, Unpack

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.matrices.balanced import Balanced
from unrolled_vamp.operators.random.ensembles import Ensemble
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.evolution.matrices import (
    has_complex_signals,
    matrix_law,
    variance_profile,
)
from unrolled_vamp.theory.evolution.recursion import resolve_problem, state_evolution
from unrolled_vamp.training.data import Batch, Data
from unrolled_vamp.training.fitting import FitOptions, Run, fit
from unrolled_vamp.training.losses import Loss, weigh_layers
from unrolled_vamp.training.sections import Built
from unrolled_vamp.training.stages import Stage

# AMP's spectrum takes products with the matrix, so it is found once and not at each step.
_law = functools.lru_cache(maxsize=1)(matrix_law)


class DistributionData(Data):
    """The true ``prior`` and noise variance, from which nothing is drawn.

    ``matrix`` is the ensemble to train for; by default the network's own matrix.
    """

    kind = "distribution"
    prior: Built[Prior]
    noise_variance: NonNegativeFloat
    matrix: Built[Ensemble] | None = None

    def draw(self, network: Network, count: int, generator: torch.Generator) -> Batch:
        return Batch(torch.ones(1), torch.ones(1))


class StateEvolution(Loss):
    """The logarithm of the predicted NMSE. It needs data that has a prior.

    Attributes:
        intermediate: The weight of the earlier layers' mean loss, beside 1 for the last layer.
    """

    kind = "state-evolution"
    intermediate: NonNegativeFloat = 0.0

    def __call__(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        return weigh_layers(self.errors(network, batch, data).log(), self.intermediate)

    def errors(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        keys = ("prior", "noise_variance", "matrix")
        prior, noise, matrix = (getattr(data, key, None) for key in keys)
        if not isinstance(prior, Prior):
            raise InputError("The state-evolution loss needs data of the kind 'distribution'.")
        noise, matrix = resolve_problem(network, noise, matrix)
        is_complex = has_complex_signals(matrix)
        is_plain = not (
            network.likelihood or isinstance(matrix, Balanced) or variance_profile(network, matrix)
        )
        # A training step needs only the spectrum. A validation gets the matrix, and so checks it.
        law = _law(matrix, network.solves) if is_plain and torch.is_grad_enabled() else matrix
        return state_evolution(network, prior, noise, law, is_complex=is_complex).nmse


def fit_state_evolution(
    network: Network,
    prior: Prior,
    noise_variance: float,
    matrix: Any = None,
    *,
    steps: int = 150,
    learning_rate: float = 0.1,
    **options: Unpack[FitOptions],
) -> Run:
    """Train a network, in place, to minimize its predicted error at the last layer.

    ``prior`` and ``noise_variance`` are the true ones, and ``matrix`` is an ensemble for a network
    that has no matrix of its own. The other options are those of `fit`.

    >>> from unrolled_vamp import VAMP, BernoulliGaussian, IIDGaussian, Spline
    >>> net, truth = VAMP(None, Spline(), 1e-4, depth=2, learn=True), BernoulliGaussian(0.1)
    >>> run = fit_state_evolution(net, truth, 1e-4, IIDGaussian(50, 100), steps=9, progress=False)
    >>> run.nmse_db[-1] < run.untrained_nmse_db[-1]
    True
    """
    data = DistributionData(prior=prior, noise_variance=noise_variance, matrix=matrix)
    stage = Stage(steps=steps, learning_rate=learning_rate, loss=StateEvolution())
    return fit(network, data, stage, **options)
