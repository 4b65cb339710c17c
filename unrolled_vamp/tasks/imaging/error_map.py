"""Each pixel's squared error, predicted from what a run leaves."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from unrolled_vamp.core.tensors import abs2, seeded, to_precision
from unrolled_vamp.evaluation.simulation import transposed
from unrolled_vamp.layers.solver import Solution
from unrolled_vamp.operators.iterative import confine
from unrolled_vamp.tasks.imaging.fields import laplacian, local_means, slopes
from unrolled_vamp.tasks.imaging.operator_features import (
    FEATURES,
    WEAK,
    draw_probes,
    ridge_problem,
)
from unrolled_vamp.tasks.imaging.perceptron import Perceptron
from unrolled_vamp.tasks.imaging.start import ImageState, smoothest

_FIELDS = 11
_INPUTS = 5 * _FIELDS + FEATURES + 3  # Each field at five scales, and facts about the run.
_EVEN = 0.1  # This share is spread evenly, for grain in flat parts that no feature shows.
_FLOOR = 1e-3  # Errors below this share of the scale are not told apart.
_LARGEST_RATIO = 4.0  # Beyond this log of error over prediction, a pixel's loss grows slowly.
# Too low a prediction of a picture's error counts more than too high a one, by this share.
_TILT = 0.25


class ErrorMap(nn.Module):
    """A small network that gives each pixel's squared error from the energies around that pixel.

    The denoiser's own variance misses the error in what A does not measure. So it also reads how
    much the last layers disagree, and what a linear estimator misses of pictures like this one. A
    picture's error is the sum of its pixels', so one small hole can decide it at any picture size.
    """

    is_factored = False

    def __init__(self) -> None:
        super().__init__()
        self.linear, self.perceptron = nn.Linear(_INPUTS, 1, False), Perceptron(_INPUTS, 48, 1)
        nn.init.zeros_(self.linear.weight)

    def forward(self, run: Solution, variance: Tensor) -> Tensor:
        """The map, shaped as the estimate, given the last denoiser's own ``variance``."""
        if variance.numel() == 0:
            return variance
        fields, context, scale = error_features(run, variance, self.is_factored)
        errors = scale * torch.cat([*map(self.shares, fields.split(1), context.split(1))])
        return confine(run.problem.operator, errors.reshape(variance.shape).to(variance.dtype))

    def shares(self, fields: Tensor, context: Tensor) -> Tensor:
        """Each pixel's squared error over the scale, from the :func:`error_features`."""
        shares = self.log_shares(pixel_features(fields, context)).exp()
        return shares.lerp(shares.mean((-2, -1), keepdim=True), _EVEN)

    def log_shares(self, features: Tensor) -> Tensor:
        """The log of each pixel's squared error over the scale, from its :func:`pixel_features`."""
        features = features.to(self.linear.weight.dtype)
        learned = (self.linear(features) + 3 * self.perceptron(features)).squeeze(-1)
        return learned + 1.5 * features[..., _FIELDS]  # This is the root of the local variance.

    def loss(self, features: Tensor, shares: Tensor) -> Tensor:
        """The misfit to the true ``shares`` (pictures, pixels): of each pixel, and of their mean.

        The first is the Gaussian likelihood, and the second nearly the absolute error of the log.
        """
        logs, shares = self.log_shares(features), shares + _FLOOR
        ratio = shares.log() - logs
        misfit = ratio.clamp_max(_LARGEST_RATIO).exp() * (1 + (ratio - _LARGEST_RATIO).relu())
        gap = logs.logsumexp(-1) - shares.sum(-1).log()
        return (misfit + logs).mean() + (gap.hypot(gap.new_tensor(0.15)) - _TILT * gap).mean()


def pixel_features(fields: Tensor, context: Tensor) -> Tensor:
    """The logs of the fields' means over 1, 3, 12, 36 and all pixels across, and the context.

    The result is shaped (B, H, W, 67).
    """
    size, cells = fields.shape[-2:], functional.avg_pool2d(fields, 4, ceil_mode=True)
    wide = log_share(torch.cat([local_means(cells, 1), local_means(cells, 4)], 1))
    whole = torch.cat([log_share(fields.mean((-2, -1))), context], -1)
    features = [
        log_share(fields),
        log_share(local_means(fields, 1)),
        functional.interpolate(wide, size, mode="bilinear"),
        whole[..., None, None].expand(-1, -1, *size),
    ]
    return torch.cat(features, 1).movedim(1, -1)


def log_share(shares: Tensor) -> Tensor:
    """The logarithm of a share of the scale, bounded and scaled to suit a network's input."""
    return (shares + _FLOOR).log().clamp_max(9) / 3


def error_features(
    run: Solution, variance: Tensor, is_factored: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """What :class:`ErrorMap` reads of a run, whose last denoiser expects this ``variance``.

    Returns local energies that rise with the error, (B, 11, H, W); the operator's features and
    three facts about the run, (B, 12); and the scale of those energies, which is a first guess of
    the mean squared error, (B, 1, 1). A factored map reads only nine energies.
    """
    problem, state, earlier = run.problem, run.state, run.earlier
    operator, x, picture = problem.operator, state.estimate, state.get(ImageState)
    mean, per_signal = operator.signal_mean, operator.per_signal
    noise, least = state.noise_in(problem), 1e-10 * mean(problem.power)
    spread = abs2(x - torch.stack([state.denoised, *earlier])).mean(0)
    scale = mean(confine(operator, variance) + spread) + least
    gain = operator.energy(noise) / operator.columns
    ridge = (noise / (gain * 4 * scale)).clamp(WEAK / 2, 1e3)

    def explain(y: Tensor) -> Tensor:
        return operator.step(*ridge_problem(operator, y, problem.zeros(), ridge))

    def unseen(field: Tensor) -> Tensor:
        return abs2(confine(operator, field - explain(operator.product(field))))

    typical, white = (to_precision(p, x) for p in draw_probes(operator, seeded(0, "error map")))
    detail = laplacian(x) / 4
    fields = [
        confine(operator, variance),
        spread,
        state.noisy.variance.expand(x.shape),
        slopes(x) / 4,
        abs2(detail),
        unseen(detail),
        abs2(explain(problem.y - operator.product(x))),
        abs2(explain(white + 0 * problem.y)) * per_signal(noise),
    ]
    if is_factored:
        fields.insert(6, unseen(typical + 0 * x) * per_signal(mean(slopes(x))))
    else:
        typical = typical * per_signal(mean(slopes(x)) / (mean(slopes(typical)) + 1e-30)).sqrt()
        centred = x - per_signal(mean(x))
        # The estimate lacks what A never measured. Its transpose and a typical picture do not.
        probes = confine(operator, torch.stack([typical, centred, transposed(centred)]))
        noisiness = noise / (mean(abs2(centred)) + least)
        found = smoothest(picture.operator, operator, operator.product(probes), noisiness, probes)
        fields.extend(abs2(confine(operator, probes - found)))
    facts = picture.mixes, x.is_complex()
    own = picture.operator.vector.expand(*scale.shape[:-1], -1)
    context = torch.cat([own, ridge.log() / 3, *(float(fact) + 0 * scale for fact in facts)], -1)
    planes = x.shape[:-2]  # Channels are read one at a time.
    context = context.reshape(*per_signal(scale).shape[:-2], -1).expand(*planes, -1)
    scale = per_signal(scale).expand(*planes, 1, 1).reshape(-1, 1, 1)
    shares = torch.stack(fields, -3).reshape(-1, len(fields), *x.shape[-2:]) / scale.unsqueeze(1)
    return shares, context.reshape(len(scale), -1), scale
