"""A censored y, against R, SciPy and brute force. Most fits share the shapes of the lung data."""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats

import l2ejax as l2
from l2ejax.models.within import log_within

LUNG = pd.DataFrame(l2.datasets.load("lung"))
SURVIVAL = l2.Censored.right(LUNG.time, LUNG.died)
PREDICTORS = LUNG[["age", "female"]]
WEIBULL = l2.Regression(l2.Weibull())
TRUTH = np.array([1.0, 0.5, -0.3, 1.5])


def flat(values):
    return np.hstack(list(values.values()))


def lifetimes(seed, rows=228):
    """Ends and predictors. About 30% are open on the right, 10% on the left and 10% are bins."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 2))
    y = np.exp(TRUTH[0] + X @ TRUTH[1:3]) * rng.weibull(TRUTH[3], rows)
    limit, kind = rng.exponential(4, rows), rng.random(rows)
    cases = [(kind < 0.7) & (y > limit), (kind > 0.85) & (y < limit), abs(kind - 0.77) < 0.07]
    low = np.select(cases, [limit, -np.inf, np.floor(y)], y)
    return low, np.select(cases, [np.inf, limit, np.ceil(y)], y), X


# R 4.5: survival 3.8-12 and fitdistrplus 1.2-6


@pytest.mark.parametrize(
    ("family", "power", "estimates", "errors", "log_likelihood"),
    [
        (
            l2.Weibull(),
            -1,
            [6.6569381981, -0.0122570256, 0.3820851397, 0.7540509477],
            [0.4475236800, 0.0069574723, 0.1274768405, 0.0618832721],
            -1147.05443143,
        ),
        (
            l2.LogNormal(),
            1,
            [6.9272422231, -0.0233564576, 0.5192536746, 1.0526758901],
            [0.5416833186, 0.0083882388, 0.1551522354, 0.0560156774],
            -1158.75014259,
        ),
    ],
)
def test_likelihood_matches_survreg(family, power, estimates, errors, log_likelihood):
    """R's scale is a `power` of our last parameter, and its error is that of the logarithm."""
    formula = "Surv(time, died) ~ age + female"
    fit = l2.fit_formula(formula, LUNG, family=family, criterion=l2.MLE())
    ours, own = flat(fit.params), np.sqrt(np.diag(fit.covariance("model")))
    assert_allclose([*ours[:3], ours[3] ** power], estimates, rtol=1e-7)
    assert_allclose([*own[:3], own[3] / ours[3]], errors, rtol=1e-5)
    assert fit.log_density(SURVIVAL, LUNG).sum() == pytest.approx(log_likelihood)
    assert l2.compare(fit).log_likelihoods[0] == pytest.approx(log_likelihood)


def test_a_tobit_matches_survreg():
    """Tobin's (1958) twenty households, from R's survival package."""
    durable = [0, 0.7, 0, 0, 0, 0, 0, 3.7, 0, 3, 10.4, 0, 0, 0, 1.5, 0, 0, 3.5, 6.1, 0]
    age = [577, 509, 485, 417, 477, 598, 443, 451, 517, 500, 468, 580, 589, 400, 341, 399, 334]
    quant = [236, 283, 207, 220, 238, 216, 284, 221, 275, 269, 207, 249, 246, 277, 231, 219, 240]
    frame = {"y": durable, "age": np.r_[age, 481, 466, 531] / 10, "quant": [*quant, 266, 214, 251]}
    fit = l2.fit_formula("Censored.left(y, y == 0) ~ age + quant", frame, criterion=l2.MLE())
    assert_allclose(flat(fit.params), [15.1448663, -0.12905928, -0.04554166, 5.5725398], rtol=1e-6)
    errors = [16.0794532, 0.2185836, 0.05825412, 0.3103227 * 5.5725398]
    assert_allclose(np.sqrt(np.diag(fit.covariance("model"))), errors, rtol=1e-5)


def test_intervals_match_fitdistcens():
    """A gamma has no closed form here, so this is the rule that a user's density gets."""
    table = pd.read_csv(Path(__file__).parent / "data" / "salinity_tolerance.csv")
    y = l2.Censored(table.left, table.right.fillna(np.inf))
    fit = l2.fit(l2.Gamma(), y, criterion=l2.MLE())
    rate = fit.delta(lambda p: 1 / p["scale"])
    assert_allclose([fit.params["shape"], rate.estimate], [4.917286, 0.1520418], rtol=1e-4)
    assert np.sqrt(fit.covariance("model")[0, 0]) == pytest.approx(0.9687483, rel=1e-3)
    assert fit.objective * len(y) == pytest.approx(138.776277354)


