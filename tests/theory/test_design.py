import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, draw
from unrolled_vamp import theory
from unrolled_vamp.networks.baselines.lasso import LassoAMP

SHIFTED = uvamp.GaussianMixture([0.8, 0.1, 0.1], [0, 1, -2], [0, 0, 0.5])


def test_lasso_risk_matches_the_known_figure_and_a_simulation():
    risk = theory.lasso_risk(SPARSE, ratio=0.5, noise_variance=0.01, penalty=0.11811)
    assert risk == pytest.approx(7.057e-3, rel=1e-3)
    A, x, y = draw(uvamp.IIDGaussian(300, 600), count=100, noise_variance=0.01)
    measured = (LassoAMP(A, 0.11811, depth=40)(y) - x).square().mean()
    assert float(measured) == pytest.approx(risk, rel=0.06)


@pytest.mark.parametrize(
    ("prior", "rows", "noise"), [(SPARSE, 20, 0), (SHIFTED, 60, 0.01), (SPARSE, 200, 1)]
)
@pytest.mark.parametrize("penalty", [0.05, 1.0])
def test_the_calibrated_threshold_takes_amp_to_the_lassos_risk(prior, rows, noise, penalty):
    problem = prior, rows / 100, noise
    threshold = theory.lasso_threshold(*problem, penalty)
    assert theory.lasso_penalty(*problem, threshold) == pytest.approx(penalty)
    net = uvamp.AMP(None, uvamp.SoftThreshold(threshold), depth=100)
    mse = uvamp.state_evolution(net, prior, noise, uvamp.IIDGaussian(rows, 100)).mse[-1]
    assert theory.lasso_risk(*problem, penalty) == pytest.approx(float(mse), rel=1e-3)


def test_noiseless_lasso_risk_vanishes_below_the_phase_transition():
    boundary = 0.5 * theory.phase_transition(0.5).sparsity
    below, above = (uvamp.BernoulliGaussian(boundary * factor) for factor in (0.95, 1.05))
    assert (
        theory.lasso_risk(below, 0.5, 0, 1e-5)
        < 1e-6
        < 1e-4
        < theory.lasso_risk(above, 0.5, 0, 1e-5)
    )
    assert theory.lasso_risk(SPARSE, 0.5, 0.01, 1e3) == pytest.approx(0.1, rel=1e-6)


def test_bad_lasso_arguments_are_named():
    with pytest.raises(uvamp.InputError, match="penalty"):
        theory.lasso_risk(SPARSE, 0.5, 0.01, -1)
    with pytest.raises(uvamp.InputError, match="no penalty matches"):
        theory.lasso_penalty(SPARSE, 0.5, 0.01, 0.1)
    with pytest.raises(uvamp.InputError, match="real prior"):
        theory.lasso_risk(uvamp.Discrete([1j, 1]), 0.5, 0.01, 1)


def test_fewest_measurements_is_the_least_that_reaches_the_target():
    net = uvamp.VAMP(None, SPARSE, NOISE)
    rows = theory.fewest_measurements(net, SPARSE, 500, target_db=-40)
    fewer, enough = (
        uvamp.state_evolution(net, SPARSE, matrix=uvamp.IIDGaussian(m, 500)).nmse_db[-1]
        for m in (rows - 1, rows)
    )
    assert enough <= -40 < fewer
    with pytest.raises(theory.TargetOutOfReach, match=r"only -4\d.\d dB"):
        theory.fewest_measurements(net, SPARSE, 500, target_db=-60)


def test_a_gaussian_signal_loses_the_share_that_is_not_measured():
    prior = uvamp.Gaussian()
    target_db = float(10 * torch.tensor(0.2505).log10())
    net = uvamp.VAMP(None, prior, 0.0, depth=1)
    assert (
        theory.fewest_measurements(net, prior, 1000, target_db, ensemble=uvamp.RowOrthogonal) == 750
    )
