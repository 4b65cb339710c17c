"""Each pixel's squared error, predicted from what a run leaves."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.tensors import abs2, seeded, to_precision
from unrolled_vamp.layers.solver import Solution
from unrolled_vamp.operators.iterative import confine
from unrolled_vamp.tasks.imaging.fields import laplacian, local_means, slopes, window_means
from unrolled_vamp.tasks.imaging.operator_features import (
    FEATURES,
    WEAK,
    draw_probes,
    ridge_problem,
)
from unrolled_vamp.tasks.imaging.perceptron import Perceptron
from unrolled_vamp.tasks.imaging.start import ImageState

_FIELDS, _WIDTH = 9, 16
_SUMMARY = 2 * _FIELDS + FEATURES + 3
_EVEN = 0.1  # This share is spread evenly, for grain in flat parts that no feature shows.
_FLOOR = 1e-3  # Errors below this share of the scale are not told apart.
# A whole picture's error is the mean over its patches, which exceeds their median. So the level is
# fitted to the quantile (1 + _TILT)/2. The value was chosen on whole validation pictures.
_TILT = 0.3


class ErrorFeatures(NamedTuple):
    """Local energies that rise with the error, for B pictures, as shares of ``scale``."""

    fields: Tensor
    """The energies, shaped (B, 9, H, W)."""
    context: Tensor
    """The operator's features and three facts about the run, shaped (B, 12)."""
    scale: Tensor
    """A first guess of the mean squared error, shaped (B, 1, 1)."""


class ErrorMap(nn.Module):
    """Two small networks: one for a picture's mean squared error, and a CNN for where it lies.

    The denoiser's own variance misses the error in what A does not measure. So they also read how
    much the last layers disagree, how much of the estimate's detail y does not bear out, and where
    a typical picture and the noise would leave their errors. Both are fitted to true errors.
    """

    def __init__(self) -> None:
        super().__init__()
        self.trend, self.bend = nn.Linear(_SUMMARY, 1), Perceptron(_SUMMARY, 32, 1)
        self.context = Perceptron(_SUMMARY, _WIDTH, _WIDTH)
        self.select, last = nn.Conv2d(3 * _FIELDS, _WIDTH, 1), nn.Conv2d(_WIDTH, 1, 1, bias=False)
        self.read = nn.Sequential(
            nn.SiLU(),
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1, padding_mode="replicate"),
            nn.SiLU(),
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=3, dilation=3, padding_mode="replicate"),
            nn.SiLU(),
            last,
        )
        for weight in (last.weight, *self.trend.parameters()):
            nn.init.zeros_(weight)

    def forward(self, run: Solution, variance: Tensor) -> Tensor:
        """The map, shaped as the estimate, given the last denoiser's own ``variance``."""
        if variance.numel() == 0:
            return variance
        features = error_features(run, variance)
        fields, context = (each.to(self.select.weight.dtype) for each in features[:2])
        shares = [
            self.log_level(summarize(*picture)).exp()
            * (_EVEN + (1 - _EVEN) * self.log_shape(*picture).exp())
            for picture in zip(fields.split(1), context.split(1), strict=True)
        ]
        errors = (features.scale * torch.cat(shares)).reshape(variance.shape)
        return confine(run.problem.operator, errors.to(variance.dtype))

    def log_level(self, summary: Tensor) -> Tensor:
        """The log of the mean squared error over the scale, shaped (B, 1, 1)."""
        return (self.trend(summary) + 2 * self.bend(summary)).unsqueeze(-1)

    def log_shape(self, fields: Tensor, context: Tensor) -> Tensor:
        """The log of each pixel's squared error over their mean, shaped (B, H, W)."""
        near, far = (_log(local_means(fields, reach)) for reach in (1, 4))
        shift = self.context(summarize(fields, context))[..., None, None]
        read = self.read(self.select(torch.cat([_log(fields), near, far], 1)) + shift)
        logs = 2 * read[:, 0] + 1.5 * near[:, 0]  # Untrained, the root of the denoiser's variance.
        inside = fields[:, 0] > 0
        return logs - ((logs.exp() * inside).mean((-2, -1), keepdim=True) + 1e-6).log()

    def level_loss(self, summary: Tensor, level: Tensor) -> Tensor:
        """Nearly the absolute error of the log, in which too low a prediction counts more."""
        gap = self.log_level(summary) - (level + _FLOOR).log()
        return (torch.hypot(gap, gap.new_tensor(0.15)) - _TILT * gap).mean()

    def shape_loss(self, features: ErrorFeatures, errors: Tensor) -> Tensor:
        """The Gaussian misfit of the squared errors, given their mean."""
        logs, inside = self.log_shape(*features[:2]), features.fields[:, 0] > 0
        level = errors.mean((-2, -1), keepdim=True) + _FLOOR * features.scale
        return (((errors / level + _FLOOR) * (-logs).exp() + logs) * inside).mean()

    def loss(self, features: ErrorFeatures, errors: Tensor) -> Tensor:
        """Both losses, for squared errors shaped (B, H, W)."""
        level = errors.mean((-2, -1), keepdim=True) / features.scale
        return self.level_loss(summarize(*features[:2]), level) + self.shape_loss(features, errors)


