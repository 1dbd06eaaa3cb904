"""The bare optimum of the trimmed criteria, against references, brute force and the theorems.

Shapes follow the reference cases, so that they share compiled code.
"""

import pickle
from dataclasses import dataclass
from itertools import combinations
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import constraints
from scipy import optimize, stats

import l2ejax as l2
from benchmarks.trimming import TRIMMED_CASES, reference_fit
from l2ejax.search.concentration import TrimmedCandidates, best
from l2ejax.solvers.status import Status
from tests.reference import CASES, data_of

LINE = l2.Regression(l2.Normal())
TRIMMED, QUANTILE = l2.Trimmed(), l2.LeastQuantile()


def plane(n=28, seed=0, columns=3):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, columns))
    return 1 + X.sum(1) + rng.standard_normal(n), X


def coefficients(fit):
    return np.append(fit.params["intercept"], fit.params["coef"])


def design(X):
    return np.column_stack([np.ones(len(X)), X])


def normal_objective(variance):
    return 0.5 * np.log(2 * np.pi * np.e * variance)


def said(fit):
    return " ".join(fit.summary().split())


# The optimum


@pytest.mark.parametrize("name", TRIMMED_CASES)
def test_reference_case(name):
    case = CASES[name]
    for seed in range(2):
        fit, objective = reference_fit(name, seed)
        assert objective <= case["objective"] + 1e-9
    assert fit.converged and fit.objective == fit.raw.objective
    assert len(fit.kept) == fit.criterion.keep == case["keep"]
    for key, value in case["params"].items():
        assert_allclose(fit.raw.params[key], value, rtol=1e-5)
    if "kept" in case and "note" not in case and case["criterion"] == "trimmed":
        assert_array_equal(fit.kept, case["kept"])
        assert_array_equal(np.flatnonzero(fit.raw.weights), case["kept"])


@pytest.mark.parametrize(("n", "keep", "seed"), [(12, 8, 0), (12, 9, 1), (16, 10, 2), (17, 11, 3)])
def test_least_trimmed_squares_by_brute_force(n, keep, seed):
    y, X = plane(n, seed)
    y[:3] += 4
    subsets = np.array(list(combinations(range(n), keep)))
    basis = np.linalg.qr(design(X)[subsets])[0]
    squares = (y[subsets] ** 2).sum(1) - (np.einsum("skp,sk->sp", basis, y[subsets]) ** 2).sum(1)
    fit = l2.fit(LINE, y, X, criterion=l2.Trimmed(keep))
    assert_array_equal(fit.kept, subsets[squares.argmin()])
    assert fit.objective == pytest.approx(normal_objective(squares.min() / keep))
    assert ("the optimum is global" in said(fit)) == (n == 12)


@pytest.mark.parametrize(("n", "keep", "seed"), [(11, 8, 0), (16, 10, 1), (20, 12, 2), (20, 20, 3)])
def test_least_quantile_of_squares_by_brute_force(n, keep, seed):
    """The optimum is the minimax fit to some p + 1 rows (Stromberg 1993)."""
    y, X = plane(n, seed)
    subsets = np.array(list(combinations(range(n), 5)))
    A, b = design(X)[subsets], y[subsets]
    residual = b - (A @ (np.linalg.pinv(A) @ b[..., None]))[..., 0]
    level = (residual**2).sum(1) / np.abs(residual).sum(1)
    beta = (np.linalg.pinv(A) @ (b - level[:, None] * np.sign(residual))[..., None])[..., 0]
    best = np.sort((y - beta @ design(X).T) ** 2)[:, keep - 1].min()
    fit = l2.fit(LINE, y, X, criterion=l2.LeastQuantile(keep))
    assert fit.raw.params["scale"] ** 2 == pytest.approx(best, rel=1e-6)
    assert fit.objective == pytest.approx(normal_objective(best), abs=1e-8)
    assert np.isnan(fit.stderr["coef"]).all() and "no Wald errors" in said(fit)


