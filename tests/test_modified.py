"""Truncation, extra zeros and atoms, against statsmodels and SciPy."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from scipy import optimize, stats
from statsmodels.discrete.truncated_model import TruncatedLFPoisson

import l2ejax as l2

ROWS = 128
X = np.random.default_rng(0).normal(size=ROWS)
RAINFALL = l2.Regression(l2.ZeroInflated(l2.Gamma()))
EXACTLY = {"method": "newton", "disp": False}


def flat(values):
    return np.hstack(list(values.values()))


def likeliest(log_likelihood, start):
    options = {"xatol": 1e-9, "fatol": 1e-12, "maxfev": 5000}
    loss = lambda point: -log_likelihood(*point).sum()  # noqa: E731
    return optimize.minimize(loss, start, method="Nelder-Mead", options=options).x


def rainfall(seed):
    rng = np.random.default_rng(seed)
    return rng.gamma(20, np.exp(1 + 0.5 * X) / 20) * (rng.random(ROWS) > 0.3)


def test_zero_inflated_counts_match_statsmodels():
    rng = np.random.default_rng(1)
    y = rng.poisson(np.exp(1 + 0.5 * X)) * (rng.random(ROWS) > 0.3)
    fit = l2.fit(l2.Regression(l2.ZeroInflated(l2.Poisson())), y, X, criterion=l2.MLE())
    peer = sm.ZeroInflatedPoisson(y, sm.add_constant(X)).fit(disp=False, gtol=1e-9, maxiter=500)
    share = stats.logistic.cdf(peer.params[0])
    assert_allclose(flat(fit.params), [*peer.params[1:], share], rtol=1e-5)
    assert_allclose(fit.predict(), peer.predict(), rtol=1e-5)
    assert_allclose(fit.cdf(2), peer.predict(which="prob")[:, :3].sum(1), rtol=1e-5)


def test_truncated_counts_match_statsmodels():
    rates = np.exp(0.3 + 0.5 * X)
    y = stats.poisson.isf(np.random.default_rng(2).random(ROWS) * -np.expm1(-rates), rates)
    fit = l2.fit(l2.Regression(l2.Truncated(l2.Poisson(), low=1)), y, X, criterion=l2.MLE())
    peer = TruncatedLFPoisson(y, sm.add_constant(X)).fit(**EXACTLY)
    assert_allclose(flat(fit.params), peer.params, rtol=1e-5)
    assert_allclose(fit.covariance("model"), peer.cov_params(), rtol=1e-4)


def test_late_entry_with_censoring_matches_the_likelihood(tmp_path):
    rng = np.random.default_rng(3)
    entry = rng.uniform(0, 3, ROWS)
    life = 3 * ((entry / 3) ** 2 + rng.exponential(size=ROWS)) ** 0.5
    time, event = np.minimum(life, 4), life < 4
    y, model = l2.Censored.right(time, event), l2.Truncated(l2.Weibull())
    fit = l2.fit(model, y, fixed={"low": entry}, criterion=l2.MLE())

    def log_likelihood(shape, scale):
        law = stats.weibull_min(shape, scale=scale)
        return np.where(event, law.logpdf(time), law.logsf(time)) - law.logsf(entry)

    shape, scale = likeliest(log_likelihood, [2, 3])
    assert_allclose([fit.params["shape"], fit.params["scale"]], [shape, scale], rtol=1e-6)
    expected = -np.expm1((2 / scale) ** shape - (3 / scale) ** shape)
    assert fit.cdf(3, fixed={"low": [2]}) == pytest.approx([expected])
    with pytest.raises(ValueError, match=r"1 row.* outside the range.* at row 7"):
        l2.fit(model, y, fixed={"low": np.where(np.arange(ROWS) == 7, 9, entry)})


def test_a_truncated_normal_resists_outliers_and_describes_the_recorded_rows(tmp_path):
    y = stats.truncnorm(-1, 20, 2, 2).rvs(ROWS, random_state=4)
    good = likeliest(lambda m, s: stats.truncnorm.logpdf(y[12:], -m / s, np.inf, m, s), [2, 2])
    y[:12] += 25
    l2.fit(l2.Truncated(l2.Normal(), low=0), y).save(tmp_path / "fit")
    fit = l2.load(tmp_path / "fit")
    loc, scale = flat(fit.params)
    assert (abs([loc, scale] - good) < 0.5 * flat(fit.stderr)).all()
    law = stats.truncnorm(-loc / scale, np.inf, loc, scale)
    assert fit.predict() == pytest.approx(law.mean())
    assert_allclose(fit.cdf([-1, 0.5, 3, np.inf]), law.cdf([-1, 0.5, 3, np.inf]))
    assert_allclose(fit.quantile([0, 0.1, 0.9, 1]), law.ppf([0, 0.1, 0.9, 1]), rtol=1e-4)


def test_zeros_are_part_of_a_positive_family():
    y = rainfall(5)
    wet = (y > 0) & (np.arange(ROWS) >= 10)
    gamma = sm.families.Gamma(sm.families.links.Log())
    good = sm.GLM(y[wet], sm.add_constant(X[wet]), gamma).fit()
    y[:10] = 500
    fit, in_other_units = (l2.fit(RAINFALL, y * unit, X) for unit in (1, 1e9))
    intercept, slope, shape, zeros = flat(fit.params)
    assert (abs([intercept, slope] - good.params) < 0.5 * good.bse).all()
    assert zeros == pytest.approx(np.mean(y[10:] == 0), abs=0.01)
    assert_allclose(flat(in_other_units.params)[1:], [slope, shape, zeros], rtol=1e-6)
    assert fit.outliers()[:10].all() and not fit.outliers()[y == 0].any()

    law = stats.gamma(shape, scale=np.exp(intercept) / shape)
    assert fit.cdf([0, 3], [0]) == pytest.approx([zeros, zeros + (1 - zeros) * law.cdf(3)])
    mean, low, high = fit.predict([0], interval="prediction")
    assert mean == pytest.approx((1 - zeros) * law.mean()) and low == 0
    assert high == pytest.approx(law.isf(0.025 / (1 - zeros)), rel=0.03)
    assert np.mean(fit.sample(4000, X=[0]) == 0) == pytest.approx(zeros, abs=0.03)


def test_zeros_outside_the_support_point_to_zero_inflated():
    y = rainfall(6)
    assert "ZeroInflated" in l2.fit(l2.LogNormal(), y).summary()
    with pytest.raises(ValueError, match="ZeroInflated"):
        l2.fit(l2.LogNormal(), y, criterion=l2.MLE())


def test_the_components_of_a_mixture_share_their_zeros():
    rng = np.random.default_rng(7)
    y = rng.poisson(rng.choice([4, 25], ROWS)) * (rng.random(ROWS) > 0.3)

    def log_likelihood(share, low, high, zeros):
        drawn = share * stats.poisson.pmf(y, low) + (1 - share) * stats.poisson.pmf(y, high)
        return np.log(zeros * (y == 0) + (1 - zeros) * drawn)

    fit = l2.fit(l2.Mixture(l2.ZeroInflated(l2.Poisson()), 2), y, criterion=l2.MLE())
    expected = likeliest(log_likelihood, [0.5, 4, 25, 0.3])
    assert_allclose(np.delete(flat(fit.params), 1), expected, rtol=1e-5)


def test_a_density_with_an_atom():
    def unchanged_or_normal(p, y):
        moved = jnp.log1p(-p["share"]) + norm.logpdf(y, p["m"], p["s"])
        return jnp.where(y == 0, jnp.log(p["share"]), moved)

    ranges = {"share": constraints.unit_interval, "m": constraints.real, "s": constraints.positive}
    model = l2.Density(unchanged_or_normal, ranges, atoms=[0])
    y = (0.5 + X) * (np.arange(ROWS) % 3 > 0)
    good = np.array([np.mean(y[10:] == 0), *stats.norm.fit(y[10:][y[10:] != 0])])
    y[:10] = 30
    fit = l2.fit(model, y)
    share, m, s = ours = flat(fit.params)
    assert (abs(ours - good) < 0.5 * flat(fit.stderr)).all()
    for unit in (1e-6, 1e6):
        assert_allclose(flat(l2.fit(model, unit * y).params), ours * [1, unit, unit], rtol=1e-4)
    assert fit.predict() == pytest.approx((1 - share) * m)
    low, high = stats.norm.ppf([0.05 / (1 - share), 1 - 0.1 / (1 - share)], m, s)
    assert_allclose(fit.quantile([0.05, 0.4, 0.9]), [low, 0, high], rtol=1e-3)
    assert fit.outliers()[:10].all() and not fit.outliers()[y == 0].any()


def test_what_makes_no_sense_is_refused():
    y = rainfall(8)
    with pytest.raises(ValueError, match="can be negative"):
        l2.fit(l2.ZeroInflated(l2.Normal()), y)
    with pytest.raises(ValueError, match="cannot take a density with a point mass"):
        l2.fit(RAINFALL, y, X, criterion=l2.Trimmed())
    with pytest.raises(ValueError, match=f"outside the range.* at row {(y == 0).argmax()}"):
        l2.fit(l2.Truncated(l2.Normal(), low=0.1), y)
    with pytest.raises(ValueError, match="`low` must be below `high`"):
        l2.Truncated(l2.Normal(), 2, 1)
    with pytest.raises(TypeError, match="one end a row"):
        l2.Truncated(l2.Normal(), low=y)
    with pytest.raises(ValueError, match="finite"):
        l2.Density(lambda p, y: y, {"m": constraints.real}, atoms=[np.inf])