@pytest.mark.parametrize(
    ("model", "params", "law"),
    [
        (l2.Normal(), {"loc": 5.0, "scale": 2.0}, stats.norm(5, 2)),
        (l2.LogNormal(), {"loc": 1.0, "scale": 0.5}, stats.lognorm(0.5, scale=np.e)),
        (l2.Exponential(), {"scale": 2.0}, stats.expon(0, 2)),
        (l2.Laplace(), {"loc": 5.0, "scale": 2.0}, stats.laplace(5, 2)),
        (l2.Gumbel(), {"loc": 5.0, "scale": 2.0}, stats.gumbel_r(5, 2)),
        (l2.Logistic(), {"loc": 5.0, "scale": 2.0}, stats.logistic(5, 2)),
        (l2.Poisson(), {"rate": 3000.0}, stats.poisson(3000)),
        (l2.NegativeBinomial(), {"mean": 40.0, "dispersion": 2.0}, stats.nbinom(0.5, 1 / 81)),
        (l2.Binomial(), {"prob": 0.3, "trials": 30.0}, stats.binom(30, 0.3)),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, l2.Model) else "",
)
def test_the_integrals_over_an_interval(model, params, law):
    q, far = law.ppf([1e-12, 0.1, 0.45, 0.5, 0.97]), law.isf(1e-12)
    low, high = [-np.inf, -np.inf, *q[[1, 2, 4]], far], [*q[[0, 3, 4, 3]], np.inf, np.inf]
    within = jax.jit(jax.vmap(lambda *ends: log_within(model, params, *ends, 0.3)))
    with jax.enable_x64(True):
        found = within(np.array(low), np.array(high))

    def total(low, high, power):
        low, high = max(low, law.ppf(1e-40)), min(high, 3 * far)
        if model.discrete:
            return (law.pmf(np.arange(low, high + 1)) ** power).sum()
        points = [point for point in q if low < point < high]
        return integrate.quad(lambda y: law.pdf(y) ** power, low, high, points=points, epsabs=0)[0]

    for ours, power in zip(found, (1, 1.3), strict=True):
        assert_allclose(ours, np.log(np.vectorize(total)(low, high, power)), atol=1e-7)


@pytest.mark.parametrize("z", [-3.0, 0.0, 0.4, 5.0, 19.9, 20.1, 35.0])
@pytest.mark.parametrize(
    ("model", "law"),
    [(l2.Normal(), stats.norm), (l2.Logistic(), stats.logistic)],
    ids=["z", "logit"],
)
def test_the_slopes_of_an_open_interval_are_the_hazard_and_its_slope(model, law, z):
    def both(loc):
        return jnp.stack(log_within(model, {"loc": loc, "scale": 1.0}, z, jnp.inf, jnp.zeros(())))

    def hazard(z):
        return np.exp(law.logpdf(z) - law.logsf(z))

    with jax.enable_x64(True):
        first, second = jax.jacfwd(both)(0.0), jax.jacfwd(jax.jacfwd(both))(0.0)
    assert_allclose(first, hazard(z), rtol=1e-10)
    assert_allclose(second, (hazard(z - 1e-4) - hazard(z + 1e-4)) / 2e-4, atol=1e-6)


def equations(natural, alpha, low, high, X):
    """Each row's estimating function for a Weibull regression, by quadrature over log y."""
    centre, shape = natural[0] + X @ natural[1:3], natural[3]
    with np.errstate(divide="ignore"):
        ends = [shape * (np.log(end.clip(0)) - centre) for end in (low, high)]
    first, last = np.clip(ends, -35, 5)
    nodes, weights = special.roots_legendre(200)
    z = first[:, None] + (last - first)[:, None] * (nodes + 1) / 2
    f = shape * np.exp(z - np.exp(z))
    conditional = weights * f / (f @ weights)[:, None]
    # The integral is proportional to shape^α, and exact rows make up for three coefficients.
    power = (1 + (low == high) * 3 / len(low) / alpha) / (1 + alpha)
    log_integral = alpha * np.log(shape) + special.gammaln(1 + alpha)
    log_integral -= (1 + alpha) * np.log1p(alpha)
    pull = conditional * f**alpha * np.exp(-alpha * power * log_integral)[:, None]
    by_centre = (pull * shape * np.expm1(z)).sum(1)
    by_shape = (pull * (1 - z * np.expm1(z) - alpha * power[:, None])).sum(1)
    return np.c_[by_centre, by_centre[:, None] * X, by_shape]


