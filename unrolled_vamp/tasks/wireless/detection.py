"""From received vectors to symbols, bits and log-likelihood ratios."""

import copy
import functools
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite, check_names
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import resolution
from unrolled_vamp.core.tensors import TensorLike, abs2, to_complex, to_double, to_precision
from unrolled_vamp.io.checkpoint import load
from unrolled_vamp.io.shipped import shipped_checkpoints
from unrolled_vamp.tasks.wireless.channel import Channel
from unrolled_vamp.tasks.wireless.constellations import Constellation
from unrolled_vamp.tasks.wireless.detector import Detector, check_constellation, check_prior
from unrolled_vamp.tasks.wireless.exact import check_enumerable, exact_llr

METHODS = ("auto", "vamp", "lmmse", "exact")
_EXACT_UP_TO_BITS = 8  # so few vectors are tried about as fast as the layers run
SINGLE_SNR = 1e5  # summed over the senders: beyond it, the rounding of HᴴH nears the noise
_CHUNK_ENTRIES = {"cpu": 2**21, "other": 2**25}

Model = Detector | str | os.PathLike[str]


class Detection(NamedTuple):
    """Hard and soft decisions. They agree: a bit is 1 where its LLR is negative."""

    symbols: Tensor
    """The points that carry ``bits``, shaped (*batch, N)."""
    llr: Tensor
    """log P(bit = 0 | y) / P(bit = 1 | y), shaped (*batch, N, bits_per_symbol)."""
    bits: Tensor
    """0 or 1, shaped as ``llr``."""
    indices: Tensor
    """The symbols' places in ``constellation.points``."""
    extrinsic: Tensor
    """``llr`` less each bit's own a-priori LLR: what a decoder takes. Always finite."""