def test_minimum_volume_ellipsoid_of_every_row():
    """Khachiyan's iteration gives the smallest ellipse round all of the points."""
    y = np.random.default_rng(0).standard_normal((40, 2))
    lifted, share = design(y), np.full(40, 1 / 40)
    for _ in range(20_000):
        share *= np.sum(lifted @ np.linalg.inv(lifted.T * share @ lifted) * lifted, 1) / 3
    raw = l2.fit(l2.MultivariateNormal(), y, criterion=l2.LeastQuantile(40)).raw
    assert_allclose(raw.params["loc"], share @ y, atol=1e-4)
    assert_allclose(raw.params["cov"], np.cov(y.T, aweights=share, bias=True), atol=1e-4)


def test_laplace_errors_give_least_absolute_values():
    y, X = plane()
    A = design(X)
    bounds = [(None, None)] * 4 + [(0, None)] * 56
    equations = np.column_stack([A, np.eye(28), -np.eye(28)])
    best = optimize.linprog(np.r_[np.zeros(4), np.ones(56)], A_eq=equations, b_eq=y, bounds=bounds)
    raw = l2.fit(l2.Regression(l2.Laplace()), y, X, criterion=l2.Trimmed(1.0)).raw
    assert_allclose(coefficients(raw), best.x[:4], atol=1e-5)
    assert raw.params["scale"] == pytest.approx(best.fun / 28, rel=1e-6)


@pytest.mark.parametrize(
    "weights", [np.arange(50.0, 0, -1), np.arange(1.0, 51), np.hanning(52)[1:-1]]
)
def test_rank_weights_against_a_grid(weights):
    y = np.random.default_rng(1).standard_t(2, 70)

    def variance(loc):
        return np.sort((y - np.reshape(loc, (-1, 1))) ** 2)[:, :50] @ weights / weights.sum()

    fit = l2.fit(l2.Normal(), y, criterion=l2.Trimmed(rank_weights=weights))
    loc, scale = fit.raw.params.values()
    assert fit.criterion.keep == 50
    assert scale**2 == pytest.approx(variance(loc)[0], rel=1e-5)
    assert fit.objective <= normal_objective(variance(np.linspace(-1, 1, 20_001)).min()) + 1e-9
    by_rank = fit.raw.weights[np.argsort(np.abs(y - loc))]
    assert_allclose(by_rank, np.r_[weights / weights.max(), np.zeros(20)], atol=0.07)


def test_rank_weights_may_be_any_function_of_rank():
    y = np.random.default_rng(1).standard_t(2, 70)

    def objective(*arguments):
        return l2.fit(l2.Normal(), y, criterion=l2.Trimmed(*arguments)).objective

    assert objective(50, lambda rank: 1 / rank) == objective(None, 1 / np.arange(1, 51))
    assert objective(50, lambda rank: 1 if rank <= 40 else 0) == pytest.approx(objective(40))
    quantile = l2.fit(l2.Normal(), y, criterion=l2.LeastQuantile(50)).objective
    assert objective(None, np.arange(1, 71) == 50) == pytest.approx(quantile)


def test_a_density_needs_no_start_and_no_integral():
    model = l2.Density(
        lambda p, y: -jnp.abs(y - p["m"]) / p["s"] - jnp.log(2 * p["s"]),
        parameters={"m": constraints.real, "s": constraints.positive},
        support=constraints.real,
    )
    y = np.random.default_rng(2).laplace(5, 2, 120)
    y[:20] += 100
    runs = np.lib.stride_tricks.sliding_window_view(np.sort(y), 81)
    scale = np.abs(runs - runs[:, [40]]).mean(1).min()
    fit = l2.fit(model, y, criterion=l2.Trimmed(81))
    assert fit.objective == pytest.approx(1 + np.log(2 * scale), abs=1e-7)
    assert abs(fit.params["s"] - 2) < 2 * fit.stderr["s"] < 1
    assert not fit.weights[:20].any() and "Declare the model's `fullness`" in said(fit)


def test_uniform_keeps_the_shortest_run():
    y = np.append(np.random.default_rng(3).uniform(2, 5, 100), [50, 60, 70])
    fit = l2.fit(l2.Uniform(), y, criterion=l2.Trimmed(60))
    assert fit.objective == pytest.approx(np.log((np.sort(y)[59:] - np.sort(y)[:-59]).min()))
    assert_allclose(list(fit.params.values()), [2, 5], atol=0.1)