def test_the_default_solves_the_expected_equation_with_its_full_jacobian():
    low, high, X = lifetimes(0)
    fit = l2.fit(WEIBULL, l2.Censored(low, high), X, criterion=l2.Adaptive(0.5))

    def total(natural):
        return equations(natural, 0.5, low, high, X).sum(0)

    root = optimize.fsolve(total, TRUTH)
    inverse = np.linalg.inv(optimize.approx_fprime(root, total))
    moves = equations(root, 0.5, low, high, X) @ inverse.T
    assert_allclose(flat(fit.params), root, atol=2e-3)
    assert_allclose(fit.covariance("sandwich"), moves.T @ moves, atol=2e-5, rtol=0.01)
    apart = fit.clustered(np.arange(len(X))).covariance("sandwich")
    assert_allclose(apart, fit.covariance("sandwich"), rtol=1e-6)


@pytest.mark.parametrize("factor", [1e3, 1e-3])
def test_a_tenth_of_wrong_times_do_no_harm(factor):
    low, high, X = lifetimes(1)
    good = l2.fit(WEIBULL, l2.Censored(low, high)[23:], X[23:], criterion=l2.MLE())
    low[:23], high[:23] = low[:23] * factor, high[:23] * factor
    fit = l2.fit(WEIBULL, l2.Censored(low, high), X)
    assert (abs(flat(fit.params) - flat(good.params)) < 1.5 * flat(good.stderr)).all()
    wrong = (low[:23] > 0) if factor > 1 else (high[:23] < np.inf)
    assert fit.weights[:23][wrong].mean() < 0.1 < 0.6 < fit.weights[23:].mean()
    assert fit.outliers()[:23][wrong].mean() > 0.8 > 0.03 > fit.outliers()[23:].mean()
    assert np.array_equal(np.isnan(fit.residuals), low < high)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_units_change_only_the_intercept(unit):
    low, high, X = lifetimes(2)
    one, other = (l2.fit(WEIBULL, l2.Censored(low * u, high * u), X) for u in (1, unit))
    assert_allclose(flat(other.params) - [np.log(unit), 0, 0, 0], flat(one.params), atol=1e-5)
    assert_allclose(flat(other.stderr), flat(one.stderr), rtol=1e-4)
    assert_allclose(other.weights, one.weights, atol=1e-4)


def test_every_route_gives_the_same_fit(tmp_path):
    low, high, X = lifetimes(3)
    y, frame = l2.Censored(low, high), pd.DataFrame(X, columns=["a", "b"])
    fit = l2.fit(WEIBULL, y, X)
    frame = frame.assign(**{"at least": low, "most": high})
    gapped = pd.concat([frame[:5].assign(most=np.nan), frame], ignore_index=True)
    formula = "Censored(`at least`, 1 * most) ~ ."
    fit.save(tmp_path / "fit")
    for other in (
        l2.fit(WEIBULL, l2.Chunks([(y[:100], X[:100]), (y[100:], X[100:])])),
        l2.fit_formula(formula, gapped, family=l2.Weibull(), missing="drop"),
        l2.load(tmp_path / "fit"),
    ):
        assert_allclose(flat(other.params), flat(fit.params), rtol=1e-5)
        assert_allclose(flat(other.stderr), flat(fit.stderr), rtol=1e-4)
        assert f"{np.mean(low < high):.0%} of the rows are censored" in other.summary()


