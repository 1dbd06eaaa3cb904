"""Rows sharded over virtual CPU devices."""

import pickle

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from l2ejax.sources import shards
from tests.passes import assert_identical, assert_reads, chunked, opened, regression


@pytest.fixture(scope="module")
def cpus():
    devices = jax.devices("cpu")

    return devices[:4]


@pytest.mark.parametrize(("used", "count"), [(1, 100_003), (2, 100_003), (3, 100_003), (4, 3)])
def test_sharded_rows_count_once(cpus, used, count):
    y, X = regression(count)
    weight = 1.0 + np.arange(count) % 3
    source = opened(y, X, cpus[-used:], sample_weight=weight)
    assert_reads(source, y, X, weight)
    assert_identical(source.sample(512, 0), opened(y, X, sample_weight=weight).sample(512, 0))


def test_pages_go_to_the_devices_once_if_they_fit(cpus, monkeypatch):
    y, X = regression(100_003)
    source = opened(y, X, cpus[-2:])
    assert all(kept.page.y.sharding.device_set == set(cpus[-2:]) for kept in source._pieces())
    monkeypatch.setattr(shards, "_UNKNOWN_ROOM", 1000)
    source = opened(y, X, cpus[-2:])
    assert isinstance(source._pieces()[0].y, np.ndarray)
    assert_reads(source, y, X)


def test_a_stream_on_several_devices(cpus):
    y, X = regression(100_003)
    source = opened(chunked(999, y, X), devices=cpus[-2:])
    assert_reads(source, y, X)
    assert_reads(pickle.loads(pickle.dumps(opened(y, X, cpus))), y, X)


def _addresses(array):
    return {shard.device: shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards}


def test_a_sharded_array_stays_where_it_is(cpus):
    y, X = regression(2_800_004)
    X[:, 2] = np.arange(len(X)) % 700_000 == 1
    X = X.astype(np.float32)
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,), devices=cpus[::-1])
    placed = jax.device_put(X, NamedSharding(mesh, PartitionSpec("data")))
    source = opened(y, placed)
    assert _addresses(source._pieces()[0].page.known["X"]) == _addresses(placed)
    assert_reads(source, y, X)
    assert_identical(source.sample(512, 0), opened(y, X).sample(512, 0))
    assert_reads(pickle.loads(pickle.dumps(source)), y, X)


def test_an_array_on_one_device_is_read_there(cpus):
    y, X = regression(1_400_003)
    with jax.enable_x64(True):
        placed = jax.device_put(X, cpus[3])
    source = opened(y, placed)
    assert source.rows.known["X"].ctypes.data == placed.unsafe_buffer_pointer()
    assert source.runner.device == cpus[3]
    assert_reads(source, y, X)


@pytest.mark.parametrize(
    ("devices", "error"),
    [("gpu", TypeError), ([0, 1], TypeError), ([], ValueError), (0, ValueError)],
)
def test_bad_devices(devices, error):
    with pytest.raises(error, match="`devices`"):
        opened(np.ones(5), devices=devices)


def test_a_device_may_be_listed_only_once(cpus):
    with pytest.raises(ValueError, match="different devices"):
        opened(np.ones(5), devices=[cpus[0], cpus[0]])
