"""A batch gives each sample the result of its own fit."""

import gc
import io
import pickle
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import l2ejax as l2
from l2ejax.execution import progress
from l2ejax.execution.stages import batch_of, tiled
from l2ejax.execution.stalls import may_stall
from l2ejax.results.many import Outcomes
from l2ejax.search import choosing, divergence
from l2ejax.search.starts import drawing as starts
from l2ejax.search.trimming import subsets

NORMAL, LINE = l2.Normal(), l2.Regression(l2.Normal())


def normals(count, rows=100, seed=0):
    rng = np.random.default_rng(seed)
    ys = rng.normal(rng.normal(0, 50, (count, 1)), rng.lognormal(0, 2, (count, 1)), (count, rows))
    ys[:, : rows // 5] += 8 * ys.std(1, keepdims=True)
    return ys


def lines(count, rows=21, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(count, rows, 3))
    ys = 1 + X @ [2.0, -1.0, 0.5] + rng.normal(size=(count, rows))
    ys[:, :3] += 12
    return ys, X


def assert_members(fits, singles, rtol=1e-9):
    assert len(fits) == len(singles)
    assert fits.status.tolist() == [fit.status for fit in singles]
    assert_allclose(fits.objective, [fit.objective for fit in singles], rtol=rtol)
    assert_allclose(fits.nobs, [fit.nobs for fit in singles])
    for name in singles[0].stderr:
        assert_allclose(fits.params[name], [fit.params[name] for fit in singles], rtol=rtol)
        assert_allclose(fits.stderr[name], [fit.stderr[name] for fit in singles], rtol=rtol)
        expected = [fit.conf_int(0.9)[name] for fit in singles]
        assert_allclose(fits.conf_int(0.9)[name], expected, rtol=rtol)


@pytest.fixture
def alone(monkeypatch):
    """The members that were finished one at a time."""
    seen, attempt = [], Outcomes.attempt
    monkeypatch.setattr(
        Outcomes, "attempt", lambda self, i, f: seen.append(i) or attempt(self, i, f)
    )
    return seen


@pytest.fixture
def searches(monkeypatch):
    """The number of members in each search, under any criterion. All begin with subsets."""
    seen, grow = [], starts.with_full_rank
    for module in (starts, subsets):
        spy = lambda samples, masks, seed: seen.append(len(masks)) or grow(samples, masks, seed)  # noqa: E731
        monkeypatch.setattr(module, "with_full_rank", spy)
    return seen


@pytest.mark.parametrize("criterion", [None, l2.L2E(), l2.MLE()])
def test_members_equal_their_fits(criterion, alone):
    ys = normals(12)
    fits = l2.fit_many(NORMAL, ys, criterion=criterion, seed=3)
    assert not alone
    assert_members(fits, [l2.fit(NORMAL, y, criterion=criterion, seed=3) for y in ys])


def test_likelihood_gives_the_mean_and_standard_deviation():
    ys = normals(300)
    fits = l2.fit_many(NORMAL, ys, criterion=l2.MLE(), restarts=1)
    assert_allclose(fits.params["loc"], ys.mean(1), rtol=1e-8)
    assert_allclose(fits.params["scale"], ys.std(1), rtol=1e-8)


def test_members_have_the_starts_of_their_fits(monkeypatch):
    seen = []
    monkeypatch.setattr(divergence, "starts", lambda *a: seen.append(starts.starts(*a)) or seen[-1])
    ys, X = lines(6)
    fits = l2.fit_many(LINE, ys, X, criterion=l2.L2E(), seed=1)
    pairs = zip(ys, X, strict=True)
    assert_members(fits, [l2.fit(LINE, y, x, criterion=l2.L2E(), seed=1) for y, x in pairs])
    l2.fit(LINE, ys[0], X[0], criterion=l2.L2E(), seed=2)
    batch, *singles, reseeded = (each.theta[:, :16, :4] for each in seen)
    assert_allclose(batch, np.concatenate(singles), rtol=1e-6)
    assert not np.allclose(batch[:1], reseeded)


def test_alpha_is_lowered_member_by_member(alone):
    shifts = np.linspace(0, 9, 12)[:, None] * (np.arange(100) < 15)
    ys = np.random.default_rng(0).normal(size=100) + shifts
    fits = l2.fit_many(NORMAL, ys)
    assert not alone
    singles = [l2.fit(NORMAL, y) for y in ys]
    assert len({fit.criterion.alpha for fit in singles}) > 2
    assert_members(fits, singles)


def test_a_model_without_a_batch_route():
    ys = np.random.default_rng(0).uniform(2, 5, (4, 100))
    fits = l2.fit_many(l2.Uniform(), ys, criterion=l2.MLE())
    assert_allclose(fits.params["low"], ys.min(1))
    assert_allclose(fits.params["high"], ys.max(1))
    assert np.isnan(fits.stderr["low"]).all()


def test_bad_members_harm_no_other():
    ys = normals(8)
    good = l2.fit_many(NORMAL, ys)
    ys[1], ys[3, 7], ys[4, 0] = 2.0, np.nan, np.inf
    fits = l2.fit_many(NORMAL, ys)
    assert fits.status[[0, 1, 3, 4]].tolist() == ["converged", "exact_fit", "invalid", "invalid"]
    assert np.flatnonzero(~fits.converged).tolist() == list(fits.messages) == [1, 3, 4]
    assert (fits.params["loc"][1], fits.params["scale"][1]) == (2, 0)
    assert np.isnan(fits.params["loc"][3]) and np.isnan(fits.conf_int()["scale"][3]).all()
    for name in ("loc", "scale"):
        assert_allclose(fits.params[name][fits.converged], good.params[name][fits.converged], 1e-12)
        assert_allclose(fits.stderr[name][fits.converged], good.stderr[name][fits.converged], 1e-12)
    with pytest.raises(ValueError, match=r"NaN\) at row 7"):
        fits[3]
    assert "5 converged, 2 invalid, 1 exact_fit" in repr(fits)


def test_a_member_without_a_minimum_fails_alone():
    ys = np.random.default_rng(0).uniform(size=(3, 100))
    ys[1] = 4.0
    fits = l2.fit_many(l2.Uniform(), ys)
    assert fits.status.tolist() == ["converged", "failed", "converged"]
    with pytest.raises(l2.FitError, match="all equal"):
        fits[1]


def test_dependent_columns_and_bad_weights_are_a_member_s_own():
    ys, X = lines(5)
    weight = np.ones_like(ys)
    X[1, :, 2], X[2, :, 0], weight[3, 4], weight[4, 2:] = X[1, :, 0], 7.0, -1, 0
    fits = l2.fit_many(LINE, ys, X, sample_weight=weight)
    assert fits.converged.tolist() == [True, False, False, False, False]
    for at, words in enumerate(["duplicates", "constant", "negative", "2 usable"], 1):
        assert words in fits.messages[at]


def test_lists_dicts_and_labels_give_the_same_fits():
    ys, X = lines(5, rows=30)
    lengths, shops = [30, 17, 24, 30, 20], ["a", "b", "c", "d", "e"]
    ys, X = ([each[:n] for each, n in zip(array, lengths, strict=True)] for array in (ys, X))
    singles = [l2.fit(LINE, y, x) for y, x in zip(ys, X, strict=True)]
    assert_members(l2.fit_many(LINE, ys, X), singles)

    frames = {shop: pd.DataFrame(x, columns=list("uvw")) for shop, x in zip(shops, X, strict=True)}
    shuffled = {shop: frames[shop][list("uvw" if shop == "a" else "wuv")] for shop in shops[::-1]}
    fits = l2.fit_many(LINE, dict(zip(shops, ys, strict=True)), shuffled)
    assert_members(fits, singles)
    assert fits.keys.tolist() == shops

    long = pd.concat(frames.values(), ignore_index=True)
    long = long.assign(y=np.concatenate(ys), shop=np.repeat(shops, lengths))
    long = long.sample(frac=1, random_state=0)
    fits = l2.fit_many(LINE, long["y"], long[list("uvw")], by=long["shop"])
    assert_members(fits, singles)
    assert fits[1].labels.index.equals(long.index[long["shop"] == "b"])
    table = fits.to_frame().set_index(["sample", "parameter"])
    assert table.shape == (5 * 5, 5) and fits.names == ["intercept", "u", "v", "w", "scale"]
    assert table.loc[("c", "v"), "estimate"] == pytest.approx(singles[2].params["coef"][1])
    assert table.loc[("c", "scale"), "high"] == pytest.approx(singles[2].conf_int()["scale"][1])


def test_shared_predictors_when_samples_are_as_many_as_rows():
    ys, X = lines(21)
    fits = l2.fit_many(LINE, ys, X[0], criterion=l2.MLE())
    expected = np.linalg.lstsq(np.column_stack([np.ones(21), X[0]]), ys.T)[0]
    assert_allclose(fits.params["coef"], expected[1:].T)


def test_missing_rows_and_weights(alone):
    ys, rng = normals(6), np.random.default_rng(1)
    ys[rng.random(ys.shape) < 0.05] = np.nan
    weight, before = rng.integers(0, 9, ys.shape), ys.copy()
    fits = l2.fit_many(NORMAL, ys, sample_weight=weight, missing="drop")
    assert not alone
    pairs = zip(ys, weight, strict=True)
    assert_members(fits, [l2.fit(NORMAL, y, sample_weight=w, missing="drop") for y, w in pairs])
    assert_array_equal(ys, before)
    assert (fits[2].weights[np.isnan(ys[2])] == 0).all()


def test_fixed_values_by_row_and_by_sample():
    rng = np.random.default_rng(0)
    ys, errors = rng.normal(size=(4, 100)), rng.uniform(1, 3, (4, 100))
    for scale in (errors, errors[0], errors[:, :1], list(errors)):
        fits = l2.fit_many(NORMAL, ys, criterion=l2.MLE(), fixed={"scale": scale})
        precision = np.broadcast_to(scale, ys.shape) ** -2
        assert_allclose(fits.params["loc"], np.average(ys, 1, precision), rtol=1e-8)
    errors[2, 5] = -1
    fits = l2.fit_many(NORMAL, ys, fixed={"scale": errors})
    assert list(fits.messages) == [2] and "-1.0 at row 5" in fits.messages[2]


@pytest.mark.parametrize(
    ("model", "rows", "options", "finished"),
    [
        (NORMAL, 100, {}, 0),
        (NORMAL, 100, {"groups": np.repeat(list("abcdefghij"), 10)}, 0),
        (NORMAL, 100, {"criterion": l2.Trimmed()}, 0),
        (NORMAL, 100, {"criterion": l2.Hellinger()}, 0),
        (NORMAL, 3000, {}, 0),
        (NORMAL, 3000, {"criterion": l2.L2E()}, 0),
        (NORMAL, 5000, {}, 4),
        (l2.Laplace(), 100, {"criterion": l2.DPD(0.3)}, 0),
        (l2.Laplace(), 100, {}, 0),
        (NORMAL, 3000, {"criterion": l2.Trimmed()}, 4),
    ],
)
def test_a_batch_searches_once(model, rows, options, finished, searches, alone):
    ys = normals(4, rows)
    fits = l2.fit_many(model, ys, **options)
    entries, weights, outliers = list(fits), fits.weights, fits.outliers(0.95)
    assert searches == [4] and len(alone) == finished
    singles = [l2.fit(model, y, **options) for y in ys]
    tolerance = 1e-9 if model.smooth else 1e-4
    assert_allclose(fits.params["loc"], [fit.params["loc"] for fit in singles], rtol=1e-6)
    assert_members(fits, singles, tolerance)
    assert_members(fits, entries, tolerance)
    assert [len(fit.minima) for fit in entries] == [len(fit.minima) for fit in singles]
    assert_allclose(weights, [fit.weights for fit in singles], atol=1e-5)
    assert_array_equal(outliers, [fit.outliers(0.95) for fit in singles])


def test_the_values_of_the_rows_have_the_form_of_the_input():
    ys, X = lines(4, rows=30)
    ys[0, 9], X[1, :2, 0], ys[2] = np.nan, 40, np.nan
    fits = l2.fit_many(LINE, ys, X, missing="drop")
    weights, outliers = fits.weights, fits.outliers()
    assert weights.shape == outliers.shape == ys.shape and outliers.dtype == bool
    assert np.isnan(weights[2]).all() and not outliers[2].any()
    assert weights[0, 9] == 0 and weights[1, :2].max() < 1e-9 and outliers[[0, 3], :3].all()
    for at in (0, 1, 3):
        assert_allclose(weights[at], l2.fit(LINE, ys[at], X[at], missing="drop").weights, atol=1e-6)

    ragged = {"b": (ys[1], X[1]), "a": (ys[3, :25], X[3, :25])}
    named = l2.fit_many(LINE, *({key: both[k] for key, both in ragged.items()} for k in (0, 1)))
    listed = l2.fit_many(LINE, *(list(each) for each in zip(*ragged.values(), strict=True)))
    assert list(named.outliers()) == ["b", "a"] and [len(w) for w in listed.weights] == [30, 25]
    assert_allclose(named.weights["a"], l2.fit(LINE, *ragged["a"]).weights, atol=1e-6)
    order = np.random.default_rng(0).permutation(55)
    y, x = (np.concatenate(each)[order] for each in zip(*ragged.values(), strict=True))
    long = l2.fit_many(LINE, y, x, by=np.repeat(["b", "a"], [30, 25])[order])
    assert_allclose(long.weights, np.concatenate(listed.weights)[order], atol=1e-6)


def test_a_bug_is_not_taken_for_bad_input(monkeypatch):
    def broken(*arguments):
        raise ValueError("operands could not be broadcast")

    monkeypatch.setattr(choosing, "exact_fit", broken)
    ys = normals(3)
    ys[1] = 2.0
    with pytest.raises(ValueError, match="broadcast"):
        l2.fit_many(NORMAL, ys)


def test_an_entry_is_a_whole_fit_and_survives_pickling():
    ys = normals(3)
    fits = pickle.loads(pickle.dumps(l2.fit_many(NORMAL, ys)))
    expected = l2.fit(NORMAL, ys[2])
    ys[:] = 0
    assert isinstance(fits[-1], l2.Fit) and len(list(fits)) == 3
    assert_array_equal(fits[-1].outliers(), expected.outliers())
    with pytest.raises(IndexError, match="3 fits"):
        fits[3]


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ([np.ones(9)], {}, "`by`"),
        ([[]], {}, "one or more samples"),
        ([np.ones((3, 9, 2))], {}, "multivariate"),
        ([[[1, 2, 3], 4]], {}, r"`ys\[1\]` is a single value"),
        ([[[1, 2, 3], [1, 2]]], {"sample_weight": [[1, 1, 1], [1]]}, r"\[1\]` has 1 rows"),
        ([np.ones((3, 9))], {"sample_weight": np.ones(8)}, r"9 rows .* \(3, 9"),
        ([np.ones((3, 9))], {"fixed": {"scale": np.ones(3)}}, r"\(3, 1\) for one value a sample"),
        ([np.ones((3, 9))], {"fixed": {"scael": 1}}, "Did you mean 'scale'"),
        ([np.ones((3, 9))], {"missing": "skip"}, "`missing`"),
        ([np.ones(3)], {"by": ["a", None, "b"]}, "no label at row 1"),
        ([np.ones(3)], {"by": ["a", "b"]}, "`by` has 2 rows"),
        ([np.ones((3, 1))], {}, "Every sample .* at least 2"),
    ],
)
def test_errors_name_the_fault(arguments, options, words):
    with pytest.raises(ValueError, match=words):
        l2.fit_many(NORMAL, *arguments, **options)


