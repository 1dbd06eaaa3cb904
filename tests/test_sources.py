"""Passes over arrays, and samples of them."""

import pickle
import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from l2ejax.execution import progress, threads
from l2ejax.inputs.rows import Rows
from l2ejax.sources import rare
from tests.passes import assert_identical, assert_reads, moments, opened, regression

LARGE_COUNT = 1_400_003  # three columns of these are just too many to be copied


@pytest.fixture(scope="module")
def large():
    return regression(LARGE_COUNT)


@pytest.mark.parametrize("count", [1, 47, 2048, 2049, 8192, 70_001, 100_003])
def test_every_row_counts_once(count):
    y, X = regression(count)
    weight = np.random.default_rng(1).uniform(1, 3, count)
    assert_reads(opened(y, X), y, X)
    assert_reads(opened(y, X, sample_weight=weight), y, X, weight)


def _at_offset(X, offset):
    moved = np.empty(X.size + offset)[offset:].reshape(X.shape)
    moved[:] = X
    return moved


@pytest.mark.parametrize(
    "stored",
    [
        lambda X: _at_offset(X, 0),
        lambda X: _at_offset(X, 3),
        np.asfortranarray,
        lambda X: X[::-1].copy()[::-1],
        lambda X: np.hstack([X, X])[:, 3:],
        lambda X: np.round(100 * X).astype(np.int64),
        lambda X: X.astype(">f8"),
    ],
    ids=["plain", "offset", "fortran", "reversed", "sliced", "integer", "big-endian"],
)
def test_large_arrays_are_read_as_they_lie(large, stored):
    y, X = large[0], stored(large[1])
    source = opened(y, X)
    assert np.shares_memory(source.rows.known["X"], X)
    assert_reads(source, y, X)
    assert source.sample(100, 0).known["X"].dtype == np.float64


def test_small_arrays_are_owned():
    y, X = regression(5000)
    given = y.copy(), X.copy()
    source = opened(*given)
    given[0][:], given[1][:] = 0, 0
    assert_reads(source, y, X)


