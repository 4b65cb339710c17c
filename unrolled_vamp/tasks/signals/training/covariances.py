"""One Gaussian fitted to example signals, with its covariance shrunk as far as helps."""

from collections.abc import Iterator
from typing import Any

import scipy.fft
import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import abs2, matmul
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.tasks.signals.learned import LearnedPrior, levels_of
from unrolled_vamp.tasks.signals.neural import NeuralDenoiser
from unrolled_vamp.tasks.signals.training.examples import Examples
from unrolled_vamp.training.data import Data
from unrolled_vamp.training.recipes.recipe import FittedPart
from unrolled_vamp.training.sections import build
from unrolled_vamp.training.sources import PairData, SignalData

_SHRINKAGES = (1.0, 0.7, 0.4, 0.2, 0.05, 1e-2, 1e-3, 1e-5, 1e-8, 0.0)
_TIE_DB = 0.02


def mean_signal(signals: Tensor) -> Tensor:
    """The examples' mean, or one constant for all entries if its pattern could be chance."""
    mean = signals.mean(0)
    chance = min(0.5, 20 / len(signals)) * abs2(signals - mean).mean()
    return mean if abs2(mean - mean.mean()).mean() > chance else mean.mean().expand_as(mean)


def stationary_bases(signals: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Bases, as orthonormal rows, in which a stationary signal's coefficients hardly correlate."""
    identity = torch.eye(signals.shape[1], dtype=torch.float64)
    yield "cosine", torch.from_numpy(scipy.fft.idct(identity.numpy(), norm="ortho"))
    waves = torch.fft.ifft(identity, norm="ortho")
    # Hartley's sin + cos is the real form of the Fourier basis.
    yield "Fourier", waves if signals.is_complex() else waves.real + waves.imag


def fit_gaussian(examples: Examples) -> VectorMixture:
    """The Gaussian whose linear estimator does best on the held-out signals.

    Its covariance is the examples' own, moved towards a white or a stationary one. With few
    examples that is several dB better than the examples' covariance alone.
    """
    mean = mean_signal(examples.signals)
    centred, one = examples.signals - mean, torch.ones(1, dtype=torch.float64)
    sample, adjoint = centred.T @ centred.conj() / len(centred), examples.matrix.mH
    sample_cross, best = matmul(sample, adjoint), None
    for target in _targets(centred):
        target_cross = matmul(target, adjoint)
        for weight in _SHRINKAGES:
            cross = weight * target_cross + (1 - weight) * sample_cross
            error = examples.mixture_error(one, mean[None], cross[None])
            # Near-ties go to more shrinkage, which is safer on signals not yet seen.
            score = error - _TIE_DB * weight**0.25
            if best is None or score < best[0]:
                best = score, weight, target
    assert best is not None
    _, weight, target = best
    covariance = weight * target + (1 - weight) * sample
    return VectorMixture.from_covariances(one, mean[None], covariance[None], useful_rank(examples))


def useful_rank(examples: Examples) -> int:
    """How many eigenvectors to keep: M measurements say little about many more than M."""
    return max(512, 2 * len(examples.matrix)) if examples.has_matrix else 2048


def _targets(centred: Tensor) -> Iterator[Tensor]:
    yield abs2(centred).mean() * torch.eye(centred.shape[1], dtype=torch.float64)
    for _, basis in stationary_bases(centred):
        yield (basis.T * abs2(matmul(centred, basis.mH)).mean(0)) @ basis.conj()


class FitNeural(FittedPart):
    """``{fit: neural}``: an untrained neural prior on that Gaussian, for the loss ``posterior``."""

    kind = "neural"

    def __call__(self, model: dict[str, Any], data: Data) -> LearnedPrior:
        examples = _training_examples(model.get("operator"), data)
        neural = NeuralDenoiser(fit_gaussian(examples))
        return LearnedPrior(neural, examples.signals.shape[1], levels_of(examples.signals))


class FitGaussian(FittedPart):
    """``{fit: gaussian}``: the Gaussian of :func:`fit_gaussian`, for the recipe's signals."""

    kind = "gaussian"

    def __call__(self, model: dict[str, Any], data: Data) -> VectorMixture:
        return fit_gaussian(_training_examples(model.get("operator"), data))


def _training_examples(matrix: Any, data: Data) -> Examples:
    operator = None if matrix is None else as_operator(build(matrix))
    if not isinstance(operator, Dense) or not isinstance(data, SignalData | PairData):
        raise InputError("{fit: ...} needs a dense operator, and example signals as the data.")
    # Without the run's own validation signals, which must stay unseen.
    training = data._split(operator).training
    x = data._table("signals", operator.input_shape)[training]
    if isinstance(data, SignalData):
        return Examples(operator.matrix(), x, data.noise_variance)
    y = data._table("measurements", operator.output_shape)[training]
    return Examples(operator.matrix(), x, None, y)
