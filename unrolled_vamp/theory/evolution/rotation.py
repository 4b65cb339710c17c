"""The limit of a Haar matrix: it keeps inner products, and makes every new direction Gaussian."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

_ROUNDING = 1e-13


class Space:
    """Tensors (draws, count, *shape) as ``count`` real vectors, under ⟨a, b⟩ = Σ w Re(a* b)."""

    def __init__(self, like: Tensor, weights: Tensor | float) -> None:
        self.shape, self.dtype = like.shape, like.dtype
        self.roots = torch.as_tensor(weights, dtype=torch.float64, device=like.device).sqrt()
        self.inverses = torch.where(self.roots > 0, 1 / self.roots, 0)

    def flat(self, values: Tensor) -> Tensor:
        """(count, n), in which the inner product is the plain one."""
        values = (values.to(self.dtype) * self.roots).expand(self.shape).transpose(0, 1)
        return (torch.view_as_real(values) if values.is_complex() else values).flatten(1)

    def shaped(self, flat: Tensor) -> Tensor:
        """The inverse of :meth:`flat`."""
        if self.dtype.is_complex:
            flat = torch.view_as_complex(flat.unflatten(1, (-1, 2)))
        draws, count, *shape = self.shape
        return flat.reshape(count, draws, *shape).transpose(0, 1) * self.inverses


def dot(left: Tensor, right: Tensor) -> Tensor:
    """The inner products of flat vectors, shaped (count, 1)."""
    return (left * right).sum(-1, keepdim=True)


def root(square: Tensor) -> Tensor:
    """√, with a finite gradient at 0."""
    return square.clamp_min(1e-300).sqrt()


def split(basis: Tensor, vector: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Coordinates in orthonormal rows (count, k, n), and the length and direction of the rest."""
    coordinates, rest = 0 * basis[..., :1].mT, vector.unsqueeze(1)
    for _ in range(2):  # Once more, for the digits that cancellation took.
        more = rest @ basis.mT
        coordinates, rest = coordinates + more, rest - more @ basis
    length = root(dot(rest, rest))[:, 0]
    is_new = length > _ROUNDING * root(dot(vector, vector)) + 1e-140
    return coordinates, length * is_new, rest[:, 0] * (is_new / length)


class Rotation:
    """An isometry from particles to modes, fixed one direction at a time as it is asked.

    A vector of modes holds a few coordinates for each singular value. A new direction among the
    particles becomes a new coordinate, the same for all singular values and so independent of them.
    A new direction among the modes becomes a fresh Gaussian from ``draw``.
    """

    def __init__(
        self, particles: Space, modes: Space, axes: "Axes", draw: Callable[[int], Tensor]
    ) -> None:
        self.particles, self.modes, self.axes, self.draw = particles, modes, axes, draw
        self.directions, self.images = (
            space.flat(space.roots.new_zeros(())).unsqueeze(1)[:, :0]
            for space in (particles, modes)
        )
        self.drawn: list[int] = []

    def forward(self, values: Tensor) -> Tensor:
        coordinates, length, direction = split(self.directions, self.particles.flat(values))
        result = (coordinates @ self.images)[:, 0]
        if length.any():
            image = self.modes.flat(next(self.axes)) * (length > 0)
            self._append(direction, image)
            result = result + length * image
        return self.modes.shaped(result)

    def backward(self, coefficients: Tensor) -> Tensor:
        coordinates, length, image = split(self.images, self.modes.flat(coefficients))
        result = (coordinates @ self.directions)[:, 0]
        if length.any():
            gaussian = self.particles.flat(self.draw(len(self.drawn)))
            direction = split(self.directions, gaussian)[2] * (length > 0)
            self.drawn.append(self.directions.shape[1])
            self._append(direction, image)
            result = result + length * direction
        return self.particles.shaped(result)

    def _append(self, direction: Tensor, image: Tensor) -> None:
        self.directions = torch.cat([self.directions, direction.unsqueeze(1)], 1)
        self.images = torch.cat([self.images, image.unsqueeze(1)], 1)

    def forget(self) -> None:
        """Keep only the first direction, the true signal's: as if the rest were drawn again."""
        self.directions, self.images = self.directions[:, :1], self.images[:, :1]
        self.drawn = [index for index in self.drawn if index == 0]


class Axes(Iterator[Tensor]):
    """The unit vectors along each of ``count`` coordinates in turn, over ``nodes`` modes."""

    def __init__(self, count: int, nodes: int, device: torch.device) -> None:
        self.index = torch.arange(count, device=device).repeat_interleave(nodes)
        self.restart(0)

    def restart(self, first: int) -> None:
        self.numbers = itertools.count(first)

    def __next__(self) -> Tensor:
        return (self.index == next(self.numbers)).double()
