"""Error rates of detectors on random channels, measured and predicted."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.errors import OutsideTheory
from unrolled_vamp.core.tensors import seeded, to_complex
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.matrices.matrix import times
from unrolled_vamp.operators.random.ensembles import IIDGaussian, Spectrum
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.priors.mixtures import Discrete
from unrolled_vamp.tasks.wireless.constellations import QAM, Constellation
from unrolled_vamp.tasks.wireless.detection import Detection, detect
from unrolled_vamp.tasks.wireless.fading import Rayleigh
from unrolled_vamp.theory.evolution.quadrature import noisy_nodes
from unrolled_vamp.theory.evolution.recursion import state_evolution

_BATCH_ENTRIES = 2**20
_LARGE = 16  # senders, below which the large-system limit says little

Detect = Callable[[Tensor, Tensor, Constellation, float], Detection]


class Transmission(NamedTuple):
    """Random bits, (count, N, bits_per_symbol), their symbols x, and y = H x + w."""

    bits: Tensor
    x: Tensor
    H: Tensor
    y: Tensor
    noise_variance: float


class ErrorRate(NamedTuple):
    """A measured symbol and bit error rate."""

    symbol: float
    standard_error: float
    """Of the symbol error rate. Errors come in bursts, so it is taken from whole vectors."""
    bit: float
    implied_bit: float
    """The bit error rate that the LLRs claim: the mean of 1 / (1 + exp|LLR|)."""
    errors: int
    vectors: int


def transmit(
    channels: Rayleigh,
    constellation: Constellation,
    snr_db: float,
    count: int,
    seed: int | torch.Generator | None = None,
) -> Transmission:
    """Send ``count`` vectors of random bits, each through a new channel, at this SNR per receiver.

    >>> transmit(Rayleigh(8, 4), QAM(16), snr_db=20, count=5, seed=0).y.shape
    torch.Size([5, 8])
    """
    generator = seeded(seed, "transmission")
    matrices = channels.batch(count, generator)
    shape = (count, channels.columns, constellation.bits_per_symbol)
    bits = torch.randint(2, shape, generator=generator)
    x = constellation.modulate(bits)
    variance = channels.noise_variance(snr_db) * constellation.energy
    noise = torch.randn(count, channels.rows, dtype=matrices.dtype, generator=generator)
    y = times(matrices, to_complex(x)) + math.sqrt(variance) * noise
    return Transmission(bits, x, matrices, y, variance)


@torch.no_grad()
def error_rate(
    channels: Rayleigh,
    constellation: Constellation,
    snr_db: float,
    detector: Detect = detect,
    *,
    errors: int = 200,
    max_vectors: int = 100_000,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> ErrorRate:
    """Simulate until ``errors`` symbols are wrong, or ``max_vectors`` have been sent.

    With one seed, every detector and every SNR meets the same channels, bits and noise.

    >>> error_rate(Rayleigh(8, 4), QAM(4), snr_db=0).errors >= 200
    True
    """
    errors, left = check_count("errors", errors), check_count("max_vectors", max_vectors)
    generator = seeded(seed, "error rate")
    batch = max(1, min(4096, _BATCH_ENTRIES // (channels.rows * channels.columns)))
    totals = torch.zeros(5, dtype=torch.float64)
    while left and totals[1] < errors:
        sent = transmit(channels, constellation, snr_db, min(batch, left), generator)
        left -= len(sent.y)
        found = detector(sent.H.to(device), sent.y.to(device), constellation, sent.noise_variance)
        wrong = found.bits.cpu() != sent.bits
        symbols = wrong.any(-1).sum(-1)
        implied = (-found.llr.abs()).sigmoid().sum()
        sums = (len(symbols), symbols.sum(), symbols.square().sum(), wrong.sum(), implied)
        totals += torch.tensor([float(part) for part in sums], dtype=torch.float64)
    vectors, total, squares, wrong_bits, implied_bits = totals.tolist()
    symbols_sent = vectors * channels.columns
    bits_sent = symbols_sent * constellation.bits_per_symbol
    return ErrorRate(
        total / symbols_sent,
        math.sqrt(max(squares - total**2 / vectors, 0)) / symbols_sent,
        wrong_bits / bits_sent,
        implied_bits / bits_sent,
        int(total),
        int(vectors),
    )


@torch.no_grad()
def predicted_error_rate(
    channels: Rayleigh, constellation: Constellation, snr_db: float, depth: int = 10
) -> float:
    """The symbol error rate of VAMP on many antennas, by state evolution.

    A finite system makes more errors, above all near a load of one sender for each receiver.

    >>> f"{predicted_error_rate(Rayleigh(256, 128), QAM(16), snr_db=14):.0e}"
    '3e-03'
    """
    spectrum = channels.spectrum()
    if channels.columns < _LARGE:
        raise OutsideTheory(f"State evolution is for large systems, of {_LARGE} senders or more.")
    noise = channels.noise_variance(snr_db) * constellation.energy
    if isinstance(constellation, QAM):
        axis = _wrong(Discrete(constellation.levels.value), noise / 2, spectrum, depth)
        return axis * (2 - axis)
    if constellation.is_complex:
        return _wrong(constellation, noise, spectrum, depth)
    stacked = IIDGaussian(2 * channels.rows, channels.columns)
    return _wrong(constellation, noise / 2, stacked.spectrum(), depth)


def _wrong(prior: Prior, noise_variance: float, spectrum: Spectrum, depth: int) -> float:
    """How often the likeliest point is not the one sent, at the last denoiser's input."""
    net = VAMP(None, prior, noise_variance, depth)
    variance = state_evolution(net, prior, matrix=spectrum).true_variances[-1:]
    nodes = noisy_nodes(prior, variance, prior, variance, prior.is_complex)
    return float(nodes.groups.mean(1 - prior.responsibilities(nodes).amax(-1)))
