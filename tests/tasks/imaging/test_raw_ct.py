"""CT scans with the flaws of real ones, against the exact shadows of discs."""

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from tests.tasks.imaging.instruments import DISCS, disc_means, disc_shadows, psnr
from unrolled_vamp.evaluation.outliers import is_suspect
from unrolled_vamp.io.conventions import Axes
from unrolled_vamp.tasks.imaging.scans.ct import ct_scan
from unrolled_vamp.tasks.imaging.scans.geometry import find_centre, find_fan
from unrolled_vamp.tasks.imaging.scans.pieces import recover
from unrolled_vamp.tasks.imaging.scans.rings import trust_in_means
from unrolled_vamp.tasks.imaging.scans.sinogram import prepare_views

HALF_TURN, TURN = np.arange(0, 180, 5.0), np.arange(0, 360, 8.0)
VIEWS = disc_shadows(48, HALF_TURN)


def noisy(views):
    return views + np.random.default_rng(0).normal(0, 0.05, views.shape)


def scan_of(views, degrees=HALF_TURN, names=("angle", "detector"), **options):
    return ct_scan(views, Axes(list(names), views.shape), degrees, **options)


def prepared(values, centre, white=None, dark=0):
    return prepare_views(values, white, np.array(dark), centre, np.ones(values.shape))


def picture(scan):
    (piece,) = scan.pieces
    x = uvamp.load("image")(piece.y, piece.operator, weights=piece.weights)
    return piece.finish(x, x)[0].numpy()


def test_faulty_detectors_and_missing_rays_are_found_and_the_air_is_subtracted():
    views = noisy(disc_shadows(96, HALF_TURN))
    spoiled = views + 3
    spoiled[:, 30], spoiled[18:, 70], spoiled[5, 40] = 0, 50, np.nan
    spoiled[:, 55:57] *= 1.1
    spoiled[:, 10:14] = np.nan  # This gap is too wide to be interpolated.
    integrals, weights, is_sound, _, air = prepared(spoiled, 48)
    assert np.flatnonzero(~is_sound.any(0)).tolist() == [10, 11, 12, 13, 30, 55, 56, 70]
    assert (~is_sound).sum() == 8 * len(views) + 1
    assert (weights == 0).sum() == 4 * len(views) + 1
    assert air == pytest.approx(3, abs=0.02)
    np.testing.assert_allclose(integrals[is_sound], views[is_sound], atol=0.02)


def test_beam_hardening_draws_no_arcs_at_dead_detectors():
    views = disc_shadows(48, HALF_TURN, discs=[*DISCS, (0.1, -0.1, 0.06, 3), (-0.1, 0, 0.06, 3)])
    views = noisy(views - 0.25 * views**2 / views.max())
    sound = picture(scan_of(views, centre=24))
    views[:, [12, 34]] = np.nan
    (piece,) = (scan := scan_of(views, centre=24)).pieces
    left_out = piece._replace(weights=piece.weights * torch.tensor(np.isfinite(views)))
    assert piece.interpolated == 2 * len(views)
    assert psnr(picture(scan), sound) > psnr(picture(scan._replace(pieces=[left_out])), sound) + 3


def test_spikes_in_counts_spread_neither_to_other_views_nor_to_the_weights():
    random = np.random.default_rng(3)
    counts = random.poisson(9000 * random.normal(1, 0.01, 48) * np.exp(-VIEWS / 8))
    counts[[3, 12, 20, 31], [20, 30, 14, 25]] = 60000
    scan = scan_of(counts, white=np.array(9000))
    result = recover(uvamp.load("image"), scan)
    assert scan.pieces[0].weights[3, 19] < 2 * scan.pieces[0].weights[3, 16]
    assert result.set_aside == 4 and psnr(8 * result.estimate, disc_means(48)) > 36


@pytest.mark.parametrize("degrees", [np.arange(20, 220, 5.0), TURN])
def test_a_fan_is_told_from_a_hardened_parallel_beam(degrees):
    parallel, fan = (disc_shadows(96, degrees, distance) for distance in (1e9, 200))
    assert find_fan(noisy(parallel - 0.002 * parallel**2), degrees, 48) is None
    assert find_fan(noisy(fan), degrees, 48) == pytest.approx(200, rel=0.25)
    assert not scan_of(noisy(fan), degrees, source_distance=200).verdict
    mistaken, turned = scan_of(noisy(fan), degrees), scan_of(fan, -degrees, source_distance=200)
    assert mistaken.verdict and "--source-distance." in mistaken.advice
    assert turned.verdict and "negate the angles" in turned.advice


def test_low_counts_are_not_taken_for_a_shadow_on_the_detectors_ends():
    for counts in np.random.default_rng(0).poisson(25 * np.exp(-VIEWS / 8), (8, *VIEWS.shape)):
        assert "past the detector's ends" not in scan_of(counts, white=np.array(25)).description


def test_a_missing_view_and_a_very_noisy_one_do_not_hide_the_axis():
    views, weights = noisy(disc_shadows(64, HALF_TURN))[:, 3:], np.ones((36, 61))
    views[5], views[20], weights[20] = np.nan, np.linspace(-40, 40, 61), 1e-6
    assert "at detector 29.0; a parallel beam" in scan_of(views, weights=weights).description


