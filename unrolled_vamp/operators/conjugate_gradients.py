"""Ridge regression by conjugate gradients, for each signal of a batch on its own."""

from collections.abc import Callable

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2, is_concrete

Map = Callable[[Tensor], Tensor]


def ridge_regression(
    product: Map,
    adjoint: Map,
    target: Tensor,
    ridge: Tensor,
    iterations: int,
    tolerance: float = 0.0,
    guess: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The z that minimizes ‖target − B z‖² + ridge ‖z‖², by CGLS, and the gradient left over.

    ``ridge`` is (*batch, 1). A signal stops once its gradient has fallen by ``tolerance``, so its
    result does not depend on the rest of the batch. The start is the best multiple of ``guess``.
    """
    batch = ridge.shape[:-1]

    def total(field: Tensor) -> Tensor:
        return field.flatten(len(batch)).sum(-1, keepdim=True)

    def times(number: Tensor, field: Tensor) -> Tensor:
        return number.reshape(*batch, *(1,) * (field.ndim - len(batch))) * field

    def quotient(top: Tensor, bottom: Tensor, valid: Tensor) -> Tensor:
        return torch.where(valid, top / torch.where(valid, bottom, 1), 0)

    def advance(z: Tensor, residual: Tensor, along: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        image = product(along)
        curvature = total(abs2(image)) + ridge * total(abs2(along))
        length = quotient(slope, curvature, curvature > 0)
        return z + times(length, along), residual - times(length, image)

    gradient = adjoint(target)
    first = total(abs2(gradient))
    # Past rounding error, further steps wander off into the null space.
    enough = first * max(tolerance, 8 * torch.finfo(first.dtype).eps) ** 2
    z, residual = torch.zeros_like(gradient), target
    if guess is not None:
        z, residual = advance(z, residual, guess, total((guess.conj() * gradient).real))
        gradient = adjoint(residual) - times(ridge, z)
    direction, size = gradient, total(abs2(gradient))
    for _ in range(iterations):
        active = size > enough
        if tolerance and is_concrete(active) and not active.any():
            break
        z, residual = advance(z, residual, direction, size * active)
        gradient = adjoint(residual) - times(ridge, z)
        previous, size = size, total(abs2(gradient))
        direction = gradient + times(quotient(size, previous, active), direction)
    return z, quotient(size, first, first > 0).detach().sqrt()
