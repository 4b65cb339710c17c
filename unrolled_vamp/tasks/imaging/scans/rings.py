"""Detectors that are each a little off in every view, which would put rings into the picture.

With offsets of variance τ² in V views, the noise in a detector's mean over the views has the
variance σ²/V + τ². Scaling that mean by σ/√(σ² + V τ²) makes the noise white again. The denoiser
then supplies what the means no longer tell: the fine detail that is symmetric about the axis.
"""

from typing import Any

import numpy as np
import scipy.stats
import torch
from torch import Tensor

from unrolled_vamp.operators.transforms.fast import dct, inverse_dct
from unrolled_vamp.tasks.imaging.operators.radon import Radon

# Below about this many cycles a detector the means are kept, since the object outweighs the offsets
# there and conjugate gradients would be slow without them.
_BANDWIDTH = 0.04
_LEAST_NOISE = 1e-3  # The model of pixels errs by about this share of the sinogram's peak.


def trust_in_means(sinogram: np.ndarray) -> float:
    """σ/√(σ² + V τ²), from how much rougher the mean view is than white noise would leave it."""
    bends = np.diff(sinogram, 4) / np.sqrt(70)  # This keeps the variance of white noise.
    mean = scipy.stats.trim_mean(bends, 0.1)  # Spikes in single views are no offsets.
    noise = np.hypot(np.median(abs(bends - mean)), _LEAST_NOISE * np.ptp(sinogram))
    shown = np.sqrt(len(bends)) * np.median(abs(mean))
    return float(noise / shown) if shown > noise else 1.0


class RadonWithOffsets(Radon):
    """:class:`Radon`, followed by :meth:`whiten`, through which y must pass as well."""

    def __init__(self, trust: float, *arguments: Any, **options: Any) -> None:
        self.trust = trust
        super().__init__(*arguments, **options)

    def whiten(self, y: Tensor) -> Tensor:
        """y, with the fine detail of its mean view scaled by ``trust``. The map is symmetric."""
        if self.trust == 1:
            return y
        frequency = torch.arange(y.shape[-1], device=y.device) / (2 * y.shape[-1])
        kept = (-(frequency / _BANDWIDTH).square()).exp().clamp_min(self.trust)
        return y - inverse_dct((1 - kept) * dct(y.mean(-2, keepdim=True)))

    def product(self, x: Tensor) -> Tensor:
        return self.whiten(super().product(x))

    def adjoint_product(self, y: Tensor) -> Tensor:
        return super().adjoint_product(self.whiten(y))
