"""Measurements that do not suit their operator are refused, and those that do are not."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import unrolled_vamp as uvamp
from unrolled_vamp.operators.transforms import patterns

NET = uvamp.ImageNetwork(None, uvamp.WaveletShrinkage(), depth=1)
KERNELS = {
    "Gaussian": patterns.gaussian_kernel(1.6),
    "narrow": patterns.gaussian_kernel(0.5),
    "box": torch.ones(5, 5) / 25,
    "level motion": patterns.motion_kernel(9),
    "motion": patterns.motion_kernel(9, 30),
    "none": torch.ones(1, 1),
}


@pytest.fixture(scope="module")
def x():
    return pytest.importorskip("skimage.data").camera()[60:188:2, 180:308:2] / 255


@pytest.mark.parametrize("name", KERNELS)
def test_a_circular_blur_is_taken_even_where_the_picture_jumps_at_its_borders(name, x):
    ramp = np.add.outer(np.arange(64), np.arange(64)) / 128
    for picture in (x, ramp, x + 5 * ramp):
        y = ndimage.convolve(picture, KERNELS[name], mode="wrap")
        NET.make_problem(y, uvamp.Convolution(KERNELS[name], x.shape))


@pytest.mark.parametrize("name", ["Gaussian", "box", "level motion", "motion"])
def test_a_blur_that_does_not_wrap_is_refused(name, x):
    y = ndimage.convolve(x, KERNELS[name], mode="reflect")
    y += 0.002 * np.random.default_rng(0).normal(size=y.shape)
    with pytest.raises(uvamp.InputError, match=r"circular.*Blur"):
        NET(y, uvamp.Convolution(KERNELS[name], x.shape))


def test_a_kernel_in_fft_order_is_refused(x):
    blur = uvamp.Convolution(torch.fft.ifftshift(KERNELS["Gaussian"]), x.shape)
    with pytest.raises(uvamp.InputError, match="fftshift"):
        NET(blur(x), blur)


def test_a_centred_spectrum_is_refused(x):
    mask = np.fft.fftshift(patterns.variable_density_mask(x.shape, 0.3))
    with pytest.raises(uvamp.InputError, match="ifftshift"):
        NET(mask * np.fft.fftshift(np.fft.fft2(x)), uvamp.MaskedFourier(mask))


def test_a_volume_with_a_short_last_axis_is_not_taken_for_colours():
    x = torch.ones(16, 16, 4)
    torch.testing.assert_close(NET(x, uvamp.Mask(x)), x, atol=0.01, rtol=0)
