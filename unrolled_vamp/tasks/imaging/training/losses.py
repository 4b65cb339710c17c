"""Losses for pictures, which count in PSNR."""

import contextlib
import math
from collections.abc import Iterator

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, PrivateAttr
from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Groups, Message
from unrolled_vamp.core.tensors import abs2, seeded
from unrolled_vamp.evaluation.assessment import assess_run
from unrolled_vamp.evaluation.calibration import Calibration
from unrolled_vamp.layers.solver import Solution
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.iterative import confine
from unrolled_vamp.tasks.imaging.error_map import ErrorMap, error_features, pixel_features
from unrolled_vamp.tasks.imaging.network import ImageNetwork
from unrolled_vamp.tasks.imaging.noise import PictureNoiseFinder, noise_features
from unrolled_vamp.tasks.imaging.start import ImageState
from unrolled_vamp.tasks.imaging.unet import UNetDenoiser
from unrolled_vamp.training.data import Batch, Data, DataModule
from unrolled_vamp.training.losses import Loss

_FLOOR = 1e-5  # Without this floor of 50 dB, flat patches would dominate a loss in dB.
# Without this floor on v/t, one missed edge in a flat patch would swamp a batch.
_LEAST_RATIO = 1e-4
# Kept runs cost little, so a step can see every family of operators, if only at a few pixels.
_RUNS_PER_STEP, _KEPT_PIXELS, _PIXELS_PER_STEP = 48, 1024, 128


def _log_error(estimate: Tensor, x: Tensor, floor: Tensor | float = _FLOOR) -> Tensor:
    return (abs2(estimate - x).mean((-2, -1)) + floor).log().mean()


class PictureLoss(Loss):
    """With ``bfloat16``, a U-Net convolves in 16 bits while the loss is computed."""

    bfloat16: bool = False

    @contextlib.contextmanager
    def _precision(self, network: Network) -> Iterator[None]:
        denoiser = network.denoiser
        if not isinstance(denoiser, UNetDenoiser):
            yield
            return
        before, denoiser.low_precision = denoiser.low_precision, self.bfloat16
        try:
            yield
        finally:
            denoiser.low_precision = before


