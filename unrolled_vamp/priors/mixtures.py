"""Gaussian, Gaussian-mixture and discrete priors."""

import math

import torch

from unrolled_vamp.core.checks import check_number, check_positive, check_vector
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message, Posterior
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, abs2, to_double
from unrolled_vamp.core.values import FixedArray, Tunable
from unrolled_vamp.priors.base import Components, Prior, normalized

MAX_COMPONENTS = 4096  # Denoising holds this many numbers for each entry of a batch.


@register
class Gaussian(Prior):
    """p(x) = N(x; μ, v). Its posterior mean is the Wiener filter μ + v (r − μ) / (v + t).

    >>> Gaussian(mean=0.0, variance=3.0)(Message(torch.tensor([4.0]), torch.tensor([1.0]))).value
    tensor([3.])
    """

    def __init__(self, mean: float = 0.0, variance: float = 1.0) -> None:
        super().__init__()
        variance = check_positive("variance", variance)
        self.mean = Tunable(check_number("mean", mean), unit=math.sqrt(variance))
        self.variance = Tunable(variance)

    def components(self) -> Components:
        variance = self.variance.value.reshape(1)
        return Components(torch.ones_like(variance), self.mean.value.reshape(1), variance)

    def posterior(self, message: Message) -> Posterior:
        r, t = message.value, message.variance
        mean, variance = self.mean.like(r), self.variance.like(r)
        gain = variance / (variance + t)
        return Posterior(mean + gain * (r - mean), (gain * t).expand(r.shape))


@register
class GaussianMixture(Prior):
    """p(x) = Σ wₖ N(x; μₖ, vₖ), from three lists of length K, all of which can be learned.

    The weights are scaled to sum to 1. A variance of 0 is an atom. Means may be complex.

    >>> prior = GaussianMixture(weights=[0.9, 0.1], means=[0.0, 2.0], variances=[0.0, 1.0])
    >>> [round(float(moment), 2) for moment in prior.moments()]
    [0.2, 0.46]
    """

    def __init__(self, weights: TensorLike, means: TensorLike, variances: TensorLike) -> None:
        super().__init__()
        centres = _check_centres("means", means)
        spreads = check_vector("variances", variances, low=0)
        if len(spreads) != len(centres):
            raise InputError(f"There are {len(centres)} means but {len(spreads)} variances.")
        shares = normalized("weights", weights, len(centres))
        deviation = (shares * (spreads + abs2(centres - (shares * centres).sum()))).sum().sqrt()
        self.is_complex = centres.is_complex()
        self.weights = Tunable(shares)
        self.means = Tunable(centres, unit=0.1 * float(deviation))
        self.variances = Tunable(spreads)

    def components(self) -> Components:
        weights = self.weights.value
        return Components(weights / weights.sum(), self.means.value, self.variances.value)


@register
class Discrete(Prior):
    """p(x) = Σ pₖ δ(x − aₖ) on K real or complex ``values``, equally likely by default.

    The probabilities can be learned; the values are fixed.

    >>> Discrete([-1, 1])(Message(torch.tensor([0.5]), torch.tensor([1.0]))).value  # tanh(r / t)
    tensor([0.4621])
    """

    def __init__(self, values: TensorLike, probabilities: TensorLike | None = None) -> None:
        super().__init__()
        atoms = _check_centres("values", values)
        if probabilities is None:
            probabilities = torch.ones(len(atoms), device=atoms.device)
        self.is_complex = atoms.is_complex()
        self.values = FixedArray(atoms)
        self.probabilities = Tunable(normalized("probabilities", probabilities, len(atoms)))

    def components(self) -> Components:
        weights = self.probabilities.value
        return Components(
            weights / weights.sum(), self.values.like(weights), torch.zeros_like(weights)
        )


def _check_centres(name: str, centres: TensorLike) -> torch.Tensor:
    vector = check_vector(name, centres)
    if len(vector) > MAX_COMPONENTS:
        raise InputError(f"{name} has {len(vector)} entries; the limit is {MAX_COMPONENTS}.")
    return to_double(vector)
