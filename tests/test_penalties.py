"""Penalised fits."""

import pickle
import tracemalloc
from functools import cache

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpyro.distributions import constraints
from scipy.interpolate import BSpline
from scipy.special import expit
from sklearn.base import clone
from sklearn.linear_model import ElasticNet, LassoCV

import l2ejax as l2
from l2ejax.sklearn import RobustRegressor

LINE, LOGIT, COUNTS = (l2.Regression(each()) for each in (l2.Normal, l2.Binomial, l2.Poisson))
ROWS, BAD = 120, 12
COEF = np.r_[3.0, -2.0, 2.0, 1.5, np.zeros(146)]
GLMNET = {
    # From glmnet 5.0 (Friedman, Hastie and Tibshirani), with `alpha` = l1_ratio and thresh = 1e-20.
    # Its `lambda` was 0.05, times the standard deviation of y for the normal.
    (LINE, 1.0): [0.2602809, 2.9641405, -0.1137888, 7.8311448, 0.2279283, 0, 0],
    (LINE, 0.5): [0.2454463, 2.9803727, -0.1210041, 8.6146952, 0.3312601, -0.0211535, 0],
    (LOGIT, 1.0): [-0.1119982, 0.6365629, -0.0471347, 5.0647987, 0, 0, 0],
    (LOGIT, 0.5): [-0.0856825, 0.6846203, -0.0539548, 5.6743255, 0.0749874, 0, -0.0378675],
    (COUNTS, 1.0): [1.1015956, 0.5321992, -0.0208154, 1.7491071, -0.0110031, 0.0050843, -0.0625605],
    (COUNTS, 0.5): [1.119377, 0.5369859, -0.0211773, 1.815392, -0.0203996, 0.0120805, -0.0722814],
}


