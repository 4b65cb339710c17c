"""Picture files as arrays in [0, 1]: (H, W) when grey, (3, H, W) in colour."""

import contextlib
from pathlib import Path
from typing import Any, Literal, cast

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
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # The weights of ITU-R BT.601.

Tones = Literal["black and white", "grey", "colour"]


def read_picture(
    path: PathLike, grey: bool = False, *, keep_zero: bool = False
) -> NDArray[np.float32]:
    """Read a picture as a viewer shows it: upright, palette applied, transparency over white.

    The result is shaped (H, W) if the three channels are equal, and (3, H, W) otherwise. Integer
    samples are scaled to [0, 1] by their number of bits, and floating-point ones are kept.

    Args:
        grey: Return the luma of a colour picture, shaped (H, W).
        keep_zero: For measurements that are stored as signed integers. A viewer shows a picture
            with negative samples from the least value of its type. With this, 0 stays 0, and the
            result may be negative. Integers of 32 bits or more may then have any value.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_picture(Path(folder, "ramp.png"), [[0, 51, 255]])
    ...     read_picture(Path(folder, "ramp.png"))
    array([[0. , 0.2, 1. ]], dtype=float32)
    """
    with expand_home(path).open("rb") as file:
        try:
            values = _as_shown(read_samples(file, MAX_PIXELS), keep_zero)
        except Image.UnidentifiedImageError:
            raise InputError(
                f"{path} is not a picture. Save it as one of {', '.join(FORMATS)}."
            ) from None
        except (MemoryError, Warning):
            raise
        except Exception as error:  # Each decoder has many exceptions for a damaged file.
            raise InputError(f"{path} cannot be read as a picture: {error}") from error
    if (values[1:] == values[0]).all():
        return values[0] if len(values) == 1 else values[0].copy()  # The copy frees two channels.
    return np.einsum("c,chw->hw", _LUMA, values) if grey else values


def _as_shown(samples: Samples, keep_zero: bool) -> NDArray[np.float32]:
    """The channels, (1 or 3, H, W). Each step works in place, since a picture may be large."""
    colours = _upright(samples.colours, samples.orientation).transpose(2, 0, 1)
    is_wide = colours.dtype.kind in "iu" and colours.itemsize > 2
    if is_wide and not keep_zero and (colours.min() < 0 or colours.max() > 65535):
        raise ValueError(
            "its integers lie outside 0 to 65535. Save it with 8 or 16 bits, or as floats."
        )
    values = np.array(colours, np.float32, order="C")
    black, white = (max(end, 0) if keep_zero else end for end in (samples.black, samples.white))
    values -= black
    values /= white - black
    if samples.opacity is not None:
        opacity = np.array(_upright(samples.opacity, samples.orientation), np.float32)
        opacity /= samples.opaque
        if not samples.premultiplied:
            values *= opacity
        values += np.subtract(1, opacity, out=opacity)
    return values


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Undo one of the eight orientations of TIFF and Exif, which are numbered from 1."""
    down, across = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return (values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values)[::down, ::across]


def compression_noise(path: PathLike) -> float:
    """The variance of a JPEG file's error in brightness, where white is 1. Other files give 0.

    Rounding to a step Δ adds Δ²/12. A blur leaves mostly the lowest frequencies, so their steps
    count. In simulations, deblurring did best with twice that variance, as the error is not white.
    """
    with (
        contextlib.suppress(Image.UnidentifiedImageError),
        Image.open(expand_home(path), formats=["JPEG"]) as picture,
    ):
        table = next(iter(cast(Any, picture).quantization.values()))
        return float(np.mean((np.reshape(table, (8, 8))[:3, :3] / 255) ** 2) / 6)
    return 0.0


def is_picture(path: PathLike) -> bool:
    """Whether the name ends as a picture file's does."""
    return str(path).lower().endswith(SUFFIXES)


def check_picture_path(
    path: PathLike, overwrite: bool = False, tones: Tones = "black and white"
) -> Path:
    """The path, if a picture of these tones can be written there. Call it before long work."""
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise InputError(f"{path} does not name a picture. End it in one of {', '.join(SUFFIXES)}.")
    if (suffix, tones) in ((".pbm", "grey"), (".pbm", "colour"), (".pgm", "colour")):
        raise InputError(f"{path} cannot hold a {tones} picture. End its name in .ppm or .png.")
    return check_destination(path) if overwrite else check_unused(path)


def write_picture(path: PathLike, picture: ArrayLike, overwrite: bool = False) -> None:
    """Write a picture of shape (H, W), (3, H, W) or (H, W, 3); a complex one by its magnitude.

    Floats run from 0 to 1, and an overshoot is clipped. Integers are levels up to 255, or up to
    65535 in uint16, unless they are only 0 and 1. The file has 8 bits, except that grey uint16
    keeps 16 in the formats that can hold them. :func:`read_picture` has an example.
    """
    values, suffix = _channels_last(to_numpy(picture)), Path(path).suffix.lower()
    is_deep = values.dtype.name == "uint16" and values.ndim == 2
    depth = np.uint16 if is_deep and suffix in (".png", ".tif", ".tiff", ".pgm") else np.uint8
    levels, white = _in_unit_range(values, path), np.iinfo(depth).max
    levels = np.round(np.multiply(levels, white, out=levels), out=levels).astype(depth)
    is_binary = ((levels == 0) | (levels == white)).all()
    tones: Tones = "colour" if levels.ndim == 3 else "black and white" if is_binary else "grey"
    check_picture_path(path, overwrite, tones)
    image = Image.fromarray(levels > 0 if suffix == ".pbm" else levels)
    with atomic_write(path, overwrite=overwrite) as temporary:
        (image.convert("RGB") if suffix == ".ppm" else image).save(temporary)


def _channels_last(values: np.ndarray) -> np.ndarray:
    """The picture as (H, W) or (H, W, 3)."""
    moved = values.transpose(1, 2, 0) if values.ndim == 3 and len(values) in (1, 3) else values
    if moved.ndim < 2 or moved.shape[2:] not in ((), (1,), (3,)) or not moved.size:
        raise InputError(
            f"A picture has shape (H, W), (3, H, W) or (H, W, 3), but this one has {values.shape}."
        )
    return moved[..., 0] if moved.shape[2:] == (1,) else moved


def _in_unit_range(values: np.ndarray, path: PathLike) -> np.ndarray:
    """A float32 copy in [0, 1], or an error if the values seem to be in other units."""
    values = np.abs(values) if np.iscomplexobj(values) else values
    if not np.isfinite(values).all():
        raise InputError(f"The picture for {path} holds NaN or infinite values.")
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind == "f":
        # A few values far outside [0, 1] are an estimate's overshoot. If they hold over a tenth of
        # the energy, the picture is in other units.
        parts = values[(values < -0.5) | (values > 1.5)], values
        stray, whole = (np.square(part, dtype=np.float64).sum() for part in parts)
        white, fits = 1, stray <= 0.1 * whole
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
