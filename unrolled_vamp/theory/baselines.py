"""Estimators to compare a network with: the best linear one, and one that knows the support."""

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2, matmul, to_double
from unrolled_vamp.operators.base import Operator


def dense_matrix(operator: Operator) -> Tensor:
    """An operator on vectors as an (M, N) matrix in double precision."""
    identity = torch.eye(operator.columns, dtype=torch.float64, device=operator.device)
    return operator.product(identity).T


def best_linear(matrix: Tensor, y: Tensor, noise_variance: float, examples: Tensor) -> Tensor:
    """x̂ = μ + C Aᴴ (A C Aᴴ + σ² I)⁻¹ (y − A μ), with the mean and covariance of the examples.

    ``y`` is (*batch, M) and ``examples`` is (count, N). The result is in double precision.

    >>> examples = torch.tensor([[1.0, 1.0], [-1.0, -1.0]])
    >>> best_linear(torch.tensor([[1.0, 0.0]]), torch.tensor([3.0]), 0.0, examples).tolist()
    [3.0, 3.0]
    """
    matrix, examples = to_double(matrix), to_double(examples)
    mean = examples.mean(0)
    centred = examples - mean
    measured = matmul(centred, matrix.T)
    gram = measured.mH @ measured / len(examples)
    gram.diagonal().add_(noise_variance)
    cross = matmul(measured.mH, centred) / len(examples)
    weights = torch.linalg.pinv(gram, hermitian=True) @ cross
    return mean + matmul(to_double(y) - matmul(mean, matrix.T), weights)


def known_support(matrix: Tensor, y: Tensor, noise_variance: float, x: Tensor) -> Tensor:
    """The LMMSE estimate of each of (count, N) signals, told which of its entries are not zero.

    >>> matrix, x = torch.tensor([[1.0, 2.0]]), torch.tensor([[0.0, 3.0]])
    >>> known_support(matrix, x @ matrix.T, 0.0, x).round().tolist()
    [[0.0, 3.0]]
    """
    y = to_double(y)
    matrix = to_double(matrix).to(y.dtype)
    ridge = max(
        noise_variance / float(abs2(x[x != 0]).mean()), 1e-14 * float(abs2(matrix).sum(0).mean())
    )
    gram, matched = matrix.mH @ matrix, y @ matrix.conj()
    gram.diagonal().add_(ridge)
    estimates = torch.zeros_like(matched)
    for estimate, signal, target in zip(estimates, x, matched, strict=True):
        support = signal.nonzero().squeeze(-1)
        estimate[support] = torch.linalg.solve(gram[support[:, None], support], target[support])
    return estimates