def sample(seed, spoiled=None):
    """y and X, whose first `BAD` rows may be spoiled."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROWS, len(COEF)))
    y = X @ COEF + rng.normal(size=ROWS)
    if spoiled == "y":
        y[:BAD] += 25
    elif spoiled:
        X[:BAD, spoiled] += 6 * np.sign(COEF[spoiled] + 0.1)
    return y, X


@cache
def fitted(penalty):
    return l2.fit(LINE, *sample(0, "y"), penalty=penalty)


def error(coef, truth=COEF):
    return ((coef - truth) ** 2).sum()


def assert_optimal(gradient, b, penalty, ratio):
    """The conditions of Karush, Kuhn and Tucker, for standardised coefficients b."""
    gradient = gradient / penalty.strength + (1 - ratio) * b
    np.testing.assert_allclose(gradient[b != 0], -ratio * np.sign(b[b != 0]), atol=1e-5)
    assert (np.abs(gradient[b == 0]) <= ratio + 1e-5).all()
    assert b.any()


# The likelihood at a stated strength


@pytest.mark.parametrize(("model", "ratio"), GLMNET, ids=str)
def test_the_likelihood_matches_glmnet(model, ratio):
    rng = np.random.RandomState(0)
    X = rng.standard_normal((100, 6)) * [1, 10, 0.1, 1, 1, 1] + [0, 5, 0, 0, -3, 0]
    eta = X[:, 0] - 0.05 * (X[:, 1] - 5) + 3 * X[:, 2]
    ys = {LINE: 3 * eta + 2 * rng.standard_normal(100), LOGIT: rng.binomial(1, expit(eta))}
    ys[COUNTS] = rng.poisson(np.exp(0.5 * eta + 1))
    fit = l2.fit(model, ys[model], X, criterion=l2.MLE(), penalty=l2.ElasticNet(0.05, ratio))
    found = np.r_[fit.params["intercept"], fit.params["coef"]]
    np.testing.assert_allclose(found, GLMNET[model, ratio], atol=1e-6)
    assert ((found == 0) == np.equal(GLMNET[model, ratio], 0)).all()


@pytest.mark.parametrize(
    ("penalty", "ratio"), [(l2.Lasso(0.02), 1), (l2.ElasticNet(0.1, 0.3), 0.3)]
)
def test_a_wide_likelihood_matches_scikit_learn(penalty, ratio):
    y, X = sample(1)
    peer = ElasticNet(penalty.strength, l1_ratio=ratio, tol=1e-13, max_iter=10**5)
    expected = peer.fit(X / X.std(0), y / y.std()).coef_ * y.std() / X.std(0)
    fit = l2.fit(LINE, y, X, criterion=l2.MLE(), penalty=penalty)
    np.testing.assert_allclose(fit.params["coef"], expected, atol=1e-6)
    np.testing.assert_allclose(fit.penalty_scales["X"], X.std(0))


@pytest.mark.parametrize("seed", range(9))
def test_the_optimality_conditions_hold(seed):
    """With weights, offsets, odd units, collinear and constant columns, and p up to 4n."""
    rng = np.random.default_rng(seed)
    model, mean = [(LINE, lambda eta: eta), (LOGIT, expit), (COUNTS, np.exp)][seed % 3]
    X = rng.normal(size=(ROWS, [8, 60, 480][(seed + seed // 3) % 3])) + rng.normal(
        size=(ROWS, 1)
    ) * (seed % 2)
    offset, weight = rng.normal(0, 0.2, ROWS), rng.uniform(0.5, 3, ROWS)
    eta = X[:, 0] - X[:, 1] + offset
    y = [eta + rng.normal(size=ROWS), rng.random(ROWS) < expit(eta), rng.poisson(np.exp(eta / 2))]
    X[:, 2], X[:, 3], X[:, 4] = X[:, 0], X[:, 0] + X[:, 1], 1
    X = (X + 5) * 10 ** rng.uniform(-4, 4, X.shape[1])
    ratio, y = [1, 0.4, 0][seed // 3 % 3], y[seed % 3].astype(float)
    penalty = l2.ElasticNet(10 ** rng.uniform(-2.5, -1.2), ratio)
    options = {"fixed": {"offset": offset}, "sample_weight": weight, "criterion": l2.MLE()}
    fit = l2.fit(model, y, X, penalty=penalty, weight_kind="frequency", **options)

    coef, (s, u) = fit.params["coef"], fit.penalty_scales.values()
    residual = (mean(fit.params["intercept"] + X @ coef + offset) - y) * weight / weight.sum() / u
    assert fit.converged and abs(residual.sum()) < 1e-8 and coef[4] == 0
    assert_optimal(residual @ (X - X.mean(0)) / s, coef * s / u, penalty, ratio)


def test_a_family_of_your_own_is_penalised_alike():
    def log_density(p, y):
        z = (y - p["middle"]) / p["width"]
        return -z - 2 * jnp.logaddexp(0, -z) - jnp.log(p["width"])

    own = l2.Density(log_density, {"middle": constraints.real, "width": constraints.positive})
    y, X = sample(2)
    fit = l2.fit(l2.Regression(own, linked="middle"), y, X, criterion=l2.MLE(), penalty=l2.Lasso())
    p = fit.params
    gradient = -np.tanh((y - p["intercept"] - X @ p["coef"]) / (2 * p["width"])) @ X / X.std(0)
    unit = np.abs(gradient).max() / fit.penalty.strength
    assert_optimal(gradient / unit, p["coef"], fit.penalty, 1)
    assert error(p["coef"]) < 2 * error(LassoCV().fit(X, y).coef_)


def test_a_vector_response_is_optimal_under_its_covariance():
    y, X = sample(3)
    Y = np.c_[y, 100 * (y - X @ COEF + np.random.default_rng(0).normal(size=ROWS) + X[:, 9])]
    model = l2.Regression(l2.MultivariateNormal())
    fit = l2.fit(model, Y, X, criterion=l2.MLE(), penalty=l2.Lasso())
    p = fit.params
    scores = (p["intercept"] + X @ p["coef"] - Y) @ np.linalg.inv(p["cov"]) * Y.std(0)
    gradient = (X / X.std(0)).T @ scores
    assert_optimal(
        gradient / np.abs(gradient).max() * fit.penalty.strength, p["coef"], fit.penalty, 1
    )
    assert p["coef"][9, 1] > 50 and p["coef"][0, 0] > 2


def test_weights_are_frequencies():
    y, X = sample(4)
    weight = np.r_[np.full(10, 3), np.ones(80, int), np.zeros(30, int)]
    options = {"criterion": l2.MLE(), "penalty": l2.Lasso(0.05)}
    weighted = l2.fit(LINE, y, X, sample_weight=weight, **options)
    repeated = l2.fit(LINE, y.repeat(weight), X.repeat(weight, 0), **options)
    np.testing.assert_allclose(weighted.params["coef"], repeated.params["coef"], atol=1e-6)


def test_a_table_of_counts_is_validated_by_its_cases():
    """Leaving out whole rows would predict a cell's successes from its failures, and choose 0."""
    rng = np.random.default_rng(0)
    cells, truth = np.array(list(np.ndindex(2, 2)), float), [1.0, -1.0]
    successes = rng.binomial(600, expit(cells @ truth))
    y, X, weight = np.repeat([1, 0], 4), np.r_[cells, cells], np.r_[successes, 600 - successes]
    fit = l2.fit(LOGIT, y, X, sample_weight=weight, criterion=l2.MLE(), penalty=l2.Lasso())
    np.testing.assert_allclose(fit.params["coef"], truth, atol=0.3)


