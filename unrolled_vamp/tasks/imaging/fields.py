"""Local statistics of pictures, over their last two axes."""

from torch import Tensor
from torch.nn import functional

from unrolled_vamp.core.tensors import abs2


def curvature(picture: Tensor, axis: int) -> Tensor:
    """The second difference along an axis."""
    return picture.roll(1, axis) + picture.roll(-1, axis) - 2 * picture


def laplacian(picture: Tensor) -> Tensor:
    """The sum of both second differences."""
    return curvature(picture, -2) + curvature(picture, -1)


def slopes(picture: Tensor) -> Tensor:
    """The squared length of the gradient."""
    return abs2(picture - picture.roll(1, -1)) + abs2(picture - picture.roll(1, -2))


def window_means(field: Tensor, side: int) -> Tensor:
    """The mean over each square of a grid, whose last row and column are filled with zeros."""
    field = functional.pad(field, (0, -field.shape[-1] % side, 0, -field.shape[-2] % side))
    return field.unflatten(-1, (-1, side)).mean(-1).unflatten(-2, (-1, side)).mean(-2)


def local_means(fields: Tensor, reach: int) -> Tensor:
    """The mean over the pixels within ``reach`` of each, for fields shaped (B, C, H, W)."""
    side, fields = 2 * reach + 1, functional.pad(fields, (reach,) * 4, "replicate")
    return functional.avg_pool2d(functional.avg_pool2d(fields, (side, 1), 1), (1, side), 1)
