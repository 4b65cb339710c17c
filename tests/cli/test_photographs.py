"""`reconstruct` on photographs as cameras store them."""

import json

import numpy as np
import pytest
import scipy.signal
from PIL import Image

import unrolled_vamp as uvamp
from tests.tasks.imaging.instruments import phantom, psnr
from unrolled_vamp.io.pictures import compression_noise

SCENE = 0.1 + phantom((46, 46), seed=2)
SCENE[8:14, 5:30], SCENE[20:40, 34:37] = 0.95, 0.03
X = SCENE[3:-3, 3:-3]
KERNEL = np.zeros((7, 7))
KERNEL[3, :6], KERNEL[3:, 5] = np.linspace(3, 1, 6), 1
KERNEL /= KERNEL.sum()
NOISE = 0.003 * np.random.default_rng(0).normal(size=X.shape)


def blurred(scene):
    return scipy.signal.convolve(scene, KERNEL, "valid")


@pytest.fixture
def deblur(command_line):
    def deblur(options, kernel=KERNEL, out="x.npy"):
        np.save("kernel.npy", kernel)
        line = f"reconstruct {options} --operator blur --kernel kernel.npy --out {out}"
        code, printed, error = command_line(line)
        assert code == 0, error
        return np.load(out), printed + error

    return deblur


def test_blurred_light_is_found_and_deblurred_as_light(deblur):
    light = blurred(((SCENE + 0.055) / 1.055) ** 2.4)
    uvamp.write_picture("y.png", 1.055 * light ** (1 / 2.4) - 0.055 + NOISE)
    found, printed = deblur("y.png")
    plain, _ = deblur("y.png --encoding linear", out="plain.npy")
    assert "linear light" in printed and "Warning" not in printed
    assert psnr(found, X) > max(33, psnr(plain, X) + 6)


def test_a_clipped_lamp_in_blurred_values(deblur):
    scene = SCENE.copy()
    scene[28:31, 15:18] = 8
    uvamp.write_picture("y.png", (blurred(scene) + NOISE).clip(0, 1))
    x, printed = deblur("y.png")
    assert "blurred the values" in printed and psnr(x, scene[3:-3, 3:-3].clip(0, 1)) > 28


def test_a_missing_pixel_does_not_hide_the_clipping(deblur):
    scene = SCENE.copy()
    scene[28:31, 15:18] = 8
    y = (blurred(scene) + NOISE).clip(0, 1)
    y[3, 30] = np.nan
    np.save("y.npy", y)
    x, printed = deblur("y.npy --convolve")
    assert "Missing measurements: 1." in printed and psnr(x, scene[3:-3, 3:-3].clip(0, 1)) > 28


def test_a_turned_kernel_is_refused_unless_it_is_to_be_correlated(command_line, deblur):
    np.savez("y.npz", photo=blurred(SCENE) + NOISE, kernel=np.flip(KERNEL))
    code, _, error = command_line("reconstruct y.npz --operator blur --out x.npy")
    assert code == 1 and "--correlate" in error
    assert psnr(deblur("y.npz --correlate", np.flip(KERNEL))[0], X) > 33


def test_a_jpegs_tables_set_a_floor_under_the_noise(deblur):
    steps = np.where(np.maximum(*np.indices((8, 8))) < 3, 12, 60)
    photo = Image.fromarray((255 * blurred(SCENE)).round().astype(np.uint8))
    photo.save("y.jpg", qtables=[steps.ravel().tolist()])
    photo.save("y.png")
    assert compression_noise("y.png") == 0
    assert compression_noise("y.jpg") == pytest.approx(2 * (12 / 255) ** 2 / 12)
    x, printed = deblur("y.jpg --encoding linear --json")
    assert json.loads(printed.splitlines()[0])["noise_variance"] > 3e-4
    assert psnr(x, X) > psnr(blurred(SCENE), X) + 5


def test_noise_alone_is_removed_unless_the_measurements_are_kept(command_line):
    x = np.stack([X, X**2, 1 - X])
    y = x + 0.05 * np.random.default_rng(0).normal(size=x.shape)
    np.save("y.npy", y)
    assert command_line("reconstruct y.npy --operator noise --out x.npy")[0] == 0
    assert command_line("reconstruct y.npy --operator noise --keep-measured --out k.npy")[0] == 0
    assert psnr(np.load("x.npy"), x) > psnr(y, x) + 6
    np.testing.assert_allclose(np.load("k.npy"), y, atol=1e-5)
