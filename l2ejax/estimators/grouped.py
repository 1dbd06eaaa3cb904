"""The procedure for a regression with absorbed or random effects."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from l2ejax.criteria.adaptive import Adaptive
from l2ejax.criteria.dpd import DPD, MLE
from l2ejax.criteria.objective import Objective
from l2ejax.errors import FitError, InputError
from l2ejax.estimators.divergence import DivergenceEstimator
from l2ejax.estimators.reporting import Reporting
from l2ejax.inputs.groups import Smooth, TermRows
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import PREDICTORS, Rows
from l2ejax.models.base import Params
from l2ejax.models.composite.regression import Regression
from l2ejax.models.layers import mixture_of
from l2ejax.models.links import LINKS
from l2ejax.models.space import Space
from l2ejax.results.grouped import GroupedFit
from l2ejax.search.divergence import answer_of
from l2ejax.search.given import natural_values
from l2ejax.search.grouped import checks, procedure
from l2ejax.search.grouped.coordinates import Standardised
from l2ejax.search.grouped.family import Conditional
from l2ejax.search.grouped.scoring import Estimates, Scoring
from l2ejax.search.grouped.shared import summed
from l2ejax.search.grouped.smoothing import first_precisions
from l2ejax.search.grouped.weights import Taper
from l2ejax.search.guards.evidence import Evidence
from l2ejax.search.members import Members
from l2ejax.search.problem import Answer, Problem
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.source import Source

_POOLED_ROWS, _POOLED_STARTS = 256, 4
_DOUBTFUL = 4.0
"""A standard coefficient of counts with more variance may be running off."""
_FIRST_VARIANCES = 10.0, 4.0
"""Of random effects at the start: over that of all the rows, or under a link."""


def can_group(space: Space) -> bool:
    """Whether this is a linear regression of an exact scalar y, with one free predictor."""
    model = space.model
    if not isinstance(model, Regression) or model.function or model.chosen:
        return False
    unsuited = space.layout.event or space.layout.censored or space.fixed & {"coef", "intercept"}
    return not (unsuited or mixture_of(model))


def fit_grouped(
    problem: Problem,
    source: Source,
    criterion: DPD,
    given: Params,
    groups: list[TermRows],
    smooths: list[Smooth],
) -> GroupedFit:
    """The `groups` are at the source's rows. With any, the problem has an offset for each row."""
    rows, robust = source.sample(source.count, 0), criterion.alpha != 0
    offset = np.broadcast_to(problem.fixed.get("offset", 0.0), source.count)
    rows, labels = rows._replace(known={"offset": offset} | rows.known), source.labels
    model: Any = problem.space.model
    level, pooled = _pooled(problem, rows, labels, robust)
    whole = _conditional(problem, rows, {name: np.ones((source.count, 1)) for name in model.driven})
    ends = whole.ends(pooled)
    telling, limits = checks.telling_rows(groups, ends)
    own = rows if telling.all() else rows.take(telling)

    coordinates = Standardised.of(model, own, groups, smooths, telling)
    family = _conditional(problem, own, {name: each.x for name, each in coordinates.others.items()})
    restricted = robust or all(each.covaries is None for each in groups)
    design = coordinates.linked.x, coordinates.groupings
    scoring = Scoring(family, *design, own.weight, restricted, coordinates.curves)
    names = [
        model.own_x(name, np.array(labels.x, object)) for name in (model.linked_name, *model.driven)
    ]
    checks.require_estimable(scoring, coordinates, names, bool(len(pooled)))

    with np.errstate(all="ignore"), checks.explaining(scoring, labels.align(ends.T, True)):
        first, information = _first_point(scoring, coordinates, own, level, pooled)
        if robust and ends[1].any() and family.linked and coordinates.absorbed:
            checks.require_enough_trials(scoring, first.phi)
            scoring = replace(scoring, curvature=partial(_curvature, model.link_name))
        found = (procedure.default if robust else procedure.likelihood)(scoring, first)
        loose = (found.last.system.inverse.diagonal() > _DOUBTFUL).any() or not found.converged
        doubtful = loose and ends.any() and not smooths
        if doubtful and (error := Evidence(problem, source).separation()):
            raise error
        checks.require_finite(scoring, found, information, coordinates, labels)
        report = Reporting(problem, scoring, coordinates, found, groups, smooths, telling, limits)
        return report.fit(source, rows, given, Adaptive() if robust else criterion)


