"""The limit of a learned prior's start, against the Wiener filter under a drawn matrix."""

import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.tasks.signals.fixed_point import limit_start
from unrolled_vamp.theory.evolution.matrices import condensed
from unrolled_vamp.theory.evolution.signals import Signals
from unrolled_vamp.theory.evolution.stand_in import StandIn

N = 512
EYE = torch.eye(N, dtype=torch.float64)
VARIANCES = torch.logspace(0, -4, N, dtype=torch.float64)


def predicted_error(x, ensemble, assumed, true):
    gaussian = VectorMixture([1.0], 0 * EYE[:1], EYE[None], VARIANCES[None], VARIANCES[-1:])
    signals = Signals(x.repeat(32, 1, 1), torch.Generator().manual_seed(0))
    matrix = StandIn(signals, condensed(ensemble.spectrum(), 64), axes=8, rotates=False)
    y = matrix.product(signals.x) + true**0.5 * next(matrix.axes).double()
    problem = uvamp.VAMP(None, uvamp.Gaussian(), assumed).problem_for(y, matrix, None)
    noise = matrix.right.uncorrelated(signals.gaussian())
    start = limit_start(gaussian, problem, signals.x, noise, true)
    assert start.noisy.value.isfinite().all()
    return float((start.estimate - x).square().mean())


@pytest.mark.parametrize(("assumed", "true"), [(0.0, 0.0), (1e-2, 1e-2), (1e-3, 3e-2)])
@pytest.mark.parametrize("tilt", [0.5, 0.35])
def test_the_start_has_the_wiener_filters_error(assumed, true, tilt):
    """With a tilt of 0.5 the signals follow the Gaussian, and otherwise they are rougher."""
    ensemble, x = uvamp.Haar(N // 2, N, condition_number=10), VARIANCES**tilt
    A, covariance = ensemble.sample(), (VARIANCES * x.square().sum() / VARIANCES.sum()).diag()
    gain = covariance @ A.T @ (A @ covariance @ A.T + assumed * EYE[: N // 2, : N // 2]).inverse()
    expected = (((EYE - gain @ A) * x).square().sum() + true * gain.square().sum()) / N
    assert predicted_error(x, ensemble, assumed, true) == pytest.approx(float(expected), rel=0.06)


def test_a_tall_matrix_without_noise_starts_at_the_signal():
    assert predicted_error(VARIANCES.sqrt(), uvamp.IIDGaussian(2 * N, N), 0.0, 0.0) < 1e-15
