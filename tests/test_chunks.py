"""Streams: `Chunks` and Parquet files."""

import _thread
import pickle
import signal
import sys
from copy import deepcopy
from decimal import Decimal
from functools import partial
from itertools import count as counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import l2ejax as l2
from tests.passes import assert_identical, assert_reads, chunked, moments, opened, regression

SLOPE = np.ones(3)


@pytest.mark.parametrize(("count", "size"), [(50, 1), (5003, 7), (300_007, 9973), (300_007, 10**6)])
def test_a_stream_is_the_same_source_as_its_array(count, size):
    y, X = regression(count)
    X[:, 2] = np.arange(count) % (count // 5) == 3  # a rare dummy
    stream, array = opened(chunked(size, y, X)), opened(y, X)
    for wanted in (32, 512, 32_768):
        assert_identical(stream.sample(wanted, 4), array.sample(wanted, 4))
    assert stream.passes == 1
    assert_identical(stream.sum(moments, None, SLOPE), array.sum(moments, None, SLOPE))
    assert_reads(stream, y, X)
    assert_identical(stream.sample(200_000, 4), array.sample(200_000, 4))


def test_empty_blocks_and_reused_buffers():
    y, X = regression(3000)

    def blocks():
        yield [], []
        buffers = np.empty(1000), np.empty((1000, 3))
        for at in range(0, 3000, 1000):
            buffers[0][:], buffers[1][:] = y[at : at + 1000], X[at : at + 1000]
            yield buffers
            yield y[:0], X[:0]

    assert_reads(opened(l2.Chunks(blocks)), y, X)


def test_a_list_of_frames_keeps_its_names():
    y, X = regression(100)
    frame = pd.DataFrame(X, columns=list("abc")).assign(y=y)
    parts = frame[:30], frame[30:]
    source = opened(l2.Chunks([(part["y"], part[list("abc")]) for part in parts]))
    assert source.labels.x == ("a", "b", "c")
    assert_reads(source, y, X)


def test_weights_and_fixed_values_come_with_blocks_or_whole():
    y, X = regression(100)
    weight, offset = np.arange(100.0) % 3, np.arange(100.0)
    blocks = [(y[s], X[s], weight[s], {"offset": offset[s]}) for s in (slice(40), slice(40, None))]
    whole = {"sample_weight": weight, "per_row": lambda _: {"offset": offset}}
    for source in (opened(l2.Chunks(blocks)), opened(chunked(30, y, X), **whole)):
        assert_reads(source, y[weight > 0], X[weight > 0], weight[weight > 0])
        assert source.per_row == ("X", "offset")
        assert_array_equal(source.sample(100, 0).known["offset"], offset[weight > 0])
    with pytest.raises(ValueError, match="`sample_weight` is given both"):
        opened(l2.Chunks(blocks), sample_weight=weight)
    with pytest.raises(ValueError, match="`sample_weight` ends after 99 rows"):
        opened(chunked(30, y, X), sample_weight=weight[:99])
    with pytest.raises(ValueError, match="`sample_weight` has 101 rows but `Chunks` gave 100"):
        opened(chunked(30, y, X), sample_weight=np.ones(101))


def test_a_nan_in_block_900_is_named_or_dropped():
    y, X = regression(5000)
    X[4502, 1], y[10:15] = np.nan, 0
    with pytest.raises(ValueError, match=r"block 900 .*`X` .*NaN.* row 4502, column 1"):
        opened(chunked(5, y, X))
    y[10:15] = np.nan
    source, used = opened(chunked(5, y, X), missing="drop"), np.isfinite(y + X[:, 1])
    assert source.labels.dropped == 6
    assert_array_equal(source.labels.used, used)
    assert_reads(source, y[used], X[used])


def test_one_shot_iterators_are_refused():
    blocks = iter([regression(100)])
    with pytest.raises(TypeError, match="one-shot"):
        l2.Chunks(blocks)
    with pytest.raises(TypeError, match="one-shot"):
        opened(blocks)
    source = opened(l2.Chunks(lambda: blocks))
    with pytest.raises(ValueError, match=r"100 rows on pass 1 and none on pass 2.*one-shot"):
        source.sum(moments, None, SLOPE)
    with pytest.raises(ValueError, match="no rows"):
        opened(l2.Chunks(lambda: blocks))


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (lambda y, X: (y[:-1], X[:-1]), "ended after 139999 rows, not 140000"),
        (lambda y, X: (np.append(y, 0), np.vstack([X, X[:1]])), "past the 140000 rows"),
        (lambda y, X: (-y, X), "other values somewhere in rows 0 to"),
        (lambda y, X: (y + 1e-9 * (np.arange(len(y)) == 139_000), X), "rows 131072 to 139999"),
    ],
)
def test_a_source_that_changes_is_refused(later, message):
    y, X = regression(140_000)
    calls = counter()
    source = opened(l2.Chunks(lambda: [later(y, X) if next(calls) else (y, X)]))
    with pytest.raises(ValueError, match=f"changed between passes: pass 2 .*{message}"):
        source.sum(moments, None, SLOPE)


