"""The result of state evolution: errors, other losses, and covariances across layers."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message, Weighted
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.theory.evolution.covariances import innovation_variances, stopping_depth
from unrolled_vamp.theory.evolution.driver import Evolution
from unrolled_vamp.theory.evolution.signals import prior_samples

Loss = Callable[[Tensor, Tensor], Tensor]
"""A loss φ(x̂, x) that returns one value for each entry."""


def squared_loss(estimate: Tensor, x: Tensor) -> Tensor:
    """|x̂ − x|²."""
    return abs2(estimate - x)


def apply_loss(loss: Loss, estimate: Tensor, x: Tensor) -> Tensor:
    """A user's loss at each entry, in double precision, after a check of what it returns."""
    values = loss(estimate, x)
    if not isinstance(values, Tensor) or values.shape != x.shape or values.is_complex():
        found = (values.dtype, tuple(values.shape)) if isinstance(values, Tensor) else type(values)
        raise InputError(
            f"The loss must return one real value for each entry, shaped {tuple(x.shape)}, but it "
            f"returned {found}. Leave out any sum or mean."
        )
    return values.double()


class Prediction:
    """Each layer's error for large N. Tensors are float64, and shaped (depth,) unless stated.

    Attributes:
        mse: E|x̂ − x|² per entry.
        nmse: the MSE over E|x|².
        signal_mse: (depth, count), the MSE of each given signal; one column for a prior.
        true_variances: τ, the variance of r − x at the denoiser's input.
        assumed_variances: t, the variance that the denoiser assumes.
        divergences: the denoiser's α.
        method: "state evolution", or "simulation" for a network that returns the exact posterior
            mean, and so has no iteration for state evolution to follow. Such a network runs no
            denoiser, so the statistics of the denoiser and of its input are NaN.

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
        runs: list[Evolution],
        rerun: Callable[[], Evolution] | None = None,
        sources: Sequence[nn.Module] = (),
        method: str = "state evolution",
    ) -> None:
        """Average the ``runs``, each of which covers some of the signals.

        If they lack the covariances across layers, ``rerun`` computes those on demand. ``sources``
        are the modules whose weights must not have changed by then.
        """
        self.method, self._runs, self._rerun = method, runs, rerun
        self._sources = nn.ModuleList(sources)
        self._weights = [weight.detach().clone() for weight in self._sources.parameters()]
        self.signal_mse = torch.cat([run.mse for run in runs], 1)
        self.mse = self.signal_mse.mean(1)
        self.nmse = self.mse / torch.cat([run.signals.power.flatten() for run in runs]).mean()
        self.true_variances = _mean([run.true_variances for run in runs])
        self.assumed_variances = _mean([run.assumed_variances for run in runs])
        self.divergences = _mean([run.divergences for run in runs])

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
        return self._covariance(0)

    @cached_property
    def input_covariance(self) -> Tensor:
        """(depth, depth): the covariance of the Gaussians r − x at the denoisers' inputs."""
        return self._covariance(1)

    @cached_property
    def linear_covariance(self) -> Tensor:
        """(depth, depth): the covariance of the errors at the linear stages' inputs, r₂ − x."""
        return self._covariance(2)

    @property
    def innovations(self) -> Tensor:
        """ρₖ, the variance of a layer's r − x given those of all earlier layers."""
        return innovation_variances(self.input_covariance)

    def stopping_depth(self, tolerance: float) -> int | None:
        """The first layer at which τ or ρ, of either stage's input, is below ``tolerance``."""
        return stopping_depth(self.input_covariance, self.linear_covariance, tolerance=tolerance)

    def __repr__(self) -> str:
        errors = ", ".join(f"{x:.2f}" for x in self.nmse_db.tolist())
        return f"Prediction(nmse_db=[{errors}]{', by simulation' * (self.method == 'simulation')})"

    @cached_property
    def _joint(self) -> list[Evolution]:
        """Runs that hold the joint law of all layers' errors. They are costly, and so made late."""
        if self._rerun is None or self._runs[0].covariances is not None:
            return self._runs
        self._check_unchanged()
        return [self._rerun()]

    def _check_unchanged(self) -> None:
        if not all(map(torch.equal, self._weights, self._sources.parameters())):
            raise InputError("The weights have changed since this prediction. Make a new one.")

    def _covariance(self, which: int) -> Tensor:
        matrices = [run.covariances[which] for run in self._joint if run.covariances is not None]
        mean = torch.cat(matrices).mean(0)
        return (mean + mean.T) / 2

    def _expectation(self, loss: Loss, layer: int) -> Tensor:
        run = self._runs[0]
        prior, denoiser = run.signals.prior, run.denoisers[layer]
        # Where x̂ is a known function of x + N(0, τ), fresh samples can also reach rare errors.
        if prior is not None and denoiser is not None:
            self._check_unchanged()
            x, z, weights = prior_samples(prior, run.signals.x.is_complex(), widened=True)
            r = x + run.true_variances[layer].sqrt() * z
            noisy = Message(r, run.assumed_variances[layer], Weighted(weights))
            return noisy.groups.mean(apply_loss(loss, denoiser(noisy).value, x))[0]
        means = []
        for run in self._joint:
            values = apply_loss(loss, run.signals.x + run.errors[layer], run.signals.x)
            means.append(run.signals.groups.mean(values).reshape(1, -1))
        return _mean(means)[0]


def _mean(columns: list[Tensor]) -> Tensor:
    """The mean over all signals of a statistic that each run gives as (depth, count)."""
    return torch.cat(columns, 1).mean(1)