def _conditional(problem: Problem, rows: Rows, designs: Params) -> Conditional:
    """The same family, in a regression whose X has one column for each other predictor."""
    model: Any = problem.space.model
    columns: dict[str, list[int]] = {name: [at] for at, name in enumerate(designs)}
    columns[model.linked_name] = []
    model = replace(model, intercept=True, columns=columns if designs else None)
    ones = {f"{name}_coef": np.ones(1) for name in designs}
    layout = problem.space.layout._replace(columns=len(designs))
    space = Space(model, layout, problem.space.fixed | {"offset", *ones})
    objective = Objective(space, integral=False, stretched=Adaptive().objective(space).stretched)
    known = {name: value for name, value in rows.fixed.items() if name != "offset"}
    return Conditional(objective, _without_offset(problem.fixed) | ones, rows.y, known, designs)


def _without_offset(fixed: Params) -> Params:
    return {name: value for name, value in fixed.items() if name != "offset"}


def _pooled(problem: Problem, rows: Rows, labels: Labels, robust: bool) -> tuple[float, np.ndarray]:
    """An intercept and φ for the rows, without their groups or their columns."""
    model: Any = problem.space.model
    bare = replace(model, intercept=True, columns=dict.fromkeys(model.driven, True))
    space = Space(bare, problem.space.layout._replace(columns=0), problem.space.fixed | {"offset"})
    fixed = _without_offset(problem.fixed)
    problem = replace(problem, space=space, fixed=fixed, restarts=_POOLED_STARTS, bases=())

    def answer(rows: Rows, labels: Labels, criterion: DPD) -> Answer:
        members = Members.of(problem, MemorySource(rows, space.layout, labels))
        estimator = DivergenceEstimator(problem, criterion)
        estimate: Any = estimator.finish(members, estimator.search(members))
        return answer_of(estimate, criterion)

    rows, found = rows._replace(known=rows.known | {PREDICTORS: rows.x[:, :0]}), None
    with suppress(FitError, InputError):
        sample = MemorySource(rows, space.layout, Labels()).miniature(_POOLED_ROWS, problem.seed)
        found = answer(sample, Labels(), Adaptive() if robust else MLE())
    if found is None or found.status == "exact_fit":  # events are rare, or most of y are tied
        found = answer(rows, replace(labels, x=()), MLE())
    if found.status == "exact_fit" and not model.discrete:
        raise FitError(checks.NO_NOISE)
    return natural_values(problem, found.origin, found.theta)[0], found.theta[1:]


def _first_point(
    scoring: Scoring, coordinates: Standardised, rows: Rows, level: float, pooled: np.ndarray
) -> tuple[Estimates, float]:
    """The pooled fit, and its typical W."""
    family, coef, groupings = scoring.family, np.zeros(scoring.x.shape[1]), scoring.groupings
    effects, constant = (
        [np.zeros((g.count, g.width)) for g in groupings],
        coordinates.linked.constant,
    )
    if coordinates.absorbed:
        effects[coordinates.absorbed[0]] += level
    elif constant:
        coef[0] = level
    eta = rows.known["offset"] + level * bool(coordinates.absorbed or constant)
    pairs = zip(pooled, family.features, strict=True)
    phi = np.concatenate([[], *(np.pad([each], (0, x.shape[1] - 1)) for each, x in pairs)])
    expected = family.expected(eta, phi, Taper(), eta == eta)
    typical = float(np.median(expected.information))
    variance = _FIRST_VARIANCES[family.linked] / (1 if family.linked else typical)
    covariances = [variance * np.eye(each.width) for each in groupings]

    supple = typical * rows.weight @ scoring.x**2
    stiff = summed(family, expected.shared * rows.weight).diagonal()
    precisions = [
        first_precisions(supple, scoring.curves[0], rows.weight.sum()),
        first_precisions(stiff, scoring.curves[1], 0),
    ]
    return Estimates(coef, effects, phi, covariances, eta, precisions), typical


def _curvature(link: str, eta: np.ndarray) -> np.ndarray:
    """μ″/μ′."""
    above, below = (LINKS[link].slope(eta + step) for step in (1e-4, -1e-4))
    return np.nan_to_num((above - below) / (above + below) / 1e-4)