@pytest.mark.parametrize(
    ("blocks", "error", "message"),
    [
        ([(np.ones(4), np.ones((4, 2))), (np.ones(4), np.ones((4, 3)))], ValueError, "block 1.*3"),
        ([(np.ones(4), np.ones((4, 2))), np.ones(4)], ValueError, "block 1.*first block has"),
        ([([1], {"a": [1], "b": [2]}), ([1], {"b": [1], "a": [2]})], ValueError, "same order"),
        ([(np.ones(4), np.ones((5, 2)))], ValueError, "block 0.*5 rows but `y` has 4"),
        ([np.ones(4), ["a"]], TypeError, "block 1.*text"),
        ([1.0, 2.0], ValueError, "block 0.*single value"),
        ([(1, 2, 3, 4, 5)], ValueError, "tuple of 5"),
    ],
)
def test_malformed_blocks(blocks, error, message):
    with pytest.raises(error, match=message):
        opened(l2.Chunks(blocks))


def test_misplaced_arguments():
    with pytest.raises(TypeError, match="from_parquet"):
        l2.Chunks("data.parquet")
    with pytest.raises(TypeError, match="iterator of blocks"):
        opened(l2.Chunks(lambda: np.ones(9)))
    with pytest.raises(TypeError, match="no `X`"):
        opened(l2.Chunks([np.ones(9)]), np.ones(9))


def test_ctrl_c_stops_a_pass_at_once():
    y, X = regression(50_000)
    read, calls = [], counter()

    def blocks():
        later = next(calls)
        for number in range(20):
            if later and number == 5:
                _thread.interrupt_main()
            read.append(number)
            yield y, X

    source = opened(l2.Chunks(blocks))
    inherited = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # background jobs ignore it
    with pytest.raises(KeyboardInterrupt):
        source.sum(moments, None, SLOPE)
    signal.signal(signal.SIGINT, inherited)
    assert read[-1] <= 6


def _rare_dummy(count):
    y, X = regression(count)
    X[:, 2] = np.arange(count) % 1000 == 3
    return [(y, X)]


def _given(*block):
    return [block]


def test_a_pickled_stream_holds_no_rows():
    ((y, X),) = _rare_dummy(5003)
    readable = partial(_rare_dummy, 5003)
    holding = [[(y, X)], partial(_given, y, pd.DataFrame(X)), partial(_given, list(y), X.tolist())]
    for factory in (readable, lambda: [(y, X)], *holding):
        source = opened(l2.Chunks(factory))
        stored = pickle.dumps(source)
        assert len(stored) < 2000
        assert not any(value.tobytes() in stored for value in [*y, *X[:, 0]])
        assert_reads(deepcopy(source), y, X)
        if factory is readable:
            assert_identical(pickle.loads(stored).sample(64, 1), source.sample(64, 1))
        else:
            with pytest.raises(ValueError, match="held them or could not be pickled"):
                pickle.loads(stored).sum(moments, None, SLOPE)
    assert_reads(opened(pickle.loads(pickle.dumps(l2.Chunks([(y, X)])))), y, X)


# Parquet


