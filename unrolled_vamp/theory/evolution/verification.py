"""The check, by simulation, that state evolution holds under one given matrix.

State evolution sees only the singular values. So the network runs on the matrix itself and, where
it strays from the prediction, also on random matrices with the same singular values. Those runs
show how far chance and a finite N can take it, even at a phase transition.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from unrolled_vamp.core.errors import OutsideTheory
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2, decibels, seeded, to_double
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.convert import as_matrix
from unrolled_vamp.operators.matrices.balanced import Balanced
from unrolled_vamp.operators.random.ensembles import Spectrum
from unrolled_vamp.operators.random.lazy import spectrum_quantiles
from unrolled_vamp.operators.spectral import SpectralOperator
from unrolled_vamp.operators.transforms.fast import dct, inverse_dct
from unrolled_vamp.operators.workspace import with_workspace
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.evolution.driver import TrueProblem
from unrolled_vamp.theory.evolution.noise import sample_noise

# A run has this many signals. Long signals vary less, so it has only as many of them as hold this
# many entries, but at least two.
_SIGNALS, _ENTRIES = 64, 2**16
# The band is the range of the prediction and the random matrices' errors, widened by this many dB
# and this many standard errors. `benchmarks/refusals.py` counts the random matrices that leave it.
_TOLERANCE_DB, _STANDARD_ERRORS = 1.0, 3.0
# At a small N a few random matrices fail where most do not, and only many tries find them. So the
# least number of them settles the matter only for a run that is this many standard errors outside.
_LEAST_REFERENCES, _MOST_REFERENCES, _DECISIVE_ERRORS = 8, 48, 15.0
_FACTORIZED_ENTRIES = 2**20  # AMP's matrix is factorized only if it has at most this many entries.
# Errors are clipped to this range of NMSE. Below it rounding decides, and above it a run diverges.
_NMSE_RANGE = 1e-8, 10.0
_ROUNDS = 3  # A fast random rotation has this many rounds of random phases and a cosine transform.
# The problems on which each network has passed, so that its training pays for the check only once.
_PASSED: weakref.WeakKeyDictionary[Network, set[int]] = weakref.WeakKeyDictionary()


class RandomRotation(SpectralOperator):
    """A = U diag(s) Vᴴ with this ``spectrum``, for signals (count, *shape) that are like x.

    U and V stand in for Haar matrices, but a product with either takes O(N log N) time.
    """

    isotropic = True

    def __init__(self, spectrum: Spectrum, x: Tensor, seed: int) -> None:
        columns, generator = x[0].numel(), seeded(seed, "random rotation")
        rows = round(spectrum.ratio * columns)
        super().__init__(spectrum_quantiles(spectrum, columns), tuple(x.shape[1:]), (rows,))
        self.is_complex = x.is_complex()
        self.left_phases, self.right_phases = (
            torch.randn(_ROUNDS, size, generator=generator, dtype=x.dtype).sgn().to(x.device)
            for size in (rows, columns)
        )

    def _to_modes(self, values: Tensor, phases: Tensor) -> Tensor:
        for each in phases:
            values = dct(values * each, 1)
        return values[..., : self.rank]

    def _from_modes(self, coefficients: Tensor, phases: Tensor) -> Tensor:
        values = pad(coefficients, (0, phases.shape[1] - self.rank))
        for each in phases.flip(0):
            values = inverse_dct(values, 1) * each.conj()
        return values

    def analyze(self, x: Tensor) -> Tensor:
        return self._to_modes(x.flatten(-len(self.input_shape)), self.right_phases)

    def synthesize(self, coefficients: Tensor) -> Tensor:
        return self._from_modes(coefficients, self.right_phases).unflatten(-1, self.input_shape)

    def rotate(self, y: Tensor) -> Tensor:
        return self._to_modes(y, self.left_phases)

    def unrotate(self, coefficients: Tensor) -> Tensor:
        return self._from_modes(coefficients, self.left_phases)


def signals_to_simulate(source: Prior | Tensor, matrix: Operator, like: Tensor) -> Tensor:
    """A run's signals in the dtype of ``like``: draws from a prior, or some of (count, *shape)."""
    count = max(2, min(_SIGNALS, _ENTRIES // matrix.columns))
    if isinstance(source, Prior):
        return source.sample((count, *matrix.input_shape), seeded(0, "check"), like.dtype).to(like)
    return _evenly_spaced(source, count)


def _evenly_spaced(batch: Tensor, count: int) -> Tensor:
    return batch[torch.arange(count) * len(batch) // count]


@torch.no_grad()
def check_by_simulation(
    net: Network, matrix: Operator, x: Tensor, noise: float, truth: TrueProblem, predicted: Tensor
) -> None:
    """Raise ``OutsideTheory`` if the network's error under ``matrix`` leaves the prediction's band.

    Each layer's figure is the mean over the signals x of their errors in dB, which a rare failure
    moves little. ``predicted`` is ``Prediction.signal_mse``, and ``noise`` is the true σ².
    """
    # The products identify both the matrix and the signals.
    products = matrix.product(x).cpu().resolve_conj().numpy().tobytes()
    key = hash((products, noise, net.depth, truth.start, repr(truth.likelihood)))
    if key not in _PASSED.setdefault(net, set()):
        _compare(net, matrix, x, noise, truth, _evenly_spaced(predicted.T, len(x)).T)
        _PASSED[net].add(key)


def _compare(
    net: Network, matrix: Operator, x: Tensor, noise: float, truth: TrueProblem, predicted: Tensor
) -> None:
    """Add runs under random matrices until the band holds the real run, or refuse."""
    power = abs2(to_double(x)).mean()

    def in_db(mse: Tensor) -> Tensor:
        return decibels((mse / power).nan_to_num(math.inf).clamp(*_NMSE_RANGE))

    run = in_db(torch.stack([*_errors(net, matrix, x, noise, truth, seed=0)]))
    figure, references = run.mean(1), enumerate(_random_matrices(net, matrix, x, truth), 1)
    runs = in_db(predicted)[None]  # (1 + references, depth, signals)
    while True:
        figures, count = runs.mean(2), len(runs) - 1
        gaps = (figure - figure.clamp(*figures.aminmax(dim=0))).abs() - _TOLERANCE_DB
        if count >= _LEAST_REFERENCES:
            # A figure's variance from matrix to matrix is at least its sampling variance, which
            # the pairs of runs on the same signal give more exactly.
            sampling = (run - runs[1:]).var(2).mean(0) / (2 * len(x))
            deviation = sampling.maximum(figures[1:].var(0)).sqrt()
            is_decided = count == _MOST_REFERENCES or (gaps > _DECISIVE_ERRORS * deviation).any()
            gaps = gaps - _STANDARD_ERRORS * deviation
            if is_decided and gaps.max() > 0:
                break
        if gaps.max() <= 0:
            return
        seed, rotated = next(references)
        errors = _errors(net, rotated, x, truth.noise_variance, truth, seed)
        runs = torch.cat([runs, in_db(torch.stack([*errors]))[None]])
    layer = int(gaps.argmax())
    raise OutsideTheory(
        f"State evolution does not hold under this matrix. At layer {layer + 1} it predicts "
        f"{figures[0, layer]:.1f} dB, but a simulation gives {figure[layer]:.1f} dB, where random "
        f"matrices of the same kind give {figures[1:, layer].min():.1f} to "
        f"{figures[1:, layer].max():.1f} dB. So the matrix does not mix these signals as a random "
        "one does. It may be sparse or banded, have uneven or correlated columns or rows, or line "
        "up with the signals. Measure the error with evaluate."
        + " If it is sparse or spatially coupled, AMP does better than VAMP."
        * net.solves
    )


def _random_matrices(
    net: Network, matrix: Operator, x: Tensor, truth: TrueProblem
) -> Iterator[Operator]:
    """Random rotations of the matrix's singular values, in the units of ``truth``.

    Where each entry has a variance, they are instead the matrix's own entries with random signs.
    """
    squares: Any = truth.squares
    draw = functools.partial(torch.randn, generator=seeded(0, "random signs"), dtype=x.dtype)
    while squares is not None:
        yield squares.entrywise(lambda each: each.sqrt() * draw(each.shape).sgn().to(each.device))
    spectrum = truth.spectrum
    if not net.solves and matrix.rows * matrix.columns <= _FACTORIZED_ENTRIES:
        # AMP is predicted from the Marchenko-Pastur law, from which a small matrix's largest
        # singular value may by chance be far enough to slow it.
        values = torch.linalg.svdvals(as_matrix(matrix))[: matrix.rank]
        spectrum = Spectrum.of(
            values / values.norm() * matrix.columns**0.5, matrix.rows, matrix.columns
        )
    for seed in itertools.count():
        rotated = RandomRotation(spectrum, x, seed).to(x.device)
        yield rotated if truth.scales is None else Balanced(rotated, truth.scales)


def _errors(
    net: Network, matrix: Operator, x: Tensor, noise: float, truth: TrueProblem, seed: int
) -> Iterator[Tensor]:
    """Each layer's MSE on each of the signals x, when they are measured by ``matrix``."""
    z, generator, start = matrix.product(x), seeded(seed, "simulated noise"), None
    if truth.likelihood is None:
        y = z + sample_noise(noise, z, generator)
    else:
        y = truth.likelihood.sample(z, generator, noise)
    if truth.start is not None:
        assumed, variance = truth.start
        start = Message(x + sample_noise(variance, x, generator), x.real.new_tensor(assumed))
    told = noise if net.noise_variance is None else None
    problem = net.problem_for(matrix.check_measurements(y), matrix, told)
    # Short solves lag behind the prediction under any matrix, whether it mixes or not.
    for state in net.states(with_workspace(problem, in_full=True), start):
        yield abs2(to_double(net.aligned(state.estimate, x) - x)).flatten(1).mean(1)
