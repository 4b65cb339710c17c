"""Blurred or noisy photographs, as their files store them: in sRGB, clipped and compressed."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays.variables import describe_shape
from unrolled_vamp.io.conventions import PICTURE, Axes
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.transforms.mask import Mask
from unrolled_vamp.tasks.imaging.fields import slopes
from unrolled_vamp.tasks.imaging.noise_curve import found_weights
from unrolled_vamp.tasks.imaging.operators.blur import Blur
from unrolled_vamp.tasks.imaging.operators.exposure import Exposure
from unrolled_vamp.tasks.imaging.scans.pieces import (
    TILE,
    OnDemand,
    Piece,
    Scan,
    count_of,
    shared_weights,
    single_precision,
    tiles,
)

# The numbers below were chosen on simulations. Each tile is recovered with a margin of the kernel's
# length plus this many pixels, which hides the seams.
_MARGIN = 16
_MUCH_CLIPPED = 0.01  # Above this share of clipped pixels, the noise is found without them.
_TRIAL_SIDE = 96  # What a file does not say is tried on a part of about this side.
# The `_cost` by which plain values must beat sRGB, and a turned kernel must beat the given.
_PLAIN_LEAD, _TURNED_LEAD = 0.2, 1.0
# Both encodings are told this many times the noise that is found. If each found its own, the wrong
# one could fit the noise, and win by its small residual.
_TRIAL_NOISE = 3


class Camera(NamedTuple):
    """How a photograph was made."""

    kernel: np.ndarray | None = None
    """The blur, or None if there is only noise."""
    is_srgb: bool | None = False
    """Whether the blurred light was stored on the sRGB curve. None means that a trial decides."""
    may_be_turned: bool = False
    """Whether the kernel may be meant for a correlation, so that a trial should check it."""
    least_noise: float = 0.0
    """The noise variance that compression has added to the brightness."""
    noise_variance: float | None = None
    clipped_weight: float = 0.01
    """The weight of a clipped pixel. At 1, a lamp would need many more layers to get bright."""


def photo_scan(
    photo: np.ndarray,
    axes: Axes,
    camera: Camera,
    network: Network | None = None,
    weights: np.ndarray | None = None,
) -> Scan:
    """The scan for a picture or a stack of them. The ``network`` tries the camera on a part.

    ``weights`` are shaped as the photo.
    """
    is_colour, kernel = "colour" in axes.names, camera.kernel
    order = PICTURE if is_colour else PICTURE[1:]
    photo = axes.arrange(photo, order)
    stack, shape, size = photo.shape[: -len(order)], photo.shape[-len(order) :], photo.shape[-2:]
    if min(size) <= 4 or (is_colour and shape[0] != 3):
        raise InputError(
            f"{axes}, but a photograph has sides over 4 pixels, and three colours or none. Leave "
            "out any channel for opacity. For pictures along a last axis, give --axes y,x,slice."
        )
    weights = np.broadcast_to(1, axes.shape) if weights is None else weights
    given = shared_weights(weights, axes, PICTURE)
    what = count_of(math.prod(stack), "colour picture" if is_colour else "picture")
    text, margins = f"{what} of {describe_shape(size)}", [_MARGIN] * 2
    if kernel is not None:
        if kernel.size > math.prod(size):
            raise InputError(
                f"The kernel, {describe_shape(kernel.shape)}, is larger than the photograph, "
                f"{describe_shape(size)}. Are the two swapped?"
            )
        margins = [_MARGIN + length for length in kernel.shape]
    if network is not None and not np.iscomplexobj(photo):
        # The trial is on the first picture's green. The noise of compression is alike in all three
        # colours, so it is three times as strong in the first opponent colour.
        camera = camera._replace(least_noise=camera.least_noise * (3 if is_colour else 1))
        first = (0,) * len(stack)
        camera = _tried(network, *_measured(photo[first + (1,) * is_colour], given[first]), camera)
    if kernel is not None:
        blurred = "sRGB's linear light" if camera.is_srgb else "the values"
        text += f", under a kernel of {describe_shape(kernel.shape)} that blurred {blurred}"
    places = list(itertools.product(np.ndindex(stack), tiles(size, max(TILE, 4 * max(margins)))))

    def piece(index: tuple[int, ...], tile: tuple[slice, ...]) -> Piece:
        spans = zip(tile, margins, strict=True)
        seen: Any = [
            slice(max(span.start - margin, 0), span.stop + margin) for span, margin in spans
        ]
        rows, columns = (
            slice(inner.start - outer.start, inner.stop - outer.start)
            for inner, outer in zip(tile, seen, strict=True)
        )
        whole = _piece(*_measured(photo[index][..., *seen], given[index][*seen]), camera)
        return whole._replace(
            place=(*index, ..., *tile),
            finish=lambda x, v: [each[..., rows, columns] for each in whole.finish(x, v)],
        )

    pieces = OnDemand(lambda place: piece(*place), places)
    return Scan(stack, shape, np.iscomplexobj(photo), pieces, text)


def _measured(photo: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A picture and its weights, both 0 at missing pixels, whose values must not hide clipping."""
    weights = weights * ~np.isnan(photo).reshape(-1, *weights.shape).any(0)
    return np.where(weights, photo, 0), weights


