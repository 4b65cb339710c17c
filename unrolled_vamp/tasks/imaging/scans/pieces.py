"""A scan is recovered one slice or tile at a time, so the work needs the memory of only one."""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.runner import Runner
from unrolled_vamp.evaluation.assessment import assess_run, simulate_errors
from unrolled_vamp.evaluation.calibration import Calibration
from unrolled_vamp.evaluation.result import Assessment
from unrolled_vamp.evaluation.verdict import Verdict, allowed_picture_error
from unrolled_vamp.evaluation.weighting import network_estimator, with_weights
from unrolled_vamp.io.arrays.variables import MAP_ABOVE_BYTES
from unrolled_vamp.io.conventions import Axes
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.consistency import keep_measured
from unrolled_vamp.tasks.imaging.colour import in_rgb, opponent_colours

TILE = 512  # The side of a tile. The network's memory grows with its square.

_JUDGED_WHOLE = {Verdict.RELIABLE, Verdict.INACCURATE, Verdict.UNMEASURED}


class Piece(NamedTuple):
    """One slice or tile, as a problem y = A x + w. A colour piece has y shaped (3, ...).

    ``finish`` maps the piece's estimate and variance to the values that belong at the index
    ``place`` of the whole scan's.
    """

    place: tuple[Any, ...]
    y: Tensor
    operator: Operator
    finish: Callable[[Tensor, Tensor], Sequence[Tensor]] = lambda x, variance: (x, variance)
    weights: Tensor | None = None
    noise_variance: float | None = None
    """σ², if the file shows it. One that the user gives comes first."""
    interpolated: int = 0
    """How many measurements are missing, though their weights are not 0."""
    y_from: Callable[[Tensor], Tensor] | None = None
    """If y mixes the measurements, this makes it again from only those that a mask keeps."""


