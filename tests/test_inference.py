"""Clusters, tests, the delta method, intervals for predictions, and asymptotic theory."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import l2ejax as l2
from l2ejax.inference import clusters
from l2ejax.inference.leverage import representatives_of
from tests.passes import chunked

LINE = l2.Regression(l2.Normal())
STANDARD = {"loc": 0.0, "scale": 1.0}
GROUPS = np.arange(60) // 3


def sample(seed, shared=0.0):
    """60 rows. `shared` is the size of the error and predictor that a cluster has in common."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 3)) + shared * rng.normal(size=(20, 3))[GROUPS]
    return X @ [1, 2, 3] + rng.normal(size=60) + shared * rng.normal(size=20)[GROUPS], X


Y, X = sample(0, 1.0)
DESIGN = sm.add_constant(X)
COUNTS = np.random.default_rng(0).poisson(np.exp(1 + X @ [0.3, 0, -0.2]))


@pytest.fixture(scope="module")
def fit():
    return l2.fit(LINE, Y, X)


def poisson_fits(**options):
    ours = l2.fit(l2.Regression(l2.Poisson()), COUNTS, X, criterion=l2.MLE())
    return ours, sm.GLM(COUNTS, DESIGN, sm.families.Poisson()).fit(tol=1e-12, **options)


# The jackknife


def test_a_row_that_nearly_decides_the_fit_gets_the_move_of_a_refit():
    *X, y = l2.datasets.load("stackloss").values()
    X, options = np.column_stack(X), {"criterion": l2.DPD(0.5)}
    fit = l2.fit(LINE, y, X, **options)
    options |= {"start": fit.params, "restarts": 0}
    refits = [l2.fit(LINE, np.delete(y, i), np.delete(X, i, 0), **options) for i in range(21)]
    spread = np.std([each.to_frame()["estimate"] for each in refits], axis=0) * np.sqrt(20)
    assert_allclose(fit.to_frame()["stderr"], spread, rtol=0.25)


def test_the_jackknife_of_a_mean_is_the_textbook_error():
    y = l2.datasets.load("newcomb")["time"]
    fit = l2.fit(l2.Normal(), y, criterion=l2.MLE())
    assert fit.stderr["loc"] == pytest.approx(y.std(ddof=1) / len(y) ** 0.5, rel=0.02)


def test_the_jackknife_of_least_squares_is_hc3():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(40, 1))
    y = x[:, 0] + rng.standard_t(2, 40)
    hc3 = sm.OLS(y, sm.add_constant(x)).fit(cov_type="HC3").bse
    assert_allclose(
        errors_of(l2.fit(LINE, y, x, criterion=l2.MLE())), hc3 * (39 / 40) ** 0.5, rtol=0.02
    )


def test_intervals_rest_on_the_events_among_censored_rows():
    life = 600 * np.random.default_rng(0).weibull(1.2, (150, 100))
    samples = [l2.Censored.right(np.minimum(y, 60), y < 60) for y in life if (y < 60).sum() > 2]
    low, high = l2.fit_many(l2.Weibull(), samples).conf_int()["shape"].T
    assert np.mean((low < 1.2) & (high > 1.2)) > 0.88


def test_rows_without_weight_leave_a_censored_fits_errors_alone():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 2))
    y = 1 + X @ [1, 2] + rng.normal(size=500)
    limit = np.quantile(y, 0.93)
    y[:50] += 1000
    y = l2.Censored.left(np.maximum(y, limit), y < limit)
    assert_allclose(
        errors_of(l2.fit(LINE, y, X)), errors_of(l2.fit(LINE, y[50:], X[50:])), rtol=0.1
    )


def test_in_small_samples_the_jackknife_widens_the_sandwich_but_never_dwarfs_it():
    rng = np.random.default_rng(0)
    fits = [l2.fit(LINE, rng.normal(size=21), rng.normal(size=(21, 3))) for _ in range(100)]
    ratios = np.sqrt([np.diag(fit.covariance() / fit.covariance("sandwich")) for fit in fits])
    assert np.median(ratios) > 1.1 and ratios.max() < 20


# Rows that decide their own fit


