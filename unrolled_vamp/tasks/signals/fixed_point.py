"""VAMP's fixed point under a Gaussian prior, and its limit for state evolution."""

from collections.abc import Callable

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Bounds, Estimate, Message, extrinsic
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.layers.base import State
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.tasks.signals.stationary import StationaryGaussian
from unrolled_vamp.theory.evolution.stand_in import StandIn


def bisected(values: Tensor, is_low: Callable[[Tensor], Tensor]) -> Tensor:
    """The variance t up to which ``is_low(t)``, for a Gaussian with the eigenvalues ``values``.

    Bisection in log t covers 1e-12 to 1e4 times their mean, and ends within 0.5%.
    """
    t, factor = values.mean(-1, keepdim=True) * 1e-4, 1e4
    for _ in range(12):
        t, factor = torch.where(is_low(t), t * factor, t / factor), factor**0.5
    return t


def limit_start(
    gaussian: VectorMixture | StationaryGaussian,
    problem: Problem,
    x: Tensor,
    unit_noise: Tensor,
    noise_variance: float,
) -> State:
    """:class:`ConditionalStart` for large N, on the stand-in for a random matrix.

    The true x need not follow the Gaussian, and the true ``noise_variance`` need not be the
    problem's. So the true variance τ₁ of r₁ − x differs from the t₁ that the start assumes.
    """
    operator, power = problem.operator, problem.power
    assert isinstance(operator, StandIn)
    # These are the true signal's energies along the eigenvectors of the covariance.
    energies, average = gaussian.energies(x - gaussian.moments()[0]), operator.groups.mean
    values, s = gaussian.eigenvalues().double(), operator.singular_values.value
    scale = (average(energies) / values.mean()).clamp_min(1e-12)

    def iteration(t1: Tensor) -> tuple[Tensor, ...]:
        """From t₁: the Wiener gains and α₁, the LMMSE gains and 1 − α₂, and Tr(Aᴴ S⁻¹ A)/N."""
        gains = scale * values / (scale * values + t1)
        alpha = gains.mean(-1, True).clamp(1e-9, 1 - 1e-9)
        t2 = t1 * alpha / (1 - alpha)
        lmmse_gains, _, complement = operator.filter(s, t2, problem.noise_variance)
        return gains, alpha, lmmse_gains, complement, complement / t2

    t1 = bisected(
        scale * values, lambda t: (1 / (scale * values + t)).mean(-1, True) > iteration(t)[-1]
    )
    gains, alpha, lmmse_gains, complement, _ = iteration(t1)
    # Each stage is linear, so the true variances follow τ₂ = a + b τ₁ and τ₁ = c + d τ₂.
    a = average((1 - gains).square() * energies) / (1 - alpha).square()
    b = average((gains - alpha).square()) / (1 - alpha).square()
    c = operator.spectral_mean(lmmse_gains.square()) * noise_variance / complement.square()
    d = operator.spectral_mean((lmmse_gains * s - complement).square()) / complement.square()
    tau1 = (c + d * a) / (1 - d * b)
    # One more round on the stand-in itself, so that r₁'s error is correlated as it should be.
    before = Message(x + tau1.sqrt() * unit_noise, t1 / scale, operator.groups)
    wiener = gaussian.denoise(before)
    message = extrinsic(Estimate(wiener, alpha), before._replace(variance=t1))
    r = extrinsic(operator.solve(message, problem.prepared, problem.noise_variance), message).value
    variance = average((1 - gains).square() * (energies + tau1)) / (1 - alpha)
    noisy = Bounds().clip_variance(Message(r, variance, operator.groups), power)
    return State(estimate=wiener, noisy=noisy, denoised=wiener)
