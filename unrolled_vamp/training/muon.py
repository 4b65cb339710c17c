"""Adam, with orthogonalized steps for convolution kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# The momentum is Jordan et al.'s. The weight decay, and the number of channels below which a kernel
# is left to Adam, were chosen by experiment.
_MOMENTUM, _WEIGHT_DECAY, _LEAST_CHANNELS = 0.95, 0.05, 16


class Muon(torch.optim.Adam):
    """Steps each wide kernel along the orthogonal matrix nearest to its momentum.

    This is Muon (Jordan et al. 2024), scaled to share Adam's learning rates and given weight decay
    as by Liu et al. (2025). ``torch.optim.Muon`` takes neither kernels nor the other parameters.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for kernel in group["params"]:
                wide = kernel.ndim > 2 and min(kernel.shape[:2]) >= _LEAST_CHANNELS
                if not wide or kernel.grad is None or kernel.is_complex():
                    continue
                state = self.state[kernel]
                if not state:  # Adam looks for a step in every state that it loads.
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(kernel))
                momentum = state["momentum"].lerp_(kernel.grad, 1 - _MOMENTUM)
                direction = _orthogonalize(kernel.grad.lerp(momentum, _MOMENTUM).flatten(1))
                kernel.mul_(1 - group["lr"] * _WEIGHT_DECAY)
                # This gives the step a root mean square of 0.2 times the rate, like Adam's.
                rate = 0.2 * group["lr"] * max(direction.shape) ** 0.5
                kernel.sub_(direction.reshape(kernel.shape), alpha=rate)
                kernel.grad = None  # Adam skips a parameter that has no gradient.
        super().step()
        return loss


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Approximately U Vᵀ for the matrix U S Vᵀ, by five Newton-Schulz steps.

    The coefficients are Jordan et al.'s. They bring all but the smallest singular values near to 1.
    """
    matrix = (matrix / (matrix.norm() + 1e-12)).bfloat16()
    for _ in range(5):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix
