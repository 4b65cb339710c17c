"""A smooth first estimate, for operators that do not mix, and what it shows of the picture."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.base import State
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.conjugate_gradients import ridge_regression
from unrolled_vamp.operators.transforms.patterns import frequency_radius
from unrolled_vamp.tasks.imaging.fields import slopes
from unrolled_vamp.tasks.imaging.profile import Profile, confine, picture_spectrum

_START_ITERATIONS = 20
_PHASE_BANDWIDTH = 0.03  # cycles per pixel


class Scene(NamedTuple):
    """What the layers know of each picture and its operator. Tensors are shaped (*batch, 1)."""

    profile: Profile
    mixes: bool
    least_noise: Tensor
    variance: Tensor | None = None
    roughness: Tensor | None = None
    phase: Tensor | None = None
    """A complex picture's smooth phase, shaped as the picture. The denoiser sees it without."""
    settings: Any = None
    """What the rule has chosen for the current layer."""
    feedback: Tensor | None = None
    """What the rule saw in the last layer, shaped (*batch, 2)."""


def smooth_start(problem: Problem, profile: Profile, advised: bool) -> State:
    """Start at the LMMSE estimate under a typical picture's spectrum.

    The noise variance is raised to what y shows in the directions that A hardly reaches: a blur
    that is inverted under too low a one drowns the picture.
    """
    operator, y, zeros = problem.operator, problem.y, problem.zeros()
    total, gain = operator.sum_measurements, profile.picture_energy / operator.columns
    picture = zeros
    if profile.sees_mean:
        flat = operator.product(torch.ones_like(zeros))
        mean = operator.per_signal(total(flat.conj() * y) / total(abs2(flat)))
        picture = zeros + (mean if zeros.is_complex() else mean.real)
    centred = y - operator.product(picture)
    least = 1e-10 * operator.signal_mean(problem.power)
    variance = total(abs2(centred)) / profile.picture_energy + least
    ridge = torch.maximum(problem.noise_variance / variance, 2e-3 * gain)
    picture = confine(operator, picture + _smoothest(operator, centred, ridge, zeros))

    _, shown = profile.weak_noise(problem, picture, is_wary=advised)
    shown = torch.where(profile.weak_modes > 2e-3 * profile.rows, shown, 0.0)
    least_noise = problem.noise_variance.maximum(1e-6 * gain * variance)
    roughness = (operator.signal_mean(slopes(picture)) / variance).clamp(3e-3, 1.0).log() + 2.5
    phase = _smooth_phase(picture) if advised and picture.is_complex() else None
    scene = Scene(profile, False, least_noise, variance, roughness, phase)
    message = Message(picture, operator.per_signal(variance), operator.groups)
    noisy = message if phase is None else message._replace(value=picture * phase.conj())
    noise = least_noise.maximum(shown)
    return State(picture, noisy, picture, None, message, noise_variance=noise, memory=scene)


def _smooth_phase(picture: Tensor) -> Tensor | None:
    if picture.numel() == 0:  # The FFT refuses an empty batch.
        return None
    radius = frequency_radius(tuple(picture.shape[-2:]), picture.device) / _PHASE_BANDWIDTH
    smooth = torch.fft.ifft2(torch.fft.fft2(picture.detach()) * (-radius.square() / 2).exp())
    return torch.where(smooth == 0, 1, smooth.sgn())


def _smoothest(operator: Operator, y: Tensor, ridge: Tensor, like: Tensor) -> Tensor:
    if y.numel() == 0:  # The FFT refuses an empty batch.
        return like
    amplitudes = picture_spectrum(like).unsqueeze(-1)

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
