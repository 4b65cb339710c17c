import tracemalloc

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

from unrolled_vamp import InputError
from unrolled_vamp.io import pictures
from unrolled_vamp.io.pictures import list_pictures, read_picture, write_picture

RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)
GREY, COLOUR = RGB[..., 0], RGB.transpose(2, 0, 1) / 255
DEEP = GREY.astype(np.uint16) * 200 + 3


def palette(table):
    picture = Image.fromarray(GREY)
    picture.putpalette(table.tobytes())
    return picture


REVERSED = np.arange(255, -1, -1, dtype=np.uint8).repeat(3)
TABLE = np.random.default_rng(1).integers(0, 256, (256, 3), dtype=np.uint8)
OPAQUE = np.dstack([RGB, np.full_like(GREY, 255)])


@pytest.mark.parametrize(
    ("name", "picture", "expected"),
    [
        ("grey.PNG", Image.fromarray(GREY), GREY / 255),
        ("grey as rgb.bmp", Image.fromarray(GREY).convert("RGB"), GREY / 255),
        ("bits.png", Image.fromarray(GREY > 99), GREY > 99),
        ("grey palette.tif", palette(REVERSED), 1 - GREY / 255),
        ("palette.png", palette(TABLE), TABLE[GREY].transpose(2, 0, 1) / 255),
        ("16.png", Image.fromarray(DEEP), DEEP / 65535),
        ("16.tiff", Image.fromarray(DEEP.astype(">u2")), DEEP / 65535),
        ("16.pgm", Image.fromarray(DEEP), DEEP / 65535),
        ("float.tif", Image.fromarray(np.float32(GREY / 300)), GREY / 300),
        ("rgb.png", Image.fromarray(RGB), COLOUR),
        ("opaque.png", Image.fromarray(OPAQUE), COLOUR),
        ("alpha.png", Image.fromarray(np.dstack([0 * RGB, GREY])), 1 - GREY / 255),
    ],
)
def test_every_mode_gives_what_a_viewer_shows(tmp_path, name, picture, expected):
    picture.save(tmp_path / name)
    values = read_picture(tmp_path / name)
    assert values.shape == expected.shape
    np.testing.assert_allclose(values, expected, atol=1e-6)


def test_grey_is_the_luma_and_a_turned_camera_is_set_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(RGB).save(tmp_path / "a.png", exif=exif)
    expected = np.rot90(np.asarray(Image.fromarray(RGB).convert("L")), -1) / 255
    np.testing.assert_allclose(read_picture(tmp_path / "a.png", grey=True), expected, atol=0.003)


def test_writing_round_trips_and_never_overwrites(tmp_path):
    write_picture(tmp_path / "a.PNG", COLOUR)
    with pytest.raises((InputError, FileExistsError)):
        write_picture(tmp_path / "a.PNG", GREY / 255)
    np.testing.assert_allclose(read_picture(tmp_path / "a.PNG"), COLOUR, atol=1e-6)


def test_unreadable_files_are_named(tmp_path, monkeypatch):
    picture = Image.fromarray(RGB)
    picture.save(tmp_path / "whole.png")
    picture.save(tmp_path / "stack.tif", save_all=True, append_images=[picture])
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:80])
    picture.resize((70, 50)).save(tmp_path / "whole.tif")
    (tmp_path / "cut.tif").write_bytes((tmp_path / "whole.tif").read_bytes()[:-99])
    tifffile.imwrite(tmp_path / "bands.tif", RGB, photometric="minisblack", planarconfig="contig")
    tifffile.imwrite(tmp_path / "imagej.tif", np.stack([GREY, GREY]), imagej=True, truncate=True)
    (tmp_path / "text.png").write_text("hello")
    for name, cause in {
        "cut.png": "truncated",
        "text.png": "not a picture",
        "stack.tif": "frames",
        "imagej.tif": "frames",
        "cut.tif": "truncated",
        "bands.tif": "3 channels",
    }.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read_picture(tmp_path / name)
    monkeypatch.setattr(pictures, "MAX_PIXELS", 34)
    for name in ("whole.png", "whole.tif"):
        with pytest.raises(InputError, match="limit is 34"):
            read_picture(tmp_path / name)


