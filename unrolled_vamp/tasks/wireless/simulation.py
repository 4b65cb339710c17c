"""Error rates of detectors on random channels, measured and predicted."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.chunks import chunk_size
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

_BATCH_VECTORS = 4096  # A simulation counts its errors after at most this many vectors.
_FEWEST_SENDERS = 16  # Chosen by experiment: with fewer, state evolution is a poor guide.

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
    """That of the symbol error rate. Errors cluster within a vector, so a vector is one sample."""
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

    With one seed, every detector and every SNR is tested on the same channels, bits and noise.

    >>> error_rate(Rayleigh(8, 4), QAM(4), snr_db=0).errors >= 200
    True
    """
    errors, left = check_count("errors", errors), check_count("max_vectors", max_vectors)
    generator = seeded(seed, "error rate")
    # The batches set the order of the random draws, so their size is the same on any device.
    batch = min(_BATCH_VECTORS, chunk_size(channels.rows * channels.columns // 2))
    totals = torch.zeros(4, dtype=torch.float64)
    while left and totals[0] < errors:
        sent = transmit(channels, constellation, snr_db, min(batch, left), generator)
        left -= len(sent.y)
        found = detector(sent.H.to(device), sent.y.to(device), constellation, sent.noise_variance)
        is_wrong = found.bits.cpu() != sent.bits
        symbols, implied = is_wrong.any(-1).sum(-1), (-found.llr.abs()).sigmoid().cpu()
        totals += torch.stack(
            [part.double().sum() for part in (symbols, symbols**2, is_wrong, implied)]
        )
    (wrong_symbols, squares, wrong_bits, implied_bits), vectors = (
        totals.tolist(),
        max_vectors - left,
    )
    symbols_sent = vectors * channels.columns
    bits_sent = symbols_sent * constellation.bits_per_symbol
    return ErrorRate(
        symbol=wrong_symbols / symbols_sent,
        standard_error=math.sqrt(max(squares - wrong_symbols**2 / vectors, 0)) / symbols_sent,
        bit=wrong_bits / bits_sent,
        implied_bit=implied_bits / bits_sent,
        errors=int(wrong_symbols),
        vectors=int(vectors),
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
    if channels.columns < _FEWEST_SENDERS:
        raise OutsideTheory(
            f"State evolution is for large systems, of {_FEWEST_SENDERS} senders or more."
        )
    noise = channels.noise_variance(snr_db) * constellation.energy
    if isinstance(constellation, QAM):
        # The real and the imaginary part are two independent real problems.
        axis = _decision_error(Discrete(constellation.levels.value), noise / 2, spectrum, depth)
        return axis * (2 - axis)
    if not constellation.is_complex:
        # Each complex receiver gives two real measurements of real symbols.
        noise, spectrum = noise / 2, IIDGaussian(2 * channels.rows, channels.columns).spectrum()
    return _decision_error(constellation, noise, spectrum, depth)


def _decision_error(prior: Prior, noise_variance: float, spectrum: Spectrum, depth: int) -> float:
    """The probability that the most likely point, given the last denoiser's input, is wrong."""
    net = VAMP(None, prior, noise_variance, depth)
    variance = state_evolution(net, prior, matrix=spectrum).true_variances[-1:]
    nodes = noisy_nodes(prior, variance, prior, variance, prior.is_complex)
    return float(nodes.groups.mean(1 - prior.responsibilities(nodes).amax(-1)))
