"""A camera that blurs light, and then stores it on the sRGB curve or clips it at white."""

import math

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import TensorLike, as_tensor
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.transforms.diagonal import Diagonal
from unrolled_vamp.tasks.imaging.colour import opponent_colours
from unrolled_vamp.tasks.imaging.operators.blur import Blur


def to_light(values: Tensor) -> Tensor:
    """From sRGB values to linear light, by IEC 61966-2-1. White is 1 in both."""
    return torch.where(values > 0.04045, ((values.relu() + 0.055) / 1.055) ** 2.4, values / 12.92)


def to_srgb(light: Tensor) -> Tensor:
    """The inverse of :func:`to_light`."""
    return torch.where(light > 0.0031308, 1.055 * light.relu() ** (1 / 2.4) - 0.055, 12.92 * light)


def _slope(values: Tensor) -> Tensor:
    """The derivative of :func:`to_light`."""
    curved = 2.4 / 1.055 * ((values.relu() + 0.055) / 1.055) ** 1.4
    return torch.where(values > 0.04045, curved, 1 / 12.92)


class Exposure(Blur):
    """y = min(encode(kernel ∗ decode(x)), white), for one photograph shaped (H, W) or (3, H, W).

    x is in the photograph's own values, since there the noise is about even and the denoiser is at
    home. The map is not linear, so each layer solves under its :meth:`tangent` at the last
    estimate, as Gauss-Newton does. Its two products are the tangent at a flat picture, which is a
    plain blur. In colour, x and y are :func:`opponent_colours`.
    """

    def __init__(self, kernel: TensorLike, photo: Tensor, is_srgb: bool, white: float) -> None:
        super().__init__(kernel, tuple(photo.shape[-2:]))
        self.is_srgb, self.white = is_srgb, white
        self.ceiling: Tensor = torch.nn.Buffer(photo.where(photo == white, math.inf))

    def forward(self, x: TensorLike) -> Tensor:
        """The photograph of x. It is clipped only where the given one is."""
        return self._mix(self._exposed(self._mix(as_tensor(x, "x"), True)).minimum(self.ceiling))

    def _exposed(self, x: Tensor) -> Tensor:
        """The photograph of x before it is clipped, both in red, green and blue."""
        if not self.is_srgb:
            return self.product(x)
        return self.white * to_srgb(self.product(to_light(x / self.white)))

    def tangent(self, x: Tensor) -> tuple[Operator, Tensor]:
        """The J and c for which J z + c is the photograph of a z near x."""
        x = self._mix(x, inverse=True)
        x = x.relu() if self.is_srgb else x
        y = self._exposed(x)
        # A clipped pixel says only that it is at least white. Once it is, it has no more to say.
        after, before = _grey((y < self.ceiling).to(x)), torch.ones_like(_grey(x))
        if self.is_srgb:
            after, before = after / _slope(_grey(y) / self.white), _slope(_grey(x) / self.white)
        tangent = Diagonal(after) @ (self @ Diagonal(before))
        return tangent, self._mix(y.minimum(self.ceiling) - tangent.product(x))

    def _mix(self, values: Tensor, inverse: bool = False) -> Tensor:
        return opponent_colours(values, -3, inverse) if self.ceiling.ndim == 3 else values


def _grey(values: Tensor) -> Tensor:
    """The mean of the colours. They share one J, since the layers treat them as three pictures."""
    return values.mean(0) if values.ndim == 3 else values
