"""A user's matrix and example signals, split into those that fit a model and those that test it."""

import math
from typing import Any, TypeVar

import torch
from pydantic import NonNegativeFloat, PrivateAttr
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_finite, check_number
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import TensorLike, abs2, decibels, to_complex, to_double
from unrolled_vamp.evaluation.measured import nmse_db
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.convert import as_matrix
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.operators.matrices.real_dense import RealDense
from unrolled_vamp.operators.random.ensembles import IIDGaussian
from unrolled_vamp.priors.mixtures import Gaussian
from unrolled_vamp.tasks.signals.learned import LearnedPrior, is_small
from unrolled_vamp.tasks.signals.levels import levels_of
from unrolled_vamp.tasks.signals.posterior import MeasuredMixture
from unrolled_vamp.tasks.signals.training.denoising import PosteriorLoss
from unrolled_vamp.training.data import Batch, Data, validation_batches
from unrolled_vamp.training.sections import Array
from unrolled_vamp.training.sources import PairData, SignalData, simulate
from unrolled_vamp.training.split import split_examples

Module = TypeVar("Module", bound=nn.Module)

# Two errors that differ by less than this count as equal, and the simpler model wins.
TIE_DB = 0.1
# The most eigenvectors that are kept of a covariance, which bounds the cost.
MAX_RANK = 2048
# A CNN is trained under noise that is equal in all channels. It never learns a channel that is this
# many times smaller than another, and under a mask it then ends behind the linear estimator.
_CHANNEL_RANGE = 10
# The held-out entries that choose a model, and the fewer that say when its training should stop.
_CHOOSING_ENTRIES, _STOPPING_ENTRIES = 2**18, 2**15


class RescaledSignals(SignalData):
    """Example signals, each drawn with its deviation from their mean scaled by exp(spread · z).

    z is standard normal. This keeps a CNN from learning the examples' amplitudes by heart.
    """

    kind = "rescaled-signals"
    spread: NonNegativeFloat = 0.0
    _mean: Tensor | None = PrivateAttr(None)

    def draw(self, network: nn.Module, count: int, generator: torch.Generator) -> Batch:
        if self._mean is None:
            signals, split = self.split(network)
            self._mean = signals[split.training].mean(0)
        x = super().draw(network, count, generator).x
        mean = self._mean.to(x.dtype)
        gains = (self.spread * torch.randn(count, *(1,) * mean.ndim, generator=generator)).exp()
        return simulate(network, mean + gains * (x - mean), self.noise_variance, generator)


class HeldOutSignals(Data):
    """One fixed batch, in its own precision, to validate a prior that needs no training."""

    signals: Array

    def draw(self, network: nn.Module, count: int, generator: torch.Generator) -> Batch:
        return Batch(self.signals, self.signals)


