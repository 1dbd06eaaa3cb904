"""Simulation studies, against exact theory and Scott's (2001) section 7."""

import tracemalloc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import l2ejax as l2
from l2ejax.studies.sampling import from_model

NORMAL, STANDARD = l2.Normal(), {"loc": 0.0, "scale": 1.0}
simulate = partial(l2.simulate, restarts=1)  # enough for these samples, and quick


@pytest.fixture(scope="module")
def clean():
    criteria = {"MLE": l2.MLE(), "L2E": l2.L2E()}
    return simulate(NORMAL, STANDARD, n=100, criteria=criteria, replications=2500)


def test_the_table_agrees_with_normal_theory(clean):
    table = clean.table().set_index(["criterion", "parameter"])
    loc, scale = table.loc["MLE", "loc"], table.loc["MLE", "scale"]
    assert abs(loc["bias"]) < 3 * loc["bias_mc"]
    assert abs(scale["bias"] + 0.75 / 100) < 3 * scale["bias_mc"]
    assert abs(loc["sd"] - 0.1) < 3 * loc["sd_mc"]
    assert abs(loc["rmse"] - 0.1) < 3 * loc["rmse_mc"]
    assert abs(loc["coverage"] - 0.95) < 3 * loc["coverage_mc"]
    expected = [0.1 / 2500**0.5, 0.1 / 5000**0.5, 0.1 / 5000**0.5, (0.95 * 0.05 / 2500) ** 0.5]
    assert_allclose(loc[["bias_mc", "sd_mc", "rmse_mc", "coverage_mc"]], expected, rtol=0.12)
    assert (table[["failures", "no_interval"]] == 0).all(axis=None)


def test_scotts_first_study(clean):
    for name, ratio in (("loc", 1.241), ("scale", 1.360)):
        likelihood, l2e = clean.params[name][0].std(1)
        assert l2e / likelihood == pytest.approx(ratio, abs=0.05)


def test_scotts_second_study():
    study = simulate(
        NORMAL,
        STANDARD,
        n=125,
        contamination=l2.Contamination(0.2),
        grid={"contamination.loc": [0.0, 2.0, 10.0]},
        criteria=l2.L2E(),
        replications=256,
    )
    loc, scale = (study.params[name][:, 0].mean(1) for name in ("loc", "scale"))
    assert loc[1] > 0.15 and abs(loc[2]) < 0.03
    assert scale[2] == pytest.approx(1.166, abs=0.025)
    assert (study.sample(5, 2) > 5).tolist() == [False] * 100 + [True] * 25


def test_a_replication_is_the_fit_of_its_sample(clean):
    fit = l2.fit(NORMAL, clean.sample(2345), criterion=l2.L2E(), restarts=1)
    assert clean.params["scale"][0, 1, 2345] == pytest.approx(fit.params["scale"], rel=1e-6)
    assert clean.stderr["loc"][0, 1, 2345] == pytest.approx(fit.stderr["loc"], rel=1e-6)
    row = clean.to_frame().query("criterion == 'L2E' and replication == 2345").iloc[1]
    assert (row["parameter"], row["truth"]) == ("scale", 1)
    assert row["estimate"] == pytest.approx(fit.params["scale"])


@pytest.mark.parametrize("options", [{"batch_size": 7}, {"batch_size": 1}, {"devices": 3}])
def test_results_depend_only_on_the_seed(clean, options):
    study = simulate(NORMAL, STANDARD, n=100, criteria=l2.L2E(), replications=15, **options)
    assert_allclose(study.natural[0, 0], clean.natural[0, 1, :15], rtol=1e-8)
    other = simulate(NORMAL, STANDARD, n=100, criteria=l2.L2E(), replications=15, seed=1)
    assert not np.isin(other.natural, clean.natural).any()


def test_a_grid_runs_every_combination_without_compiling(clean, compilations):
    grid = {"loc": [0, 5], "scale": np.array([1.0, 2.0, 4.0])}
    study = simulate(NORMAL, n=100, grid=grid, criteria=[l2.MLE()], replications=10)
    assert not compilations
    assert study.settings[5] == {"loc": 5, "scale": 4.0} and study.truth["scale"][5] == 4
    assert_allclose(study.params["loc"][5, 0], 5 + 4 * clean.params["loc"][0, 0, :10])
    assert study.table().shape[0] == 6 * 2


