"""Picture files as arrays in [0, 1]: (H, W) when grey, (3, H, W) in colour."""

from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays.binary import to_numpy
from unrolled_vamp.io.atomic import (
    PathLike,
    atomic_write,
    check_destination,
    check_unused,
    expand_home,
)
from unrolled_vamp.io.samples import FORMATS, Samples, read_samples

MAX_PIXELS = 2**26
SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".tif",
    ".tiff",
    ".bmp",
    ".gif",
    ".webp",
    ".pgm",
    ".ppm",
    ".pbm",
)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

Tones = Literal["black and white", "grey", "colour"]


def read_picture(path: PathLike, grey: bool = False) -> NDArray[np.float32]:
    """Read a picture as a viewer shows it: upright, palette applied, transparency over white.

    Integer samples are scaled to [0, 1] by their number of bits; floating-point ones are kept.
    Signed ones are black at 0 or, if any is negative, at the least value of their type.
    A picture whose three channels are equal is grey, and ``grey`` takes any other's luma.
    """
    with expand_home(path).open("rb") as file:
        try:
            values = _as_shown(read_samples(file, MAX_PIXELS))
        except Image.UnidentifiedImageError:
            raise InputError(
                f"{path} is not a picture. Save it as one of {', '.join(FORMATS)}."
            ) from None
        except (MemoryError, Warning):
            raise
        except Exception as error:  # each decoder has its own many ways to report a damaged file
            raise InputError(f"{path} cannot be read as a picture: {error}") from error
    if len(values) == 1:
        return values[0]
    if (values[1:] == values[0]).all():
        return values[0].copy()
    return np.einsum("c,chw->hw", _LUMA, values) if grey else values


def _as_shown(samples: Samples) -> NDArray[np.float32]:
    """The channels, (1 or 3, H, W). Each step works in place, since a picture may be large."""
    colours = _upright(samples.colours, samples.orientation).transpose(2, 0, 1)
    values = np.array(colours, np.float32, order="C")
    values -= samples.black
    values /= samples.white - samples.black
    if samples.opacity is not None:
        opacity = np.array(_upright(samples.opacity, samples.orientation), np.float32)
        opacity /= samples.opaque
        if not samples.premultiplied:
            values *= opacity
        values += np.subtract(1, opacity, out=opacity)
    return values


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Undo one of the eight orientations of TIFF and Exif."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    return values[:, ::-1] if orientation in (2, 3, 6, 7) else values


def check_picture_path(
    path: PathLike, overwrite: bool = False, tones: Tones = "black and white"
) -> Path:
    """The path, if a picture of these tones can be written there. Call it before long work."""
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path} does not name a picture. End it in one of {', '.join(SUFFIXES)}.")
    if (suffix, tones) in ((".pbm", "grey"), (".pbm", "colour"), (".pgm", "colour")):
        raise InputError(f"{path} cannot hold a {tones} picture. End its name in .ppm or .png.")
    return check_destination(path) if overwrite else check_unused(path)


def write_picture(path: PathLike, picture: ArrayLike, overwrite: bool = False) -> None:
    """Write a picture of shape (H, W), (3, H, W) or (H, W, 3); a complex one by its magnitude.

    Floats run from 0 to 1, and an overshoot is cut. Integers are levels up to 255, or up to 65535
    in uint16, unless they are only 0 and 1. The file has 8 bits, or 16 for grey uint16 if it can.
    """
    values = _channels_last(to_numpy(picture))
    suffix = Path(path).suffix.lower()
    is_deep = values.dtype.name == "uint16" and values.ndim == 2
    depth = np.uint16 if is_deep and suffix in (".png", ".tif", ".tiff", ".pgm") else np.uint8
    white = np.iinfo(depth).max
    levels = _in_unit_range(values, path)
    levels = np.round(np.multiply(levels, white, out=levels), out=levels).astype(depth)
    is_binary = ((levels == 0) | (levels == white)).all()
    tones: Tones = "colour" if levels.ndim == 3 else "black and white" if is_binary else "grey"
    check_picture_path(path, overwrite, tones)
    image = Image.fromarray(levels > 0 if suffix == ".pbm" else levels)
    image = image.convert("RGB") if suffix == ".ppm" else image
    with atomic_write(path, overwrite=overwrite) as temporary:
        image.save(temporary, Image.registered_extensions()[suffix])


def _channels_last(values: np.ndarray) -> np.ndarray:
    shape = values.shape
    if values.ndim == 3 and shape[0] in (1, 3):
        values = values.transpose(1, 2, 0)
    if values.ndim < 2 or values.shape[2:] not in ((), (1,), (3,)) or not values.size:
        raise InputError(
            f"A picture has shape (H, W), (3, H, W) or (H, W, 3), but this one has {shape}."
        )
    return values[..., 0] if values.shape[2:] == (1,) else values


def _in_unit_range(values: np.ndarray, path: PathLike) -> np.ndarray:
    values = np.abs(values) if np.iscomplexobj(values) else values
    if not np.isfinite(values).all():
        raise InputError(f"The picture for {path} holds NaN or infinite values.")
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind == "f":
        # A few stray values are an estimate's overshoot. Many, or large ones, are other units.
        stray = values[(values < -0.5) | (values > 1.5)]
        white, fits = 1, not stray.size or _energy(stray) <= 0.1 * _energy(values)
    else:
        white = 1 if high <= 1 else 65535 if values.dtype.name == "uint16" else 255
        fits = low >= 0 and high <= white
    if not fits:
        raise InputError(
            f"The picture for {path} runs from {low:g} to {high:g}. Scale it to [0, 1], or give "
            "its levels from 0 to 255 as uint8."
        )
    scaled = np.divide(values, white, dtype=np.float32)
    return scaled.clip(0, 1, out=scaled)


def _energy(values: np.ndarray) -> float:
    return float(np.square(values, dtype=np.float64).sum())


def list_pictures(folder: PathLike, suffixes: tuple[str, ...] = SUFFIXES) -> list[Path]:
    """The picture files in and below a folder, by name, without hidden ones."""
    folder = expand_home(folder)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the folder that holds the pictures.")
    paths = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in suffixes
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not paths:
        raise InputError(
            f"{folder} holds no pictures: no file there ends in {', '.join(suffixes)}."
        )
    return paths
