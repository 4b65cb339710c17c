"""Estimators to compare a network with: linear ones, a support oracle, ISTA, and plain AMP."""

from collections.abc import Iterator

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import (
    TensorLike,
    abs2,
    as_tensor,
    full_precision,
    matmul,
    seeded,
    to_double,
)
from unrolled_vamp.networks.amp import AMP
from unrolled_vamp.networks.baselines.ista import ISTA
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.random.lazy import LazyGaussian
from unrolled_vamp.theory.evolution.noise import Noise, sample_noise


def best_linear(
    matrix: TensorLike, y: TensorLike, noise_variance: float, examples: TensorLike
) -> Tensor:
    """x̂ = μ + C Aᴴ (A C Aᴴ + σ² I)⁻¹ (y − A μ), with the mean and covariance of the examples.

    ``y`` is (*batch, M) and ``examples`` is (count, N). The result is in double precision.

    >>> examples = torch.tensor([[1.0, 1.0], [-1.0, -1.0]])
    >>> best_linear(torch.tensor([[1.0, 0.0]]), torch.tensor([3.0]), 0.0, examples).tolist()
    [3.0, 3.0]
    """
    matrix, y, examples = _doubles(matrix=matrix, y=y, examples=examples)
    check_count("The number of examples", len(examples))
    mean = examples.mean(0)
    centred = examples - mean
    measured = matmul(centred, matrix.T)
    gram = measured.mH @ measured / len(examples)
    gram.diagonal().add_(noise_variance)
    cross = matmul(measured.mH, centred) / len(examples)
    weights = torch.linalg.pinv(gram, hermitian=True) @ cross
    return mean + matmul(y - matmul(mean, matrix.T), weights)


def known_support(
    matrix: TensorLike, y: TensorLike, noise_variance: float, x: TensorLike
) -> Tensor:
    """The oracle LMMSE estimate of signals x, (count, N), given their supports and y, (count, M).

    >>> matrix, x = torch.tensor([[1.0, 2.0]]), torch.tensor([[0.0, 3.0]])
    >>> known_support(matrix, x @ matrix.T, 0.0, x).round().tolist()
    [[0.0, 3.0]]
    """
    matrix, y, x = _doubles(matrix=matrix, y=y, x=x)
    matrix = matrix.to(y.dtype)
    # The floor keeps the systems regular where there is no noise.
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


def _doubles(**arrays: TensorLike) -> list[Tensor]:
    return [to_double(as_tensor(array, name)) for name, array in arrays.items()]


def best_penalty(kind: type[ISTA], operator: Operator, depth: int, x: Tensor, y: Tensor) -> float:
    """The penalty with which ISTA or FISTA of this depth recovers (count, N) signals best.

    It is chosen on the true signals, which favours the baseline. The candidates halve from
    ‖Aᴴy‖∞, which is the least penalty at which the estimate is zero.
    """
    penalties = float(operator.adjoint(y).abs().max()) * 0.5 ** torch.arange(1, 15)
    errors = [abs2(kind(operator, float(penalty), depth)(y) - x).sum() for penalty in penalties]
    return float(penalties[int(torch.stack(errors).argmin())])


def fresh_matrix_estimates(
    net: AMP, signals: TensorLike, rows: int, noise_variance: Noise, seed: int = 0
) -> Iterator[Tensor]:
    """Each layer's estimate when every step measures the signals anew: z = Aₖ(x − x̂) + w.

    Each signal gets a new Gaussian matrix at each step. The iteration has no Onsager term, and
    yet its error follows AMP's state evolution. ``signals`` and each estimate are (count, N).

    >>> from unrolled_vamp import BernoulliGaussian
    >>> prior = BernoulliGaussian(0.1)
    >>> x = prior.sample((2, 2000), generator=0)
    >>> *_, last = fresh_matrix_estimates(AMP(None, prior, depth=20), x, 1000, 0.0)
    >>> torch.allclose(last, x, atol=1e-3)
    True
    """
    x = as_tensor(signals, "signals")
    if x.ndim != 2 or not isinstance(net, AMP):
        raise InputError("Fresh matrices need an AMP network and signals shaped (count, N).")
    generator, state = seeded(seed, "fresh matrices"), None
    noise = sample_noise(noise_variance, x.new_empty(len(x), rows), generator)
    for layer in net.layers:
        draw = int(torch.randint(2**62, (), generator=generator))
        matrix = LazyGaussian(
            rows, x.shape[1], draw, is_complex=x.is_complex(), matrices=max(1, len(x))
        )
        with full_precision(x):
            problem = net.make_problem(matrix(x) + noise, matrix)
            state = state or net.start(problem)
            assert state.output is not None
            residual = state.output._replace(value=problem.y - matrix(state.estimate))
            state = layer(state._replace(output=residual), problem)
        yield state.estimate
