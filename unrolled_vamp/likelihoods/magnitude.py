"""Magnitudes without their phases or signs."""

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Correction, Message, extrinsic
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import abs2, to_double
from unrolled_vamp.likelihoods.base import Likelihood, check_possible, with_input_noise
from unrolled_vamp.likelihoods.spectral_start import spectral_start
from unrolled_vamp.operators.base import Problem

# Beyond this concentration k, an asymptotic series gives 1 − R better than Bessel functions do.
_LARGE = 1e4
# The least 1 − α, as a share of what y = z + w would give. It was chosen by experiment.
_MIN_INFORMATION = 0.05


@register
class Magnitude(Likelihood):
    """y = |z + w|, for real or complex z: phase retrieval. y is real.

    With more measurements than unknowns, a network starts from the leading eigenvector of
    Aᴴ diag(T(y)) A, where T weighs each measurement by its size. With fewer, the call needs a
    ``start``. Magnitudes determine x only up to one phase, or one sign: see :meth:`aligned`.

    >>> from unrolled_vamp import VAMP, Gaussian, IIDGaussian
    >>> net = VAMP(IIDGaussian(200, 50, is_complex=True), Gaussian(), likelihood=Magnitude())
    >>> x = Gaussian().sample(50, generator=0, dtype=torch.complex64)
    >>> torch.allclose(net.likelihood.aligned(net(net.operator(x).abs()), x), x, atol=1e-3)
    True
    """

    # Both were chosen by experiment. Undamped, a run on complex data alternates between two
    # estimates.
    depth, damping = 100, 0.7
    needs_start = evens_rows = True

    def distort(self, noisy: Tensor, generator: torch.Generator | None) -> Tensor:
        return noisy.abs()

    def check(self, y: Tensor) -> Tensor:
        if y.is_complex():
            check_possible(y, y.imag == 0, "magnitudes are real. Pass y.abs().")
        return check_possible(
            y,
            y.real >= 0,
            "magnitudes are at least 0. For intensities that noise took below 0, pass "
            "y.clamp(min=0).sqrt().",
        )

    def correct(self, y: Tensor, message: Message, noise_variance: Tensor) -> Correction:
        y, p = y.real.double(), to_double(message.value)
        total = message.variance.double() + noise_variance
        # R, the mean cosine between z + w and p, is a function of k = y |p| / total.
        k = y * (abs2(p) + 1e-300).sqrt() / total
        ratio, spread = _on_a_circle(k) if p.is_complex() else _at_two_points(k)
        divergence = y.square() * spread / total
        moments = Correction((y.square() * ratio / total - 1) * p, divergence, 1 - divergence)
        return with_input_noise(moments, message.variance, noise_variance)

    def forward(
        self, y: Tensor, message: Message, noise_variance: Tensor, *fitted: Tensor
    ) -> Message:
        belief = _rescaled_belief(y, message, noise_variance)
        step, *shares = self.correct(y, belief, noise_variance)
        divergence, complement = map(belief.groups.mean, shares)
        # Near p = 0, 1 − α is tiny or negative, and the Onsager step divides by it.
        least = _MIN_INFORMATION * belief.variance / (belief.variance + noise_variance)
        lack = (least - complement).relu()
        return extrinsic(Correction(step, divergence - lack, complement + lack), belief)

    def refit(
        self, y: Tensor, belief: Message, noise_variance: Tensor, fitted: tuple[Tensor, ...]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        return super().refit(y, _rescaled_belief(y, belief, noise_variance), noise_variance, fitted)

    def misfit(self, y: Tensor, belief: Message, noise_variance: Tensor, *fitted: Tensor) -> Tensor:
        return (y.real - belief.value.abs()).square()

    def start(self, problem: Problem, mean: Tensor) -> Message:
        return spectral_start(problem, mean)

    def aligned(self, estimate: Tensor, x: Tensor, axes: int = 1) -> Tensor:
        overlap = (estimate.detach().conj() * x).sum(tuple(range(-axes, 0)), keepdim=True)
        turn = (overlap if estimate.is_complex() else overlap.real).sgn()
        return estimate * turn.where(turn != 0, 1)


def _rescaled_belief(y: Tensor, belief: Message, noise_variance: Tensor) -> Message:
    """The belief, scaled so that its power ⟨|p|²⟩ + v + σ² equals that of y.

    While the belief is poor, 1 − α is small, so the Onsager step would amplify any error in its
    scale.
    """
    p, v, groups = belief
    factor = (groups.mean(abs2(y)) / (groups.mean(abs2(p)) + v + noise_variance)).clamp_min(1e-12)
    return Message(p * factor.sqrt(), v * factor, groups)


def _at_two_points(k: Tensor) -> tuple[Tensor, Tensor]:
    """R / k and 1 − R² for real z, where z + w is ±y and R = tanh(k)."""
    k = k.clamp_min(1e-10)
    return k.tanh() / k, 4 * (2 * k).sigmoid() * (-2 * k).sigmoid()


def _on_a_circle(k: Tensor) -> tuple[Tensor, Tensor]:
    """R / k and 1 − R² for complex z, where z + w is on a circle and R = I₁(2k) / I₀(2k)."""
    k = k.clamp_min(1e-10)
    body, tail = 2 * k.clamp(max=_LARGE), 2 * k.clamp(min=_LARGE)
    cosine = torch.special.i1e(body) / torch.special.i0e(body)
    gap = torch.where(k > _LARGE, (1 + 0.25 / tail) / (2 * tail), 1 - cosine)
    return torch.where(k > _LARGE, 1 - gap, cosine) / k, gap * (2 - gap)