# Outliers


@pytest.mark.parametrize("spoiled", [None, "y", slice(None), slice(4)], ids=str)
def test_outliers_steer_neither_the_fit_nor_its_strength(spoiled):
    good, errors = np.arange(ROWS) >= (BAD if spoiled else 0), np.zeros(2)
    for seed in range(4):
        y, X = sample(seed, spoiled)
        before = y.copy(), X.copy()
        fit = l2.fit(LINE, y, X, penalty=l2.Lasso())
        errors += error(fit.params["coef"]), error(LassoCV().fit(X[good], y[good]).coef_)
        assert fit.outliers()[~good].all() and not fit.weights[~good].any()
        assert (fit.weights[good] > 0).mean() > 0.95
        assert all(map(np.array_equal, before, (y, X)))
    assert errors[0] < 1.25 * errors[1]


def test_counts_resist_gross_errors_and_leverage():
    rng, X = np.random.default_rng(0), sample(0)[1]
    y = rng.poisson(np.exp(2 + X @ COEF / 6))
    oracle = l2.fit(COUNTS, y[BAD:], X[BAD:], criterion=l2.MLE(), penalty=l2.Lasso())
    y[:6], y[6:BAD], X[6:BAD, 0] = 1000, 0, 10
    fit = l2.fit(COUNTS, y, X, penalty=l2.Lasso())
    assert error(fit.params["coef"], COEF / 6) < 1.5 * error(oracle.params["coef"], COEF / 6)


def test_an_outlier_is_not_excused_by_its_own_curvature():
    """An exponential's −log f curves as y does, which must not make a huge y plausible."""
    X = sample(0)[1][:, :20]
    y = np.random.default_rng(1).exponential(np.exp(X[:, 0])) + 1000 * (np.arange(ROWS) < BAD)
    fit = l2.fit(l2.Regression(l2.Exponential()), y, X, penalty=l2.Lasso())
    assert not fit.weights[:BAD].any() and fit.params["coef"][0] > 0.6


@pytest.mark.parametrize("alpha", [0.3, 1.0])
def test_a_stated_alpha_is_a_minimum_of_its_own_divergence(alpha):
    y, X = sample(0, "y")
    fit = l2.fit(LINE, y, X, criterion=l2.DPD(alpha), penalty=l2.Lasso())
    p = fit.params
    residual = y - p["intercept"] - X @ p["coef"]
    weight = np.exp(-alpha * (residual / p["scale"]) ** 2 / 2)
    gradient = -(weight * residual) @ X / fit.penalty_scales["X"]
    assert_optimal(
        gradient / np.abs(gradient).max() * fit.penalty.strength, p["coef"], fit.penalty, 1
    )
    np.testing.assert_allclose(fit.weights, weight, atol=1e-9)
    assert error(p["coef"]) < 1


def test_units_and_order_change_nothing():
    fit, (y, X), rng = fitted(l2.Lasso()), sample(0, "y"), np.random.default_rng(0)
    unit, order = 10 ** rng.uniform(-8, 8, len(COEF)), rng.permutation(ROWS)
    other = l2.fit(LINE, 1e-9 * (y[order] + 1e5), (X[order] + 100) * unit, penalty=l2.Lasso())
    assert other.penalty.strength == pytest.approx(fit.penalty.strength, rel=1e-6)
    np.testing.assert_allclose(other.params["coef"] * unit * 1e9, fit.params["coef"], atol=1e-6)


def test_the_choice_repeats_the_fit():
    fit = fitted(l2.Lasso())
    again = l2.fit(LINE, *sample(0, "y"), criterion=fit.criterion, penalty=fit.penalty)
    np.testing.assert_allclose(again.params["coef"], fit.params["coef"], atol=1e-7)


