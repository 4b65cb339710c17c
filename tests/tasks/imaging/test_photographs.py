"""sRGB, clipping, shot noise and colour, on simulated photographs."""

import numpy as np
import pytest
import scipy.signal
import torch
from skimage import color, data

import unrolled_vamp as uvamp
from tests.tasks.imaging.instruments import phantom, psnr
from unrolled_vamp.tasks.imaging.noise_curve import found_weights
from unrolled_vamp.tasks.imaging.operators.exposure import Exposure, to_light, to_srgb

KERNEL = np.array([[1, 2, 0], [0, 4, 1], [0, 0, 4]]) / 12
EVERY_PIXEL = uvamp.Mask(torch.ones(64, 64))
SCENE = torch.tensor(phantom((64, 64)) + np.linspace(0, 0.3, 64)).float()


def test_the_srgb_curve_is_scikit_images():
    values = torch.linspace(0, 1, 50).double()
    luminance = color.rgb2xyz(values[:, None].expand(50, 3).numpy())[:, 1]
    np.testing.assert_allclose(to_light(values), luminance, atol=1e-6)
    torch.testing.assert_close(to_srgb(to_light(values)), values)


def test_the_tangent_is_the_derivative_and_ignores_pixels_that_are_clipped():
    x, change = torch.rand(2, 8, 7, generator=torch.Generator().manual_seed(0)).double()
    x[3, 3] = 3
    photo = to_srgb(torch.tensor(scipy.signal.convolve(to_light(x), KERNEL, "valid"))).clamp_max(1)
    camera = Exposure(KERNEL, photo, True, 1.0)
    tangent, offset = camera.tangent(x)
    exposed, derivative = torch.func.jvp(camera, (x,), (change,))
    assert (photo == 1).any()
    torch.testing.assert_close(exposed, photo)
    torch.testing.assert_close(tangent(x) + offset, photo)
    torch.testing.assert_close(tangent(change), derivative)


def test_shot_noise_is_found_and_even_noise_or_texture_is_left_alone():
    torch.manual_seed(0)
    counts, even = torch.poisson(30 * SCENE), SCENE + 0.05 * torch.randn(64, 64)
    textures = [torch.tensor(each[:64, :64]).float() for each in (data.grass(), data.gravel())]
    weights, noise = found_weights(torch.stack([counts, even, *textures]))
    assert (noise[0] / weights[0] / (30 * SCENE + 0.5)).median() == pytest.approx(1, abs=0.2)
    assert not noise[1:].any() and (weights[1:] == 1).all()


def test_a_plain_call_removes_shot_noise_as_well_as_anscombes_transform():
    torch.manual_seed(0)
    net, counts = uvamp.load("image"), torch.poisson(20 * SCENE)
    by_hand = (net(2 * (counts + 3 / 8).sqrt(), EVERY_PIXEL, 1.0) / 2) ** 2 - 1 / 8
    scores = [psnr(x.numpy() / 20, SCENE.numpy()) for x in (net(counts, EVERY_PIXEL), by_hand)]
    assert scores[0] > scores[1] - 1


def test_a_blank_bar_does_not_hide_the_noise():
    torch.manual_seed(0)
    y = SCENE + 0.05 * torch.randn(64, 64)
    y[:12] = 1
    problem = uvamp.load("image").make_problem(y, EVERY_PIXEL)
    assert problem.noise_is_known and problem.noise_variance == pytest.approx(0.05**2, rel=0.2)


def test_colour_gets_an_error_map():
    torch.manual_seed(0)
    x = torch.tensor(data.immunohistochemistry()[:128:4, :128:4]).movedim(-1, 0)[None] / 255
    net, operator = uvamp.load("image"), uvamp.ScrambledDCT((32, 32), 0.5)
    y = operator(x) + 0.02 * torch.randn(1, 3, operator.rows)
    result = net.assess_colour(y, operator)
    torch.testing.assert_close(result.estimate, net.colour(y, operator))
    assert result.verdict.shape == result.noise_variance.shape == (1,)
    assert ((result.estimate - x).abs() < 1.96 * result.variance.sqrt()).float().mean() > 0.85
    assert 0.4 < result.variance.mean() / (result.estimate - x).square().mean() < 2.5
