"""The same rows give the same fit in memory, streamed, sharded and in two processes."""

import json
import os
import pickle
import socket
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import l2ejax as l2
from examples.distributed import join, own_rows
from tests.passes import assert_same_fit, chunked

LINE = l2.Regression(l2.Normal())
Y, X = (np.concatenate(parts) for parts in zip(own_rows(0), own_rows(1), strict=True))


@pytest.fixture(scope="module")
def expected():
    return l2.fit(LINE, Y, X)


@pytest.mark.parametrize("size", [101, 50_000, 10**6])
def test_chunks_of_any_size(expected, size):
    fit = l2.fit(LINE, chunked(size, Y, X))
    assert_same_fit(fit, expected)
    assert fit.source.passes <= 8
    assert_allclose(np.concatenate(list(fit.iter_weights())), expected.weights, atol=1e-8)


def test_a_pickle_of_a_streamed_fit_quotes_no_row():
    fit = l2.fit(LINE, chunked(50_000, Y, X))
    assert len(fit.weights) == len(Y)
    stored = pickle.dumps(fit)
    assert len(stored) < 10_000
    assert {stored[at : at + 8] for at in range(len(stored))}.isdisjoint(
        np.c_[Y, X].view("V8").ravel().tolist()
    )


def test_a_stream_sorted_by_y(expected):
    order = np.argsort(Y)
    assert_same_fit(l2.fit(LINE, chunked(9973, Y[order], X[order])), expected)


@pytest.mark.parametrize("devices", [1, 2, 4])
def test_devices(expected, devices):
    assert_same_fit(l2.fit(LINE, Y, X, devices=jax.devices("cpu")[:devices]), expected)


WORKER = """
import json, os, sys
import jax, numpy as np
import l2ejax as l2
from examples.distributed import join, own_rows

join(*sys.argv[1:])
me = jax.process_index()
y, X = own_rows(me)

def attempt(*data, **options):
    try:
        fit = l2.fit(l2.Regression(l2.Normal()), *data, devices=jax.devices(), **options)
        result = {"params": fit.params, "stderr": fit.stderr, "converged": fit.converged}
    except Exception as error:
        result = f"{type(error).__name__}: {error}"
    print("RESULT", json.dumps(result, default=np.ndarray.tolist), flush=True)

attempt(y, X)
attempt(y, X, criterion=l2.Trimmed())
attempt(np.where((np.arange(len(y)) == 7) & (me == 1), np.nan, y), X)
attempt(l2.Chunks(lambda: os._exit(9) if me == 1 else [(y, X)]))
os._exit(0)
"""


def test_the_coordinator_listens_at_one_address(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    for address in (":7777", "7777", "0.0.0.0:7777", "[::]:7777"):
        with pytest.raises(ValueError, match="one host"):
            join(address)
    join("127.0.0.1:7777")
    assert [options["coordinator_bind_address"] for options in calls] == ["127.0.0.1:7777"]


def test_two_processes_agree_and_fail_together(expected, request):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = {"cwd": request.config.rootpath, "env": os.environ | {"JAX_PLATFORMS": "cpu"}}
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, address, "2", me], stdout=subprocess.PIPE, **options
        )
        for me in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0].decode() for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (
        [json.loads(line[7:]) for line in output.splitlines() if line.startswith("RESULT")]
        for output in outputs
    )
    assert first[:2] == second[:2]
    assert_same_fit(SimpleNamespace(**first[0]), expected)
    trimmed = l2.fit(LINE, Y, X, criterion=l2.Trimmed())
    # A large trimmed fit takes its errors from a sample, which differs here.
    assert_same_fit(SimpleNamespace(**first[1]), trimmed, 0.25, 0.05)
    assert "Process 1 failed" in first[2]
    assert "NaN) at row 7" in first[2]
    assert "NaN) at row 7" in second[2]
    assert "Another process has died" in first[3]


def test_rounding_does_not_choose_among_a_mixtures_labellings():
    rng = np.random.default_rng(0)
    ys = rng.normal(size=(12, 80)) + 5 * rng.integers(3, size=(12, 80))
    fits, moved = (l2.fit_many(l2.Mixture(l2.Normal(), 3), each) for each in (ys, ys + 0.1))
    assert_allclose(moved.outcomes.stderr, fits.outcomes.stderr, rtol=1e-7)