def test_a_mixture_bounds_the_ratio_of_its_scales():
    rng = np.random.default_rng(4)
    y = np.r_[
        rng.normal(0, 1, 140), rng.normal(5, 0.5, 70), np.full(8, 2.5), rng.uniform(30, 90, 9)
    ]
    fit = l2.fit(l2.Mixture(l2.Normal(), 2), y, criterion=TRIMMED)
    assert_allclose(fit.params["loc"], [0, 5], atol=0.3)
    assert_allclose(fit.params["scale"], [1, 0.5], rtol=0.25)
    y[140:210] = rng.normal(5, 0.01, 70)
    for ratio, narrow in [(20, False), (1000, True)]:
        try:
            fit = l2.fit(l2.Mixture(l2.Normal(), 2), y, criterion=l2.Trimmed(scale_ratio=ratio))
        except l2.FitError as error:
            assert not narrow and "`scale_ratio`" in str(error)
        else:
            assert (fit.raw.params["scale"].max() > 20 * fit.raw.params["scale"].min()) == narrow


# Breakdown and equivariance


@pytest.mark.parametrize("criterion", [l2.Trimmed(17), l2.LeastQuantile(17)])
def test_regression_resists_n_minus_k_rows_and_no_more(criterion):
    y, X = plane()
    rng = np.random.default_rng(5)

    def replaced(count, size):
        wild_y, wild_X = y.copy(), X.copy()
        wild_X[:count] = size**0.5 * rng.standard_normal((count, 3))
        wild_y[:count] = size * (wild_X[:count, 0] + 1e-6 * rng.standard_normal(count))
        return l2.fit(LINE, wild_y, wild_X, criterion=criterion)

    for size in (1e3, 1e9, 1e100):
        fit = replaced(11, size)
        assert_array_equal(fit.kept, np.arange(11, 28))
        assert np.abs(np.r_[coefficients(fit), coefficients(fit.raw)] - 1).max() < 2
    assert replaced(17, 1e3).params["coef"][0] == pytest.approx(1e3, rel=1e-3)


def test_covariance_resists_n_minus_k_rows_and_no_more():
    rng = np.random.default_rng(6)
    y = rng.standard_normal((47, 2))

    def replaced(count, size):
        wild = np.r_[size * (1 + rng.standard_normal((count, 2))), y[count:]]
        return l2.fit(l2.MultivariateNormal(), wild, criterion=TRIMMED)

    for size in (1e3, 1e9, 1e200):
        fit = replaced(22, size)
        assert np.abs(fit.params["loc"]).max() < 1 and np.trace(fit.params["cov"]) < 4
    assert "Breakdown point: (n − k)/n = 46.8%, with n = 47, k = 25 and d = 3" in said(fit)
    assert np.trace(replaced(23, 1e9).raw.params["cov"]) > 1e12


@pytest.mark.parametrize("size", [10, 1e4, 1e12])
def test_count_regressions_resist_n_minus_k_rows(size):
    rng = np.random.default_rng(7)
    X = rng.standard_normal((30, 3)) / 2
    eta, trials = X @ [1.0, -1.0, 0.5], np.full(30, 40.0)
    counts, successes = rng.poisson(20 * np.exp(eta)), rng.binomial(40, 1 / (1 + np.exp(-eta)))
    X[:8], counts[:8] = size * rng.standard_normal((8, 3)), 1e3 * size
    successes[:8] = rng.integers(1, 40, 8)
    for family, y, fixed in [
        (l2.Poisson(), counts, None),
        (l2.Binomial(), successes, {"trials": trials}),
    ]:
        fit = l2.fit(l2.Regression(family), y, X, criterion=l2.Trimmed(22), fixed=fixed)
        assert np.abs(np.r_[fit.params["coef"], fit.raw.params["coef"]]).max() < 2
        # A wild binomial row can be fitted by chance, which moves the estimate a bounded way.
        assert fixed or fit.kept[0] == 8


