"""The pictures and scans in a folder."""

from pathlib import Path

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays import read_array
from unrolled_vamp.io.pictures import SUFFIXES, list_pictures, read_picture

_ARRAYS = (".npy", ".npz", ".mat", ".pt", ".cfl", ".h5", ".hdf5")
_LEAST_SIDE = 16


def list_sources(folder: Path) -> list[Path]:
    """The picture and array files in and below a folder."""
    return list_pictures(folder, (*SUFFIXES, *_ARRAYS))


def read_planes(path: Path) -> Tensor:
    """(slices, channels, H, W), in [0, 1] or of modulus at most 1. An array's slices are scaled."""
    if path.suffix.lower() in SUFFIXES:
        picture = torch.from_numpy(read_picture(path))
        if picture.min() < 0 or picture.max() > 1:
            raise InputError(f"{path} holds values outside 0 to 1. Rescale it.")
        return picture.reshape(1, -1, *picture.shape[-2:])
    scan = check_finite(str(path), read_array(path)).squeeze()
    if scan.ndim < 2 or min(scan.shape[-2:]) < _LEAST_SIDE:
        raise InputError(
            f"{path} has shape {tuple(scan.shape)}, but it must end in a picture's (H, W), each at "
            f"least {_LEAST_SIDE}. Put slices and channels first."
        )
    scan = scan.reshape(-1, 1, *scan.shape[-2:])
    if not scan.is_complex():
        scan = scan - scan.amin((-2, -1), keepdim=True)
    peaks = scan.abs().amax((-2, -1), keepdim=True)
    if not peaks.any():
        raise InputError(f"{path} is blank. Remove it.")
    scan = (scan / peaks)[peaks.flatten() > 0]
    # In k-space nearly all of the energy is in a few samples.
    if scan.is_complex() and scan.abs().square().mean() < 20 / scan[0].numel():
        raise InputError(f"{path} looks like k-space. Train on the pictures, fully sampled.")
    return scan.to(torch.complex64 if scan.is_complex() else torch.float32)
