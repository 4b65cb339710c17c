"""The results of a concentration study: rates, tails and the size that a tolerance needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_positive
from unrolled_vamp.core.errors import InputError, OutsideTheory

_RESAMPLES = 200  # A bootstrap standard error from this many is itself accurate to about 5%.


class Fitted(NamedTuple):
    """An empirical figure for each layer, with its bootstrap standard error."""

    value: Tensor
    error: Tensor


class TailConstants(NamedTuple):
    """Empirical C and c in P(|deviation| ≥ ε) ≈ C exp(−c N ε²): a fit, not a proven bound."""

    prefactor: Fitted
    rate: Fitted


@dataclass(frozen=True)
class Concentration:
    """The losses of independent runs at several sizes, beside their prediction."""

    sizes: tuple[int, ...]
    predicted: Tensor
    """The loss that state evolution predicts, shaped (depth,)."""
    losses: Tensor
    """Each run's mean loss, shaped (sizes, trials, depth)."""

    @property
    def deviations(self) -> Tensor:
        """(sizes, trials, depth): each run's distance from the prediction."""
        return (self.losses - self.predicted).abs()

    @cached_property
    def slope(self) -> Fitted:
        """The slope of log(mean deviation) in log N. The theorem's rate is −½."""
        log_sizes = torch.tensor(self.sizes, dtype=torch.float64).log()[:, None]
        return self._bootstrap(lambda deviations: _line(log_sizes, deviations.mean(1).log())[1])

    @cached_property
    def constants(self) -> TailConstants:
        """The least-squares line through log P against N ε², over all sizes together."""

        def fit(deviations: Tensor) -> Tensor:
            scaled, probability = _survival(self._scaled(deviations).flatten(0, 1))
            # The fit uses the outer half of the runs, without the last few, which are too noisy.
            tail = (probability <= 0.5) & (probability >= 5 / len(probability))
            intercept, slope = _line(scaled[tail], probability[tail, None].log())
            return torch.stack([intercept.exp(), -slope])

        return TailConstants(*map(Fitted, *self._bootstrap(fit)))

    def tail(self, size: int) -> tuple[Tensor, Tensor]:
        """N ε², (trials, depth), and the share of runs at least that far out, (trials,)."""
        if size not in self.sizes:
            raise InputError(f"The study ran at the sizes {self.sizes}, not at {size}.")
        return _survival(self._scaled(self.deviations)[self.sizes.index(size)])

    def size_for(
        self, tolerance: float, probability: float = 0.95, *, relative: bool = False
    ) -> Tensor:
        """(depth,): the N at which a run is within ``tolerance`` with this ``probability``.

        It is the quantile of N ε² over the study's runs, divided by tolerance². With
        ``relative``, the tolerance is a share of the predicted loss. Tails grow heavier as N
        falls, so the answer is never below the smallest size that was studied.
        """
        tolerance = check_positive("tolerance", tolerance)
        scaled = self._scaled(self.deviations).flatten(0, 1)
        check_probability(probability, len(scaled))
        # The extrapolation assumes the slope −½, and would hide a bias that no size removes. The
        # limit of −0.35 leaves room for small sizes, and was chosen by experiment.
        stalled = ~(self.slope.value - 2 * self.slope.error < -0.35) & scaled.ne(0).any(0)
        if stalled.any():
            layer = int(stalled.nonzero()[0])
            raise OutsideTheory(
                f"At layer {layer + 1} the deviation falls with slope "
                f"{self.slope.value[layer]:.2f}, not −0.5, so no size can be promised. "
                "Study larger sizes or fewer layers."
            )
        width = tolerance * self.predicted.abs() if relative else tolerance
        return (scaled.quantile(probability, dim=0) / width**2).ceil().clamp(min=min(self.sizes))

    def _scaled(self, deviations: Tensor) -> Tensor:
        """N ε², whose distribution does not depend on N once N is large."""
        return torch.tensor(self.sizes)[:, None, None] * deviations.square()

    def _bootstrap(self, statistic: Callable[[Tensor], Tensor]) -> Fitted:
        deviations = self.deviations
        sizes, trials, _ = deviations.shape
        picks = torch.from_numpy(
            np.random.default_rng(0).integers(trials, size=(_RESAMPLES, sizes, trials, 1))
        )
        resampled = [statistic(deviations.take_along_dim(pick, dim=1)) for pick in picks]
        return Fitted(statistic(deviations), torch.stack(resampled).std(0))


def check_probability(probability: float, runs: int) -> None:
    """Refuse a probability unless at least two of the runs are expected to fall outside it."""
    if not 0 < probability < 1:
        raise InputError(f"probability must lie between 0 and 1, but it is {probability}.")
    needed = math.ceil(round(2 / (1 - probability), 6))
    if runs < needed:
        raise InputError(
            f"A probability of {probability} needs at least {needed} runs, but there are {runs}. "
            "Raise trials."
        )


def _survival(values: Tensor) -> tuple[Tensor, Tensor]:
    """The values sorted along the first axis, and the share that is at least as large as each."""
    return values.sort(0).values, torch.arange(len(values), 0, -1).to(values) / len(values)


def _line(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The least-squares intercept and slope along the first axis."""
    centred = x - x.mean(0)
    slope = (centred * y).sum(0) / centred.square().sum(0)
    return y.mean(0) - slope * x.mean(0), slope
