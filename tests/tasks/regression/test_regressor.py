import numpy as np
import pytest

import unrolled_vamp as uvamp

checks = pytest.importorskip("sklearn.utils.estimator_checks")


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_own_checks():
    results = checks.check_estimator(uvamp.VAMPRegressor(), on_fail=None)
    assert len(results) > 40
    assert [r["check_name"] for r in results if r["status"] == "failed"] == []


def test_a_data_frame_with_offsets_and_mixed_units():
    pandas = pytest.importorskip("pandas")
    rng = np.random.default_rng(0)
    units = np.geomspace(0.01, 100, 200)
    frame = pandas.DataFrame((rng.standard_normal((120, 200)) + 30) * units).add_prefix("gene")
    beta = np.where(np.arange(200) % 20 == 0, 1 / units, 0)
    y = frame @ beta - 7 + 0.01 * rng.standard_normal(120)
    model = uvamp.VAMPRegressor().fit(frame, y)
    assert list(model.feature_names_in_[model.inclusion_ > 0.99]) == list(frame.columns[::20])
    np.testing.assert_allclose(model.coef_ * units, beta * units, atol=0.01)
    assert model.reliable_ and model.intercept_ == pytest.approx(-7, abs=0.5)
    assert model.noise_variance_ == pytest.approx(1e-4, rel=0.3)
    assert abs(model.predict(frame) - y).max() < 0.05
    lower, upper = model.coef_interval(0.95).T
    assert 0.9 < ((lower <= beta) & (beta <= upper)).mean() < 0.99


def test_with_many_samples_it_agrees_with_least_squares():
    rng = np.random.default_rng(1)
    X = rng.standard_normal((2000, 5))
    y = X @ [1, -2, 3, 1, 2] + 4 + rng.standard_normal(2000)
    design = np.column_stack([X, np.ones(2000)])
    solution, (misfit,), *_ = np.linalg.lstsq(design, y)
    model = uvamp.VAMPRegressor().fit(X, y)
    np.testing.assert_allclose([*model.coef_, model.intercept_], solution, atol=2e-3)
    errors = np.sqrt(misfit / 1994 * np.linalg.inv(design.T @ design).diagonal()[:5])
    np.testing.assert_allclose(model.standard_error_, errors, rtol=0.05)


def test_a_constant_feature_is_named_and_gets_no_weight():
    X = np.random.default_rng(2).standard_normal((50, 4))
    X[:, 2] = 0.1
    with pytest.warns(UserWarning, match="Columns 2 "):
        model = uvamp.VAMPRegressor().fit(X, X[:, 0] + 1)
    np.testing.assert_allclose([*model.coef_, model.intercept_], [1, 0, 0, 0, 1], atol=1e-8)
