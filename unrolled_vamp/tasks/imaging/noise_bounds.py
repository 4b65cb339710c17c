"""Bounds on σ² where the learned finder errs: under uneven weights, and under a wrong kernel."""

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.mean_mode import MeanMode
from unrolled_vamp.layers.onsager import residual_variance
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.transforms.patterns import frequency_radius
from unrolled_vamp.tasks.imaging.operator_features import weaker_part
from unrolled_vamp.tasks.imaging.start import ImageState

# The picture's error may leave these multiples of what is expected in the weaker modes.
_LEAK_FACTORS = 1.02, 0.9
# Noise below this share of the residual cannot be ruled out. Under very uneven weights, to take it
# for none would invert the weakest modes, whose noise would then ruin the picture.
_LEAST_SHARE = 5e-4
# These three were chosen on simulated camera shake. Above this many cycles per pixel, a blurred
# picture is mostly noise. Exact kernels seldom exceed chance by this factor. And the estimate
# absorbs most of a kernel's error, so that the residual shows only this share of it.
_BAND, _CHANCE, _SHOWN = 0.35, 1.2, 1 / 30


def mixing_bounds(state: State, problem: Problem) -> tuple[Tensor, Tensor]:
    """The least and the largest σ² that the residual allows, under an operator that mixes.

    Mode i of the residual y − A r₂ has the variance sᵢ² t₂ + σ². Weights make the sᵢ differ, and
    then its energy in all modes and in the weaker ones are two equations for t₂ and σ².
    """
    operator, features, message = problem.operator, state.get(ImageState).operator, state.message
    assert message is not None
    total, residual = operator.sum_measurements, problem.y - operator.product(message.value)
    shown = total(features.live * abs2(weaker_part(operator, residual, problem.zeros())))
    # If there were no noise, the error of r₂ would leave this much in the weaker modes.
    variance = residual_variance(message, state.find(MeanMode), problem)
    leak = operator.columns * operator.signal_mean(variance * features.leaks)
    level, modes = total(abs2(residual)) / features.rows, features.weaker_modes
    # This is 0 if the sᵢ are all alike. The two equations are then one, and the bounds are wide.
    unevenness = 1 - leak / (level * modes + 1e-30)
    least, most = (
        (shown - factor * leak) / (modes * (1 - factor * (1 - unevenness)).clamp_min(0.1))
        for factor in _LEAK_FACTORS
    )
    least = least.maximum(_LEAST_SHARE * level * (2 * unevenness - 1).relu())
    return least, most.maximum(least)


def kernel_error_floor(state: State, problem: Problem, side: int) -> Tensor:
    """The variance of what a roughly known kernel of this ``side`` gets wrong in y.

    A deblurred picture keeps the kernel's error as echoes, and the first denoiser removes a part of
    them. So the residual y − A x₁ correlates with shifted copies of A x₁. Plain smoothing does that
    too, but alike in opposite directions. Only the odd part of the correlation counts, therefore,
    and only as far as it is larger at lags within the kernel than at those just beyond.
    """
    seen = problem.operator.product(state.denoised)
    if seen.is_complex() or seen.numel() == 0:  # The FFT refuses an empty batch.
        return torch.zeros_like(problem.noise_variance)
    down, across = (torch.linspace(0, torch.pi, n).to(seen).sin() for n in seen.shape[-2:])
    residual, radius = problem.y - seen, frequency_radius(seen.shape[-2:], seen.device)
    # The window hides the borders. Spectra are kept as real pairs, which ONNX can express.
    spectra = torch.view_as_real(torch.fft.fft2(torch.stack([residual, seen]) * down.outer(across)))
    # Only phases count, or a few strong edges would decide.
    one, other = spectra / spectra.square().sum(-1, keepdim=True).sqrt().clamp_min(1e-30)
    odd = (one[..., 1] * other[..., 0] - one[..., 0] * other[..., 1]) * (radius < _BAND)
    energy = torch.view_as_real(torch.fft.fft2(odd)).square().sum(-1)
    rows, columns = ((torch.arange(n).to(seen) + n // 2) % n - n // 2 for n in seen.shape[-2:])
    lags = (rows[:, None].square() + columns.square()).sqrt() / (0.6 * side)
    near, far, total = lags < 1, (lags >= 1) & (lags < 2), problem.operator.sum_measurements
    # In a small picture the window itself favours short lags, so the bar is higher there.
    bar = (_CHANCE + 15 * near.to(seen).mean()) * near.sum() / far.sum()
    share = total(energy * (1.0 * near - bar * far)) / total(energy)
    # A kernel as large as y leaves no lags beyond it, and a blank y has no energy.
    return share.nan_to_num(0) * total(abs2(residual)) / problem.operator.rows / _SHOWN