def test_absurd_values_are_only_outliers():
    y, X = sample(5)
    y[0], y[1], X[2], X[3, 0] = 1e300, -1e15, 1e200, -1e12
    fit = l2.fit(LINE, y, X, penalty=l2.Lasso())
    assert error(fit.params["coef"]) < 2 * error(LassoCV().fit(X[4:], y[4:]).coef_)


def test_rows_without_noise_are_recovered():
    X = sample(6)[1][:, :10]
    fit = l2.fit(LINE, X @ COEF[:10], X, penalty=l2.Lasso())
    np.testing.assert_allclose(fit.params["coef"], COEF[:10], atol=1e-5)


def test_a_rare_level_is_no_group_of_outliers():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": np.repeat(list("abcd"), [70, 40, 5, 5]), "x": rng.normal(size=ROWS)})
    frame["y"] = frame.g.map({"a": 0, "b": 0, "c": 40, "d": -30}) + frame.x + rng.normal(size=ROWS)
    frame.loc[:7, "y"] += 50
    frame.loc[20, "x"] = np.nan
    fit = l2.fit_formula("y ~ g + x", frame, penalty=l2.ElasticNet(), missing="drop")
    np.testing.assert_allclose(fit.params["coef"], [0, 40, -30, 1], atol=1.5)
    assert not fit.weights[[*range(8), 20]].any() and fit.weights[110:].min() > 0.5


def test_memory_follows_the_rows_and_not_the_square_of_the_columns():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(70, 2500))
    y = 3 * X[:, 0] + rng.normal(size=70)
    for penalty, criterion in ((l2.Lasso(), None), (l2.Ridge(1), l2.MLE())):
        tracemalloc.start()
        l2.fit(LINE, y, X, criterion=criterion, penalty=penalty)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 20 * X.nbytes  # a p × p matrix is 36 times X


# Ridge


@pytest.mark.parametrize(
    "matrix", [None, np.diff(np.eye(6), axis=0).T @ np.diff(np.eye(6), axis=0)]
)
def test_a_ridge_has_its_closed_form_and_degrees_of_freedom(matrix):
    y, X = sample(7)
    X = X[:, :6] * [1, 2, 3, 4, 5, 6]
    fit = l2.fit(LINE, y, X, criterion=l2.MLE(), penalty=l2.Ridge(0.4, matrix))
    centred = X - X.mean(0)
    form = np.diag(X.var(0)) if matrix is None else matrix
    solved = np.linalg.solve(centred.T @ centred + ROWS * 0.4 * form, centred.T)
    np.testing.assert_allclose(fit.params["coef"], solved @ y, atol=1e-7)
    assert fit.effective_df == pytest.approx(1 + np.trace(centred @ solved), abs=1e-4)


def test_a_ridges_sandwich_is_the_spread_of_its_estimates():
    X, rng = sample(8)[1][:, :6], np.random.default_rng(0)
    centred = X - X.mean(0)
    solved = np.linalg.solve(centred.T @ centred + ROWS * 0.1 * np.diag(X.var(0)), centred.T)
    ys = X @ COEF[:6] + 4 * rng.normal(size=(12, ROWS))
    fits = [l2.fit(LINE, y, X, criterion=l2.MLE(), penalty=l2.Ridge(0.1)) for y in ys]
    variance = np.mean([np.diag(fit.covariance("sandwich")) for fit in fits], 0)
    np.testing.assert_allclose(np.sqrt(variance[1:7]), 4 * np.linalg.norm(solved, axis=1), rtol=0.1)
    assert np.sqrt(variance[7]) == pytest.approx(4 / np.sqrt(2 * ROWS), rel=0.15)


@pytest.mark.parametrize("strength", [None, 30.0])
def test_a_ridges_intervals_allow_for_its_bias(strength):
    covered = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X, truth = rng.normal(size=(ROWS, 30)), rng.normal(0, 0.5, 30)
        y = X @ truth + rng.normal(size=ROWS) + 30 * (np.arange(ROWS) < 6)
        low, high = l2.fit(LINE, y, X, penalty=l2.Ridge(strength)).conf_int()["coef"].T
        covered.append((low < truth) & (truth < high))
    assert 0.9 < np.mean(covered) < 1