def levels(*sizes):
    return np.repeat(np.eye(len(sizes)), sizes, axis=0)[:, 1:]


def errors_of(fit):
    return np.append(fit.stderr["intercept"], fit.stderr["coef"])


@pytest.mark.parametrize("criterion", [l2.MLE(), l2.L2E(), None, l2.Trimmed()])
@pytest.mark.parametrize("size", [1, 2])
def test_a_small_level_has_the_error_of_least_squares(criterion, size):
    y, x = np.random.default_rng(1).normal(size=60), levels(size, 20, 20, 20 - size)
    fit = l2.fit(LINE, y, x, criterion=criterion)
    expected = sm.OLS(y, sm.add_constant(x)).fit().bse
    assert_allclose(errors_of(fit), expected, rtol=0.3)
    assert fit.wald_test("coef").df == 3 and "model's variance" in fit.summary()
    if size == 1 and criterion == l2.MLE():
        assert fit.stderr["intercept"] == pytest.approx(expected[0], rel=1e-3)
        assert_allclose(errors_of(fit.clustered(GROUPS)), errors_of(fit), rtol=0.15)


def test_small_levels_reject_a_true_null_at_about_the_stated_rate():
    y, sizes = np.random.default_rng(0).normal(size=(500, 60)), np.arange(500) % 5 + 1
    x = np.array([levels(20, 20, 20 - size, size) for size in sizes])
    fits = l2.fit_many(LINE, y, x, criterion=l2.DPD(0.3), restarts=4)
    low, high = fits.conf_int()["coef"][:, 2].T
    assert 0.03 < np.mean((low > 0) | (high < 0)) < 0.08
    for member in range(5):
        single = l2.fit(LINE, y[member], x[member], criterion=l2.DPD(0.3), restarts=4)
        assert_allclose(fits.stderr["coef"][member], single.stderr["coef"], rtol=1e-5)


@pytest.mark.parametrize("criterion", [l2.MLE(), l2.Trimmed()])
def test_small_levels_among_many_rows_take_no_pass(criterion):
    x = levels(70_000, 1, 2, 40)
    y = np.random.default_rng(0).normal(size=len(x))
    fit = l2.fit(LINE, chunked(30_000, y, x), criterion=criterion)
    assert_allclose(fit.stderr["coef"], [1, 2**-0.5, 40**-0.5], rtol=0.3)
    passes = fit.source.passes
    assert representatives_of(fit.source).weight.sum() == pytest.approx(len(y))
    assert fit.source.passes == passes


