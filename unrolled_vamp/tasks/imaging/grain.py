"""The faint grain of an MRI scan, which the fully sampled picture has too."""

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.tasks.imaging.operators.coils import MultiCoil

_FAINT = 0.01  # of the picture's peak


def with_grain(x: Tensor, scanner: MultiCoil, residual: Tensor, noise_variance: Tensor) -> Tensor:
    """x with the picture of this k-space residual put back: all of it, if its noise is faint.

    Scans are judged against the fully sampled one, and what is smoothed away at that level is as
    much anatomy as noise. Stronger noise is put back the less, the stronger it is.
    """
    power = abs2(scanner.maps.like(x)).sum(-3)
    faint = _FAINT**2 * abs2(x).amax((-2, -1), keepdim=True).detach()
    weight = power.maximum(scanner.per_signal(noise_variance) / faint.where(faint > 0, 1))
    return x + scanner.adjoint_product(residual) / torch.where(weight > 0, weight, 1)