def test_batches_simulation_and_the_bootstrap():
    model, y, options = l2.Exponential(), SURVIVAL[::4], {"criterion": l2.MLE()}
    deaths, mean = LUNG.died[::4].sum(), LUNG.time[::4].sum() / LUNG.died[::4].sum()
    fits = l2.fit_many(model, {"lung": y, "lost": l2.Censored.right(y.low, 0)}, **options)
    assert fits.params["scale"][0] == pytest.approx(mean)
    assert "censored on the right" in fits.messages[1]

    fit = fits[0]
    assert fit.covariance("model") == pytest.approx(mean**2 / deaths)
    assert l2.bootstrap(fit, 100).stderr["scale"] == pytest.approx(fit.stderr["scale"], rel=0.25)
    with pytest.raises(ValueError, match="how new rows would be censored"):
        l2.bootstrap(fit, method="parametric")

    def censoring(key, y):
        limit = 3 * jax.random.exponential(key, y.shape)
        return l2.Censored.right(jnp.minimum(y, limit), y <= limit)

    study = l2.simulate(
        model, {"scale": 2}, n=60, censoring=censoring, criteria=l2.MLE(), replications=100
    )
    estimates = study.natural[0, 0, :, 0]  # from 36 events each, on average
    assert estimates.mean() == pytest.approx(2, abs=0.12)
    assert estimates.std() == pytest.approx(2 / 6, rel=0.25)
    assert study.sample(0, 0).low.sum() / np.isfinite(study.sample(0, 0).high).sum() == (
        pytest.approx(estimates[0])
    )


def test_a_level_without_events_is_named_as_the_cause():
    y = l2.Censored.right(LUNG.time, LUNG.died * (1 - LUNG.female))
    with pytest.raises(l2.FitError, match=r"all rows of a level are censored.*'female'"):
        l2.fit(WEIBULL, y, PREDICTORS)


def test_the_plot_has_the_kaplan_meier_estimate():
    fit = l2.fit(WEIBULL, SURVIVAL, PREDICTORS, criterion=l2.MLE())
    steps, curve = (line.get_xydata().T for line in fit.plot().lines)
    reference = stats.ecdf(stats.CensoredData.right_censored(LUNG.time, LUNG.died == 0))
    assert_allclose(steps[1], reference.sf.evaluate(steps[0]))
    scales = np.exp(fit.params["intercept"] + PREDICTORS.to_numpy() @ fit.params["coef"])
    law = stats.weibull_min(fit.params["shape"], scale=scales)
    assert_allclose(curve[1], law.sf(curve[0][:, None]).mean(1))
    with pytest.raises(ValueError, match="use `survival`"):
        l2.plots.qq(fit)

    # In adjoining bins, Turnbull's estimate is the share of the rows beyond each.
    top = np.ceil(LUNG.time / 100) * 100
    binned = l2.fit(WEIBULL, l2.Censored(top - 100, top), PREDICTORS, criterion=l2.MLE())
    edges, above = binned.plot().lines[0].get_xydata().T
    assert_allclose(above, (top.to_numpy() > edges[:, None]).mean(1), atol=1e-9)
    plt.close("all")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: l2.Censored([1, 5, 3], [2, 4, 3]), "`low` is above `high`.* at row 1"),
        (lambda: l2.Censored.right([1, 2, 3], [0, 1, 2]), "`event` is 2.0 at row 2"),
        (lambda: l2.Censored.left([1, 2, 3], [0.5, 1, 0]), "`below` is 0.5 at row 0"),
        (lambda: l2.Censored([1, 2, 3], [2, 4]), "has 2 rows"),
        (lambda: l2.Censored([1, 2, 3], [2, 4, np.nan]), "missing value .* at row 2"),
        (lambda: l2.Censored([1, -np.inf, 3], [2, np.inf, 4]), "missing value .* at row 1"),
        (lambda: l2.Censored.right([1, 2, 3], 0), "Every row .* on the right"),
        (lambda: l2.Censored.left([1, 2, 3], 1), "Every row .* on the left"),
    ],
)
def test_bad_intervals_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        l2.fit(l2.Weibull(), make())


def test_what_cannot_take_intervals_says_so():
    for criterion in (l2.Trimmed(), l2.LeastQuantile(), l2.Hellinger()):
        with pytest.raises(ValueError, match="cannot take a censored `y`"):
            l2.fit(l2.Weibull(), SURVIVAL, criterion=criterion)
        with pytest.raises(ValueError, match="cannot take a censored `y`"):
            l2.fit_many(l2.Weibull(), [SURVIVAL, SURVIVAL], criterion=criterion)
    with pytest.raises(ValueError, match="model of one variable"):
        l2.fit(l2.MultivariateNormal(), SURVIVAL)
    with pytest.raises(TypeError, match="intervals, not numbers"):
        l2.fit(WEIBULL, LUNG.age, SURVIVAL)
    with pytest.raises(ValueError, match=r"`event` is 2\.0 at row 0"):
        l2.fit_formula("Surv(time, died + 1) ~ age", LUNG)
    with pytest.raises(ValueError, match="late entry"):
        l2.fit_formula("Surv(age, time, died) ~ 1", LUNG)
