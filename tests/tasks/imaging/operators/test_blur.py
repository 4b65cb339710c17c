"""Blur against SciPy."""

import numpy as np
import pytest
import scipy.signal
import torch
from hypothesis import given
from hypothesis import strategies as st

import unrolled_vamp as uvamp
from unrolled_vamp.operators.transforms import patterns


@given(st.integers(3, 6), st.integers(3, 6), st.integers(1, 9), st.integers(1, 3))
def test_it_is_scipys_valid_convolution(rows, columns, height, step):
    generator = np.random.default_rng(0)
    kernel = 1 + generator.random((rows, columns))
    operator = uvamp.Blur(kernel, (height, 5), step)
    x = generator.random(operator.input_shape)
    expected = scipy.signal.convolve2d(x, kernel, "valid")[::step, ::step]
    np.testing.assert_allclose(operator(x), expected)
    assert operator.crop(x).shape == (step * height, step * 5)


@given(st.integers(1, 6), st.integers(1, 2))
def test_a_kernels_centre_falls_on_the_crop(side, step):
    kernel = torch.zeros(side, side)
    kernel[side // 2, side // 2] = 1
    operator = uvamp.Blur(kernel, (4, 5), step)
    x = torch.rand(operator.input_shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(operator(x), operator.crop(x)[::step, ::step])


@pytest.mark.parametrize("step", [2, 3, 4])
def test_a_box_averages_the_crops_blocks(step):
    operator = uvamp.Blur(torch.ones(step, step) / step**2, (4, 5), step)
    x = torch.rand(1, *operator.input_shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(operator(x), torch.nn.functional.avg_pool2d(operator.crop(x), step))


@pytest.mark.parametrize("kernel", [patterns.gaussian_kernel(0.5), patterns.motion_kernel(15, 0)])
def test_a_kernel_in_fft_order_is_refused(kernel):
    with pytest.raises(uvamp.InputError, match="centre must be in the middle"):
        uvamp.Blur(torch.fft.ifftshift(kernel), (32, 32))


def test_kernels_that_reach_their_edges_are_taken():
    radius = torch.hypot(torch.arange(-7.0, 8)[:, None], torch.arange(-7.0, 8))
    for kernel in (torch.eye(15), (radius - 7).abs() < 0.7, torch.ones(15, 15)):
        assert uvamp.Blur(kernel, (8, 8)).input_shape == (22, 22)


def test_a_photographs_edges_are_sharpened_too():
    picture = torch.from_numpy(pytest.importorskip("skimage").data.camera()[80:152, 180:252] / 255)
    kernel, net = patterns.motion_kernel(8, 30), uvamp.load("image")
    operator = uvamp.Blur(kernel, (64, 64))
    x = operator.crop(picture)
    y = operator(picture.float()) + 0.005 * torch.randn(
        64, 64, generator=torch.Generator().manual_seed(0)
    )
    error = (operator.crop(net(y, operator, 0.005**2)) - x).square().mean()
    assert error < 0.3 * (y - x).square().mean()
