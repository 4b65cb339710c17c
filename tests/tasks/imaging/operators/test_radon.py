"""Radon against scikit-image and a closed form."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import unrolled_vamp as uvamp
from tests.tasks.imaging.instruments import disc_means, disc_shadows, psnr
from unrolled_vamp.operators.conjugate_gradients import ridge_regression


@pytest.mark.parametrize("side", [64, 65])
def test_views_are_scikit_images(side):
    skimage = pytest.importorskip("skimage")
    x = skimage.transform.resize(skimage.data.shepp_logan_phantom(), (side, side), order=0)
    angles = np.linspace(0, 360, 25)
    expected = skimage.transform.radon(x, angles).T
    error = uvamp.Radon(x.shape, angles)(x).numpy() - expected
    assert np.linalg.norm(error) < 0.01 * np.linalg.norm(expected)


@given(st.integers(36, 45), st.integers(36, 45), st.floats(-400, 400), st.floats(0, 35))
def test_a_gaussian_casts_its_shadow_where_the_formula_says(height, width, angle, centre):
    rows, columns = np.ogrid[:height, :width]
    x = np.exp(-((rows - height // 2 - 2) ** 2 + (columns - width // 2 + 3) ** 2) / (2 * 9))
    place = -3 * np.cos(np.deg2rad(angle)) - 2 * np.sin(np.deg2rad(angle)) + centre
    variance = 9 + 1 / 6  # With a bilinear pixel's own, the shadow is nearly Gaussian.
    shadow = np.exp(-((columns - place) ** 2) / (2 * variance)) / np.sqrt(2 * np.pi * variance)
    y = uvamp.Radon((height, width), [angle], centre)(x)
    np.testing.assert_allclose(y, x.sum() * shadow, atol=0.005 * math.sqrt(2 * math.pi * 9))


@pytest.mark.parametrize("distance", [None, 150, 50])
def test_a_fan_or_a_narrow_detector_sees_the_exact_chords_of_discs(distance):
    angles = np.arange(-30, 400, 37.0)
    expected = disc_shadows(48, angles, distance or 1e9)[:, 10:41]
    scanner = uvamp.Radon(
        (48, 48), angles, 14, detectors=31, source_distance=distance, pixels="means"
    )
    error = scanner(disc_means(48)).numpy() - expected
    assert np.linalg.norm(error) < 0.006 * np.linalg.norm(expected)


def test_the_pixel_model_and_the_sign_are_the_operators_to_declare():
    angles, x, net = np.arange(0, 180, 6.0), disc_means(32), uvamp.load("image")
    y = disc_shadows(32, angles).astype(np.float32)
    plain = net(y, uvamp.Radon(x.shape, angles)).numpy()
    real = net(y, uvamp.Radon(x.shape, angles, pixels="means", nonnegative=True)).numpy()
    assert psnr(real, x) > psnr(plain, x) + 2
    assert plain.min() < real.min() == 0


def test_a_saved_scanner_keeps_its_geometry(tmp_path):
    options = {"detectors": 5, "source_distance": 20, "pixels": "means", "nonnegative": True}
    scanner, x = uvamp.Radon((6, 7), [0, 50, 200], **options), torch.arange(42.0).reshape(6, 7)
    uvamp.save(uvamp.VAMP(scanner, uvamp.Gaussian(), 0.1), tmp_path / "net.safetensors")
    loaded = uvamp.load(tmp_path / "net.safetensors").operator
    assert loaded.nonnegative
    assert torch.equal(loaded(x), scanner(x))


@pytest.mark.parametrize("distance", [None, 12])
def test_gradients_are_the_adjoints(distance):
    operator = uvamp.Radon((5, 6), [10, 70, 135], centre=2.3, source_distance=distance)
    for function, shape in ((operator, (5, 6)), (operator.adjoint, (3, 6))):
        x = torch.ones(2, *shape, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(function, x, fast_mode=True)


def test_the_preconditioner_saves_steps():
    operator, ridge = uvamp.Radon((48, 48), np.arange(60) * 3), torch.tensor([10.0])
    y = operator(torch.rand(48, 48, generator=torch.Generator().manual_seed(0)))

    def solve(steps, precondition):
        maps = operator.product, operator.adjoint_product
        return ridge_regression(*maps, y, ridge, steps, precondition=precondition)[0]

    exact = solve(100, None)
    plain, helped = (solve(10, each) - exact for each in (None, operator.preconditioner(ridge)))
    assert helped.norm() < 0.3 * plain.norm()


def test_a_real_sinogram_is_the_projection_of_its_slice(shared_data):
    data = np.load(shared_data / "tooth.npz")
    y = uvamp.Radon((192, 192), data["angles"])(data["reference"]).numpy()
    assert np.linalg.norm(y - data["sinogram"]) < 0.03 * np.linalg.norm(y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: uvamp.Radon((8, 8), np.linspace(0, np.pi, 30)), "radians"),
        (lambda: uvamp.Radon((8, 8), np.linspace(-np.pi, np.pi, 30)), "radians"),
        (lambda: uvamp.Radon((8, 8), [0, 90])(torch.ones(8, 9)), "must end in"),
        (lambda: uvamp.Radon((8, 8), [0, 90]).adjoint(torch.ones(8, 2)), "Swap its last two axes"),
        (lambda: uvamp.Radon((8, 8), [0, 90], centre=96), "centre must be at most 7"),
        (lambda: uvamp.Radon((64, 64), [0, 90], source_distance=30), "inside the picture"),
        (lambda: uvamp.Radon((8, 8), [0, 90], pixels="square"), '"bilinear" or "means"'),
        (lambda: uvamp.Radon((3, 8, 8), [0, 90]), "Slices are a batch"),
        (lambda: uvamp.Radon((4096, 4096), np.arange(9000)), "over the limit"),
    ],
)
def test_slips_are_named(call, message):
    with pytest.raises(uvamp.InputError, match=message):
        call()
