"""Each pixel's squared error, predicted from what a run leaves."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.tensors import abs2, seeded, to_precision
from unrolled_vamp.networks.health import Run
from unrolled_vamp.tasks.imaging.fields import laplacian, local_means, slopes
from unrolled_vamp.tasks.imaging.perceptron import Perceptron
from unrolled_vamp.tasks.imaging.profile import (
    MORE_TRAITS,
    TRAITS,
    WEAK,
    confine,
    draw_probes,
    ridge_problem,
)

_SIGNS, _WIDTH = 9, 16
_FLOOR = 1e-3  # of the scale


class Signs(NamedTuple):
    """Local energies that rise with the error, for B pictures, as shares of ``scale``."""

    fields: Tensor
    """(B, signs, H, W)"""
    traits: Tensor
    """(B, traits)"""
    scale: Tensor
    """(B, 1, 1)"""


class ErrorMap(nn.Module):
    """A small CNN for the log of each pixel's expected squared error.

    The denoiser's own variance misses the error in what A does not measure. So this also reads how
    much the last layers disagree, how much of the estimate's detail y does not bear out, and where
    a typical picture and the noise would leave their errors. It is fitted to true errors.
    """

    def __init__(self) -> None:
        super().__init__()
        self.overall = Perceptron(2 * _SIGNS + TRAITS + MORE_TRAITS + 3, 32, _WIDTH + 1)
        self.select, last = nn.Conv2d(3 * _SIGNS, _WIDTH, 1), nn.Conv2d(_WIDTH, 1, 1)
        self.read = nn.Sequential(
            nn.SiLU(),
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1, padding_mode="replicate"),
            nn.SiLU(),
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=3, dilation=3, padding_mode="replicate"),
            nn.SiLU(),
            last,
        )
        nn.init.zeros_(last.weight)

    def forward(self, run: Run, variance: Tensor) -> Tensor:
        """The map, shaped as the estimate, given the last denoiser's own ``variance``."""
        if variance.numel() == 0:
            return variance
        signs = read_signs(run, variance)
        pictures = zip(signs.fields.split(1), signs.traits.split(1), strict=True)
        shares = torch.cat([self.log_shares(*picture) for picture in pictures]).exp()
        return confine(run.problem.operator, (signs.scale * shares).reshape(variance.shape))

    def log_shares(self, fields: Tensor, traits: Tensor) -> Tensor:
        """log(v / scale), shaped (B, H, W)."""
        near, far = local_means(fields, 1), local_means(fields, 4)
        logs = torch.cat([_log(each) for each in (fields, near, far)], 1)
        summary = [_log(fields.mean((-2, -1))), logs[:, -_SIGNS:].mean((-2, -1)), traits]
        overall = self.overall(torch.cat(summary, -1))[..., None, None]
        weight = self.select.weight
        local = self.read(self.select(logs.to(weight.dtype)) + overall[:, 1:].to(weight.dtype))
        # Untrained, the map follows the root of the denoiser's variance.
        return (2 * (local + overall[:, :1]) + 3 * logs[:, _SIGNS : _SIGNS + 1] / 2)[:, 0]

    def loss(self, signs: Signs, errors: Tensor, inside: Tensor) -> Tensor:
        """The Gaussian misfit of the squared errors where ``inside`` is 1, and their mean's."""

        def mean(field: Tensor) -> Tensor:
            return (field * inside).mean((-2, -1)) / inside.mean((-2, -1))

        logs, errors = self.log_shares(*signs[:2]), errors / signs.scale + _FLOOR
        ratios = errors * (-logs).exp()
        # Beyond this a pixel counts by its log, so that one failed picture cannot swamp a batch.
        misfit = mean(torch.where(ratios < 30, ratios, 30 * (ratios * math.e / 30).log()) + logs)
        return (misfit + 0.5 * (mean(logs.exp()) / mean(errors)).log().abs()).mean()


def _log(shares: Tensor) -> Tensor:
    return (shares + _FLOOR).log().clamp_max(9) / 3


def read_signs(run: Run, variance: Tensor) -> Signs:
    """What :class:`ErrorMap` reads of a run, whose last denoiser expects this ``variance``."""
    problem, state, earlier = run
    operator, x, scene = problem.operator, state.estimate, state.memory
    mean, per_signal = operator.signal_mean, operator.per_signal
    noise = problem.noise_variance if state.noise_variance is None else state.noise_variance
    spread = abs2(x - torch.stack([state.denoised, *earlier])).mean(0)
    scale = mean(confine(operator, variance) + spread) + 1e-10 * mean(problem.power)
    gain = operator.energy(noise) / operator.columns
    ridge = (noise / (gain * 4 * scale)).clamp(WEAK / 2, 1e3)

    def explain(y: Tensor) -> Tensor:
        return operator.step(*ridge_problem(operator, y, problem.zeros(), ridge))

    def unseen(picture: Tensor) -> Tensor:
        return abs2(confine(operator, picture - explain(operator.product(picture))))

    typical, hiss = (to_precision(p, x) for p in draw_probes(operator, seeded(0, "error map")))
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
        abs2(explain(hiss + 0 * problem.y)) * per_signal(noise),
    ]
    facts = scene.mixes, x.is_complex()
    own = scene.profile.traits.expand(*scale.shape[:-1], -1)
    traits = torch.cat([own, ridge.log() / 3, *(float(fact) + 0 * scale for fact in facts)], -1)
    planes = x.shape[:-2]  # Channels are read one at a time.
    traits = traits.reshape(*per_signal(scale).shape[:-2], -1).expand(*planes, -1)
    scale = per_signal(scale).expand(*planes, 1, 1).reshape(-1, 1, 1)
    shares = torch.stack(fields, -3).reshape(-1, _SIGNS, *x.shape[-2:]) / scale.unsqueeze(1)
    return Signs(shares, traits.reshape(len(scale), -1), scale)
