"""reconstruct takes weights and gaps, and finds outliers and uneven noise by itself."""

import numpy as np
import pytest
import torch
from scipy import fft

import unrolled_vamp as uvamp
from tests.problems import error_db
from unrolled_vamp.tasks.imaging.scans.pieces import Piece, Scan, recover

RNG = np.random.default_rng(0)
A = RNG.normal(size=(96, 160)) / 96**0.5
X = torch.tensor(RNG.normal(size=(12, 160)) * (RNG.random((12, 160)) < 0.08))
NOISE = 0.01 * RNG.normal(size=(12, 96))
Y = X.numpy() @ A.T + NOISE
RECOVER = uvamp.Reconstructor(A)
CLEAN = RECOVER(Y)


def loss_db(result, reference=CLEAN):
    return (error_db(result.estimate, X) - error_db(reference.estimate, X)).mean()


def test_clean_data_is_left_alone():
    assert (CLEAN.weights == 1).all() and CLEAN.weights.shape == Y.shape
    assert not CLEAN.set_aside.any() and not RECOVER(np.tile(Y[:2], (50, 1))).set_aside.any()


def test_shared_weights_equal_the_problem_whitened_by_hand():
    weights = np.linspace(0, 4, 96)
    gains = weights[1:] ** 0.5
    y = X.numpy() @ A.T + NOISE / weights.clip(0.01) ** 0.5
    expected = uvamp.reconstruct(gains[:, None] * A[1:], gains * y[:, 1:])
    result = RECOVER(y, weights=weights)
    for name in ("estimate", "variance", "noise_variance", "inclusion"):
        torch.testing.assert_close(getattr(result, name), getattr(expected, name))


@pytest.mark.parametrize("count", [2, 12], ids=["factorized for each", "as a likelihood"])
def test_each_signal_has_gaps_of_its_own(count):
    is_gap = np.random.default_rng(1).random((count, 96)) < 0.15
    result = RECOVER(np.where(is_gap, np.nan, Y[:count]))
    assert result.missing.tolist() == is_gap.sum(1).tolist() and result.reliable.all()
    for row in range(2):
        alone = uvamp.reconstruct(A[~is_gap[row]], Y[row, ~is_gap[row]])
        assert error_db(result.estimate[row], alone.estimate) < -45
        assert (result.inclusion[row] - alone.inclusion).abs().max() < 0.2


@pytest.mark.parametrize(
    "options", [{}, {"noise_variance": 1e-4}, {"prior": uvamp.BernoulliGaussian()}], ids=str
)
def test_outliers_are_set_aside_and_other_signals_keep_their_results(options):
    is_hit = np.random.default_rng(2).random(Y.shape) < 0.05
    is_hit[6:] = False
    result, clean = (uvamp.reconstruct(A, y, **options) for y in (Y + 2 * is_hit, Y))
    assert (result.weights == 0).numpy()[is_hit].all() and not result.missing.any()
    assert result.set_aside.sum() <= is_hit.sum() + 2 and "set aside" in str(result)
    assert loss_db(result, clean) < 1 and result.reliable.all()
    torch.testing.assert_close(result.estimate[6:], clean.estimate[6:])
    torch.testing.assert_close(result.inclusion[6:], clean.inclusion[6:])


def test_noisy_sensors_are_weighed_less():
    deviations = np.where(np.arange(96) % 3, 1, 30)
    y = X.numpy() @ A.T + deviations * NOISE
    result = RECOVER(y)
    assert result.weights[:, ::3].max() < 0.02 < result.weights[:, 1::3].median()
    assert loss_db(result, RECOVER(y, weights=1 / deviations**2)) < 1.5


def test_a_scan_sets_its_hot_pixels_aside():
    axis = torch.linspace(-1, 1, 28)
    scene = 0.2 + 0.4 * (axis[:, None].hypot(axis) < 0.6)
    camera = uvamp.Blur(torch.ones(5, 5) / 25, (24, 24))
    y = camera(scene) + 0.003 * torch.randn(24, 24, generator=torch.Generator().manual_seed(0))
    y[5, 7], y[15, 12], y[20, 3] = 1.5, 1.5, torch.nan
    scan = Scan((), (28, 28), False, [Piece((...,), y, camera)])
    pictures = recover(uvamp.load("image"), scan)
    assert (pictures.missing, pictures.set_aside) == (1, 2)
    assert np.abs(pictures.estimate - scene.numpy())[2:-2, 2:-2].mean() < 0.02


@pytest.mark.parametrize("basis", [None, "dct"])
def test_gaps_among_samples_are_judged_alike_in_a_batch_and_alone(basis):
    coefficients = X.numpy()[:6, :96]
    y = (fft.idct(coefficients, norm="ortho") if basis else coefficients) + 2 * NOISE[:6]
    y[np.random.default_rng(3).random(y.shape) < 0.2] = np.nan
    recover = uvamp.Reconstructor(np.eye(96), basis=basis)
    assert not recover(y).reliable.any() and not recover(y[0]).reliable