def summarize(fields: Tensor, context: Tensor) -> Tensor:
    """Each field's arithmetic and geometric mean, beside the context."""
    typical = _log(window_means(fields, 8)).mean((-2, -1))
    return torch.cat([_log(fields.mean((-2, -1))), typical, context], -1)


def _log(shares: Tensor) -> Tensor:
    return (shares + _FLOOR).log().clamp_max(9) / 3


def error_features(run: Solution, variance: Tensor) -> ErrorFeatures:
    """What :class:`ErrorMap` reads of a run, whose last denoiser expects this ``variance``."""
    problem, state, earlier = run.problem, run.state, run.earlier
    operator, x, picture = problem.operator, state.estimate, state.get(ImageState)
    mean, per_signal = operator.signal_mean, operator.per_signal
    noise = state.noise_in(problem)
    spread = abs2(x - torch.stack([state.denoised, *earlier])).mean(0)
    scale = mean(confine(operator, variance) + spread) + 1e-10 * mean(problem.power)
    gain = operator.energy(noise) / operator.columns
    ridge = (noise / (gain * 4 * scale)).clamp(WEAK / 2, 1e3)

    def explain(y: Tensor) -> Tensor:
        return operator.step(*ridge_problem(operator, y, problem.zeros(), ridge))

    def unseen(field: Tensor) -> Tensor:
        return abs2(confine(operator, field - explain(operator.product(field))))

    typical, white = (to_precision(p, x) for p in draw_probes(operator, seeded(0, "error map")))
    detail = laplacian(x) / 4
    roughness = per_signal(mean(slopes(x)))
    fields = [
        confine(operator, variance),
        spread,
        state.noisy.variance.expand(x.shape),
        slopes(x) / 4,
        abs2(detail),
        unseen(detail),
        unseen(typical + 0 * x) * roughness,
        abs2(explain(problem.y - operator.product(x))),
        abs2(explain(white + 0 * problem.y)) * per_signal(noise),
    ]
    facts = picture.mixes, x.is_complex()
    own = picture.operator.vector.expand(*scale.shape[:-1], -1)
    context = torch.cat([own, ridge.log() / 3, *(float(fact) + 0 * scale for fact in facts)], -1)
    planes = x.shape[:-2]  # Channels are read one at a time.
    context = context.reshape(*per_signal(scale).shape[:-2], -1).expand(*planes, -1)
    scale = per_signal(scale).expand(*planes, 1, 1).reshape(-1, 1, 1)
    shares = torch.stack(fields, -3).reshape(-1, _FIELDS, *x.shape[-2:]) / scale.unsqueeze(1)
    return ErrorFeatures(shares, context.reshape(len(scale), -1), scale)
