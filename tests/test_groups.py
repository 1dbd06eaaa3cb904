"""Absorbed and random effects against lme4 2.0.6, fixest 0.14.2, dummies and dense algebra."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from scipy import linalg, optimize, sparse, special, stats

import l2ejax as l2
from l2ejax.designs import groups as design

DATA = Path(__file__).parent / "data"
SLEEP, GRUNFELD = (pd.DataFrame(l2.datasets.load(name)) for name in ("sleep", "grunfeld"))
FATALITIES = pd.read_csv(DATA / "fatalities.csv")
POISSON = {"family": l2.Poisson()}


def mle(formula, frame, **options):
    return l2.fit_formula(formula, frame, criterion=l2.MLE(), **options)


def panel(seed=0, count=60, size=6, spread=1.0):
    rng = np.random.default_rng(seed)
    g, t = np.divmod(np.arange(count * size), size)
    x = rng.normal(size=len(g)) + rng.normal(size=count)[g]
    y = 2 * x + spread * rng.normal(size=count)[g] + rng.normal(size=len(g))
    return pd.DataFrame({"y": y, "x": x, "g": g, "t": t})


LME4 = {
    "slopes": (
        ("Reaction ~ Days + (Days | Subject)", SLEEP, {}),
        ([251.405105, 10.467286, 654.941072**0.5], [6.632276, 1.502237], 1763.939344),
        {"Subject": [[565.51521, 11.055373], [11.055373, 32.682186]]},
    ),
    "independent": (
        ("Reaction ~ Days + (Days || Subject)", SLEEP, {}),
        ([251.405105, 10.467286, 653.116013**0.5], [6.707674, 1.519315], 1762.003255),
        {"Subject": [[584.25013, 0], [0, 33.63314]]},
    ),
    "crossed": (
        ("diameter ~ (1 | plate) + (1 | sample)", pd.read_csv(DATA / "penicillin.csv"), {}),
        ([22.972222, 0.302425**0.5], [0.744596], 340.188349),
        {"plate": 0.714992, "sample": 3.135189},
    ),
    "nested": (
        ("strength ~ 1 + (1 | batch/cask)", pd.read_csv(DATA / "pastes.csv"), {}),
        ([60.053333, 0.678**0.5], [0.642135], 255.994466),
        {"batch": 1.199156, "cask:batch": 8.433667},
    ),
    "binomial": (
        (
            "incidence ~ C(period) + (1 | herd)",
            pd.read_csv(DATA / "cbpp.csv"),
            {"family": l2.Binomial(), "trials": "size"},
        ),
        ([-1.398532, -0.992316, -1.128664, -1.580316], [0.2325, 0.3066, 0.3266, 0.4274], 194.05256),
        {"herd": 0.412511},
    ),
    "poisson": (
        ("fatal ~ beertax + offset(np.log(pop)) + (1 | state) + (1 | year)", FATALITIES, POISSON),
        ([-8.385021, -0.286509], None, 4547.62722),
        {"state": 0.114053, "year": 0.00027236},
    ),
}


@pytest.mark.parametrize("name", LME4)
def test_maximum_likelihood_matches_lme4(name):
    (formula, frame, options), (estimates, errors, aic), covariances = LME4[name]
    fit = mle(formula, frame, **options)
    assert fit.status == "converged"
    assert_allclose(fit.estimates, estimates, rtol=2e-4)
    for term, expected in covariances.items():
        assert_allclose(fit.effect_covariance[term], expected, rtol=1e-3)
    assert_allclose(l2.compare(fit).to_frame()["aic"], aic, atol=2e-3)
    if errors:  # glmer differentiates its objective twice, where we take the expected information
        ours = np.sqrt(fit.covariance("model").diagonal())[: len(errors)]
        assert_allclose(ours, errors, rtol=0.04 if options else 1e-4)


def test_effects_match_ranef():
    effects = mle("Reaction ~ Days + (Days | Subject)", SLEEP).effects["Subject"]
    assert list(effects) == ["Intercept", "Days", "(rows)", "(weight)"]
    expected = [[2.815682, 9.075534, 10, 1], [-40.048485, -8.644067, 10, 1]]
    assert_allclose(effects.loc[[308, 309]], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("formula", "frame", "options", "coef", "one_way", "two_way", "effects"),
    [
        (
            "inv ~ value + capital | firm + year",
            GRUNFELD,
            {},
            [0.117715855, 0.357916273],
            [0.01082443, 0.04784840],
            [0.01126579, 0.04519128],
            [[-86.90023, 120.15401], [0, -19.197405]],
        ),
        (
            "fatal ~ beertax + unemp | state + year",
            FATALITIES,
            POISSON,
            [-0.27394247, -0.04159653],
            [0.16906087, 0.00675259],
            [0.15030036, 0.00777976],
            [[7.820785, 6.951158], [0, -0.03012945]],
        ),
    ],
)
def test_maximum_likelihood_matches_fixest(
    formula, frame, options, coef, one_way, two_way, effects
):
    ways = formula.partition("| ")[2].split(" + ")
    fit = mle(formula, frame, groups=ways[0], **options)
    assert "Intercept" not in fit.names
    assert_allclose(fit.params["coef"], coef, rtol=1e-6)
    assert_allclose(fit.params.get("scale", 51.7245247), 51.7245247, rtol=1e-5)
    assert_allclose(fit.stderr["coef"], one_way, rtol=0.01)
    assert_allclose(mle(formula, frame, groups=ways, **options).stderr["coef"], two_way, rtol=0.02)
    assert_allclose([fit.effects[way]["Intercept"].iloc[:2] for way in ways], effects, rtol=1e-5)


def test_two_way_clusters_of_a_plain_fit_match_fixest():
    line, ways = l2.Regression(l2.Normal()), GRUNFELD[["firm", "year"]]
    fit = l2.fit(
        line, GRUNFELD.inv, GRUNFELD[["value", "capital"]], criterion=l2.MLE(), groups=ways
    )
    assert_allclose(fit.to_frame().stderr[:3], [19.505608, 0.01635175, 0.07847391], rtol=0.01)
    with pytest.raises(l2.InputError, match="two ways"):
        l2.bootstrap(fit)


@pytest.mark.parametrize("most_inverted", [2500, 0])
def test_three_absorbed_factors_equal_their_dummies(most_inverted, monkeypatch):
    monkeypatch.setattr(design, "MOST_INVERTED", most_inverted)
    frame = panel().sample(frac=0.8, random_state=0)
    frame["k"] = np.random.default_rng(1).choice(list("abcde"), len(frame))
    fit, peer = mle("y ~ x | t + g + k", frame), smf.ols("y ~ x + C(t) + C(g) + k", frame).fit()
    assert_allclose(fit.params["coef"], peer.params["x"], rtol=1e-7)
    assert_allclose(fit.predict(frame), peer.fittedvalues, atol=1e-6)
    assert_allclose(fit.params["scale"], peer.scale**0.5, rtol=1e-5 if most_inverted else 0.01)
    if most_inverted:
        assert_allclose(fit.stderr["coef"], peer.HC2_se["x"], rtol=0.01)


@pytest.mark.parametrize("numbers", [2**22, 40])
def test_the_equations_equal_their_dense_form(numbers, monkeypatch):
    monkeypatch.setattr(design, "_NUMBERS", numbers)
    rng, shapes = np.random.default_rng(0), [(30, 2), (4, 3), (5, 1)]
    groupings = [
        design.Grouping("", rng.integers(g, size=90), g, rng.normal(size=(90, q)), np.ones((q, q)))
        for g, q in shapes
    ]
    priors = [rng.uniform(1, 2, (g, 1, 1)) * (np.eye(q) + 0.3) for g, q in shapes]
    equations = design.Equations(groupings, weight := rng.uniform(size=90), priors)
    z = np.hstack([each.matrix.toarray() for each in groupings])
    whole = z.T * weight @ z + linalg.block_diag(*(b for each in priors for b in each))
    inverse, (by_row, blocks) = np.linalg.inv(whole), equations.variances
    assert_allclose(by_row, np.diag(z @ inverse @ z.T))
    diagonal = linalg.block_diag(*(block for each in blocks for block in each))
    assert_allclose(diagonal, inverse * (diagonal != 0))
    assert_allclose(equations.log_determinant, np.linalg.slogdet(whole)[1])
    solved = equations.solve([each.gathered(weight[:, None]) for each in groupings])
    assert_allclose(np.concatenate(solved, None), inverse @ z.T @ weight)


def test_a_balanced_design_has_the_intervals_of_its_analysis_of_variance():
    frame = panel(count=8, size=20, spread=3).assign(treated=lambda d: d.g % 2)
    frame["y"] -= 2 * frame.x
    fit = l2.fit_formula("y ~ treated + t + (1 | g)", frame)
    means = smf.ols("y ~ treated", frame.groupby("g").mean()).fit()
    assert_allclose(fit.conf_int()["coef"][0], means.conf_int().loc["treated"], atol=0.04)
    within = smf.ols("y ~ t + C(g)", frame).fit(cov_type="HC2", use_t=True)
    assert_allclose(
        np.ptp(fit.conf_int()["coef"][1]), np.ptp(within.conf_int().loc["t"]), rtol=0.03
    )


# The default


@pytest.mark.parametrize("formula", ["y ~ x | g", "y ~ x + (1 | g)"])
@pytest.mark.parametrize("size", [2, 3, 10])
@pytest.mark.parametrize("fault", ["y", "x", "groups in x"])
def test_gross_errors_leave_the_classical_fit_to_the_good_rows(formula, size, fault):
    frame = panel(size, 600 // size, size)
    rng = np.random.default_rng(1)
    bad = frame.g % 10 == 0 if "groups" in fault else rng.random(600) < 0.1
    dirty = frame.assign(**{fault[-1]: frame[fault[-1]] + bad * rng.uniform(15, 40, 600)})
    fit, good = l2.fit_formula(formula, dirty), mle(formula, frame[~bad])
    assert abs(fit.params["coef"] - good.params["coef"]) < 0.6 * good.stderr["coef"]
    assert_allclose(fit.params["scale"], good.params["scale"], rtol=0.04)
    assert_allclose(fit.stderr["coef"], good.stderr["coef"], rtol=0.12)
    assert np.mean(fit.weights[bad] < 0.01) > 0.9


def test_wild_groups_are_reported_and_keep_their_own_effects():
    frame = panel()
    wild = frame.g.isin([3, 17, 40])
    fit = l2.fit_formula("y ~ x + (1 | g)", frame.assign(y=frame.y + 25 * wild))
    effects, good = fit.effects["g"], mle("y ~ x + (1 | g)", frame[~wild])
    assert effects.index[effects["(weight)"] < 0.5].tolist() == [3, 17, 40]
    assert_allclose(effects.Intercept[[3, 17, 40]], 25, atol=3)
    assert_allclose(fit.effect_covariance["g"], good.effect_covariance["g"], rtol=0.1)
    assert fit.weights[wild].min() > 0.9
    assert "3 level(s) of `g` are wild" in fit.summary()
    assert fit.plot().texts


def test_a_group_of_mostly_gross_errors_follows_its_ordinary_row():
    frame = panel(size=3, count=100)
    bad = frame.index.isin([0, 1, 50, 100, 151, 200, 250])
    fit = l2.fit_formula("y ~ x | g", frame.assign(y=frame.y + 200 * bad))
    assert abs(fit.predict()[2] - frame.y[2]) < 1


@pytest.mark.parametrize("formula", ["y ~ x | g", "y ~ x + (1 | g)"])
def test_large_clean_counts_are_not_lost_with_rows_whose_x_is_wrong(formula):
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(200), 3), rng.normal(size=600)
    y = rng.poisson(np.exp(1 + 0.5 * x + 1.3 * rng.normal(size=200)[g]))
    bad = rng.random(600) < 0.1
    data = {"y": np.where(bad, 50 * y + 500, y), "x": x - bad * rng.uniform(10, 30, 600), "g": g}
    kept = l2.fit_formula(formula, data, family=l2.Poisson()).weights > 0.5
    assert not kept[bad].any()
    assert y[kept].sum() > 0.95 * y[~bad].sum()


@pytest.mark.parametrize("seed", range(3))
def test_wrong_values_at_one_end_of_x_do_not_cost_a_long_tail_at_the_other(seed):
    firms, options = pd.read_csv(DATA / "employment.csv"), {"family": l2.Gamma()}
    bad = np.random.default_rng(seed).random(len(firms)) < 0.1
    dirty = firms.assign(emp=firms.emp + 2000 * bad, capital=firms.capital - 100 * bad)
    fit = l2.fit_formula("emp ~ capital | firm", dirty, **options)
    classical = mle("emp ~ capital | firm", firms[~bad], **options)
    assert abs(fit.params["coef"] - classical.params["coef"]) < classical.stderr["coef"]


def test_rejected_rows_do_not_move_an_error():
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(200), 4), rng.normal(size=800)
    y, bad = rng.gamma(20, np.exp(x + rng.normal(size=200)[g])), rng.random(800) < 0.1
    data = {"y": np.where(bad, 20 * y.max(), y), "x": x - 60 * bad + 30 * (g < 15), "g": g}
    fit = l2.fit_formula("y ~ x | g", data, family=l2.Gamma())
    assert_allclose(fit.stderr["coef"], (20 * (np.sum(~bad) - 200)) ** -0.5, rtol=0.25)


def test_a_clean_top_dose_counts():
    frame, rng = (
        panel().assign(x=lambda d: np.array([0, 1, 2, 3, 5, 100])[d.t]),
        np.random.default_rng(0),
    )
    samples = [frame.assign(y=frame.x + frame.g % 3 + rng.normal(size=360)) for _ in range(20)]
    assert sum(l2.fit_formula("y ~ x | g", each).weights.mean() < 0.95 for each in samples) <= 1


def own_gumbel(params, y):
    z = (y - params["mode"]) / params["width"]
    return -z - jnp.exp(-z) - jnp.log(params["width"])


FAMILIES = {
    "gamma": (l2.Gamma(), lambda r, eta: r.gamma(4, np.exp(eta) / 4), {"shape": 4}),
    "weibull": (l2.Weibull(), lambda r, eta: np.exp(eta) * r.weibull(2, len(eta)), {"shape": 2}),
    "poisson": (l2.Poisson(), lambda r, eta: r.poisson(np.exp(eta)), {}),
    "negative binomial": (
        l2.NegativeBinomial(),
        lambda r, eta: r.negative_binomial(5, 5 / (5 + np.exp(eta))),
        {},
    ),
    "laplace": (l2.Laplace(), lambda r, eta: r.laplace(eta, 0.3), {}),
    "student": (l2.StudentT(), lambda r, eta: eta + 0.3 * r.standard_t(5, len(eta)), {}),
    "own": (
        l2.Density(own_gumbel, {"mode": constraints.real, "width": constraints.positive}),
        lambda r, eta: r.gumbel(eta, 0.3),
        {"width": 0.3},
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_other_families_recover_the_truth(name):
    (family, draw, shared), frame, rng = (
        FAMILIES[name],
        panel(count=80, size=8),
        np.random.default_rng(2),
    )
    y = draw(rng, 2 + 0.3 * frame.x.to_numpy() + rng.normal(0, 0.5, 80)[frame.g])
    frame["y"] = np.where(rng.random(640) < 0.05, 1000 * np.abs(y).max(), y)
    for formula in "y ~ x | g", "y ~ x + (1 | g)":
        fit = l2.fit_formula(formula, frame, family=family)
        assert fit.converged
        assert abs(fit.params["coef"] - 0.3) < 3 * fit.stderr["coef"] < 0.12
        for parameter, truth in shared.items():
            assert abs(fit.params[parameter] - truth) < 3 * fit.stderr[parameter] < 0.3 * truth
    assert_allclose(np.sqrt(fit.effect_covariance["g"]), 0.5, rtol=0.25)


def test_extra_zeros_take_random_effects_but_no_bar():
    frame, rng, family = (
        panel(count=80, size=8),
        np.random.default_rng(3),
        l2.ZeroInflated(l2.Poisson()),
    )
    mean = np.exp(1.5 + 0.3 * frame.x + rng.normal(0, 0.5, 80)[frame.g])
    frame["y"] = rng.poisson(mean) * (rng.random(640) > 0.3)
    fit = l2.fit_formula("y ~ x + (1 | g)", frame, family=family)
    assert (abs(fit.estimates - [1.5, 0.3, 0.3]) < 3 * fit.to_frame().stderr).all()
    with pytest.raises(l2.InputError, match="pscl"):
        l2.fit_formula("y ~ x | g", frame, family=family)


def test_binary_slopes_are_corrected_or_refused():
    frame, options = panel(count=1500, size=8), {"family": l2.Binomial()}
    frame["y"] = 1 * (np.random.default_rng(4).logistic(size=len(frame)) < frame.x)
    fit = l2.fit_formula("y ~ x | g", frame, **options)
    assert mle("y ~ x | g", frame, **options).params["coef"] > 1.12 * fit.params["coef"]
    assert abs(fit.params["coef"] - 1) < 2 * fit.stderr["coef"] < 0.07
    with pytest.raises(l2.InputError, match=r"\(1 \| g\)"):
        l2.fit_formula("y ~ x | g", frame[frame.t < 3], **options)


def test_rare_events_are_no_outliers():
    frame = panel(count=100, size=300)
    frame["y"] = 1 * (np.random.default_rng(5).logistic(size=len(frame)) < 0.3 * frame.x - 7)
    fit = l2.fit_formula("y ~ x + (1 | g)", frame, family=l2.Binomial())
    assert fit.weights[frame.y == 1].mean() > 0.9


@pytest.mark.parametrize("formula", ["y ~ x | g + t", "y ~ x + (x | g)"])
def test_units_order_and_copies_change_nothing(formula):
    frame = panel(6, count=30).assign(y=lambda d: d.y + 20 * (d.index % 17 == 0) + d.x * (d.g % 3))
    fit = l2.fit_formula(formula, frame)
    other = frame.assign(y=1e7 * frame.y, x=1e-5 * frame.x, g="no. " + frame.g.astype(str))[::-1]
    moved = l2.fit_formula(formula, other)
    assert_allclose(moved.predict()[::-1] / 1e7, fit.predict(), atol=1e-4)
    assert_allclose(moved.stderr["coef"] / 1e12, fit.stderr["coef"], rtol=1e-4)
    copies = 1 + frame.index % 3
    weighted = l2.fit_formula(formula, frame, sample_weight=copies)
    repeated = l2.fit_formula(formula, frame.loc[frame.index.repeat(copies)])
    assert_allclose(weighted.to_frame().iloc[:, :2], repeated.to_frame().iloc[:, :2], rtol=1e-3)


# A factor of many levels


def test_many_dummies_are_absorbed_and_written_out():
    frame = panel(count=200, size=8)
    bad = frame.index % 16 == 0
    fit = l2.fit_formula("y ~ x + C(g)", frame.assign(y=frame.y + 30 * bad))
    peer = smf.ols("y ~ x + C(g)", frame[~bad]).fit()
    table = fit.to_frame().loc[peer.params.index]
    assert np.median(abs(table.estimate - peer.params) / peer.bse) < 0.05
    assert_allclose(np.median(table.stderr / peer.bse), 1, atol=0.15)
    assert_allclose(fit.predict(frame[:5]), fit.predict()[:5])
    clustered = fit.clustered(frame.g).to_frame().stderr / fit.to_frame().stderr
    assert clustered.between(0.75, 1.3).all()

    X = sparse.hstack([sparse.eye_array(200).tocsr()[frame.g], frame[["x"]].to_numpy()])
    same = l2.fit(l2.Regression(l2.Normal(), intercept=False), frame.y + 30 * bad, X)
    assert_allclose(same.predict(X), fit.predict(), atol=1e-6)
    with pytest.raises(l2.InputError, match="absorb"):
        l2.fit(same.model, np.ones(10**5), sparse.eye_array(10**5))


# After the fit


def test_predictions_for_known_new_and_typical_groups():
    fit = l2.fit_formula("Reaction ~ Days + (Days | Subject)", SLEEP)
    new = {"Days": [2, 2], "Subject": [309, 1]}
    typical = fit.params["intercept"] + 2 * fit.params["coef"][0]
    own = fit.effects["Subject"].loc[309].iloc[:2] @ [1, 2]
    assert_allclose(fit.predict(new), [typical + own, typical])
    assert_allclose(fit.predict({"Days": [2]}, effects=False), typical)
    assert_allclose(fit.predict(effects=False)[2], typical)
    assert_allclose(fit.predict(SLEEP), SLEEP.Reaction - fit.residuals)
    _, low, high = fit.predict(new, interval="prediction")
    spread = [1, 2] @ fit.effect_covariance["Subject"] @ [1, 2] + fit.params["scale"] ** 2
    assert_allclose(high[1] - low[1], 2 * 1.96 * np.sqrt(spread), rtol=0.1)
    expected = stats.norm.logpdf(250, [typical + own, typical], fit.params["scale"])
    assert_allclose(fit.log_density([250, 250], new), expected)


def test_an_absorbed_prediction_has_the_error_of_its_group():
    frame = panel().assign(x=lambda d: d.x + 1000)
    fit, peer = mle("y ~ x | g", frame), smf.ols("y ~ x + C(g)", frame).fit()
    _, low, high = fit.predict(frame, interval="confidence")
    assert_allclose(
        np.mean((high - low) / np.ptp(peer.get_prediction().conf_int(), 1)), 1, atol=0.02
    )
    with pytest.raises(l2.InputError, match=r"`g` at row 1 .* unseen.*effects=False"):
        fit.predict({"x": [0, 0], "g": [1, 99]})
    middle = fit.effects["g"].Intercept.median() + 1000 * fit.params["coef"]
    assert_allclose(fit.predict({"x": [1000]}, effects=False), middle, atol=0.05)


def test_compare_and_anova():
    formulas = "y ~ x", "y ~ x + (1 | g)", "y ~ x + (x | g)", "y ~ x | g"
    frame = panel().assign(y=lambda d: d.y + 30 * (d.index % 20 == 0))
    fits = [l2.fit_formula(formula, frame) for formula in formulas]
    assert l2.compare(*fits).best is fits[1]
    assert_allclose(fits[1].anova().fvalue, fits[1].to_frame().t["x"] ** 2)
    assert_allclose(fits[1].anova().pvalue, fits[1].pvalues["coef"])


def test_a_saved_fit_holds_its_effects(tmp_path):
    frame = panel().assign(day=lambda d: pd.Timestamp("2020-01-01") + pd.to_timedelta(d.t, "D"))
    frame["g"] = pd.Categorical("<b>" + frame.g.astype(str))
    fit = l2.fit_formula("y ~ x + (1 | g) + (0 + center(x) | g) | day", frame)
    fit.save(tmp_path / "fit")
    again = l2.load(tmp_path / "fit")
    assert again.summary() == fit.summary()
    for term in "g", "day":
        pd.testing.assert_frame_equal(
            again.effects[term], fit.effects[term], check_index_type=False
        )
    assert_allclose(*(each.predict(frame, interval="prediction") for each in (fit, again)))


def test_groups_that_tell_nothing_are_counted():
    frame = panel(count=20).assign(y=lambda d: np.random.default_rng(0).poisson(3, 120) * (d.g > 1))
    frame.loc[119, "g"] = 77
    frame.loc[119, "y"] = 4
    fit = l2.fit_formula("y ~ x | g", frame, **POISSON)
    summary = " ".join(fit.summary().split())
    assert "2 level(s) of `g`, in 12 rows, tell nothing" in summary
    assert "1 level(s) of `g` are singletons" in summary
    assert_allclose(fit.predict()[:12], 0, atol=1e-12)
    rest = l2.fit_formula("y ~ x | g", frame[12:119], **POISSON)
    assert_allclose(fit.estimates, rest.estimates, atol=1e-3)


def test_a_variance_of_zero_is_a_boundary():
    frame = panel(spread=0)
    frame["y"] -= (frame.y - 2 * frame.x).groupby(frame.g).transform("mean")
    fit = mle("y ~ x + (1 | g)", frame)
    assert (fit.status, fit.effect_covariance["g"].iloc[0, 0]) == ("boundary", 0)
    assert_allclose(fit.estimates[:2], smf.ols("y ~ x", frame).fit().params, atol=1e-5)


def test_missing_labels_are_named_or_dropped():
    frame = panel().assign(g=lambda d: d.g.mask(d.index == 7))
    with pytest.raises(l2.InputError, match=r"row 7.*'g'|'g'.*row 7"):
        l2.fit_formula("y ~ x + (1 | g)", frame)
    fit = l2.fit_formula("y ~ x + (1 | g)", frame, missing="drop")
    assert_allclose(fit.estimates, l2.fit_formula("y ~ x + (1 | g)", frame.dropna()).estimates)
    assert np.flatnonzero(np.isnan(fit.predict(frame))).tolist() == [7]


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        ("y ~ x + I(g**2) | g", {}, r"`g` absorb 'I\(g \*\* 2\)'"),
        ("y ~ x + I(g + t) | g + t", {}, "`g` and `t` absorb"),
        ("y ~ x + I(2 * x) + (1 | g)", {}, "collinear"),
        ("y ~ t | x", {}, "`x` is continuous"),
        ("y ~ x + (1 | row)", {}, "one row in every group"),
        ("y ~ x + (1 | one)", {}, "one level"),
        ("y ~ x + (1 | g) | g", {}, "both absorbed and random"),
        ("y ~ x + (1 | half) | g", {}, "leave nothing"),
        ("y ~ x + (1 | g) + (x | g)", {}, "two random effects"),
        ("y ~ x | h", {}, "'h' is not that"),
        ("y ~ x | g | t", {}, "more than one"),
        ("y ~ x * (1 | g)", {}, "term of its own|cannot be parsed"),
        ("y ~ x | g", {"criterion": l2.Trimmed()}, "default criterion or `MLE"),
        ("y ~ x | g", {"criterion": l2.L2E()}, "default criterion or `MLE"),
        ("y ~ x | g", {"penalty": l2.Lasso()}, "no `penalty`"),
        ("y + t ~ x | g", {"family": l2.MultivariateNormal()}, "several columns"),
        ("Surv(y, t > 0) ~ x | g", {}, "censored"),
        ("y ~ x + (1 | g)", {"groups": "t"}, "cut across"),
    ],
)
def test_bad_input_gets_its_cause(formula, options, cause):
    frame = panel().assign(row=lambda d: d.index, one=1, half=lambda d: d.g // 2)
    with pytest.raises(l2.InputError, match=cause):
        l2.fit_formula(formula, frame, **options)


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        (int, str),
        ("id {}".format, "ID {} ".format),
        (lambda g: pd.Timestamp(g, unit="D", tz="UTC"), lambda g: pd.Timestamp(g, unit="D")),
    ],
)
def test_a_known_label_in_another_form_is_no_new_group(fitted, new):
    fit = l2.fit_formula("y ~ x + (1 | g)", panel().assign(g=lambda d: d.g.map(fitted)))
    with pytest.raises(l2.InputError, match="which the fit knows as"):
        fit.predict({"x": [0], "g": [new(3)]})
    assert fit.predict({"x": [0], "g": [new(9999)]}) == fit.predict({"x": [0]}, effects=False)


@pytest.mark.parametrize("formula", ["y ~ x + (1 | g)", "y ~ x | g"])
@pytest.mark.parametrize("noise", [1e-8, 0])
def test_gross_errors_do_not_stand_in_for_slight_noise(formula, noise):
    rng, g = np.random.default_rng(3), np.arange(480) // 12
    x, errors = rng.normal(size=480), (rng.random(480) < 0.2) * rng.normal(0, 30, 480)
    y = rng.normal(0, 50, 40)[g] + 2 * x + rng.normal(0, noise, 480) + errors
    data = {"y": y, "x": x, "g": g}
    if noise:
        assert l2.fit_formula(formula, data).params["scale"] == pytest.approx(noise, rel=0.15)
    else:
        with pytest.raises(l2.FitError, match="exactly"):
            l2.fit_formula(formula, data)


def test_rows_without_noise_get_their_cause():
    with pytest.raises(l2.FitError, match="exactly"):
        l2.fit_formula("y ~ x + (1 | g)", panel().assign(y=3.0))
    with pytest.raises(l2.FitError, match="exactly"):
        l2.fit_formula("y ~ x | g", panel().assign(y=lambda d: 2 * d.x + d.g))


def test_variances_that_fall_to_zero_match_lme4():
    """The steps grow on the way, which is no swing to be damped."""
    fit = mle("lwt ~ age + (age | ftv)", pd.read_csv(DATA / "birth_weights.csv"))
    assert fit.status == "boundary"
    assert_allclose(fit.estimates, [105.6847221, 1.0386128, 29.996129], rtol=1e-5)


def slopes(seed, sizes):
    """Levels of these sizes, whose intercepts, slopes and noise all have a deviation of 1."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(len(sizes)), sizes)
    x, effects = rng.normal(size=len(g)), rng.normal(size=(len(sizes), 2))[g]
    y = effects[:, 0] + (2 + effects[:, 1]) * x + rng.normal(size=len(g))
    return pd.DataFrame({"y": y, "x": x, "g": g})


