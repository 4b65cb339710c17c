import numpy as np
import pytest
import scipy.special
import torch

import unrolled_vamp as uvamp

checks = pytest.importorskip("sklearn.utils.estimator_checks")


def draw(X, coefficients, intercepts, rng):
    """Labels, and the true probabilities."""
    scores = X @ coefficients + intercepts
    return (scores + rng.gumbel(size=scores.shape)).argmax(1), scipy.special.softmax(scores, 1)


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_own_checks(monkeypatch):
    # They check the interface, in a hundred fits, so those may be rough.
    monkeypatch.setattr("unrolled_vamp.tasks.regression.classifier._ITERATIONS", 4)
    results = checks.check_estimator(uvamp.VAMPClassifier(), on_fail=None)
    assert len(results) > 50
    assert [r["check_name"] for r in results if r["status"] == "failed"] == []


@pytest.mark.parametrize("intercepts", [[0, -2], [1, 0, -1]])
def test_many_rows_give_the_true_probabilities(intercepts):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 3))
    labels, truth = draw(X, rng.normal(size=(3, len(intercepts))), intercepts, rng)
    features = (X + 50) * [1e-3, 1, 1e3]
    found = uvamp.VAMPClassifier().fit(features, labels).predict_proba(features)
    assert abs(found - truth).mean() < 0.025


def test_a_few_features_are_found_among_many():
    rng = np.random.default_rng(0)
    X, coefficients = rng.normal(size=(600, 400)), np.zeros((400, 2))
    coefficients[:3, 1] = 3
    labels, truth = draw(X, coefficients, 0, rng)
    model = uvamp.VAMPClassifier().fit(X[:100], labels[:100])
    assert set(model.coef_[0].argsort()[-3:]) == {0, 1, 2}
    assert abs(model.predict_proba(X[100:]) - truth[100:]).mean() < 0.08


def test_noise_does_about_as_well_as_the_share_of_each_class():
    rng, labels, losses = np.random.default_rng(0), np.arange(100) < 20, []
    for X, new in rng.normal(size=(4, 2, 100, 100)):
        found = uvamp.VAMPClassifier().fit(X, labels).predict_log_proba(new)
        losses.append(-found.mean(0) @ [0.8, 0.2])
    assert np.mean(losses) < scipy.special.entr([0.8, 0.2]).sum() + 0.03


def test_separable_classes_in_a_data_frame_get_finite_probabilities():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"dose": np.r_[-20:-10, 10:20], "flag": [True, False] * 10, "one": 1})
    labels = pandas.Series(["low"] * 10 + ["high"] * 10)
    model = uvamp.VAMPClassifier().fit(frame, labels)
    assert list(model.predict(frame)) == list(labels) and np.isfinite(model.coef_).all()
    assert model.predict_proba(frame).max(1).min() > 0.9
    assert np.isfinite(model.predict_log_proba(frame.assign(dose=1e9))).all()


def test_the_rows_of_rare_features_do_not_make_it_swing():
    from sklearn.datasets import load_digits
    from sklearn.metrics import log_loss

    X, labels = load_digits(return_X_y=True)
    X, labels = X[labels % 3 == 2], labels[labels % 3 == 2]
    model = uvamp.VAMPClassifier().fit(X[::2], labels[::2])
    assert log_loss(labels[1::2], model.predict_proba(X[1::2])) < 0.08


def test_the_likelihood_of_two_scores_matches_sampling():
    from unrolled_vamp.tasks.regression.classes import Labels

    p, v = torch.tensor([[0.5], [1.5]]).double(), torch.full((1, 1), 3.0).double()
    z = p + v.sqrt() * torch.randn(2, 400_000, generator=torch.Generator().manual_seed(0))
    weights = z.softmax(0)[0] / z.softmax(0)[0].sum()
    y = torch.tensor([[1.0], [0.0]]).double()
    step, share, _ = Labels(torch.ones(1), torch.ones(1)).correct(y, uvamp.Message(p, v), 0 * v)
    assert torch.allclose((p + step)[:, 0], z @ weights, atol=0.02)
    assert torch.allclose((share * v)[:, 0], (z - p - step).square() @ weights, rtol=0.02)