def detect(
    H: TensorLike,
    y: TensorLike,
    constellation: Constellation,
    noise_variance: TensorLike,
    *,
    prior_llr: TensorLike | None = None,
    method: str = "auto",
    depth: int | None = None,
    model: Model | None = None,
) -> Detection:
    """Detect the symbols x in y = H x + w, on the device that y is on.

    Args:
        H: the channels, (*batch, M, N). Batch axes of size 1, or missing in front, are shared.
        y: the received vectors, (*batch, M).
        constellation: the symbols' alphabet, such as ``QAM(16)``.
        noise_variance: E|w|² for one receiver: a number, or one for each vector. 0 is allowed.
        prior_llr: what a decoder knows of each bit, with the shape and sign of the result's
            ``llr``. 0 says nothing, and ±inf is a known bit.
        method: "vamp" runs a :class:`Detector`, "lmmse" its first layer alone, and "exact" tries
            every vector of symbols. "auto" is exact up to 8 bits a vector, and otherwise runs the
            trained "mimo". With a depth or a model, it is "vamp".
        depth: the number of layers, 10 by default.
        model: a trained :class:`Detector`, its file, or "mimo" for the shipped one.

    >>> from unrolled_vamp import QAM, Rayleigh
    >>> H, x = Rayleigh(8, 4).batch(100, seed=0), QAM(16).sample((100, 4), generator=1)
    >>> result = detect(H, (H @ x[..., None])[..., 0], QAM(16), noise_variance=1e-3)
    >>> torch.equal(result.symbols, x), result.llr.shape
    (True, torch.Size([100, 4, 4]))
    """
    channel = Channel(H)
    y = check_finite("y", y)
    if channel.rows > 1 and y.shape[-2:] == (channel.rows, 1):
        raise InputError(f"y holds columns, of shape {tuple(y.shape)}. Pass y[..., 0].")
    y = channel.check_measurements(y)
    if not isinstance(H, Tensor):
        channel = channel.to(y.device)
    if channel.device != y.device:
        raise InputError(f"H is on {channel.device}, but y is on {y.device}. Move one of them.")
    bits = check_constellation(constellation).bits_per_symbol
    (method,) = check_names("method", str(method).lower(), METHODS)
    if method == "auto" and (model is not None or depth is not None):
        method = "vamp"
    elif method == "auto" and channel.columns * bits <= _EXACT_UP_TO_BITS:
        method = "exact"
    if method == "auto":
        net = _shipped(y.device).with_constellation(constellation)
    else:
        net = _detector(constellation, method, depth, model).to(y.device)
    width = check_enumerable(constellation, channel.columns) if method == "exact" else 0
    size = channel.columns * max(channel.rows, channel.columns, constellation.order, width)

    def soft(matrices: Tensor, received: Tensor, noise: Tensor, prior: Tensor | None) -> Tensor:
        problem = net.make_problem(received, matrices, noise, prior)
        return (
            exact_llr(problem, net.constellation) if method == "exact" else net.extrinsic(problem)
        )

    prior = None if prior_llr is None else check_prior(prior_llr, y, channel, constellation)
    noise = net.noise_per_signal(noise_variance, to_precision(y, y).real[..., :1])
    # Chunks bound the memory, and on a CPU they stay in the cache from layer to layer.
    chunk = max(1, _CHUNK_ENTRIES["cpu" if y.is_cpu else "other"] // size)
    extrinsic = _in_chunks(soft, channel, y, noise, prior, chunk, constellation)
    llr = extrinsic if prior is None else extrinsic + prior
    decided = (llr < 0).long()
    indices = constellation.indices(decided)
    symbols = net.constellation.values.like(y)[indices]
    symbols = to_complex(symbols) if y.is_complex() else symbols
    return Detection(symbols, llr, decided, indices, extrinsic)


def _in_chunks(
    soft: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor],
    channel: Channel,
    y: Tensor,
    noise: Tensor,
    prior: Tensor | None,
    chunk: int,
    points: Constellation,
) -> Tensor:
    """``soft`` on the flat batch, each vector in the precision that its own channel needs."""
    batch, shape = y.shape[:-1], (channel.columns, points.bits_per_symbol)
    matrices = channel.entries.reshape(-1, channel.rows, channel.columns)
    owners = torch.arange(len(matrices), device=y.device).reshape(channel.batch_shape)
    owners = owners.expand(batch).flatten()
    snr = (channel.energy(noise) * points.energy / noise).flatten()
    y, noise = y.reshape(-1, channel.rows), noise.flatten()
    prior = None if prior is None else prior.reshape(-1, *shape)
    # In double precision too, y is no more exact than it came.
    rounding = max(torch.finfo(y.dtype).eps ** 2 / 12, resolution(noise.dtype))
    noise = noise.maximum(rounding * abs2(to_precision(y, y)).mean(-1))
    llr = noise.new_empty(len(y), *shape)
    is_single = snr < SINGLE_SNR
    for chosen, received in ((is_single, y), (~is_single, to_double(y))):
        for part in filter(len, chosen.nonzero().flatten().split(chunk)):
            told = None if prior is None else prior[part]
            found = soft(matrices.index_select(0, owners[part]), received[part], noise[part], told)
            llr[part] = found.to(llr.dtype)
    return llr.reshape(*batch, *shape)


@functools.cache
def _shipped(device: torch.device) -> Detector:
    # It outlives this call, and a later one may need gradients.
    with torch.inference_mode(False):
        return load(shipped_checkpoints()["mimo"], device).requires_grad_(False)


def _detector(
    constellation: Constellation, method: str, depth: int | None, model: Model | None
) -> Detector:
    if method != "vamp":
        if model is not None or depth is not None:
            raise InputError(f'model and depth belong to the method "vamp", not to "{method}".')
        return Detector(constellation, depth=1)
    if model is None:
        return Detector(constellation) if depth is None else Detector(constellation, depth)
    net = load(model) if isinstance(model, str | os.PathLike) else model
    if not isinstance(net, Detector):
        raise InputError(f'model must be a Detector, such as "mimo", not a {type(net).__name__}.')
    if depth not in (None, net.depth):
        raise InputError(f"This model has {net.depth} layers. Leave depth out.")
    return copy.deepcopy(net).with_constellation(constellation).requires_grad_(False)