def _sometimes_broken(key, n, risk):
    chance, key = jax.random.split(key)
    return jnp.where(jax.random.uniform(chance) < risk, jnp.nan, jax.random.normal(key, (n,)))


def test_failures_are_counted():
    grid = {"risk": [0.0, 0.3, 1.0]}
    study = simulate(
        NORMAL, {"loc": 0}, n=100, sampler=_sometimes_broken, grid=grid, replications=40
    )
    broken = [np.isnan(study.sample(at, 1)[0]) for at in range(40)]
    assert_array_equal(~study.converged[1, 0], broken)
    table = study.table().set_index(["parameter", "risk"])
    assert table.loc["loc", "failures"].tolist() == [0, sum(broken), 40]
    assert table.loc[("loc", 0.3), "mean"] == pytest.approx(np.nanmean(study.params["loc"][1]))
    assert table.loc["scale", ["bias", "coverage"]].isna().all(axis=None)
    assert "NaN" in study.messages[1, 0, broken.index(True)]


def _design(key, n):
    return jax.random.normal(key, (n, 3))


@pytest.mark.parametrize("X", [_design, np.random.default_rng(0).normal(size=(30, 3))])
def test_regressions_at_fixed_and_random_predictors(X):
    truth = {"intercept": 1, "coef": [2, -1, 0], "scale": 0.5}
    model = l2.Regression(NORMAL)
    study = simulate(model, truth, n=30, X=X, criteria=l2.MLE(), replications=20, restarts=None)
    table = study.table()[:4]
    assert (table["bias"].abs() < 3.5 * table["bias_mc"]).all()
    y, x = study.sample(19)
    expected = np.linalg.lstsq(np.column_stack([np.ones(30), x]), y)[0]
    assert_allclose(study.params["coef"][0, 0, 19], expected[1:])
    assert np.array_equal(x, study.sample(0)[1]) != callable(X)


def test_samples_are_not_kept():
    rows = 1250  # too many for the jackknife, whose memory varies with a batch's values

    def peak(replications):
        tracemalloc.start()
        options = {"criteria": l2.MLE(), "replications": replications, "batch_size": 20}
        simulate(NORMAL, STANDARD, n=rows, **options)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    # A run may also pay once for tracing, or for the growth of one of Python's own tables.
    longer = min(peak(100) for _ in range(3))
    assert longer - peak(40) < 60 * rows * 2  # a quarter of the samples' bytes


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"truth": {"loc": 0}}, "`truth` needs a value for: scale"),
        ({"truth": {"loc": 0, "scale": -1}}, r"truth\['scale'\]"),
        ({"grid": {"scael": [1]}}, "Did you mean 'scale'"),
        ({"grid": {"n": 5}}, "must be a list"),
        ({"grid": {"contamination.loc": [1]}}, "pass `contamination"),
        ({"contamination": l2.Contamination(0.1, {"mean": 3})}, "contamination.params"),
        ({"sampler": lambda key, n: jnp.zeros(3)}, r"shape \(3,\), but n is 100"),
        ({"replications": 0}, "`replications`"),
        ({"criteria": [l2.L2E(), l2.DPD(1)]}, "Label them"),
        ({"level": 95}, "`level`"),
    ],
)
def test_errors_name_the_fault(options, words):
    with pytest.raises(ValueError, match=words):
        simulate(NORMAL, **{"truth": STANDARD, "n": 100, **options})


def test_draws_of_vectors_and_of_counts_with_offsets():
    cov, offset = np.array([[1.0, 0.8], [0.8, 4.0]]), np.log([1.0, 100.0] * 16)
    vectors = l2.MultivariateNormal(), {"loc": [1, -2], "cov": cov}
    far = l2.Contamination(0.25, {"loc": [50, 50]})
    counts = l2.Regression(l2.Poisson()), {"intercept": 0, "coef": [np.log(2)]}
    with jax.enable_x64(True):
        ys, _ = from_model(*vectors, far, None, {}, 32, 0).draw(np.arange(200))
        ks, _ = from_model(*counts, None, np.ones(32), {"offset": offset}, 32, 0).draw(
            np.arange(200)
        )
    assert_allclose(np.cov(ys[:, :24].reshape(-1, 2).T), cov, rtol=0.1)
    assert_allclose(ys[:, 24:].mean((0, 1)), 50, atol=0.2)
    assert_allclose(ks.reshape(-1, 2).mean(0), [2, 200], rtol=0.05)