class PictureReconstruction(PictureLoss):
    """The mean over patches of the log of their squared error: minus their mean PSNR.

    Attributes:
        intermediate: The weight of the earlier layers' mean loss, beside 1 for the last layer.
    """

    kind = "picture-reconstruction"
    intermediate: NonNegativeFloat = 0.1

    def _losses(self, network: Network, batch: Batch) -> Tensor:
        estimates = network.estimates(batch.y, batch.operator, batch.noise_variance)
        with self._precision(network):
            return torch.stack([_log_error(estimate, batch.x) for estimate in estimates])

    def __call__(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        losses = self._losses(network, batch)
        return losses[-1] + self.intermediate * losses[:-1].sum() / max(len(losses) - 1, 1)

    def errors(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        return self._losses(network, batch).exp() / abs2(batch.x).mean()


class PictureAdvice(PictureLoss):
    """Trains the noise finder and the error map, on runs that are not told the noise level.

    It validates by their NMSE, raised by as many dB as the error map's mean is off.
    """

    kind = "picture-advice"

    def __call__(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        error_map, noise = _error_map_of(network), batch.noise_variance
        problem = network.make_problem(batch.y, batch.operator)
        with torch.no_grad(), self._precision(network):
            runs = list(network.runs(problem))
            features, errors = _features_and_errors(network, runs[-1], batch.x)
        assert isinstance(noise, Tensor)
        misses = []
        for run, layer in zip(runs, network.layers[1:], strict=False):
            finder, operator = layer.noise_finder, run.state.get(ImageState).operator
            assert isinstance(finder, PictureNoiseFinder)
            if finder.is_due(run.state.get(ImageState)) and not operator.has_noise_subspace:
                misses.append(finder.loss(noise_features(run.state, problem), noise[:, None]))
        return error_map.loss(features, errors) + sum(misses) / max(len(misses), 1)

    def errors(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        run = network.run(network.make_problem(batch.y, batch.operator))
        # The empty calibration leaves the map as it is. A simulation would hide its mistakes.
        checked = assess_run(network, run, Calibration())
        error = abs2(checked.estimate - batch.x).mean((-2, -1)) + _FLOOR
        gap = ((checked.variance.mean((-2, -1)) + _FLOOR) / error).log().abs()
        return ((error.log() + gap).mean().exp() / abs2(batch.x).mean()).reshape(1)


class PictureErrors(PictureAdvice):
    """Trains the error map alone, on runs that are made once and then kept in memory.

    A run costs far more than a step on the map, so each step fits some pixels of many kept runs.
    The runs are the same whatever the step, so a resumed stage makes them again and goes on.

    Attributes:
        runs: How many batches of the stage's data are recovered. Each patch keeps 0.3 MB.
    """

    kind = "picture-errors"
    runs: PositiveInt = 1000
    _kept: dict[int, tuple[Tensor, Tensor]] = PrivateAttr(default_factory=dict)

    def __call__(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        if data is None:
            raise InputError("This loss draws its own batches, so it needs the stage's data.")
        error_map, batches = _error_map_of(network), DataModule(network, data, len(batch.x))
        chosen = torch.randint(self.runs, (_RUNS_PER_STEP,)).tolist()
        for number in set(chosen) - set(self._kept):
            drawn = batches.batch(number)
            with torch.no_grad(), self._precision(network):
                run = network.run(network.make_problem(drawn.y, drawn.operator))
                self._kept[number] = _features_and_errors(network, run, drawn.x)
        pixels = torch.randint(_KEPT_PIXELS, (_PIXELS_PER_STEP,))
        kept = zip(*(self._kept[number] for number in chosen), strict=True)
        return error_map.loss(*(torch.cat([each[:, pixels] for each in part]) for part in kept))


def _error_map_of(network: Network) -> ErrorMap:
    if not isinstance(network, ImageNetwork) or network.error_map is None:
        raise InputError("This loss needs an ImageNetwork with learned_schedule=True.")
    if network.error_map.is_factored:
        raise InputError(
            "This network's error map is of an older kind, which cannot be trained. First set "
            'net.error_map = load("image").error_map.'
        )
    return network.error_map


def _features_and_errors(network: Network, run: Solution, x: Tensor) -> tuple[Tensor, Tensor]:
    """The arguments of the error map's loss, at pixels where the picture may be other than 0."""
    last = network.layers[-1].get_submodule("denoiser")
    assert isinstance(last, Denoiser)
    fields, context, scale = error_features(run, last.posterior(run.state.noisy).variance)
    inside = confine(run.problem.operator, torch.ones_like(x.real))[0].nonzero()
    rows, columns = inside[
        torch.randint(len(inside), (_KEPT_PIXELS,), generator=seeded(0, "kept"))
    ].T
    shares = abs2(run.state.estimate - x) / scale
    return pixel_features(fields, context)[:, rows, columns], shares[:, rows, columns]


class PictureDenoising(PictureLoss):
    """Trains the denoiser alone, on noise whose level may differ from block to block.

    Attributes:
        deviations: The range of the noise's standard deviation, for pictures in [0, 1].
        variance_weight: The weight of ⟨e/v + log v⟩, which trains a denoiser's variance output v on
            its squared error e.
    """

    kind = "picture-denoising"
    deviations: tuple[PositiveFloat, PositiveFloat] = (0.005, 1.0)
    variance_weight: NonNegativeFloat = 0.0

    def __call__(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        noisy, floor = self._add_noise(batch.x)
        with self._precision(network):
            if not self.variance_weight:
                return _log_error(network.denoiser.denoise(noisy), batch.x, floor)
            estimate, variance = network.denoiser.posterior(noisy)
        error = abs2(estimate - batch.x).detach() / noisy.variance
        ratio = variance / noisy.variance + _LEAST_RATIO
        misfit = (error / ratio + ratio.log()).mean()
        return _log_error(estimate, batch.x, floor) + self.variance_weight * misfit

    def errors(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        noisy, floor = self._add_noise(batch.x)
        error = _log_error(network.denoiser.denoise(noisy), batch.x, floor).exp()
        return (error / abs2(batch.x).mean()).reshape(1)

    def _add_noise(self, x: Tensor) -> tuple[Message, Tensor]:
        """Noisy patches, and the error below which a patch stops counting in dB."""
        low, high = map(math.log, self.deviations)
        # A mean of two draws, since a reconstruction spends most of its layers in the middle.
        level = (low + (high - low) * torch.rand(2, len(x), 1, 1, device=x.device).mean(0)).exp()
        side = int(torch.randint(12, 48, ()))
        blocks = torch.randn(len(x), *(n // side + 1 for n in x.shape[1:]), device=x.device)
        blocks = (0.7 * blocks).exp() * torch.where(blocks < -2, 1e-3, 1.0)
        blocks = blocks.repeat_interleave(side, 1).repeat_interleave(side, 2)
        uneven = torch.rand_like(level) < 0.35
        deviation = level * torch.where(uneven, blocks[:, : x.shape[1], : x.shape[2]], 1.0)
        noisy = Message(x + deviation * torch.randn_like(x), deviation.square(), Groups(2))
        return noisy, 2e-3 * level.flatten()
