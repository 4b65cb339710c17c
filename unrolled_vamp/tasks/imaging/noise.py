"""The noise level, found from y as the layers run."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.base import State
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.tasks.imaging.perceptron import Perceptron
from unrolled_vamp.tasks.imaging.profile import MORE_TRAITS, TRAITS, band_energies

_HARMLESS = 0.03  # Noise far below this share of the scale changes no estimate.
_FIRST_GUESS = -1.5


class Evidence(NamedTuple):
    """What one layer's result shows of the noise. Each field is shaped (*batch, ...)."""

    features: Tensor
    scale: Tensor
    """About the largest variance that the noise could have."""


class NoiseFinder(nn.Module):
    """σ² from the residual y − A x₁, which also holds the error of x₁.

    Where A has many weak modes, as with several coils or a blur, only noise can be in those. Under
    other operators the noise shows in the picture's smoothest parts, and in how far the residual
    exceeds the denoiser's own prediction. A small network weighs these signs.
    """

    def __init__(self) -> None:
        super().__init__()
        self.weigh = Perceptron(TRAITS + MORE_TRAITS + 21, 48, 1)

    def forward(self, state: State, problem: Problem) -> Tensor:
        """σ², shaped (*batch, 1)."""
        if state.memory.profile.is_ample:
            return _split_residual(state, problem)[2].maximum(state.memory.least_noise)
        features, scale = self.evidence(state, problem)
        share = (self.weigh(features) + _FIRST_GUESS).exp() - _HARMLESS
        share = share.minimum(2 * share - 0.6 * _HARMLESS)  # So that no noise is found as none.
        return (scale * share).maximum(state.memory.least_noise)

    def loss(self, evidence: Evidence, noise_variance: Tensor) -> Tensor:
        """Nearly the absolute error of the log. Its minimum is a median, which can be no noise."""
        wanted = (noise_variance / evidence.scale + _HARMLESS).log() - _FIRST_GUESS
        return functional.smooth_l1_loss(self.weigh(evidence.features), wanted, beta=0.1)

    def evidence(self, state: State, problem: Problem) -> Evidence:
        """Noise variances that would each explain one statistic, as logs of shares of the scale."""
        operator, profile, noisy = problem.operator, state.memory.profile, state.noisy
        mean, least = operator.signal_mean, state.memory.least_noise
        x, step, left = _split_residual(state, problem)
        levels = []
        for picture, bands in ((step, (0, 1, 2)), (x + step, (1, 2))):
            energies = band_energies(picture)
            for band in bands:
                levels += _typical_ratios(energies[band], profile.response[band], problem)
        scale = left + levels[-4] + least
        gain = operator.energy(least) / profile.rows
        gain = gain / mean(profile.level_factor) if profile.levels else gain
        levels += [left, gain * mean(noisy.variance)]
        logs = [((level + least) / scale + 1e-3).log().clamp_max(6) / 2 for level in levels]
        excess = [0 * least] * 4
        if state.divergence is not None:
            assert state.message is not None
            alpha = state.divergence.clamp(1e-4, 0.9)
            predicted = gain * mean(noisy.variance * alpha / (1 - alpha)) + least
            misfit = abs2(problem.y - operator.product(state.message.value))
            shown = operator.sum_measurements(profile.live * misfit) / profile.rows + least
            removed = mean(abs2(noisy.value - state.denoised) / noisy.variance + alpha)
            ratios = (shown / predicted) ** 3, shown / scale, removed**5
            excess = [1 + 0 * least, *(ratio.log().clamp(-4, 4) for ratio in ratios)]
        elif state.memory.feedback is not None:
            excess[2:] = state.memory.feedback.split(1, -1)
        traits = profile.traits.expand(*least.shape[:-1], -1)
        return Evidence(torch.cat([*logs, *excess, traits], -1), scale)


def _split_residual(state: State, problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """x₁, the step from it that fits y, and the noise variance that would leave what is left."""
    operator, profile, x = problem.operator, state.memory.profile, state.denoised
    if profile.levels:
        x = profile.level(operator, x, problem.y)
    step, left = profile.weak_noise(problem, x, is_wary=True)
    return x, step, left


def _typical_ratios(energies: Tensor, response: Tensor, problem: Problem) -> list[Tensor]:
    """The arithmetic, geometric and harmonic means of the windows' energies over unit noise's."""
    mean = problem.operator.signal_mean
    usual = problem.operator.per_signal(mean(response)) + 1e-30
    weights = (response / usual).clamp_max(1)
    weights = weights / problem.operator.per_signal(mean(weights) + 1e-30)
    ratios = energies / (response + 1e-3 * usual)
    average = mean(weights * ratios)
    # Relative to the average, and held off zero, since a part of a picture may be saturated.
    shares = ratios / problem.operator.per_signal(average.where(average > 0, 1)) + 1e-3
    return [
        average,
        average * mean(weights * shares.log()).exp(),
        average / (mean(weights / shares) + 1e-9),
    ]
