"""AMP without its Onsager term, which shows what that term is for."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.registry import register
from unrolled_vamp.layers.amp import AMPLayer, AMPState
from unrolled_vamp.networks.amp import AMP
from unrolled_vamp.operators.base import Measurement


class UncorrectedLayer(AMPLayer):
    """An :class:`AMPLayer` that takes the plain residual z = y − A x."""

    def forward(self, state: AMPState, measurement: Measurement) -> AMPState:
        residual = measurement.y - measurement.operator.product(state.estimate)
        return super().forward(state._replace(residual=residual), measurement)


@register
class UncorrectedAMP(AMP):
    """x ← g(x + Aᴴ z, ‖z‖²/M) with z = y − A x.

    On one matrix its error is correlated with A, and it stalls or diverges. On a fresh matrix at
    each step it follows AMP's state evolution: see ``theory.fresh_matrix_estimates``.

    >>> from unrolled_vamp import BernoulliGaussian, IIDGaussian
    >>> prior = BernoulliGaussian(0.1)
    >>> net, x = UncorrectedAMP(IIDGaussian(250, 500), prior), prior.sample(500, generator=0)
    >>> bool(net.trace(net.operator(x)).diverged[-1])
    True
    """

    def __init__(
        self, operator: Any, denoiser: Denoiser | Callable[..., Tensor], depth: int = 25
    ) -> None:
        super().__init__(operator, denoiser, depth)
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, AMPLayer)
            self.layers[index] = UncorrectedLayer(layer.denoiser, layer.noise)
