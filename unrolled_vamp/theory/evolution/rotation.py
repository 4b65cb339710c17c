"""The limit of a Haar matrix: it keeps inner products, and makes every new direction Gaussian."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor


class Space:
    """An inner-product space of tensors shaped as ``like``, (draws, count, *shape).

    Each such tensor holds ``count`` vectors, with ⟨a, b⟩ = Σ w Re(a* b) for the ``weights`` w.
    """

    def __init__(self, like: Tensor, weights: Tensor | float) -> None:
        self.shape, self.dtype = like.shape, like.dtype
        self.roots = torch.as_tensor(weights, dtype=torch.float64, device=like.device).sqrt()
        self.inverses = torch.where(self.roots > 0, 1 / self.roots, 0)

    def flat(self, values: Tensor) -> Tensor:
        """The vectors as real rows, (count, n), scaled so that ⟨a, b⟩ is their dot product."""
        values = (values.to(self.dtype) * self.roots).expand(self.shape).transpose(0, 1)
        return (torch.view_as_real(values) if values.is_complex() else values).flatten(1)

    def shaped(self, flat: Tensor) -> Tensor:
        """The inverse of :meth:`flat`."""
        if self.dtype.is_complex:
            flat = torch.view_as_complex(flat.unflatten(1, (-1, 2)))
        draws, count, *shape = self.shape
        return flat.reshape(count, draws, *shape).transpose(0, 1) * self.inverses


def root(square: Tensor) -> Tensor:
    """The square root, with a finite gradient at 0. A negative argument counts as 0."""
    return square.clamp_min(1e-300).sqrt()


def split(basis: Tensor, vector: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One Gram-Schmidt step, for flat vectors (count, n) and orthonormal rows (count, k, n).

    Returns the coordinates in the basis, (count, 1, k), and the length and unit direction of the
    part that is orthogonal to it. Both are zero if that part is only rounding error.
    """
    coordinates, rest = 0 * basis[..., :1].mT, vector.unsqueeze(1)
    for _ in range(2):  # The second pass restores the orthogonality that cancellation loses.
        more = rest @ basis.mT
        coordinates, rest = coordinates + more, rest - more @ basis
    length = root(rest.square().sum(-1))
    # 1e-13 allows for the rounding of float64, and 1e-140 exceeds the floored root of a zero.
    is_new = length > 1e-13 * root(vector.square().sum(-1, keepdim=True)) + 1e-140
    return coordinates, length * is_new, rest[:, 0] * (is_new / length)


class Rotation:
    """A random isometry from particles to singular modes, built up one direction at a time.

    It stores orthonormal ``directions`` among the particles and their ``images`` among the modes.
    The part of an input that lies in their span is mapped accordingly. The rest is a new direction:

    - Going forward, its image is the next of the ``axes``. That vector is the same for every
      singular value, and so is independent of the singular values, as under a Haar matrix.
    - Going backward, its preimage is a fresh Gaussian vector, ``draw(k)`` for the k-th of them.
      ``drawn`` lists the places of these Gaussians among the directions.
    """

    def __init__(self, particles: Space, modes: Space, draw: Callable[[int], Tensor]) -> None:
        self.particles, self.modes, self.draw = particles, modes, draw
        self.directions, self.images = (
            space.flat(space.roots.new_zeros(())).unsqueeze(1)[:, :0]
            for space in (particles, modes)
        )
        self.drawn: list[int] = []

    def forward(self, values: Tensor, axes: Iterator[Tensor]) -> Tensor:
        """Map particles to modes. ``axes`` yields the unit vectors that are not yet in use."""
        coordinates, length, direction = split(self.directions, self.particles.flat(values))
        if length.any():
            self._append(direction, self.modes.flat(next(axes)) * (length > 0))
            coordinates = torch.cat([coordinates, length.unsqueeze(1)], -1)
        return self.modes.shaped((coordinates @ self.images)[:, 0])

    def backward(self, coefficients: Tensor) -> Tensor:
        """Map modes to particles."""
        coordinates, length, image = split(self.images, self.modes.flat(coefficients))
        if length.any():
            gaussian = self.particles.flat(self.draw(len(self.drawn)))
            self.drawn.append(self.directions.shape[1])
            self._append(split(self.directions, gaussian)[2] * (length > 0), image)
            coordinates = torch.cat([coordinates, length.unsqueeze(1)], -1)
        return self.particles.shaped((coordinates @ self.directions)[:, 0])

    def uncorrelated(self, values: Tensor) -> Tensor:
        """The unit vector along the part of ``values`` that is orthogonal to x and all draws."""
        others = self.directions[:, sorted({0, *self.drawn})]
        return self.particles.shaped(split(others, self.particles.flat(values))[2])

    def _append(self, direction: Tensor, image: Tensor) -> None:
        self.directions = torch.cat([self.directions, direction.unsqueeze(1)], 1)
        self.images = torch.cat([self.images, image.unsqueeze(1)], 1)

    def forget(self) -> None:
        """Redraw the matrix, except for its action on the first direction, the true signal's."""
        self.directions, self.images = self.directions[:, :1], self.images[:, :1]
        self.drawn = [index for index in self.drawn if index == 0]
