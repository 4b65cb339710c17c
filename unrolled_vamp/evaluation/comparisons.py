"""The errors of other estimators on the signals of an evaluation."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite, check_names
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import (
    TensorLike,
    abs2,
    as_tensor,
    decibels,
    matmul,
    to_double,
    to_precision,
)
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.networks.amp import UncorrectedAMP
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.baselines.ista import FISTA, ISTA
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.priors.mixtures import GaussianMixture
from unrolled_vamp.theory import baselines

BASELINES = ("ista", "fista", "no-onsager", "no-onsager-fresh")
_FOLDS = 5
_TUNING_SIGNALS = 32


@torch.no_grad()
def nmse_db(estimate: Tensor, x: Tensor) -> float:
    """Σ‖x̂ − x‖² / Σ‖x‖² in dB.

    >>> round(nmse_db(torch.tensor([1.1]), torch.tensor([1.0])))
    -20
    """
    return float(decibels(abs2(to_double(estimate - x)).sum() / abs2(to_double(x)).sum()))


class Sample(NamedTuple):
    """Test signals (count, N) with their measurements, and their prior if they were drawn."""

    operator: Operator
    x: Tensor
    y: Tensor
    noise_variance: float | None
    prior: Prior | None

    def told(self, net: Network) -> float | None:
        """The noise variance to pass to a network: the true one, unless it assumes its own."""
        return self.noise_variance if net.noise_variance is None else None

    def dense(self) -> tuple[Tensor, Tensor, float]:
        """A, y and σ², with each complex measurement of a real signal as two real ones."""
        matrix, y, noise = as_tensor(self.operator), self.y, self.noise_variance or 0.0
        if self.operator.real_signals and y.is_complex():
            return torch.cat([matrix.real, matrix.imag]), torch.cat([y.real, y.imag], 1), noise / 2
        return matrix, y, noise


def known_support_db(sample: Sample) -> float | None:
    """The error of the estimator that is told the support, if the signals are sparse."""
    x, (matrix, y, noise) = sample.x, sample.dense()
    if (x != 0).sum(1).double().mean() > min(len(matrix), x.shape[1] / 2):
        return None
    return nmse_db(baselines.known_support(matrix, y, noise, x), x)


def best_linear_db(sample: Sample, examples: TensorLike | None, net: Network) -> float | None:
    """The error of the best linear estimator: that of Wiener.

    Its mean and covariance come from the first of these that is at hand: the true prior, the
    examples, the network's learned prior, and the other folds of the test signals.
    """
    operator, x = sample.operator, sample.x
    if sample.prior is not None and not sample.prior.entry_shape:
        mean, variance = (moment.reshape(1) for moment in sample.prior.moments())
        gaussian = GaussianMixture(torch.ones_like(variance), mean, variance)
        linear = VAMP(operator, gaussian, sample.noise_variance, depth=1, final_lmmse=True)
        return nmse_db(linear(sample.y), x)
    matrix, y, noise = sample.dense()
    if examples is not None:
        others = to_precision(check_finite("examples", examples), x).to(x.device)
        operator(others)  # Checks their length.
        others = others.reshape(-1, operator.columns)
        return nmse_db(baselines.best_linear(matrix, y, noise, others), x)
    for part in net.modules():
        if isinstance(part, VectorMixture) and part.length == operator.columns:
            return nmse_db(_wiener_estimate(part, to_double(matrix), to_double(y), noise), x)
    if len(x) < max(2 * operator.columns, _FOLDS):
        return None
    # Contiguous folds, since neighbouring signals may be overlapping windows.
    folds = x.tensor_split(_FOLDS)
    estimates = [
        baselines.best_linear(matrix, held_out, noise, torch.cat(folds[:k] + folds[k + 1 :]))
        for k, held_out in enumerate(y.tensor_split(_FOLDS))
    ]
    return nmse_db(torch.cat(estimates), x)


def _wiener_estimate(mixture: VectorMixture, matrix: Tensor, y: Tensor, noise: float) -> Tensor:
    """μ + C Aᴴ (A C Aᴴ + σ² I)⁻¹ (y − A μ), with the mean and covariance of the whole mixture."""
    weights, means = mixture.weights.value, mixture.means.value
    mean = matmul(weights, means)
    # C is the mean of the components' covariances plus the covariance of their means.
    between = (means - mean)[:, :, None] * matmul(means - mean, matrix.T).conj()[:, None]
    cross = (weights[:, None, None] * (mixture.covariances_times(matrix.mH) + between)).sum(0)
    gram = matmul(matrix, cross) + noise * torch.eye(len(matrix), device=y.device)
    gains = cross @ torch.linalg.pinv(gram, hermitian=True)
    return mean + matmul(y - matmul(mean, matrix.T), gains.T)


def baseline_db(sample: Sample, baseline: str | Network, net: Network, seed: int) -> list[float]:
    """Each layer's error for another network, or for a named baseline as deep as ``net``."""
    return [nmse_db(estimate, sample.x) for estimate in _estimates(sample, baseline, net, seed)]


def _estimates(
    sample: Sample, baseline: str | Network, net: Network, seed: int
) -> Iterator[Tensor]:
    operator, x, y, noise, prior = sample
    if isinstance(baseline, Network):
        return baseline.estimates(y, operator, sample.told(baseline))
    if baseline in ("ista", "fista"):
        kind, few = ISTA if baseline == "ista" else FISTA, slice(_TUNING_SIGNALS)
        penalty = baselines.best_penalty(kind, operator, net.depth, x[few], y[few])
        return kind(operator, penalty, net.depth).estimates(y)
    uncorrected = UncorrectedAMP(None, prior or net.denoiser, net.depth).to(x.device)
    if baseline == "no-onsager":
        return uncorrected.estimates(y, operator)
    if noise is None:
        raise InputError("Fresh matrices need the true noise_variance.")
    # Those matrices have unit columns, so the noise is scaled to keep the SNR.
    noise *= operator.columns / float(operator.energy(x))
    return baselines.fresh_matrix_estimates(uncorrected, x, operator.rows, noise, seed)


def check_baselines(names: Iterable[str | Network]) -> None:
    """Refuse a name that is not one of ``BASELINES``."""
    check_names("baselines", [name for name in names if not isinstance(name, Network)], BASELINES)