def test_a_folder_lists_its_pictures_only(tmp_path):
    with pytest.raises(InputError, match="holds no pictures"):
        list_pictures(tmp_path)
    (tmp_path / "more").mkdir()
    for name in ("b.JPG", "more/a.png", "._b.JPG", "notes.txt"):
        (tmp_path / name).touch()
    assert list_pictures(tmp_path) == [tmp_path / "b.JPG", tmp_path / "more/a.png"]


SIGNED, ALPHA = GREY.astype(np.int16) * 128, RGB[..., 1] / 255
OVER_WHITE = GREY / 255 * ALPHA + 1 - ALPHA


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (DEEP >> 4, {"bitspersample": 12}, (DEEP >> 4) / 4095),
        (GREY >> 4, {"bitspersample": 4}, (GREY >> 4) / 15),
        (SIGNED, {}, SIGNED / 32767),
        ((GREY - 128.0).astype(np.int8), {}, GREY / 255),
        (DEEP.astype(np.int32), {}, DEEP / 65535),
        (DEEP, {"photometric": "miniswhite", "byteorder": ">"}, 1 - DEEP / 65535),
        (GREY > 99, {"photometric": "miniswhite"}, GREY <= 99),
        (GREY / 255, {"bigtiff": True}, GREY / 255),
        (np.float32(RGB / 255), {"photometric": "rgb", "compression": "lzw"}, COLOUR),
        (np.float16(GREY / 256), {"compression": "zlib", "predictor": True}, GREY / 256),
        (COLOUR, {"photometric": "rgb", "planarconfig": "separate"}, COLOUR),
        (RGB * np.uint16(257), {"tile": (16, 16), "compression": "zstd"}, COLOUR),
        (GREY, {"colormap": TABLE.T * np.uint16(257)}, TABLE[GREY].transpose(2, 0, 1) / 255),
        (RGB[..., :2], {"extrasamples": ["unassalpha"]}, OVER_WHITE),
        (np.dstack([GREY / 255 * ALPHA, ALPHA]), {"extrasamples": ["assocalpha"]}, OVER_WHITE),
        (np.dstack([RGB, GREY]), {"extrasamples": ["unspecified"]}, COLOUR),
    ],
)
def test_every_kind_of_tiff(tmp_path, values, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    np.testing.assert_allclose(read_picture(tmp_path / "a.tif"), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *(("1", name) for name in ("raw", "tiff_ccitt", "group3", "group4", "packbits")),
        *(("RGB", name) for name in ("tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg")),
        *((mode, "tiff_lzw") for mode in ("L", "P", "CMYK", "YCbCr")),
        *((mode, "jpeg") for mode in ("L", "CMYK", "YCbCr")),
    ],
)
def test_a_compressed_tiff_is_what_pillow_shows(tmp_path, mode, compression):
    picture = Image.fromarray(RGB).resize((45, 37)).convert(mode)
    picture.save(tmp_path / "a.tif", compression=compression)
    with Image.open(tmp_path / "a.tif") as shown:
        expected = np.asarray(shown.convert("RGB")).transpose(2, 0, 1) / 255
    assert abs(read_picture(tmp_path / "a.tif") - expected).max() < 1e-6


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("name", "mode"), [("a.tif", "RGB"), ("a.tif", "CMYK"), ("a.png", "RGBA")])
def test_every_orientation(tmp_path, orientation, name, mode):
    picture = Image.fromarray(RGB)
    picture.getexif()[0x0112] = orientation
    picture.convert(mode).save(tmp_path / name, exif=picture.getexif())
    expected = np.asarray(ImageOps.exif_transpose(picture)).transpose(2, 0, 1) / 255
    np.testing.assert_allclose(read_picture(tmp_path / name), expected, atol=1e-6)