def test_frequencies_are_repeated_rows_in_small_levels():
    x, copies = levels(1, 2, 18, 19), np.resize([2, 1], 40)
    weighted = l2.fit(LINE, Y[:40], x, criterion=l2.DPD(0.3), sample_weight=copies)
    repeated = l2.fit(LINE, Y[:40].repeat(copies), x.repeat(copies, 0), criterion=l2.DPD(0.3))
    assert_allclose(weighted.covariance(), repeated.covariance(), rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("criterion", [l2.MLE(), l2.L2E()])
def test_a_saturated_table_has_the_textbook_errors(criterion):
    counts = np.array([400, 730, 55, 90])
    fit = l2.fit(l2.Regression(l2.Poisson()), counts, levels(1, 1, 1, 1), criterion=criterion)
    expected = np.sqrt(1 / 400 + 1 / counts[1:])
    assert_allclose(fit.stderr["coef"], expected, rtol=0.02)
    assert_allclose(np.ptp(fit.conf_int()["coef"], axis=1), 3.92 * expected, rtol=0.02)
    test = fit.wald_test("coef", np.log(counts[1:] / 420))
    assert test.pvalue == pytest.approx(stats.chi2.sf(test.statistic, 3))


def test_overdispersion_elsewhere_widens_the_error_of_a_lone_count():
    y, x = np.random.default_rng(0).negative_binomial(10, 1 / 6, 60), levels(20, 20, 19, 1)
    fit = l2.fit(l2.Regression(l2.Poisson()), y, x, criterion=l2.MLE())
    quasi = sm.GLM(y, sm.add_constant(x), sm.families.Poisson()).fit(scale="X2")
    assert quasi.scale > 4 and fit.stderr["coef"][2] == pytest.approx(quasi.bse[3], rel=0.05)


def test_grouped_trials_have_the_errors_of_single_trials():
    x, trials = X[:12], np.arange(30, 42)
    y = stats.binom.ppf((np.arange(12) * 5 % 12 + 0.5) / 12, trials, 0.4).astype(int)
    fit = l2.fit(l2.Regression(l2.Binomial()), y, x, criterion=l2.MLE(), fixed={"trials": trials})
    each = np.concatenate([np.arange(n) < k for k, n in zip(y, trials, strict=True)])
    expected = sm.Logit(each, sm.add_constant(x.repeat(trials, 0))).fit(disp=0).bse
    assert_allclose(errors_of(fit), expected, rtol=1e-3)


# Clusters


def test_the_plain_cluster_sandwich_is_that_of_statsmodels():
    ours = l2.fit(LINE, Y, X, criterion=l2.MLE(), groups=GROUPS).covariance("sandwich")
    options = {"cov_type": "cluster", "cov_kwds": {"groups": GROUPS, "use_correction": False}}
    assert_allclose(ours[:4, :4], sm.OLS(Y, DESIGN).fit(**options).cov_params(), rtol=1e-6)


def test_many_clusters_get_the_correction_of_statsmodels(monkeypatch):
    monkeypatch.setattr(clusters, "JACKKNIFE_ROWS", 10)
    ours, theirs = poisson_fits(cov_type="cluster", cov_kwds={"groups": GROUPS})
    assert_allclose(ours.clustered(GROUPS).covariance(), theirs.cov_params(), rtol=1e-6)


def test_the_cluster_jackknife_is_near_refitting_without_each_cluster():
    ours, _ = poisson_fits()
    refits = [
        sm.GLM(COUNTS[g != GROUPS], DESIGN[g != GROUPS], sm.families.Poisson()).fit().params
        for g in range(20)
    ]
    errors = ours.clustered(GROUPS).to_frame()["stderr"]
    assert_allclose(errors, np.std(refits, axis=0) * np.sqrt(19), rtol=0.03)


def test_clusters_of_one_row_change_nothing_and_copies_add_nothing(fit):
    assert_allclose(fit.clustered(np.arange(60)).covariance(), fit.covariance(), rtol=1e-7)
    once = l2.fit(LINE, Y[:30], X[:30], criterion=l2.DPD(0.3), groups=np.arange(30))
    for y, x, weight in [(Y[:30].repeat(2), X[:30].repeat(2, 0), None), (Y[:30], X[:30], [2] * 30)]:
        groups = np.arange(30).repeat(len(y) // 30)
        twice = l2.fit(LINE, y, x, criterion=l2.DPD(0.3), sample_weight=weight, groups=groups)
        assert_allclose(twice.covariance(), once.covariance(), rtol=1e-4)


def test_cluster_intervals_cover_where_plain_ones_do_not():
    covered = []
    for seed in range(100):
        plain = l2.fit(LINE, *sample(seed, 3.0), criterion=l2.MLE(), restarts=1)
        ends = np.array([each.conf_int()["coef"] for each in (plain, plain.clustered(GROUPS))])
        covered.append((ends[..., 0] < [1, 2, 3]) & (ends[..., 1] > [1, 2, 3]))
    plain, clustered = np.mean(covered, axis=(0, 2))
    assert plain < 0.85 and 0.92 <= clustered <= 0.995


def test_labels_of_any_type(fit):
    text = [f"site {g}" for g in GROUPS]
    dates = GROUPS.astype("datetime64[D]")
    mixed = [(g, "a") if g % 2 else g for g in GROUPS.tolist()]
    for groups in (text, dates, mixed, pd.Categorical(text), pl.Series(text), GROUPS[:, None] / 7):
        assert_allclose(fit.clustered(groups).covariance(), fit.clustered(GROUPS).covariance())
    assert "20 clusters, t(19)" in fit.clustered(text).summary()


def test_groups_follow_dropped_rows():
    y, groups = np.where(GROUPS == 2, np.nan, Y), np.where(GROUPS == 2, None, GROUPS)
    dropped = l2.fit(LINE, y, X, missing="drop", groups=groups)
    removed = l2.fit(LINE, Y[GROUPS != 2], X[GROUPS != 2], groups=GROUPS[GROUPS != 2])
    assert_allclose(dropped.covariance(), removed.covariance())


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (GROUPS[1:], "`groups` has 59 rows"),
        (np.zeros(60), "one cluster"),
        (np.where(np.arange(60) == 7, np.nan, GROUPS), "no label at row 7"),
        (np.ones((60, 2)), "one label a row"),
        (pd.Series(GROUPS)[::-1], "indexes of `y` and `groups` disagree"),
    ],
)
def test_bad_groups(groups, message):
    with pytest.raises(ValueError, match=message):
        l2.fit(LINE, pd.Series(Y), X, groups=groups)


