"""What each plot draws, read back from its axes."""

import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.text import Text
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import l2ejax as l2
from l2ejax import plots
from l2ejax.plots import canvas, smoothing

LINE = l2.Regression(l2.Normal())
NAME = r"<b>$\x$</b>"
NEWCOMB = l2.datasets.load("newcomb")["time"]
STARS = pd.DataFrame(l2.datasets.load("stars"))
HBK = pd.DataFrame(l2.datasets.load("hbk"))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def lines(ax):
    return {line.get_label(): line.get_data() for line in ax.lines}


def points(ax):
    """The marks of the ordinary rows, and of the outliers."""
    return [np.array(each.get_offsets()) for each in ax.collections[:2]]


def test_the_density_is_drawn_beside_the_likelihoods():
    fit = l2.fit(l2.Normal(), NEWCOMB, criterion=l2.L2E())
    ax = fit.plot()
    (x, robust), (_, classical) = lines(ax).values()
    assert_allclose(robust, stats.norm.pdf(x, *fit.params.values()))
    assert_allclose(classical, stats.norm.pdf(x, NEWCOMB.mean(), NEWCOMB.std()), rtol=1e-5)
    heights, edges, _ = ax.patches[0].get_data()
    assert_allclose(heights, np.histogram(NEWCOMB, edges, density=True)[0])
    assert np.diff(edges) == pytest.approx(round(edges[1] - edges[0]))  # the data are whole numbers


def test_the_bin_width_minimises_equation_4():
    rng = np.random.default_rng(0)
    y = np.r_[rng.normal(size=300), rng.normal(1, 0.1, 200)]

    def equation_4(edges):
        counts, width, n = np.histogram(y, edges)[0], edges[1] - edges[0], len(y)
        return (2 - (n + 1) / n**2 * np.sum(counts**2)) / ((n - 1) * width)

    counts, edges = smoothing.histogram(y, np.ones(500), y.min(), y.max())
    assert counts.sum() == 500
    others = [equation_4(np.arange(edges[0], 5, width)) for width in np.linspace(0.05, 1, 100)]
    assert equation_4(edges) <= np.quantile(others, 0.02)


def test_the_regression_plot_marks_the_giants_by_their_labels():
    fit = l2.fit(LINE, STARS["log_light"].rename(lambda row: f"s{row}"), STARS["log_Te"].to_numpy())
    _, ax = pyplot.subplots()
    assert fit.plot(ax=ax) is ax
    (x, robust), (_, classical) = lines(ax).values()
    assert_allclose(robust, fit.predict(x))
    assert_allclose(classical, np.polyval(np.polyfit(*STARS.T.to_numpy(), 1), x), rtol=1e-6)
    assert_array_equal(points(ax)[1], STARS[fit.outliers()])
    named = ", ".join(text.get_text() for text in ax.texts).split(", ")
    assert {"s10", "s19", "s29", "s33"} <= set(named)


def test_residual_density_qq_and_weights():
    fit = l2.fit(LINE, STARS["log_light"], STARS["log_Te"])
    (x, estimate), (_, model), _ = lines(plots.residual_density(fit)).values()
    assert_allclose(model, stats.norm.pdf(x, 0, fit.params["scale"]))
    assert np.trapezoid(estimate, x) == pytest.approx(1, abs=1e-3)
    assert np.trapezoid(x * estimate, x) == pytest.approx(fit.residuals.mean(), abs=0.01)

    expected, found = np.sort(np.vstack(points(plots.qq(fit))), axis=0).T
    assert_allclose(found, np.sort(fit.residuals) / fit.params["scale"], atol=1e-7)
    assert_allclose(expected, stats.norm.ppf((np.arange(47) + 0.5) / 47), atol=0.05)

    row, weight = np.vstack(points(plots.weights(fit))).T
    assert_array_equal(weight, fit.weights[row.astype(int)])


def test_a_skewed_regression_has_normal_quantile_residuals():
    x = np.linspace(0, 1, 2000)
    y = np.random.default_rng(0).weibull(1.2, 2000) * np.exp(x)
    fit = l2.fit(l2.Regression(l2.Weibull()), y, x)
    scale = np.exp(fit.params["intercept"] + fit.params["coef"] * x)
    expected = stats.norm.ppf(stats.weibull_min.cdf(y, fit.params["shape"], scale=scale))
    assert_allclose(np.sort(np.vstack(points(plots.qq(fit)))[:, 1]), np.sort(expected), atol=1e-6)
    (z, estimate), (_, model) = lines(plots.residual_density(fit, compare=False)).values()
    assert_allclose(model, stats.norm.pdf(z))
    assert_allclose(estimate, model, atol=0.05)


def test_a_table_of_counts_has_normal_quantile_residuals():
    y = np.arange(9)
    fit = l2.fit(l2.Poisson(), y, sample_weight=np.round(5000 * stats.poisson.pmf(y, 1.5)))
    (z, estimate), _ = lines(plots.residual_density(fit, compare=False)).values()
    assert_allclose(estimate, stats.norm.pdf(z), atol=0.03)


