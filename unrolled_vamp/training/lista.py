"""Training the LISTA baseline."""

from typing import Any, Unpack

import torch

from unrolled_vamp.core.tensors import seeded
from unrolled_vamp.networks.baselines.ista import ISTA, LISTA
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.baselines import best_penalty
from unrolled_vamp.training.fitting import FitOptions, fit
from unrolled_vamp.training.sources import PriorData
from unrolled_vamp.training.stages import Stage


def train_lista(
    operator: Any,
    prior: Prior,
    noise_variance: float,
    depth: int,
    steps: int = 500,
    **options: Unpack[FitOptions],
) -> LISTA:
    """LISTA for this matrix, trained end to end from the best ISTA of its depth.

    >>> from unrolled_vamp import BernoulliGaussian, IIDGaussian
    >>> train_lista(IIDGaussian(8, 16), BernoulliGaussian(), 1e-4, 3, steps=2, progress=False).depth
    3
    """
    operator = as_operator(operator, False)
    data = PriorData(prior=prior, noise_variance=noise_variance, validation_size=256)
    generator = seeded(0, "penalty")
    assert generator is not None
    with torch.no_grad():
        x, y, *_ = data.draw(ISTA(operator, 1.0, depth=1), 32, generator)
        net = LISTA(operator, best_penalty(ISTA, operator, depth, x.to(y.device), y), depth)
    fit(
        net,
        data,
        Stage(steps=steps, learning_rate=0.1, learning_rates={"matrices": 0.02}),
        **options,
    )
    return net
