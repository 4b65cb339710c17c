"""The mean of x under an operator that measures it far more strongly than anything else."""

import torch
from torch import Tensor, nn

from unrolled_vamp.core.tensors import abs2, seeded
from unrolled_vamp.operators.base import Operator

# The mean is strong if ‖A·1‖²/‖A‖_F² exceeds the second limit, or the first where A already turns
# errors into white noise. Both were chosen by experiment.
_STRONG_IF_MIXING, _STRONG = 8.0, 1.6


class MeanMode(nn.Module):
    """Takes the mean of r₂ from y, under patterns of 0 and 1, blurs and other positive operators.

    A denoiser of smooth signals passes the mean whole, so the Onsager step does not remove its
    error, and the strong mode amplifies that error until VAMP diverges. Once the mean is fitted to
    y, that mode is absent from the residual, and the others act as those of a centred operator.
    A start that puts a ``MeanMode`` in the state turns this on in :class:`Onsager`.

    ``ones`` is the constant signal, in the dtype of the operator's signals.

    Attributes:
        excess: The energy of A·1 over that of a random signal of the same size.
        inverse_gain: 1/⟨AᴴA·1⟩ in each variance group, or 0 where A barely measures its mean.
        variance_factor: Fitting the mean takes energy from the residual. This factor restores it.
    """

    excess: Tensor
    inverse_gain: Tensor
    variance_factor: Tensor

    def __init__(self, operator: Operator, ones: Tensor) -> None:
        super().__init__()
        flat, energy = operator.product(ones), operator.energy(ones)
        self._keep("excess", operator.sum_measurements(abs2(flat)) / energy)
        gain = operator.groups.mean(operator.adjoint_product(flat).real)
        is_measured = gain > 0.1 * operator.per_signal(energy) / operator.columns
        self._keep("inverse_gain", torch.where(is_measured, 1 / gain, 0))
        white = torch.randn(operator.input_shape, generator=seeded(0, "level")).to(ones)
        seen = operator.product(self.fitted(operator, white + 0 * ones, 0 * flat))
        factor = energy / operator.sum_measurements(abs2(seen))
        self._keep("variance_factor", operator.per_signal(factor))

    def _keep(self, name: str, tensor: Tensor) -> None:
        self.register_buffer(name, tensor, persistent=False)

    def is_strong(self, mixes: bool) -> bool:
        """Whether the mean needs this treatment, given whether the operator ``mixes`` as it is."""
        return bool((self.excess > (_STRONG_IF_MIXING if mixes else _STRONG)).all())

    def fitted(self, operator: Operator, x: Tensor, y: Tensor) -> Tensor:
        """x plus the constant on each variance group that fits y best, where y shows it."""
        misfit = operator.groups.mean(operator.adjoint_product(y - operator.product(x)))
        return x + misfit * self.inverse_gain.to(misfit.real.dtype)
