"""Adapters between this library and deepinv (https://deepinv.github.io), which is not imported."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import seeded
from unrolled_vamp.denoisers.probed import ProbedDenoiser
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.matrix_free import MatrixFree


def physics_operator(physics: Any, y: Tensor, **options: Any) -> MatrixFree:
    """A linear physics as an operator for the batch y, shaped (B, ...). Its signals are (C, H, W).

    The physics may hold a mask or a kernel for each of the B signals. ``options`` go to
    :class:`MatrixFree`.
    """
    if not hasattr(physics, "A_adjoint") or not isinstance(y, Tensor):
        raise InputError(
            "Message passing needs a LinearPhysics whose measurements are one tensor, not a "
            f"{type(physics).__name__} with a {type(y).__name__}."
        )
    with torch.no_grad():
        x = physics.A_adjoint(y)
    settings = {"dtype": x.dtype, "device": y.device, "batch": len(y)} | options
    return MatrixFree(physics.A, physics.A_adjoint, x.shape[1:], **settings)


class DeepinvReconstructor(nn.Module):
    """A network as ``model(y, physics)``, for deepinv's ``Trainer`` and ``test``.

    It is named after deepinv's base class, and is unrelated to `unrolled_vamp.Reconstructor`.
    Each signal's noise variance is the mean over its measurements, under the physics' noise model.
    Where that model does not fix the level, the network is called without one.
    """

    def __init__(self, network: Network, **options: Any) -> None:
        super().__init__()
        self.network, self.options = network, options

    def forward(self, y: Tensor, physics: Any, **_: Any) -> Tensor:
        # A Trainer changes the physics in place between batches, so the operator is built anew.
        operator = physics_operator(physics, y, **self.options)
        unbiased, variances = _as_additive_noise(physics.noise_model, y)
        if variances is None:
            return self.network(y, operator)
        with torch.no_grad():  # Under a mask, y holds zeros that are no measurements.
            probe = torch.randn(len(y), *operator.input_shape, generator=seeded(0, "measured"))
            measured = operator(probe.to(y.device)) != 0
            totals = variances.where(measured, 0).flatten(1).sum(1).clamp_min(0)
            variance = totals / measured.flatten(1).sum(1).clamp_min(1)
        return self.network(unbiased.where(measured, y), operator, variance)


Reconstructor = DeepinvReconstructor
"""The same class, under the name that deepinv gives to models of this kind."""


def _as_additive_noise(model: Any, y: Tensor) -> tuple[Tensor, Tensor | None]:
    """y as A x plus noise of mean zero, and an unbiased estimate of each entry's noise variance."""

    def setting(name: str) -> Tensor:  # One number, or one for each signal.
        value = torch.as_tensor(getattr(model, name, 0.0), device=y.device)
        return value.reshape(value.shape + (1,) * (y.ndim - value.ndim))

    kinds = {kind.__name__ for kind in type(model).__mro__}
    if "UniformNoise" in kinds:
        return y, setting("a") ** 2 / 3
    if "LaplaceNoise" in kinds:
        return y, 2 * setting("b") ** 2
    if "GammaNoise" in kinds:
        return y, y**2 / (setting("l") + 1)
    if "FisherTippettNoise" in kinds:
        looks = setting("l")
        return y - looks.digamma() + looks.log(), looks.polygamma(1)
    if "LogPoissonNoise" in kinds:
        return y, (setting("mu") * y).exp() / (setting("N0") * setting("mu") ** 2)
    if "SaltPepperNoise" in kinds:
        salt, kept = setting("s"), 1 - setting("s") - setting("p")
        unbiased = (y - salt) / kept
        return unbiased, unbiased**2 - (y**2 - salt) / kept
    if hasattr(model, "gain"):  # Poisson, with or without a Gaussian part
        scaled = y if getattr(model, "normalize", True) else setting("gain") * y
        return scaled, setting("gain") * scaled + setting("sigma") ** 2
    return y, None if getattr(model, "sigma", None) is None else setting("sigma") ** 2


class DeepinvDenoiser(ProbedDenoiser):
    """A deepinv denoiser, ``denoiser(x, sigma)``, in our layers. It runs in evaluation mode.

    Signals shaped (C, H, W) are passed as they are, and (H, W) ones as one channel. Each picture
    gets one σ: the root of its mean variance.
    """

    for_pictures = True

    def __init__(self, denoiser: Callable[[Tensor, Tensor], Tensor], step: float = 0.2) -> None:
        super().__init__(step)
        self.denoiser = denoiser
        self.train(False)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def denoise(self, message: Message) -> Tensor:
        r, variance, groups = message
        if groups.axes not in (2, 3):
            raise InputError("A deepinv denoiser needs signals shaped (H, W) or (C, H, W).")
        pictures = r.reshape(-1, r.shape[-3] if groups.axes == 3 else 1, *r.shape[-2:])
        sigma = variance.expand(r.shape).reshape(len(pictures), -1).mean(1).sqrt()
        return self.denoiser(pictures, sigma).reshape(r.shape)
