"""An array's axes come from their names, and its values can only refuse. No network runs here."""

import itertools

import numpy as np
import pytest
import torch

from tests.tasks.imaging.instruments import coils, kspace, phantom, sinogram
from unrolled_vamp import InputError
from unrolled_vamp.io.conventions import Axes
from unrolled_vamp.tasks.imaging.scans import camera, ct, mri, photograph, pieces
from unrolled_vamp.tasks.imaging.scans.geometry import find_centre

SHAPE = (32, 24)
MAPS = coils(SHAPE)
SLICES = np.stack([phantom(SHAPE, seed) for seed in range(3)])
KSPACE = kspace(SLICES, MAPS)
DEGREES = np.arange(32) * 180 / 32
VIEWS = np.stack([sinogram(phantom(seed=seed), DEGREES) for seed in range(9)])


def mri_scan(array, maps=None, names="slice,coil,y,x", are_given=False):
    return mri.mri_scan(array, Axes(names.split(",")[-array.ndim :], array.shape, are_given), maps)


def ct_scan(array, angles, names="slice,angle,detector"):
    return ct.ct_scan(array, Axes(names.split(",")[-array.ndim :], array.shape), angles)


def reordered(names, order):
    return ",".join(names.split(",")[axis] for axis in order)


def same_problems(scan, other):
    assert scan[:3] == other[:3]
    for mine, theirs in zip(scan.pieces, other.pieces, strict=True):
        x = torch.ones(mine.operator.input_shape)
        torch.testing.assert_close((mine.y, mine.operator(x)), (theirs.y, theirs.operator(x)))


@pytest.mark.parametrize(
    "order", [o for o in itertools.permutations(range(4)) if o.index(2) < o.index(3)]
)
def test_named_axes_may_lie_in_any_order_and_a_wrong_order_is_refused_with_the_right_one(order):
    array, names = KSPACE.transpose(order), reordered("slice,coil,y,x", order)
    same_problems(mri_scan(array, np.moveaxis(MAPS, 0, -1), names), mri_scan(KSPACE, MAPS))
    if order != (0, 1, 2, 3):
        with pytest.raises(InputError, match=f"lie as in --axes {names}"):
            mri_scan(array)


def test_slices_that_are_alike_or_from_one_coil_are_not_taken_for_coils():
    assert "20 slices of 32×24 from 4 coils" in mri_scan(np.stack([KSPACE[0]] * 20)).description
    assert "3 slices of 32×24 from 1 coil" in mri_scan(KSPACE[:, 0], None, "slice,y,x").description
    assert "1 slice of 32×24 from 1 coil" in mri_scan(KSPACE[0, 0]).description
    with pytest.raises(InputError, match="--axes slice,y,x"):
        mri_scan(KSPACE[:, 0])


def test_axes_that_the_user_names_are_kept_though_the_data_speak_against_them():
    with pytest.warns(UserWarning, match="--axes slice,y,x"):
        assert "from 3 coils" in mri_scan(KSPACE[:, 0], are_given=True).description


def test_a_second_set_of_maps_that_shows_nothing_is_dropped():
    scan, sets = KSPACE[0].transpose(1, 2, 0)[None], np.stack([MAPS, 0 * MAPS], -1)
    scan = mri_scan(scan, sets.transpose(1, 2, 0, 3)[None], "slice,y,x,coil")
    same_problems(scan, mri_scan(KSPACE[0], MAPS))


def test_empty_slices_are_left_out():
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
        ((kspace(SLICES[0] * 1j ** np.arange(32)[:, None], MAPS),), r"echo peaks at \[24, 12\]"),
        ((KSPACE, MAPS.conj()), "unexplained"),
        ((KSPACE, MAPS[:3]), "maps have shape 3×32×24"),
        ((np.fft.fftshift(np.fft.fftn(VOLUME)),), "three axes are frequencies"),
        ((np.fft.fftshift(np.fft.fftn(VOLUME[..., ::2])).T[:, None],), "a volume's"),
        ((np.fft.fftshift(np.fft.fft(np.fft.ifftshift(VIEWS[:2], -1)), -1),), "Radial spokes"),
        ((MAPS * SLICES[0],), "pictures need an FFT"),
    ],
)
def test_kspace_that_would_give_a_wrong_picture_is_refused(arrays, cause):
    with pytest.raises(InputError, match=cause):
        mri_scan(*arrays)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_sinogram_in_another_order_is_refused_though_two_axes_are_as_long(order):
    array, names = VIEWS.transpose(order), reordered("slice,angle,detector", order)
    same_problems(ct_scan(array, np.deg2rad(DEGREES), names), ct_scan(VIEWS, DEGREES))
    if order != (0, 1, 2):
        with pytest.raises(InputError, match=f"--axes {names}"):
            ct_scan(array, DEGREES)


@pytest.mark.parametrize("centre", [32, 29.5, 37.3])
@pytest.mark.parametrize("degrees", [np.arange(0, 180, 3.0), np.arange(355, 0, -10.0)])
@pytest.mark.parametrize("is_cut", [False, True])
def test_the_axis_of_rotation_is_found(centre, degrees, is_cut):
    x = phantom((64, 64)) if is_cut else np.pad(phantom((44, 44)), 10)
    views, cut = sinogram(x, degrees, centre) + 0.1 * is_cut, 14 * is_cut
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
def test_overlapping_tiles_are_put_back_in_place(kernel, monkeypatch):
    monkeypatch.setattr(photograph, "TILE", 1)
    photo = np.random.default_rng(0).random((90, 170, 3))
    scan = photograph.photo_scan(
        photo, Axes(["y", "x", "colour"], photo.shape), photograph.Camera(kernel)
    )
    result = np.zeros((3, 90, 170))
    for place, y, blur, finish, *_ in scan.pieces:
        x = torch.zeros(3, *blur.input_shape)
        blur.crop(x)[:] = y
        estimate, variance = finish(x, torch.ones_like(x))
        result[place] += estimate.numpy()
        torch.testing.assert_close(variance, torch.ones_like(variance))
    assert len(scan.pieces) >= 6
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
