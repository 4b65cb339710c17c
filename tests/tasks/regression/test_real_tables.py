"""Tables with stray cells, skewed columns, rounding errors, repeated rows and weights."""

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import unrolled_vamp as uvamp

metrics = pytest.importorskip("sklearn.metrics")
pytestmark = pytest.mark.filterwarnings("ignore:.*no better than chance")
both = pytest.mark.parametrize("name", ["VAMPRegressor", "VAMPClassifier"])


def excess_loss(X, scores, rows, rng):
    """The classifier's log-loss on the rows after these, less that of the true scores."""
    y = scores > rng.logistic(size=len(X))
    found = uvamp.VAMPClassifier().fit(X[:rows], y[:rows]).predict_proba(X[rows:])
    truth = scipy.special.expit(scores[rows:])
    return metrics.log_loss(y[rows:], found) - metrics.log_loss(y[rows:], truth)


@pytest.mark.parametrize(("rows", "columns"), [(300, 4), (90, 200)])
@pytest.mark.parametrize("label", [True, False])
def test_the_classifier_survives_one_large_cell(rows, columns, label):
    # The row's label may be wrong, which has a cost of its own. The cell's size must add none.
    rng, losses = np.random.default_rng(0), []
    for X in rng.normal(size=(2, rows + 2000, columns)):
        y = 4 * X[:, 2] > rng.logistic(size=len(X))
        for cell in -2.5, -1e6:
            X[7, 2], y[7] = cell, label
            model = uvamp.VAMPClassifier().fit(X[:rows], y[:rows])
            losses.append(metrics.log_loss(y[rows:], model.predict_proba(X[rows:])))
    ordinary, large = np.reshape(losses, (2, 2)).mean(0)
    assert large < ordinary + 0.03


@pytest.mark.parametrize("effects", [[0, 1, 0, 0], [1, -1, 0.5, 0]])
def test_the_classifier_fits_skewed_columns(effects):
    rng = np.random.default_rng(1)
    X = rng.lognormal(0, 2.5, (2500, 4))
    assert excess_loss(X, X @ effects - 2, 500, rng) < 0.06


def test_large_cells_that_mark_a_rare_class_are_not_clipped():
    rng = np.random.default_rng(2)
    X, y = rng.normal(size=(300, 3)), np.arange(300) < 9
    X[y, 0] += 200
    model = uvamp.VAMPClassifier().fit(X, y)
    assert np.isinf(model.limits_).all() and model.score(X, y) == 1


def test_a_placeholder_is_clipped_in_new_rows_too():
    rng = np.random.default_rng(3)
    X = rng.normal(size=(300, 3)) + 100
    y = X[:, 0] + X[:, 1] > 200
    X[:5, 0] = 0
    model = uvamp.VAMPClassifier().fit(X, y)
    assert 96 < model.limits_[0, 0] < 98 and model.score(X[5:], y[5:]) > 0.93
    expected = X.clip(*model.limits_) @ model.coef_[0] + model.intercept_
    np.testing.assert_allclose(model.decision_function(scipy.sparse.csr_array(X)), expected)


@pytest.mark.parametrize(("rows", "columns"), [(150, 8), (60, 150)])
@pytest.mark.parametrize("cells", [np.s_[4, 1], np.s_[4:6, 1], np.s_[4, -1], np.s_[4, :]])
def test_the_regressor_names_a_spoiled_row_and_leaves_it_out(rows, columns, cells):
    rng = np.random.default_rng(4)
    X = rng.normal(size=(rows, columns))
    table = np.c_[X, X[:, 0] - X[:, 1] + 0.3 * rng.normal(size=rows)]
    table[cells] = -999
    with pytest.warns(UserWarning, match=r"Rows \[4.*outliers"):
        model = uvamp.VAMPRegressor().fit(table[:, :-1], table[:, -1])
    assert list(model.outliers_) == list(np.flatnonzero((table == -999).any(1)))
    np.testing.assert_allclose(model.coef_, np.r_[1, -1, np.zeros(columns - 2)], atol=0.15)


@pytest.mark.filterwarnings("error")
def test_the_regressor_keeps_large_cells_that_are_true():
    rng = np.random.default_rng(5)
    X = np.c_[rng.normal(size=200), rng.lognormal(0, 3, (200, 2)), np.arange(200) < 4]
    X[9, 0] = 5000
    model = uvamp.VAMPRegressor().fit(X, X @ [1, 0.01, 0, 1e5] + rng.normal(size=200))
    np.testing.assert_allclose(model.coef_, [1, 0.01, 0, 1e5], rtol=0.1, atol=2e-3)


STARTS = 0.37 * np.arange(120)


@both
@pytest.mark.parametrize(
    "column",
    [
        (STARTS + 0.7) - STARTS,
        (STARTS * 1e7 + 0.7) - STARTS * 1e7,
        (np.float32(STARTS) + np.float32(0.7)) - np.float32(STARTS),
        (STARTS + 0.7) - STARTS - 0.7,
        np.resize([0.7, 0.70000005, 0.69999999], 120),
    ],
)
def test_a_column_of_rounding_errors_gets_no_coefficient(name, column):
    X = np.c_[np.random.default_rng(6).normal(size=120), column]
    assert np.ptp(column) > 0
    assert not getattr(uvamp, name)().fit(X, X[:, 0] > 0).coef_[..., 1].any()


