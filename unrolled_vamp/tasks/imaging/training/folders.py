"""The pictures and scans in a folder, as grey tiles of one size to draw patches from."""

import re
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from unrolled_vamp.core.checks import check_finite
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays import read_array
from unrolled_vamp.io.conventions import PICTURE, USUAL_NAMES, name_axes
from unrolled_vamp.io.pictures import SUFFIXES, is_picture, read_picture
from unrolled_vamp.tasks.imaging.training.collages import TILE

# Text files and weights are left out, since a folder of pictures may hold notes or a run.
SOURCE_SUFFIXES = (*SUFFIXES, ".npy", ".npz", ".mat", ".pt", ".cfl", ".h5", ".hdf5", ".nxs", ".nx")
_LEAST_SIDE = 16
_MOST_TILES = 4096  # They take 1 GB, or 2 GB if they are complex.
# Each picture is shrunk by each of these factors, and gives this many tiles each time.
_SCALES, _TILES_PER_SCALE = (1.0, 0.7, 0.5, 0.35), 12


def read_tiles(paths: list[Path], axes: str | None = None) -> Tensor:
    """Tiles (count, TILE, TILE), with an equal share from each file. See :func:`read_slices`."""
    generator, tiles = torch.Generator().manual_seed(0), []
    share = max(1, _MOST_TILES // len(paths))
    for path in paths:
        pictures = read_slices(path, axes)
        pictures = pictures[torch.randperm(len(pictures), generator=generator)[:share]]
        for picture in pictures:
            cut = _cut_tiles(picture, generator)
            chosen = torch.randperm(len(cut), generator=generator)[: share // len(pictures)]
            tiles.append(cut[chosen])
    return torch.cat(tiles)


def read_slices(path: Path, axes: str | None = None) -> Tensor:
    """A file's pictures, (slices, channels, H, W), in [0, 1] or of modulus at most 1.

    Each slice of an array is scaled to that range, and blank ones are dropped. ``axes`` names the
    array's axes, if they are neither in its format's order nor in the standard one.
    """
    if is_picture(path):
        picture = torch.from_numpy(read_picture(path))
        if picture.min() < 0 or picture.max() > 1:
            raise InputError(f"{path} holds values outside 0 to 1. Rescale it.")
        return picture.reshape(1, -1, *picture.shape[-2:])
    scan = _read_stack(path, axes)
    if not scan.is_complex():
        scan = scan - scan.amin((1, 2, 3), keepdim=True)
    peaks = scan.abs().amax((1, 2, 3), keepdim=True)
    if not peaks.any():
        raise InputError(f"{path} is blank. Remove it.")
    scan = (scan / peaks)[peaks.flatten() > 0]
    # K-space has nearly all of its energy in a few samples: here, under 20 times the peak's.
    if scan.is_complex() and scan.abs().square().mean() < 20 / scan[0, 0].numel():
        raise InputError(f"{path} looks like k-space. Train on the pictures, fully sampled.")
    return scan.to(torch.complex64 if scan.is_complex() else torch.float32)


def _read_stack(path: Path, given: str | None) -> Tensor:
    """The pictures in an array file, as (slices, channels, H, W)."""
    try:  # K-space is looked for last, so that a file with nothing better is refused as k-space.
        array = read_array(path, (*USUAL_NAMES["pictures"], *USUAL_NAMES["mri"]))
    except InputError as error:  # The advice to pick an array by name is no use for a folder.
        advice = f"Name the pictures one of {', '.join(USUAL_NAMES['pictures'])}."
        raise InputError(re.sub("Pick one.*", advice, str(error))) from error
    axes = name_axes(str(path), array.shape, PICTURE, given)
    stack = axes.arrange(array, PICTURE)
    # Slices last are MATLAB's habit, but no rule of its format. So the user must say which it is.
    may_be_last = path.suffix.lower() == ".mat" and len(stack) > stack.shape[-1] < stack.shape[-2]
    if min(stack.shape[-2:]) < _LEAST_SIDE or (may_be_last and not given):
        raise InputError(
            f"{path}: {axes}, as pictures of {stack.shape[-2]}×{stack.shape[-1]}. Say where its "
            "slices are, with --axes y,x,slice or --axes slice,y,x. Pictures need sides of at "
            f"least {_LEAST_SIDE}, and no channel for opacity."
        )
    return check_finite(str(path), stack.reshape(-1, *stack.shape[-3:]))


def _cut_tiles(picture: Tensor, generator: torch.Generator) -> Tensor:
    """Grey tiles (count, TILE, TILE) of a picture (channels, H, W), at several scales.

    Each tile mixes the colours with random weights. A small picture is mirrored to fill the tile.
    """
    if picture.is_complex():
        state = generator.get_state()  # The real and the imaginary part get the same random cuts.
        parts = picture.real, picture.imag
        real, imaginary = (_cut_tiles((1 + p) / 2, generator.set_state(state)) for p in parts)
        return torch.complex(2 * real - 1, 2 * imaginary - 1)
    tiles = []
    for scale in _SCALES:
        size = [max(round(scale * length), min(length, TILE // 2)) for length in picture.shape[-2:]]
        scaled = functional.interpolate(picture[None], size, mode="bicubic", antialias=True)[0]
        for _ in range(_TILES_PER_SCALE):
            rows, columns = (_mirrored_window(length, generator) for length in size)
            weights = torch.rand(len(scaled), 1, 1, generator=generator) ** 2 + 1e-3
            tiles.append((scaled[:, rows[:, None], columns] * weights / weights.sum()).sum(0))
    return torch.stack(tiles).clamp(0, 1)


def _mirrored_window(length: int, generator: torch.Generator) -> Tensor:
    """TILE consecutive indices from a random start, which are reflected at the axis's ends."""
    first = torch.randint(max(length - TILE, 0) + 1, (), generator=generator)
    index = (first + torch.arange(TILE)) % (2 * length)
    return torch.minimum(index, 2 * length - 1 - index)
