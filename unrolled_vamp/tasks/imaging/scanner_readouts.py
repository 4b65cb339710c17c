"""The last step of the picture network under the operator of CT."""

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.tasks.imaging.fields import curvature

_EXACT = 0.002  # Noise below this share of y's root mean square marks a simulation.


def pixel_means(x: Tensor, y: Tensor, noise_variance: Tensor) -> Tensor:
    """A tomogram's mean over each pixel, from the values that ``Radon`` interpolates between.

    Interpolation blurs by sinc², so the values that fit a real object's shadows are too sharp by as
    much. Exact data can only have been made from such values, and there they are left as they are.
    """
    noise, exact = noise_variance.unsqueeze(-1), _EXACT**2 * abs2(y).mean((-2, -1), keepdim=True)
    share = noise / torch.where(noise > 0, noise + exact, 1)
    for axis in (-2, -1):
        first, last = x.narrow(axis, 0, 1), x.narrow(axis, -1, 1)
        bends = curvature(torch.cat([first, x, last], axis), axis).narrow(axis, 1, x.shape[axis])
        x = x + share / 12 * bends
    return x
