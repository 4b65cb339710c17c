"""A user's matrix and example signals, split for fitting and for judging."""

import functools
import math
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from unrolled_vamp.core.checks import check_finite, check_number
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import TensorLike, abs2, to_complex, to_double
from unrolled_vamp.evaluation.measured import nmse_db
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.convert import as_matrix
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.operators.matrices.real_dense import RealDense
from unrolled_vamp.operators.random.ensembles import IIDGaussian
from unrolled_vamp.priors.mixtures import Gaussian
from unrolled_vamp.tasks.signals.held import rotated_matrix
from unrolled_vamp.tasks.signals.posterior import MeasuredMixture
from unrolled_vamp.training.data import Batch, validation_batches
from unrolled_vamp.training.sources import PairData, SignalData, simulate
from unrolled_vamp.training.split import split_examples

MAX_LENGTH = 8192
_VALIDATION_ENTRIES = 2**18
_STOPPING_ENTRIES = 2**15
_MOST_ROWS = 256


class RescaledSignals(SignalData):
    """Example signals, each drawn with its deviation from their mean scaled by exp(spread · z).

    z is standard normal. This keeps a CNN from learning the examples' amplitudes by heart.
    """

    kind = "rescaled-signals"
    spread: NonNegativeFloat = 0.0

    @functools.cached_property
    def _means(self) -> dict[tuple[int, ...], Tensor]:
        return {}

    def draw(self, network: Network, count: int, generator: torch.Generator) -> Batch:
        x, operator = super().draw(network, count, generator).x, network.operator_for(None)
        if (shape := operator.input_shape) not in self._means:
            training = self._split(operator).training
            self._means[shape] = self._table("signals", shape)[training].mean(0)
        mean = self._means[shape].to(x.dtype)
        gains = (self.spread * torch.randn(count, *(1,) * len(shape), generator=generator)).exp()
        return simulate(network, mean + gains * (x - mean), self.noise_variance, generator)