def test_affine_equivariance():
    rng = np.random.default_rng(8)
    y, X = plane()
    y[:5] += 9
    A, slope = rng.standard_normal((3, 3)), rng.standard_normal(3)
    for criterion in (TRIMMED, QUANTILE):
        fit = l2.fit(LINE, y, X, criterion=criterion)
        moved = l2.fit(LINE, 1e6 - 30 * (y + X @ slope), X @ A + 100, criterion=criterion)
        assert_array_equal(fit.kept, moved.kept)
        for a, b in [(fit, moved), (fit.raw, moved.raw)]:
            assert_allclose(A @ b.params["coef"], -30 * (a.params["coef"] + slope), rtol=1e-5)
            assert_allclose(b.params["scale"], 30 * a.params["scale"], rtol=1e-5)

    points, A = data_of(CASES["stars-mvn-trim25"])[0], A[:2, :2]
    fit, moved = (
        l2.fit(l2.MultivariateNormal(), each, criterion=TRIMMED)
        for each in (points, points @ A + 7)
    )
    for a, b in [(fit, moved), (fit.raw, moved.raw)]:
        assert_allclose(b.params["loc"], a.params["loc"] @ A + 7, rtol=1e-8)
        assert_allclose(b.params["cov"], A.T @ a.params["cov"] @ A, rtol=1e-7)


@pytest.mark.parametrize(
    ("keep", "text"),
    [
        (None, "at least min(n − k, k − d)/n = 39.3%, with n = 28, k = 16 and d = 5"),
        (17, "Breakdown point: (n − k)/n = 39.3%"),
        (0.75, "(n − k)/n = 25.0%, with n = 28, k = 21"),
        (10, "needs k ≥ (n + d)/2."),
        (26, "needs k ≤ n − d."),
    ],
)
def test_summary_gives_the_breakdown_point(keep, text):
    assert text in said(l2.fit(LINE, *plane(), criterion=l2.Trimmed(keep)))


# Rows and options


def test_frequencies_are_copies():
    y, X = plane(14)
    times = np.random.default_rng(9).integers(1, 3, 14)
    for criterion in (l2.Trimmed(16), l2.Trimmed(16, lambda rank: 17 - rank)):
        weighted = l2.fit(LINE, y, X, criterion=criterion, sample_weight=times)
        copied = l2.fit(LINE, y.repeat(times), X.repeat(times, 0), criterion=criterion)
        assert weighted.objective == pytest.approx(copied.objective)
        assert_allclose(coefficients(weighted), coefficients(copied), rtol=1e-6)
        assert_allclose(weighted.stderr["coef"], copied.stderr["coef"], rtol=1e-6)
        assert_array_equal(weighted.kept, np.unique(np.arange(14).repeat(times)[copied.kept]))


def test_results_line_up_with_the_input_and_can_be_repeated():
    y, X = plane()
    y[[3, 20]], y[5] = np.nan, 1e300
    fit = l2.fit(LINE, y, X, criterion=TRIMMED, missing="drop")
    residual = np.abs(y - fit.raw.predict(X))
    assert_array_equal(fit.kept, np.sort(np.argsort(residual)[:15]))
    assert not fit.weights[[3, 5, 20]].any() and fit.outliers()[5]
    assert fit.criterion == l2.Trimmed(15) and fit.raw.raw is fit.raw
    assert np.isnan(fit.raw.stderr["scale"]) and fit.raw.params["scale"] < fit.params["scale"]
    again = l2.fit(LINE, y, X, criterion=fit.criterion, missing="drop")
    assert_array_equal(coefficients(again), coefficients(fit))
    assert_array_equal(pickle.loads(pickle.dumps(again)).kept, fit.kept)


def test_a_lone_start_is_only_concentrated():
    y = np.r_[np.linspace(0, 1, 40), np.linspace(10, 14, 40)]
    start = {"loc": 12.0, "scale": 1.0}
    fit = l2.fit(l2.Normal(), y, criterion=l2.Trimmed(40), start=start, restarts=0)
    assert fit.raw.params["loc"] == pytest.approx(12)
    fit = l2.fit(l2.Normal(), y, criterion=l2.Trimmed(40), start=start)
    assert fit.raw.params["loc"] == pytest.approx(0.5)


