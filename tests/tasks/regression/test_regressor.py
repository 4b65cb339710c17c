import numpy as np
import pytest
import scipy.sparse

import unrolled_vamp as uvamp

checks = pytest.importorskip("sklearn.utils.estimator_checks")


def table(rows, columns, seed=0):
    """X, five effects and y with noise of deviation 0.1."""
    rng = np.random.default_rng(seed)
    X, beta = rng.standard_normal((rows, columns)), np.r_[1.0, -1, 2, 1, -2, np.zeros(columns - 5)]
    return X, beta, X @ beta + 3 + 0.1 * rng.standard_normal(rows)


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_own_checks(monkeypatch):
    # They check the interface, in a hundred fits, so those may be rough.
    monkeypatch.setattr("unrolled_vamp.tasks.regression.targets._MOVES", 20)
    results = checks.check_estimator(uvamp.VAMPRegressor(), on_fail=None)
    assert len(results) > 50
    assert [r["check_name"] for r in results if r["status"] == "failed"] == []


def test_a_data_frame_with_offsets_and_mixed_units():
    pandas = pytest.importorskip("pandas")
    rng = np.random.default_rng(0)
    units = np.geomspace(0.01, 100, 200)
    frame = pandas.DataFrame((rng.standard_normal((120, 200)) + 30) * units).add_prefix("gene")
    beta = np.where(np.arange(200) % 20 == 0, 1 / units, 0)
    y = frame @ beta - 7 + 0.01 * rng.standard_normal(120)
    frame = frame.assign(flag=y > y.median(), count=pandas.array(range(120), "Int64"))
    model = uvamp.VAMPRegressor().fit(frame, y)
    assert list(model.feature_names_in_[model.inclusion_ > 0.99]) == list(frame.columns[:200:20])
    np.testing.assert_allclose(model.coef_[:200] * units, beta * units, atol=0.01)
    assert model.reliable_ and model.intercept_ == pytest.approx(-7, abs=0.5)
    assert model.determined_ and "coefficients are determined" in model.reason_
    assert model.noise_variance_ == pytest.approx(1e-4, rel=0.3)
    assert abs(model.predict(frame) - y).max() < 0.05
    lower, upper = model.coef_interval(0.95)[:200].T
    assert 0.9 < ((lower <= beta) & (beta <= upper)).mean() < 0.99


def test_with_many_samples_it_agrees_with_weighted_least_squares():
    rng = np.random.default_rng(1)
    X, weights = rng.standard_normal((2000, 5)), rng.uniform(0.1, 2, 2000)
    roots = np.sqrt(weights / weights.mean())
    y = X @ [1, -2, 3, 1, 2] + 4 + rng.standard_normal(2000) / roots
    design = np.column_stack([X, np.ones(2000)]) * roots[:, None]
    solution, (misfit,), *_ = np.linalg.lstsq(design, y * roots)
    covariance = np.linalg.inv(design.T @ design)
    model = uvamp.VAMPRegressor().fit(X, y, sample_weight=1e6 * weights)
    np.testing.assert_allclose([*model.coef_, model.intercept_], solution, atol=2e-3)
    errors = np.sqrt(misfit / 1994 * covariance.diagonal()[:5])
    np.testing.assert_allclose(model.standard_error_, errors, rtol=0.05)
    left_out = (y * roots - design @ solution) / (1 - (design @ covariance * design).sum(1))
    assert model.loo_error_ == pytest.approx(np.mean(left_out**2) * (1 + 4 / 2000), rel=1e-3)
    far = np.r_[np.full(5, 50.0), 1]
    expected = np.sqrt(misfit / 1994 * (1 + far @ covariance @ far))
    assert model.predict([far[:5]], return_std=True)[1] == pytest.approx(expected, rel=0.15)


def test_close_columns_are_fitted_as_by_least_squares():
    rng, year = np.random.default_rng(1), np.arange(1990.0, 2021.0)
    X, gap = rng.normal(size=(100, 5)), rng.normal(size=100)
    X[:, 1] = X[:, 0] + 1e-3 * gap
    trend = (year - 2005) / 9 + ((year - 2005) / 9) ** 2
    for features, y in (X, gap + X[:, 2]), (year[:, None] ** [1, 2, 3], trend):
        y = y + 0.02 * rng.normal(size=len(y))
        assert uvamp.VAMPRegressor().fit(features, y).score(features, y) > 0.999


