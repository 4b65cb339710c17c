"""Training on pictures and scans."""

import h5py
import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.io.arrays import write_array
from unrolled_vamp.tasks.imaging.training.collages import TILE, Collages
from unrolled_vamp.tasks.imaging.training.folders import read_slices
from unrolled_vamp.tasks.imaging.training.losses import (
    PictureAdvice,
    PictureDenoising,
    PictureErrors,
)
from unrolled_vamp.tasks.imaging.training.pictures import PictureData
from unrolled_vamp.tasks.imaging.training.problems import RandomProblems
from unrolled_vamp.training import Stage, fit
from unrolled_vamp.training.data import Batch, Data


def test_phased_patches_are_signed_and_no_larger_than_the_picture():
    tiles = torch.rand(2, TILE, TILE, generator=torch.Generator().manual_seed(0))
    plain, phased = (Collages(tiles, 16, seed=0).draw(32, 0, share) for share in (0, 0.5))
    assert (phased.abs() <= plain).all() and phased.min() < -0.5
    assert 8 <= (phased == plain).flatten(1).all(1).sum() <= 24


def test_the_variance_output_learns_the_error():
    torch.manual_seed(0)
    net = uvamp.ImageNetwork(None, uvamp.UNetDenoiser([8], [1], True), depth=1, learn=True)
    loss, x = PictureDenoising(variance_weight=1), torch.zeros(4, 16, 16)
    optimizer = torch.optim.Adam(net.denoiser.variance_head.parameters(), 0.01)
    for _ in range(80):
        optimizer.zero_grad()
        loss(net, Batch(x, x), None).backward()
        optimizer.step()
    # The untrained U-Net changes nothing, so its error is t and its divergence 1.
    message = uvamp.Message(torch.randn(16, 16), torch.ones(1, 1), uvamp.Groups(2))
    assert 0.8 < net.denoiser(message).divergence < 1.2


@pytest.fixture
def scans(tmp_path):
    """Complex discs in arbitrary units: a stack of two, and a single slice."""
    rows, columns = np.mgrid[-16:16, -16:16]
    disc = 3e-4 * (np.hypot(rows, columns) < 12) * np.exp(0.1j * rows)
    np.save(tmp_path / "a.npy", disc)
    np.save(tmp_path / "b.npy", np.stack([disc, 2 * disc.T]))
    return tmp_path


@pytest.mark.parametrize("family", ["mri", "ct", "fourier", "blur"])
def test_complex_scans_keep_their_phase_under_each_instrument(family, scans):
    data = PictureData(folder=scans, size=32, operators={family: 1})
    net = uvamp.ImageNetwork(None, uvamp.WaveletShrinkage(), depth=1)
    x, y, operator, _ = data.draw(net, 8, torch.Generator().manual_seed(0))[:4]
    assert 0.9 < x.abs().max() < 1.3 and x.imag.abs().max() > 0.5
    misfit = operator.check_measurements(y - operator(x))
    assert misfit.norm() < 0.2 * y.norm() and net(y, operator).is_complex()


@pytest.mark.parametrize(
    ("array", "cause"),
    [(np.ones((32, 32, 4)), "--axes y,x,slice"), (np.fft.fft2(np.ones((32, 32))), "k-space")],
)
def test_arrays_that_are_no_pictures_are_named(array, cause, scans):
    np.save(scans / "c.npy", array)
    net = uvamp.ImageNetwork(None, uvamp.WaveletShrinkage(), depth=1)
    with pytest.raises(uvamp.InputError, match=rf"c\.npy.*{cause}"):
        PictureData(folder=scans, size=16).draw(net, 1, torch.Generator())


STACK = np.random.default_rng(0).random((20, 64, 48))
STACK[:, 0, :2] = 0, 1  # Each slice spans [0, 1] already, so its scaling changes nothing.
LAST = np.moveaxis(STACK, 0, -1)


@pytest.mark.parametrize(
    ("name", "array", "axes", "expected"),
    [
        ("a.cfl", LAST, None, STACK[:, None]),
        ("a.cfl", LAST.reshape(1, 64, 48, *[1] * 10, 20), None, STACK[:, None]),
        ("a.npy", STACK, None, STACK[:, None]),
        ("a.mat", LAST, "y,x,slice", STACK[:, None]),
        ("a.npy", LAST[..., :3], None, STACK[None, :3]),
    ],
)
def test_the_slices_of_a_file_are_where_its_format_or_the_user_says(
    name, array, axes, expected, tmp_path
):
    write_array(tmp_path / name, array)
    np.testing.assert_allclose(read_slices(tmp_path / name, axes), expected, atol=1e-6)


