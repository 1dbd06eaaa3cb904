"""No program holds a batch of factorisations that jaxlib would split, and so could hang on."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import l2ejax as l2
from benchmarks import data
from l2ejax.execution import kernels, stages
from l2ejax.execution.place import working
from l2ejax.execution.stalls import may_stall, unsplit
from l2ejax.inputs.rows import Rows
from l2ejax.sources import pages

ROOTS = np.random.default_rng(0).normal(size=(3, 301, 9, 12))
MATRICES = ROOTS @ ROOTS.mT
ALGEBRA = {
    "cholesky": lambda xp, a: xp.linalg.cholesky(a),
    "solve": lambda xp, a: xp.linalg.solve(a, ROOTS),
    "eigenvalues": lambda xp, a: xp.linalg.eigvalsh(a),
    "singular values": lambda xp, a: xp.linalg.svdvals(a),
    "qr": lambda xp, a: abs(xp.linalg.qr(a)[1]),
    "determinant": lambda xp, a: xp.linalg.slogdet(a)[1],
}


@pytest.mark.parametrize("name", ALGEBRA)
def test_a_batch_in_parts_gives_numpys_values(name):
    def function(matrices):
        return ALGEBRA[name](jnp, matrices)

    with working():
        assert may_stall(jax.make_jaxpr(function)(MATRICES))
        assert not may_stall(jax.make_jaxpr(unsplit(function))(MATRICES))
        found = jax.jit(unsplit(function))(MATRICES)
    assert_allclose(found, ALGEBRA[name](np, MATRICES), atol=1e-9)


def test_a_batch_of_wide_regressions(monkeypatch):
    """The 500 subsets of a single member make such a batch."""
    program, arrays = stages._compiled, data.regressions(3, 64, 10)[0].values()

    def checked(*arguments):
        assert not may_stall(program.trace(*arguments).jaxpr)
        return program(*arguments)

    expected = l2.fit_many(l2.Regression(l2.Normal()), *arrays)
    monkeypatch.setattr(stages, "_LARGE_BATCH", 1)
    monkeypatch.setattr(stages, "_compiled", checked)
    fits = l2.fit_many(l2.Regression(l2.Normal()), *arrays)
    assert_allclose(fits.outcomes.natural, expected.outcomes.natural, atol=1e-7)


def _log_determinant(_, __, y):
    return jnp.linalg.slogdet(jnp.eye(16) + y)[1]


def _of_block(_, block):
    return jax.vmap(_log_determinant, (None, None, 0))(None, None, block.y)


def test_a_matrix_for_each_row(monkeypatch):
    y, traced = np.linspace(0, 1, 256), []

    def program(function):
        def lower(*arguments):
            traced.append(jax.make_jaxpr(function)(*arguments))
            assert not may_stall(traced[0])
            return jax.jit(function).lower(*arguments)

        return SimpleNamespace(lower=lower)

    monkeypatch.setattr(kernels, "program", program)
    with working():
        in_kernel = kernels.over_rows(_log_determinant, None, (), y[None], 1)[0]
        sweep = jax.jit(pages.sweep, static_argnums=(0, 1))
        arguments = pages.Task(_of_block, None, False), 128, Rows(y, {}, y), 2, ()
        assert traced and not may_stall(sweep.trace(*arguments).jaxpr)
        assert_allclose([in_kernel, sweep(*arguments)], [np.log1p(16 * y)] * 2, atol=1e-12)
