"""The default on real data, and on each kind of sample that a fixed α gets wrong."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.random import default_rng as rng
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from scipy import optimize, stats
from scipy.special import expit

import l2ejax as l2
from l2ejax.inputs.rows import PREDICTORS, Rows
from l2ejax.search import descent, minima, remote, solving

LINE = l2.Regression(l2.Normal())
COUNTS = l2.NegativeBinomial()


def data(name):
    return pd.read_csv(Path(__file__).parent / "data" / f"{name}.csv")


def flagged(fit):
    return set(np.flatnonzero(fit.outliers()) + 1)


def said(fit):
    return " ".join(fit.summary().split())


def test_the_estimate_maximises_the_documented_objective():
    y = np.r_[rng(0).gamma(2.0, 3.0, 95), rng(1).uniform(300, 400, 5)]
    fit = l2.fit(l2.Gamma(), y)
    alpha, t = fit.criterion.alpha, np.linspace(-30, 10, 8001)

    def objective(logs):
        law = stats.loggamma(np.exp(logs[0]), loc=logs[1])  # of log y
        integral = np.trapezoid(law.pdf(t) ** (1 + alpha), t)
        mean = np.mean(law.pdf(np.log(y)) ** alpha)
        return -(1 + 1 / alpha) * mean / integral ** (alpha / (1 + alpha))

    best = optimize.minimize(objective, np.log([2.0, 3.0]), tol=1e-10)
    assert_allclose([fit.params["shape"], fit.params["scale"]], np.exp(best.x), rtol=1e-5)
    assert fit.objective == pytest.approx(best.fun, rel=1e-9)
    assert fit.weights[95:].max() < 1e-3 < 0.8 < np.median(fit.weights)


def test_its_efficiency_and_influence_are_those_of_the_normalised_loss():
    """On the log scale a lognormal is a normal, whose γ-estimator has closed forms."""
    alpha, truth, z = 0.3, {"loc": 1.0, "scale": 2.0}, np.array([-1.0, 0.5, 3.0])
    found = l2.efficiency(l2.LogNormal(), truth, l2.Adaptive(alpha))
    assert found["loc"] == pytest.approx((1 + 2 * alpha) ** 1.5 / (1 + alpha) ** 3, rel=1e-5)
    found = l2.influence(l2.LogNormal(), truth, l2.Adaptive(alpha), np.exp(1 + 2 * z))
    pull = (1 + alpha) ** 1.5 * np.exp(-alpha * z**2 / 2)
    assert_allclose(found["loc"], 2 * z * pull, rtol=1e-5)
    assert_allclose(found["scale"], ((1 + alpha) * z**2 - 1) * pull, rtol=1e-5)


def test_a_spline_stays_within_its_data():
    boston = data("boston")
    fit = l2.fit_formula("nox ~ bs(dis, df=4)", boston)
    assert 0.3 < fit.predict().min() < fit.predict().max() < 0.9
    assert fit.problem.bases == (0, 1, 2, 3)


def test_epilepsy_agrees_with_both_of_rs_fits():
    fit = l2.fit_formula("Ysum ~ Age10 + Base4*Trt", data("epilepsy"), family=l2.Poisson())
    assert fit.to_frame().estimate["Base4"] == pytest.approx(0.085, abs=0.025)  # glm and glmrob
    assert fit.predict().sum() == pytest.approx(1950, rel=0.25)
    assert "describes the data badly: the counts vary" in said(fit)


def test_clean_curves_of_16_points_agree_with_nls():
    def curve(p, x):
        return p["top"] / (1 + jnp.exp((p["middle"] - jnp.log(x[0])) / p["width"]))

    declared = {"top": constraints.real, "middle": constraints.real, "width": constraints.positive}
    model = l2.Regression(l2.Normal(), function=curve, parameters=declared)
    tops = [
        l2.fit(model, run.density, run.conc).params["top"]
        for _, run in data("dnase").groupby("Run")
    ]
    assert_allclose(tops, [3.02, 2.72, 2.35], rtol=0.2)


@pytest.mark.parametrize(
    ("name", "known", "doubtful"),
    [
        ("wood", {4, 6, 8, 19}, set()),
        ("phones", set(range(15, 21)), {14, 21}),
        ("aircraft", {22}, {16}),
    ],
)
def test_rousseeuw_and_leroys_outliers(name, known, doubtful):
    table = data(name)
    assert flagged(l2.fit(LINE, table.iloc[:, -1], table.iloc[:, :-1])) - doubtful == known


def test_masked_rows_of_a_small_multivariate_sample():
    found = flagged(l2.fit(l2.MultivariateNormal(), data("wood").iloc[:, :5]))
    assert {4, 6, 8, 19} <= found and len(found) <= 7


@pytest.mark.parametrize("n", [500, 20_000])
@pytest.mark.parametrize(("share", "shift"), [(0.4, 8), (0.3, 50)])
def test_a_large_group_neither_moves_nor_widens_the_fit(n, share, shift):
    y, bad = rng(n).normal(size=n), int(share * n)
    fit = l2.fit(l2.Normal(), y + shift * (np.arange(n) < bad))
    assert fit.params == pytest.approx(
        {"loc": y[bad:].mean(), "scale": y[bad:].std()}, abs=2 / n**0.5
    )


def test_skewed_data_in_any_units_with_outliers_and_impossible_rows():
    y = rng(0).gamma(0.15, 1.0, 500)
    shape, _, scale = stats.gamma.fit(y[50:350], floc=0)
    y[:50], y[350:] = 1000, 0
    for unit in (1, 1e9):
        fit = l2.fit(l2.Gamma(), unit * y)
        assert fit.params == pytest.approx({"shape": shape, "scale": unit * scale}, rel=0.1)
        assert fit.weights[:50].max() < 1e-6 and not fit.weights[350:].any()


def moved_logistic(seed):
    x = rng(seed).normal(size=500)
    y = rng(seed + 1).binomial(1, expit(x))
    return y, x + 8 * (np.arange(500) < 50)


def test_rows_with_a_wrong_predictor_are_set_aside():
    model, (y, x) = l2.Regression(l2.Binomial()), moved_logistic(0)
    fit = l2.fit(model, y, pd.DataFrame({"dose": x}))
    good = l2.fit(model, y[50:], x[50:], criterion=l2.MLE())
    assert_allclose(fit.params["coef"], good.params["coef"], rtol=0.03)
    assert_allclose(fit.stderr["coef"], good.stderr["coef"], rtol=0.06)
    assert_allclose(fit.clustered(np.arange(500)).stderr["coef"], fit.stderr["coef"], rtol=0.03)
    assert not fit.weights[:50].any() and fit.weights[50:].all()
    assert "50 row(s) beyond a gap in 'dose'" in said(fit)
    assert "badly" not in said(l2.fit(model, y[50:], x[50:]))
    assert_allclose(l2.fit(model, y, x, criterion=fit.criterion).params["coef"], fit.params["coef"])


def test_a_batch_sets_aside_what_single_fits_do():
    model, samples = l2.Regression(l2.Binomial()), [moved_logistic(seed) for seed in (0, 2)]
    samples.append((samples[0][0], rng(0).normal(size=500)))
    ys, xs = map(np.array, zip(*samples, strict=True))
    fits, singles = (
        l2.fit_many(model, ys, xs[..., None]),
        [l2.fit(model, *each) for each in samples],
    )
    assert_allclose(fits.params["coef"], [fit.params["coef"] for fit in singles], rtol=1e-6)
    assert_allclose(fits.stderr["coef"], [fit.stderr["coef"] for fit in singles], rtol=1e-5)


def test_far_predictors_that_agree_are_kept():
    x = rng(0).normal(size=100) + 30 * (np.arange(100) < 10)
    y = x + rng(1).normal(size=100)
    fit = l2.fit(LINE, y, x)
    assert fit.weights[:10].min() > 0.5
    assert fit.stderr["coef"][0] == pytest.approx(stats.linregress(x, y).stderr, rel=0.4)


def test_overdispersed_counts_keep_all_their_rows():
    x = rng(0).normal(size=200)
    y = rng(1).poisson(1e5 * np.exp(0.5 * x) * rng(2).gamma(11, 1 / 11, 200))
    fit = l2.fit(l2.Regression(l2.Poisson()), y, x)
    assert np.median(fit.weights) > 0.9
    assert abs(fit.params["coef"][0] - 0.5) < 3 * fit.stderr["coef"][0] < 0.15


def counts_with_zeros(law):
    """Sixteen samples of y and X. The law is a negative binomial, or the share that is not 0."""
    draw = rng(0)
    X = draw.standard_normal((16, 60, 2))
    mean = np.exp(4 + X @ [0.4, -0.2])
    if law == "dispersed":
        y = draw.poisson(mean * draw.gamma(1 / 6, 6, mean.shape)) * 1.0
    else:
        y = np.round(mean * draw.gamma(3, 1 / 3, mean.shape)) * (draw.random(mean.shape) < law)
    return zip(y, X, strict=True)


@pytest.mark.parametrize("law", ["dispersed", 0.6, 0.35])
def test_a_long_tail_does_not_take_in_gross_counts(law):
    for y, X in counts_with_zeros(law):
        y[:6] += 20 * y.max()
        for fit in l2.fit(l2.Regression(COUNTS), y, X), l2.fit(COUNTS, y):
            assert np.median(fit.predict()) < 2 * y[6:].mean()


def test_a_majority_of_zeros_is_not_fitted_alone():
    for y, X in counts_with_zeros(0.35):
        assert 0.5 < l2.fit(l2.Regression(COUNTS), y, X).predict().mean() / y.mean() < 2


def test_zeros_beside_large_counts_keep_their_mean_by_every_route(tmp_path):
    y = np.round(rng(0).gamma(5, 300, 200)) * (rng(1).random(200) < 0.57)
    dirty = np.r_[y, np.full(20, 1e5)]
    clean, fit = l2.fit(COUNTS, y), l2.fit(COUNTS, dirty)
    for each in clean, fit:
        assert 0.5 < each.params["mean"] / y.mean() < 2  # the family is wrong, so they differ
    without = l2.fit(COUNTS, y, criterion=fit.criterion)
    assert fit.params["mean"] == pytest.approx(without.params["mean"], rel=1e-4)
    assert "20 row(s) beyond a gap in 'y'" in said(fit)
    fit.save(tmp_path / "fit")
    assert said(l2.load(tmp_path / "fit")) == said(fit)
    streamed = l2.fit(COUNTS, l2.Chunks(np.split(dirty, 4)))
    for other in streamed, l2.fit_many(COUNTS, [dirty, dirty]):
        assert_allclose(other.params["mean"], fit.params["mean"], rtol=1e-4)
        assert_allclose(other.stderr["mean"], fit.stderr["mean"], rtol=1e-3)


def test_a_density_of_counts_keeps_a_hump_beyond_a_gap():
    def log_density(p, y):
        poisson = jax.scipy.stats.poisson.logpmf(y, p["rate"]) + jnp.log1p(-p["zeros"])
        return jnp.where(y == 0, jnp.logaddexp(jnp.log(p["zeros"]), poisson), poisson)

    parameters = {"zeros": constraints.unit_interval, "rate": constraints.positive}
    model = l2.Density(log_density, parameters, support=constraints.nonnegative_integer)
    y = rng(0).poisson(5000, 500) * (rng(1).random(500) < 0.7)
    fit = l2.fit(model, y)
    assert abs(fit.params["zeros"] - 0.3) < 3 * fit.stderr["zeros"] < 0.1


def test_a_stated_alpha_is_kept_and_the_chosen_one_repeats_the_fit():
    y, x = rng(0).standard_t(2, (8, 100)), rng(1).normal(size=100)
    for each in y:
        fit = l2.fit(LINE, each, x)
        again = l2.fit(LINE, each, x, criterion=fit.criterion)
        assert again.criterion == fit.criterion and again.objective == fit.objective
    fit = l2.fit(LINE, y[0], x, criterion=l2.Adaptive(0.27))
    z = (y[0] - fit.predict()) / fit.params["scale"]
    assert_allclose(np.exp(-0.27 * z**2 / 2) * z @ np.c_[np.ones(100), x], 0, atol=1e-6)


def test_the_summary_doubts_only_what_deserves_it():
    x, noise = rng(0).normal(size=(2, 500))
    clean = said(l2.fit(LINE, 10 + x + noise, x))
    assert "alpha fell from 0.5 to 0.1 for efficiency" in clean
    assert not any(words in clean for words in ("badly", "total", "Another"))
    far = np.arange(500) < 100
    assert "Another" not in said(l2.fit(LINE, x + noise - 50 * far, x + 10 * far))
    costs = np.exp(2 * noise)
    fit = l2.fit(LINE, costs, x)
    assert "describes the data badly" in said(fit)
    assert f"add up to {fit.predict().sum() / costs.sum():.0%} of the total" in said(fit)


def test_two_equal_populations_are_rivals():
    x, noise = rng(0).normal(size=(2, 500))
    y = x * np.resize([5, -5], 500) + noise / 5
    assert "Another sound minimum disagrees" in said(l2.fit(LINE, y, x, criterion=l2.L2E()))


@pytest.mark.parametrize("law", [stats.norm(), stats.expon(), stats.lognorm(1), stats.uniform()])
def test_a_tail_has_no_gap_and_a_group_has_one(law):
    distance, every = abs(law.rvs((200, 300), rng(0)) - law.median()), remote.Groups(True, True)
    assert np.isfinite(remote.edges(distance, np.ones(300), every).cluster).mean() < 0.03
    distance[:, :30] += 3 * distance.max(1, keepdims=True)
    edge = remote.edges(distance, np.ones(300), every).cluster
    assert np.mean((distance > edge).sum(1) == 30) > 0.97


def test_gaps_count_frequencies_as_rows():
    distance, every = np.r_[rng(0).exponential(size=40), 30.0], remote.Groups(False, True)
    for copies in (2, 3):
        counts = np.r_[np.ones(40, int), copies]
        edge = remote.edges(distance, counts * 1.0, every).cluster
        assert edge == remote.edges(distance.repeat(counts), np.ones(40 + copies), every).cluster
        assert np.isfinite(edge) == (copies == 3)


@pytest.mark.parametrize("n", [500, 4000])
def test_a_moved_tenth_is_fenced_off_though_its_tail_meets_the_rest(n):
    y, x = rng(0).normal(size=(2, 100, n))
    x[:, : n // 10] += 8
    rows = Rows(y, {PREDICTORS: x[..., None]}, np.ones_like(y))
    low, high = remote.fences(rows, np.zeros(y.shape, bool), abs(y), ())
    assert (high[:, 1] < 6).all() and (high[:, 1] > 3).all() and (low[:, 1] < -3).all()


def doses(seed, slope):
    """Five doses, of which the last is far from the others, and a second predictor."""
    draw = rng(seed)
    X = np.c_[draw.normal(size=100), np.repeat([0, 1, 2, 5, 100.0], 20)]
    return 1 + X @ [1, slope] + draw.normal(size=100), X


@pytest.mark.parametrize("slope", [0.05, 1.0])
def test_a_clean_top_dose_counts(slope):
    ys, X = map(np.array, zip(*(doses(seed, slope) for seed in range(100)), strict=True))
    found = l2.fit_many(l2.Regression(l2.Normal()), ys, X).params["coef"][:, 1]
    # Least squares has an error of 0.0026 with the top dose, and 0.06 without it.
    assert (abs(found - slope) > 0.013).sum() <= 2


def test_a_top_dose_off_the_line_is_given_up_with_a_note():
    y, X = doses(0, 1.0)
    y[80:] -= 90
    fit = l2.fit(l2.Regression(l2.Normal()), y, X)
    assert fit.params["coef"][1] == pytest.approx(1, abs=0.2)
    assert "beyond a gap in 'X[:, 1]'" in said(fit)


def test_a_lasso_keeps_a_clean_top_dose():
    for seed in range(6):
        y, X = doses(seed, 0.05)
        X = np.c_[X, rng(seed + 50).normal(size=(100, 6))]
        fit = l2.fit(l2.Regression(l2.Normal()), y, X, penalty=l2.Lasso())
        assert fit.params["coef"][1] == pytest.approx(0.05, abs=0.013)


def test_a_few_large_counts_among_zeros_are_the_family_of_a_zero_inflated_model():
    draw = rng(0)
    X = draw.normal(size=(500, 2))
    y = draw.poisson(np.exp(3 + X @ [0.5, -0.3])) * (draw.random(500) < 0.03)
    fit = l2.fit(l2.Regression(l2.ZeroInflated(l2.Poisson())), y, X)
    assert (fit.params["zero_prob"], fit.params["intercept"]) == pytest.approx((0.97, 3), abs=0.2)


def test_a_fit_that_is_maximum_likelihood_in_effect_says_so():
    draw = rng(0)
    X = draw.normal(size=(500, 2))
    y = 1 + X @ [1, 2] + draw.normal(size=500) + 1000 * (np.arange(500) == 0)
    low = np.floor(y / 10) * 10  # two bins hold all other rows, so only that one sets a scale
    fit = l2.fit(l2.Regression(l2.Normal()), l2.Censored(low, low + 10), X)
    assert fit.params["scale"] < 2 or "maximum likelihood" in said(fit)


def test_a_cluster_six_deviations_out_in_one_of_six_columns():
    Y = rng(3).normal(size=(10, 200, 6))
    Y[:, :40, 0] += 6
    assert l2.fit_many(l2.MultivariateNormal(), Y).outliers(0.975)[:, :40].mean() > 0.85


@pytest.mark.parametrize("wrong", [1, 25])
def test_bins_far_wider_than_the_noise_resist_gross_errors(wrong):
    random = rng(0)
    X = random.normal(size=(500, 2))
    y = 1 + X @ [1, 2] + random.normal(size=500)
    y[:wrong] += 1000
    low = np.floor(y / 10) * 10
    params = l2.fit(LINE, l2.Censored(low, low + 10), X).params
    assert params["scale"] < 2
    assert_allclose(params["coef"] / params["scale"], [1, 2], rtol=0.25)


@pytest.mark.parametrize("seed", [0, 3, 7])
def test_skewed_rows_are_not_fitted_by_their_densest_third(seed):
    random = rng(seed)
    age = random.uniform(size=300)
    y = np.column_stack([age, np.exp(6 * age + 0.3 * random.normal(size=300))])
    fit = l2.fit(l2.MultivariateNormal(), y)
    assert fit.outliers().mean() < 0.5
    assert "no higher alpha has a fit to most" in " ".join(str(fit.summary()).split())


def test_giving_up_hopeless_starts_saves_work_and_changes_no_fit(monkeypatch):
    rng, evaluated = np.random.default_rng(0), []
    y = rng.normal(size=(4, 240, 3)) + 5 * rng.integers(3, size=(4, 240, 1))
    y[:, :12] += 50
    model = l2.Mixture(l2.MultivariateNormal(), 3)

    def counted(objective, theta, *rest, evaluate=solving.evaluate):
        evaluated[-1] += theta.shape[0] * theta.shape[1]
        return evaluate(objective, theta, *rest)

    def fitted():
        evaluated.append(0)
        return l2.fit_many(model, y).params["loc"]

    monkeypatch.setattr(solving, "evaluate", counted)
    raced = fitted()
    monkeypatch.setattr(minima, "FIRST_LEG", descent.ITERATIONS)
    np.testing.assert_allclose(raced, fitted(), atol=1e-7)
    assert np.abs(raced - 5 * np.arange(3)[:, None]).max() < 0.5
    assert evaluated[0] < evaluated[1]
