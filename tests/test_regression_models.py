"""Regressions over other families, and models built from models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpyro.distributions import constraints
from scipy import special, stats

import l2ejax as l2

SIZE = 250
X = np.random.default_rng(0).normal(size=(SIZE, 2))
ETA = 1 + X @ [0.5, -0.3]
WILD = np.arange(SIZE) % 10 == 0


def cloglog(eta):
    return -np.expm1(-np.exp(eta))


# (family, link, its other values, SciPy's distribution at η, y)
LINKED = [
    (l2.Poisson(), None, {}, lambda e: stats.poisson(np.exp(e)), 3),
    (l2.Poisson(), "identity", {}, stats.poisson, 3),
    (l2.Binomial(), "probit", {"trials": 9}, lambda e: stats.binom(9, special.ndtr(e)), 3),
    (l2.Binomial(), "cloglog", {"trials": 9}, lambda e: stats.binom(9, cloglog(e)), 3),
    (l2.Geometric(), None, {}, lambda e: stats.geom(1 / (1 + np.exp(e)), -1), 3),
    (l2.LogSeries(), None, {}, lambda e: stats.logser(special.expit(e)), 3),
    (l2.Gamma(), None, {"shape": 3}, lambda e: stats.gamma(3, 0, np.exp(e) / 3), 2),
    (l2.Weibull(), None, {"shape": 3}, lambda e: stats.weibull_min(3, 0, np.exp(e)), 2),
    (l2.Exponential(), None, {}, lambda e: stats.expon(0, np.exp(e)), 2),
    (l2.LogNormal(), None, {"scale": 2}, lambda e: stats.lognorm(2, 0, np.exp(e)), 2),
    (l2.StudentT(), "log", {"scale": 2, "df": 4}, lambda e: stats.t(4, np.exp(e), 2), 2),
    (l2.ExponentialPower(), None, {"scale": 2, "power": 1}, lambda e: stats.laplace(e, 4), 2),
    (l2.Beta(), None, {"precision": 7}, lambda e: stats.beta(*7 * special.expit([e, -e])), 0.4),
]


@pytest.mark.parametrize(("family", "link", "others", "exact", "y"), LINKED)
def test_each_family_links_what_it_should(family, link, others, exact, y):
    model = l2.Regression(family, link)
    params = {"intercept": 0.2, "coef": np.array([0.5]), "offset": 0.1, "X": np.array([0.8])}
    params |= {name: float(value) for name, value in others.items()}
    with jax.enable_x64(True):
        log_f, mean = jax.jit(lambda p: (model.log_density(p, float(y)), model.mean(p)))(params)
    exact = exact(0.7)
    assert float(log_f) == pytest.approx(exact.logpmf(y) if model.discrete else exact.logpdf(y))
    assert float(mean) == pytest.approx(exact.mean())


def test_negative_binomial_with_an_offset():
    rng = np.random.default_rng(1)
    offset = rng.uniform(0, 1, SIZE)
    y = rng.negative_binomial(2, 2 / (2 + np.exp(ETA + offset)))
    model, options = (
        l2.Regression(l2.NegativeBinomial()),
        {"fixed": {"offset": offset}, "restarts": 4},
    )
    reference = sm.NegativeBinomial(y, sm.add_constant(X), offset=offset).fit(disp=0, gtol=1e-7)

    def flat(params):
        return [params["intercept"], *params["coef"], params["dispersion"]]

    exact = l2.fit(model, y, X, criterion=l2.MLE(), **options)
    assert flat(exact.params) == pytest.approx(reference.params, rel=1e-5)
    robust = l2.fit(model, np.where(WILD, 500, y), X, criterion=l2.DPD(0.5), **options)
    assert flat(robust.params) == pytest.approx([1, 0.5, -0.3, 0.5], abs=0.2)


def test_nonlinear_mean_with_nested_parameters_in_any_units():
    def curve(p, x):
        middle, width = p["curve"]["rise"]
        return p["curve"]["top"] * jax.nn.sigmoid((x[0] - middle) / width)

    shape = {"top": constraints.real, "rise": (constraints.real, constraints.positive)}
    model = l2.Regression(l2.Normal(), function=curve, parameters={"curve": shape})
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 10, SIZE)
    y = 10 * special.expit(x - 6) + rng.normal(0, 0.3, SIZE) + 60 * WILD
    for y_unit, x_unit in [(1, 1), (1e12, 1e-12), (1e-12, 1e12), (1, 1e-12)]:
        fit = l2.fit(model, y * y_unit, x * x_unit)
        top, (middle, width) = fit.params["curve"].values()
        assert (top / y_unit, middle / x_unit, width / x_unit) == pytest.approx(
            (10, 6, 1), rel=0.07
        )
    assert isinstance(fit.stderr["curve"]["rise"], tuple)
    again = l2.fit(model, y, x * x_unit, start=fit.params, restarts=0)
    assert again.params["curve"]["rise"] == pytest.approx(fit.params["curve"]["rise"], rel=1e-6)


def test_nested_declarations_reach_a_density_in_the_same_nesting():
    layer = {"w": (constraints.real, (2, 2)), "b": (constraints.real, 2)}
    seen = []
    model = l2.Density(
        lambda p, y: seen.append(jax.tree.map(jnp.shape, p)) or -y,
        {"layers": [layer, layer], "pair": (constraints.real, (constraints.positive, 3))},
        start={"layers": [None, {"b": [1, 2]}]},
    )
    assert model.suggest(np.zeros(3), None) == {"layers.1.b": [1, 2]}
    model.log_density({name: np.ones(entry.shape) for name, entry in model.parameters.items()}, 0.0)
    expected = {"layers": [{"w": (2, 2), "b": (2,)}] * 2, "pair": ((), (3,))}
    assert seen and all(each == expected for each in seen)
    with pytest.raises(TypeError, match=r"parameters\['layers.1'\] must be a numpyro constraint"):
        l2.Density(lambda p, y: -y, {"layers": [layer, 0.5]})


def test_linear_predictor_for_the_scale():
    y = ETA + np.exp(0.6 * X[:, 0]) * np.random.default_rng(1).normal(0, 0.2, SIZE) + 60 * WILD
    wild = np.vstack([[1e300, 1e300], X[1:]])
    params = l2.fit(l2.Regression(l2.Normal(), scale_columns=[0]), y, wild).params
    assert params["coef"] == pytest.approx([0.5, -0.3], abs=0.04)
    assert params["scale_coef"] == pytest.approx([0.6], abs=0.15)
    assert params["scale_intercept"] == pytest.approx(np.log(0.2), abs=0.2)


def test_multivariate_response():
    y = np.outer(ETA, [1, 2]) + np.random.default_rng(1).normal(size=(SIZE, 2)) @ [[1, 1], [0, 1]]
    params = l2.fit(l2.Regression(l2.MultivariateNormal()), y, X, criterion=l2.MLE()).params
    design = sm.add_constant(X)
    exact = np.linalg.lstsq(design, y)[0]
    np.testing.assert_allclose(np.vstack([params["intercept"], params["coef"]]), exact, rtol=1e-6)
    np.testing.assert_allclose(params["cov"], np.cov((y - design @ exact).T, ddof=0), rtol=1e-6)


def test_multivariate_mixture_under_the_default_criterion():
    rng = np.random.default_rng(1)
    y = rng.normal(size=(SIZE, 2)) + np.outer(np.arange(SIZE) < 75, [4, 3])
    y[WILD] = rng.uniform(-80, 80, (25, 2))
    params = l2.fit(l2.Mixture(l2.MultivariateNormal(), 2), y).params
    assert params["weights"] == pytest.approx([0.7, 0.3], abs=0.06)
    np.testing.assert_allclose(params["loc"], [[0, 0], [4, 3]], atol=0.4)
    np.testing.assert_allclose(params["cov"], [np.eye(2)] * 2, atol=0.55)


@pytest.mark.parametrize(
    ("model", "truth", "name", "limit"),
    [
        (l2.StudentT(), stats.norm(3, 2), "df", np.inf),
        (l2.NegativeBinomial(), stats.binom(1000, 0.03), "dispersion", 0),
    ],
)
def test_a_family_reaches_its_limit(model, truth, name, limit):
    y = truth.ppf(np.linspace(0.02, 0.98, 100))
    fit = l2.fit(model, y, criterion=l2.DPD(0.5))
    centre = next(iter(fit.params))
    assert fit.status == "boundary"
    assert fit.params[name] == pytest.approx(limit)
    assert fit.params[centre] == pytest.approx(y.mean(), rel=0.01)
    assert fit.stderr[centre] == pytest.approx(y.std() / 10, rel=0.3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: l2.Regression(l2.Normal(), "sqrt"), "`link` must be one of"),
        (lambda: l2.Regression(l2.Uniform()), "has no regression"),
        (lambda: l2.Regression(l2.Partial(l2.Normal())), "inside Partial"),
        (lambda: l2.Regression(l2.Mixture(l2.Normal(), 2)), "mixture of regressions"),
        (lambda: l2.Mixture(l2.Normal(), 1), "at least 2"),
        (lambda: l2.fit(l2.Partial(l2.Normal()), ETA, criterion=l2.MLE()), "alpha > 0"),
        (lambda: l2.fit(l2.Normal(), ETA, X), r"Regression\(Normal\(\)\)"),
    ],
)
def test_combinations_that_make_no_sense(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_mean_that_depends_on_a_given_scale_needs_it_for_new_rows():
    rng = np.random.default_rng(0)
    x, scale = rng.normal(size=60), rng.uniform(1, 3, 60)
    fit = l2.fit(l2.Regression(l2.Gumbel()), rng.gumbel(x, scale), x, fixed={"scale": scale})
    with pytest.raises(ValueError, match="one `scale` a row"):
        fit.predict([0.0])
    expected = fit.params["intercept"] + 2 * np.euler_gamma
    assert fit.predict([0.0], fixed={"scale": 2.0}) == pytest.approx([expected])


@pytest.mark.parametrize("dispersion", [0.01, 0.4, 1.0, 3.0])
def test_a_huge_negative_binomial_count_has_the_density_of_a_gamma(dispersion):
    mean = np.geomspace(1e14, 1e140, 10)
    y = mean * np.geomspace(0.3, 2, 10)

    def log_f(mean, y):
        return l2.NegativeBinomial().log_density({"mean": mean, "dispersion": dispersion}, y)

    with jax.enable_x64(True):
        found = np.asarray(jax.jit(log_f)(mean, y))
    limit = stats.gamma(1 / dispersion, scale=mean * dispersion)
    assert found == pytest.approx(limit.logpdf(y), rel=1e-10)


@pytest.mark.parametrize("far", [100, 400, 1e5])
def test_a_row_predicted_to_be_huge_leaves_a_negative_binomial_fit_robust(far):
    y = np.random.default_rng(1).negative_binomial(2, 2 / (2 + np.exp(ETA)))
    y, x = np.where(WILD, 500, y), np.vstack([[far, 0], X[1:]])
    model, criterion = l2.Regression(l2.NegativeBinomial()), l2.DPD(0.5)
    without = l2.fit(model, y[1:], x[1:], criterion=criterion)
    fit = l2.fit(model, y, x, criterion=criterion)
    for name, value in without.params.items():
        assert fit.params[name] == pytest.approx(value, rel=1e-5)
    assert l2.fit(model, y, x).params["coef"] == pytest.approx([0.5, -0.3], abs=0.2)