# Functions of the parameters


def test_every_form_of_a_linear_hypothesis_gives_the_textbook_test(fit):
    gap, covariance = fit.params["coef"] - [1, 2, 3], fit.covariance()[1:4, 1:4]
    statistic = gap @ np.linalg.solve(covariance, gap)
    for test in [
        fit.wald_test("coef", [1, 2, 3]),
        fit.wald_test(fit.names[1:4], [1, 2, 3]),
        fit.wald_test({"coef": [1, 2, 3]}),
        fit.wald_test({"coef[2]": 3, "coef[0]": 1, "coef[1]": 2}),
        fit.wald_test(np.eye(5)[1:4], [1, 2, 3]),
        fit.wald_test(np.eye(5)[[1, 2, 3, 3]], [1, 2, 3, 3]),
        fit.wald_test(lambda p: 1e-9 * (p["coef"] - jnp.array([1, 2, 3]))),
    ]:
        assert (test.statistic, test.df) == (pytest.approx(statistic), 3)
        assert test.pvalue == pytest.approx(stats.f.sf(statistic / 3, 3, 55))
    assert fit.wald_test("intercept").pvalue == pytest.approx(fit.pvalues["intercept"])


def test_a_formulas_term_is_tested_jointly():
    frame = pd.DataFrame({"y": Y, "x": X[:, 0], "g": np.resize(["a", "b", "c"], 60)})
    fit = l2.fit_formula("y ~ g + x", frame)
    assert fit.wald_test("g") == fit.wald_test(["g[T.b]", "g[T.c]"])


def test_the_delta_method_on_a_ratio(fit):
    (a, b, _), covariance = fit.params["coef"], fit.covariance()[1:3, 1:3]
    slopes = np.array([1 / b, -a / b**2])
    error = np.sqrt(slopes @ covariance @ slopes)
    ratio = fit.delta(lambda p: p["coef"][0] / p["coef"][1])
    assert_allclose([ratio.estimate, ratio.stderr], [a / b, error])
    assert_allclose(ratio.conf_int(0.9), stats.t.interval(0.9, 55, a / b, error))
    test = fit.wald_test(lambda p: p["coef"][0] / p["coef"][1], 0.5)
    assert test.statistic == pytest.approx(((a / b - 0.5) / error) ** 2)
    both = fit.delta(lambda p: [p["intercept"], jnp.log(p["scale"])])
    assert_allclose(
        both.stderr, [fit.stderr["intercept"], fit.stderr["scale"] / fit.params["scale"]]
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("intercpt",), ValueError, "Did you mean 'intercept'"),
        ((np.eye(3),), ValueError, "a column for each of 'intercept'"),
        (("coef", [1, 2]), ValueError, r"`value` has shape \(2,\)"),
        ((["scale", "scale"], [1, 2]), ValueError, "contradict"),
        ((lambda p: 1.0,), ValueError, "does not depend"),
        ((lambda p: np.log(p["scale"]),), TypeError, "jax.numpy"),
    ],
)
def test_bad_hypotheses(fit, arguments, error, message):
    with pytest.raises(error, match=message):
        fit.wald_test(*arguments)


# Predictions


