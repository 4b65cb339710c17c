"""Magnitudes without their phases or signs."""

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Correction, Message, extrinsic
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import abs2, to_double, to_precision
from unrolled_vamp.likelihoods.base import Likelihood, refuse
from unrolled_vamp.likelihoods.spectral_start import spectral_start
from unrolled_vamp.operators.base import Problem

_LARGE = 1e4  # Past this k, 1 − R is more exact from its series than from the Bessel functions.


@register
class Magnitude(Likelihood):
    """y = |z + w|, for real or complex z: phase retrieval. y is real.

    A network starts spectrally where there are more measurements than unknowns, and otherwise
    needs a ``start``. It finds x up to one phase, or one sign: see :meth:`aligned`.

    >>> from unrolled_vamp import VAMP, Gaussian, IIDGaussian
    >>> net = VAMP(IIDGaussian(200, 50, is_complex=True), Gaussian(), likelihood=Magnitude())
    >>> x = Gaussian().sample(50, generator=0, dtype=torch.complex64)
    >>> torch.allclose(net.likelihood.aligned(net(net.operator(x).abs()), x), x, atol=1e-3)
    True
    """

    depth, damping = 100, 0.7  # Undamped, it swings between two estimates on complex data.
    needs_start = True

    def distort(self, noisy: Tensor, generator: torch.Generator | None) -> Tensor:
        return noisy.abs()

    def check(self, y: Tensor) -> Tensor:
        if y.is_complex():
            refuse(y, y.imag != 0, "magnitudes are real. Pass y.abs().")
        refuse(
            y,
            ~(y.real.isfinite() & (y.real >= 0)),
            "magnitudes are finite and at least 0. For intensities that noise took below 0, pass "
            "y.clamp(min=0).sqrt().",
        )
        return y

    def correct(self, y: Tensor, message: Message, noise_variance: Tensor) -> Correction:
        y, p = y.real.double(), to_double(message.value)
        total = message.variance.double() + noise_variance
        # R, the mean cosine between z + w and p, is a function of k = y |p| / total.
        k = y * (abs2(p) + 1e-300).sqrt() / total
        ratio, doubt = _on_a_circle(k) if p.is_complex() else _at_two_points(k)
        gain, kept = message.variance / total, y.square() * doubt / total
        result = (
            gain * (y.square() * ratio / total - 1) * p,
            noise_variance / total + gain * kept,
            gain * (1 - kept),
        )
        return Correction(*(to_precision(each, message.value) for each in result))

    def forward(
        self, y: Tensor, message: Message, noise_variance: Tensor, *fitted: Tensor
    ) -> Message:
        belief = _as_strong_as(y, message, noise_variance)
        step, *shares = self.correct(y, belief, noise_variance)
        divergence, complement = map(belief.groups.mean, shares)
        # Near p = 0, 1 − α may even be negative. Hold it to a share of what z + w would give.
        lack = (0.05 * belief.variance / (belief.variance + noise_variance) - complement).relu()
        return extrinsic(Correction(step, divergence - lack, complement + lack), belief)

    def refit(
        self, y: Tensor, belief: Message, noise_variance: Tensor, fitted: tuple[Tensor, ...]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        return super().refit(y, _as_strong_as(y, belief, noise_variance), noise_variance, fitted)

    def misfit(self, y: Tensor, belief: Message, noise_variance: Tensor) -> Tensor:
        return (y.real - belief.value.abs()).square()

    def start(self, problem: Problem, mean: Tensor) -> Message:
        return spectral_start(problem, mean)

    def aligned(self, estimate: Tensor, x: Tensor, axes: int = 1) -> Tensor:
        overlap = (estimate.detach().conj() * x).sum(tuple(range(-axes, 0)), keepdim=True)
        turn = (overlap if estimate.is_complex() else overlap.real).sgn()
        return estimate * turn.where(turn != 0, 1)


def _as_strong_as(y: Tensor, belief: Message, noise_variance: Tensor) -> Message:
    """The belief, scaled to the power that y shows.

    While it is poor, 1 − α is small, and would turn any error in its size into a larger one.
    """
    p, v, groups = belief
    factor = (groups.mean(abs2(y)) / (groups.mean(abs2(p)) + v + noise_variance)).clamp_min(1e-12)
    return Message(p * factor.sqrt(), v * factor, groups)


def _at_two_points(k: Tensor) -> tuple[Tensor, Tensor]:
    """R / k and 1 − R², for R = tanh(k)."""
    k = k.clamp_min(1e-10)
    return k.tanh() / k, 4 * (2 * k).sigmoid() * (-2 * k).sigmoid()


def _on_a_circle(k: Tensor) -> tuple[Tensor, Tensor]:
    """R / k and 1 − R², for R = I₁(2k) / I₀(2k)."""
    k = k.clamp_min(1e-10)
    body, tail = 2 * k.clamp(max=_LARGE), 2 * k.clamp(min=_LARGE)
    cosine = torch.special.i1e(body) / torch.special.i0e(body)
    gap = torch.where(k > _LARGE, (1 + 0.25 / tail) / (2 * tail), 1 - cosine)
    return torch.where(k > _LARGE, 1 - gap, cosine) / k, gap * (2 - gap)