def test_a_matlab_stack_whose_slices_may_be_last_is_refused(tmp_path):
    write_array(tmp_path / "a.mat", LAST)
    with pytest.raises(uvamp.InputError, match="--axes y,x,slice"):
        read_slices(tmp_path / "a.mat")


def test_pictures_are_found_by_name_among_a_files_arrays(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["kspace"], file["reconstruction_rss"] = np.fft.fft2(STACK[:, None]), STACK
    np.testing.assert_allclose(read_slices(tmp_path / "a.h5")[:, 0], STACK, atol=1e-6)
    np.savez(tmp_path / "b.npz", kspace=np.fft.fft2(STACK), mask=np.ones(48))
    np.savez(tmp_path / "c.npz", first=STACK, second=STACK)
    for name, cause in {"b.npz": "like k-space", "c.npz": "Name the pictures one of"}.items():
        with pytest.raises(uvamp.InputError, match=cause):
            read_slices(tmp_path / name)


def test_the_advisers_learn_the_noise_and_the_error():
    torch.manual_seed(0)
    net = uvamp.ImageNetwork(
        None, uvamp.WaveletShrinkage(), depth=2, learn=True, learned_schedule=True
    )
    operator, x = uvamp.Mask(torch.ones(22, 22)), torch.linspace(0, 1, 22).expand(2, 22, 22)
    batch = Batch(x, x + 0.1 * torch.randn(x.shape), operator, torch.full((2,), 0.01))
    optimizer = torch.optim.Adam(net.parameters(), 0.003)
    for _ in range(40):
        optimizer.zero_grad()
        PictureAdvice()(net, batch, None).backward()
        optimizer.step()
    checked = uvamp.assess(net, batch.y, operator)
    assert 0.007 < checked.noise_variance.mean() < 0.013
    assert 0.7 < checked.variance.mean() / (checked.estimate - x).square().mean() < 1.4


def test_the_problems_include_what_scanners_and_cameras_leave_unmeasured():
    problems = RandomProblems(32, torch.Generator().manual_seed(0))
    masks = [problems.fourier().mask.value > 0 for _ in range(60)]
    masks += [mask.T for mask in masks]
    assert any(mask[::4].all() and not mask[5:28:2].any() for mask in masks)  # Regular lines.
    assert any(mask[10:16].sum() > 48 and not mask[16:23].any() for mask in masks)  # One half.
    assert any(getattr(problems.blur(), "stride", 1) == 4 for _ in range(60))
    scans = [problems.ct().angles for _ in range(12)]
    assert any(len(angles) > 8 and angles[-1] - angles[0] < 130 for angles in scans)


def test_uneven_batches_are_whitened(scans):
    data = PictureData(folder=scans, size=32, uneven=1, operators={"scrambled": 1})
    net = uvamp.ImageNetwork(None, uvamp.WaveletShrinkage(), depth=1)
    x, y, operator, variances = data.draw(net, 8, torch.Generator().manual_seed(0))[:4]
    gains = (operator(x[0]) / operator.unweighted(x[0])).abs()
    assert gains.quantile(0.9) > 1.3 * gains.quantile(0.2)
    noise = (y - operator(x))[:, gains > 0].abs().square().mean(1)
    torch.testing.assert_close(noise, variances, rtol=0.4, atol=1e-9)


class NoisyRamps(Data):
    def draw(self, network, count, generator):
        x = torch.linspace(0, 1, 22).expand(count, 22, 22)
        y = x + 0.1 * torch.randn(x.shape, generator=generator)
        return Batch(x, y, uvamp.Mask(torch.ones(22, 22)))


def test_the_error_map_is_fitted_to_runs_that_are_made_once():
    torch.manual_seed(0)
    net = uvamp.ImageNetwork(
        None, uvamp.WaveletShrinkage(), depth=2, learn=True, learned_schedule=True
    )
    data, sizes = NoisyRamps(validation_size=2), []
    x, y, operator = data.draw(net, 8, torch.Generator().manual_seed(1))[:3]

    def gap():
        checked = uvamp.assess(net, y, operator)
        return (checked.variance.mean() / (checked.estimate - x).square().mean()).log().abs()

    before = gap()
    hook = net.splitting_layers[0].register_forward_hook(
        lambda _, __, state: sizes.append(len(state.estimate))
    )
    loss = PictureErrors(runs=4)
    stage = Stage(steps=40, batch_size=3, loss=loss, only="error_map", learning_rate=0.01)
    fit(net, data, stage, progress=False)
    hook.remove()
    assert sizes.count(3) == 4
    assert gap() < 0.2 < before
