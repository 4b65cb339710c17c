import numpy as np
import pytest
import pywt
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.denoisers.probed import ProbedDenoiser
from unrolled_vamp.operators.groups import Blocks
from unrolled_vamp.tasks.imaging.rotated import Rotated


def noisy(*shape, dtype=torch.float64, axes=2):
    value = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)
    return uvamp.Message(value, value.real.new_full((1,) * axes, 0.2), uvamp.Groups(axes))


def test_shrinkage_equals_pywavelets_undecimated_garrote():
    message = noisy(16, 24)
    coarse, *levels = pywt.swt2(message.value.numpy(), "db2", 2, trim_approx=True)
    shrunk = [
        tuple(pywt.threshold(band, 2 * 0.2**0.5, "garrote") for band in level) for level in levels
    ]
    estimate = uvamp.WaveletShrinkage("db2", levels=2, threshold=2)(message).value
    np.testing.assert_allclose(estimate, pywt.iswt2([coarse, *shrunk], "db2"), atol=1e-10)


@pytest.mark.parametrize("shape", [(9, 10), (37,)])
def test_shrinkage_reports_the_mean_of_its_jacobians_diagonal(shape):
    message, denoiser = noisy(*shape, axes=len(shape)), uvamp.WaveletShrinkage()
    jacobian = torch.func.jacrev(lambda r: denoiser(message._replace(value=r)).value)(message.value)
    expected = jacobian.reshape(message.value.numel(), -1).diag().mean()
    assert float(denoiser(message).divergence) == pytest.approx(float(expected))


@pytest.fixture
def unet():
    torch.manual_seed(0)
    denoiser = (
        uvamp.UNetDenoiser([4, 4], [1, 1], variance_output=True).double().requires_grad_(False)
    )
    torch.nn.init.normal_(denoiser.tail.weight)
    return denoiser


def test_unet_ignores_units_and_other_pictures(unet):
    r, variance, groups = message = noisy(2, 3, 5, 11)
    estimate = unet.denoise(message)
    assert (estimate - r).abs().mean() > 0.01
    moved = unet.denoise(uvamp.Message(255 * r + 7, 255**2 * variance, groups))
    torch.testing.assert_close(moved, 255 * estimate + 7)
    torch.testing.assert_close(unet.denoise(message._replace(value=r[1, 2])), estimate[1, 2])


def test_unet_gives_each_complex_part_half_the_variance(unet):
    r, variance, groups = message = noisy(8, 8, dtype=torch.complex128)
    alone = unet.denoise(uvamp.Message(r.imag, variance / 2, groups))
    torch.testing.assert_close(unet.denoise(message).imag, alone)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_unets_variance_scales_with_the_picture_and_gives_the_divergence(unet, dtype):
    r, variance, groups = message = noisy(2, 5, 11, dtype=dtype)
    mean, spread = unet.posterior(message)
    assert spread.std() > 0.01 * spread.mean() > 0
    scaled = unet.posterior(uvamp.Message(1e-9 * (r + 7), 1e-18 * variance, groups))
    torch.testing.assert_close(1e18 * scaled.variance, spread)
    torch.testing.assert_close(tuple(unet(message)), (mean, groups.mean(spread / variance)))
    torch.testing.assert_close(unet.denoise(message), mean)


@pytest.mark.parametrize("index", [0, 3])
def test_the_divergence_of_each_block_costs_no_second_pass(unet, index):
    passes, blocks = [], Blocks((4, 3), (5, 11))
    unet.head.register_forward_hook(lambda *_: passes.append(1))
    r = noisy(5, 11).value
    message, turned = uvamp.Message(r, blocks.mean(r.square()), blocks), Rotated(unet, index)
    value, divergence = turned(message)
    assert len(passes) == 1
    torch.testing.assert_close(value, turned.denoise(message))
    torch.testing.assert_close(blocks.mean(divergence), divergence)


def test_unet_refuses_vectors(unet):
    with pytest.raises(uvamp.InputError, match="Blockwise"):
        unet(noisy(3, 64, axes=1))


def test_strips_give_the_same_result(unet, monkeypatch):
    message = noisy(150, 9)
    whole = unet.denoise(message)
    monkeypatch.setattr("unrolled_vamp.tasks.imaging.unet._STRIP_ENTRIES", 1)
    torch.testing.assert_close(unet.denoise(message), whole)


@pytest.mark.parametrize("index", range(8))
def test_a_turned_denoiser_turns_back(index):
    class Weigh(ProbedDenoiser):
        def denoise(self, message):
            return message.value * message.variance

    message = noisy(5, 7)._replace(variance=torch.rand(5, 7, dtype=torch.float64))
    torch.testing.assert_close(Rotated(Weigh(), index)(message), Weigh()(message))
