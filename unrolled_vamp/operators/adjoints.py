"""The adjoint of a user's function: found by autograd, and checked."""

from collections.abc import Callable

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import is_concrete, seeded, to_complex, to_precision

Map = Callable[[Tensor], Tensor]

_NOT_LINEAR = (
    "forward is not linear, so it has no adjoint. Look for a bias, an absolute value, clipping or "
    "added noise. Subtract any constant part from y."
)


class AutogradAdjoint:
    """y ↦ Aᴴ y, as the gradient of a linear ``forward`` that takes batches like x.

    With ``may_be_complex``, signals are complex if ``forward`` gives complex values and takes them.
    """

    def __init__(self, forward: Map, x: Tensor, may_be_complex: bool) -> None:
        self.forward, self.shape = forward, x.shape[1:]
        with torch.no_grad():
            y = _try("forward", forward, x)
            self.is_complex = x.is_complex() or (
                may_be_complex and y.is_complex() and _turns_with_x(forward, x, y)
            )
        try:
            self(y)
        except RuntimeError as error:
            raise InputError(
                f"Autograd cannot find the adjoint of forward: {error} Write forward with torch's "
                "operations, or pass its adjoint too."
            ) from error

    def __call__(self, y: Tensor) -> Tensor:
        x = torch.zeros(len(y), *self.shape, device=y.device)
        x = to_precision(to_complex(x) if self.is_complex else x, y)
        if not is_concrete(y):
            return torch.func.vjp(self.forward, x)[1](y)[0]
        # A graph is kept only if it leads somewhere: to y, or to weights of forward's own.
        keep = torch.is_grad_enabled() and (y.requires_grad or self.forward(x).requires_grad)
        with torch.inference_mode(False), torch.enable_grad():
            x = x.clone().requires_grad_()
            return torch.autograd.grad(self.forward(x), x, y.clone(), create_graph=keep)[0]


def _turns_with_x(forward: Map, x: Tensor, y: Tensor) -> bool:
    """Whether A (i x) = i A x."""
    try:
        return bool((forward(1j * x) - 1j * y).norm() <= 0.01 * y.norm())
    except (RuntimeError, TypeError):
        return False


@torch.no_grad()
def check_pair(forward: Map, adjoint: Map, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return A x and Aᴴ A x, having seen that ⟨A x, y⟩ = ⟨x, Aᴴ y⟩ for each signal."""
    y = _try("forward", forward, x)
    back = _try("adjoint", adjoint, y)
    if back.shape != x.shape:
        raise InputError(
            f"adjoint must return the shape {tuple(x.shape)}, not {tuple(back.shape)}."
        )
    if back.is_complex() and not x.is_complex():
        return check_pair(forward, adjoint, to_complex(x) + 1j * x.roll(1, -1))
    # y = A x shows a wrong factor best, and a random y an adjoint that is wrong off A's range.
    noise = torch.randn(y.shape, generator=seeded(1, "adjoint"), dtype=y.dtype).to(y.device)
    for target, returned in ((y, back), (noise, _try("adjoint", adjoint, noise))):
        terms = (y.conj() * target).real.flatten(1).double()
        left, right = terms.sum(1), (x.conj() * returned).real.flatten(1).double().sum(1)
        wrong = ~((left - right).abs() <= 0.01 * (terms.norm(dim=1) + 0.1 * left.abs()))
        if wrong.any() and isinstance(adjoint, AutogradAdjoint):
            raise InputError(_NOT_LINEAR)
        if wrong.any():
            raise InputError(
                f"adjoint is not the adjoint of forward: for some x, ⟨A x, y⟩ = "
                f"{left[wrong][0]:.6g} but ⟨x, Aᴴ y⟩ = {right[wrong][0]:.6g}. Look for an inverse "
                'in place of the transpose, an FFT without norm="ortho", or an unflipped kernel.'
            )
    return y, back


def _try(name: str, function: Map, values: Tensor) -> Tensor:
    needs = f"{name} must take a {values.dtype} batch of shape {tuple(values.shape)}"
    try:
        result = function(values)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"{needs}, but it failed: {error}. If it needs another precision, pass dtype."
        ) from error
    if not isinstance(result, Tensor) or result.ndim < 2 or len(result) != len(values):
        raise InputError(f"{needs} and return a tensor with the same first axis.")
    return result
