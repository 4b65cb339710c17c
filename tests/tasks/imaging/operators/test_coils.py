"""MultiCoil and its calibration, against NumPy, simulated coils, BART and a real scan."""

import math
import shutil
import subprocess

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import unrolled_vamp as uvamp
from tests.tasks.imaging.instruments import folded


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.complex128, generator=torch.Generator().manual_seed(seed))


def centred_fft(x):
    spectrum = np.fft.fft2(np.fft.ifftshift(x, (-2, -1)), norm="ortho")
    return torch.from_numpy(np.fft.fftshift(spectrum, (-2, -1)))


def scan(shape=(48, 41), coils=4):
    """A textured ellipse with a smooth phase, coils on a ring around it, and where it lies."""
    rows, columns = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in shape), indexing="ij")
    inside = (rows / 0.6) ** 2 + (columns / 0.5) ** 2 < 1
    x = inside * (1 + 0.4 * (9 * rows).sin() * (7 * columns).cos()) * torch.exp(2j * rows)
    places = 1.4 * torch.exp(2j * math.pi * torch.arange(coils) / coils)
    maps = 1 / (torch.complex(columns, rows) - places[:, None, None]).to(torch.complex128)
    return x, maps / maps.abs().square().sum(0).sqrt(), inside


def lines(shape, centre):
    mask = torch.arange(shape[0]) % 3 == 0
    mask[shape[0] // 2 - centre // 2 :][:centre] = True
    return mask[:, None]


def agreement(maps, others):
    return (maps.conj() * torch.as_tensor(others)).sum(-3).abs()


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 3))
def test_products_equal_numpys_at_any_size(height, width, coils):
    maps, x = normal(coils, height, width), normal(2, height, width, seed=1)
    mask = x[0].real >= x[0].real.median()
    operator, y = uvamp.MultiCoil(maps.numpy(), mask.numpy()), normal(2, *maps.shape, seed=2)
    torch.testing.assert_close(operator(x), mask * centred_fft(maps * x[:, None]))
    torch.testing.assert_close(
        (operator(x).conj() * y).sum(), (x.conj() * operator.adjoint(y)).sum()
    )


def test_each_coil_sees_the_sum_over_the_sets():
    maps, x, y = normal(3, 2, 4, 6, 5), normal(3, 2, 6, 5, seed=1), normal(3, 4, 6, 5, seed=2)
    operator = uvamp.MultiCoil(maps, lines((6, 5), 2), sets=2)
    seen = torch.einsum("bschw,bshw->bchw", maps, x)
    assert operator.batch_shape == (3,)
    torch.testing.assert_close(operator(x), lines((6, 5), 2) * centred_fft(seen))
    torch.testing.assert_close(
        (operator(x).conj() * y).sum(), (x.conj() * operator.adjoint(y)).sum()
    )
    with pytest.raises(uvamp.InputError, match=r"\(2, coils, H, W\)"):
        uvamp.MultiCoil(maps[0, 0], torch.ones(6, 5), sets=2)


def test_two_sets_explain_an_object_that_folds_over_and_one_does_not():
    x, maps, _ = scan((80, 41), coils=6)
    pictures = torch.from_numpy(folded((maps * x).numpy(), 24))
    found = uvamp.coil_maps(centred_fft(pictures), sets=2)
    shares = (found.conj() * pictures).sum(1).abs().square().sum((1, 2)) / pictures.norm() ** 2
    assert shares[0] < 0.998 and shares.sum() > 0.9995
    assert agreement(found[0], found[1]).max() < 1e-6


def test_the_phase_of_an_echo_off_the_centre_is_folded_though_a_spike_is_larger():
    x, maps, _ = scan()
    x = x * torch.exp(2j * math.pi * 12 * torch.arange(41) / 41)
    kspace = centred_fft(maps * x)
    kspace[:, 2, 3] = 2 * kspace.abs().max()
    picture = (uvamp.fold_phase(kspace, maps).conj() * maps * x).sum(0)
    assert picture.imag.norm() < 0.1 * picture.real.norm()