class Examples:
    """Signals to fit to, in double precision, and measured held-out ones to judge fits by.

    With no matrix, a Gaussian one of N/3 rows at 40 dB stands in, to shrink covariances by.
    """

    def __init__(
        self,
        matrix: Any,
        signals: TensorLike,
        noise_variance: float | None,
        measurements: TensorLike | None = None,
        seed: int = 0,
    ) -> None:
        self.has_matrix = matrix is not None
        if self.has_matrix:
            matrix = as_matrix(matrix).cpu()
        x = _check_signals(signals, matrix.shape[1] if self.has_matrix else None)
        if not self.has_matrix:
            rows = min(max(x.shape[1] // 3, 1), _MOST_ROWS)
            matrix = IIDGaussian(rows, x.shape[1], is_complex=x.is_complex()).sample(seed)
            noise_variance = 1e-4 * float(abs2(x - x.mean(0)).sum(1).mean()) / rows
        self.operator = (RealDense if matrix.is_complex() and not x.is_complex() else Dense)(matrix)
        self.matrix, self.seed = rotated_matrix(self.operator), seed
        fraction = min(0.2, max(0.1, 30 / len(x)))
        training = split_examples(x, fraction).training
        self.signals = x[training]
        deviations = abs2(self.signals - self.signals.mean(0)).mean(1).sqrt()
        if not deviations.max() > 1e-12 * x.abs().max():
            raise InputError(
                f"The {len(self.signals)} example signals that training uses are all the same. "
                "Give examples that differ."
            )
        # float32 would lose a small variation on a large mean, and the squares of extreme units.
        size, gain = float(deviations.mean()), float(self.operator.singular_values.value[0])
        self.needs_double = size < 1e-4 * float(x.abs().mean()) or not all(
            1e-9 < unit < 1e9 for unit in (size, size * gain)
        )
        split: dict[str, Any] = {
            "validation_fraction": fraction,
            "validation_size": min(2000, _VALIDATION_ENTRIES // x.shape[1]),
        }
        # As in a kernel estimate of the amplitudes' density: none if they are all alike.
        spread = round(min(0.3, float(deviations[deviations > 0].log().std()) / 2), 2)
        self.plain = RescaledSignals(signals=x, noise_variance=0.0, spread=spread, **split)
        # Once the model is chosen, fewer signals suffice to say when its training should stop.
        few = min(fraction, max(0.02, round(_STOPPING_ENTRIES / x.numel(), 3)))
        fewer: dict[str, Any] = split | {"validation_fraction": few}
        self.final = RescaledSignals(signals=x, noise_variance=0.0, spread=spread, **fewer)
        self.data: SignalData | PairData
        if measurements is None:
            self.noise_variance = check_number("noise_variance", noise_variance, low=0)
            self.data = RescaledSignals(
                signals=x, noise_variance=self.noise_variance, spread=spread, **split
            )
        else:
            y = self._check_pairs(x, measurements)
            if noise_variance is None:
                residuals = y[training] - self.operator(self.signals)
                noise_variance = float(f"{abs2(residuals).mean():.3g}")
            self.noise_variance = check_number("noise_variance", noise_variance, low=0)
            self.data = PairData(signals=x, measurements=y, **split)
        stand_in = self.in_precision(
            VAMP(self.operator, Gaussian(), self.noise_variance, 1, balance=False)
        )
        self.held_out = validation_batches(stand_in, self.data, seed)[0]
        self._measurement = stand_in.make_problem(self.held_out.y)

    def _check_pairs(self, x: Tensor, measurements: TensorLike) -> Tensor:
        y = self.operator.check_measurements(check_finite("measurements", measurements))
        y = to_double(y.detach().cpu()).reshape(-1, self.operator.rows)
        if len(y) != len(x):
            raise InputError(
                f"There are {len(x)} signals but {len(y)} measurements. They must come in pairs."
            )
        if x.is_complex() or self.operator.is_complex:
            return to_complex(y)
        if y.is_complex():
            raise InputError("The measurements are complex, but the matrix and signals are real.")
        return y

    def in_precision(self, network: Network) -> Network:
        """The network, converted to float64 if these signals need it."""
        return network.double() if self.needs_double else network

    @torch.no_grad()
    def errors(self, network: Network) -> list[float]:
        """Each layer's NMSE on the held-out signals, in dB. Failure is infinite."""
        x, y = (field.to(network.operator_for(None).device) for field in self.held_out[:2])
        errors = [nmse_db(estimate, x) for estimate in network.estimates(y)]
        return [error if math.isfinite(error) else math.inf for error in errors]

    def mixture_error(self, weights: Tensor, means: Tensor, crosses: Tensor) -> float:
        """The same for a mixture's posterior mean, given Cₖ Aᴴ, with no N×N matrix formed."""
        posterior = MeasuredMixture(self.matrix, weights, means, crosses)
        estimate, _ = posterior(self._measurement.prepared, self._measurement.noise_variance)
        error = nmse_db(estimate, self.held_out.x)
        return error if math.isfinite(error) else math.inf


def _check_signals(signals: TensorLike, length: int | None) -> Tensor:
    x = to_double(check_finite("signals", signals).detach().cpu())
    if length is None:
        if x.ndim != 2 or x.shape[1] < 2:
            raise InputError(
                f"The examples have shape {tuple(x.shape)}, but they must be (count, N): several "
                "signals of 2 entries or more, one in each row. Cut a long recording into windows."
            )
        length = x.shape[1]
    if x.ndim == 0 or x.shape[-1] != length:
        raise InputError(
            f"signals has shape {tuple(x.shape)}, but the matrix has {length} columns, so it must "
            f"be (count, {length}). If each example is a column, transpose it."
        )
    x = x.reshape(-1, length)
    if len(x) < 3:
        raise InputError(
            f"Choosing a model needs at least 3 example signals, not {len(x)}. With none, "
            "`reconstruct --matrix` recovers sparse signals untrained."
        )
    if length > MAX_LENGTH:
        raise InputError(
            f"Signals of {length:,} entries are over the limit of {MAX_LENGTH:,} for choosing a "
            "model. Measure shorter windows, or name the model in a recipe."
        )
    return x
