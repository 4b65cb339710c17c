"""From received vectors to symbols, bits and log-likelihood ratios."""

from __future__ import annotations

import copy
import functools
import os
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite, check_names
from unrolled_vamp.core.chunks import chunks
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import resolution
from unrolled_vamp.core.tensors import TensorLike, abs2, to_complex, to_double, to_precision
from unrolled_vamp.io.checkpoint import load
from unrolled_vamp.io.shipped import shipped_checkpoints
from unrolled_vamp.networks.problems import noise_per_signal
from unrolled_vamp.tasks.wireless.channel import Channel
from unrolled_vamp.tasks.wireless.constellations import Constellation
from unrolled_vamp.tasks.wireless.detector import Detector, check_prior
from unrolled_vamp.tasks.wireless.exact import count_candidates, exact_llr

METHODS = ("auto", "vamp", "lmmse", "exact")
SINGLE_PRECISION_SNR = 1e5
"""The SNR, summed over the senders, up to which a vector is detected in its own precision. Above
it, the rounding error of HᴴH in float32 (about 1e-7 of its size) is over 1% of the noise."""
_LAYERS_OVERHEAD = 150_000
"""The layers' fixed cost, in operations for each vector. By measurement on a CPU, their many small
calls to torch take as long as 2e7 operations. That is spread here over about 130 vectors."""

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
    """Each symbol's index into ``constellation.points``."""
    extrinsic: Tensor
    """``llr`` minus each bit's own a-priori LLR, to pass to a decoder. It is always finite."""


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
            ``llr``. Give 0 for an unknown bit, and ±inf for a known one.
        method: "vamp" runs a :class:`Detector`, "lmmse" its first layer alone, and "exact" tries
            every vector of symbols. "auto" is the trained detector "mimo", or "exact" where that
            takes no more operations. With a depth or a model, "auto" is "vamp".
        depth: the number of layers, 10 by default.
        model: a trained :class:`Detector`, its file, or "mimo" for the shipped one.

    >>> from unrolled_vamp import QAM, Rayleigh
    >>> H, x = Rayleigh(8, 4).batch(100, seed=0), QAM(16).sample((100, 4), generator=1)
    >>> result = detect(H, (H @ x[..., None])[..., 0], QAM(16), noise_variance=1e-3)
    >>> torch.equal(result.symbols, x), result.llr.shape
    (True, torch.Size([100, 4, 4]))
    """
    y = check_finite("y", y)
    channel = Channel(H) if isinstance(H, Tensor) else Channel(H).to(y.device)
    if channel.rows > 1 and y.shape[-2:] == (channel.rows, 1):
        raise InputError(f"y holds columns, of shape {tuple(y.shape)}. Pass y[..., 0].")
    y = channel.check_measurements(y)
    if channel.device != y.device:
        raise InputError(f"H is on {channel.device}, but y is on {y.device}. Move one of them.")
    (method,) = check_names("method", str(method).lower(), METHODS)
    if model is not None or depth is not None:
        if method not in ("auto", "vamp"):
            raise InputError(f'model and depth belong to the method "vamp", not to "{method}".')
        method = "vamp"
    net = _detector(constellation, method, depth, model, y.device)
    is_exact = method == "exact" or (method == "auto" and _is_exact_as_cheap(net, channel))

    prior = None if prior_llr is None else check_prior(prior_llr, y, channel, constellation)
    noise = noise_per_signal(net.noise_for(noise_variance), to_precision(y, y).real[..., :1])
    extrinsic = _extrinsic_llr(net, is_exact, channel, y, noise, prior)
    llr = extrinsic if prior is None else extrinsic + prior
    bits = (llr < 0).long()
    indices = constellation.indices(bits)
    symbols = net.constellation.values.like(y)[indices]
    return Detection(
        to_complex(symbols) if y.is_complex() else symbols, llr, bits, indices, extrinsic
    )


def _is_exact_as_cheap(net: Detector, channel: Channel) -> bool:
    """Whether enumeration takes no more operations for each vector than this network does.

    The actual batch size plays no part, so that a vector's result does not depend on its batch.
    """
    points, senders = net.constellation, channel.columns
    parts = 2 if points.is_complex else 1
    # Each candidate takes 3 operations on each real coordinate of its residual, and 14 in the sums
    # over the table. Each pattern of the larger half of the senders then takes 40 to give LLRs.
    exact = points.order**senders * (3 * min(2 * channel.rows, parts * senders) + 14)
    exact += 40 * points.order ** ((senders + 1) // 2)
    # For each symbol, a layer takes about N² multiply-adds to factorize and invert, 12 operations
    # for each level of the denoiser, and 200 others. The readout takes 2 for each of its weights.
    levels = points.parts * 2 ** (points.bits_per_symbol // points.parts)
    layer = 2 * (parts * senders) ** 2 + 12 * levels + 200
    readout = 2 * sum(weight.numel() for weight in net.parameters())
    return exact <= senders * (net.depth * layer + readout) + _LAYERS_OVERHEAD


def _extrinsic_llr(
    net: Detector, is_exact: bool, channel: Channel, y: Tensor, noise: Tensor, prior: Tensor | None
) -> Tensor:
    """The extrinsic LLRs, computed in chunks, each vector in the precision that its SNR needs."""
    points, senders = net.constellation, channel.columns
    batch, shape = y.shape[:-1], (senders, points.bits_per_symbol)
    snr = (channel.energy(noise) * points.energy / noise).flatten()
    # The batch is flattened. Vectors that share a channel get the same index into the matrices.
    matrices = channel.entries.reshape(-1, channel.rows, senders)
    matrix_index = torch.arange(len(matrices), device=y.device).reshape(channel.batch_shape)
    matrix_index, y = matrix_index.expand(batch).flatten(), y.reshape(-1, channel.rows)
    prior = None if prior is None else prior.reshape(-1, *shape)
    # The rounding error of y counts as noise, and converting y to double does not remove it.
    rounding = max(torch.finfo(y.dtype).eps ** 2 / 12, resolution(noise.dtype))
    noise = noise.flatten().maximum(rounding * abs2(to_precision(y, y)).mean(-1))

    # The layers make many small calls to torch, so they take chunks of four times the usual size.
    entries = senders * max(channel.rows, senders, points.order) // 4
    entries = max(entries, count_candidates(points, senders)) if is_exact else entries
    llr, is_low = noise.new_empty(len(y), *shape), snr < SINGLE_PRECISION_SNR
    for chosen, received in ((is_low, y), (~is_low, to_double(y))):
        for part in filter(len, chunks(chosen.nonzero().flatten(), entries)):
            problem = net.make_problem(
                received[part],
                matrices.index_select(0, matrix_index[part]),
                noise[part],
                None if prior is None else prior[part],
            )
            found = exact_llr(problem, points) if is_exact else net.extrinsic(problem)
            llr[part] = found.to(llr.dtype)
    return llr.reshape(*batch, *shape)


@functools.cache
def _shipped(device: torch.device) -> Detector:
    # The network is cached, and a later call may need gradients, which tensors that were made in
    # inference mode cannot give.
    with torch.inference_mode(False):
        return load(shipped_checkpoints()["mimo"], device).requires_grad_(False)


def _detector(
    points: Constellation, method: str, depth: int | None, model: Model | None, device: torch.device
) -> Detector:
    """The network that a call's arguments select. The exact method uses one to check its input."""
    if method == "auto":
        return _shipped(device).with_constellation(points)
    if model is None:
        depth = depth if method == "vamp" else 1
        return (Detector(points) if depth is None else Detector(points, depth)).to(device)
    net = load(model) if isinstance(model, str | os.PathLike) else model
    if not isinstance(net, Detector):
        raise InputError(f'model must be a Detector, such as "mimo", not a {type(net).__name__}.')
    if depth not in (None, net.depth):
        raise InputError(f"This model has {net.depth} layers. Leave depth out.")
    return copy.deepcopy(net).with_constellation(points).requires_grad_(False).to(device)
