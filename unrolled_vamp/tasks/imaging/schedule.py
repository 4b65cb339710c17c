"""The step sizes with which pictures are recovered under an operator that does not mix."""

import math

import torch
from torch import nn

from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.splitting import Coefficients
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.tasks.imaging.operator_features import FEATURES, MIXING_FEATURES
from unrolled_vamp.tasks.imaging.perceptron import Perceptron
from unrolled_vamp.tasks.imaging.start import ImageState, progress_features

_OUTPUTS = 7
# Untrained, the denoiser's noise deviation falls between these shares of the picture's deviation.
_FIRST_DEVIATION, _LAST_DEVIATION = 0.3, 0.07
_BUDGET = 10  # The learned schedule was trained with this many conjugate gradients in each layer.


def schedule_adviser() -> Perceptron:
    """The small network that all layers of a learned schedule share."""
    return Perceptron(FEATURES + 6, 32, _OUTPUTS)


class PictureSchedule(nn.Module):
    """The coefficients of :class:`Splitting` for layer ``index`` of ``depth``.

    t₁ falls geometrically from layer to layer. Training makes every coefficient depend on the
    operator's features and on the picture's noisiness and roughness. An ``adviser`` also sees how
    far the last layer moved. The gains pass through a sigmoid, so they stay below 1.
    """

    def __init__(self, index: int, depth: int, adviser: Perceptron | None = None) -> None:
        super().__init__()
        self.position, self.is_last = index / max(depth - 1, 1), index == depth - 1
        self.adviser = adviser
        self.offsets = nn.Parameter(torch.zeros(_OUTPUTS))
        self.slopes = nn.Parameter(torch.zeros(MIXING_FEATURES + 2, _OUTPUTS))

    def forward(self, state: State, problem: Problem) -> Coefficients:
        operator, picture = problem.operator, state.get(ImageState)
        assert picture.variance is not None and picture.roughness is not None
        # This is σ² in the picture's units.
        noise = state.noise_in(problem) / (picture.operator.picture_energy / operator.columns)
        own = picture.operator.vector.expand(*noise.shape[:-1], -1)
        noisiness = (noise / picture.variance).clamp(1e-5, 1.0).log() / 3 + 2
        features = torch.cat([own[..., :MIXING_FEATURES], noisiness, picture.roughness], -1)
        outputs = self.offsets + (features.unsqueeze(-1) * self.slopes).sum(-2)
        if self.adviser is not None:
            facts = 2 * self.position - 1, float(problem.zeros().is_complex())
            seen = [features, own[..., MIXING_FEATURES:], progress_features(state, noise)]
            outputs = outputs + self.adviser(
                torch.cat([*seen, *(f + 0 * noise for f in facts)], -1)
            )
        share, noise_share, linear_factor, final_factor = outputs[..., :4].exp().split(1, -1)
        deviation = _FIRST_DEVIATION * math.pow(_LAST_DEVIATION / _FIRST_DEVIATION, self.position)
        t = deviation**2 * share * picture.variance + noise_share * noise
        gain, reflection, damping = (outputs[..., 4:] + 1).sigmoid().split(1, -1)
        return Coefficients(
            variance=operator.per_signal(t),
            linear_variance=operator.per_signal(2 * linear_factor * t),
            gain=operator.per_signal(gain),
            reflection=operator.per_signal(reflection),
            damping=operator.per_signal(damping),
            final_variance=operator.per_signal(0.5 * final_factor * t) if self.is_last else None,
            phase=picture.phase,
            budget=None if self.adviser is None else _BUDGET,
        )
