"""Which prior suits a set of examples: a Gaussian, a scalar prior, a mixture or a CNN."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import abs2, matmul
from unrolled_vamp.denoisers.transformed import TransformedPrior
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.tasks.signals.learned import LearnedPrior, is_small
from unrolled_vamp.tasks.signals.neural import MIN_LENGTH, NeuralDenoiser
from unrolled_vamp.tasks.signals.own_module import StandardizedModule
from unrolled_vamp.tasks.signals.stationary import StationaryGaussian
from unrolled_vamp.tasks.signals.training.denoising import posterior_stage, untrained_cnn
from unrolled_vamp.tasks.signals.training.examples import Examples
from unrolled_vamp.tasks.signals.training.gaussians import (
    fit_gaussian,
    fit_mixture,
    mean_signal,
    stationary_bases,
)
from unrolled_vamp.training.data import Data
from unrolled_vamp.training.fitting import fit
from unrolled_vamp.training.recipes.recipe import FittedPart
from unrolled_vamp.training.scalar_priors import fit_prior, median
from unrolled_vamp.training.sections import build
from unrolled_vamp.training.sources import PairData, SignalData

# The CNN is judged after this share of its training. In experiments, full training usually
# multiplied the trial's gain in dB over the linear estimator by more than this factor.
_TRIAL_SHARE, _FULL_TRAINING_FACTOR = 0.2, 1.4


class Candidate(NamedTuple):
    """A prior, with its error in dB on signals that it was not fitted to."""

    name: str
    error: float
    prior: LearnedPrior


def choose_prior(
    examples: Examples,
    steps: int | None,
    device: str | torch.device | None,
    say: Callable[[str], None],
    tries_cnn: bool,
    module: nn.Module | None = None,
) -> tuple[Candidate, Candidate]:
    """Fit each kind of prior, and return the single Gaussian and the best candidate of all.

    A chosen CNN is returned untrained, since only a short trial of its training has been run. So
    is a copy of the user's own ``module``, which is chosen whenever it is given.
    """

    def candidate(name: str, model: Denoiser) -> Candidate:
        prior = examples.as_prior(model)
        error = examples.error(prior)
        say(f"{error:8.1f} dB  {name}")
        return Candidate(name, error, prior)

    x, held_out, margin = examples.signals, len(examples.held_out.x), examples.margin
    measure = "NMSE" if examples.has_matrix else "NMSE of denoising, over all noise levels"
    say(f"Trying models on {held_out} held-out signals ({measure}):")
    gaussian = fit_gaussian(examples)
    linear = best = candidate("linear estimator", gaussian)
    if module is not None:
        own = StandardizedModule(copy.deepcopy(module), gaussian, examples.shape)
        return linear, Candidate(type(module).__name__, math.nan, examples.as_prior(own))
    # An error 90 dB below the signals' variation leaves nothing for another model to gain.
    exact_db = 10 * math.log10(1e-9 * float(abs2(x - x.mean(0)).sum() / abs2(x).sum()))
    for name, model in _other_models(examples, gaussian) if linear.error > exact_db else ():
        if (other := candidate(name, model)).error < best.error - margin:
            best = other
    tries_cnn &= examples.has_matrix or examples.uneven_scales() is None
    if tries_cnn and best.error > exact_db and has_local_structure(x, examples.grid):
        untrained = untrained_cnn(gaussian, examples.seed, examples.grid)
        trial = examples.in_precision(copy.deepcopy(untrained))
        stage = posterior_stage(trial, steps, _TRIAL_SHARE)
        fit(trial, examples.rescaled(), stage, seed=examples.seed, device=device, progress=False)
        cnn = candidate("CNN", trial)
        gain = linear.error - cnn.error
        if gain > margin and _FULL_TRAINING_FACTOR * gain > linear.error - best.error:
            best = cnn._replace(prior=examples.as_prior(untrained))
    say(f"Chosen: {best.name}.")
    return linear, best


def _other_models(
    examples: Examples, gaussian: VectorMixture | StationaryGaussian
) -> Iterator[tuple[str, Denoiser]]:
    """Scalar priors for the entries and for their coefficients in two bases, and a mixture."""
    x = examples.signals
    mean, offset = mean_signal(x), median(x)
    if (mean == mean[0]).all() or (offset == offset[0]).all():
        yield "scalar prior", fit_prior(x)
    else:  # Each entry has a baseline of its own.
        yield "scalar prior", TransformedPrior(fit_prior(x - offset), offset)
    if not is_small(examples.shape):  # The remaining models hold N×N matrices.
        return
    for name, basis in stationary_bases(examples.grid, x.is_complex()).items():
        coefficients = matmul(x, basis.mH)
        offset = median(coefficients)
        prior = fit_prior(coefficients - offset)
        if len(prior.components().weights) > 1:  # One Gaussian is no better than the linear model.
            yield f"scalar prior in the {name} basis", TransformedPrior(prior, offset, basis)
    # A recording's events fall anywhere in a window, so its windows form no classes.
    if examples.reach is None and (mixture := fit_mixture(examples, gaussian)) is not None:
        yield f"mixture of {mixture.count} Gaussians", mixture


def has_local_structure(signals: Tensor, grid: tuple[int, ...]) -> bool:
    """Whether nearby entries, or their magnitudes, correlate. If not, a CNN has nothing to use."""
    centred = (signals - signals.mean(0)).unflatten(1, grid)
    # A correlation must exceed 0.03 by four standard errors, at one of the first four lags.
    threshold = 0.03 + 4 / centred.numel() ** 0.5
    return math.prod(grid[1:]) >= MIN_LENGTH and any(
        (field * field.roll(lag, axis).conj()).mean().abs() > threshold * abs2(field).mean()
        for field in (centred, centred.abs() - centred.abs().mean())
        for axis in range(2, centred.ndim)
        for lag in range(1, min(5, centred.shape[axis]))
    )


class FitGaussian(FittedPart):
    """``{fit: gaussian}`` in a recipe: one Gaussian, fitted to the recipe's signals."""

    kind = "gaussian"

    def __call__(self, model: dict[str, Any], data: Data) -> VectorMixture | StationaryGaussian:
        return fit_gaussian(_recipe_examples(model, data))


class FitNeural(FittedPart):
    """``{fit: neural}``: an untrained CNN on that Gaussian, to train by the loss ``posterior``."""

    kind = "neural"

    def __call__(self, model: dict[str, Any], data: Data) -> LearnedPrior:
        examples = _recipe_examples(model, data)
        return examples.as_prior(NeuralDenoiser(fit_gaussian(examples)))


def _recipe_examples(model: dict[str, Any], data: Data) -> Examples:
    """A recipe's training signals, without the validation signals that must stay unseen."""
    operator = None if model.get("operator") is None else as_operator(build(model["operator"]))
    if not isinstance(operator, Dense) or not isinstance(data, SignalData | PairData):
        raise InputError("{fit: ...} needs a dense operator, and example signals as the data.")
    x, (rows, _) = data.split_for(operator)
    if isinstance(data, SignalData):
        return Examples(operator, x[rows], data.noise_variance)
    return Examples(
        operator, x[rows], None, data._table("measurements", operator.output_shape)[rows]
    )
