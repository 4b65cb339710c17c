"""The last step of the picture network under the operators of MRI and CT."""

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.tasks.imaging.fields import curvature
from unrolled_vamp.tasks.imaging.operators.coils import MultiCoil

_FAINT = 0.01  # Noise is faint if its deviation is below this share of the picture's peak.
_EXACT = 0.002  # Noise below this share of y's root mean square marks a simulation.


def with_grain(x: Tensor, scanner: MultiCoil, residual: Tensor, noise_variance: Tensor) -> Tensor:
    """x with the picture of this k-space residual put back: all of it, if its noise is faint.

    Scans are judged against the fully sampled one, and what is smoothed away at that level is as
    much anatomy as noise. Stronger noise is put back the less, the stronger it is.
    """
    power = abs2(scanner.maps.like(x)).sum(-3)
    faint = _FAINT**2 * abs2(x).amax((-2, -1), keepdim=True).detach()
    weight = power.maximum(scanner.per_signal(noise_variance) / faint.where(faint > 0, 1))
    return x + scanner.adjoint_product(residual) / torch.where(weight > 0, weight, 1)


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
