"""State evolution by blocks, for AMP with a variance for each entry."""

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from benchmarks.uneven_matrices import coupled_matrix, measured, sparse_matrix
from tests.problems import NOISE, SPARSE
from unrolled_vamp import theory

COUPLED = coupled_matrix(5, 20, 40)


def test_a_gaussian_prior_follows_the_closed_form():
    band = sum(np.eye(7, 5, -shift) for shift in range(3)) / 60
    net = uvamp.AMP(np.sign(COUPLED) / 60**0.5, uvamp.Gaussian(), 40)
    found = uvamp.state_evolution(net, uvamp.Gaussian(), 0.05).entry_mse
    mse = np.ones(5)
    for _ in range(40):
        mse = 1 / (1 + 20 * band.T @ (1 / (0.05 + 40 * band @ mse)))
    np.testing.assert_allclose(found[-1], mse.repeat(40), rtol=0.01)


@pytest.mark.parametrize("denoiser", [uvamp.BernoulliGaussian(0.1, 3.0), uvamp.SoftThreshold()])
def test_each_blocks_error_is_that_of_a_run(denoiser):
    prior = uvamp.BernoulliGaussian(0.2)
    A = coupled_matrix(5, 80, 200) * np.logspace(-0.3, 0.3, 1000)
    net = uvamp.AMP(A, denoiser, 6)
    prediction = uvamp.state_evolution(net, prior, 1e-3)
    x, y = measured(A, prior, 1e-3, 100)
    errors = net.trace(y).estimates - x
    run, predicted = (
        each.unflatten(1, (5, -1)).mean(2).log10()
        for each in (errors.square().mean(1), prediction.entry_mse)
    )
    assert (run - predicted).abs().max() < 0.15 < predicted[-1].max() - predicted[-1].min()
    sizes = prediction.expectation(lambda estimate, x: (estimate - x).abs())
    np.testing.assert_allclose(sizes, errors.abs().mean((1, 2)), rtol=0.1)


def test_the_gradient_is_that_of_the_prediction():
    def error(threshold):
        net = uvamp.AMP(COUPLED, uvamp.SoftThreshold(threshold), 3, learn=True, tied=True)
        return net, uvamp.state_evolution(net, SPARSE, NOISE).mse[-1].log()

    net, value = error(2.0)
    value.backward()
    slope = (error(2.0 * np.exp(0.01))[1] - error(2.0 * np.exp(-0.01))[1]) / 0.02
    assert net.denoiser.threshold.theta.grad.item() == pytest.approx(slope.item(), rel=0.03)


@pytest.mark.parametrize(
    ("A", "options", "signals", "reason"),
    [
        (sparse_matrix(100, 200, 5), {}, SPARSE, "non-zeros in a column"),
        (COUPLED, {"damping": 0.5}, SPARSE, "damped"),
        (COUPLED, {}, SPARSE.sample((3, 200), 0), "given signals"),
        (uvamp.Haar(100, 200, 1e6), {}, SPARSE, "non-zeros|simulation"),
        (abs(COUPLED), {}, SPARSE, "simulation"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*AMP")
def test_it_refuses_with_a_reason(A, options, signals, reason):
    with pytest.raises(uvamp.OutsideTheory, match=reason):
        uvamp.state_evolution(uvamp.AMP(A, SPARSE, 4, **options), signals, NOISE)


def test_what_assumes_even_entries_refuses():
    net = uvamp.AMP(COUPLED, SPARSE, 2)
    with pytest.raises(uvamp.OutsideTheory, match="covariances"):
        uvamp.state_evolution(net, SPARSE, NOISE).stopping_depth(1e-4)
    with pytest.raises(uvamp.OutsideTheory, match="even entries"):
        theory.finite_size_band(net, SPARSE, NOISE, size=100)
    with pytest.raises(uvamp.OutsideTheory, match="uneven variances"):
        theory.amp_as_rectangular(net, torch.ones(200), torch.ones(140))


def test_vamp_points_to_amp():
    with pytest.raises(uvamp.OutsideTheory, match="AMP does better than VAMP"):
        uvamp.state_evolution(uvamp.VAMP(sparse_matrix(100, 200, 2), SPARSE, NOISE, 4), SPARSE)