def test_a_tiffs_thumbnail_is_no_second_frame(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(GREY)
        tiff.write(GREY[::2, ::2], subfiletype=1)
    np.testing.assert_allclose(read_picture(tmp_path / "a.tif"), GREY / 255, atol=1e-6)


def test_transparency_in_16_bits(tmp_path):
    Image.fromarray(DEEP).save(tmp_path / "key.png", transparency=int(DEEP[0, 0]))
    expected = np.where(DEEP[0, 0] == DEEP, 1, DEEP / 65535)
    np.testing.assert_allclose(read_picture(tmp_path / "key.png"), expected, atol=1e-6)
    (tmp_path / "alpha.png").write_bytes(imagecodecs.png_encode(np.dstack([0 * DEEP, DEEP])))
    np.testing.assert_allclose(read_picture(tmp_path / "alpha.png"), 1 - DEEP / 65535, atol=1e-6)


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_a_transparent_entry_of_a_palette(tmp_path, name):
    palette(REVERSED).save(tmp_path / name, transparency=int(GREY[0, 0]))
    expected = np.where(GREY[0, 0] == GREY, 1, 1 - GREY / 255)
    np.testing.assert_allclose(read_picture(tmp_path / name), expected, atol=1e-6)


def test_memory_stays_near_the_size_of_the_array(tmp_path):
    Image.fromarray(GREY).resize((600, 600)).save(tmp_path / "a.png")
    tracemalloc.start()
    try:
        size, peak = read_picture(tmp_path / "a.png").nbytes, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * size


@pytest.mark.parametrize(
    ("name", "picture", "mode", "levels"),
    [
        ("a.png", GREY, "L", GREY),
        ("a.png", GREY.astype(int).tolist(), "L", GREY),
        ("a.png", np.uint8(GREY > 99), "L", 255 * (GREY > 99)),
        ("a.png", DEEP, "I;16", DEEP),
        ("a.bmp", GREY * np.uint16(257), "L", GREY),
        ("a.png", RGB / 255, "RGB", RGB),
        ("a.png", torch.tensor(COLOUR, requires_grad=True), "RGB", RGB),
        ("a.png", torch.ones(1, 2, 2, dtype=torch.bfloat16), "L", np.full((2, 2), 255)),
        ("a.png", 1j * GREY / 255, "L", GREY),
        ("a.png", [[-0.3, 0.2, 1.4]], "L", [[0, 51, 255]]),
        ("a.pbm", GREY > 99, "1", GREY > 99),
        ("a.pgm", GREY, "L", GREY),
        ("a.ppm", GREY, "RGB", np.dstack([GREY] * 3)),
    ],
)
def test_a_picture_is_written_with_its_own_levels(tmp_path, name, picture, mode, levels):
    write_picture(tmp_path / name, picture)
    with Image.open(tmp_path / name) as written:
        assert written.mode == mode
        np.testing.assert_array_equal(np.asarray(written), levels)


@pytest.mark.parametrize(
    ("name", "picture", "cause"),
    [
        ("a.png", 1.0 * GREY, r"Scale it to \[0, 1\]"),
        ("a.png", GREY / 127 - 1, "runs from -"),
        ("a.png", np.pad([[200.0]], 50), "to 200"),
        ("a.png", SIGNED, "uint8"),
        ("a.png", OPAQUE, "shape"),
        ("a.pbm", GREY, "cannot hold a grey"),
        ("a.pgm", RGB, "cannot hold a colour"),
    ],
)
def test_what_would_be_written_wrongly_is_refused(tmp_path, name, picture, cause):
    with pytest.raises(InputError, match=cause):
        write_picture(tmp_path / name, picture)
    assert not list(tmp_path.iterdir())
