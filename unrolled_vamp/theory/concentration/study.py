"""Simulations at a finite N, to measure how far single runs deviate from state evolution."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.chunks import chunks
from unrolled_vamp.core.errors import InputError, OutsideTheory
from unrolled_vamp.core.tensors import seeded
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.matrices.balanced import Balanced
from unrolled_vamp.operators.random.ensembles import Spectrum
from unrolled_vamp.operators.random.lazy import LazyGaussian, LazyHaar, spectrum_quantiles
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.concentration.deviations import Concentration, check_probability
from unrolled_vamp.theory.evolution.matrices import (
    has_complex_signals,
    matrix_law,
    mean_square,
    variance_profile,
)
from unrolled_vamp.theory.evolution.noise import Noise, noise_power, sample_noise
from unrolled_vamp.theory.evolution.prediction import Loss, apply_loss, squared_loss
from unrolled_vamp.theory.evolution.recursion import is_separable, resolve_problem, state_evolution

SIZES = (1024, 2048, 4096, 16384, 32768)
TRIALS = 200
_MAX_SIZE = 2**24
_MAX_TRIALS = 100_000


class Band(NamedTuple):
    """For each layer, the range in which one run's loss falls, and that loss's mean."""

    low: Tensor
    high: Tensor
    mean: Tensor


@torch.no_grad()
def simulate(
    net: Network,
    prior: Prior,
    noise_variance: Noise | None = None,
    matrix: Any = None,
    *,
    size: int,
    trials: int = 1,
    loss: Loss = squared_loss,
    seed: int = 0,
) -> Tensor:
    """The mean loss of each layer, (trials, depth), in independent runs at N = ``size``.

    Each run has its own signal, noise and lazy matrix: Haar for VAMP and Gaussian for AMP, with
    the shape and the spectrum of ``matrix``. The arguments are as for :func:`state_evolution`.

    >>> from unrolled_vamp import VAMP, BernoulliGaussian, IIDGaussian
    >>> prior = BernoulliGaussian(density=0.1)
    >>> net = VAMP(IIDGaussian(25, 50), prior, 2e-5, depth=4)
    >>> simulate(net, prior, size=4096, trials=3).shape
    torch.Size([3, 4])
    """
    if net.likelihood or not is_separable(net) or not isinstance(prior, Prior):
        raise OutsideTheory(
            "Runs at another size need a prior, Gaussian noise, and denoisers that act entry by "
            "entry."
        )
    if reason := net.outside_theory():
        raise OutsideTheory(f"This network cannot run at another size: {reason}.")
    size = check_count("size", size, low=8, high=_MAX_SIZE)
    trials = check_count("trials", trials, high=_MAX_TRIALS)
    noise, matrix = resolve_problem(net, noise_variance, matrix)
    if isinstance(matrix, Balanced) or variance_profile(net, matrix):
        raise OutsideTheory("Runs at another size need columns of one length, and even entries.")
    law, generator = matrix_law(matrix, net.solves), seeded(seed, f"runs at {size}")
    is_complex = prior.is_complex or net.is_complex or has_complex_signals(matrix)
    dtype, device = torch.complex128 if is_complex else torch.float64, next(net.parameters()).device
    # The copy has no matrix of its own, so it accepts any other even if it has learned gains.
    net = copy.deepcopy(net, {id(net.operator): None} if net.operator else {})
    given_noise = noise_power(noise) if net.noise_variance is None else None
    # AMP scales A to unit columns and y with it. A lazy Gaussian matrix has unit columns already,
    # so only the noise needs that scaling.
    scale = 1.0 if net.solves else mean_square(law) ** -0.5
    losses = []
    # A lazy matrix stores every product, so a run holds many vectors of this size. The batches set
    # the order of the random draws, so they have the CPU's size on any device.
    for batch in chunks(torch.arange(trials), entries_each=16 * size):
        draw = int(torch.randint(2**62, (), generator=generator))
        operator = _lazy(law, size, net.solves, draw, is_complex, len(batch)).to(device)
        x = prior.sample((len(batch), size), generator, dtype).to(device)
        y = operator(x)
        estimates = net.estimates(
            y + scale * sample_noise(noise, y, generator), operator, given_noise
        )
        losses.append(torch.stack([apply_loss(loss, each, x).mean(-1) for each in estimates], 1))
    return torch.cat(losses).cpu()


def _lazy(
    law: Spectrum, size: int, haar: bool, seed: int, is_complex: bool, matrices: int
) -> Operator:
    """A batch of lazy matrices with ``size`` columns and the shape and spectrum of ``law``."""
    rows = max(1, round(law.ratio * size))
    if not haar:
        return LazyGaussian(rows, size, seed, is_complex=is_complex, matrices=matrices)
    values = spectrum_quantiles(law, size)
    return LazyHaar(values, size, seed, rows=rows, is_complex=is_complex, matrices=matrices)


@torch.no_grad()
def concentration_study(
    net: Network,
    prior: Prior,
    noise_variance: Noise | None = None,
    matrix: Any = None,
    *,
    sizes: Sequence[int] = SIZES,
    trials: int = TRIALS,
    loss: Loss = squared_loss,
    seed: int = 0,
) -> Concentration:
    """Measure P(|⟨φ(x̂, x)⟩ − E φ| ≥ ε), which theory bounds by Cₖ exp(−cₖ N ε²) at layer k.

    It calls :func:`simulate` at each of the ``sizes``, with the ``loss`` φ.

    >>> from unrolled_vamp import VAMP, BernoulliGaussian, IIDGaussian
    >>> prior = BernoulliGaussian(density=0.1)
    >>> net = VAMP(IIDGaussian(25, 50), prior, 2e-5, depth=1)
    >>> study = concentration_study(net, prior, sizes=[256, 4096], trials=100)
    >>> bool((study.slope.value + 0.5).abs() < 3 * study.slope.error)
    True
    """
    sizes = sorted({check_count("size", size, low=8, high=_MAX_SIZE) for size in sizes})
    if len(sizes) < 2:
        raise InputError("A rate in N needs at least two different sizes.")
    check_count("trials", trials, low=10, high=_MAX_TRIALS)
    problem = net, prior, noise_variance, matrix
    predicted = state_evolution(*problem).expectation(loss).cpu()
    # The largest size runs first, so that a lack of memory shows at once.
    losses = [simulate(*problem, size=n, trials=trials, loss=loss, seed=seed) for n in sizes[::-1]]
    return Concentration(tuple(sizes), predicted, torch.stack(losses[::-1]))


def finite_size_band(
    net: Network,
    prior: Prior,
    noise_variance: Noise | None = None,
    matrix: Any = None,
    *,
    size: int,
    probability: float = 0.95,
    trials: int = 1000,
    loss: Loss = squared_loss,
    seed: int = 0,
) -> Band:
    """The central range that holds one run's loss with this ``probability``, at N = ``size``.

    Its ends are quantiles of :func:`simulate`, so it need not be symmetric about the prediction.

    >>> from unrolled_vamp import VAMP, BernoulliGaussian, IIDGaussian
    >>> prior = BernoulliGaussian(density=0.1)
    >>> net = VAMP(IIDGaussian(250, 500), prior, 2e-5, depth=2)
    >>> band = finite_size_band(net, prior, size=500, trials=100)
    >>> mse = state_evolution(net, prior).mse
    >>> bool(((band.low < mse) & (mse < band.high)).all())
    True
    """
    check_probability(probability, trials)
    problem = net, prior, noise_variance, matrix
    state_evolution(*problem)  # It refuses a matrix for which the random ones cannot stand in.
    losses = simulate(*problem, size=size, trials=trials, loss=loss, seed=seed)
    # The k-th of n runs leaves k/(n + 1) of all runs below it on average.
    outside = max(1, round((1 - probability) / 2 * (trials + 1)))
    ordered = losses.sort(0).values
    return Band(ordered[outside - 1], ordered[-outside], losses.mean(0))