def test_a_mixture_of_vectors_shows_its_clusters():
    second = np.arange(150) % 3 == 0
    y = np.random.default_rng(0).normal(size=(150, 3)) + np.outer(second, [8, 0, 8])
    fit = l2.fit(l2.Mixture(l2.MultivariateNormal(), 2), y)
    ax = fit.plot()
    assert (ax.get_xlabel(), ax.get_ylabel(), len(ax.lines)) == ("y[0]", "y[2]", 2)
    colours = ax.collections[0].get_facecolors()
    assert_array_equal((colours == colours[0]).all(axis=1), second[~fit.outliers()])


def test_the_outlier_map_parts_bad_leverage_from_good():
    inliers, outliers = points(l2.fit(LINE, HBK["Y"], HBK.iloc[:, :3]).plot())
    assert len(outliers) == 10 and (outliers > [20, 10]).all()
    assert np.flatnonzero(inliers[:, 0] > 20).tolist() == [0, 1, 2, 3]


def test_an_ellipse_holds_its_probability():
    fit = l2.fit(l2.MultivariateNormal(), HBK.iloc[:, :3])
    ax = plots.ellipses(fit, columns=("X3", 0), level=0.9, compare=False)
    gap = ax.lines[0].get_xydata() - fit.params["loc"][[2, 0]]
    precision = np.linalg.inv(fit.params["cov"][np.ix_([2, 0], [2, 0])])
    assert_allclose((gap @ precision * gap).sum(1), stats.chi2.ppf(0.9, 2))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("X3", "X1")


def test_components_have_the_areas_of_their_weights():
    y = np.random.default_rng(1).normal(size=480) + 8 * (np.arange(480) % 3 == 0)
    fit = l2.fit(l2.Mixture(l2.Normal(), 2), y)
    outlines = [each.get_paths()[0].vertices for each in fit.plot().collections]
    areas = [abs(np.trapezoid(*outline.T[::-1])) for outline in outlines]
    assert_allclose(areas, fit.params["weights"], atol=0.005)


def test_influence_curves():
    fit = l2.fit(l2.Normal(), NEWCOMB, criterion=l2.L2E())
    y, found = lines(plots.influence(fit))["loc"]
    gap = y - fit.params["loc"]
    assert_allclose(
        found, 2**1.5 * gap * np.exp(-((gap / fit.params["scale"]) ** 2) / 2), atol=1e-6
    )


def test_a_path_has_a_panel_for_each_parameter_or_shares_one():
    path = l2.fit_path(l2.Normal(), NEWCOMB, alphas=[0.25, 0.5, 1])
    for ax, name in zip(path.plot(), path.names, strict=True):
        assert_array_equal(ax.lines[0].get_data(), [path.values, path.params[name]])
    assert {"loc", "scale"} <= lines(path.plot(pyplot.subplots()[1])).keys()


def test_a_study_shows_quartiles_by_setting():
    truth = {"loc": 0, "scale": 1}
    study = l2.simulate(l2.Normal(), truth, n=100, grid={"scale": [1.0, 2.0]}, replications=20)
    ax = plots.study(study, parameters=["scale"])
    boxes = [[box.get_y(), box.get_y() + box.get_height()] for box in ax.patches]
    assert_allclose(boxes, np.quantile(study.params["scale"][:, 0], [0.25, 0.75], axis=1).T)
    curve = l2.simulate(l2.Normal(), truth, n=100, replications=20).plot()[0].lines[0]
    assert np.trapezoid(*curve.get_data()[::-1]) == pytest.approx(1, abs=0.01)


def test_names_stay_text():
    ax = l2.fit(LINE, STARS["log_light"].rename(NAME), STARS["log_Te"].rename(NAME)).plot()
    ax.figure.canvas.draw()  # the name is not valid mathematics
    assert sum(text.get_text() == NAME for text in ax.figure.findobj(Text)) == 2


def test_a_wild_row_is_counted_and_an_exact_fit_is_drawn():
    wild = l2.fit(l2.Normal(), np.append(NEWCOMB, 1e300))
    for ax in (wild.plot(), plots.qq(wild)):
        assert ax.get_title("right") == "1 row lies beyond the axes"
        assert np.abs([ax.get_xlim(), ax.get_ylim()]).max() < 100
    with pytest.warns(l2.ExactFitWarning):
        exact = l2.fit(l2.Normal(), np.r_[np.full(60, 2.0), 3:13])
    assert lines(exact.plot())["exact fit"][0] == [2, 2]


def test_many_rows_are_thinned_but_a_lone_one_stays():
    x, y = np.random.default_rng(0).normal(size=(2, 1_000_000))
    x[7] = 12
    ax = canvas.axes(None)
    canvas.scatter(ax, x, y, np.zeros(len(x), bool), np.arange(len(x)))
    (drawn,) = points(ax)
    assert len(drawn) < 50_000 and [12, y[7]] in drawn.tolist()


@pytest.mark.parametrize("plot", [plots.ellipses, plots.components, plots.density, plots.influence])
def test_a_plot_that_does_not_suit_names_one_that_does(plot):
    with pytest.raises(ValueError, match=r"needs .* For this fit, use"):
        plot(l2.fit(LINE, STARS["log_light"], STARS["log_Te"]))


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        l2.fit(l2.Normal(), NEWCOMB).plot()
