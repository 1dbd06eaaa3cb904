"""From where a search ended to the record of its answer."""

import math

import numpy as np

from l2ejax.criteria.base import Criterion
from l2ejax.criteria.objective import Objective, Setting, Sums, equation_nine
from l2ejax.search.candidates import SOUND_SHARE, Candidates
from l2ejax.search.given import natural_values
from l2ejax.search.guards.exact import ExactFit, flattened
from l2ejax.search.members import Point
from l2ejax.search.problem import HESSIAN_LIMIT, Answer, Minimum, Problem
from l2ejax.search.samples import Samples
from l2ejax.sources.source import Source

_CLOSE = 2.0
"""A rival scores within about two standard errors of the best: this many nats over √n."""


def answer_at(
    problem: Problem, point: Point, criterion: Criterion, found: list[Candidates], starts: int
) -> Answer:
    """For one member, whose arrays have no member axis. The best minimum comes first."""
    best = found[0]

    def minimum(end: Candidates) -> Minimum:
        natural = natural_values(problem, point.origin, end.theta + 1e3 * end.drift)
        setting = point.setting._replace(level=end.level)
        value = float(equation_nine(end.value, setting.alpha, setting.base))
        close = end.score - best.score < _CLOSE / math.sqrt(end.rows)
        sound = bool(end.share > SOUND_SHARE and close)
        return Minimum(problem.space.unflatten(natural), value, int(end.hits), int(end.rows), sound)

    status = "boundary" if best.drift.any() else "converged" if best.checked else "stopped"
    where = point.objective, point.setting, point.theta, point.origin
    return Answer(
        criterion, *where, tuple(map(minimum, found)), starts, status, best.drift, problem.smooth
    )


def obstacle(problem: Problem, means: Sums | None) -> str:
    """Why a minimum with these means has no standard errors, if it has none."""
    if problem.limited and (means is None or means.hessian is None):
        if problem.space.size > HESSIAN_LIMIT:
            return f"as they need a Hessian, which is formed up to {HESSIAN_LIMIT:,} parameters"
        return "as the Hessian is not positive definite, which is usual in a network"
    return "" if problem.smooth or means else "as Wald errors do not exist here: use `bootstrap`"


def exact_answer(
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