def test_slices_are_a_batch_and_pixels_outside_their_maps_are_zero():
    x, maps, inside = scan((24, 21))
    maps = torch.stack([maps * inside, maps.flip(0) * inside.roll(2, 0)])
    masks = torch.stack([lines(x.shape, 4), lines(x.shape, 8)])
    operator, net = uvamp.MultiCoil(maps, masks), uvamp.ImageNetwork(None, uvamp.WaveletShrinkage())
    y = operator(x)
    estimates = net(y, operator, 1e-4)
    assert torch.equal(operator.support, torch.stack([inside, inside.roll(2, 0)]))
    assert estimates[operator.support].all() and not estimates[~operator.support].any()
    torch.testing.assert_close(
        operator.output_groups(y).mean(masks[:, None].double()), torch.ones(2, 1, 1, 1).double()
    )
    alone = net(y[1], uvamp.MultiCoil(maps[1], masks[1]), 1e-4)
    torch.testing.assert_close(estimates[1], alone, atol=1e-3, rtol=0)


def test_a_mask_may_be_shaped_as_kspace_is():
    maps, mask = normal(3, 6, 5), lines((6, 5), 2)
    for given_mask in (mask, mask.expand(3, 6, 5), mask[None]):
        operator = uvamp.MultiCoil(maps, given_mask)
        assert (operator.batch_shape, operator.rows) == ((), 3 * 3 * 5)