def test_weights_that_are_the_counts_of_a_dense_object_change_no_line_integral():
    (plain,), (weighted,) = (scan_of(VIEWS, weights=w).pieces for w in (None, np.exp(-VIEWS / 3)))
    torch.testing.assert_close(weighted.y, plain.y)


def test_the_air_is_also_subtracted_from_an_empty_slice():
    assert prepared(noisy(0 * VIEWS + 2), 24).air == pytest.approx(2, abs=0.02)
    assert not prepared(0 * VIEWS, 24).integrals.any()


def test_a_thin_tube_and_a_wire_about_the_axis_are_no_faults():
    discs = [(0, 0, 0.4, 1), (0, 0, 0.385, -1), (0, 0, 0.01, 3)]
    views = noisy(disc_shadows(96, HALF_TURN, discs=discs))
    assert prepared(views, 48).is_sound.all()


def test_uneven_detectors_leave_no_rings():
    x, views = disc_means(64), noisy(disc_shadows(64, HALF_TURN))
    views += np.random.default_rng(1).normal(0, 0.01 * views.max(), 64)
    plain = uvamp.Radon(x.shape, HALF_TURN, pixels="means")
    ringed = uvamp.load("image")(views.astype(np.float32), plain).numpy()
    assert psnr(picture(scan_of(views)), x) > psnr(ringed, x) + 6


def test_spikes_are_not_taken_for_uneven_detectors():
    spikes = 10 * (np.random.default_rng(2).random(VIEWS.shape) < 0.02)
    assert trust_in_means(noisy(VIEWS) + spikes) > 0.5 * trust_in_means(noisy(VIEWS))


def test_a_slight_bend_in_a_real_scan_is_no_outlier_but_a_spike_is():
    scanner = uvamp.Radon((48, 48), HALF_TURN, pixels="means")
    x = torch.tensor(disc_means(48))
    y = torch.tensor(noisy(scanner(x).numpy()))
    y[:3] *= 1.04
    assert not is_suspect(scanner, y, torch.ones_like(y), x, None)
    y[9, 24] *= 1.3
    assert is_suspect(scanner, y, torch.ones_like(y), x, None)


@pytest.mark.parametrize("gain", [1, 0.003])
def test_low_counts_in_any_unit_give_unbiased_integrals_that_are_weighted_by_their_precision(gain):
    truth = np.tile(np.r_[np.zeros(8), np.linspace(0, 3, 8), np.full(32, 3.0)], (600, 1))
    counts = np.random.default_rng(0).poisson(80 * np.exp(-truth))
    integrals, weights, *_ = prepared(gain * counts + 7, 9, np.full(counts.shape, gain * 80 + 7), 7)
    assert (counts == 0).any()
    assert np.average(integrals[:, 20:], weights=weights[:, 20:]) == pytest.approx(3, abs=0.03)
    assert weights[:, :6].mean() / weights[:, 20:].mean() == pytest.approx(np.exp(3), rel=0.1)


@pytest.mark.parametrize("shape", [(), (48,), (2, 48), (5, 2, 48), (36, 2, 48)])
def test_a_white_field_has_the_counts_axes_or_fewer(shape):
    counts, names = np.stack([900 * np.exp(-VIEWS / 10)] * 2, 1), ("angle", "slice", "detector")
    scan = scan_of(counts + 50, names=names, white=np.full(shape, 950), dark=np.full(shape, 50))
    assert "air" not in scan.description
    for piece in scan.pieces:
        expected = piece.operator.whiten(piece.y.new_tensor(VIEWS / 10))
        np.testing.assert_allclose(piece.y, expected, atol=5e-3)
    with pytest.raises(uvamp.InputError, match="the white field has shape"):
        scan_of(counts, names=names, white=np.ones((*shape[:-1], 47)))


def test_the_inside_of_an_object_wider_than_the_detector_is_right_but_for_an_offset():
    scan = scan_of(noisy(disc_shadows(64, HALF_TURN))[:, 16:48])
    error = (picture(scan) - disc_means(64)[16:48, 16:48])[5:-5, 5:-5]
    assert "past the detector's ends" in scan.description
    assert error.std() < 0.025


def test_a_full_turn_with_an_offset_detector_shows_the_whole_object():
    x = picture(scan_of(noisy(disc_shadows(48, TURN))[:, 18:], TURN))
    assert psnr(x, disc_means(48)[1:-1, 1:-1]) > 34


@pytest.mark.parametrize("distance", [1e9, 400])
@pytest.mark.parametrize("part", [np.s_[70:], np.s_[:92]])
def test_an_axis_near_an_end_of_the_detector_is_found(distance, part):
    centre = find_centre(noisy(disc_shadows(160, TURN, distance))[:, part], TURN)
    assert centre == pytest.approx(80 - (part.start or 0), abs=0.5)


def test_only_a_sinogram_that_is_clearly_negative_may_give_a_negative_picture():
    signed = disc_shadows(48, HALF_TURN, discs=[(0.2, 0, 0.1, 1), (-0.1, 0.1, 0.15, -0.3)])
    for views, is_attenuation in ((VIEWS, True), (signed, False)):
        (whole,), (wedge,) = (scan_of(noisy(views[:n]), HALF_TURN[:n]).pieces for n in (36, 20))
        assert (whole.finish(*-torch.ones(2, 48, 48))[0] == (0 if is_attenuation else -1)).all()
        assert (whole.operator.nonnegative, wedge.operator.nonnegative) == (False, is_attenuation)