@pytest.mark.parametrize(
    ("offset", "step"), [(2459000.5, 1), (1.7e9, 1), (47.6, 1e-5), (0, 1e-12), (1e9, 0.37)]
)
def test_a_narrow_column_of_real_values_keeps_its_effect(offset, step):
    rng = np.random.default_rng(7)
    levels, other = rng.integers(12, size=100), rng.normal(size=100)
    model = uvamp.VAMPRegressor().fit(np.c_[offset + step * levels, other], levels + other)
    np.testing.assert_allclose(model.coef_ * [step, 1], 1, rtol=1e-3)


@pytest.mark.parametrize("columns", [20, 45, 300])
@pytest.mark.parametrize("scatter", [0, 0.2])
def test_repeated_noise_gives_the_regressor_no_findings(columns, scatter):
    rng = np.random.default_rng(8)
    order = np.arange(50).repeat(rng.integers(2, 7, 50))
    X, y = rng.integers(3, size=(50, columns))[order], rng.normal(size=50)[order]
    model = uvamp.VAMPRegressor().fit(X, y + scatter * rng.normal(size=len(y)))
    assert not model.reliable_ and model.inclusion_.max() < 0.95


@pytest.mark.parametrize("columns", [30, 300])
@pytest.mark.parametrize("flips", [0, 0.1])
def test_repeated_coin_flips_leave_the_classifier_unsure(columns, flips):
    rng = np.random.default_rng(9)
    X, y = rng.normal(size=(50, columns)).repeat(4, 0), (rng.random(50) < 0.5).repeat(4)
    model = uvamp.VAMPClassifier().fit(X, y ^ (rng.random(200) < flips))
    assert np.mean(model.predict_proba(rng.normal(size=(500, columns))).max(1) > 0.9) < 0.02


def test_subjects_that_share_their_features_count_in_full():
    rng = np.random.default_rng(10)
    X = rng.integers(2, size=(2000, 2))
    model = uvamp.VAMPRegressor().fit(X, X @ [0.3, 0] + rng.normal(size=2000))
    assert model.standard_error_[0] == pytest.approx(2 / 2000**0.5, rel=0.1)
    sites = rng.normal(size=(20, 4))
    X = np.r_[sites.repeat(30, 0), rng.normal(size=(2000, 4))]
    assert excess_loss(X, X @ [1, -0.5, 0.3, 0], 600, rng) < 0.02


@both
@pytest.mark.parametrize(
    ("rows", "columns", "levels"),
    [(80, 1, 999), (80, 4, 999), (30, 30, 999), (20, 60, 3), (80, 2, 2)],
)
def test_integer_weights_equal_repeated_rows(name, rows, columns, levels):
    rng = np.random.default_rng(11)
    X, weights = rng.integers(levels, size=(rows, columns)) / levels, rng.integers(6, size=rows)
    y = 3 * X[:, 0] + rng.normal(size=rows)
    y = y if name == "VAMPRegressor" else y > 1
    order = rng.permutation(np.arange(rows).repeat(weights))
    weighted = getattr(uvamp, name)().fit(X, y, weights)
    repeated = getattr(uvamp, name)().fit(X[order], y[order])
    np.testing.assert_allclose(weighted.coef_, repeated.coef_, atol=1e-9)
    np.testing.assert_allclose(weighted.intercept_, repeated.intercept_, atol=1e-9)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_classifiers_weights_act_as_in_logistic_regression(classes):
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(12)
    X = rng.normal(size=(800, 3))
    y = (X[:, :classes] + rng.gumbel(size=(800, classes))).argmax(1)
    weights = np.where(y == 0, 3.5, 0.5) * np.where(X[:, 1] > 0, 2, 1)
    ours, theirs = (
        model.fit(X, y, sample_weight=weights).predict_proba(X)
        for model in (uvamp.VAMPClassifier(), LogisticRegression(C=1e6))
    )
    assert abs(ours - theirs).mean() < 0.02


@both
def test_masked_entries_are_refused(name):
    X, y = np.random.default_rng(13).normal(size=(20, 3)), np.arange(20) % 2
    model, weights = getattr(uvamp, name)().fit(np.ma.array(X, mask=False), y), np.ones(20)
    hidden = [np.ma.masked_greater(each, 0.5) for each in (X, y, weights)]
    for arguments in (hidden[0], y), (X, hidden[1]), (X, y, hidden[2]):
        with pytest.raises(uvamp.InputError, match="masked"):
            getattr(uvamp, name)().fit(*arguments)
    with pytest.raises(uvamp.InputError, match="X has masked"):
        model.predict(hidden[0])


def test_sparse_targets_give_what_dense_ones_do():
    X = np.random.default_rng(14).normal(size=(40, 5))
    y = X[:, :2].clip(0)
    fits = [uvamp.VAMPRegressor().fit(X, each) for each in (y, scipy.sparse.csr_array(y))]
    np.testing.assert_allclose(fits[0].coef_, fits[1].coef_)
