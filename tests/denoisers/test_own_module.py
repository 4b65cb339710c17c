"""A user's module as the denoiser: its variances, its noise level, and pictures."""

import pytest
import torch
from torch import nn

import unrolled_vamp as uvamp
from tests.problems import SPARSE

PICTURE = uvamp.Groups(2)


def normal(*shape, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), **options)


def posterior(r, variance):
    return SPARSE.posterior(uvamp.Message(r, variance))


def box_filter():
    module = nn.Conv2d(1, 1, 3, padding=1, padding_mode="replicate", bias=False)
    nn.init.constant_(module.weight, 1 / 9)
    return module.requires_grad_(False)


def test_a_modules_variances_give_the_divergence_in_one_call():
    calls = []

    def counted(r, variance):
        calls.append(1)
        return posterior(r, variance)

    message, own = (
        uvamp.Message(normal(3, 50), torch.full((3, 1), 0.2)),
        uvamp.ModuleDenoiser(counted),
    )
    torch.testing.assert_close(own(message), SPARSE(message))
    assert len(calls) == 1
    torch.testing.assert_close(own.posterior(message), SPARSE.posterior(message))
    with pytest.raises(uvamp.InputError, match=r"a mean and a variance.*\(3, 1\)"):
        uvamp.ModuleDenoiser(lambda r, variance: (r, variance))(message)


def test_a_module_of_one_noise_level_serves_any_other():
    own = uvamp.ModuleDenoiser(nn.Softshrink(0.15), deviation=0.1)
    r, t = normal(2, 50), torch.tensor([[0.01], [1.0]])
    expected = r.sign() * (r.abs() - 1.5 * t.sqrt()).relu()
    torch.testing.assert_close(own.denoise(uvamp.Message(r, t)), expected)
    both = own.denoise(uvamp.Message(r * (1 - 1j), 2 * t))
    torch.testing.assert_close(both, expected * (1 - 1j))
    halve = uvamp.ModuleDenoiser(lambda r: (r / 2, torch.full_like(r, 0.005)), deviation=0.1)
    torch.testing.assert_close(halve.posterior(uvamp.Message(r, t)).variance, t.expand(2, 50) / 2)


@pytest.mark.parametrize("white", [1, 255])
def test_a_module_that_clips_denoises_pictures_in_any_units(white):
    module = nn.Sequential(box_filter(), nn.Hardtanh(0, white))
    own = uvamp.ModuleDenoiser(module, deviation=0.1 * white)
    x = torch.linspace(-3000, 5000, 24).expand(2, 16, 24)
    noisy = uvamp.Message(x + 10 * normal(2, 16, 24), torch.full((2, 1, 1), 100.0), PICTURE)
    assert (own.denoise(noisy) - x)[..., 4:-4].square().mean() < 30


@pytest.mark.parametrize("module", [posterior, lambda r, variance: posterior(r, variance).mean])
def test_reconstruct_finds_the_noise_under_a_module(module):
    A, x = uvamp.IIDGaussian(100, 200).sample().float(), SPARSE.sample((12, 200), generator=1)
    result = uvamp.reconstruct(A, x @ A.T + 0.03 * normal(12, 100), prior=module)
    assert float(result.noise_variance.mean()) == pytest.approx(0.03**2, rel=0.25)
    error = float((result.estimate - x).square().mean())
    assert float(result.variance.mean()) == pytest.approx(error, rel=0.4)


def test_the_shipped_network_takes_another_denoiser():
    shipped = uvamp.load("image")
    x = torch.linspace(0, 1, 32).expand(2, 24, 32)
    blur = uvamp.Blur(torch.ones(3, 3) / 9, (22, 30))
    y = blur(x) + 0.05 * normal(2, 22, 30)
    torch.testing.assert_close(shipped.with_denoiser(shipped.denoiser)(y, blur), shipped(y, blur))
    shapes, module = set(), box_filter()
    module.register_forward_hook(lambda _, __, output: shapes.add(output.shape[-2:]))
    result = uvamp.reconstruct(blur, y, prior=module)
    assert shapes == {(24, 32), (32, 24)}
    assert float(result.noise_variance.mean()) == pytest.approx(0.05**2, rel=0.3)
    assert (result.estimate - x).square().mean() < 0.05**2
