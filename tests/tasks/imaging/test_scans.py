"""Arrays in any layout give the same problems. No network runs here."""

import itertools

import numpy as np
import pytest
import torch

from tests.tasks.imaging.instruments import coils, kspace, phantom, sinogram
from unrolled_vamp import InputError
from unrolled_vamp.tasks.imaging.scans import camera, pieces
from unrolled_vamp.tasks.imaging.scans.ct import ct_scan, find_centre
from unrolled_vamp.tasks.imaging.scans.mri import mri_scan

SHAPE = (32, 24)
MAPS = coils(SHAPE)
SLICES = np.stack([phantom(SHAPE, seed) for seed in range(3)])
KSPACE = kspace(SLICES, MAPS)
DEGREES = np.arange(32) * 180 / 32
VIEWS = np.stack([sinogram(phantom(seed=seed), DEGREES) for seed in range(9)])


def same_problems(scan, other):
    assert scan[:4] == other[:4]
    for mine, theirs in zip(scan.pieces, other.pieces, strict=True):
        x = torch.ones(mine.operator.input_shape)
        torch.testing.assert_close((mine.y, mine.operator(x)), (theirs.y, theirs.operator(x)))


@pytest.mark.parametrize(
    "order", [o for o in itertools.permutations(range(4)) if o.index(2) < o.index(3)]
)
def test_coils_and_slices_may_lie_along_any_axes(order):
    scan = mri_scan(KSPACE.transpose(order), np.moveaxis(MAPS, 0, -1))
    same_problems(scan, mri_scan(KSPACE, MAPS))


def test_slices_that_are_alike_or_from_one_coil_are_not_taken_for_coils():
    for stack in (np.stack([KSPACE[0]] * 20, 1), np.stack([KSPACE[0]] * 20)):
        assert "20 slices of 32×24 from 4 coils" in mri_scan(stack).description
    assert "3 slices of 32×24 from 1 coil" in mri_scan(KSPACE[:, :1]).description
    assert "1 slice of 32×24 from 1 coil" in mri_scan(KSPACE[0, 0]).description
    with pytest.warns(UserWarning, match="slices from one coil"):
        mri_scan(KSPACE[:, 0])


def test_the_first_of_barts_two_sets_of_maps_is_used():
    scan, sets = KSPACE[0].transpose(1, 2, 0)[None], np.stack([MAPS, 0 * MAPS], -1)
    same_problems(mri_scan(scan, sets.transpose(1, 2, 0, 3)[None]), mri_scan(KSPACE[0], MAPS))


def test_real_pairs_are_complex_and_empty_slices_are_left_out():
    same_problems(mri_scan(np.stack([KSPACE.real, KSPACE.imag], -1)), mri_scan(KSPACE))
    scan = mri_scan(KSPACE * np.array([1, 0, 1])[:, None, None, None])
    assert [piece.place for piece in scan.pieces] == [(0,), (2,)]


def without(rows):
    return KSPACE[0] * ~np.isin(np.arange(32), rows)[:, None]


VOLUME = phantom((16, 16))[:, :, None] * np.hanning(16)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ((np.fft.ifftshift(KSPACE[0], (1, 2)), MAPS), "energy in the corners"),
        ((kspace(np.fft.fftshift(SLICES[0]), np.fft.fftshift(MAPS, (1, 2))),), "shift is missing"),
        ((without(range(1, 32, 2)),), "fully sampled centre"),
        ((without(range(10, 22)), MAPS), "centre of k-space was not sampled"),
        ((KSPACE, MAPS.conj()), "unexplained"),
        ((KSPACE, MAPS[:3]), "maps have shape 3×32×24"),
        ((abs(KSPACE),), "real numbers"),
        ((np.where(KSPACE[1, 2, 4, 5] == KSPACE, np.nan, KSPACE),), r"first at \[1, 2, 4, 5\]"),
        ((np.fft.fftshift(np.fft.fftn(VOLUME)),), "three axes are frequencies"),
        ((KSPACE[0, 0, 0],), "needs two axes"),
    ],
)
def test_kspace_that_would_give_a_wrong_picture_is_refused(arrays, cause):
    with pytest.raises(InputError, match=cause):
        mri_scan(*arrays)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_sinograms_axes_are_found_though_two_are_as_long(order):
    same_problems(ct_scan(VIEWS.transpose(order), np.deg2rad(DEGREES)), ct_scan(VIEWS, DEGREES))


@pytest.mark.parametrize("centre", [32, 29.5, 37.3])
@pytest.mark.parametrize("degrees", [np.arange(0, 180, 3.0), np.arange(355, 0, -10.0)])
@pytest.mark.parametrize("is_cut", [False, True])
def test_the_axis_of_rotation_is_found(centre, degrees, is_cut):
    x = phantom((64, 64)) if is_cut else np.pad(phantom((44, 44)), 10)
    views, cut = sinogram(x, degrees, centre) + 0.1, 14 * is_cut
    found = find_centre(views[:, cut : 64 - cut], degrees) + cut
    assert found == pytest.approx(centre, abs=0 if centre == 32 else 0.3)


@pytest.mark.parametrize(
    ("views", "angles", "cause"),
    [
        (VIEWS[0], DEGREES[1:], "an axis for the 31 angles"),
        (VIEWS[0], VIEWS[0], "one row or one column"),
        (1000 * np.exp(-VIEWS[0] / 10), DEGREES, "intensities"),
        (VIEWS[0] * 1j, DEGREES, "must be real"),
    ],
)
def test_a_sinogram_that_would_give_a_wrong_picture_is_refused(views, angles, cause):
    with pytest.raises(InputError, match=cause):
        ct_scan(views, angles)


@pytest.mark.parametrize("kernel", [np.ones((1, 1)), np.ones((4, 5)) / 20])
def test_tiles_and_colours_are_put_back_in_place(kernel, monkeypatch):
    monkeypatch.setattr(camera, "TILE", 1)
    photo = np.random.default_rng(0).random((90, 170, 3))
    scan, result = camera.blurred_scan(photo, kernel), np.zeros((3, 90, 170))
    for place, y, blur, finish in scan.pieces:
        x = torch.zeros(3, *blur.input_shape)
        blur.crop(x)[:] = y
        estimate, variance = finish(x, torch.ones_like(x))
        result[place] += estimate.numpy()
        torch.testing.assert_close(variance, torch.ones_like(variance))
    assert scan.length >= 6
    np.testing.assert_allclose(result, np.moveaxis(photo, -1, 0), atol=1e-6)


def test_patterns_in_any_layout_and_a_swapped_shape():
    patterns, x = np.random.default_rng(0).integers(2, size=(900, 48, 36)) * 1.0, phantom((48, 36))
    flat = patterns.reshape(900, -1)
    with pytest.raises(InputError, match="--shape 48x36"):
        camera.patterns_scan(flat @ x.ravel(), flat, (36, 48))
    patterns, flat, y = patterns[:50], flat[:50], flat[:50] @ x.ravel()
    for given in (patterns, np.moveaxis(patterns, 0, -1), flat.T):
        same_problems(*(camera.patterns_scan(y[:, None], p, x.shape) for p in (given, flat)))


def test_tiles_cover_a_picture_once():
    covered = np.zeros((100, 67))
    for tile in pieces.tiles(covered.shape, 40, multiple=11):
        covered[tile] += 1
        assert all(span.start % 11 == 0 and span.stop - span.start < 51 for span in tile)
    assert (covered == 1).all()
