"""From where a search ended to the record of its answer."""

import math
from typing import Any

import numpy as np

from l2ejax.criteria.base import Criterion
from l2ejax.criteria.objective import Objective, Setting, equation_nine
from l2ejax.execution.arrays import taken
from l2ejax.search.descent import Lanes
from l2ejax.search.given import natural_values
from l2ejax.search.guards.exact import ExactFit, flattened
from l2ejax.search.minima import SOUND_SHARE, drift
from l2ejax.search.passes import Candidate
from l2ejax.search.problem import HESSIAN_LIMIT, Answer, Minimum, Problem
from l2ejax.search.samples import Samples
from l2ejax.solvers.status import Status
from l2ejax.sources.source import Source

_CLOSE = 2.0
"""A rival scores within about two standard errors of the best: this many nats over √n."""


def candidates(problem: Problem, minima: Lanes, setting: Setting, rows: Any) -> list[Candidate]:
    """One member's lanes that have hits, which are minima on so many rows."""
    running = drift(problem, minima.status, minima.step)[0]
    return [
        Candidate(
            lane.theta,
            setting._replace(level=lane.level),
            float(lane.value),
            float(lane.score),
            float(lane.handicap * rows),
            float(lane.share),
            int(lane.hits),
            int(rows),
            running[at],
            checked=bool(lane.status == Status.CONVERGED or running[at].any()),
        )
        for at in np.flatnonzero(minima.hits[0])
        for lane in [taken(minima, (0, at))]
    ]


def minimum(problem: Problem, found: Candidate, best: Candidate, origin: Any) -> Minimum:
    space, natural = problem.space, natural_values(problem, origin, found.theta + 1e3 * found.drift)
    value = float(equation_nine(found.value, found.setting.alpha, found.setting.base))
    close = found.score - best.score < _CLOSE / math.sqrt(found.rows)
    sound = bool(found.share > SOUND_SHARE and close)
    return Minimum(space.unflatten(natural), value, found.hits, found.rows, sound)


def solution_of(
    problem: Problem,
    objective: Objective,
    criterion: Criterion,
    samples: Samples,
    found: list[Candidate],
    starts: int,
) -> Answer:
    best, origin = found[0], samples.take(0).origin
    obstacle = ""
    if problem.limited and (best.sums is None or best.sums.hessian is None):
        obstacle = "as the Hessian is not positive definite, which is usual in a network"
        if problem.space.size > HESSIAN_LIMIT:
            obstacle = f"as they need a Hessian, which is formed up to {HESSIAN_LIMIT:,} parameters"
    return Answer(
        criterion,
        objective,
        best.setting,
        best.theta,
        origin,
        tuple(minimum(problem, each, best, origin) for each in found),
        starts,
        "boundary" if best.drift.any() else "converged" if best.checked else "stopped",
        best.drift,
        problem.smooth,
        best.sums,
        obstacle=obstacle,
    )


def exact_solution(
    problem: Problem,
    criterion: Criterion,
    source: Source,
    samples: Samples,
    exact: ExactFit,
    starts: int,
) -> Answer:
    space, origin = problem.space, samples.take(0).origin
    params = space.unflatten(natural_values(problem, origin, exact.theta))
    spread = str(space.model.spread)
    where, what = "lie exactly on the fitted plane", "0"
    if space.layout.event:
        params[spread] = flattened(params[spread], exact.slack)
        where, what = "lie exactly on a hyperplane", "singular"
    else:
        params[spread] = 0 * np.zeros_like(params[spread])[()]
        if space.layout.columns is None:
            where = f"equal {np.median(samples.rows.y[0, : samples.count[0]]) + origin.y:.15g}"
    count = f"{exact.rows:g} of the {source.total:g} rows"
    note = f"Exact fit: {count} {where}, so `{spread}` is {what}."
    return Answer(
        criterion,
        Objective(space),
        Setting(problem.fixed, np.float64(criterion.power), np.float64(0)),
        exact.theta,
        origin,
        (Minimum(params, -math.inf, 1, source.count),),
        starts,
        "exact_fit",
        notes=(note,),
        slack=exact.slack,
    )
