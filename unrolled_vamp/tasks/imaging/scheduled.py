"""VAMP on a schedule, for operators under which its own variances and divergences mislead."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.onsager import Rule
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.conjugate_gradients import ridge_regression
from unrolled_vamp.tasks.imaging.profile import (
    TRAITS,
    Profile,
    picture_spectrum,
    weak_energy,
)

_START_ITERATIONS = 20


class Scene(NamedTuple):
    """What the start finds out about each picture. All but ``traits`` are shaped (*batch, 1)."""

    variance: Tensor
    noise_level: Tensor
    """σ², in the picture's units."""
    traits: Tensor


def smooth_start(problem: Problem, profile: Profile, zeros: Tensor) -> State:
    """Start at the LMMSE estimate under a typical picture's spectrum.

    The noise variance is raised to what y shows in the directions that A hardly reaches: a blur
    that is inverted under too low a one drowns the picture.
    """
    operator, y = problem.operator, problem.y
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
    picture = picture + _smoothest(operator, centred, ridge, zeros)

    shown = weak_energy(operator, y - operator.product(picture), zeros)
    shown = torch.where(profile.weak_modes > 2e-3 * operator.rows, shown / profile.weak_modes, 0.0)
    noise = problem.noise_variance.maximum(shown).maximum(1e-6 * gain * variance)
    slopes = abs2(picture - picture.roll(1, -1)) + abs2(picture - picture.roll(1, -2))
    traits = [
        profile.traits.expand(*variance.shape[:-1], -1),
        (noise / (gain * variance)).clamp(1e-5, 1.0).log() / 3 + 2,
        (operator.signal_mean(slopes) / variance).clamp(3e-3, 1.0).log() + 2.5,
    ]
    scene = Scene(variance, noise / gain, torch.cat(traits, -1))
    noisy = Message(picture, operator.per_signal(variance), operator.groups)
    return State(picture, noisy, picture, None, noisy, noise_variance=noise, memory=scene)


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


class _Settings(NamedTuple):
    variance: Tensor
    linear_variance: Tensor
    last_variance: Tensor
    gain: Tensor
    reflection: Tensor
    damping: Tensor


class Scheduled(Rule):
    """A damped Onsager rule whose variances and gains are set, not measured.

        r₁ ← r₁ + d (r₂ + g (LMMSE(r₂, t₂) − r₂) − r₁)
        x₁ = denoise(r₁, t₁);    r₂ = x₁ + h (x₁ − r₁)

    g = 1/(1 − α₂) and h = α₁/(1 − α₁) are held to α < ½. Each half then at most reflects its input,
    as in Douglas-Rachford splitting, and cannot amplify an error as the textbook step does. t₁
    falls with ``progress``, from 0 to 1. Training makes all of these depend on the scene's traits.
    """

    measures = False

    def __init__(self, progress: float, is_last: bool) -> None:
        super().__init__()
        self.is_last = is_last
        self.log_share = 2 * (math.log(0.3) + progress * math.log(0.07 / 0.3))
        self.offsets = nn.Parameter(torch.zeros(7))
        self.slopes = nn.Parameter(torch.zeros(TRAITS + 2, 7))

    def _settings(self, scene: Scene, operator: Operator) -> _Settings:
        changes = self.offsets + (scene.traits.unsqueeze(-1) * self.slopes).sum(-2)
        share, noise_share, trust, last_trust = changes[..., :4].exp().split(1, -1)
        t = math.exp(self.log_share) * share * scene.variance + noise_share * scene.noise_level
        gains = (changes[..., 4:] + 1).sigmoid().split(1, -1)
        return _Settings(
            *map(operator.per_signal, (t, 2 * trust * t, 0.5 * last_trust * t, *gains))
        )

    def plan(self, state: State, problem: Problem) -> tuple[State, Problem]:
        assert state.message is not None
        variance = self._settings(state.memory, problem.operator).linear_variance
        return state._replace(message=state.message._replace(variance=variance)), problem

    def to_denoiser(self, linear: Correction, state: State, problem: Problem) -> Message:
        assert state.message is not None
        settings, before = self._settings(state.memory, problem.operator), state.noisy
        value = state.message.value + (1 + settings.gain) * linear.step
        value = before.value + settings.damping * (value - before.value)
        return Message(value, settings.variance, before.groups)

    def to_lmmse(
        self, new: State, old: State, linear: Correction | None, problem: Problem
    ) -> State:
        settings, x = self._settings(new.memory, problem.operator), new.denoised
        message = new.noisy._replace(value=x + settings.reflection * (x - new.noisy.value))
        if self.is_last:
            last = Message(x, settings.last_variance, message.groups)
            x = x + problem.operator.step(last, problem.prepared, problem.noise_variance)
        return new._replace(estimate=x, message=message)
