import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from benchmarks.hard_problems import decibels, nmse
from tests.problems import NOISE, draw
from unrolled_vamp.evaluation.out_of_distribution import measurement_statistics, unfamiliar


def test_a_network_that_learned_its_noise_is_not_simulated_under_its_first_guess():
    A, prior = uvamp.IIDGaussian(60, 128).sample().float(), uvamp.BernoulliGaussian(0.1)
    net = uvamp.VAMP(A, prior, noise_variance=1e-1, depth=12, learn="noise")
    for layer in net.layers:  # This is what training under a variance of 1e-4 finds.
        layer.lmmse.noise.theta.data.fill_(-3 * 2.3026)
    y = uvamp.GaussianNoise(1e-4).sample(prior.sample((50, 128), generator=0) @ A.T, 1)
    assert uvamp.assess(net, y).reliable.sum() >= 45


@pytest.mark.parametrize("name", ["lvamp", "lamp"])
def test_shipped_models_trust_their_own_problem_and_no_failure(name):
    net = uvamp.load(name)
    _, x, y = draw(net.operator.matrix(), count=50)
    checked = uvamp.assess(net, y)
    assert checked.reliable.all() and torch.equal(checked.estimate, net(y))
    gap = decibels(checked.predicted_nmse.numpy() / nmse(checked.estimate, x.numpy()))
    assert -1 < np.median(gap) < 3
    for prior, noise in [
        (uvamp.BernoulliGaussian(0.45, 0.25), NOISE),
        (uvamp.BernoulliGaussian(), 0.1),
    ]:
        y = draw(net.operator.matrix(), 20, noise, prior)[2]
        assert (uvamp.assess(net, y).verdict == uvamp.Verdict.INACCURATE).all()


def test_a_network_without_a_divergence_leans_on_its_validation():
    A, _, y = draw(uvamp.IIDGaussian(50, 100))
    net = uvamp.FISTA(A, penalty=0.01, depth=200)
    assert (uvamp.assess(net, y).verdict == uvamp.Verdict.UNCHECKED).all()
    for validation_db, reliable in [(-30.0, True), (-12.0, False)]:
        net.recipe = {"result": {"nmse_db": [-1.0, validation_db]}}
        assert uvamp.assess(net, y).reliable.tolist() == [reliable] * 3


def test_another_kind_of_signal_at_the_same_level_is_unfamiliar():
    generator = torch.Generator().manual_seed(0)
    matrix, rough = torch.randn(2, 600, 100, generator=generator)
    smooth = rough.cumsum(1).cumsum(1)
    smooth, rough = (x / x.std() @ matrix[:30].T for x in (smooth, rough))
    statistics = measurement_statistics(smooth[:400])
    assert not unfamiliar(smooth[400:], statistics)["quiet"].any()
    assert unfamiliar(rough, statistics)["quiet"].all()
    assert "quiet" not in measurement_statistics(torch.randn(600, 30, generator=generator))


def test_one_bit_estimates_are_not_vouched_for():
    A, _, y = draw(uvamp.IIDGaussian(100, 50))
    net = uvamp.GeneralizedVAMP(A, uvamp.BernoulliGaussian(0.1), uvamp.Sign(), depth=5)
    checked = uvamp.assess(net, y.sign())
    assert not checked.reliable.any() and "size of x" in checked.reason[0]


def test_a_linear_model_predicts_each_signals_error_under_more_noise():
    rng = np.random.default_rng(0)
    x, A = rng.normal(size=(900, 48)).cumsum(1), rng.normal(size=(32, 48)) / 32**0.5
    gaussian = uvamp.VectorMixture.from_covariances([1.0], np.zeros((1, 48)), np.cov(x.T)[None])
    for deviation in (0.1, 1.0):
        y = x[:200] @ A.T + deviation * rng.normal(size=(200, 32))
        checked = uvamp.assess(uvamp.VAMP(A, uvamp.LearnedPrior(gaussian), 0.01), y)
        errors = np.square(checked.estimate.numpy() - x[:200])
        assert abs(decibels(np.median(checked.variance.numpy().sum(1) / errors.sum(1)))) < 2
        assert not (checked.reliable.numpy() & (nmse(checked.estimate, x[:200]) > 0.1)).any()


def test_a_gap_in_one_signal_does_not_hide_that_another_is_unfamiliar():
    net = uvamp.load("lvamp")
    y = draw(net.operator.matrix(), count=2)[2] * torch.tensor([[1.0], [1000.0]])
    y[0, 0] = torch.nan
    assert uvamp.assess(net, y).verdict.tolist() == [0, uvamp.Verdict.UNFAMILIAR]