@pytest.mark.parametrize(
    ("maps", "mask", "message"),
    [
        (normal(6, 5, 3), torch.ones(6, 5), "coils lie along the last axis"),
        (normal(3, 6, 5), torch.ones(5, 6), "Transpose"),
        (normal(3, 6, 5), torch.ones(5), r"\(H, 1\) or \(1, W\)"),
        (normal(3, 6, 5), normal(3, 6, 5).real > 0, "do not share"),
        (normal(2, 3, 6, 5), torch.ones(4, 6, 5), "for each slice"),
        (normal(6, 5), torch.ones(6, 5), "single coil"),
        (torch.zeros(3, 6, 5), torch.ones(6, 5), "all zero"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(maps, mask, message):
    with pytest.raises(uvamp.InputError, match=message):
        uvamp.MultiCoil(maps, mask)


@pytest.mark.parametrize(("centre", "least"), [(24, 0.999), (12, 0.99)])
def test_espirit_finds_simulated_maps_and_a_real_picture(centre, least):
    x, maps, inside = scan()
    kspace = centred_fft(maps * x) + 1e-3 * normal(*maps.shape)
    found = uvamp.coil_maps(lines(x.shape, centre) * kspace)
    assert agreement(found, maps)[inside].min() > least
    picture = (found.conj() * maps * x).sum(0)
    assert picture.imag.norm() < 0.15 * picture.real.norm()
    assert centre < 24 or not found[:, 0, 0].any()


def test_maps_ignore_units_and_other_slices():
    x, maps, inside = scan()
    kspace = centred_fft(maps * x).to(torch.complex64)
    both = uvamp.coil_maps(torch.stack([1e-9 * kspace, kspace.flip(0)]).numpy())
    alone = uvamp.coil_maps(kspace)
    torch.testing.assert_close(both[0, :, inside], alone[:, inside], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda k: k * lines(k.shape[1:], 2), "fully sampled centre"),
        (lambda k: k * (torch.arange(41) % 2), "fully sampled centre"),
        (lambda k: torch.fft.ifftshift(k, (1, 2)), "fftshift"),
        (lambda k: k.movedim(0, -1), "coils lie along the last axis"),
        (lambda k: 0 * k, "all zero"),
    ],
)
def test_kspace_without_a_centre_is_refused(spoil, message):
    x, maps, _ = scan()
    with pytest.raises(uvamp.InputError, match=message):
        uvamp.coil_maps(spoil(centred_fft(maps * x)))


def test_without_a_centre_no_phase_is_folded():
    x, maps, _ = scan()
    assert torch.equal(uvamp.fold_phase(centred_fft(maps * x) * (torch.arange(41) % 2), maps), maps)


def whitening(kspace, maps):
    """The matrix that mixed the coils."""
    mixed = uvamp.whiten_coils(kspace, maps).kspace
    return torch.linalg.lstsq(kspace.flatten(1).T, mixed.flatten(1).T).solution.T


def test_whitening_evens_the_noise_and_keeps_the_model():
    x, maps, _ = scan((128, 128))
    colour = torch.diag(torch.tensor([0.1, 0.2, 0.3, 0.5])) + 0.02 * normal(4, 4)
    noise = (colour @ normal(4, 128 * 128, seed=1)).reshape(maps.shape)
    kspace = centred_fft(maps * x) + noise
    mixing = whitening(kspace, maps)
    assert torch.linalg.cond(mixing @ colour) < 0.5 * torch.linalg.cond(colour)
    _, new_maps, gain = uvamp.whiten_coils(kspace, maps)
    torch.testing.assert_close(new_maps * gain, torch.tensordot(mixing, maps, 1))
    torch.testing.assert_close(new_maps.abs().square().sum(0), torch.ones_like(gain))


@pytest.mark.parametrize("deviation", [0, 0.003, 0.03, 0.3])
def test_whitening_changes_nothing_if_the_noise_is_equal(deviation):
    x, maps, _ = scan((128, 128))
    kspace = (centred_fft(maps * x) + deviation * normal(*maps.shape)) * lines(x.shape, 24)
    torch.testing.assert_close(uvamp.whiten_coils(kspace, maps)[:2], (kspace, maps))


@pytest.mark.parametrize("place", [(3, 5), (12, 30)])
def test_a_spike_is_not_taken_for_the_coils_noise(place):
    x, maps, _ = scan((128, 128))
    kspace = centred_fft(maps * x) + 0.03 * normal(*maps.shape)
    kspace[:, *place] += 10 * normal(4)
    torch.testing.assert_close(uvamp.whiten_coils(kspace, maps).kspace, kspace)


def test_a_dead_coil_does_no_harm():
    x, maps, inside = scan()
    alive = torch.tensor([1, 1, 1, 0])[:, None, None]
    kspace = alive * (centred_fft(maps * x) + 0.01 * normal(*maps.shape))
    whitened = uvamp.whiten_coils(kspace, uvamp.coil_maps(kspace))
    picture = uvamp.MultiCoil(whitened.maps, torch.ones(x.shape)).adjoint(whitened.kspace)
    wanted = (alive * maps * x).abs().square().sum(0).sqrt()
    assert ((picture / whitened.gain).abs() - wanted)[inside].abs().mean() < 0.02


def test_a_real_scans_maps_are_those_that_came_with_it(shared_data):
    data = np.load(shared_data / "mri" / "brain-8coil.npz")
    brain = np.abs(data["reference"]) > 0.05 * np.abs(data["reference"]).max()
    found = uvamp.coil_maps(data["kspace"] * data["lines4"])
    assert agreement(found, data["maps"])[brain].min() > 0.99


@pytest.mark.skipif(not shutil.which("bart"), reason="BART is not installed")
def test_the_transform_and_the_maps_are_barts(tmp_path):
    def bart(command, coils):
        (tmp_path / "in.hdr").write_text("# Dimensions\n48 41 1 4\n")
        coils.mT.numpy().astype(np.complex64).tofile(tmp_path / "in.cfl")
        subprocess.run(["bart", *command.split(), "in", "out"], cwd=tmp_path, check=True)
        return torch.from_numpy(np.fromfile(tmp_path / "out.cfl", np.complex64)).view(4, 41, 48).mT

    x, maps, inside = scan()
    kspace = uvamp.MultiCoil(maps, torch.ones(x.shape))(x.to(torch.complex64))
    torch.testing.assert_close(kspace, bart("fft -u 3", maps * x))
    assert agreement(uvamp.coil_maps(kspace), bart("ecalib -m1", kspace))[inside].min() > 0.99
