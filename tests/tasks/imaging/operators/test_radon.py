"""Radon against scikit-image and a closed form."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import unrolled_vamp as uvamp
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


def test_gradients_are_the_adjoints():
    operator = uvamp.Radon((5, 6), [10, 70, 135], centre=2.3)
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
        (lambda: uvamp.Radon((3, 8, 8), [0, 90]), "Slices are a batch"),
        (lambda: uvamp.Radon((4096, 4096), np.arange(9000)), "over the limit"),
    ],
)
def test_slips_are_named(call, message):
    with pytest.raises(uvamp.InputError, match=message):
        call()
