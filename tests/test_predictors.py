"""Predictors for any parameter, and smooth terms, against pscl 1.5.9, mgcv 1.9.4 and the truth."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from scipy import optimize, special, stats

import l2ejax as l2

ARTICLES = pd.read_csv(Path(__file__).parent / "data" / "biochemists.csv")
FIRMS, CRASH = (pd.DataFrame(l2.datasets.load(name)) for name in ("grunfeld", "motorcycle"))


def mle(formula, frame, **options):
    return l2.fit_formula(formula, frame, criterion=l2.MLE(), **options)


def sample(seed=0, n=400):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.uniform(size=n), "z": rng.uniform(size=n)})
    return frame.assign(g=rng.choice(list("abc"), n), noise=rng.normal(size=n)), rng


def test_zeros_with_predictors_match_pscl():
    options = {"family": l2.ZeroInflated(l2.Poisson()), "predictors": {"zero_prob": "ment + mar"}}
    fit = mle("art ~ fem + kid5 + ment", ARTICLES, **options)
    expected = {
        "Intercept": (0.694410, 0.053068),
        "fem[T.Women]": (-0.228329, 0.058395),
        "kid5": (-0.137205, 0.040231),
        "ment": (0.018059, 0.002228),
        "zero_prob_intercept": (-0.800372, 0.227934),
        "zero_prob_coef[mar[T.Single]]": (0.383224, 0.259022),
        "zero_prob_coef[ment]": (-0.133980, 0.043423),
    }
    assert fit.names == list(expected)
    found = np.column_stack([fit.estimates, np.sqrt(fit.covariance("model").diagonal())])
    assert_allclose(found, list(expected.values()), rtol=2e-4)
    assert list(fit.anova().index[-2:]) == ["zero_prob: mar", "zero_prob: ment"]


def test_a_negative_binomial_with_such_zeros_matches_pscl():
    family = l2.ZeroInflated(l2.NegativeBinomial())
    fit = mle("art ~ kid5 + ment", ARTICLES, family=family, predictors={"zero_prob": "ment"})
    expected = [0.364741, -0.088248, 0.025427, -0.777768, -0.627720, 0.384797]
    assert_allclose(fit.estimates, expected, rtol=1e-4)


def test_a_scale_with_its_own_column_matches_gaulss():
    expected = [4.8449128, 0.10766234, 4.00703562, 0.00156743]
    fit = mle("inv ~ value", FIRMS, predictors={"scale": "capital"})
    assert_allclose(fit.estimates, expected, rtol=1e-4)
    model = l2.Regression(l2.Normal(), columns={"loc": ["value"], "scale": [0]})
    arrays = l2.fit(model, FIRMS.inv, FIRMS[["capital", "value"]], criterion=l2.MLE())
    assert arrays.names == ["intercept", "value", "scale_intercept", "scale_coef[capital]"]
    assert_allclose(arrays.estimates, expected, rtol=1e-4)
    assert_allclose(arrays.predict(FIRMS), fit.predict(FIRMS))


def skewed(params, y):
    z = (y - params["centre"]) / params["width"]
    return (
        np.log(2)
        + norm.logpdf(y, params["centre"], params["width"])
        + norm.logcdf(params["lean"] * z)
    )


def test_each_parameter_of_a_density_takes_the_link_of_its_range():
    frame, rng = sample()
    frame["y"] = stats.skewnorm.rvs(1 + 3 * frame.z, frame.x, np.exp(frame.x), random_state=rng)
    ranges = constraints.real, constraints.positive, constraints.interval(-1, 9)
    family = l2.Density(skewed, dict(zip(["centre", "width", "lean"], ranges, strict=True)))
    fit = mle("y ~ x", frame, family=family, predictors={"width": "x", "lean": "z"})

    def loss(a):
        lean = -1 + 10 * special.expit(a[4] + a[5] * frame.z)
        width = np.exp(a[2] + a[3] * frame.x)
        return -stats.skewnorm.logpdf(frame.y, lean, a[0] + a[1] * frame.x, width).sum()

    assert_allclose(fit.estimates, optimize.minimize(loss, [0, 1, 0, 1, -1, 1]).x, atol=2e-3)


def test_a_modelled_spread_does_not_take_in_gross_errors():
    frame, rng = sample(1, 500)
    scale, bad = np.exp(2 * frame.z), rng.random(500) < 0.1
    frame["y"] = frame.x + scale * frame.noise
    good = mle("y ~ x", frame[~bad], predictors={"scale": "z"})
    fit = l2.fit_formula(
        "y ~ x", frame.assign(y=frame.y + 10 * scale * bad), predictors={"scale": "z"}
    )
    assert (abs(fit.estimates - good.estimates) < good.to_frame().stderr).all()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda d: mle("y ~ x", d, predictors={"sigma": "z"}), r"'sigma'.*\['loc', 'scale'\]"),
        (lambda d: mle("y ~ x", d, predictors={"scale": "w"}), "no column 'w'.*'x', 'z'"),
        (lambda d: mle("y ~ x", d, predictors={"loc": "z"}), "leave it out of `predictors`"),
        (lambda d: mle("y ~ x", d, predictors={"scale": "0 + z"}), "intercept"),
        (lambda d: mle("y ~ x", d, predictors={"scale": "z + I(2 * z)"}), "collinear"),
        (
            lambda d: l2.fit(l2.Regression(l2.Normal(), columns={"scale": "w"}), d.y, d[["x"]]),
            "'w'.*'x'",
        ),
        (lambda d: mle("y ~ s(x):g", d), "by=g"),
        (lambda d: mle("y ~ s(x > 0.5)", d), "4 distinct"),
        (lambda d: mle("y ~ x + s(x)", d), "collinear"),
        (lambda d: mle("y ~ s(x, z)", d), "one variable"),
        (lambda d: mle("y ~ s(x, bs='cr')", d), "only `by=` and `k=`"),
        (lambda d: mle("y ~ s(x, by=g)", d).predict({"x": [0], "g": ["d"]}), "unseen.*'c'.$"),
        (lambda d: l2.fit_formula("y ~ s(x)", d, criterion=l2.Trimmed()), "Smooth terms"),
    ],
)
def test_bad_input_lists_what_is_known(call, cause):
    with pytest.raises(l2.InputError, match=cause):
        call(sample()[0].assign(y=lambda d: d.noise))


def test_a_smooth_matches_gam_by_reml():
    """There it is s(times, k = 10, bs = "cr")."""
    fit, name = mle("accel ~ s(times, k=10)", CRASH), "s(times, k=10)"
    mean, low, high = fit.predict({"times": [10, 20, 30, 40]}, interval="confidence")
    assert_allclose(fit.smooths[name], 8.4442787, rtol=0.005)
    assert_allclose(mean, [0.2137, -115.2169, 27.2336, 1.3583], atol=0.05)
    assert_allclose(fit.params["scale"], 22.491106, rtol=1e-3)
    assert f"{name}, 8.4 effective degrees of freedom" in fit.summary()
    assert f"{name}[" not in fit.summary()
    assert fit.anova().pvalue[name] < 1e-20
    line = fit.plot().lines[-1]
    assert_allclose(line.get_ydata(), fit.predict({"times": line.get_xdata()}))
    assert (high - low)[2] > 2 * 1.96 * 6.18  # the rows there are noisier than the pooled scale


@pytest.mark.parametrize("family", ["normal", "poisson"])
def test_outliers_steer_neither_a_curve_nor_its_smoothness(family):
    frame, rng = sample(2)
    truth, bad = 2 + np.sin(8 * frame.x), rng.random(400) < 0.1
    options = {"family": l2.Poisson()} if family == "poisson" else {}
    frame["y"] = rng.poisson(np.exp(truth)) if options else truth + 0.3 * frame.noise
    good = mle("y ~ s(x)", frame[~bad], **options)
    fit = l2.fit_formula(
        "y ~ s(x)", frame.assign(y=frame.y + bad * (100 if options else 4)), **options
    )
    assert_allclose(fit.smooths["s(x)"], good.smooths["s(x)"], rtol=0.05)
    assert_allclose(fit.predict(frame), good.predict(frame), rtol=0.03)


def test_a_line_is_found_to_be_one():
    frame = sample(3)[0]
    frame["noise"] -= np.polynomial.Legendre.fit(frame.x, frame.noise, 4)(frame.x)
    fit = l2.fit_formula("y ~ s(x)", frame.assign(y=frame.x + frame.noise))
    assert fit.converged
    assert_allclose(fit.smooths["s(x)"], 1, atol=0.05)


def test_smooth_location_and_scale_give_centiles_and_are_saved(tmp_path):
    frame, rng = sample(4, 1500)
    mean, scale = np.sin(6 * frame.x), 0.3 * np.exp(np.cos(6 * frame.x))
    frame["y"] = mean + scale * (frame.noise + 12 * (rng.random(1500) < 0.1))
    fit = l2.fit_formula("y ~ s(x)", frame, predictors={"scale": "s(x)"})
    centile = fit.quantile(0.9, frame)
    assert np.sqrt(np.mean(((centile - mean) / scale - 1.2816) ** 2)) < 0.15
    assert 4 < fit.smooths["scale: s(x)"] < 12
    assert len(fit.plot()) == 2
    fit.save(tmp_path / "fit")
    again = l2.load(tmp_path / "fit")
    assert again.summary() == fit.summary()
    assert_allclose(again.quantile(0.9, {"x": [-1, 0.5]}), fit.quantile(0.9, {"x": [-1, 0.5]}))


def test_a_smooth_share_of_zeros():
    frame, rng = sample(5, 2000)
    share = special.expit(2 * np.sin(6 * frame.z) - 1)
    frame["y"] = rng.poisson(np.exp(2 + 0 * frame.x)) * (rng.random(2000) > share)
    options = {"family": l2.ZeroInflated(l2.Poisson()), "predictors": {"zero_prob": "s(z)"}}
    fit = l2.fit_formula("y ~ x", frame, **options)
    assert np.sqrt(np.mean((fit.cdf(0, frame) - share) ** 2)) < 0.04
    assert abs(fit.params["coef"]) < 3 * fit.stderr["coef"]


def test_curves_by_level_beside_random_effects():
    frame, rng = sample(6, 900)
    frame["id"] = np.arange(900) // 10
    truth = np.select([frame.g == "a", frame.g == "b"], [np.sin(9 * frame.x), frame.x], 1)
    frame["y"] = truth + rng.normal(size=90)[frame.id] * 0.5 + 0.2 * frame.noise
    fit = l2.fit_formula("y ~ g + s(x, by=g) + (1 | id)", frame)
    assert fit.smooths["s(x, by=g)[a]"] > 7 > 4 > fit.smooths["s(x, by=g)[b]"]
    assert np.std(fit.predict(frame, effects=False) - truth) < 0.05
    assert_allclose(np.sqrt(fit.effect_covariance["id"]), 0.5, rtol=0.2)


def test_a_callers_s_wins_and_a_column_does_not():
    frame = sample(7)[0].assign(y=lambda d: np.sin(6 * d.x) + d.z + 0.1 * d.noise, s=lambda d: d.z)
    assert list(mle("y ~ s(x) + s", frame).smooths) == ["s(x)"]
    expected = mle("y ~ s(x)", frame).predict({"x": [0.5]})
    assert mle("s ~ s(x)", frame.assign(s=frame.y)).predict({"x": [0.5]}) == expected
    own = mle("y ~ s(x)", frame, context={"s": lambda x: np.sin(6 * x)})
    assert own.names == ["Intercept", "s(x)", "scale"]


def test_a_parameter_may_follow_no_column():
    frame = sample(8)[0].assign(y=lambda d: np.where(d.g == "a", 3, 1) * d.noise)
    plain, constant = mle("y ~ x", frame), mle("y ~ x", frame, predictors={"scale": "1"})
    assert_allclose(np.exp(constant.params["scale_intercept"]), plain.params["scale"])
    fit = mle("y ~ 1", frame, predictors={"scale": "g"})
    variance = ((frame.y - fit.params["intercept"]) ** 2).groupby(frame.g).transform("mean")
    assert_allclose(fit.params["intercept"], np.average(frame.y, weights=1 / variance), 1e-5)
    assert_allclose(np.exp(2 * fit.params["scale_intercept"]), variance[frame.g == "a"].max(), 1e-5)


def test_numbers_that_are_declared_levels_get_a_curve_each():
    frame = sample(9)[0].assign(y=lambda d: np.sin(6 * d.x) * (d.g == "a") + 0.1 * d.noise)
    coded = frame.assign(g=frame.g.map({"a": 1, "b": 2, "c": 3}))
    expected = mle("y ~ g + s(x, by=g)", frame).predict()
    assert_allclose(mle("y ~ C(g) + s(x, by=C(g))", coded).predict(coded), expected, atol=1e-8)


@pytest.mark.parametrize("code", [-999, 1e9, -1e12])
@pytest.mark.parametrize("criterion", [l2.Adaptive(), l2.MLE()])
def test_a_code_for_a_missing_x_leaves_the_curve(code, criterion):
    frame, x = sample(10)[0].assign(y=lambda d: np.sin(6 * d.x) + 0.1 * d.noise), np.r_[1:10] / 10
    frame.loc[:3, "x"] = code
    fit = l2.fit_formula("y ~ s(x)", frame, criterion=criterion)
    assert_allclose(fit.predict({"x": x}), np.sin(6 * x), atol=0.06)


@pytest.mark.parametrize("term", ["s(day)", "poly(day, 2)", "I(day.astype('int64'))"])
def test_times_predict_alike_in_any_unit(term, tmp_path):
    frame = sample(11)[0].assign(y=lambda d: np.sin(3 * d.x) + 0.1 * d.noise)
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.round(90 * frame.x), "D")
    (fit := mle(f"y ~ {term}", frame)).save(tmp_path / "fit")
    for each in fit, l2.load(tmp_path / "fit", trust=True):
        assert_allclose(each.predict({"day": frame.day.dt.as_unit("s")}), fit.predict())
    with pytest.raises(TypeError, match="held dates"):
        fit.predict({"day": [3]})


@pytest.mark.parametrize("seed", [127, 132])
def test_a_smooth_scale_settles_on_noise(seed):
    """On these, a step under the last round's smoothness swings for ever, or collapses."""
    rng = np.random.default_rng(seed)
    frame = {"x": rng.normal(size=100), "y": rng.normal(size=100) + 20 * (rng.random(100) < 0.1)}
    fit = l2.fit_formula("y ~ s(x)", frame, predictors={"scale": "s(x)"})
    assert fit.converged
    assert_allclose(fit.quantile(stats.norm.cdf(1), {"x": [-1, 0, 1]}), 1, atol=0.5)
