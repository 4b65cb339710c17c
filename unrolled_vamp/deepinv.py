"""Adapters between this library and deepinv (https://deepinv.github.io), which is not imported."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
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


class Reconstructor(nn.Module):
    """A network as ``model(y, physics)``, for deepinv's ``Trainer`` and ``test``.

    The noise variance is the square of the physics' Gaussian ``sigma``, or else the network's own.
    """

    def __init__(self, network: Network, **options: Any) -> None:
        super().__init__()
        self.network, self.options = network, options

    def forward(self, y: Tensor, physics: Any, **_: Any) -> Tensor:
        # A Trainer changes the physics in place between batches, so nothing about it is kept.
        operator = physics_operator(physics, y, **self.options)
        sigma = getattr(physics.noise_model, "sigma", None)
        return self.network(y, operator, None if sigma is None else torch.as_tensor(sigma) ** 2)


class DeepinvDenoiser(ProbedDenoiser):
    """A deepinv denoiser, ``denoiser(x, sigma)``, in our layers. It runs in evaluation mode.

    Signals shaped (C, H, W) are passed as they are, and (H, W) ones as one channel. Each picture
    gets one σ: the root of its mean variance.
    """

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
