"""The samples in a picture file as they are stored: by tifffile for TIFF, else by Pillow."""

from typing import BinaryIO, NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM")
_FRAMES = "it holds several frames. Save the one you want as a file of its own."


class Samples(NamedTuple):
    """Colours of shape (H, W, 1 or 3), and what a viewer needs to show them.

    Attributes:
        black, white: The stored values that are shown as black and as white.
        opacity, opaque: The alpha channel, (H, W), and its value for a pixel that is opaque.
        premultiplied: Whether the colours are already multiplied by the opacity.
        orientation: The code, from 1 to 8, by which TIFF and Exif say how to turn the picture.
    """

    colours: np.ndarray
    black: float
    white: float
    opacity: np.ndarray | None = None
    opaque: float = 1
    premultiplied: bool = False
    orientation: int = 1


def read_samples(file: BinaryIO, max_pixels: int) -> Samples:
    """The one picture in a file. Its size is checked before it is decoded."""
    is_tiff = file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
    file.seek(0)
    return (is_tiff and _read_tiff(file, max_pixels)) or _read_with_pillow(file, max_pixels)


def _check_size(height: int, width: int, max_pixels: int) -> None:
    if not 0 < height * width <= max_pixels:
        raise ValueError(f"it is {height}×{width}; the limit is {max_pixels:,} pixels.")


def _read_with_pillow(file: BinaryIO, max_pixels: int) -> Samples:
    with Image.open(file, formats=FORMATS) as picture:
        _check_size(picture.height, picture.width, max_pixels)
        # MPO is a camera's JPEG, whose further frames are previews.
        if picture.format != "MPO" and getattr(picture, "is_animated", False):
            raise ValueError(_FRAMES)
        picture.load()
        orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
        transparent = picture.has_transparency_data
        if transparent and picture.format == "PNG":  # Pillow misses a transparent 16-bit colour.
            file.seek(0)
            values = imagecodecs.png_decode(file.read())
        elif picture.mode in ("1", "L", "F", "RGB") or picture.mode.startswith("I"):
            values = np.asarray(picture.convert("RGBA") if transparent else picture)
        else:
            values = np.asarray(picture.convert("RGBA" if transparent else "RGB"))
    values = np.atleast_3d(values)
    black, white = _levels(values, 1 if values.dtype == bool else 8 * values.itemsize)
    if values.shape[-1] in (1, 3):
        return Samples(values, black, white, orientation=orientation)
    return Samples(values[..., :-1], black, white, values[..., -1], white, False, orientation)


def _read_tiff(file: BinaryIO, max_pixels: int) -> Samples | None:
    """The picture, or None if Pillow must read it, as it must for CMYK and Lab colours."""
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        _check_size(page.imagelength, page.imagewidth, max_pixels)
        others = (other.aspage() for other in tiff.pages if other.index != page.index)
        is_stack = any(not (other.is_reduced or other.is_mask) for other in others)
        if is_stack or page.imagedepth > 1 or tiff.series[0].size > page.size:
            raise ValueError(_FRAMES)
        is_grey = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        if not is_grey and page.photometric not in (PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE):
            return None
        if page.compression in (COMPRESSION.OJPEG, COMPRESSION.THUNDERSCAN):
            return None
        channels = 3 if page.photometric == PHOTOMETRIC.RGB else 1
        extras = page.extrasamples or [EXTRASAMPLE.UNASSALPHA] * (page.samplesperpixel - channels)
        has_opacity = bool(extras) and extras[0] != EXTRASAMPLE.UNSPECIFIED
        if page.samplesperpixel > (6 if channels == 3 else 1 + has_opacity):
            raise ValueError(f"it holds {page.samplesperpixel} channels. Save one, or RGB.")
        ends = np.add(page.dataoffsets, page.databytecounts)
        if not len(ends) or ends.max() > tiff.filehandle.size:
            raise ValueError("it is truncated.")
        planes = page.asarray(squeeze=False)[:, 0]
        values = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
        colours, opacity = values[..., :channels], values[..., channels] if has_opacity else None
        bits = page.bitspersample if isinstance(page.bitspersample, int) else 8 * values.itemsize
        black, white = _levels(colours, bits)
        opaque = white
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            black, white = white, black
        elif page.photometric == PHOTOMETRIC.PALETTE:
            palette = np.asarray(page.colormap).T
            colours = palette[colours[..., 0].astype(np.uint16)]
            # Writers store an 8-bit palette as it is, times 256, or times 257.
            white = 255 if palette.max() < 256 else 65535 if (palette % 256).any() else 255 * 256
        premultiplied = has_opacity and extras[0] == EXTRASAMPLE.ASSOCALPHA
        orientation = page.tags.valueof("Orientation", 1)
    return Samples(colours, black, white, opacity, opaque, premultiplied, orientation)


def _levels(values: np.ndarray, bits: int) -> tuple[int, int]:
    """The values that are shown as black and as white."""
    if values.dtype.kind in "fc":
        if values.dtype.kind == "c" or not np.isfinite(values).all():
            raise ValueError("it holds complex, NaN or infinite values.")
        return 0, 1
    if bits > 16:  # No camera fills 32 bits: such files hold 16-bit counts.
        return 0, 65535
    if values.dtype.kind == "i":
        return -(2 ** (bits - 1)) if values.min() < 0 else 0, 2 ** (bits - 1) - 1
    return 0, 2**bits - 1