def test_normal_intervals_are_students(fit):
    mean, low, high = fit.predict(X[:5], interval="confidence", level=0.9)
    variance = np.einsum("ia,ab,ib->i", DESIGN[:5], fit.covariance()[:4, :4], DESIGN[:5])
    assert_allclose([low, high], stats.t.interval(0.9, 55, fit.predict(X[:5]), np.sqrt(variance)))
    spread = np.sqrt(variance + fit.params["scale"] ** 2 * 60 / 55)
    ends = fit.predict(X[:5], interval="prediction")[1:]
    assert_allclose(ends, stats.t.interval(0.95, 55, mean, spread))


def test_intervals_keep_their_digits_far_from_the_origin(fit):
    far = l2.fit(LINE, Y, X + 1e9)
    near = fit.predict(X[:5], interval="confidence")
    assert_allclose(far.predict(X[:5] + 1e9, interval="confidence"), near, atol=1e-4)


def test_intervals_for_counts_stay_in_range_and_cover():
    fit, _ = poisson_fits()
    mean, low, high = fit.predict(X, interval="confidence")
    error = np.sqrt(np.einsum("ia,ab,ib->i", DESIGN, fit.covariance(), DESIGN))
    assert_allclose(np.log([low, high]), stats.t.interval(0.95, 56, np.log(mean), error))
    _, low, high = fit.predict(X, interval="prediction")
    assert (low >= 0).all() and (high == high.round()).all()
    truth = stats.poisson(np.exp(1 + X @ [0.3, 0, -0.2]))
    assert 0.95 <= np.mean(truth.cdf(high) - truth.cdf(low - 1)) <= 0.995


# Asymptotic theory


def test_example_4_1():
    covariance = l2.asymptotic_covariance(l2.Normal(), {"loc": 5, "scale": 2}, l2.L2E())
    assert_allclose(covariance / 4, np.diag([1.539601, 0.924090]), atol=1e-6)


def test_the_normal_efficiencies():
    found = l2.efficiency(l2.Normal(), STANDARD, [0.1, 0.25, 0.5, 1])
    assert_allclose(100 * found["loc"], [98.76, 94.06, 83.81, 64.95], atol=0.006)
    assert_allclose(100 * found["scale"], [97.56, 88.84, 73.06, 54.11], atol=0.006)


def test_a_slope_has_the_variance_of_a_location():
    truth = {"intercept": 0, "coef": [1, 2, 3], "scale": 1}
    expected = (1 + 0.25 / 2) ** 1.5 * np.linalg.inv(DESIGN.T @ DESIGN / 60)
    assert_allclose(l2.asymptotic_covariance(LINE, truth, 0.5, X)[:4, :4], expected, rtol=1e-6)


def test_the_exponential_variance_of_basu_and_others():
    a = 0.4
    k = (1 + 4 * a**2) / (1 + 2 * a) ** 3 - a**2 / (1 + a) ** 4
    found = l2.efficiency(l2.Exponential(), {"scale": 3}, a)["scale"]
    assert found == pytest.approx(((1 + a**2) / (1 + a) ** 3) ** 2 / k, rel=1e-6)


def test_example_3_2():
    x = np.append(np.linspace(-5, 5, 21), 1e3)
    found = l2.influence(l2.Normal(), STANDARD, [0, 1], x)
    bell = np.exp(-(x**2) / 2)
    assert_allclose(found["loc"], [x, 2**1.5 * x * bell], atol=1e-6)
    scale = 2**2.5 / 3 * (2**-1.5 + (x**2 - 1) * bell)
    assert_allclose(found["scale"], [(x**2 - 1) / 2, scale], atol=1e-6)


@pytest.mark.parametrize(
    ("model", "params", "alpha", "message"),
    [
        (l2.Normal(), {"loc": 0}, 1, "lacks 'scale'"),
        (l2.Normal(), {"loc": 0, "scale": 1, "df": 1}, 1, "names 'df'"),
        (l2.Normal(), {"loc": 0, "scale": -1}, 1, "is -1.0, but must be"),
        (l2.Normal(), STANDARD, -1, "`alpha` must be"),
        (l2.Uniform(), {"low": 0, "high": 1}, 1, "moving support"),
    ],
)
def test_bad_theory(model, params, alpha, message):
    with pytest.raises(ValueError, match=message):
        l2.efficiency(model, params, alpha)