@pytest.mark.parametrize("missing", ["raise", "drop"])
def test_a_memory_map_is_not_loaded(large, tmp_path, missing):
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", float, (LARGE_COUNT, 12))
    X[:, :3] = large[1]
    X[7, 0] = np.nan if missing == "drop" else 0
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    tracemalloc.start()
    source = opened(large[0], X, missing=missing)
    weight = source.sum(moments, None, np.ones(12))["weight"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert weight == LARGE_COUNT - (missing == "drop")
    assert peak < X.nbytes / 2 + threads.thread_count() * 8e6


def _squares(static, block):
    return (block.weight[:, None] * block.y).T @ block.y


def test_vector_rows():
    y = np.asfortranarray(regression(LARGE_COUNT)[1])
    assert_allclose(opened(y, multivariate=True).sum(_squares, None), y.T @ y, rtol=1e-10)


def test_one_trace_serves_every_count_beyond_one_call():
    traces = []

    def kernel(static, block):
        traces.append(static)
        return block.weight.sum()

    for count in (300_000, 100_001, 131_072, 1_234_567):
        assert opened(np.zeros(count)).sum(kernel, "static") == count
    assert traces == ["static"]


def test_sums_do_not_depend_on_the_number_of_threads(large, monkeypatch):
    source = opened(*large)
    totals = []
    for count in (1, 5):
        monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
        totals.append(source.sum(moments, None, np.ones(3)))
    assert_identical(*totals)


def test_an_error_in_a_kernel_reaches_the_caller():
    def broken(static, block):
        raise ZeroDivisionError("in the kernel")

    with pytest.raises(ZeroDivisionError, match="in the kernel"):
        opened(np.zeros(100_003)).sum(broken, None)


def test_a_pass_leaves_the_precision_setting_alone():
    before = jax.config.jax_enable_x64
    y, X = regression(100_003)
    parts = opened(y, X).map(lambda _, block: block.y, None)
    assert next(parts).dtype == np.float64
    assert jax.config.jax_enable_x64 == before


@pytest.mark.parametrize("count", [47, 9000])
def test_sources_pickle(count):
    y, X = regression(count)
    source = opened(y, X, devices=1)
    assert_reads(source, y, X)
    assert_reads(pickle.loads(pickle.dumps(source)), y, X)


@pytest.mark.parametrize("interactive", [False, True])
def test_only_a_watched_slow_pass_shows_progress(monkeypatch, capsys, interactive):
    source = opened(*regression(100_003))
    monkeypatch.setattr("sys.stderr.isatty", lambda: interactive)
    monkeypatch.delitem(progress.sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(progress, "_PATIENCE", np.inf)
    source.sum(moments, None, np.ones(3))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    source.sum(moments, None, np.ones(3))
    assert ("Pass 2" in capsys.readouterr().err) == interactive


# Samples


def test_a_sample_of_few_rows_is_all_of_them_in_order():
    y, X = regression(100)
    assert_identical(opened(y, X).sample(100, 0), Rows(y, {"X": X}, np.ones(100)))


@pytest.mark.parametrize(("count", "size"), [(600, 512), (100_003, 512), (1_000_003, 32_768)])
def test_samples_are_uniform_and_follow_the_seed(count, size):
    source = opened(np.arange(count))
    drawn = source.sample(size, 1).y
    assert len(np.unique(drawn)) == size
    assert stats.kstest(drawn / count, "uniform").pvalue > 1e-3
    assert stats.chisquare(np.bincount(drawn.astype(int) % 16)).pvalue > 1e-3
    assert_array_equal(drawn, source.sample(size, 1).y)
    assert not np.array_equal(drawn, source.sample(size, 2).y)
    assert source.passes == 0


def _categories(count, sizes, seed=0):
    """Row numbers, levels, and an X in which level 0 is the baseline. The last level is common."""
    rng = np.random.default_rng(seed)
    level = np.full(count, len(sizes))
    level[rng.choice(count, sum(sizes), replace=False)] = np.repeat(np.arange(len(sizes)), sizes)
    X = np.column_stack([rng.standard_normal(count), level[:, None] == np.arange(len(sizes)) + 1])
    return np.arange(count), level, X


@pytest.mark.parametrize("size", [512, 32_768])
@pytest.mark.parametrize(("unit", "shift"), [(1, 0), (1e-100, 0), (1e100, 0), (1, 1e9)])
def test_rare_categories_are_in_the_sample(size, unit, shift):
    rows, level, X = _categories(200_000, [5, 1, 12, 40])
    X = X * unit + shift
    X[::1000, 0] = 1e300
    source = opened(rows, X)
    drawn = source.sample(size, 0).y.astype(int)
    assert len(np.unique(drawn)) == size
    assert_array_equal(np.bincount(level[drawn])[:4], [5, 1, 12, 16])
    source.sample(size, 1)
    assert source.passes == 1


def test_a_rare_category_is_drawn_from_all_over_a_sorted_file():
    X = np.zeros((200_000, 1))
    X[:200] = 1
    drawn = opened(np.arange(len(X)), X).sample(512, 0).y
    assert stats.kstest(drawn[drawn < 200] / 200, "uniform").pvalue > 1e-3


def test_a_rare_interaction_has_full_rank():
    rows, _, X = _categories(100_000, [50_000, 6])
    X = np.column_stack([X[:, :2], X[:, 0] * X[:, 1]])
    assert np.count_nonzero(opened(rows, X).sample(512, 0).known["X"][:, 2]) == 6


def test_common_categories_need_no_pass():
    rows, _, X = _categories(100_000, [10_000, 20_000])
    source = opened(rows, X)
    assert_array_equal(source.sample(512, 0).y, source.draw(512, 0).rows.y)
    assert source.passes == 0


def test_collinear_columns_leave_the_sample_uniform():
    _, X = regression(100_000)
    X = np.column_stack([X, X[:, 0] - 3 * X[:, 1], np.full(len(X), 7)])
    source = opened(np.arange(len(X)), X)
    assert_array_equal(source.sample(512, 0).y, source.draw(512, 0).rows.y)


@pytest.mark.parametrize("seed", range(5))
def test_a_layer_is_the_greedy_basis(seed):
    design = 1.0 * (np.random.default_rng(seed).random((300, 12)) < 0.02)
    expected = []
    for row in range(len(design)):
        if np.linalg.matrix_rank(design[[*expected, row]]) > len(expected):
            expected.append(row)
    assert_array_equal(rare._layer(design, np.arange(len(design)))[0], expected)
