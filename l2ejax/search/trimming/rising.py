"""The step for weights that rise with rank, where a weighted fit need not lower the objective.

The kept rows are held, and the objective is minimised over them with their ranks free to change.
For a least quantile that is a minimax fit. It has kinks, so BFGS does it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.criteria.derivatives import evaluate
from l2ejax.criteria.objective import Objective, Setting
from l2ejax.criteria.trimmed import Ranks
from l2ejax.execution.fusing import xp
from l2ejax.inputs.rows import Rows, bucket
from l2ejax.models.space import Space
from l2ejax.search.descent import as_evaluation, gradient_scale
from l2ejax.search.guards.spurious import is_spurious
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.search.tiles import tiled
from l2ejax.solvers import bfgs
from l2ejax.solvers.loop import iterated

_EVALUATIONS = 15
"""For each parameter, in a rough descent."""
_SCALED_ROWS = 64


def lowered(
    problem: Problem,
    samples: Samples,
    ranks: Ranks,
    theta: np.ndarray,
    kept: np.ndarray,
    effort: int,
) -> np.ndarray:
    """Each lane's θ, moved to lower the objective over its `kept` rows."""
    space, length = problem.space, kept.shape[-1]
    size = max(bucket(len(ranks.mass)), length)
    curve = [np.pad(each, (0, size - len(each)), "edge") for each in (ranks.position, ranks.mass)]
    shared = problem.fixed, effort * _EVALUATIONS * space.size, curve
    work = length * space.size
    width = 16 if work < 2**11 else 4 if work < 2**16 else 1
    static = space, ranks.last
    moved = tiled(_lower, static, shared, samples.rows, (theta, kept), rows=length, width=width)
    return xp.where(is_spurious(problem, samples, moved)[..., None], theta, moved)


def _lower(static: tuple[Space, bool], shared: Any, rows: Rows, lanes: Any) -> Array:
    space, last = static
    fixed, evaluations, curve = shared
    objective, setting = Objective(space, integral=False), Setting(fixed, jnp.zeros(()), 0.0)

    def weighed(theta: Array, kept: Array) -> Rows:
        loss = -space.log_densities(theta, fixed, rows)
        loss = jnp.where(kept > 0, jnp.where(jnp.isnan(loss), jnp.inf, loss), -jnp.inf)
        if last:
            return rows.take(jnp.argmax(loss)[None])._replace(weight=jnp.ones(1))
        order = jnp.argsort(loss)
        mass = jnp.interp(jnp.cumsum(kept[order]) / kept.sum(), *curve)
        return rows._replace(weight=kept.at[order].set(jnp.diff(mass, prepend=0.0)))

    def one(theta: Array, kept: Array) -> Array:
        def advance(state: Any) -> Any:
            sums = evaluate(objective, state.trial, weighed(state.trial, kept), setting, 1)
            return bfgs.step(state, as_evaluation(sums), jnp.array(-jnp.inf))

        spaced = (np.arange(_SCALED_ROWS) + 0.5) / _SCALED_ROWS * kept.sum()
        some = rows.take(jnp.searchsorted(jnp.cumsum(kept), spaced, method="compare_all"))
        level = space.log_densities(theta, fixed, some).max()
        scale = gradient_scale(objective, theta, some, setting._replace(level=level))
        return iterated(advance, bfgs.init(theta, 0.3 * scale), evaluations).point

    return jax.vmap(one)(*lanes)
