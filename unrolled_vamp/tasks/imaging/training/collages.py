"""Endless training patches from a few pictures: rotated crops, occluding shapes and gratings.

A dozen pictures hold too few edges for a CNN. Shapes that hide one another (the "dead leaves"
model; Achddou, Gousseau and Ladjal 2021) supply them, and the pictures supply the texture. The
ranges and probabilities here are choices of data augmentation, and the shipped network was trained
with them.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

TILE = 256  # The side of the tiles from which patches are cropped.
_LEAVES = 6  # The most shapes that are laid over one patch.


class Collages:
    """Draws square patches from ``tiles``, (count, TILE, TILE), on their device.

    Each private method returns ``count`` random items, shaped (count, size, size) or (count, 1, 1).

    >>> Collages(torch.rand(2, TILE, TILE), size=16, seed=0).draw(3, collaged=0.5).shape
    torch.Size([3, 16, 16])
    """

    def __init__(self, tiles: Tensor, size: int, seed: int) -> None:
        self.tiles, self.size = tiles, size
        self.generator = torch.Generator(tiles.device).manual_seed(seed)
        axis = torch.arange(size, device=tiles.device) - (size - 1) / 2
        self.rows, self.columns = axis[:, None], axis[None, :]

    def draw(self, count: int, collaged: float, phased: float = 0.0) -> Tensor:
        """(count, size, size) patches in [0, 1]. The share ``collaged`` gets occluding shapes.

        The share ``phased`` becomes the real part of a complex scan, in [−1, 1]. Complex tiles are
        scans already, so they are only cropped, rotated, and given a random global phase.
        """
        if self.tiles.is_complex():
            return self._crops(count) * torch.exp(1j * self._uniform(count, 0, 2 * math.pi))
        patches = self._crops(count) ** self._log_uniform(count, 0.6, 1.5)
        patches = torch.where(self._chance(count, 0.3), 1 - patches, patches)
        if covered := round(collaged * count):
            masks = self._shapes(covered * _LEAVES) * self._chance(covered * _LEAVES, 0.65)
            fills = self._fills(covered * _LEAVES)
            for fill, mask in zip(fills.split(covered), masks.split(covered), strict=True):
                patches[:covered].lerp_(fill, mask)
        if phased:
            patches = torch.where(self._chance(count, phased), self._as_scans(patches), patches)
        return patches

    def _as_scans(self, patches: Tensor) -> Tensor:
        """The real part under a smooth phase. Half of the patches also get an empty background."""
        count = len(patches)
        # Once the phase is moved into the coil maps, the real part is nearly the whole picture and
        # the imaginary part is faint. Phases that are multiples of π/2 imitate both.
        quarters = self._uniform(count, 0, 4)
        quarters = torch.where(self._chance(count, 0.5), quarters.floor(), quarters)
        phase = quarters * (math.pi / 2) + self._field(count, 4) * self._log_uniform(count, 0.1, 2)
        background = self._shapes(count) * self._chance(count, 0.5)
        return patches * phase.cos() * (1 - background)

    def _crops(self, count: int) -> Tensor:
        """Patches from random places of random tiles, rotated, zoomed and mirrored."""
        # Exact crops rotate only by quarter turns, and so keep the tile's own pixels, unblurred.
        exact = self._chance(count, 0.4)
        angle = self._uniform(count, 0, 4)
        angle = torch.where(exact, angle.floor(), angle) * (math.pi / 2)
        zoom = torch.where(exact, 1, self._log_uniform(count, 0.75, 1.4))
        mirror = torch.where(self._chance(count, 0.5), zoom, -zoom)
        reach = max(TILE - self.size, TILE // 4) / 2
        coordinates = [
            factor * self._along(turn)
            + self._uniform(count, -reach, reach).round()
            + self.size % 2 / 2
            for factor, turn in ((mirror, angle), (zoom, angle + math.pi / 2))
        ]
        chosen = torch.randint(
            len(self.tiles), (count,), generator=self.generator, device=self.tiles.device
        )
        grid = torch.stack(coordinates, -1) * (2 / TILE)
        tiles = self.tiles[chosen]
        parts = torch.view_as_real(tiles).movedim(-1, 1) if tiles.is_complex() else tiles[:, None]
        crops = functional.grid_sample(parts, grid, "bicubic", "reflection", False).unbind(1)
        return torch.complex(*crops) if tiles.is_complex() else crops[0].clamp(0, 1)

    def _fills(self, count: int) -> Tensor:
        """What fills a shape: a grey level, a crop's texture, shading, and sometimes a grating."""
        crops = self._crops(count)
        texture = (crops - crops.mean((-2, -1), keepdim=True)) * self._uniform(count, -1.1, 1.1)
        texture = texture * torch.where(self._chance(count, 0.3), 0.08, 1)
        shading = self._field(count, 3) * self._uniform(count, 0, 0.35) ** 2
        period = self._log_uniform(count, 2.4, 20)
        bend = self._field(count, 4) * self._uniform(count, 0, 0.35) ** 2 * self.size
        wave = torch.sin((self._along(self._direction(count)) + bend) * (2 * math.pi / period))
        squareness = self._uniform(count, 0.05, 0.3) * period  # Long waves may have sharp edges.
        grating = (
            torch.tanh(squareness * (wave + self._uniform(count, -0.6, 0.6))) / squareness.tanh()
        )
        grating = grating * self._uniform(count, 0.02, 0.25) * self._chance(count, 0.15)
        return (self._uniform(count, 0.05, 0.95) + texture + shading + grating).clamp(0, 1)

    def _shapes(self, count: int) -> Tensor:
        """Soft-edged masks in [0, 1]: polygons, blobs, or the outlines of either.

        Each is the sigmoid of a signed distance to the shape's edge, in pixels.
        """
        sides = (
            self._along(self._direction(5 * count))
            - self._uniform(5 * count, -0.15, 0.6) * self.size
        )
        polygon = -sides.unflatten(0, (5, count)).amax(0)
        field = self._field(count, 4) + self._field(
            count, max(self.size // 10, 2)
        ) * self._log_uniform(count, 0.03, 2)
        slope = torch.hypot(*torch.gradient(field, dim=(-2, -1)))
        blob = (field - self._uniform(count, 0.2, 1.2)) / (slope + 1e-4)
        distance = torch.where(self._chance(count, 0.5), polygon, blob)
        outline = self._log_uniform(count, 0.4, 4) - distance.abs()
        distance = torch.where(self._chance(count, 0.25), outline, distance)
        return torch.sigmoid(distance / self._log_uniform(count, 0.15, 0.7))

    def _field(self, count: int, knots: int) -> Tensor:
        """Smooth random fields: Gaussian bumps of random heights on a knots × knots grid."""
        values = torch.randn(
            count, knots, knots, generator=self.generator, device=self.tiles.device
        )
        offsets = (self.rows / self.size + 0.5) * (knots - 1) - torch.arange(
            knots, device=values.device
        )
        weights = torch.exp(-offsets.square())
        return weights @ values @ weights.T

    def _direction(self, count: int) -> Tensor:
        """Angles that favour the axes, since people build and photograph things upright."""
        quarters = self._uniform(count, 0, 4)
        upright = quarters.floor() + self._uniform(count, -0.04, 0.04)
        return torch.where(self._chance(count, 0.3), upright, quarters) * (math.pi / 2)

    def _along(self, angle: Tensor) -> Tensor:
        """Each pixel's coordinate along the direction ``angle``, from the patch's middle."""
        return angle.cos() * self.columns + angle.sin() * self.rows

    def _uniform(self, count: int, low: float, high: float) -> Tensor:
        return self.tiles.real.new_empty(count, 1, 1).uniform_(low, high, generator=self.generator)

    def _log_uniform(self, count: int, low: float, high: float) -> Tensor:
        return self._uniform(count, math.log(low), math.log(high)).exp()

    def _chance(self, count: int, probability: float) -> Tensor:
        return self._uniform(count, 0, 1) < probability
