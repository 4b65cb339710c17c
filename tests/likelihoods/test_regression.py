"""Logistic and Poisson regression, under default settings."""

import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import error_db
from unrolled_vamp.training import LikelihoodData, Stage, fit

CASES = [(uvamp.Logistic(), 5), (uvamp.Poisson(), 2), (uvamp.Poisson("identity"), 20)]


def problem(likelihood, deviation, rows=800, columns=20, count=4):
    """A, a prior under which z has this deviation, x of exactly that size, and y."""
    A = uvamp.IIDGaussian(rows, columns).sample().float()
    x = uvamp.Gaussian().sample((count, columns), 1) * (torch.arange(columns) % 4 == 0)
    x = x * deviation * rows**0.5 / x.norm(dim=1, keepdim=True)
    prior = uvamp.BernoulliGaussian(0.25, 4 * deviation**2 * rows / columns)
    return A, prior, x, likelihood.sample(x @ A.T, 2)


@pytest.mark.parametrize(("likelihood", "deviation"), CASES)
def test_every_way_in_finds_x_and_knows_its_error(likelihood, deviation):
    A, prior, x, y = problem(likelihood, deviation)
    wrong = uvamp.BernoulliGaussian(0.5, 1e-3)
    for result in (
        uvamp.assess(uvamp.VAMP(A, prior, likelihood=likelihood), y),
        uvamp.assess(uvamp.VAMP(A, wrong, likelihood=likelihood, self_tuning=True), y),
        uvamp.reconstruct(A, y, likelihood=likelihood),
    ):
        errors = error_db(result.estimate, x)
        assert result.reliable.all() and errors.max() < -15
        assert abs(errors.mean() - 10 * result.predicted_nmse.log10().mean()) < 4


def test_a_flat_prior_gives_the_maximum_likelihood_fit():
    from sklearn.linear_model import LogisticRegression, PoissonRegressor

    for likelihood, peer in (
        (uvamp.Logistic(), LogisticRegression(C=1e9, fit_intercept=False, tol=1e-8)),
        (uvamp.Poisson(), PoissonRegressor(alpha=0, fit_intercept=False, tol=1e-8)),
    ):
        A, _, _, y = problem(likelihood, 1, 2000, 4, 1)
        found = uvamp.VAMP(A, uvamp.Gaussian(0, 1e6), likelihood=likelihood)(y)
        assert error_db(found, torch.tensor(peer.fit(A.double(), y[0].double()).coef_)) < -40


def test_outcomes_in_any_coding():
    A, prior, _, y = problem(uvamp.Logistic(), 2, 60)
    net = uvamp.VAMP(A, prior, depth=2, likelihood=uvamp.Logistic())
    assert all(torch.equal(net(coded), net(y)) for coded in (y > 0, (y > 0).long().numpy()))


@pytest.mark.parametrize("likelihood", [uvamp.Logistic(), uvamp.Probit()])
def test_outcomes_that_are_all_but_certain_do_not_show_the_size(likelihood):
    A, prior, _, y = problem(likelihood, 1000)
    for result in (
        uvamp.assess(uvamp.VAMP(A, prior, likelihood=likelihood), y),
        uvamp.reconstruct(A, y, likelihood=likelihood),
    ):
        assert (result.verdict == uvamp.Verdict.UNSCALED).all()


def test_a_size_that_y_contradicts_counts_as_error():
    A, _, x, y = problem(uvamp.Logistic(), 8, 4000)
    net = uvamp.VAMP(A, uvamp.Gaussian(0, 40), depth=3, likelihood=uvamp.Logistic())
    result = uvamp.assess(net, y)
    assert error_db(result.estimate, x).min() > -10 and not result.reliable.any()


def test_self_tuning_finds_overdispersion():
    A, _, _, y = problem(uvamp.Poisson("log", 0.3), 2)
    found = uvamp.reconstruct(A, y, likelihood=uvamp.Poisson()).noise_variance
    assert found.tolist() == pytest.approx([0.3] * 4, rel=0.25)


def test_a_shrinker_takes_its_scale_from_the_logarithm_of_the_counts():
    A, _, x, y = problem(uvamp.Poisson(), 4, 200)
    net = uvamp.VAMP(A, uvamp.SoftThreshold(), depth=10, likelihood=uvamp.Poisson())
    assert y.max() > 1e4 and error_db(net(y), x).max() < -20


@pytest.mark.parametrize(("likelihood", "deviation"), CASES)
def test_state_evolution_follows_simulation(likelihood, deviation):
    A, prior, x, y = problem(likelihood, deviation / 2, 600, 600, 40)
    net = uvamp.VAMP(A, prior, depth=2, likelihood=likelihood, damping=1)
    measured = error_db(net.trace(y).estimates, x).median(1).values
    assert (uvamp.state_evolution(net, prior).nmse_db - measured).abs().max() < 0.5


@pytest.mark.parametrize(("likelihood", "deviation"), CASES)
def test_training_mends_a_wrong_prior(likelihood, deviation):
    A, prior, _, _ = problem(likelihood, deviation, 60)
    wrong = uvamp.BernoulliGaussian(0.7, float(prior.variance) / 100)
    net = uvamp.VAMP(A, wrong, depth=2, likelihood=likelihood, learn=True)
    data = LikelihoodData(prior=prior, likelihood=likelihood, validation_size=50)
    run = fit(net, data, [Stage(steps=15, batch_size=8, learning_rate=0.3)], progress=False)
    assert run.nmse_db[-1] < run.untrained_nmse_db[-1] - 1


def test_counts_need_a_real_rate_and_a_known_link():
    with pytest.raises(uvamp.InputError, match="real rate"):
        uvamp.VAMP(1j * torch.eye(2), uvamp.Gaussian(), likelihood=uvamp.Poisson())([1, 2])
    with pytest.raises(uvamp.InputError, match="log, identity"):
        uvamp.Poisson("exp")
