"""The spectral initializer of phase retrieval: a first estimate of A x from its magnitudes."""

from collections.abc import Callable

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2, chirp, to_precision
from unrolled_vamp.operators.base import Operator, Problem

# These three were chosen by experiment. The first is the number of Lanczos steps.
ITERATIONS = 40
# The squared cosine with the true z that is assumed for the start. The layers soon correct it.
_OVERLAP = 0.4
# Keeps the weights T above −1 / _SOFTENING.
_SOFTENING = 0.2
_TINY = 1e-30


@torch.no_grad()
def spectral_start(problem: Problem, mean: Tensor) -> Message:
    """(p₁, v₁), from the leading eigenvector of Aᴴ diag(T) A, in phase with x's ``mean``.

    T = (q − 1)/(q + 0.2), with q = y²/⟨y²⟩. That is the optimal 1 − 1/q (Luo, Alghamdi and Lu
    2019), bounded below so that the eigenvector is found quickly, from products alone.
    """
    operator, groups = problem.operator, problem.operator.output_groups(problem.y)
    if operator.rows <= operator.columns:
        raise InputError(
            f"{operator.rows:,} magnitudes give no start for {operator.columns:,} unknowns. Take "
            "more measurements than unknowns, or call a VAMP network with a rough x and its "
            "error's variance: net(y, start=(guess, variance))."
        )
    power = groups.mean(abs2(problem.y))
    q = abs2(problem.y) / power.clamp_min(_TINY)
    # The factor N / ‖A‖_F² makes the eigenvalues independent of A's scale.
    weights = (q - 1) / (q + _SOFTENING) * operator.per_measurement(1 / operator.energy(power))
    weights = weights * operator.columns
    # Where the mean is 0 or unknown, take it to be positive, as a picture's is.
    mean = mean + problem.zeros()
    size = _dot(operator, mean, mean).real
    mean = torch.where(size > 0, mean * size.where(size > 0, 1).rsqrt(), 1)
    first = mean + to_precision(chirp(operator.input_shape, mean.device), mean)
    x = _leading_eigenvector(
        operator, lambda x: operator.adjoint_product(weights * operator.product(x)), first
    )
    turn = _dot(operator, x, mean).sgn()
    z = operator.product(x * turn.where(turn != 0, 1))
    z = z * (_OVERLAP * power).sqrt() / groups.mean(abs2(z)).sqrt().clamp_min(_TINY)
    least = operator.per_measurement(problem.noise_variance)
    return Message(z, ((1 - _OVERLAP) * power).maximum(least), groups)


def _dot(operator: Operator, left: Tensor, right: Tensor) -> Tensor:
    """The mean of conj(left) · right over each signal."""
    return operator.per_signal(operator.signal_mean(left.conj() * right))


def _leading_eigenvector(
    operator: Operator, hermitian: Callable[[Tensor], Tensor], first: Tensor
) -> Tensor:
    """The leading eigenvector of a Hermitian map, for each signal, by the Lanczos iteration."""
    basis, diagonal, off_diagonal = [torch.zeros_like(first)], [], []
    rest = first
    for _ in range(ITERATIONS):
        off_diagonal.append(_dot(operator, rest, rest).real.sqrt())
        basis.append(rest / off_diagonal[-1].clamp_min(_TINY))
        rest = hermitian(basis[-1]) - off_diagonal[-1] * basis[-2]
        diagonal.append(_dot(operator, basis[-1], rest).real)
        rest = rest - diagonal[-1] * basis[-1]
    upper = torch.stack(off_diagonal[1:], -1).double().diag_embed(1)
    matrix = torch.stack(diagonal, -1).double().diag_embed() + upper + upper.mT
    # The tridiagonal matrix's own leading eigenvector comes from repeated squaring. Unlike eigh,
    # that never raises an error, and is not troubled when rounding repeats the leading eigenvalue.
    shift = matrix.abs().sum(-1).amax(-1)[..., None, None] + _TINY
    matrix = matrix / shift + torch.eye(ITERATIONS, dtype=matrix.dtype, device=matrix.device)
    for _ in range(14):
        matrix = matrix @ matrix
        matrix = matrix / matrix.abs().amax((-2, -1), keepdim=True)
    column = matrix[..., 0] / matrix[..., 0].abs().amax(-1, keepdim=True).clamp_min(1e-300)
    return (torch.stack(basis[1:], -1) * to_precision(column, first)).sum(-1)
