"""Where work runs, and in what tiles."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import l2ejax as l2
from l2ejax.criteria.objective import Objective, Setting
from l2ejax.execution import stages, threads
from l2ejax.execution.arrays import in_runs
from l2ejax.execution.kernels import over_rows
from l2ejax.execution.place import working
from l2ejax.fitting import steps
from l2ejax.inputs.rows import Layout, Rows
from l2ejax.models.space import Space
from l2ejax.search.descent import sample_means

YS = np.random.default_rng(0).normal(size=(3, 30))
QUICK = {"criterion": l2.MLE(), "restarts": 1}


@pytest.fixture
def used(monkeypatch):
    """The devices that the search's programs have run on, where any batch counts as large."""
    seen = set()
    monkeypatch.setattr(stages, "_LARGE_BATCH", 1)

    def spy(*args, program=stages._compiled):
        result = program(*args)
        seen.update(jax.tree.leaves(result)[0].devices())
        return result

    monkeypatch.setattr(stages, "_compiled", spy)
    return seen


def test_worker_threads_keep_the_default_device():
    device = jax.devices("cpu")[2]
    with jax.default_device(device):
        found = list(threads.overlapped([lambda: jax.numpy.zeros(1) + 1] * 4))
    assert all(each.devices() == {device} and each.dtype == np.float64 for each in found)


def test_a_job_may_have_jobs_of_its_own():
    def job():
        return sum(threads.overlapped([lambda: 1] * 3))

    assert list(threads.overlapped([job] * 40)) == [3] * 40


def test_one_fit_is_searched_on_the_host_and_a_batch_on_its_device(used):
    device = jax.devices("cpu")[2]
    fit = l2.fit(l2.Normal(), YS[0], devices=[device], **QUICK)
    assert not used
    fits = l2.fit_many(l2.Normal(), YS, devices=[device], **QUICK)
    assert used == {device}
    assert_allclose([fit.params["loc"], *fits.params["loc"]], YS.mean(1)[[0, 0, 1, 2]], atol=1e-9)


def test_devices_take_a_batchs_steps_in_turn(used, monkeypatch):
    monkeypatch.setattr(steps, "_MOST_IN_STEP", 4)
    devices, ys = jax.devices("cpu")[2:], np.random.default_rng(1).normal(size=(12, 30))
    fits = l2.fit_many(l2.Normal(), ys, devices=devices, **QUICK)
    assert used == set(devices)
    assert_allclose(fits.params["scale"], ys.std(1))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_a_fit_inside_a_mesh_and_under_strict_broadcasting(used, kind):
    devices = jax.devices("cpu")[2:]
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=devices)
    with jax.set_mesh(mesh), jax.numpy_rank_promotion("raise"):
        fit = l2.fit(l2.Normal(), YS[0], **QUICK)
        fits = l2.fit_many(l2.Normal(), YS, **QUICK)
        assert fit.weights.min() == 1 and fit.delta(lambda p: 2 * p["loc"]).stderr > 0
        assert jax.sharding.get_mesh() == mesh and jax.numpy_rank_promotion.value == "raise"
    assert used == {devices[0]}
    assert_allclose(fits.params["loc"], YS.mean(1), atol=1e-9)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_threads_respect_the_affinity():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert threads.thread_count() == 1
    finally:
        os.sched_setaffinity(0, cores)


class Launched(Exception):
    """Carries the arguments of a tile's program."""


def pretend_card(monkeypatch, limit):
    card = SimpleNamespace(id=0, platform="gpu", memory_stats=lambda: {"bytes_limit": limit})
    monkeypatch.setattr(stages, "current_device", lambda: card)
    monkeypatch.setattr(stages, "_LARGE_BATCH", 0)


@pytest.mark.parametrize(("gigabytes", "columns"), [(80, 40), (8, 40), (8, 4)])
def test_a_tile_fits_an_accelerators_memory(monkeypatch, gigabytes, columns):
    pretend_card(monkeypatch, gigabytes * 10**9)
    program, size, members = stages._compiled, columns + 2, 10**5

    def launch(*args):
        raise Launched(*args)

    monkeypatch.setattr(stages, "overlapped", lambda jobs: [jobs[0]()])
    monkeypatch.setattr(stages, "_compiled", launch)
    space = Space(l2.Regression(l2.Normal()), Layout((), columns))
    rows = Rows(np.zeros(1024), {"X": np.zeros((1024, columns))}, np.ones(1024))
    rows, theta = jax.tree.map(
        lambda a: np.broadcast_to(a, (members, *np.shape(a))), (rows, np.zeros((1, size)))
    )
    setting = Setting({"offset": 0.0}, *np.full((3, members), 0.5))
    with pytest.raises(Launched) as launched, jax.enable_x64(True):
        sample_means(Objective(space), rows, setting, theta, 3)
    with jax.enable_x64(True):
        needs = program.lower(*launched.value.args).compile().memory_analysis()
    taken = (needs.temp_size_in_bytes + needs.argument_size_in_bytes) / (gigabytes * 10**9)
    assert 0.02 < taken < 0.25


FORKED = """
import multiprocessing, jax, l2ejax as l2
jax.numpy.ones(2).block_until_ready()
def work(y):
    return l2.fit(l2.Normal(), y).status
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.apply_async(work, ([1, 2, 4],)).get(60)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_worker_is_told_to_use_spawn():
    result = subprocess.run([sys.executable, "-c", FORKED], capture_output=True, text=True)
    assert "RuntimeError: This process was forked" in result.stderr and "spawn" in result.stderr


def test_an_accelerators_tiles_give_the_same_fits(monkeypatch):
    pretend_card(monkeypatch, 10**5)
    fits = l2.fit_many(l2.Normal(), YS, criterion=l2.MLE())
    assert_allclose(fits.params["scale"], YS.std(1))


def _decay(_, rate, x):
    return jax.numpy.exp(-rate * x), x > rate


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (3, 7, 30), (5, 1, 33), (41, 37, 64), (2, 3, 20_000), (2, 1, 300_001)]
)
@pytest.mark.parametrize("batch_rows", [0, 10**5])
def test_a_kernel_gives_each_group_its_own_rows(shape, batch_rows):
    rng = np.random.default_rng(0)
    rate, x = rng.random(shape[:2]), rng.random((shape[0], 1, shape[2]))
    with working(), stages.batch_of(batch_rows):
        values, above = over_rows(_decay, None, rate, x, 2)
    assert_allclose(values, np.exp(-rate[..., None] * x), rtol=1e-14)
    assert np.array_equal(above, x > rate[..., None])


@pytest.mark.parametrize("seed", range(5))
def test_runs_hold_every_item_and_mix_no_groups(seed):
    rng = np.random.default_rng(seed)
    group = rng.permutation(np.append(rng.integers(40, size=300), np.full(100 * seed, 45)))
    runs = in_runs(group, 1)
    assert set(runs.ravel()) == set(range(len(group)))
    assert not np.ptp(group[runs], 1).any()
    assert runs.size < 2 * len(group)