class Examples:
    """Example signals and the problem under which models of them are judged.

    Without a matrix, priors are judged as denoisers. Choosing a covariance's shrinkage still needs
    a matrix, so a Gaussian one of N/3 rows (at most 256) with noise at −40 dB stands in.

    Attributes:
        signals: the signals that models are fitted to, (count, N), in double precision.
        shape: the shape of one signal, whose first axis holds ``channels`` if there are any.
        grid: that shape as (channels, *lengths), where a signal without channels has one.
        reach: for windows in the order of time, how many rows apart they may overlap.
        held_out: the other signals, with their measurements.
        margin: the gain in dB on those that makes a model better than a simpler one.
        data: all the signals, as the data that trains a network for the matrix.
        matrix: diag(s) Vᴴ, which maps x to the rotated measurements Uᴴy.
    """

    def __init__(
        self,
        matrix: Any,
        signals: TensorLike,
        noise_variance: float | None,
        measurements: TensorLike | None = None,
        seed: int = 0,
        channels: bool = False,
        reach: int | None = None,
    ) -> None:
        self.has_matrix, self.seed = matrix is not None, seed
        matrix = as_matrix(matrix).cpu() if self.has_matrix else None
        x = _check_signals(signals, matrix, channels)
        self.shape, self.channels, self.reach = tuple(x.shape[1:]), channels, reach
        self.grid = self.shape if channels else (1, *self.shape)
        self._all = x = x.flatten(1)
        if matrix is None:
            rows = min(max(x.shape[1] // 3, 1), 256) if is_small(self.shape) else 1
            matrix = IIDGaussian(rows, x.shape[1], is_complex=x.is_complex()).sample(seed)
            noise_variance = 1e-4 * float(abs2(x - x.mean(0)).sum(1).mean()) / rows
        self.operator = (RealDense if matrix.is_complex() and not x.is_complex() else Dense)(matrix)
        singular_values = self.operator.singular_values.value
        self.matrix = to_double(singular_values[:, None] * self.operator.right.value)
        # A tenth is held out, or up to a fifth where that is needed to reach 30 signals.
        self._split: dict[str, Any] = {
            "validation_fraction": min(0.2, max(0.1, 30 / len(x))),
            "validation_size": min(2000, max(2, _CHOOSING_ENTRIES // x.shape[1])),
            "reach": reach,
        }
        training = split_examples(x, self._split["validation_fraction"], reach).training
        self.signals = x[training]
        deviations = abs2(self.signals - self.signals.mean(0)).mean(1).sqrt()
        if not deviations.max() > 1e-12 * x.abs().max():
            raise InputError(
                f"The {len(self.signals)} example signals that training uses are all the same. "
                "Give examples that differ."
            )
        # float32 would lose a small variation on a large mean, and the squares of extreme units.
        size = float(deviations.mean())
        self._needs_double = size < 1e-4 * float(x.abs().mean()) or not all(
            1e-9 < unit < 1e9 for unit in (size, size * float(singular_values[0]))
        )
        # The rescaling is the bandwidth of a kernel estimate of the amplitudes' density: half their
        # own spread, and so none if they are all alike.
        self._spread = round(min(0.3, float(deviations[deviations > 0].log().std()) / 2), 2)
        y = None if measurements is None else self._check_pairs(measurements)
        if y is not None and noise_variance is None:
            noise_variance = float(f"{abs2(y[training] - self.operator(self.signals)).mean():.3g}")
        self.noise_variance = check_number("noise_variance", noise_variance, low=0)
        self.data = (
            self.rescaled(self.noise_variance)
            if y is None
            else PairData(signals=x, measurements=y, **self._split)
        )
        # Any network for this matrix would measure the held-out signals in the same way.
        network = VAMP(self.operator, Gaussian(), self.noise_variance, 1, balance=False)
        self.held_out = validation_batches(self.in_precision(network), self.data, seed)[0]
        self._problem = network.make_problem(self.held_out.y)
        # A smaller gain may be chance, the more so the fewer signals show it. Errors of recovery
        # vary more from signal to signal than errors of denoising do.
        self.margin = TIE_DB + (3 if self.has_matrix else 1) / len(self.held_out.x)

    def _check_pairs(self, measurements: TensorLike) -> Tensor:
        y = self.operator.check_measurements(check_finite("measurements", measurements))
        x, y = self._all, to_double(y.detach().cpu()).reshape(-1, self.operator.rows)
        if len(y) != len(x):
            raise InputError(
                f"There are {len(x)} signals but {len(y)} measurements. They must come in pairs."
            )
        is_complex = x.is_complex() or self.operator.is_complex
        if y.is_complex() and not is_complex:
            raise InputError("The measurements are complex, but the matrix and signals are real.")
        return to_complex(y) if is_complex else y

    def uneven_scales(self) -> Tensor | None:
        """Each channel's deviation, if they are too unlike for one CNN to serve them all."""
        scales = self.signals.unflatten(1, self.grid).transpose(0, 1).flatten(1).std(1)
        scales = scales.where(scales > 0, scales.max())
        return scales if scales.max() > _CHANNEL_RANGE * scales.min() else None

    def rescaled(self, noise_variance: float = 0.0, **split: Any) -> RescaledSignals:
        """All the signals as training data, by default with the same ones held out."""
        return RescaledSignals(
            signals=self._all,
            noise_variance=noise_variance,
            spread=self._spread,
            **self._split | split,
        )

    def for_denoiser(self, trains: bool) -> Data:
        """The data for the final run of a prior that has no matrix."""
        if not trains:
            return HeldOutSignals(signals=self.held_out.x)
        few = max(0.02, round(_STOPPING_ENTRIES / self._all.numel(), 3))
        return self.rescaled(validation_fraction=min(few, self._split["validation_fraction"]))

    def as_prior(self, model: Denoiser) -> LearnedPrior:
        """The learned prior that holds this model of the signals."""
        return LearnedPrior(
            model, self.signals.shape[1], levels_of(self.signals), self.shape, self.channels
        )

    def in_precision(self, module: Module) -> Module:
        """The module, converted in place to float64 if these signals need it."""
        return module.double() if self._needs_double else module

    def error_db(self, estimate: Tensor) -> float:
        """The NMSE of estimates of the held-out signals, in dB. A failure counts as infinite."""
        error = nmse_db(estimate, self.held_out.x)
        return error if math.isfinite(error) else math.inf

    @torch.no_grad()
    def errors(self, network: VAMP) -> list[float]:
        """Each layer's NMSE on the held-out signals, in dB."""
        return [self.error_db(x) for x in self.in_precision(network).estimates(self.held_out.y)]

    @torch.no_grad()
    def error(self, prior: LearnedPrior) -> float:
        """A prior's held-out error in dB: that of VAMP under the matrix, or else of denoising."""
        if self.has_matrix:
            return self.errors(VAMP(self.operator, prior, self.noise_variance))[-1]
        with torch.random.fork_rng(devices=[]):  # Every prior meets the same noise.
            torch.default_generator.manual_seed(self.seed)
            error = decibels(
                PosteriorLoss(channels=self.grid[0]).errors(prior, self.held_out, None)
            )
        return float(error.nan_to_num(math.inf, math.inf))

    def mixture_error(self, weights: Tensor, means: Tensor, crosses: Tensor) -> float:
        """The held-out error of a mixture's posterior mean. It needs only each Cₖ Aᴴ, not Cₖ."""
        posterior = MeasuredMixture(self.matrix, weights, means, crosses)
        return self.error_db(posterior(self._problem.prepared, self._problem.noise_variance)[0])


def _check_signals(signals: TensorLike, matrix: Tensor | None, channels: bool) -> Tensor:
    """The examples as a (count, *shape) tensor in double precision."""
    x = to_double(check_finite("signals", signals).detach().cpu())
    if matrix is not None and x.shape[1:].numel() != (length := matrix.shape[1]):
        if x.shape[-1:] != (length,):
            raise InputError(
                f"signals has shape {tuple(x.shape)}, but the matrix has {length} columns, so it "
                f"must be (count, {length}). If each example is a column, transpose it."
            )
        x = x.reshape(-1, length)
    if x.ndim - channels not in (2, 3, 4) or x.shape[1:].numel() < 2:
        raise InputError(
            f"The examples have shape {tuple(x.shape)}, but they must be "
            f"(count, {'channels, ' * channels}*lengths), with one to three lengths and 2 entries "
            "or more. For an axis of channels give channels=True (--channels). To cut a recording "
            "into windows, give recording= and window= (--window)."
        )
    if len(x) < 3:
        raise InputError(
            f"Choosing a model needs at least 3 example signals, not {len(x)}. If they are the "
            "channels of a recording, give recording= and window= (--window). With no examples, "
            "`reconstruct --matrix` recovers sparse signals untrained."
        )
    return x