def test_five_hundred_lengths_compile_little(compilations):
    rng = np.random.default_rng(0)
    ys = [rng.normal(size=n) for n in range(12, 512)]
    fits = l2.fit_many(NORMAL, ys, criterion=l2.MLE(), restarts=1)
    assert len(compilations) <= 10
    assert_allclose(fits.params["scale"], [y.std() for y in ys], rtol=1e-8)


def test_a_loop_of_fits_compiles_once_and_keeps_nothing(compilations):
    rng = np.random.default_rng(0)

    def loop(count):
        for _ in range(count):
            l2.fit(l2.Normal(), rng.normal(size=100), criterion=l2.DPD(rng.uniform(0.1, 1)))
        gc.collect()
        return np.array([len(gc.get_objects()), len(jax.live_arrays())])

    before = loop(3)
    compilations.clear()
    growth = loop(50) - before
    assert not compilations
    assert (growth < 10).all()  # anything kept by every call would add 50


def test_devices_share_the_members(monkeypatch):
    ys = normals(40)
    ys[9, 0] = np.nan
    one = l2.fit_many(NORMAL, ys, restarts=1)
    monkeypatch.setattr("l2ejax.execution.stages._LARGE_BATCH", 1)
    monkeypatch.setattr("l2ejax.fitting.steps._MOST_IN_STEP", 16)
    three = l2.fit_many(NORMAL, ys, devices=3, restarts=1)
    assert_array_equal(three.status, one.status)
    assert_allclose(three.outcomes.natural, one.outcomes.natural, rtol=1e-9)
    assert_allclose(three.outcomes.stderr, one.outcomes.stderr, rtol=1e-9)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_at_a_terminal(monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(progress, "_PATIENCE", 0.01)
    with progress.progress(50) as advance:
        time.sleep(0.15)
        advance(20)
    assert ("20/50" in screen.getvalue()) == terminal


def _two_solves(static, shared, columns, matrices):
    def solved(matrix):
        solve = jax.scipy.linalg.solve_triangular
        step = lambda _, x: solve(matrix, jnp.tanh(x)) + solve(2 * matrix, jnp.tanh(x))  # noqa: E731
        return jax.lax.fori_loop(0, 5, step, columns).mean()

    return jax.vmap(solved)(matrices)


def _for_members(static, shared, columns, matrices):
    return jax.vmap(_two_solves, (None, None, 0, 0))(static, shared, columns, matrices)


def test_large_batches_of_solves_are_taken_apart():
    """As one batch, these solves hang jaxlib on two cores."""
    rng = np.random.default_rng(0)
    columns, scales = rng.normal(size=(40, 6, 1000)), rng.uniform(1, 2, (40, 5))
    matrices = scales[..., None, None] * np.eye(6)
    for lanes, stalls in ((slice(1), False), (slice(None), True)):
        traced = jax.make_jaxpr(_two_solves)(0, 0, np.tile(columns[0], 2), matrices[0, lanes])
        assert may_stall(traced.jaxpr) == stalls
    expected = columns[:, None]
    for _ in range(5):
        expected = 1.5 * np.tanh(expected) / scales[..., None, None]
    with jax.enable_x64(True), batch_of(10**6):
        found = tiled(_for_members, None, (), columns, matrices, rows=128)
    assert_allclose(found, expected.mean((2, 3)))


@pytest.mark.parametrize("criterion", [None, l2.Trimmed()])
def test_errors_over_clusters_are_found_together(criterion, alone):
    ys, X = lines(6)
    groups = np.random.default_rng(0).integers(3, 11, ys.shape) ** 2 * 1.0
    ys[1, 4], groups[2], groups[3, 0] = np.nan, 7, np.nan
    options = {"criterion": criterion, "missing": "drop"}
    fits = l2.fit_many(LINE, ys, X, groups=groups, **options)
    assert sorted(alone) == [2, 3]
    assert "one cluster" in fits.messages[2] and "no label at row 0" in fits.messages[3]
    for member in (0, 1, 4, 5):
        fit = l2.fit(LINE, ys[member], X[member], groups=groups[member], **options)
        assert_allclose(fits.conf_int()["coef"][member], fit.conf_int()["coef"], rtol=1e-6)
        assert_allclose(fits[member].stderr["coef"], fit.stderr["coef"], rtol=1e-6)


def test_a_trimmed_fit_can_be_clustered_again():
    (y,), (x,) = lines(1)
    fit, (first, second) = l2.fit(LINE, y, x, criterion=l2.Trimmed()), np.divmod(np.arange(21), 4)
    again = fit.clustered(first).clustered(second)
    assert_allclose(again.stderr["coef"], fit.clustered(second).stderr["coef"])