@pytest.fixture
def folder(tmp_path):
    """Three files with their own types and orders of columns, and the values in them."""
    y, X = (np.round(100 * values) for values in regression(3000))
    X[:, 1] /= 4
    X[:, 2] = X[:, 2] > 0
    first = {"y": y, "a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "note": ["text"] * 3000}
    second = {
        "c": X[:, 2].astype(bool),
        "b": pa.array(map(Decimal, X[:, 1]), pa.decimal128(12, 2)),
        "a": X[:, 0].astype(np.int32),
        "y": y.astype(np.float32),
    }
    pq.write_table(pa.table(second)[1700:], tmp_path / "2.parquet", row_group_size=500)
    pq.write_table(pa.table(first)[:0], tmp_path / "1.parquet")
    pq.write_table(pa.table(first)[:1700], tmp_path / "0.parquet")
    (tmp_path / "_SUCCESS").touch()
    return tmp_path, y, X


def _parquet(path, **options):
    return l2.Chunks.from_parquet(path, **{"y": "y", "x": ["a", "b", "c"], **options})


def test_files_may_differ_in_types_and_column_order(folder):
    path, y, X = folder
    source = opened(_parquet(path))
    assert (source.labels.y, source.labels.x) == (("y",), ("a", "b", "c"))
    assert_reads(source, y, X)
    assert_reads(pickle.loads(pickle.dumps(source)), y, X)
    assert_reads(opened(_parquet(path / "0.parquet")), y[:1700], X[:1700])
    backwards = opened(_parquet([path / "2.parquet", path / "0.parquet"]))
    assert_reads(backwards, np.roll(y, -1700), np.roll(X, -1700, axis=0))


def test_parquet_vectors_weights_and_fixed_values(folder):
    path, y, X = folder
    chunks = _parquet(path, y=["a", "b"], x=None, sample_weight="c", fixed={"offset": "y"})
    rows = opened(chunks, multivariate=True).sample(3000, 0)
    assert_array_equal(rows.y, X[X[:, 2] > 0, :2])
    assert_array_equal(rows.known["offset"], y[X[:, 2] > 0])


def test_a_partitioned_folder_gives_its_columns(tmp_path):
    table = {"y": [1.0, 2, 3, 4], "a": [2020, 2020, 2021, None], "b": [-0.5, 1.5, 1.5, 2.0]}
    table |= {"c": [True, False, True, True], "town": ["a/b"] * 4}
    pq.write_to_dataset(pa.table(table), tmp_path, partition_cols=["town", "a", "b", "c"])
    X = np.array([table[name][:3] for name in "abc"], float).T
    assert_reads(opened(_parquet(tmp_path), missing="drop"), np.array(table["y"][:3]), X)
    assert opened(_parquet(tmp_path, y="b", x=None)).sample(4, 0).y.tolist() == table["b"]
    with pytest.raises(TypeError, match=r"'town' of .* holds text \('a/b'\)"):
        opened(_parquet(tmp_path, x="town"))


def test_parquet_nulls_are_missing_values(folder):
    path, y, X = folder
    table = pa.table({"y": [1, 2], "a": [3, None], "b": [5, 6], "c": [0, 1]})
    pq.write_table(table, path / "3.parquet")
    with pytest.raises(ValueError, match=r"3\.parquet.*NaN.* row 3001, column 'a'"):
        opened(_parquet(path))
    source = opened(_parquet(path), missing="drop")
    assert_reads(source, np.append(y, 1), np.vstack([X, [3, 5, 0]]))


@pytest.mark.parametrize("name", ["0.parquet", "2.parquet"])
@pytest.mark.parametrize("damage", [lambda b: b[:-99], lambda b: b"", lambda b: b[:4] + b[900:]])
def test_a_damaged_file_is_named(folder, name, damage):
    file = folder[0] / name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=f"{name} is truncated, damaged"):
        opened(_parquet(folder[0]))


def test_without_pyarrow_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.delitem(sys.modules, "l2ejax.sources.parquet", raising=False)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match="pip install pyarrow"):
        _parquet("any")


def test_parquet_faults_are_named(folder):
    path = folder[0]
    with pytest.raises(ValueError, match=r"0\.parquet has no column 'd'. It has 'y', 'a'"):
        opened(_parquet(path, x=["a", "d"]))
    with pytest.raises(TypeError, match=r"'note' of .*0\.parquet holds string"):
        opened(_parquet(path, x="note"))
    with pytest.raises(FileNotFoundError, match="absent"):
        opened(_parquet(path / "absent"))
    (path / "empty").mkdir()
    with pytest.raises(ValueError, match="no Parquet file"):
        opened(_parquet(path / "empty"))
    with pytest.raises(ValueError, match="'a' twice"):
        _parquet(path, x=["a", "a"])
    with pytest.raises(TypeError, match="column name"):
        _parquet(path, y=0)
