import numpy as np
import pytest
from PIL import Image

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
    (tmp_path / "text.png").write_text("hello")
    for name, cause in {
        "cut.png": "truncated",
        "text.png": "not a picture",
        "stack.tif": "frames",
    }.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read_picture(tmp_path / name)
    monkeypatch.setattr(pictures, "MAX_PIXELS", 34)
    with pytest.raises(InputError, match="limit is 34"):
        read_picture(tmp_path / "whole.png")


def test_a_folder_lists_its_pictures_only(tmp_path):
    with pytest.raises(InputError, match="holds no pictures"):
        list_pictures(tmp_path)
    (tmp_path / "more").mkdir()
    for name in ("b.JPG", "more/a.png", "._b.JPG", "notes.txt"):
        (tmp_path / name).touch()
    assert list_pictures(tmp_path) == [tmp_path / "b.JPG", tmp_path / "more/a.png"]
