"""Picture files as arrays in [0, 1]: (H, W) when grey, (3, H, W) in colour."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageOps

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.atomic import atomic_write, check_unused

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
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM")


def read_picture(path: str | Path, grey: bool = False) -> NDArray[np.float32]:
    """Read a picture as a viewer shows it: upright, palette applied, transparency over white.

    Integer samples are scaled to [0, 1] by their type's range; floating-point ones are kept.
    A picture whose three channels are equal is grey, and ``grey`` takes any other's luma.
    """
    with Path(path).open("rb") as file:
        try:
            with Image.open(file, formats=_FORMATS) as picture:
                values = _values(picture)
        except Image.UnidentifiedImageError:
            raise InputError(
                f"{path} is not a picture. Save it as one of {', '.join(_FORMATS)}."
            ) from None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"{path} cannot be read as a picture: {error}") from None
    if values.ndim == 3 and (values == values[0]).all():
        values = values[0]
    elif values.ndim == 3 and grey:
        values = np.tensordot([0.299, 0.587, 0.114], values, 1)
    return np.ascontiguousarray(values, dtype=np.float32)


def _values(picture: Image.Image) -> NDArray[np.floating]:
    if picture.width * picture.height > MAX_PIXELS:
        raise ValueError(
            f"it is {picture.height}×{picture.width}; the limit is {MAX_PIXELS:,} pixels."
        )
    if picture.format != "MPO" and getattr(
        picture, "is_animated", False
    ):  # MPO: a photo with previews
        raise ValueError("it holds several frames. Save the one you want as a file of its own.")
    picture = ImageOps.exif_transpose(picture)
    if picture.mode == "F":
        values = np.asarray(picture)
        if not np.isfinite(values).all():
            raise ValueError("it holds NaN or infinite values.")
        return values
    if picture.mode.startswith("I"):
        values = np.asarray(picture).astype(np.float32) / 65535
        if values.min() < 0 or values.max() > 1:
            raise ValueError(
                "its integers lie outside 0 to 65535. Save it with 8 or 16 bits, or as floats."
            )
        return values
    channels = np.asarray(picture.convert("RGBA")).transpose(2, 0, 1).astype(np.float32) / 255
    return channels[:3] * channels[3] + (1 - channels[3])


def check_picture_path(path: str | Path, overwrite: bool = False) -> Path:
    """The path, if a picture can be written there."""
    if Path(path).suffix.lower() not in SUFFIXES:
        raise InputError(f"{path} does not name a picture. End it in one of {', '.join(SUFFIXES)}.")
    return Path(path) if overwrite else check_unused(path)


def write_picture(path: str | Path, picture: ArrayLike, overwrite: bool = False) -> None:
    """Write (H, W) or (3, H, W) values in 8 bits, cut to [0, 1]; complex ones by magnitude."""
    values = np.asarray(picture)
    values = np.abs(values) if np.iscomplexobj(values) else values
    suffix = check_picture_path(path, overwrite).suffix.lower()
    if values.ndim < 2 or values.shape[:-2] not in ((), (3,)):
        raise InputError(
            f"A picture has shape (H, W) or (3, H, W), but this one has {values.shape}."
        )
    if not np.isfinite(values).all():
        raise InputError(f"The picture for {path} holds NaN or infinite values.")
    levels = np.round(values.clip(0, 1) * 255).astype(np.uint8)
    image = Image.fromarray(levels if levels.ndim == 2 else levels.transpose(1, 2, 0))
    with atomic_write(path, overwrite=overwrite) as temporary:
        image.save(temporary, Image.registered_extensions()[suffix])


def list_pictures(folder: str | Path) -> list[Path]:
    """The picture files in and below a folder, by name, without hidden ones."""
    folder = Path(folder)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the folder that holds the pictures.")
    paths = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not paths:
        raise InputError(
            f"{folder} holds no pictures: no file there ends in {', '.join(SUFFIXES)}."
        )
    return paths
