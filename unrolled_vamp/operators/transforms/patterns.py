"""Common sampling masks and blur kernels for pictures."""

import math

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_number, check_positive
from unrolled_vamp.core.shapes import Shape, check_shape
from unrolled_vamp.core.tensors import seeded

Seed = int | torch.Generator | None
_LARGEST_KERNEL = 1000  # pixels on a side


def frequency_radius(shape: tuple[int, ...], device: torch.device | None = None) -> Tensor:
    """Each frequency's distance from DC in cycles per sample, in FFT order."""
    squares = torch.zeros((), device=device)
    for length in shape:
        index = torch.arange(length, device=device)
        squares = squares[..., None] + (torch.minimum(index, length - index) / length).square()
    return squares.sqrt()


def _draw(weights: Tensor, ratio: float, seed: Seed, first: Tensor | None = None) -> Tensor:
    """A mask that keeps the share ``ratio`` of the entries, drawn at random by ``weights``.

    Entries at which ``first`` is negative are kept before any others, the most negative first.
    """
    count = max(1, round(check_positive("ratio", ratio, high=1) * weights.numel()))
    keys = torch.rand(weights.shape, generator=seeded(seed, "mask")) / weights
    keys = (keys if first is None else torch.where(first < 0, first, keys)).flatten()
    mask = torch.zeros_like(keys, dtype=torch.bool)
    mask[keys.topk(count, largest=False, sorted=False).indices] = True
    return mask.reshape(weights.shape)


def random_mask(shape: Shape, ratio: float, seed: Seed = 0) -> Tensor:
    """The share ``ratio`` of all entries, chosen uniformly.

    >>> int(random_mask((10, 10), 0.3).sum())
    30
    """
    return _draw(torch.ones(check_shape("shape", shape)), ratio, seed)


def variable_density_mask(
    shape: Shape, ratio: float, seed: Seed = 0, decay: float = 2.0, centre: float = 0.02
) -> Tensor:
    """Frequencies drawn with a chance that falls as radius^(−decay), in FFT order.

    Those within ``centre`` cycles per pixel of DC come first.

    >>> bool(variable_density_mask((32, 32), 0.25)[0, 0])
    True
    """
    radius = frequency_radius(check_shape("shape", shape))
    weights = (radius + 0.01) ** -check_number("decay", decay, 0, 16)
    is_central = radius <= check_number("centre", centre, 0)
    return _draw(weights, ratio, seed, first=torch.where(is_central, radius - 1, 0))


def cartesian_mask(shape: Shape, ratio: float, seed: Seed = 0, decay: float = 1.5) -> Tensor:
    """Whole rows of frequencies, as an MRI scanner takes them, drawn with variable density.

    >>> cartesian_mask((8, 6), 0.25).sum(0).tolist()
    [2, 2, 2, 2, 2, 2]
    """
    shape = check_shape("shape", shape)
    rows = variable_density_mask(shape[0], ratio, seed, decay)
    return rows.reshape(-1, *(1,) * (len(shape) - 1)).expand(shape).clone()


def mirror(spectrum: Tensor, axes: int) -> Tensor:
    """The value at −k in place of that at k, over the last ``axes`` axes in FFT order."""
    last = tuple(range(-axes, 0))
    return spectrum.flip(last).roll((1,) * axes, last)


def symmetric(mask: Tensor) -> Tensor:
    """A mask in FFT order, made symmetric: its first half is kept, and mirrored onto the rest.

    >>> symmetric(torch.tensor([1, 1, 0, 1, 0]))
    tensor([1, 1, 0, 0, 1])
    """
    index = torch.arange(mask.numel()).reshape(mask.shape)
    return torch.where(index <= mirror(index, mask.ndim), mask, mirror(mask, mask.ndim))


def gaussian_kernel(width: float) -> Tensor:
    """A Gaussian blur of standard deviation ``width`` pixels, cut at four of them. It sums to 1.

    >>> gaussian_kernel(1.6).shape
    torch.Size([15, 15])
    """
    reach = math.ceil(4 * check_positive("width", width, high=_LARGEST_KERNEL / 8))
    taps = torch.exp(-0.5 * (torch.arange(-reach, reach + 1) / width).square())
    return torch.outer(taps, taps) / taps.sum().square()


def motion_kernel(length: float, angle: float = 0.0) -> Tensor:
    """The blur of a straight move of ``length`` pixels, ``angle`` degrees from the horizontal.

    >>> motion_kernel(4)[2]
    tensor([0.1250, 0.2500, 0.2500, 0.2500, 0.1250])
    """
    reach = math.ceil(check_positive("length", length, high=_LARGEST_KERNEL) / 2)
    radians, points = math.radians(check_number("angle", angle)), 16 * reach
    path = ((torch.arange(points) + 0.5) / points - 0.5) * length
    pixels = torch.arange(-reach, reach + 1)[:, None]
    rows, columns = (
        (1 - (pixels - slope * path).abs()).clamp_min(0)
        for slope in (-math.sin(radians), math.cos(radians))
    )
    return rows @ columns.T / points
