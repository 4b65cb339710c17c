"""Errors that VAMP's own variances miss, found by independent checks.

Each takes unit columns and returns expected squared errors, (count, n) or (count, 1).
"""

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2, matmul, to_double
from unrolled_vamp.evaluation.verdict import NOISY_SHARE
from unrolled_vamp.layers.base import State
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.priors.inclusion import inclusion

_WORKING_ENTRIES = 2**20
_STANDARD_ERRORS = 3.0
_DENSE = 0.9
_FEW_MODES = 48


def support_error(state: State, problem: Problem, active: Tensor) -> Tensor:
    """The error under the exact posterior on the estimate's support and its neighbours.

    A neighbour has one column more, one fewer, or one exchanged. Where columns are alike, they
    explain y as well as the support does, or the support itself is nearly singular.
    """
    assert state.noise_variance is not None
    # Far more columns than the rank are as undetermined as twice the rank, and cost their cube.
    sizes = (active > 0.5).sum(1).clamp(1, 2 * problem.operator.rank)
    error = torch.empty_like(active, dtype=torch.float64)
    count = max(1, _WORKING_ENTRIES // (int(sizes.max()) * active.shape[1]))
    for rows in sizes.argsort().split(count):
        assert isinstance(problem.operator, Dense)
        error[rows] = _audit(
            problem.operator,
            to_double(problem.prepared[rows]),
            to_double(state.estimate[rows]),
            active[rows].topk(int(sizes[rows].max())).indices,
            sizes[rows, None],
            state.noise_variance[rows].double(),
        )
    return error


def _audit(
    operator: Dense, y: Tensor, x: Tensor, support: Tensor, sizes: Tensor, noise: Tensor
) -> Tensor:
    """``support`` is (count, k), of which the first ``sizes`` entries count."""
    half, n = 1.0 if y.is_complex() else 0.5, operator.columns
    matrix = operator.singular_values.value.unsqueeze(1) * operator.right.value
    used = torch.arange(support.shape[1], device=support.device) < sizes
    slab = (abs2(x.gather(1, support)) * used).sum(1, keepdim=True) / sizes + noise
    ridge = (noise / slab).clamp_min(1e-12)
    noise = ridge * slab
    log_odds = torch.log(sizes / (n + 1 - sizes).double())

    needed, places = support.unique(return_inverse=True)
    gram = ((matrix[:, needed].mH @ matrix)[places] * used.unsqueeze(2)).to(y.dtype)
    block = gram.gather(2, support.unsqueeze(1).expand(-1, support.shape[1], -1))
    block = block * used.unsqueeze(1) + torch.diag_embed(torch.where(used, ridge, 1.0))
    inverse = torch.linalg.inv_ex(block).inverse
    matched = matmul(y, matrix.conj())
    mean = (inverse @ (matched.gather(1, support) * used).unsqueeze(2)).squeeze(2)
    spread = inverse.diagonal(dim1=1, dim2=2).real
    # Each column's projection on the support, what is left of the column, and its match with y.
    projection = inverse @ gram
    left = (1 + ridge - torch.linalg.vecdot(gram, projection, dim=1).real).maximum(ridge)
    match = matched - (gram.mH @ mean.unsqueeze(2)).squeeze(2)
    outside = torch.ones_like(left).scatter(1, support, (~used).double()) > 0

    added = torch.sigmoid(log_odds + half * (abs2(match) / (left * noise) - (left / ridge).log()))
    add_error = outside * added * (abs2(match / left) + noise / left)
    error = add_error + abs2(x - torch.zeros_like(x).scatter(1, support, mean))

    loss = abs2(mean) / (spread * noise)
    drop = -log_odds - half * (loss + (spread * ridge).log())
    freed = left.unsqueeze(1) + abs2(projection) / spread.unsqueeze(2)
    rematch = abs2(match.unsqueeze(1) + projection.conj() * (mean / spread).unsqueeze(2)) / freed
    swap = rematch / noise.unsqueeze(2) - loss.unsqueeze(2) - (freed * spread.unsqueeze(2)).log()
    swap = (half * swap).masked_fill(~outside.unsqueeze(1), -torch.inf)
    moves = torch.cat([torch.zeros_like(drop).unsqueeze(2), drop.unsqueeze(2), swap], 2)
    chances = moves.softmax(2) * used.unsqueeze(2)
    stays = chances[..., 0]
    error += (chances[..., 2:] * rematch / freed).sum(1)
    return error.scatter_add(1, support, stays * noise * spread + (1 - stays) * abs2(mean))


def hidden_variance(state: State, problem: Problem) -> Tensor:
    """The variance of a dense part of x that was taken for noise.

    Mode i of the residual has variance sᵢ² τ + σ². Noise is white but signal is not, so one step
    of Fisher scoring finds τ. It counts only where it exceeds t₂ beyond doubt. A few modes cannot
    tell the two apart, so there all strong noise counts.
    """
    operator = problem.operator
    assert isinstance(operator, Dense)
    assert state.message and state.tuned and state.noise_variance is not None
    assert state.tuned.unreachable is not None
    squares = operator.singular_values.value.square()
    noise = state.noise_variance.double()
    expected = squares * state.message.variance + noise
    excess = abs2(operator.residual(state.message.value, problem.prepared)) / expected - 1
    slope, level = squares * noise / expected, noise / expected
    idle = operator.rows - len(squares)

    def dot(first: Tensor, second: Tensor) -> Tensor:
        return (first * second).sum(1, keepdim=True)

    leak = dot(slope, level) / (dot(level, level) + idle)
    score = dot(slope, excess) - leak * (
        dot(level, excess) + state.tuned.unreachable / noise - idle
    )
    information = dot(slope, slope) - leak * dot(slope, level)
    per_mode = 1.0 if problem.y.is_complex() else 2.0
    certain = (information > 1) & (score > _STANDARD_ERRORS * (per_mode * information).sqrt())
    found = torch.where(certain, noise * score / information, 0.0)
    if len(squares) > min(_FEW_MODES, operator.columns - 1):
        return found
    as_signal = noise * (operator.rows / operator.columns)
    return torch.where(as_signal > NOISY_SHARE * problem.power, found.maximum(as_signal), found)


def hidden_noise(state: State, problem: Problem) -> Tensor:
    """The error from noise that was taken for signal.

    A dense estimate from a square matrix fits any y, so σ² may be as large as its standard error.
    """
    operator = problem.operator
    assert isinstance(operator, Dense)
    assert state.divergence is not None and state.noise_variance is not None
    squares = operator.singular_values.value.square()
    noise, power = state.noise_variance.double(), abs2(state.estimate).double().mean(1, True)
    information = (squares * power + noise).pow(-2).sum(1, keepdim=True)
    information += (operator.rows - len(squares)) / noise.square()
    doubt = ((1.0 if problem.y.is_complex() else 2.0) / information).sqrt()
    error = (doubt * power / (squares * power + doubt)).sum(1, keepdim=True) / operator.columns
    return torch.where((state.divergence > _DENSE) & (doubt > noise), error, 0.0)


def weak_column_error(state: State, active: Tensor, weights: Tensor) -> Tensor:
    """The error if x has one size in the user's units, and 0 where y speaks against that.

    The fit assumes that short columns have large unknowns. If they do not, those unknowns lie
    under the noise, and their absence from the estimate is no evidence that they are zero.
    """
    noisy = Message(to_double(state.noisy.value), state.noisy.variance.double())
    half = 1.0 if noisy.value.is_complex() else 0.5
    fits = []
    for shape in (torch.ones_like(weights), 1 / weights):
        share, second_moment = active.double(), abs2(noisy.value)
        for _ in range(8):
            density = share.mean(1, keepdim=True).clamp(1e-6, 1 - 1e-6)
            slab = shape * (share * second_moment / shape).mean(1, keepdim=True) / density
            share, gain = inclusion(noisy, density.logit(), slab)
            second_moment = gain * (gain * abs2(noisy.value) + noisy.variance)
        ratio = half * (abs2(noisy.value) * gain / noisy.variance - (slab / noisy.variance).log1p())
        fits.append(torch.logaddexp((-density).log1p(), density.log() + ratio).sum(1, keepdim=True))
    mean = share * gain * noisy.value
    error = share * second_moment - abs2(mean) + abs2(mean - state.estimate)
    return torch.where(fits[1] > fits[0], error, 0.0)