@pytest.mark.parametrize("seed", range(4))
def test_random_slopes_are_at_the_maximum_of_the_dense_likelihood(seed):
    frame = slopes(seed, [2, 3, 9] * 3)
    X, same = np.c_[np.ones(len(frame)), frame.x], np.equal.outer(*[frame.g.to_numpy()] * 2)

    def deviance(theta):
        z = X @ [[theta[3], 0], [theta[4], theta[5]]]
        covariance = same * (z @ z.T) + theta[2] ** 2 * np.eye(len(X))
        return -2 * stats.multivariate_normal.logpdf(frame.y, X @ theta[:2], covariance)

    best = optimize.minimize(deviance, [0, 2, 1, 1, 0, 1])
    fit = mle("y ~ x + (x | g)", frame)
    assert_allclose(fit.estimates, best.x[:3], atol=1e-3)
    assert_allclose(l2.compare(fit).to_frame()["aic"], best.fun + 12, atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rounded", [False, True])
def test_rows_that_their_own_slopes_fit_or_that_are_tied_leave_the_scale(seed, rounded):
    frame = slopes(seed, [1, 2, 3, 3] * 40)
    if rounded:  # about 60% are 0
        frame["y"] = np.round(np.random.default_rng(seed).normal(0.1 * frame.x, 0.55))
    fit, classical = l2.fit_formula("y ~ x + (x | g)", frame), mle("y ~ x + (x | g)", frame)
    assert fit.weights.mean() > 0.98
    assert_allclose(fit.params["scale"], classical.params["scale"], rtol=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_a_small_level_is_not_remote_for_being_small(seed):
    frame = slopes(seed, [300] * 3 + [1] * 60).assign(y=lambda d: d.y + 5 * d.x * (d.g % 7 - 3))
    assert l2.fit_formula("y ~ x + (x | g)", frame).weights[frame.g > 2].mean() > 0.95


@pytest.mark.parametrize("seed", range(4))
def test_small_levels_do_not_explain_wrong_x_by_their_slopes(seed):
    """The wrong values leave no gap, and the nearest of them are plausible."""
    frame, rng = slopes(seed, [3] * 150), np.random.default_rng(seed)
    bad = rng.random(len(frame)) < 0.1
    dirty = frame.assign(y=frame.y + 25 * bad, x=frame.x - bad * rng.uniform(4, 10, len(frame)))
    fit, classical = l2.fit_formula("y ~ x + (x | g)", dirty), mle("y ~ x + (x | g)", dirty)
    assert abs(fit.params["coef"] - 2) < 0.5 < 1.5 < abs(classical.params["coef"] - 2)


def test_counts_whose_first_predictions_are_vast_come_back():
    ships = pd.read_csv(DATA / "ships.csv")
    formula = "accident ~ service + (service | ship)"
    fit, classical = l2.fit_formula(formula, ships, **POISSON), mle(formula, ships, **POISSON)
    longest = ships.service > 7000
    assert_allclose(fit.predict()[longest], classical.predict()[longest], rtol=0.1)


def test_groups_of_mostly_one_outcome_reach_the_maximum_of_laplaces_likelihood():
    rng = np.random.default_rng(6)
    x = rng.normal(size=(80, 8))
    y = rng.binomial(1, special.expit(2 + x + 6 * rng.normal(size=(80, 1))))

    def deviance(theta):
        eta, precision, effects = theta[0] + theta[1] * x, theta[2] ** -2, np.zeros((80, 1))
        for _ in range(60):
            p = special.expit(eta + effects)
            curvature = (p * (1 - p)).sum(1, keepdims=True) + precision
            effects += np.clip(
                ((y - p).sum(1, keepdims=True) - precision * effects) / curvature, -1, 1
            )
        fitted = special.log_expit((2 * y - 1) * (eta + effects)).sum()
        return np.sum(precision * effects**2 + np.log(curvature / precision)) - 2 * fitted

    frame = {"y": y.ravel(), "x": x.ravel(), "g": np.arange(640) // 8}
    fit = mle("y ~ x + (1 | g)", frame, family=l2.Binomial())
    assert fit.status == "converged"
    found = [*fit.estimates, fit.effect_covariance["g"].iloc[0, 0] ** 0.5]
    assert_allclose(found, optimize.minimize(deviance, [2, 1, 6]).x, rtol=2e-3)