def test_a_penalised_spline_follows_a_peak_and_not_the_outliers():
    x, rng = np.linspace(0, 1, ROWS), np.random.default_rng(0)
    curve = np.exp(-(((x - 0.5) / 0.08) ** 2))
    B, D = BSpline.design_matrix(x, np.arange(-3, 26) / 22, 3), np.diff(np.eye(25), 2, axis=0)
    covered = []
    for y in curve + 0.03 * rng.normal(size=(4, ROWS)) + (np.arange(ROWS) % 13 == 5):
        fit = l2.fit(LINE, y, B.toarray(), penalty=l2.Ridge(matrix=D.T @ D))
        mean, low, high = fit.predict(interval="confidence")
        assert np.sqrt(np.mean((mean - curve) ** 2)) < 0.02
        covered.append((low < curve) & (curve < high))
    assert np.mean(covered) > 0.9


# After the fit


def test_a_lasso_offers_no_inference():
    fit = fitted(l2.Lasso())
    for found in (fit.stderr, fit.pvalues, fit.conf_int()):
        assert all(np.isnan(values).all() for values in found.values())
    text = " ".join(fit.summary().split())
    assert "none, as the penalty has selected the columns" in text
    assert f"{np.count_nonzero(fit.params['coef'])} of 150 coefficients are not 0" in text
    assert "by 10-fold cross-validation" in text and "badly" not in text
    for call in (fit.anova, lambda: fit.predict(interval="prediction"), lambda: l2.bootstrap(fit)):
        with pytest.raises(ValueError, match="penalty"):
            call()


def test_a_ridges_summary_has_errors_and_degrees_of_freedom():
    fit = fitted(l2.Ridge())
    assert all((values > 0).all() for values in fit.stderr.values())
    assert f"{fit.effective_df:.1f} effective degrees of freedom" in fit.summary()
    table = l2.compare(fit, fitted(l2.Lasso())).to_frame()
    assert table.index.tolist() == [1, 0] and "aic" not in table
    assert table.loc[0, "parameters"] == pytest.approx(fit.effective_df + 1)


@pytest.mark.parametrize("penalty", [l2.Lasso(), l2.Ridge(matrix=np.eye(len(COEF)))], ids=repr)
def test_a_penalised_fit_is_saved_whole(penalty, tmp_path):
    fit = fitted(penalty)
    fit.save(tmp_path / "wide.fit")
    for copy in (l2.load(tmp_path / "wide.fit"), pickle.loads(pickle.dumps(fit))):
        assert copy.penalty == fit.penalty and copy.summary() == fit.summary()
        for name in ("params", "stderr", "penalty_scales", "effective_df"):
            np.testing.assert_equal(getattr(copy, name), getattr(fit, name))


def test_a_path_holds_the_fit_at_each_strength():
    fit, (y, X) = fitted(l2.Lasso()), sample(0, "y")
    path = l2.fit_path(LINE, y, X, penalty=l2.Lasso())
    assert path.best.penalty == fit.penalty and not path.params["coef"][0].any()
    np.testing.assert_allclose(path.params["coef"][path.best_index], fit.params["coef"], atol=1e-7)
    assert path.to_frame().columns.tolist()[:3] == ["strength", "score", "parameter"]
    coefficients, scores = path.plot()
    assert "coef[0]" in coefficients.get_legend_handles_labels()[1]
    np.testing.assert_array_equal(scores.lines[0].get_ydata(), path.scores[::-1])
    assert fit.plot().get_xlabel() == "fitted mean"
    plt.close("all")

    some = l2.fit_path(LINE, y, X, penalty=l2.Lasso(), strengths=[fit.penalty.strength, 0.3])
    np.testing.assert_allclose(some.best.params["coef"], fit.params["coef"], atol=1e-7)


def test_every_route_gives_the_same_fit():
    expected, (y, X) = fitted(l2.Lasso()).params["coef"], sample(0, "y")
    fits = l2.fit_many(LINE, [y, np.full(ROWS, np.nan)], X, penalty=l2.Lasso())
    assert fits.status.tolist() == ["converged", "invalid"]
    np.testing.assert_allclose(fits.params["coef"][0], expected)
    np.testing.assert_allclose(clone(RobustRegressor(penalty=l2.Lasso())).fit(X, y).coef_, expected)


