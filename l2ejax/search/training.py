"""Carry one start over minibatches of the whole source, with the user's optimiser."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.compiling import program
from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.evaluation import evaluate
from l2ejax.execution.arrays import taken
from l2ejax.inputs.rows import Rows, bucket
from l2ejax.search.candidates import Candidates
from l2ejax.search.descent import descend, in_nats
from l2ejax.search.guards.diagnosis import failure
from l2ejax.search.passes import Descent, Refined
from l2ejax.search.solving import as_evaluation
from l2ejax.search.starts.drawing import starts
from l2ejax.search.starts.units import units_of
from l2ejax.solvers.minibatch import Progress
from l2ejax.solvers.newton import Evaluation
from l2ejax.solvers.status import Status
from l2ejax.sources.pages import width

_POOL_NUMBERS = 2**23
"""Batches come from a pool of random rows of this size, which is drawn afresh once it is spent."""
_WORST = 3.0
"""In nats above the start. A batch with a wild row must not look infinitely bad."""


def trained(descent: Descent) -> Refined:
    """Train from the user's start, or else from the best automatic one."""
    problem = descent.problem
    samples = descent.sample.take(None)
    alpha = float(descent.setting.alpha)
    own = replace(problem, restarts=0) if problem.start else problem
    theta = starts(own, samples, DPD(alpha, "ordinary")).theta
    found = descend(
        problem, descent.objective, samples, theta, alpha, ranked=samples.ordinary, iterations=0
    )
    if not np.isfinite(found.score).any():
        raise failure(problem, samples, found._replace(status=found.status + Status.INVALID), alpha)
    first = taken(found, (0, np.nanargmin(found.score)))
    last = descent(Refined(first._replace(theta=_optimised(descent, first))))
    assert last is not None
    return last


def _optimised(descent: Descent, first: Candidates) -> np.ndarray:
    problem = descent.problem
    objective = descent.objective
    source = descent.source
    sample = descent.sample
    solver, rng = problem.solver, np.random.default_rng(problem.seed)
    size = min(source.count, max(_POOL_NUMBERS // width(sample.rows), solver.batch_size))
    each = solver.steps if size == source.count else size // solver.batch_size
    units = units_of(problem, sample)
    state = solver.checked_start((first.theta - units.offset) / units.factor)
    fixed = descent.setting_of(first), first.value, units
    for done in range(0, solver.steps, each):
        pool = sample.origin.centred(source.sample(size, int(rng.integers(2**63))))
        counts = size, min(each, solver.steps - done), rng.integers(2**31)
        state = _train((objective, solver), state, pool.padded(bucket(size)), fixed, *counts)
    return units.factor * np.asarray(state.mean) + units.offset


@program(static_argnums=0)
def _train(
    static: Any, state: Progress, pool: Rows, fixed: Any, size: Array, steps: Array, seed: Array
) -> Progress:
    """The optimiser sees the θ of a standardised y."""
    (objective, solver), (setting, first, units) = static, fixed

    def relative(value: Array) -> Array:
        """A mean loss as a typical 1/f², like a mean squared error, over that at the start."""
        now, then = (in_nats(each, setting.alpha, setting.level) for each in (value, first))
        return jnp.exp(2 * jnp.minimum(now - then, _WORST))

    def advance(step: Array, state: Progress) -> Progress:
        key = jax.random.fold_in(jax.random.key(seed), step)
        batch = pool.take(jax.random.randint(key, (solver.batch_size,), 0, size))

        def evaluation(point: Array) -> Evaluation:
            theta = units.factor * point + units.offset
            found = as_evaluation(
                taken(evaluate(objective, theta[None, None], batch.take(None), setting, 1), (0, 0))
            )
            return found._replace(gradient=units.factor * found.gradient)

        return solver.step(state, evaluation, relative)

    return jax.lax.fori_loop(0, steps, advance, state)