def test_a_constant_feature_is_named_and_gets_no_weight():
    X = np.random.default_rng(2).standard_normal((50, 4))
    X[:, 2] = 0.1
    model = uvamp.VAMPRegressor().fit(X, np.c_[X[:, 0] + 1, np.full(50, 7)])
    found = np.c_[model.coef_, model.intercept_]
    np.testing.assert_allclose(found, [[1, 0, 0, 0, 1], [0, 0, 0, 0, 7]], atol=1e-8)
    assert "Columns 2 " in model.reason_[0] and model.credible_sets_ == [[0], []]


@pytest.mark.filterwarnings("error")
def test_columns_that_are_alike_share_an_effect_and_a_set():
    X, beta, y = table(100, 30)
    X[:, 10], X[:, 11:17] = X[:, 0] + 1e-4 * X[:, 10], -3 * X[:, [1]]
    model = uvamp.VAMPRegressor().fit(X, y)
    sets = sorted(each.tolist() for each in model.credible_sets_)
    assert sets == [[0, 10], [1, *range(11, 17)], [2], [3], [4]]
    np.testing.assert_allclose(
        model.inclusion_[[0, 10, 1, 11]], [1 / 2] * 2 + [1 / 7] * 2, atol=0.08
    )
    lower, upper = model.coef_interval(0.99).T
    assert ((lower <= beta) & (beta <= upper))[[0, 10, 1, 11]].all()
    assert model.reliable_ and not model.determined_
    assert "predicts well" in model.reason_ and "are not determined" in model.reason_


def test_noise_gets_a_warning_and_no_confident_inclusion():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 10)), rng.normal(size=(60, 6))
    with pytest.warns(UserWarning, match="no better than chance"):
        model = uvamp.VAMPRegressor().fit(X, y)
    assert model.reliable_.sum() <= 1 and model.inclusion_.max() < 0.95
    assert uvamp.reconstruct(X, y.T).inclusion.max() < 0.95


def test_a_wide_table_of_small_effects_knows_its_error_on_new_rows():
    from sklearn.linear_model import RidgeCV

    rng = np.random.default_rng(0)
    X = rng.normal(size=(650, 12)) @ rng.normal(size=(12, 2500)) + 2 * rng.normal(size=(650, 2500))
    y = X @ rng.normal(size=2500) / 200 + 0.3 * rng.normal(size=650)
    (X, new), (y, truth) = np.split(X, [150]), np.split(y, [150])
    model = uvamp.VAMPRegressor().fit(X, y)
    mean, deviation = model.predict(scipy.sparse.csr_array(new), return_std=True)
    peer = RidgeCV(np.logspace(0, 7, 30)).fit(X, y)
    assert model.score(new, truth) > peer.score(new, truth) - 0.02
    assert model.loo_error_ == pytest.approx(np.mean((mean - truth) ** 2), rel=0.25)
    assert 0.9 < np.mean(abs(mean - truth) < 1.96 * deviation) < 0.99
    assert model.noise_variance_ > 0.2 * model.loo_error_ and model.inclusion_.max() < 0.95


def test_sparse_features_and_rows_of_no_weight():
    X, beta, y = table(50, 12)
    y[:10] += 50
    model = uvamp.VAMPRegressor().fit(scipy.sparse.csc_matrix(X), y, np.arange(50) >= 10)
    np.testing.assert_allclose(
        model.coef_, uvamp.VAMPRegressor().fit(X[10:], y[10:]).coef_, atol=1e-9
    )
    np.testing.assert_allclose(model.coef_, beta, atol=0.06)


@pytest.mark.parametrize(
    ("X", "weights", "message"),
    [
        (np.eye(3), [1, -1, 1], "not negative"),
        (np.eye(3), [1, np.nan, 1], "finite"),
        (np.eye(3), [1, 0, 0], "needs two"),
        (np.eye(3), [1, 1], "3 rows"),
        (np.ones((3, 2)), None, "constant"),
        (scipy.sparse.csr_array((3, 10**9)), None, "limit"),
    ],
)
def test_bad_arguments_name_the_cause(X, weights, message):
    with pytest.raises(uvamp.InputError, match=message):
        uvamp.VAMPRegressor().fit(X, [1, 2, 4], weights)


def test_a_real_trait_gets_its_true_effects(shared_data):
    data = np.load(shared_data / "regression/n3finemapping.npz")
    model, is_true = uvamp.VAMPRegressor().fit(data["X"], data["y"]), data["true_coef"] != 0
    assert len(model.credible_sets_) >= 2 and all(is_true[s].any() for s in model.credible_sets_)
    assert is_true[model.inclusion_ > 0.95].all() and model.reliable_