def _white(photo: np.ndarray) -> float:
    """The value at which a camera clips: an integer type's largest, or else 1."""
    return float(np.iinfo(photo.dtype).max) if photo.dtype.kind in "iu" else 1.0


def _piece(photo: np.ndarray, given: np.ndarray, camera: Camera) -> Piece:
    """The problem for one picture, (H, W) or (3, H, W), with a result of the same shape."""
    y, white, noise = single_precision(photo), _white(photo), camera.noise_variance
    weights = single_precision(given)
    # Given weights already say how uneven the noise is, which must not count twice.
    if noise is None and not y.is_complex() and (given == 1).all():
        weights, found = found_weights(y, is_colour=y.ndim == 3)
        noise = float(found) or None
    if camera.kernel is None:
        return Piece((), y, Mask(torch.ones_like(weights)), weights=weights, noise_variance=noise)
    is_clipped = not y.is_complex() and float(y.max()) == white
    blur = Blur(camera.kernel, y.shape[-2:])
    if is_clipped or camera.is_srgb:
        blur = Exposure(camera.kernel, y, bool(camera.is_srgb), white)
        is_white = (y == white).reshape(-1, *weights.shape).all(0)
        weights = weights.where(~is_white, camera.clipped_weight * weights)

    def finish(x: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        x, variance = blur.crop(x), blur.crop(variance)
        if is_clipped:  # The result is clipped too. Where it and y are both white, it is right.
            x = x.clamp_max(white)
            variance = variance.where(y != white, variance.minimum((white - x).square()))
        return x, variance

    return Piece((), y, blur, finish, weights, noise)


@torch.no_grad()
def _tried(network: Network, picture: np.ndarray, given: np.ndarray, camera: Camera) -> Camera:
    """The camera with its noise and encoding settled on the busiest part of a grey picture."""
    kernel, white, device = camera.kernel, _white(picture), next(network.parameters()).device
    side = max(_TRIAL_SIDE, 0 if kernel is None else 4 * max(kernel.shape))
    tile = max(
        tiles(picture.shape, side),
        key=lambda each: float(np.std(np.gradient(picture[each]) * np.sqrt(given[each]))),
    )
    part, own = picture[tile], given[tile]
    least_noise = camera.least_noise * float(own.mean())

    def run(**changes: Any) -> tuple[float, float]:
        """The cost of the estimate under a changed camera, and the noise variance."""
        _, y, operator, _, weights, noise, *_ = _piece(part, own, camera._replace(**changes))
        problem = network.make_problem(y.to(device), operator.to(device), noise, weights=weights)
        state = network.run(problem).state
        x = state.estimate.clamp_min(0) if y.min() >= 0 else state.estimate
        x = x.clamp_max(white) if y.max() <= white else x
        residual = (operator(x) - y.to(device)) * single_precision(own).to(device).sqrt()
        return _cost(x, residual, float(np.ptp(part))), float(state.noise_in(problem))

    # Clipped pixels have no noise, and would hide the others'. Compression removes the finest
    # detail, which is where the network looks for the noise.
    is_clipped = kernel is not None and np.mean(picture == white) > _MUCH_CLIPPED
    is_clipped = is_clipped and picture.max() == white
    if camera.noise_variance is None and (is_clipped or camera.least_noise):
        found = run(clipped_weight=0, is_srgb=camera.is_srgb is not False)[1]
        if is_clipped or found < least_noise:
            camera = camera._replace(noise_variance=max(found, least_noise))
    if kernel is None:
        return camera
    if camera.is_srgb is None:
        told = _TRIAL_NOISE * (camera.noise_variance or run(is_srgb=True)[1])
        plain, srgb = (run(is_srgb=each, noise_variance=told)[0] for each in (False, True))
        camera = camera._replace(is_srgb=srgb < plain + _PLAIN_LEAD)
    turned = np.flip(kernel).copy()
    is_in_doubt = camera.may_be_turned and not np.allclose(turned, kernel)
    if is_in_doubt and run(kernel=turned)[0] < run()[0] - _TURNED_LEAD:
        raise InputError(
            "The kernel explains the photograph better when it is turned by 180 degrees. Give "
            "--correlate to turn it, or --convolve to keep it as it is."
        )
    return camera


def _cost(x: Tensor, residual: Tensor, contrast: float) -> float:
    """How badly x fits the photograph, and how much it rings, as it does under a wrong model.

    The second term is low if the gradient is sparse, as a sharp picture's is.
    """
    ringing = (slopes(x)[1:, 1:].sqrt() + 0.01 * contrast).log().mean()
    return float(residual.square().mean().log() + 10 * ringing)