@pytest.mark.parametrize("criterion", [TRIMMED, QUANTILE])
def test_exact_fits(criterion):
    y, X = plane()
    y[:17] = 2 + X[:17] @ [1, 2, 3]
    with pytest.warns(l2.ExactFitWarning, match="17 of the 28 rows"):
        fit = l2.fit(LINE, y, X, criterion=criterion)
    assert fit.status == fit.raw.status == "exact_fit" and fit.params["scale"] == 0
    assert_allclose(coefficients(fit), [2, 1, 2, 3])
    assert_array_equal(fit.kept, np.arange(16))
    with pytest.warns(l2.ExactFitWarning, match="equal 7"):
        fit = l2.fit(l2.Normal(), np.r_[np.full(40, 7.0), np.arange(8.0, 38)], criterion=criterion)
    assert fit.params == {"loc": 7, "scale": 0}


@pytest.mark.parametrize("criterion", [TRIMMED, l2.DPD(0.5)])
@pytest.mark.parametrize("slope", [-2e4, 0])
def test_rows_on_a_hyperplane_are_an_exact_fit(criterion, slope):
    points = np.random.default_rng(10).standard_normal((47, 2))
    points[0, 0] = 1000  # on the line, but no part of its cloud
    points[:32, 1] = 0.3 + slope * points[:32, 0]
    with pytest.warns(l2.ExactFitWarning, match="32 of the 47 rows lie exactly on a hyperplane"):
        fit = l2.fit(l2.MultivariateNormal(), points, criterion=criterion)
    assert fit.status == "exact_fit" and "singular" in fit.summary()
    assert_allclose(fit.params["loc"], points[1:32].mean(0))
    assert_allclose(fit.params["cov"], np.cov(points[1:32].T, bias=True), atol=1e-20)
    assert np.linalg.matrix_rank(fit.params["cov"]) == 1
    assert_array_equal(fit.outliers(), np.arange(47) >= 32)
    assert_array_equal(fit.weights, np.arange(47) < 32)


def test_ratings_are_exact_only_in_the_bare_optimum():
    y = np.repeat([1.0, 2, 3, 4, 5], [2, 16, 63, 18, 2])
    fit = l2.fit(l2.Normal(), y, criterion=TRIMMED)
    assert (fit.status, fit.raw.status) == ("converged", "exact_fit")
    assert 0.5 < fit.params["scale"] < 0.8  # 0.57 before rounding, and 0.70 after
    assert (y[fit.kept] == 3).all()


def test_degenerate_kept_rows_are_named():
    with pytest.raises(l2.FitError, match=r"all equal 2\.5"):
        l2.fit(l2.Gamma(), np.r_[np.full(120, 2.5), np.arange(3.0, 83)], criterion=TRIMMED)


def test_rounded_rows_keep_exactly_k():
    y = np.random.default_rng(11).normal(0, 2, 101).round()
    fit = l2.fit(l2.Normal(), y, criterion=TRIMMED)
    assert len(fit.kept) == 51
    assert_allclose(list(fit.raw.params.values()), [y[fit.kept].mean(), y[fit.kept].std()])
    assert fit.params["scale"] == pytest.approx(y.std(), rel=0.1)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_rare_level_keeps_its_coefficient(size):
    y, X = plane()
    X[:, 2] = np.arange(28) < size
    y[:size] += 50 + 2 * np.arange(size)
    fit = l2.fit(LINE, y, X, criterion=TRIMMED)
    assert fit.kept[0] < size and 45 < fit.params["coef"][2] < 58
    assert 0.5 < fit.stderr["coef"][2] < 3


@pytest.mark.parametrize("n", [5, 6, 7, 9])
def test_few_more_rows_than_coefficients(n):
    fit = l2.fit(LINE, *plane(n), criterion=TRIMMED)
    assert fit.converged and np.isfinite(fit.conf_int()["coef"]).all()
    assert "n ≥ 3d" in said(fit)


