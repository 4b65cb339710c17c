"""Gaussian, Gaussian-mixture and discrete priors."""

import numpy as np
import torch

from unrolled_vamp.core.checks import check_number
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message, Posterior
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, abs2
from unrolled_vamp.core.values import FixedArray, Tunable
from unrolled_vamp.priors.base import Components, Prior, check_entries, normalized, positive

MAX_COMPONENTS = 4096  # Denoising holds this many numbers for each entry of a batch.


@register
class Gaussian(Prior):
    """p(x) = N(x; μ, v). Its posterior mean is the Wiener filter μ + v (r − μ) / (v + t).

    Either parameter may be an array with a value for each entry.

    >>> Gaussian(mean=0.0, variance=3.0)(Message(torch.tensor([4.0]), torch.tensor([1.0]))).value
    tensor([3.])
    """

    def __init__(self, mean: float | TensorLike = 0.0, variance: float | TensorLike = 1.0) -> None:
        super().__init__()
        self.variance = Tunable(positive("variance", variance))
        centre = check_entries("mean", mean) if np.ndim(mean) else check_number("mean", mean)
        self.mean = Tunable(centre, unit=float(self.variance.value.mean().sqrt()))
        self.is_complex = self.mean.value.is_complex()
        self.vary_over(np.shape(mean), np.shape(variance))

    def components(self) -> Components:
        variance = self.variance.value[..., None]
        return Components(torch.ones_like(variance), self.mean.value[..., None], variance)

    def posterior(self, message: Message) -> Posterior:
        r, t = message.value, message.variance
        mean, variance = self.mean.like(r), self.variance.like(r)
        gain = variance / (variance + t)
        return Posterior(mean + gain * (r - mean), (gain * t).expand(r.shape))


@register
class GaussianMixture(Prior):
    """p(x) = Σ wₖ N(x; μₖ, vₖ), from three lists of length K, all of which can be learned.

    The weights are scaled to sum to 1. A variance of 0 is a point mass, and means may be complex.
    A list that is shaped (N, K) gives each entry of x its own values.

    >>> prior = GaussianMixture(weights=[0.9, 0.1], means=[0.0, 2.0], variances=[0.0, 1.0])
    >>> [round(float(moment), 2) for moment in prior.moments()]
    [0.2, 0.46]
    """

    def __init__(self, weights: TensorLike, means: TensorLike, variances: TensorLike) -> None:
        super().__init__()
        centres = _check_centres("means", means)
        spreads, count = check_entries("variances", variances, low=0), centres.shape[-1]
        if spreads.shape[-1] != count:
            raise InputError(f"There are {count} means but {spreads.shape[-1]} variances.")
        shares = normalized("weights", weights, count)
        self.vary_over(*(field.shape[:-1] for field in (shares, centres, spreads)))
        mean = (shares * centres).sum(-1, keepdim=True)
        deviation = (shares * (spreads + abs2(centres - mean))).sum(-1).mean().sqrt()
        self.is_complex = centres.is_complex()
        self.weights = Tunable(shares)
        self.means = Tunable(centres, unit=0.1 * float(deviation))
        self.variances = Tunable(spreads)

    def components(self) -> Components:
        weights = self.weights.value
        return Components(weights / weights.sum(-1, True), self.means.value, self.variances.value)


@register
class Discrete(Prior):
    """p(x) = Σ pₖ δ(x − aₖ) on K real or complex ``values``, equally likely by default.

    The probabilities can be learned; the values are fixed. Shaped (N, K), either gives each entry
    its own, such as what a decoder believes of each symbol.

    >>> Discrete([-1, 1])(Message(torch.tensor([0.5]), torch.tensor([1.0]))).value  # tanh(r / t)
    tensor([0.4621])
    """

    def __init__(self, values: TensorLike, probabilities: TensorLike | None = None) -> None:
        super().__init__()
        atoms = _check_centres("values", values)
        if probabilities is None:
            probabilities = torch.ones(atoms.shape[-1], device=atoms.device)
        self.is_complex = atoms.is_complex()
        self.values = FixedArray(atoms)
        self.probabilities = Tunable(normalized("probabilities", probabilities, atoms.shape[-1]))
        self.vary_over(atoms.shape[:-1], self.probabilities.value.shape[:-1])

    def components(self) -> Components:
        weights = self.probabilities.value
        return Components(
            weights / weights.sum(-1, True), self.values.like(weights), torch.zeros_like(weights)
        )


def _check_centres(name: str, centres: TensorLike) -> torch.Tensor:
    array = check_entries(name, centres)
    if array.shape[-1] > MAX_COMPONENTS:
        raise InputError(f"{name} has {array.shape[-1]} entries; the limit is {MAX_COMPONENTS}.")
    return array
