"""A search that is traced into one program gives what it gives step by step in NumPy."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import constraints

import l2ejax as l2
from l2ejax.execution.fusing import fusing, some
from l2ejax.fitting import members, steps
from l2ejax.search import fused, tiles
from l2ejax.search.default import gaps
from l2ejax.search.quantiles import reaching, weighted_quantile
from l2ejax.solvers.eigen import eigh

rng = np.random.default_rng
LINE = l2.Regression(l2.Normal())


def both_ways(function, *arrays):
    def traced(*arrays):
        with fusing():
            return function(*arrays)

    with jax.enable_x64(True):
        return function(*arrays), jax.tree.map(np.asarray, jax.jit(traced)(*arrays))


@pytest.mark.parametrize("most", [1, 3])
def test_a_quantile_is_that_of_the_repeated_values(most):
    values = rng(0).standard_cauchy((60, 25)).round(1) * 10.0 ** rng(1).integers(-200, 200, (60, 1))
    values[:, :3] = -np.inf, np.inf, 0.0
    counts = rng(2).integers(most + 1, size=values.shape)
    rank = rng(3).integers(counts.sum(1))
    expected = [np.sort(v.repeat(c))[r] for v, c, r in zip(values, counts, rank, strict=True)]
    for found in both_ways(weighted_quantile, values, 1.0 * counts, rank + 1.0):
        assert_array_equal(found, expected)


def test_running_weights_are_searched_line_by_line():
    weight = np.r_[rng(0).integers(4, size=(5, 9)), np.arange(9) < [[6], [9]]] * 1.0
    through = weight.cumsum(1)
    wanted = np.c_[through[:, -1:] * rng(1).uniform(0.01, 1, (7, 4)), through[:, 4:]]
    expected = [np.searchsorted(*pair) for pair in zip(through, wanted, strict=True)]
    for found in both_ways(reaching, through, wanted):
        assert_array_equal(found, expected)


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_work_for_some_members_leaves_the_others(share):
    wanted, values = rng(0).random(21) < share, rng(1).random((21, 2))
    for found in both_ways(lambda w, v: some(w, lambda v: v + 1, v, -v), wanted, values):
        assert_array_equal(found, np.where(wanted[:, None], values + 1, -values))


def test_gaps_are_the_same():
    distance = abs(rng(0).standard_t(3, (64, 40))) + 30 * (rng(1).random((64, 40)) < 0.04)
    weight = 1.0 * rng(2).integers(
        np.arange(64)[:, None] % 2, 2 + np.arange(64)[:, None] % 3, (64, 40)
    )

    def edges(distance, weight):
        return gaps.edges(distance, weight, gaps.Groups(True, True), stragglers=0.1)

    plain, traced = both_ways(edges, distance, weight)
    assert 0.2 < np.isfinite(plain.loose).mean() < 0.9 and np.isfinite(plain.cluster).any()
    assert_allclose(traced, plain)


@pytest.mark.parametrize("order", [2, 3, 6, 7])
def test_rotations_find_the_eigenvalues(order):
    roots = rng(order).normal(size=(8, 5, order, order))
    matrices = roots @ (rng(0).integers(-1, 2, (8, 5, order, 1)) * roots.mT)  # some are singular
    matrices[0, 0], matrices[0, 1] = np.eye(order), 0
    with jax.enable_x64(True):
        values, vectors = map(np.asarray, jax.jit(jax.vmap(jax.vmap(eigh)))(matrices))
    assert_allclose(np.sort(values), np.linalg.eigvalsh(matrices), atol=1e-12)
    assert_allclose(vectors * values[..., None, :] @ vectors.mT, matrices, atol=1e-6)
    assert_allclose(vectors @ vectors.mT - np.eye(order), 0, atol=1e-13)


@pytest.fixture
def launches(monkeypatch):
    """The kernel of each program that is launched."""
    seen = []
    for name in ("_one", "_many"):

        def spy(kernel, *args, program=getattr(tiles, name)):  # noqa: B008
            seen.append(kernel)
            return program(kernel, *args)

        monkeypatch.setattr(tiles, name, spy)
    return seen


def lines(count=12, rows=45):
    """Clean, or with outliers in y, or in x too; or with good rows far out in x."""
    X, kind = rng(0).normal(size=(count, rows, 2)), np.arange(count) % 4
    X[kind >= 2, :4, 0] += 15
    y = 1 + X @ [0.1, -0.2] + rng(1).normal(size=(count, rows))
    y[(kind == 1) | (kind == 2), :4] += 40
    return y, X


def assert_fuses(monkeypatch, launches, model, *data, **options):
    """Returns the kernels that ran apart from the fused search, and the members that did."""
    plain = l2.fit_many(model, *data, **options)
    monkeypatch.setattr(steps, "_FUSED_MEMBERS", 1)
    again, together = [], members.Members._together
    spy = lambda self, own, *rest: again.extend(own) or together(self, own, *rest)  # noqa: E731
    monkeypatch.setattr(members.Members, "_together", spy)
    launches.clear()
    whole = l2.fit_many(model, *data, **options)
    apart = {kernel.__name__ for kernel in launches if kernel is not fused._search}
    assert fused._search in launches and plain.converged.mean() > 0.7
    assert whole.messages == plain.messages
    tolerance = 1e-7 if model.smooth else 1e-3
    for field in ("natural", "stderr", "dof", "objective"):
        found, expected = (getattr(each.outcomes, field) for each in (whole, plain))
        assert_allclose(found, expected, tolerance, tolerance)
    assert_allclose(np.hstack(whole.weights), np.hstack(plain.weights), atol=100 * tolerance)
    assert len(whole[2].minima) == len(plain[2].minima)
    assert_allclose(whole[2].objective, plain.objective[2], tolerance)
    return apart, again


@pytest.mark.slow
def test_the_default_is_one_program(monkeypatch, launches):
    assert assert_fuses(monkeypatch, launches, LINE, *lines()) == (set(), [])


@pytest.mark.slow
def test_rare_members_are_searched_again(monkeypatch, launches):
    ys = [rng(n).normal(size=33 + n) for n in range(12)]
    ys[0][:30], ys[1][5] = 1.0, np.nan
    assert assert_fuses(monkeypatch, launches, l2.Normal(), ys, criterion=l2.L2E())[1] == [0]


def test_devices_share_a_fused_search(monkeypatch, launches):
    ys = rng(0).normal(size=(11, 30))
    monkeypatch.setattr(steps, "_FUSED_MEMBERS", 1)
    fits = l2.fit_many(l2.Normal(), ys, criterion=l2.MLE(), restarts=1, devices=3)
    assert set(launches) == {fused._search}
    assert_allclose(fits.params["scale"], ys.std(1))


def test_a_search_that_cannot_fuse_takes_the_same_tight_padding(monkeypatch):
    ys = rng(0).normal(size=(2, 1001))
    plain = l2.fit_many(l2.Normal(), ys, criterion=l2.Hellinger())
    monkeypatch.setattr(steps, "_FUSED_MEMBERS", 1)
    tight = l2.fit_many(l2.Normal(), ys, criterion=l2.Hellinger())
    assert_allclose(tight.stderr["scale"], plain.stderr["scale"])


def _logistic(p, y):
    z = (y - p["loc"]) / p["scale"]
    return -z - 2 * jnp.logaddexp(0, -z) - jnp.log(p["scale"])


Y, X = lines()
OWN = l2.Density(_logistic, {"loc": constraints.real, "scale": constraints.positive})
CASES = {
    "trimmed": (LINE, (Y, X), {"criterion": l2.Trimmed()}),
    "counts": (l2.Regression(l2.Poisson()), (abs(Y).round(), X / 8), {}),
    "counts alone": (l2.NegativeBinomial(), (abs(Y**3).round(),), {}),
    "a pool": (l2.Normal(), (lines(4, 1100)[0],), {"criterion": l2.Adaptive(0.2)}),
    "a kink": (l2.Laplace(), (Y,), {"criterion": l2.DPD(0.3)}),
    "a density": (OWN, (Y,), {"criterion": l2.DPD(0.3), "start": {"loc": 1.0}}),
    "a mixture": (
        l2.Mixture(l2.Normal(), 2),
        (Y + 9 * (np.arange(45) % 2),),
        {"criterion": l2.DPD(0.3), "sample_weight": 1 + (np.arange(45) % 3 == 0)},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_other_searches_fuse(monkeypatch, launches, case):
    model, data, options = CASES[case]
    again = assert_fuses(monkeypatch, launches, model, *data, **options)[1]
    assert len(again) <= len(data[0]) / 4


class Launched(Exception):
    """Carries the arguments of a tile's program."""


@pytest.mark.slow
@pytest.mark.parametrize("gigabytes", [8, 80])
def test_a_fused_tile_fits_an_accelerators_memory(monkeypatch, gigabytes):
    card = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": gigabytes * 10**9})
    program = tiles._one

    def launch(*args):
        raise Launched(*args)

    for module in (tiles, fused, steps):
        monkeypatch.setattr(module, "current_device", lambda: card)
    monkeypatch.setattr(tiles, "_one", launch)
    monkeypatch.setattr(steps, "_FUSED_MEMBERS", 1)
    with pytest.raises(Launched) as launched:
        l2.fit_many(LINE, *lines(4, 100), criterion=l2.L2E())
    with jax.enable_x64(True):
        needs = program.lower(*launched.value.args).compile().memory_analysis()
    assert needs.temp_size_in_bytes + needs.argument_size_in_bytes < gigabytes * 10**9 / 4
    assert len(launched.value.args[-1][0]) >= 256
