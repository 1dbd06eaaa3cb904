"""The step for weights that rise with rank, where a weighted fit need not lower the objective.

The kept rows are held, and the objective is minimised over them with their ranks free to change.
For a least quantile that is a minimax fit. It has kinks, so BFGS does it.
"""

from functools import partial
from typing import Any

import numpy as np

from l2ejax.criteria.evaluation import row_derivatives
from l2ejax.criteria.objective import Objective, Setting
from l2ejax.criteria.trimmed import Ranks
from l2ejax.execution.stages import in_numpy
from l2ejax.inputs.rows import Rows
from l2ejax.search.guards.spurious import is_spurious
from l2ejax.search.metric import Metric
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.solvers import bfgs
from l2ejax.solvers.loop import carried
from l2ejax.solvers.newton import Evaluation

_EVALUATIONS = 15
"""For each parameter, in a rough descent."""


def lowered(
    problem: Problem,
    samples: Samples,
    ranks: Ranks,
    theta: np.ndarray,
    kept: np.ndarray,
    effort: int,
) -> np.ndarray:
    """Each candidate's θ, moved to lower the objective over its `kept` rows."""
    space, fixed = problem.space, problem.fixed
    objective, setting = Objective.likelihood(space), Setting(fixed, 0.0, 0.0)

    def turn(_: None, __: None, rows: Rows, kept: np.ndarray, state: Any) -> Any:
        terms = row_derivatives(objective, state.trial, rows, setting, 1)
        loss = np.where(terms.outside, np.inf, terms.loss)
        weight = ranks.shares(np.where(kept > 0, loss, -np.inf), kept)
        value = np.vecdot(weight, np.where(weight > 0, loss, 0))
        slopes = np.where(weight[..., None] > 0, terms.slopes, 0)
        gradient = (weight[..., None, :] @ slopes)[..., 0, :]
        return bfgs.step(state, Evaluation(value, np.ones_like(value), gradient, None))

    metric = Metric.of(space, theta, fixed, samples.rows, kept, samples.ordinary)
    state = bfgs.init(theta, partial(metric._replace(scale=0.3 * metric.scale).times, space, theta))
    most = effort * _EVALUATIONS * space.size
    arguments = None, None, samples.rows, kept
    moved = carried(turn, arguments, state, most, rows=kept.shape[-1], driver=in_numpy).point
    return np.where(is_spurious(problem, samples, moved)[..., None], theta, moved)
