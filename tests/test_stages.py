"""Array code gives the same answer whether it runs in NumPy or is compiled."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import constraints

import l2ejax as l2
from benchmarks.catalogue import CURVES
from l2ejax.execution import stages
from l2ejax.execution.arrays import some
from l2ejax.execution.place import working
from l2ejax.search.quantiles import reaching, weighted_quantile
from l2ejax.solvers.eigen import eigh
from l2ejax.solvers.loop import carried
from l2ejax.solvers.status import Status, first_of

rng = np.random.default_rng
LINE = l2.Regression(l2.Normal())


@pytest.mark.parametrize("most", [1, 3])
def test_a_quantile_is_that_of_the_repeated_values(most):
    values = rng(0).standard_cauchy((60, 25)).round(1) * 10.0 ** rng(1).integers(-200, 200, (60, 1))
    values[:, :3] = -np.inf, np.inf, 0.0
    counts = rng(2).integers(most + 1, size=values.shape)
    rank = rng(3).integers(counts.sum(1))
    expected = [np.sort(v.repeat(c))[r] for v, c, r in zip(values, counts, rank, strict=True)]
    with jax.enable_x64(True):
        for function in (weighted_quantile, jax.jit(weighted_quantile)):
            assert_array_equal(function(values, 1.0 * counts, rank + 1.0), expected)


def test_running_weights_are_searched_line_by_line():
    weight = np.r_[rng(0).integers(4, size=(5, 9)), np.arange(9) < [[6], [9]]] * 1.0
    through = weight.cumsum(1)
    wanted = np.c_[through[:, -1:] * rng(1).uniform(0.01, 1, (7, 4)), through[:, 4:]]
    expected = [np.searchsorted(*pair) for pair in zip(through, wanted, strict=True)]
    assert_array_equal(reaching(through, wanted), expected)


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_work_for_some_members_leaves_the_others(share):
    wanted, values = rng(0).random(21) < share, rng(1).random((21, 2))
    found = some(wanted, lambda part: part + 1, values, -values)
    assert_array_equal(found, np.where(wanted[:, None], values + 1, -values))


@pytest.mark.parametrize("order", [2, 3, 6, 7, 14])
def test_rotations_find_the_eigenvalues(order):
    roots = rng(order).normal(size=(8, 5, order, order))
    matrices = roots @ (rng(0).integers(-1, 2, (8, 5, order, 1)) * roots.mT)  # some are singular
    matrices[0, 0], matrices[0, 1] = np.eye(order), 0
    with jax.enable_x64(True):
        values, vectors = map(np.asarray, jax.jit(jax.vmap(jax.vmap(eigh)))(matrices))
    assert_allclose(np.sort(values), np.linalg.eigvalsh(matrices), atol=1e-12)
    assert_allclose(vectors * values[..., None, :] @ vectors.mT, matrices, atol=1e-6)
    assert_allclose(vectors @ vectors.mT - np.eye(order), 0, atol=1e-13)


class Count(NamedTuple):
    value: Any
    status: Any


def count_up(_, stride, offset, goal, state):
    value = state.value + stride + offset[:, None]
    return Count(value, first_of((value >= goal, Status.CONVERGED)))


@pytest.mark.parametrize(("members", "batch_rows"), [(1, 0), (700, 0), (700, 10**6)])
def test_each_start_takes_its_own_steps_whatever_its_neighbours_do(members, batch_rows):
    offset = rng(0).integers(3, size=members) * 1.0
    goal, most = rng(1).geometric(0.1, (members, 9)) * 1.0, rng(2).integers(12, size=(members, 9))
    with working(), stages.batch_of(batch_rows):
        begun = Count(0 * goal, 0 * goal)
        ended = carried(count_up, (None, 1.0, offset, goal), begun, most, rows=32)
    stride = 1 + offset[:, None]
    needed = np.ceil(goal / stride)
    assert_array_equal(ended.value, stride * np.minimum(needed, most))
    assert_array_equal(ended.status == Status.CONVERGED, needed <= most)


def lines(count=12, rows=45):
    """Clean, or with outliers in y, or in x too; or with good rows far out in x."""
    X, kind = rng(0).normal(size=(count, rows, 2)), np.arange(count) % 4
    X[kind >= 2, :4, 0] += 15
    y = 1 + X @ [0.1, -0.2] + rng(1).normal(size=(count, rows))
    y[(kind == 1) | (kind == 2), :4] += 40
    return y, X


def logistic(p, y):
    z = (y - p["loc"]) / p["scale"]
    return -z - 2 * jnp.logaddexp(0, -z) - jnp.log(p["scale"])


Y, X = lines()
OWN = l2.Density(logistic, {"loc": constraints.real, "scale": constraints.positive})
HILL = CURVES["Hill"]
PLAIN = {"criterion": l2.DPD(0.3)}
CASES = {
    "the default": (LINE, (Y, X), {}),
    "counts": (l2.Regression(l2.Poisson()), (abs(Y).round(), X / 8), PLAIN),
    "a trimmed fit to tied rows": (LINE, (Y.round(), X.round()), {"criterion": l2.Trimmed()}),
    "a kink": (l2.Laplace(), (Y,), PLAIN),
    "a density": (OWN, (Y,), PLAIN | {"start": {"loc": 1.0}}),
    "a curve": (
        HILL.model,
        (HILL.sample(rng(0), 24, 0.1)[0], np.tile(HILL.x[:, None], (24, 1, 1))),
        {},
    ),
    "a mixture": (
        l2.Mixture(l2.Normal(), 2),
        (Y + 9 * (np.arange(45) % 2),),
        PLAIN | {"sample_weight": 1 + (np.arange(45) % 3 == 0)},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_large_batch_gives_the_fits_of_a_small_one(monkeypatch, case):
    model, data, options = CASES[case]
    launched, program = [], stages._compiled
    monkeypatch.setattr(stages, "_compiled", lambda *a: launched.append(a[0]) or program(*a))
    direct = l2.fit_many(model, *data, **options)
    assert not launched and direct.converged.mean() > 0.7

    monkeypatch.setattr(stages, "_LARGE_BATCH", 1)
    monkeypatch.setattr(stages, "_DIRECT_CELLS", 2**10)
    compiled = l2.fit_many(model, *data, **options)
    wanted = "_from_subsets" if "trimmed" in case else "_leg"
    assert wanted in {stage.__name__ for stage in launched}
    assert compiled.messages == direct.messages
    tolerance = 1e-7 if model.smooth else 1e-3
    for field in ("natural", "stderr", "dof", "objective"):
        found, expected = (getattr(each.outcomes, field) for each in (compiled, direct))
        assert_allclose(found, expected, tolerance, tolerance)
    assert_allclose(compiled.weights, direct.weights, atol=100 * tolerance)


def test_a_trimmed_batch_does_not_compile_for_each_size_of_sample(monkeypatch):
    shapes, program = set(), stages._compiled

    def spy(stage, static, *arrays):
        shapes.add((stage, tuple(map(np.shape, jax.tree.leaves(arrays)))))
        return program(stage, static, *arrays)

    monkeypatch.setattr(stages, "_compiled", spy)
    monkeypatch.setattr(stages, "_LARGE_BATCH", 1)
    ys = [rng(seed).normal(size=40 + seed // 2) for seed in range(16)]
    assert l2.fit_many(l2.Normal(), ys, criterion=l2.Trimmed()).converged.all()
    assert 0 < len(shapes) < 4
