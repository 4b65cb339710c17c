"""Ridge regression by conjugate gradients, for each signal of a batch on its own."""

import torch
from torch import Tensor

from unrolled_vamp.core.entries import Map
from unrolled_vamp.core.tensors import abs2, is_concrete

# The first steps correct only the strongest modes, and can be short although the solution is still
# far away. So a short step does not end a solve before this many.
_LEAST_STEPS = 3


def may_be_any(flags: Tensor) -> bool:
    """Whether any flag is set. A traced call cannot read them, and so must assume it."""
    return not is_concrete(flags) or bool(flags.any())


def ridge_regression(
    product: Map,
    adjoint: Map,
    target: Tensor,
    ridge: Tensor,
    iterations: int,
    tolerance: float = 0.0,
    guess: Tensor | None = None,
    accuracy: float = 0.0,
    precondition: Map | None = None,
    sum_measurements: Map | None = None,
    stretch: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The z that minimizes ‖target − B z‖² + ridge ‖z‖², by CGLS, and a flag for each signal.

    Each signal stops on its own, by ``tolerance`` or by ``accuracy``. Its flag is True if the
    ``iterations`` ran out while it was still far from the minimum.

    Args:
        product: z ↦ B z.
        adjoint: its adjoint.
        ridge: the weight of the penalty, shaped (*batch, 1).
        tolerance: stop once the gradient has fallen by this factor.
        guess: start from the best multiple of this.
        accuracy: stop once a step lowers the cost by less than ``accuracy``² · ridge ‖z‖². Such a
            step is about that share of z's posterior standard deviation.
        precondition: a positive definite map near to a multiple of (BᴴB + ridge)⁻¹.
        sum_measurements: the sum over each signal's target, if that is spread over processes.
        stretch: a factor on the last of the ``iterations``, shaped as ``ridge``.
    """
    batch = ridge.shape[:-1]

    def total(field: Tensor) -> Tensor:
        return field.flatten(len(batch)).sum(-1, keepdim=True)

    def times(number: Tensor, field: Tensor) -> Tensor:
        return number.reshape(*batch, *(1,) * (field.ndim - len(batch))) * field

    def quotient(top: Tensor, bottom: Tensor, valid: Tensor) -> Tensor:
        return torch.where(valid, top / torch.where(valid, bottom, 1), 0)

    def inner(left: Tensor, right: Tensor) -> Tensor:
        return total((left.conj() * right).real)

    def advance(z: Tensor, residual: Tensor, along: Tensor, slope: Tensor) -> tuple[Tensor, ...]:
        """An exact line search. Returns the new z, its residual, and how far the cost fell."""
        image = product(along)
        curvature = (sum_measurements or total)(abs2(image)) + ridge * total(abs2(along))
        length = quotient(slope, curvature, curvature > 0)
        return z + times(length, along), residual - times(length, image), length * slope

    def descent(gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The preconditioned gradient, the slope along it, and the gradient's squared norm."""
        size = total(abs2(gradient))
        if precondition is None:
            return gradient, size, size
        direction = precondition(gradient)
        return direction, inner(gradient, direction), size

    gradient = adjoint(target)
    first = total(abs2(gradient))
    # Past rounding error, further steps wander off into the null space.
    enough = first * max(tolerance, 8 * torch.finfo(first.dtype).eps) ** 2
    z, residual = torch.zeros_like(gradient), target
    if guess is not None:
        z, residual, _ = advance(z, residual, guess, inner(guess, gradient))
        gradient = adjoint(residual) - times(ridge, z)
    direction, slope, size = descent(gradient)
    active, gained = size > enough, first
    for count in range(iterations):
        if tolerance and not may_be_any(active):
            break
        if stretch is not None and count + 1 == iterations:
            return advance(z, residual, direction, slope * active * stretch)[0], active
        z, residual, gained = advance(z, residual, direction, slope * active)
        if accuracy and count + 1 >= _LEAST_STEPS:
            active = active & (gained > accuracy**2 * ridge * total(abs2(z)))
            if not may_be_any(active):  # That saves the product for another gradient.
                break
        previous, (steepest, slope, size) = slope, descent(adjoint(residual) - times(ridge, z))
        direction = steepest + times(quotient(slope, previous, active), direction)
        active = active & (size > enough)
    is_steep = size > max(accuracy, 0.01) ** 2 * first
    return z, active & is_steep & (gained > ridge * total(abs2(z)))
