"""Margins, quantiles, new rows, fits by label, kinds of weights, multipliers and rivals."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import constraints
from scipy import stats

import l2ejax as l2

LINE = l2.Regression(l2.Normal())


def mle(formula, frame, **options):
    return l2.fit_formula(formula, frame, criterion=l2.MLE(), **options)


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    found = pd.DataFrame({"x": rng.uniform(1, 3, 600), "k": rng.integers(5, size=600)})
    found = found.assign(g=rng.choice(list("abc"), 600), w=rng.lognormal(size=600))
    eta = 0.8 * found.x - 0.2 * found.k + (found.g == "b") - 1
    found["y"], found["yes"] = eta + rng.normal(size=600), 1 * (rng.logistic(size=600) < eta)
    return found.set_axis(found.index + 1000)


def test_margins_match_statsmodels(frame):
    fit, peer = mle("yes ~ x + k", frame, family=l2.Binomial()), smf.logit("yes ~ x + k", frame)
    peer = peer.fit(disp=0, cov_type="HC0").get_margeff()
    found = [fit.margins(name) for name in ("x", "k")]
    assert_allclose([each.estimate for each in found], peer.margeff, rtol=1e-5)
    assert_allclose([each.stderr for each in found], peer.margeff_se, rtol=0.02)
    arrays = l2.fit(fit.model, frame.yes, frame[["x", "k"]], criterion=l2.MLE())
    assert_allclose([arrays.margins(at).estimate for at in ("x", 1)], peer.margeff, rtol=1e-5)


def test_margins_pass_through_transforms_and_interactions(frame):
    formula = "y ~ np.log(x) * g + bs(k, df=3) + I(x**2)"
    fit, peer = mle(formula, frame), smf.ols(formula, frame).fit()
    slopes = (peer.predict(frame.assign(x=frame.x + 1e-6)) - peer.fittedvalues) / 1e-6
    assert_allclose(fit.margins("x").estimate, slopes.mean(), rtol=1e-4)
    means = np.array([peer.predict(frame.assign(g=level)).mean() for level in "abc"])
    levels, contrast = fit.margins("g"), fit.contrast(frame.assign(g="c"), frame.assign(g="a"))
    assert levels.names == ["b - a", "c - a"]
    assert_allclose(levels.estimate, means[1:] - means[0], rtol=1e-6)
    assert_allclose(contrast.conf_int(), levels.conf_int()[1])
    assert np.isfinite(fit.margins("k").stderr)
    plain = mle("y ~ x + C(k)", frame)
    assert_allclose(plain.margins("k").stderr, plain.stderr["coef"][:4])
    with pytest.raises(l2.InputError, match=r"no column 'w'.*'x'"):
        fit.margins("w")


def test_a_quantiles_interval_matches_survreg():
    fit = mle("Surv(time, died) ~ age + female", l2.datasets.load("lung"), family=l2.Weibull())
    life, low, high = fit.quantile(0.1, {"age": [60, 60], "female": [0, 1]}, interval="confidence")
    assert_allclose(life, [68.348871, 100.154119], rtol=1e-5)
    assert_allclose(low * high, life**2)
    assert_allclose(
        np.log(high / life) / 1.96, [0.1353, 0.13995], rtol=0.15
    )  # those are the model's

    def by_hand(p):
        return p["intercept"] + 60 * p["coef"][0] + np.log(-np.log(0.9)) / p["shape"]

    assert_allclose(np.log([low[0], high[0]]), fit.delta(by_hand).conf_int(), rtol=1e-6)


@pytest.mark.parametrize("formula", ["np.log(y + 9) ~ x + g", "center(y) ~ x + (1 | k)"])
def test_new_rows_are_judged_as_the_fitted_ones_are(frame, formula, tmp_path):
    frame.loc[1003, "y"] = 500
    fit = l2.fit_formula(formula, frame)
    fit.save(tmp_path / "fit")
    for each in fit, l2.load(tmp_path / "fit"):
        assert_array_equal(each.outliers(data=frame[:50]), fit.outliers()[:50])
        pd.testing.assert_frame_equal(
            each.diagnostics(data=frame[:50]), fit.diagnostics()[:50], atol=0.02
        )
    with pytest.raises(TypeError, match="data="):
        fit.outliers(frame)


def test_new_rows_of_arrays_and_of_new_groups(frame):
    fit = l2.fit(LINE, frame.y, frame.x, criterion=l2.MLE())
    z = (np.array([0, 9]) - fit.predict([1, 2])) / fit.params["scale"]
    assert_allclose(
        fit.diagnostics(data=([0, 9], [1, 2])).tail_probability, 2 * stats.norm.sf(abs(z))
    )
    assert l2.fit(l2.Normal(), frame.y).outliers(data=[0, 30]).tolist() == [False, True]

    mixed = mle("y ~ x + (1 | k)", frame.assign(y=frame.y + 3 * frame.k))
    new = {"x": [2.0], "k": [99], "y": [14.0]}
    spread = np.sqrt(mixed.effect_covariance["k"].iloc[0, 0] + mixed.params["scale"] ** 2)
    expected = 2 * stats.norm.sf(14, mixed.predict(new), spread)
    assert_allclose(mixed.diagnostics(data=new).tail_probability, expected, rtol=1e-3)


def test_a_response_that_is_unknown_code_is_not_run_from_a_file(frame, tmp_path):
    l2.fit_formula("y.apply(abs) ~ x", frame).save(tmp_path / "fit")
    with pytest.raises(l2.InputError, match="trust=True"):
        l2.load(tmp_path / "fit").outliers(data=frame)
    assert len(l2.load(tmp_path / "fit", trust=True).outliers(data=frame)) == 600


def test_one_fit_for_each_label(frame):
    fits, alone = (
        l2.fit_formula("y ~ np.log(x)", frame, by="g"),
        l2.fit_formula("y ~ np.log(x)", frame[frame.g == "b"]),
    )
    assert fits.keys.tolist() == ["a", "b", "c"]
    pd.testing.assert_frame_equal(fits.at("b").to_frame(), alone.to_frame())
    assert_allclose(fits.pvalues["coef"][1], alone.pvalues["coef"])
    assert_allclose(fits.predict(frame)[frame.g == "b"], alone.predict())
    assert_allclose(fits.predict(), fits.predict(frame))
    assert_allclose(fits.predict({"x": [1, 2]})[1], alone.predict({"x": [1, 2]}))
    assert_allclose(fits[1].predict({"x": [2]}), alone.predict({"x": [2]}))
    assert fits.to_frame().columns[0] == "g"
    with pytest.raises(l2.InputError, match=r"'d'.*'a', 'b'"):
        fits.at("d")


@pytest.mark.parametrize("kind", ["sampling", "precision"])
def test_weights_match_weighted_least_squares_in_any_units(frame, kind, tmp_path):
    options = {"sample_weight": "w", "weight_kind": kind}
    fit, peer = mle("y ~ x", frame, **options), smf.wls("y ~ x", frame, weights=frame.w).fit()
    assert_allclose(fit.estimates[:2], peer.params, rtol=1e-7)
    assert_allclose(fit.to_frame().stderr[:2], peer.HC3_se, rtol=0.03)
    worth = frame.w.sum() ** 2 / (frame.w**2).sum()
    assert f"600, with {kind} weights that are as even as {worth:.0f} equal" in fit.summary()

    robust = [l2.fit_formula("y ~ x", frame.assign(w=frame.w * by), **options) for by in (1, 1e7)]
    assert_allclose(*(each.to_frame().iloc[:, :2] for each in robust), rtol=1e-6)
    many = l2.fit_formula(
        "y ~ x",
        pd.concat([frame.assign(g="a"), frame.assign(g="b", w=9 * frame.w)]),
        by="g",
        **options,
    )
    assert_allclose(many.stderr["coef"], [robust[0].stderr["coef"]] * 2, rtol=1e-5)
    robust[0].save(tmp_path / "fit")
    again = l2.load(tmp_path / "fit")
    assert again.summary() == robust[0].summary()
    assert_allclose(
        *(each.predict(frame[:2], interval="prediction") for each in (again, robust[0]))
    )


def test_a_precise_row_is_judged_by_its_own_variance():
    weight = np.repeat([1, 400], 100)
    y = np.random.default_rng(0).normal(size=200) / np.sqrt(weight)
    y[[0, -1]] = 1
    fit = l2.fit(l2.Normal(), y, sample_weight=weight, weight_kind="precision")
    assert fit.outliers()[[0, -1]].tolist() == [False, True]
    assert list(fit.params) == ["loc", "scale"]


def test_weights_that_are_not_whole_need_their_kind(frame):
    calls = (
        lambda **kind: l2.fit(l2.Normal(), frame.y, sample_weight=frame.w, **kind),
        lambda **kind: l2.fit_many(l2.Normal(), frame.y, by=frame.g, sample_weight=frame.w, **kind),
    )
    for call in calls:
        with pytest.raises(l2.InputError, match="weight_kind"):
            call()
        assert_allclose(np.sum(call(weight_kind="frequency").nobs), frame.w.sum())
    with pytest.raises(l2.InputError, match="'frequency', 'sampling', 'precision'"):
        calls[0](weight_kind="survey")


def test_multipliers_match_glmnet():
    plant = pd.DataFrame(l2.datasets.load("stackloss"))
    strength, expected = 1 / plant.stack_loss.std(ddof=0), [-43.1204, 0.096092, 2.599521, 0]
    for multipliers in [2, 0, 1], {"Air_Flow": 2, "Water_Temp": 0}:
        fit = mle("stack_loss ~ .", plant, penalty=l2.Lasso(strength, multipliers=multipliers))
        assert_allclose(fit.estimates[:4], expected, rtol=1e-4)
    assert fit.penalty == l2.Lasso(strength, multipliers=[2, 0, 1])


def test_an_unpenalised_term_stays_under_any_strength(frame, tmp_path):
    fit = mle("y ~ x + g", frame, penalty=l2.Lasso(100, multipliers={"g": 0}))
    assert_allclose(fit.estimates[:4], [*smf.ols("y ~ g", frame).fit().params, 0], rtol=1e-6)
    chosen = l2.fit_formula("y ~ x + g + w", frame, penalty=l2.Ridge(multipliers={"w": 1e4}))
    assert abs(chosen.estimates["w"]) < 0.005 < 0.6 < chosen.estimates["x"]
    fit.save(tmp_path / "fit")
    assert l2.load(tmp_path / "fit").penalty == fit.penalty
    with pytest.raises(l2.InputError, match=r"'h'.*'g'"):
        mle("y ~ x + g", frame, penalty=l2.Lasso(multipliers={"h": 0}))


def test_a_rival_sees_the_same_samples():
    def ols(y, X):
        found = sm.OLS(y, sm.add_constant(X)).fit()
        return {"intercept": found.params[0], "coef": found.params[1:]}, {"coef": found.bse[1:]}

    def fragile(y, X):
        if y[0] > 0:
            raise ValueError("no")
        return {"scale": y.std()}

    truth, X = {"intercept": 0.0, "coef": [1.0], "scale": 1.0}, np.linspace(0, 1, 30)[:, None]
    criteria = {"likelihood": l2.MLE(), "ols": ols, "fragile": fragile}
    study = l2.simulate(LINE, truth, X=X, criteria=criteria, replications=20)
    assert_allclose(study.params["coef"][0, 1], study.params["coef"][0, 0])
    table = study.table().set_index(["criterion", "parameter"])
    assert table.coverage["ols", "coef[0]"] > 0.7
    assert table.failures["fragile", "scale"] == sum(study.sample(at)[0][0] > 0 for at in range(20))


@pytest.mark.parametrize("terms", ["k + I(k >= 2)", "np.sqrt(k)"])
def test_a_margin_that_does_not_exist_is_refused(frame, terms):
    with pytest.raises(l2.InputError, match="no derivative in 'k'"):
        mle(f"y ~ {terms}", frame).margins("k")


def test_by_takes_one_column(frame):
    with pytest.raises(l2.InputError, match="one column's name"):
        mle("y ~ x", frame, by=["g", "k"])


def test_a_curves_margin_stays_among_its_doses():
    model = l2.Regression(
        l2.Normal(), function=lambda p, x: p["a"] * x[0] ** 1.5, parameters={"a": constraints.real}
    )
    dose = np.repeat([0.0, 1, 4], 8)
    fit = l2.fit(model, dose**1.5 + np.resize([-0.1, 0.1], 24), dose)
    assert_allclose(fit.margins(0).estimate, np.mean(1.5 * dose**0.5), rtol=2e-3)


def test_precision_weights_keep_the_rule_for_a_noisy_level():
    rng, level = np.random.default_rng(0), 1.0 * (np.arange(300) < 40)
    weight = rng.uniform(1, 10, 300)
    y = 5 * level + (1 + 9 * level) * rng.normal(size=300) / np.sqrt(weight)
    fit = l2.fit(LINE, y, level, sample_weight=weight, weight_kind="precision")
    expected = sm.WLS(y, sm.add_constant(level), weight).fit(cov_type="HC3")
    assert fit.outliers()[:40].sum() <= 2
    assert_allclose(fit.params["coef"], expected.params[1], atol=expected.bse[1])
    assert_allclose(fit.stderr["coef"], expected.bse[1], rtol=0.2)


def test_precision_weights_keep_the_search_for_a_curve():
    def peak(p, x):
        return p["base"] + p["height"] * jnp.exp(-(((x[0] - p["at"]) / p["width"]) ** 2))

    truth = {"base": 2.0, "height": 10.0, "at": 712.0, "width": 4.0}
    declared = dict.fromkeys(truth, constraints.real) | {"width": constraints.positive}
    rng, x = np.random.default_rng(0), np.linspace(400, 800, 200)
    weight = rng.uniform(1, 100, 200)
    y = 2 + 10 * np.exp(-(((x - 712) / 4) ** 2)) + 0.3 * rng.normal(size=200) / np.sqrt(weight)
    model = l2.Regression(l2.Normal(), function=peak, parameters=declared)
    fit = l2.fit(model, y, x, sample_weight=weight, weight_kind="precision")
    assert_allclose([fit.params[name] for name in truth], list(truth.values()), atol=0.15)
