"""What state evolution predicts."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.theory.evolution.innovations import innovation_variances, stopping_depth
from unrolled_vamp.theory.evolution.quadrature import WeightedNodes
from unrolled_vamp.theory.evolution.signals import Correlated, Integrated, Signals, prior_samples
from unrolled_vamp.theory.evolution.steps import LayerLaw

Loss = Callable[[Tensor, Tensor], Tensor]
"""φ(x̂, x), entry by entry."""


def squared_loss(estimate: Tensor, x: Tensor) -> Tensor:
    """|x̂ − x|²."""
    return abs2(estimate - x)


def apply_loss(loss: Loss, estimate: Tensor, x: Tensor) -> Tensor:
    """A user's loss at each entry, checked."""
    values = loss(estimate, x)
    if not isinstance(values, Tensor) or values.shape != x.shape or values.is_complex():
        found = (values.dtype, tuple(values.shape)) if isinstance(values, Tensor) else type(values)
        raise InputError(
            f"The loss must return one real value for each entry, shaped {tuple(x.shape)}, but it "
            f"returned {found}. Leave out any sum or mean."
        )
    return values.double()


class Run(NamedTuple):
    """The layers' laws for a prior, or for some of the given signals."""

    signals: Signals
    laws: list[LayerLaw]

    def per_signal(self, statistics: Sequence[Tensor] | Tensor) -> Tensor:
        """(len(statistics), signals), from statistics that are shaped as variances."""
        rows = torch.stack([value.double().expand_as(self.signals.power) for value in statistics])
        return rows.flatten(1)[:, : self.signals.count]


class Prediction:
    """Each layer's error for large N. Tensors are float64, and shaped (depth,) unless stated.

    Attributes:
        mse: E|x̂ − x|² per entry.
        nmse: the MSE over E|x|².
        signal_mse: (depth, count), the MSE of each given signal; one column for a prior.
        true_variances: τ, the variance of r − x at the denoiser's input.
        assumed_variances: t, the variance that the denoiser is told.
        divergences: the denoiser's α.

    >>> from unrolled_vamp import VAMP, BernoulliGaussian, IIDGaussian, state_evolution
    >>> prior = BernoulliGaussian(density=0.1)
    >>> prediction = state_evolution(VAMP(IIDGaussian(250, 500), prior, 2e-5, depth=12), prior)
    >>> round(float(prediction.expectation(lambda estimate, x: (estimate - x).abs())[0]), 2)
    0.05
    >>> prediction.error_covariance.shape, prediction.stopping_depth(tolerance=1e-4)
    (torch.Size([12, 12]), 6)
    """

    def __init__(
        self,
        runs: list[Run],
        rerun: Callable[[], Run] | None = None,
        sources: Sequence[nn.Module] = (),
    ) -> None:
        self._runs, self._rerun, self._sources = runs, rerun, sources
        self._weights = self._current_weights()
        self.signal_mse = self._gather(lambda law: law.mse)
        self.mse = self.signal_mse.mean(1)
        self.nmse = self.mse / _mean([run.per_signal([run.signals.power]) for run in runs])
        self.true_variances = self._gather(lambda law: law.denoiser_row[-1]).mean(1)
        self.assumed_variances = self._gather(lambda law: law.assumed).mean(1)
        self.divergences = self._gather(lambda law: law.divergence).mean(1)

    @property
    def nmse_db(self) -> Tensor:
        """The NMSE in decibels."""
        return 10 * self.nmse.log10()

    def expectation(self, loss: Loss) -> Tensor:
        """E φ(x̂, x) for any ``loss`` φ that acts entry by entry."""
        return torch.stack([self._expectation(loss, layer) for layer in range(len(self.mse))])

    @cached_property
    def error_covariance(self) -> Tensor:
        """(depth, depth): E[(x̂ⱼ − x)(x̂ₖ − x)]."""
        return self._covariance(
            lambda run, k: [
                run.signals.inner(j.errors, run.laws[k].errors) for j in run.laws[: k + 1]
            ]
        )

    @cached_property
    def input_covariance(self) -> Tensor:
        """(depth, depth): the covariance of the Gaussians r − x that the denoisers meet."""
        return self._covariance(lambda run, k: run.laws[k].denoiser_row)

    @cached_property
    def linear_covariance(self) -> Tensor:
        """(depth, depth): that of the errors which enter the linear steps, r₂ − x in VAMP."""
        return self._covariance(lambda run, k: run.laws[k].linear_row)

    @property
    def innovations(self) -> Tensor:
        """ρₖ, the variance of a layer's r − x given those of all earlier layers."""
        return innovation_variances(self.input_covariance)

    def stopping_depth(self, tolerance: float) -> int | None:
        """The first layer at which either side's τ or ρ is below ``tolerance``, if any."""
        return stopping_depth(self.input_covariance, self.linear_covariance, tolerance=tolerance)

    def __repr__(self) -> str:
        return f"Prediction(nmse_db=[{', '.join(f'{x:.2f}' for x in self.nmse_db.tolist())}])"

    @cached_property
    def _joint(self) -> list[Run]:
        """Runs that know how the layers' errors are correlated, made only when needed."""
        if self._rerun is None or self._runs[0].signals.memory is None:
            return self._runs
        self._check_unchanged()
        return [self._rerun()]

    def _current_weights(self) -> list[Tensor]:
        return [
            weight.detach().clone() for module in self._sources for weight in module.parameters()
        ]

    def _check_unchanged(self) -> None:
        if not all(map(torch.equal, self._weights, self._current_weights())):
            raise InputError("The weights have changed since this prediction. Make a new one.")

    def _gather(self, field: Callable[[LayerLaw], Tensor]) -> Tensor:
        return torch.cat([run.per_signal([*map(field, run.laws)]) for run in self._runs], 1)

    def _covariance(self, row: Callable[[Run, int], Sequence[Tensor] | Tensor]) -> Tensor:
        lower = nn.utils.rnn.pad_sequence(
            [
                _mean([run.per_signal(row(run, k)) for run in self._joint])
                for k in range(len(self.mse))
            ]
        )
        return lower + lower.triu(1).T

    def _expectation(self, loss: Loss, layer: int) -> Tensor:
        signals, law = self._runs[0].signals, self._runs[0].laws[layer]
        exact = signals.exact if isinstance(signals, Correlated) else signals
        if isinstance(exact, Integrated) and law.denoiser is not None:
            self._check_unchanged()
            x, z, weights = prior_samples(exact.prior, exact.is_complex, widened=True)
            noisy = Message(
                x + law.denoiser_row[-1].sqrt() * z, law.assumed, WeightedNodes(weights)
            )
            return noisy.groups.mean(apply_loss(loss, law.denoiser(noisy).value, x))[0]
        means = []
        for run in self._joint:
            x = run.signals.x
            values = apply_loss(loss, x + run.laws[layer].errors, x)
            means.append(run.per_signal([run.signals.groups.mean(values)]))
        return _mean(means)[0]


def _mean(columns: list[Tensor]) -> Tensor:
    return torch.cat(columns, 1).mean(1)
