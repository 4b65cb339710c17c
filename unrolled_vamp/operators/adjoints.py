"""Adjoints and autograd: finding an adjoint, checking one, and using one as a gradient."""

from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.entries import Map
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import is_concrete, normal_like, seeded, to_complex, to_precision


class LinearMap(torch.autograd.Function):
    """``LinearMap.apply(x, forward, adjoint)`` is ``forward(x)``, with ``adjoint`` as its gradient.

    It serves linear maps that autograd cannot see into, or would differentiate slowly.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, forward: Map, adjoint: Map) -> Tensor:
        context.maps, context.is_complex = (adjoint, forward), x.is_complex()
        return forward(x.detach()).clone()  # A view could not be changed in place afterwards.

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        gradient = LinearMap.apply(gradients[0], *context.maps)
        return gradient if context.is_complex else gradient.real, None, None


class AutogradAdjoint:
    """y ↦ Aᴴ y, computed as the vector-Jacobian product of a linear function ``forward``.

    ``x`` is an example of a batch that ``forward`` takes. With ``may_be_complex``, signals count as
    complex although ``x`` is real, if ``forward`` returns complex values and is linear over the
    complex numbers.
    """

    def __init__(self, forward: Map, x: Tensor, may_be_complex: bool) -> None:
        self.forward, self.shape = forward, x.shape[1:]
        with torch.no_grad():
            y = _call_checked("forward", forward, x)
            self.is_complex = x.is_complex() or (
                may_be_complex and y.is_complex() and _is_complex_linear(forward, x, y)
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
        # The result needs a graph only if y, or a weight inside forward, requires a gradient.
        keep = torch.is_grad_enabled() and (y.requires_grad or self.forward(x).requires_grad)
        with torch.inference_mode(False), torch.enable_grad():
            x = x.clone().requires_grad_()
            return torch.autograd.grad(self.forward(x), x, y.clone(), create_graph=keep)[0]


def _is_complex_linear(forward: Map, x: Tensor, y: Tensor) -> bool:
    """Whether A (i x) = i A x."""
    try:
        return bool((forward(1j * x) - 1j * y).norm() <= 0.01 * y.norm())
    except (RuntimeError, TypeError):
        return False


@torch.no_grad()
def check_pair(forward: Map, adjoint: Map, x: Tensor) -> tuple[Tensor, Tensor]:
    """Check that ⟨A x, y⟩ = ⟨x, Aᴴ y⟩ for each signal of x, and return A x and Aᴴ A x."""
    y = _call_checked("forward", forward, x)
    back = _call_checked("adjoint", adjoint, y)
    if back.shape != x.shape:
        raise InputError(
            f"adjoint must return the shape {tuple(x.shape)}, not {tuple(back.shape)}."
        )
    if back.is_complex() and not x.is_complex():
        return check_pair(forward, adjoint, to_complex(x) + 1j * x.roll(1, -1))
    # y = A x best reveals a wrong factor. A random y reveals an error outside the range of A.
    noise = normal_like(y, seeded(1, "adjoint"))
    for target, returned in ((y, back), (noise, _call_checked("adjoint", adjoint, noise))):
        terms = (y.conj() * target).real.flatten(1).double()
        left, right = terms.sum(1), (x.conj() * returned).real.flatten(1).double().sum(1)
        wrong = ~((left - right).abs() <= 0.01 * (terms.norm(dim=1) + 0.1 * left.abs()))
        if wrong.any() and isinstance(adjoint, AutogradAdjoint):
            raise InputError(
                "forward is not linear, so it has no adjoint. Look for a bias, an absolute value, "
                "clipping or added noise. Subtract any constant part from y."
            )
        if wrong.any():
            raise InputError(
                f"adjoint is not the adjoint of forward: for some x, ⟨A x, y⟩ = "
                f"{left[wrong][0]:.6g} but ⟨x, Aᴴ y⟩ = {right[wrong][0]:.6g}. Look for an inverse "
                'in place of the transpose, an FFT without norm="ortho", or an unflipped kernel.'
            )
    return y, back


def _call_checked(name: str, function: Map, values: Tensor) -> Tensor:
    """Call a user's function, and explain any failure in terms of what it must take and return."""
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
