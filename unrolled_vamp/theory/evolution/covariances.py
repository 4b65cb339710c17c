"""Covariances across iterations, their innovations, and Cademartori and Rush's stopping rule."""

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite, check_positive
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import TensorLike


def second_moments(iterates: Tensor) -> Tensor:
    """The (depth, depth) matrix of ⟨Re(aⱼ* aₖ)⟩, averaged over all later axes of ``iterates``."""
    rows = iterates.flatten(1)
    moments = (rows.conj() @ rows.T).real / rows.shape[1]
    return (moments + moments.T) / 2


def innovation_variances(covariance: TensorLike) -> Tensor:
    """The variance of each iterate given all earlier ones: ρₖ = Σₖₖ − bᵀ Σₖ₋₁⁻¹ b.

    ``covariance`` is (depth, depth) and the result (depth,).

    >>> innovation_variances([[4.0, 2.0], [2.0, 2.0]]).tolist()
    [4.0, 1.0]
    """
    variances, regular = _cholesky_diagonal(covariance)
    if regular < len(variances):
        raise InputError(
            f"The covariance is singular: iterate {regular + 1} of {len(variances)} is zero or a "
            "combination of the earlier ones, as happens once a recursion has converged. "
            f"Use a depth of at most {regular}; stopping_depth() finds where to stop."
        )
    return variances


def stopping_depth(*covariances: TensorLike, tolerance: float) -> int | None:
    """The first iteration, counted from 1, whose variance or innovation is small.

    The rule fires when a variance τₖ or an innovation variance ρₖ of any of the ``covariances``
    is below ``tolerance``. Returns None if it never does.

    >>> stopping_depth([[1.0, 0.999], [0.999, 1.0]], tolerance=0.01)
    2
    """
    tolerance = check_positive("tolerance", tolerance)
    # Since ρₖ ≤ τₖ, it is enough to test the innovations.
    innovations = [_cholesky_diagonal(covariance)[0].tolist() for covariance in covariances]
    fired = (k for rho in innovations for k, value in enumerate(rho, 1) if value < tolerance)
    return min(fired, default=None)


def _cholesky_diagonal(values: TensorLike) -> tuple[Tensor, int]:
    """The squared diagonal of the Cholesky factor, and the number of independent iterates.

    The diagonal is set to zero from the first iterate that is a combination of the earlier ones.
    """
    covariance = check_finite("The covariance", values).double()
    if covariance.ndim != 2 or len(covariance) != covariance.shape[1]:
        raise InputError(f"A covariance must be square, not of shape {tuple(covariance.shape)}.")
    if not torch.allclose(covariance, covariance.T, atol=0):
        raise InputError("A covariance must be symmetric, and this one is not.")
    factor, failed_at = torch.linalg.cholesky_ex(covariance)
    variances = factor.diagonal().square()
    # A relative innovation under 1e-10 is rounding error. LAPACK counts the failed row from 1.
    rows = torch.arange(1, len(variances) + 1, device=variances.device)
    regular = ((variances > 1e-10 * covariance.diagonal()) & (rows != failed_at)).cumprod(0).bool()
    return variances.where(regular, 0), int(regular.sum())
