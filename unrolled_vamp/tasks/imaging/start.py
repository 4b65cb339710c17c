"""The picture network's starts, and what they find out about each picture."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Bounds, Message
from unrolled_vamp.core.tensors import abs2, is_concrete
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.mean_mode import MeanMode
from unrolled_vamp.layers.onsager import residual_variance
from unrolled_vamp.layers.splitting import Progress
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.conjugate_gradients import ridge_regression
from unrolled_vamp.operators.iterative import confine
from unrolled_vamp.operators.transforms.patterns import frequency_radius
from unrolled_vamp.tasks.imaging.fields import slopes
from unrolled_vamp.tasks.imaging.operator_features import OperatorFeatures, picture_spectrum

_START_ITERATIONS = 20
_PHASE_BANDWIDTH = 0.03  # The smooth phase varies by at most about this many cycles per pixel.


class ImageState(NamedTuple):
    """What the start found out about each picture and its operator. Numbers are (*batch, 1)."""

    operator: OperatorFeatures
    mixes: bool
    """Whether the run treats the operator as one that mixes."""
    noise_floor: Tensor
    """The least σ² that may be estimated."""
    variance: Tensor | None = None
    roughness: Tensor | None = None
    """The logarithm of the squared gradient over the variance, shifted to be near 0."""
    phase: Tensor | None = None
    """A complex picture's smooth phase, shaped as the picture. The denoiser sees it without."""


def progress_features(state: State, like: Tensor) -> Tensor:
    """The last splitting layer's residuals as a learned part reads them, shaped (*batch, 2)."""
    if (progress := state.find(Progress)) is None:
        return like.new_zeros(*like.shape[:-1], 2)
    return (progress.residuals + 1e-3).log().clamp_max(2) / 2 + 0.5


def mixing_start(
    usual: Callable[[Problem], State],
    features: OperatorFeatures,
    fits_means: bool,
    problem: Problem,
) -> State:
    """The ``usual`` start of VAMP. With ``fits_means``, each variance group starts at its mean."""
    state = usual(problem).keeping(ImageState(features, True, problem.noise_variance))
    if features.has_strong_mean:
        state = state.keeping(features.mean_mode)
    if state.message is None or not (fits_means or features.has_strong_mean):
        return state
    value = features.mean_mode.fitted(problem.operator, state.message.value, problem.y)
    return remeasured(state._replace(message=state.message._replace(value=value)), problem)


def remeasured(state: State, problem: Problem) -> State:
    """The state with t₂ read off the residual, at the σ² in force."""
    assert state.message is not None
    told = problem._replace(noise_variance=state.noise_in(problem))
    variance = residual_variance(state.message, state.find(MeanMode), told)
    message = Bounds().clip_variance(state.message._replace(variance=variance), problem.power)
    return state._replace(message=message)


def check_smooth_start(features: OperatorFeatures, problem: Problem, given: Message | None) -> None:
    """Refuse a start that was ``given``, and warn if y does not show the picture's mean."""
    if given is not None:
        raise InputError("Under this operator the network finds its own start. Leave it out.")
    if not features.sees_mean and is_concrete(problem.y):
        warnings.warn(
            "The operator does not measure the picture's mean, so the estimate's is arbitrary. "
            "If this is a Fourier mask with DC in its centre, pass torch.fft.ifftshift(mask).",
            stacklevel=2,
        )


def smooth_start(features: OperatorFeatures, is_learned: bool, problem: Problem) -> State:
    """Start at the LMMSE estimate under a typical picture's spectrum.

    A noise variance that is not given starts at what y shows in the operator's weak modes, because
    a blur that is inverted under too low a one drowns the picture in noise. ``is_learned`` says
    that the network has a learned schedule, which was trained on pictures without their phase.
    """
    operator, y, zeros = problem.operator, problem.y, problem.zeros()
    total, gain = operator.sum_measurements, features.picture_energy / operator.columns
    picture = zeros
    if features.sees_mean:
        flat = operator.product(torch.ones_like(zeros))
        mean = operator.per_signal(total(flat.conj() * y) / total(abs2(flat)))
        picture = zeros + (mean if zeros.is_complex() else mean.real)
    centred = y - operator.product(picture)
    least = 1e-10 * operator.signal_mean(problem.power)
    variance = total(abs2(centred)) / features.picture_energy + least
    detail = smoothest(features, operator, centred, problem.noise_variance / variance, zeros)
    picture = confine(operator, picture + detail)

    floor, noise = problem.noise_variance.maximum(1e-6 * gain * variance), None
    if not problem.noise_is_known:
        _, shown = features.weak_noise(problem, picture, robust=is_learned)
        noise = floor.maximum(torch.where(features.weak_modes > 2e-3 * features.rows, shown, 0.0))
    roughness = (operator.signal_mean(slopes(picture)) / variance).clamp(3e-3, 1.0).log() + 2.5
    phase = _smooth_phase(picture) if is_learned and picture.is_complex() else None
    message = Message(picture, operator.per_signal(variance), operator.groups)
    return State(
        estimate=picture,
        noisy=message if phase is None else message._replace(value=picture * phase.conj()),
        denoised=picture,
        message=message,
        noise_variance=noise,
        parts=(ImageState(features, False, floor, variance, roughness, phase),),
    )


def _smooth_phase(picture: Tensor) -> Tensor | None:
    if picture.numel() == 0:  # The FFT refuses an empty batch.
        return None
    radius = frequency_radius(tuple(picture.shape[-2:]), picture.device) / _PHASE_BANDWIDTH
    smooth = torch.fft.ifft2(torch.fft.fft2(picture.detach()) * (-radius.square() / 2).exp())
    return torch.where(smooth == 0, 1, smooth.sgn())


def smoothest(
    features: OperatorFeatures, operator: Operator, y: Tensor, noisiness: Tensor, like: Tensor
) -> Tensor:
    """Ridge regression on a picture's spectrum, each frequency scaled to its typical size.

    ``noisiness`` is σ² over the picture's variance, and the result is shaped as ``like``.
    """
    if y.numel() == 0:  # The FFT refuses an empty batch.
        return like
    amplitudes = picture_spectrum(like).unsqueeze(-1)
    ridge = noisiness.maximum(2e-3 * (features.picture_energy / operator.columns))
    ridge = ridge.expand(*y.shape[: -len(operator.output_shape)], 1)

    # Spectra are kept as real pairs, which ONNX can express.
    def picture(spectrum: Tensor) -> Tensor:
        values = torch.fft.ifft2(torch.view_as_complex(amplitudes * spectrum), norm="ortho")
        return values if like.is_complex() else values.real

    def transpose(misfit: Tensor) -> Tensor:
        spectrum = torch.fft.fft2(operator.adjoint_product(misfit), norm="ortho")
        return amplitudes * torch.view_as_real(spectrum)

    spectrum, _ = ridge_regression(
        lambda spectrum: operator.product(picture(spectrum)), transpose, y, ridge, _START_ITERATIONS
    )
    return picture(spectrum)
