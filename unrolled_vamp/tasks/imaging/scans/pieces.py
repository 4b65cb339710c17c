"""A scan is recovered one slice or tile at a time, so the work takes the memory of one."""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.evaluation.assessment import assess
from unrolled_vamp.evaluation.verdict import RELIABLE_NMSE, Verdict
from unrolled_vamp.io.arrays.variables import MAP_ABOVE_BYTES
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.base import Operator

TILE = 512


class Piece(NamedTuple):
    """One problem. ``finish`` turns its estimate and variance into the result's at ``place``."""

    place: tuple[Any, ...]
    y: Tensor
    operator: Operator
    finish: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = lambda x, variance: (x, variance)


class Scan(NamedTuple):
    """Pictures shaped ``(*stack, *shape)``, and ``length`` pieces, each made when it is asked for.

    What no piece covers is 0. ``description`` says how the arrays were understood.
    """

    stack: tuple[int, ...]
    shape: tuple[int, ...]
    is_complex: bool
    length: int
    pieces: Iterable[Piece]
    description: str
    axes: tuple[int, ...] | None = None
    """Which of the scan's axes each of the pictures' is, where they correspond."""


class Pictures(NamedTuple):
    """The estimate, each pixel's predicted squared error, and the pieces' median noise variance."""

    estimate: np.ndarray
    variance: np.ndarray
    noise_variance: float
    verdicts: Tensor
    """One for each picture of the stack."""


def recover(
    network: Network, scan: Scan, noise_variance: float | None = None, device: Any = "cpu"
) -> Pictures:
    """`assess` each piece in turn."""
    shape = (*scan.stack, *scan.shape)
    estimate = _zeros(shape, np.complex64 if scan.is_complex else np.float32)
    variance, verdicts, noises = _zeros(shape, np.float32), np.zeros(scan.stack, np.int64), []
    for place, y, operator, finish in scan.pieces:
        result = assess(network, y.to(device), operator.to(device), noise_variance)
        estimate[place], variance[place] = finish(result.estimate.cpu(), result.variance.cpu())
        noises.append(float(result.noise_variance.mean()))
        # A dark tile or a faint colour has a large relative error, and spoils no picture.
        for verdict in set(result.verdict.flatten().tolist()) - {0, Verdict.INACCURATE}:
            verdicts[place[: len(scan.stack)]] = verdict
    for index in np.ndindex(scan.stack):
        energy = np.linalg.norm(estimate[index]) ** 2
        if not verdicts[index] and not variance[index].sum() <= RELIABLE_NMSE * energy:
            verdicts[index] = Verdict.INACCURATE
    return Pictures(estimate, variance, float(np.median(noises)), torch.from_numpy(verdicts))


def _zeros(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Zeros, on disk if they are many."""
    if math.prod(shape) * np.dtype(dtype).itemsize <= MAP_ABOVE_BYTES:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def tiles(shape: tuple[int, ...], side: int, multiple: int = 1) -> list[tuple[slice, ...]]:
    """Nearly equal tiles of about ``side`` at most, which start at multiples of ``multiple``.

    >>> tiles((2, 5), side=3)
    [(slice(0, 2, None), slice(0, 2, None)), (slice(0, 2, None), slice(2, 5, None))]
    """

    def spans(length: int) -> list[slice]:
        count = math.ceil(length / side)
        starts = {k * length // count // multiple * multiple for k in range(count)}
        return [slice(*ends) for ends in itertools.pairwise([*sorted(starts), length])]

    return list(itertools.product(*map(spans, shape)))


def check_values(array: np.ndarray, name: str) -> None:
    """Refuse what would stop the work halfway. The array may be larger than memory."""
    if not np.isfinite(array.sum(dtype=np.complex128)):
        row = next(k for k, part in enumerate(array) if not np.isfinite(part).all())
        place = [row, *map(int, np.argwhere(~np.isfinite(array[row]))[0])]
        raise InputError(f"{name} holds NaN or infinity, first at {place}. Repair those values.")
    if not array.any():
        raise InputError(f"{name} is all zero.")


def single(array: np.ndarray) -> Tensor:
    """A copy in single precision, which is all that the network has."""
    return torch.from_numpy(np.array(array, "c8" if np.iscomplexobj(array) else "f4", order="C"))


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
