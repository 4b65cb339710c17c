"""VAMP on a schedule, for operators under which its own variances and divergences mislead."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.operators.base import Measurement, Operator
from unrolled_vamp.operators.conjugate_gradients import ridge_regression
from unrolled_vamp.operators.iterative import lmmse_step
from unrolled_vamp.tasks.imaging.profile import (
    TRAITS,
    Profile,
    picture_spectrum,
    signal_mean,
    weak_energy,
)

_START_ITERATIONS = 20


class Scene(NamedTuple):
    """What the start finds out about each picture. All but ``traits`` are shaped (*batch, 1)."""

    variance: Tensor
    noise_variance: Tensor
    """σ², in y's units."""
    noise_level: Tensor
    """σ², in the picture's units."""
    traits: Tensor


class ScheduledState(NamedTuple):
    """What a scheduled step leaves: x₁, the (r₁, t₁) that gave it, and the next r₂."""

    estimate: Tensor
    noisy: Message
    passed_on: Tensor
    scene: Scene


def smooth_start(measurement: Measurement, profile: Profile, zeros: Tensor) -> ScheduledState:
    """Start at the LMMSE estimate under a typical picture's spectrum.

    The noise variance is raised to what y shows in the directions that A hardly reaches: a blur
    that is inverted under too low a one drowns the picture.
    """
    operator, y = measurement.operator, measurement.y
    total, gain = operator.sum_measurements, profile.picture_energy / operator.columns
    picture = zeros
    if profile.sees_mean:
        flat = operator.product(torch.ones_like(zeros))
        mean = operator.per_signal(total(flat.conj() * y) / total(abs2(flat)))
        picture = zeros + (mean if zeros.is_complex() else mean.real)
    centred = y - operator.product(picture)
    least = 1e-10 * signal_mean(operator, measurement.power)
    variance = total(abs2(centred)) / profile.picture_energy + least
    ridge = torch.maximum(measurement.noise_variance / variance, 2e-3 * gain)
    picture = picture + _smoothest(operator, centred, ridge, zeros)

    shown = weak_energy(operator, y - operator.product(picture), zeros)
    shown = torch.where(profile.weak_modes > 2e-3 * operator.rows, shown / profile.weak_modes, 0.0)
    noise = measurement.noise_variance.maximum(shown).maximum(1e-6 * gain * variance)
    slopes = abs2(picture - picture.roll(1, -1)) + abs2(picture - picture.roll(1, -2))
    traits = [
        profile.traits.expand(*variance.shape[:-1], -1),
        (noise / (gain * variance)).clamp(1e-5, 1.0).log() / 3 + 2,
        (signal_mean(operator, slopes) / variance).clamp(3e-3, 1.0).log() + 2.5,
    ]
    scene = Scene(variance, noise, noise / gain, torch.cat(traits, -1))
    noisy = Message(picture, operator.per_signal(variance), operator.groups)
    return ScheduledState(picture, noisy, picture, scene)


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


class ScheduledStep(nn.Module):
    """A damped VAMP iteration whose variances and Onsager gains are set, not measured.

        r₁ ← r₁ + d (r₂ + g (LMMSE(r₂, t₂) − r₂) − r₁)
        x₁ = denoise(r₁, t₁);    r₂ = x₁ + h (x₁ − r₁)

    g = 1/(1 − α₂) and h = α₁/(1 − α₁) are held to α < ½. Each half then at most reflects its input,
    as in Douglas-Rachford splitting, and cannot amplify an error as the textbook step does. t₁
    falls with ``progress``, from 0 to 1. Training makes all of these depend on the scene's traits.
    """

    def __init__(self, progress: float) -> None:
        super().__init__()
        self.log_share = 2 * (math.log(0.3) + progress * math.log(0.07 / 0.3))
        self.offsets = nn.Parameter(torch.zeros(7))
        self.slopes = nn.Parameter(torch.zeros(TRAITS + 2, 7))

    def forward(
        self, state: ScheduledState, measurement: Measurement, denoiser: Denoiser, is_last: bool
    ) -> ScheduledState:
        operator, scene = measurement.operator, state.scene
        changes = self.offsets + (scene.traits.unsqueeze(-1) * self.slopes).sum(-2)
        share, noise_share, trust, last_trust = changes[..., :4].exp().split(1, -1)
        gain, reflection, damping = map(
            operator.per_signal, (changes[..., 4:] + 1).sigmoid().split(1, -1)
        )
        variance = (
            math.exp(self.log_share) * share * scene.variance + noise_share * scene.noise_level
        )

        def step(value: Tensor, assumed: Tensor) -> Tensor:
            message = Message(value, operator.per_signal(assumed), operator.groups)
            return lmmse_step(operator, message, measurement.prepared, scene.noise_variance)

        value = state.passed_on + (1 + gain) * step(state.passed_on, 2 * trust * variance)
        value = state.noisy.value + damping * (value - state.noisy.value)
        noisy = Message(value, operator.per_signal(variance), operator.groups)
        estimate = denoiser.denoise(noisy)
        passed_on = estimate + reflection * (estimate - value)
        if is_last:
            estimate = estimate + step(estimate, 0.5 * last_trust * variance)
        return ScheduledState(estimate, noisy, passed_on, scene)
