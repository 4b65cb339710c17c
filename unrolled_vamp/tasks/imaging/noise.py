"""The noise level, found from y as the layers run."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.base import State
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.tasks.imaging.noise_bounds import kernel_error_floor, mixing_bounds
from unrolled_vamp.tasks.imaging.operator_features import FEATURES, band_energies
from unrolled_vamp.tasks.imaging.perceptron import Perceptron
from unrolled_vamp.tasks.imaging.start import ImageState, progress_features, remeasured

_HARMLESS = 0.03  # Noise far below this share of the scale changes no estimate.
_FIRST_GUESS = -1.5  # This is the logarithm of the share that an untrained network gives.


class NoiseFeatures(NamedTuple):
    """What one layer's result shows of the noise. Each field is shaped (*batch, ...)."""

    vector: Tensor
    scale: Tensor
    """About the largest variance that the noise could have."""


def noise_network() -> Perceptron:
    """The small network that the noise finders of all layers share."""
    # Beside the operator's features it reads 15 statistics of bands, 2 levels and 4 of the run.
    return Perceptron(FEATURES + 21, 48, 1)


class PictureNoiseFinder(nn.Module):
    """Estimates σ² before layer ``index``, from the residual y − A x₁.

    That residual also holds the error of x₁. Where A has many weak modes, as with several coils or
    a blur, only noise can be in those. Under other operators the noise shows in the picture's
    smoothest parts, and in how far the residual exceeds the denoiser's own prediction. The network
    ``weigh`` combines those two. Uneven weights and a wrong kernel then set bounds on its answer.
    """

    def __init__(self, weigh: Perceptron, index: int) -> None:
        super().__init__()
        self.weigh, self.index = weigh, index

    def is_due(self, picture: ImageState) -> bool:
        """Whether this layer makes a new estimate. Each one costs a solve, so not all layers do."""
        # With a large noise subspace the estimate barely changes, so every sixth layer suffices.
        is_steady = picture.operator.has_noise_subspace and not picture.mixes
        return self.index % 6 == 3 if is_steady else self.index % 2 == 1

    def forward(self, state: State, problem: Problem) -> tuple[State, Problem]:
        if (picture := state.find(ImageState)) is None:
            return state, problem
        with torch.no_grad():
            noise = state.noise_in(problem)
            if self.index == 1 and picture.operator.kernel_side:
                floor = kernel_error_floor(state, problem, picture.operator.kernel_side)
                picture = picture._replace(noise_floor=picture.noise_floor.maximum(floor))
            if is_due := self.is_due(picture):
                noise = self._estimate(state, problem)
            if picture.mixes and state.message is not None and (is_due or self.index == 0):
                noise = noise.clamp(*mixing_bounds(state, problem))
        state = state.keeping(picture)._replace(noise_variance=noise.maximum(picture.noise_floor))
        return remeasured(state, problem) if picture.mixes and is_due else state, problem

    def _estimate(self, state: State, problem: Problem) -> Tensor:
        if state.get(ImageState).operator.has_noise_subspace:
            return _split_residual(state, problem)[2]
        vector, scale = noise_features(state, problem)
        share = (self.weigh(vector) + _FIRST_GUESS).exp() - _HARMLESS
        # A share below 0.009 becomes 0, so that exact data are found to have no noise.
        return scale * share.minimum(2 * share - 0.6 * _HARMLESS)

    def loss(self, features: NoiseFeatures, noise_variance: Tensor) -> Tensor:
        """Nearly the absolute error of log σ². The median minimizes it, so σ² = 0 can be found."""
        wanted = (noise_variance / features.scale + _HARMLESS).log() - _FIRST_GUESS
        return functional.smooth_l1_loss(self.weigh(features.vector), wanted, beta=0.1)


def noise_features(state: State, problem: Problem) -> NoiseFeatures:
    """The noise variances that would each explain one statistic, as logarithms of their shares.

    The offsets and clamps keep every feature of order one. Trained weights depend on them.
    """
    operator, picture, noisy = problem.operator, state.get(ImageState), state.noisy
    mean, features, least = operator.signal_mean, picture.operator, picture.noise_floor
    x, step, left = _split_residual(state, problem)
    levels = []
    for field, bands in ((step, (0, 1, 2)), (x + step, (1, 2))):
        energies = band_energies(field)
        for band in bands:
            levels += _typical_ratios(energies[band], features.response[band], problem)
    smoothest = levels[-4]  # This is the harmonic mean in the Laplacian band of x + step.
    scale = left + smoothest + least
    gain = operator.energy(least) / features.rows
    gain = gain / mean(features.mean_mode.variance_factor) if features.has_strong_mean else gain
    levels += [left, gain * mean(noisy.variance)]
    logs = [((level + least) / scale + 1e-3).log().clamp_max(6) / 2 for level in levels]
    excess = [0 * least, 0 * least, progress_features(state, least)]
    if state.divergence is not None:
        assert state.message is not None
        alpha = state.divergence.clamp(1e-4, 0.9)
        predicted = gain * mean(noisy.variance * alpha / (1 - alpha)) + least
        misfit = abs2(problem.y - operator.product(state.message.value))
        shown = operator.sum_measurements(features.live * misfit) / features.rows + least
        removed = mean(abs2(noisy.value - state.denoised) / noisy.variance + alpha)
        ratios = (shown / predicted) ** 3, shown / scale, removed**5
        excess = [1 + 0 * least, *(ratio.log().clamp(-4, 4) for ratio in ratios)]
    own = features.vector.expand(*least.shape[:-1], -1)
    return NoiseFeatures(torch.cat([*logs, *excess, own], -1), scale)


def _split_residual(state: State, problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """x₁, the step from it that fits y, and the noise variance that the weak modes then show."""
    features, x = state.get(ImageState).operator, state.denoised
    if features.has_strong_mean:
        x = features.mean_mode.fitted(problem.operator, x, problem.y)
    return x, *features.weak_noise(problem, x, robust=True)


def _typical_ratios(energies: Tensor, response: Tensor, problem: Problem) -> list[Tensor]:
    """The arithmetic, geometric and harmonic means of the windows' energies over unit noise's."""
    mean = problem.operator.signal_mean
    usual = problem.operator.per_signal(mean(response)) + 1e-30
    weights = (response / usual).clamp_max(1)
    weights = weights / problem.operator.per_signal(mean(weights) + 1e-30)
    ratios = energies / (response + 1e-3 * usual)
    average = mean(weights * ratios)
    # A part of a picture may be saturated and show no noise, so the shares are kept above zero.
    shares = ratios / problem.operator.per_signal(average.where(average > 0, 1)) + 1e-3
    return [
        average,
        average * mean(weights * shares.log()).exp(),
        average / (mean(weights / shares) + 1e-9),
    ]