def test_zeros():
    y = np.random.default_rng(12).poisson(0.3, 120)
    fit = l2.fit(l2.Poisson(), y, criterion=TRIMMED)
    assert fit.criterion.keep > (y == 0).sum() > 60
    assert fit.params["rate"] == pytest.approx(y.mean(), rel=0.1)
    assert fit.objective == pytest.approx(
        -stats.poisson.logpmf(y[fit.kept], y[fit.kept].mean()).mean()
    )
    with pytest.raises(l2.FitError, match=r"are zeros.*DPD"):
        l2.fit(l2.Poisson(), y, criterion=l2.Trimmed(60))


def test_separated_bernoulli_rows_point_to_dpd():
    X = np.random.default_rng(13).standard_normal((30, 3))
    y = X[:, 0] > 0
    y[:3] = ~y[:3]
    with pytest.raises(l2.FitError, match=r"separate the outcomes.*DPD"):
        l2.fit(l2.Regression(l2.Binomial()), y, X, criterion=TRIMMED, fixed={"trials": np.ones(30)})


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"keep": 0}, ValueError, "`keep` must be"),
        ({"keep": 20.0}, ValueError, "`keep` must be"),
        ({"keep": np.nan}, ValueError, "`keep` must be"),
        ({"keep": "half"}, TypeError, "`keep` must be"),
        ({"keep": True}, TypeError, "`keep` must be"),
        ({"keep": 4}, ValueError, "between 5, the fewest that determine this model, and 28"),
        ({"keep": 29}, ValueError, "between 5"),
        ({"rank_weights": [1, -1]}, ValueError, "-1.0 at rank 2"),
        ({"rank_weights": [0, 0]}, ValueError, "positive at some kept rank"),
        ({"rank_weights": np.ones((2, 2))}, ValueError, "one number a rank"),
        ({"keep": 20, "rank_weights": np.ones(9)}, ValueError, "has 9 values"),
        ({"rank_weights": lambda rank: 3 - rank}, ValueError, "at rank 4"),
        ({"scale_ratio": 1}, ValueError, "`scale_ratio`"),
    ],
)
def test_bad_options(arguments, error, text):
    with pytest.raises(error, match=text):
        l2.fit(LINE, *plane(), criterion=l2.Trimmed(**arguments))


def test_a_free_mass_is_refused():
    with pytest.raises(ValueError, match="`mass` without limit"):
        l2.fit(l2.Partial(l2.Normal()), np.arange(9.0), criterion=TRIMMED)


def test_a_subclass_with_its_own_start_is_fitted_to_every_kept_row():
    @dataclass(frozen=True)
    class Own(l2.Normal):
        def start(self, y, weight, known):
            loc = weight @ y / weight.sum()
            return {"loc": loc, "scale": (weight @ (y - loc) ** 2 / weight.sum() + 1e-12) ** 0.5}

    y = np.sort(np.random.default_rng(0).normal(size=3000))
    fit = l2.fit(Own(), y, criterion=l2.Trimmed(2400))
    assert_allclose([*fit.raw.params.values()], [y[fit.kept].mean(), y[fit.kept].std()], 1e-8)


def test_a_checked_minimum_stands_for_a_repeat_that_ran_out_of_steps():
    """Rounding may put the repeat first. The fit was then refused, for want of a checked one."""
    value, hits = np.array([[1.0, 1 + 1e-12, 2.0]]), np.ones((1, 3), int)
    status = np.array([[Status.RUNNING, Status.CONVERGED, Status.CONVERGED]])
    task = SimpleNamespace(problem=SimpleNamespace(space=SimpleNamespace(model=LINE)))
    found = best(task, TrimmedCandidates(None, None, None, value, status, hits, None), 2)
    assert_array_equal(found.status, Status.CONVERGED)
    assert_array_equal(found.hits, [[2, 1]])


def test_a_sharp_edge_found_on_a_sample_carries_to_all_rows():
    y = np.random.default_rng(0).random(10_000)
    fit = l2.fit(l2.ExponentialPower(), y, criterion=l2.Trimmed(0.9))
    assert fit.params["loc"] == pytest.approx(0.5, abs=0.005)
    assert fit.params["scale"] == pytest.approx(0.5, abs=0.005)
