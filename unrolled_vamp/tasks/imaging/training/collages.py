"""Endless training patches from a few pictures: turned crops, occluding shapes and gratings.

A dozen pictures hold too few edges for a CNN. Shapes that hide one another (the "dead leaves"
model; Achddou, Gousseau and Ladjal 2021) supply them, and the pictures supply the texture.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

TILE = 256
_LEAVES = 6
_TILES_PER_SCALE = 12


def cut_tiles(picture: Tensor, generator: torch.Generator) -> Tensor:
    """Grey tiles (count, TILE, TILE) of a picture (channels, H, W), at several scales."""
    if picture.is_complex():
        state = generator.get_state()  # Both parts are cut alike.
        parts = picture.real, picture.imag
        real, imaginary = (cut_tiles((1 + p) / 2, generator.set_state(state)) for p in parts)
        return torch.complex(2 * real - 1, 2 * imaginary - 1)
    tiles = []
    for scale in (1.0, 0.7, 0.5, 0.35):
        size = [max(round(scale * length), min(length, TILE // 2)) for length in picture.shape[-2:]]
        scaled = functional.interpolate(picture[None], size, mode="bicubic", antialias=True)[0]
        for _ in range(_TILES_PER_SCALE):
            rows, columns = (_mirrored_window(length, generator) for length in size)
            weights = torch.rand(len(scaled), 1, 1, generator=generator) ** 2 + 1e-3
            tiles.append((scaled[:, rows[:, None], columns] * weights / weights.sum()).sum(0))
    return torch.stack(tiles).clamp(0, 1)


def _mirrored_window(length: int, generator: torch.Generator) -> Tensor:
    first = torch.randint(max(length - TILE, 0) + 1, (), generator=generator)
    index = (first + torch.arange(TILE)) % (2 * length)
    return torch.minimum(index, 2 * length - 1 - index)


class Collages:
    """Draws patches of one size on the tiles' device."""

    def __init__(self, tiles: Tensor, size: int, seed: int) -> None:
        self.tiles, self.size = tiles, size
        self.generator = torch.Generator(tiles.device).manual_seed(seed)
        axis = torch.arange(size, device=tiles.device) - (size - 1) / 2
        self.rows, self.columns = axis[:, None], axis[None, :]

    def draw(self, count: int, collaged: float, phased: float = 0.0) -> Tensor:
        """(count, size, size) patches in [0, 1]. The share ``collaged`` of them gets leaves.

        The share ``phased`` becomes the real part of a complex scan, in [−1, 1]. Complex
        tiles are scans already: they are only cropped and turned, in the picture and in phase.
        """
        if self.tiles.is_complex():
            return self._crops(count) * torch.exp(1j * self._uniform(count, 0, 2 * math.pi))
        patches = self._crops(count) ** self._log_uniform(count, 0.6, 1.5)
        patches = torch.where(self._chance(count, 0.3), 1 - patches, patches)
        busy = round(collaged * count)
        if busy:
            covers = self._shapes(busy * _LEAVES) * self._chance(busy * _LEAVES, 0.65)
            canvas = patches[:busy]
            for fill, cover in zip(
                self._fills(busy * _LEAVES).split(busy), covers.split(busy), strict=True
            ):
                canvas = torch.lerp(canvas, fill, cover)
            patches = torch.cat([canvas, patches[busy:]])
        if phased:
            patches = torch.where(self._chance(count, phased), self._scanned(patches), patches)
        return patches

    def _scanned(self, patches: Tensor) -> Tensor:
        """Under a smooth phase, and half of the time as an object before an empty background."""
        count = len(patches)
        # With the phase folded into the coil maps, one part is all of the picture and one is faint.
        quarters = self._uniform(count, 0, 4)
        quarters = torch.where(self._chance(count, 0.5), quarters.floor(), quarters)
        phase = quarters * (math.pi / 2) + self._field(count, 4) * self._log_uniform(count, 0.1, 2)
        background = self._shapes(count) * self._chance(count, 0.5)
        return patches * phase.cos() * (1 - background)

    def _crops(self, count: int) -> Tensor:
        # Crops that are turned by quarters only keep the picture's own pixels, unblurred.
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
        crops = self._crops(count)
        texture = (crops - crops.mean((-2, -1), keepdim=True)) * self._uniform(count, -1.1, 1.1)
        texture = texture * torch.where(self._chance(count, 0.3), 0.08, 1)
        shading = self._field(count, 3) * self._uniform(count, 0, 0.35) ** 2
        period = self._log_uniform(count, 2.4, 20)
        bend = self._field(count, 4) * self._uniform(count, 0, 0.35) ** 2 * self.size
        wave = torch.sin((self._along(self._direction(count)) + bend) * (2 * math.pi / period))
        squareness = self._uniform(count, 0.05, 0.3) * period  # longer waves may have sharper edges
        grating = (
            torch.tanh(squareness * (wave + self._uniform(count, -0.6, 0.6))) / squareness.tanh()
        )
        grating = grating * self._uniform(count, 0.02, 0.25) * self._chance(count, 0.15)
        return (self._uniform(count, 0.05, 0.95) + texture + shading + grating).clamp(0, 1)

    def _shapes(self, count: int) -> Tensor:
        """Soft-edged covers in [0, 1]: polygons, blobs, or the outlines of either."""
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
        values = torch.randn(
            count, knots, knots, generator=self.generator, device=self.tiles.device
        )
        offsets = (self.rows / self.size + 0.5) * (knots - 1) - torch.arange(
            knots, device=values.device
        )
        weights = torch.exp(-offsets.square())
        return weights @ values @ weights.T

    def _direction(self, count: int) -> Tensor:
        # People build and photograph things upright.
        quarters = self._uniform(count, 0, 4)
        upright = quarters.floor() + self._uniform(count, -0.04, 0.04)
        return torch.where(self._chance(count, 0.3), upright, quarters) * (math.pi / 2)

    def _along(self, angle: Tensor) -> Tensor:
        return angle.cos() * self.columns + angle.sin() * self.rows

    def _uniform(self, count: int, low: float, high: float) -> Tensor:
        draws = self.tiles.real.new_empty(count, 1, 1)
        return draws.uniform_(low, high, generator=self.generator)

    def _log_uniform(self, count: int, low: float, high: float) -> Tensor:
        return self._uniform(count, math.log(low), math.log(high)).exp()

    def _chance(self, count: int, probability: float) -> Tensor:
        return self._uniform(count, 0, 1) < probability