# Errors


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: l2.Lasso(-1), "at least 0"),
        (lambda: l2.Ridge(np.nan), "finite"),
        (lambda: l2.Lasso([0.1, 1]), "one number"),
        (lambda: l2.ElasticNet(l1_ratio=2), "from 0"),
        (lambda: l2.Ridge(matrix=np.ones((2, 3))), "square"),
        (lambda: l2.Ridge(matrix=[[1, 2], [0, 1]]), "symmetric"),
        (lambda: l2.Ridge(matrix=[[1, 2], [2, 1]]), "semi-definite, but has the eigenvalue -1"),
    ],
)
def test_a_bad_penalty_is_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": l2.Ridge(matrix=np.eye(3))}, r"needs \(150, 150\)"),
        ({"penalty": "lasso"}, r"must be Lasso\(\)"),
        ({"model": l2.Normal(), "X": None}, "no coefficients"),
        ({"model": l2.Mixture(LINE, 2)}, "no coefficients"),
        ({"fixed": {"coef": COEF}}, "no coefficients"),
        ({"criterion": l2.Trimmed()}, "Trimmed takes no `penalty`"),
        ({"restarts": 3}, "Leave out `start`, `restarts`"),
        ({"groups": np.arange(ROWS) // 4}, "takes no `groups`"),
        ({"y": l2.Chunks([sample(0)]), "X": None}, "takes no `Chunks`"),
        ({"y": np.arange(3.0), "X": np.eye(3)}, "needs at least 6"),
    ],
)
def test_what_cannot_take_a_penalty_says_so(options, message):
    y, X = sample(0)
    with pytest.raises((ValueError, TypeError), match=message):
        l2.fit(**{"model": LINE, "y": y, "X": X, "penalty": l2.Lasso(), **options})


@pytest.mark.parametrize(
    "options",
    [{"strengths": [1]}, {"penalty": l2.Lasso(1)}, {"penalty": l2.Lasso(), "alphas": [0.5]}],
)
def test_a_path_varies_one_thing(options):
    with pytest.raises(ValueError, match="A path of `strengths`"):
        l2.fit_path(LINE, *sample(0), **options)


@pytest.mark.parametrize("family", [l2.Normal(), l2.Poisson()])
def test_long_data_get_the_strength_that_a_walk_over_all_rows_would(family, monkeypatch):
    rng = np.random.default_rng(3)
    X = rng.normal(size=(4500, 8)) + rng.normal(size=(4500, 1))
    eta = 1 + X[:, :3] @ [0.5, -0.3, 0.03]
    y = rng.poisson(np.exp(eta)) if family.discrete else rng.normal(eta)
    y = y + 100 * (rng.random(4500) < 0.1)
    found = l2.fit(l2.Regression(family), y, X, penalty=l2.Lasso())
    monkeypatch.setattr("l2ejax.search.penalised.folds._ROWS_A_COLUMN", 10**6)
    walked = l2.fit(l2.Regression(family), y, X, penalty=l2.Lasso())
    np.testing.assert_allclose(found.penalty.strength, walked.penalty.strength, rtol=0.01)
    np.testing.assert_allclose(found.params["coef"], walked.params["coef"], atol=1e-3)
    np.testing.assert_allclose(found.params["coef"], [0.5, -0.3, 0.03, 0, 0, 0, 0, 0], atol=0.05)


@pytest.mark.parametrize("level_rows", [12, 12_000])
def test_long_data_lose_their_gross_errors_and_keep_a_level_of_any_size(level_rows):
    """With the common level, the first walk has only a sample of the rows."""
    rng, count = np.random.default_rng(4), 40_000
    X = np.c_[rng.normal(size=(count, 4)), np.arange(count) < level_rows]
    bad = rng.random(count) < 0.15
    y = X @ [1, -2, 0, 0, 12] + rng.normal(size=count) + 30 * bad
    fit = l2.fit(LINE, y, X, penalty=l2.Lasso())
    classical = np.linalg.lstsq(np.c_[np.ones(count), X][~bad], y[~bad])[0][1:]
    assert fit.weights[bad].max() == 0
    np.testing.assert_allclose(fit.params["coef"], classical, rtol=0.05, atol=0.02)


@pytest.mark.parametrize("step", [4.5, 6.0])
def test_ratings_that_are_mostly_one_value_have_the_slope_of_least_squares(step):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(400, 10))
    y = ((2 * X[:, 0] + rng.normal(size=400)) / step).round()
    miscoded = np.where(rng.random(400) < 0.05, 99, y)
    fit = l2.fit(l2.Regression(l2.Normal()), miscoded, X, penalty=l2.Lasso())
    assert fit.params["coef"][0] == pytest.approx(np.polyfit(X[:, 0], y, 1)[0], rel=0.25)
