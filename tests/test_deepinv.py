"""Against the real deepinv, which needs torchvision: run `make test-deepinv`."""

import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.deepinv import DeepinvDenoiser, Reconstructor, physics_operator
from unrolled_vamp.operators.transforms import patterns

dinv = pytest.importorskip("deepinv")

SHAPE = (48, 48)
KERNEL = patterns.gaussian_kernel(1.2)[None, None]
MASKS = torch.stack([patterns.variable_density_mask(SHAPE, 0.4, seed) for seed in (0, 1)]).float()


def pictures(channels=1):
    axis = torch.linspace(-1, 1, SHAPE[0])
    radius = torch.hypot(axis[:, None], axis)
    discs = torch.stack([0.2 + 0.6 * (radius < size) for size in (0.4, 0.7)])
    return discs[:, None] * torch.linspace(1, 0.5, channels)[:, None, None]


def psnr(estimate, x):
    return float(-10 * (estimate - x).square().mean().log10())


def noise():
    return dinv.physics.GaussianNoise(0.01)


PHYSICS = {
    "colour inpainting": (
        3,
        lambda: dinv.physics.Inpainting((3, *SHAPE), 0.5, noise_model=noise()),
    ),
    "FFT blur": (1, lambda: dinv.physics.BlurFFT((1, *SHAPE), KERNEL, noise_model=noise())),
    "valid blur": (1, lambda: dinv.physics.Blur(KERNEL, noise_model=noise())),
    "MRI, a mask each": (
        2,
        lambda: dinv.physics.MRI(torch.fft.fftshift(MASKS, (1, 2))[:, None], noise_model=noise()),
    ),
    "downsampling": (
        1,
        lambda: dinv.physics.Downsampling((1, *SHAPE), "bicubic", 2, noise_model=noise()),
    ),
    "compressed sensing": (1, lambda: dinv.physics.CompressedSensing(400, (1, *SHAPE))),
    "tomography": (1, lambda: dinv.physics.Tomography(20, SHAPE[0], normalize=True)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", ["FFT blur", "MRI, a mask each"])
def test_the_solve_equals_deepinvs_prox(name):
    channels, make = PHYSICS[name]
    physics, x = make(), pictures(channels)
    y, r = physics(x), torch.rand_like(x)
    operator = physics_operator(physics, y, tolerance=1e-5)  # By default it stops far sooner.
    message = uvamp.Message(r, torch.full((2, 1, 1, 1), 0.5), operator.groups)
    step = operator.solve(message, operator.prepare(y), torch.full((2, 1), 0.01)).step
    torch.testing.assert_close(r + step, physics.prox_l2(r, y, gamma=50.0), atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", PHYSICS)
def test_the_shipped_network_recovers_under_deepinvs_physics(name):
    channels, make = PHYSICS[name]
    physics, x = make(), pictures(channels)
    y = physics(x)
    estimate = Reconstructor(uvamp.load("image"))(y, physics)
    assert psnr(estimate, x) > max(psnr(physics.A_adjoint(y), x) + 2, 20)


TWO = torch.tensor([1.0, 2.0])
NOISES = {
    "GaussianNoise": {"sigma": 0.05 * TWO},
    "PoissonNoise": {"gain": 0.02 * TWO},
    "PoissonNoise, as counts": {"gain": 0.02, "normalize": False},
    "PoissonGaussianNoise": {"gain": 0.02 * TWO, "sigma": 0.05},
    "GammaNoise": {"l": 4.0},
    "UniformNoise": {"a": 0.1 * TWO},
    "LaplaceNoise": {"b": 0.05},
    "LogPoissonNoise": {"N0": 500.0, "mu": 2.0},
    "SaltPepperNoise": {"p": 0.05, "s": 0.15},
    "FisherTippettNoise": {"l": 3.0},
    "RicianNoise": {"sigma": 0.02},
}


@pytest.mark.parametrize("name", NOISES)
def test_the_network_is_told_the_noise_that_each_signal_has(name):
    model = getattr(dinv.physics, name.split(",")[0])(**NOISES[name])
    x = 0.1 + torch.rand(2, 1, 200, 200) * torch.tensor([0.9, 0.4])[:, None, None, None]
    physics = dinv.physics.Inpainting(x.shape[1:], 0.5, noise_model=model)
    seen = physics.mask.flatten() > 0
    y, _, variance = Reconstructor(lambda *told: told)(model(x) * physics.mask, physics)
    errors = (y - x).flatten(1)[:, seen]
    torch.testing.assert_close(variance, errors.square().mean(1), rtol=0.05, atol=0)
    assert (errors.mean(1).abs() < 0.1 * variance.sqrt()).all()
    assert not y.flatten(1)[:, ~seen].any()


def test_a_level_that_the_noise_model_does_not_fix_is_left_to_the_network():
    for model in (dinv.physics.UniformGaussianNoise(), noise() * dinv.physics.PoissonNoise()):
        physics = dinv.physics.Denoising(model)
        assert len(Reconstructor(lambda *told: told)(physics(pictures()), physics)) == 2


def test_deepinvs_denoiser_works_in_our_layers():
    x, operator = pictures()[:, 0], uvamp.ScrambledDCT(SHAPE, 0.4)
    denoiser = DeepinvDenoiser(dinv.models.MedianFilter(5))
    assert psnr(uvamp.ImageNetwork(operator, denoiser)(operator(x)), x) > 25


def test_deepinvs_denoiser_is_told_the_deviation():
    theirs, r = dinv.models.WaveletDenoiser, pictures()
    message = uvamp.Message(r, torch.tensor([0.01, 0.04]).reshape(2, 1, 1, 1), uvamp.Groups(3))
    expected = torch.cat([theirs()(r[:1], 0.1), theirs()(r[1:], 0.2)])
    torch.testing.assert_close(DeepinvDenoiser(theirs()).denoise(message), expected)


def test_our_network_trains_in_deepinvs_trainer_and_runs_in_its_test():
    model = Reconstructor(
        uvamp.ImageNetwork(None, uvamp.WaveletShrinkage(threshold=0.5), depth=2, learn=True)
    )
    physics = dinv.physics.Inpainting((1, *SHAPE), 0.5, noise_model=noise())
    loader = torch.utils.data.DataLoader(dinv.datasets.TensorDataset(x=pictures()), batch_size=2)
    common = {
        "physics": physics,
        "online_measurements": True,
        "verbose": False,
        "show_progress_bar": False,
    }
    before = dinv.test(model, loader, **common)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    dinv.Trainer(
        model, optimizer=optimizer, train_dataloader=loader, epochs=8, save_path=None, **common
    ).train()
    after = dinv.test(model, loader, **common)
    assert after["PSNR"] > before["PSNR"] + 0.3 > before["PSNR no learning"] + 10


def test_a_nonlinear_physics_is_refused():
    with pytest.raises(uvamp.InputError, match="LinearPhysics"):
        physics_operator(dinv.physics.Physics(torch.abs), pictures())