class OnDemand(Sequence[Piece | None]):
    """The pieces ``make(item)``, each made only when it is asked for. None is an empty piece."""

    def __init__(self, make: Callable[[Any], Piece | None], items: Iterable[Any]) -> None:
        self.make, self.items = make, list(items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        return self.make(self.items[index])


class Scan(NamedTuple):
    """The problems behind pictures shaped ``(*stack, *shape)``, with a shape (H, W) or (3, H, W).

    Pixels that no piece covers are 0. ``description`` tells the user how the arrays were read.
    """

    stack: tuple[int, ...]
    shape: tuple[int, ...]
    is_complex: bool
    pieces: Sequence[Piece | None]
    description: str = ""
    axes: Axes | None = None
    """The axes of the measurements, if the pictures have the same ones, as in MRI."""
    advice: str = ""
    """What to check about this instrument if a picture is unreliable or has outliers."""
    keeps_measured: bool = False
    """Whether the pictures are to agree with the measurements, noise included."""
    verdict: Verdict = Verdict.RELIABLE
    """What the measurements themselves show to be wrong with every picture."""


class Pictures(NamedTuple):
    """The estimate, each pixel's predicted squared error, and the pieces' median noise variance."""

    estimate: np.ndarray
    variance: np.ndarray
    noise_variance: float
    verdicts: Tensor
    """One for each picture of the stack."""
    missing: int = 0
    """How many measurements were missing."""
    set_aside: int = 0
    """How many had their weights lowered, as outliers."""


@torch.no_grad()
def recover(
    network: Network,
    scan: Scan,
    noise_variance: float | None = None,
    device: Any = "cpu",
    runner: Runner | None = None,
) -> Pictures:
    """Assess each piece, again without its outliers if it has any, and join the results."""
    runner, simulations = runner or Runner(), dict[int, Calibration]()

    def work(number: int) -> dict[str, Any] | None:
        if (piece := scan.pieces[number - 1]) is None:
            return None
        like = simulations.get(number.bit_length())
        return _assess_piece(network, scan, piece, noise_variance, device, like)

    # A simulation costs as much as a piece, and the pieces are measured alike. So only pieces
    # 1, 2, 4, 8, ... get one. They come first, and each of the others uses the one before it.
    numbers = range(1, len(scan.pieces) + 1)
    firsts = list(runner.map(work, [n for n in numbers if n.bit_count() == 1]))
    simulations = {n: Calibration(*each["simulation"]) for n, each in enumerate(firsts, 1) if each}
    others = runner.map(work, [n for n in numbers if n.bit_count() > 1])
    runner.finish()
    return _joined(scan, filter(None, itertools.chain(firsts, others)))


def _assess_piece(
    network: Network,
    scan: Scan,
    piece: Piece,
    noise_variance: float | None,
    device: Any,
    like: Calibration | None,
) -> dict[str, Any]:
    """One piece's results. It runs a simulation, unless it is given that of a ``like`` piece."""
    is_colour = len(scan.shape) == 3  # Colours are recovered as in `ImageNetwork.colour`.
    y = (opponent_colours(piece.y, 0) if is_colour else piece.y).to(device)
    operator, calibration = piece.operator.to(device), Calibration()
    known = piece.noise_variance if noise_variance is None else noise_variance

    def assess(y: Tensor, weights: Tensor | None) -> Assessment:
        nonlocal calibration
        if piece.y_from and weights is not None:
            y = piece.y_from(weights.cpu() > 0).to(y).view_as(y)
        run = network.run(network.make_problem(y, operator, known, weights=weights))
        calibration = like or simulate_errors(network, run)
        return assess_run(network, run, calibration)

    estimator = network_estimator(network, operator)
    result = with_weights(assess, operator, y, piece.weights, estimator, known)
    if scan.keeps_measured:  # Gaps and outliers are not put back.
        x = result.estimate
        result.estimate = keep_measured(x, y.where(result.weights > 0, operator(x)), operator)
        result.variance = result.variance + (result.estimate - x).abs().square()
    shown = in_rgb(result) if is_colour else result
    return {
        "place": piece.place,
        "fields": tuple(piece.finish(shown.estimate.cpu(), shown.variance.cpu())),
        "noise": float(result.noise_variance.mean()),
        "verdicts": result.verdict.flatten().tolist(),
        "tallies": torch.tensor(
            [result.missing.max() + piece.interpolated, result.set_aside.max()]
        ),
        "simulation": tuple(calibration),
    }


def _joined(scan: Scan, results: Iterable[dict[str, Any]]) -> Pictures:
    """The whole pictures, from the results of their pieces."""
    shape = (*scan.stack, *scan.shape)
    estimate = _zeros(shape, np.complex64 if scan.is_complex else np.float32)
    variance, verdicts, noises = _zeros(shape, np.float32), np.zeros(scan.stack, np.int64), []
    tallies = torch.zeros(2, dtype=torch.long)
    for result in results:
        estimate[result["place"]], variance[result["place"]] = result["fields"]
        noises.append(result["noise"])
        tallies += result["tallies"]
        # A dark tile or a faint colour difference has a large relative error without spoiling the
        # picture. So accuracy is judged for each whole picture, below.
        for verdict in set(result["verdicts"]) - _JUDGED_WHOLE:
            verdicts[result["place"][: len(scan.stack)]] = verdict
    for index in np.ndindex(scan.stack):
        allowed = allowed_picture_error(torch.as_tensor(estimate[index]), len(scan.shape))
        if not verdicts[index] and not variance[index].mean() <= allowed:
            verdicts[index] = Verdict.INACCURATE
    noise, judged = float(np.median(noises)), np.where(scan.verdict, scan.verdict, verdicts)
    return Pictures(estimate, variance, noise, torch.from_numpy(judged), *tallies.tolist())


def _zeros(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """An array of zeros, which is mapped to a temporary file if it is large."""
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


def shared_weights(weights: np.ndarray, axes: Axes, order: Sequence[str]) -> np.ndarray:
    """Weights arranged as (*slices, H, W), which the coils or colours, ``order[0]``, must share."""
    weights = axes.arrange(weights, order)
    if weights.strides[-3] and (weights != weights[..., :1, :, :]).any():
        raise InputError(
            f"The weights differ from {order[0]} to {order[0]}, but the {order[0]}s are mixed "
            f"before the picture is recovered. Give all {order[0]}s the same weights."
        )
    return weights[..., 0, :, :]


def single_precision(array: np.ndarray) -> Tensor:
    """A copy in float32 or complex64, the precision in which the network computes."""
    return torch.from_numpy(np.array(array, "c8" if np.iscomplexobj(array) else "f4", order="C"))


def count_of(number: int, noun: str) -> str:
    """The number and the noun, as in "1 coil" or "8 coils"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"
