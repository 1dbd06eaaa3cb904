"""The procedure for a regression with absorbed or random effects."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from l2ejax.criteria.adaptive import Adaptive
from l2ejax.criteria.dpd import DPD, MLE
from l2ejax.criteria.objective import Objective, Setting
from l2ejax.errors import FitError, InputError
from l2ejax.estimators.divergence import DivergenceEstimator
from l2ejax.inference.grouped import grouped_errors, level_variances
from l2ejax.inputs.groups import WILD, Effects, Places, TermEffects, TermRows
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import PREDICTORS, Rows
from l2ejax.inputs.tables import listed
from l2ejax.models.base import Params
from l2ejax.models.composite.regression import Regression
from l2ejax.models.layers import mixture_of
from l2ejax.models.links import LINKS
from l2ejax.models.space import Origin, Space
from l2ejax.results.grouped import GroupedFit
from l2ejax.search.divergence import answer_of
from l2ejax.search.given import natural_values
from l2ejax.search.grouped import checks, procedure
from l2ejax.search.grouped.coordinates import Standardised
from l2ejax.search.grouped.family import Conditional
from l2ejax.search.grouped.procedure import Weighed
from l2ejax.search.grouped.scoring import Estimates, Scoring
from l2ejax.search.grouped.weights import Taper
from l2ejax.search.guards.evidence import Evidence
from l2ejax.search.members import Members
from l2ejax.search.problem import Answer, Minimum, Problem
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
    if not isinstance(model, Regression) or model.function or model.scale_columns is not None:
        return False
    unsuited = space.layout.event or space.layout.censored or space.fixed & {"coef", "intercept"}
    return not (unsuited or mixture_of(model))


def fit_grouped(
    problem: Problem, source: Source, criterion: DPD, given: Params, groups: list[TermRows]
) -> GroupedFit:
    """The `groups` are at the source's rows, and the problem has an offset for each."""
    rows, robust = source.sample(source.count, 0), criterion.alpha != 0
    objective = _bare(problem.space)
    level, phi = _pooled(problem, objective.space, rows, source.labels, robust)
    fixed = {name: value for name, value in rows.fixed.items() if name != "offset"}
    whole = Conditional(objective, problem.fixed, rows.y, fixed)
    ends = whole.ends(phi)
    telling, limits = checks.telling_rows(groups, ends)
    own = rows if telling.all() else rows.take(telling)
    family = replace(whole, y=own.y, known={name: own.known[name] for name in fixed})

    coordinates = Standardised.of(own, groups, telling, constant=bool(problem.space.intercept))
    scoring = Scoring(family, coordinates.x, coordinates.groupings, own.weight, restricted=robust)
    scoring = replace(scoring, restricted=robust or not scoring.random)
    checks.require_estimable(scoring, coordinates, source.labels.x or (), bool(len(phi)))
    if robust and ends[1].any() and family.linked and coordinates.absorbed:
        checks.require_enough_trials(scoring, phi)
        model: Any = problem.space.model
        scoring = replace(scoring, curvature=partial(_curvature, model.link_name))

    search = procedure.default if robust else procedure.likelihood
    with np.errstate(all="ignore"), checks.explaining(scoring, source.labels.align(ends.T, True)):
        found = search(scoring, _first_point(scoring, coordinates, own, level, phi))
        doubtful = ends.any() and (found.last.system.inverse.diagonal() > _DOUBTFUL).any()
        if doubtful and (error := Evidence(problem, source).separation()):
            raise error
        checks.require_finite(scoring, found, phi, coordinates, source.labels)
        ending = _Reporting(problem, scoring, coordinates, found, groups, telling, limits)
        return ending.fit(source, rows, given, Adaptive() if robust else criterion)


def _bare(space: Space) -> Objective:
    """The likelihood of the same family with no columns."""
    model: Any = space.model
    space = Space(replace(model, intercept=True), space.layout._replace(columns=0), space.fixed)
    return Objective(space, integral=False, stretched=Adaptive().objective(space).stretched)


def _pooled(
    problem: Problem, space: Space, rows: Rows, labels: Labels, robust: bool
) -> tuple[float, np.ndarray]:
    """An intercept and φ for the rows, without their groups or their columns."""
    problem = replace(problem, space=space, restarts=_POOLED_STARTS)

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
    return natural_values(problem, found.origin, found.theta)[0], found.theta[1:]


def _first_point(
    scoring: Scoring, coordinates: Standardised, rows: Rows, level: float, phi: np.ndarray
) -> Estimates:
    coef, groupings = np.zeros(scoring.x.shape[1]), scoring.groupings
    effects = [np.zeros((each.count, each.width)) for each in groupings]
    if coordinates.absorbed:
        effects[coordinates.absorbed[0]] += level
    elif coordinates.constant:
        coef[0] = level
    eta = rows.known["offset"] + level * bool(coordinates.absorbed or coordinates.constant)
    variance = _FIRST_VARIANCES[scoring.family.linked]
    if not scoring.family.linked:
        variance /= np.median(scoring.family.expected(eta, phi, Taper(), eta == eta).information)
    return Estimates(coef, effects, phi, [variance * np.eye(each.width) for each in groupings], eta)


def _curvature(link: str, eta: np.ndarray) -> np.ndarray:
    """μ″/μ′."""
    above, below = (LINKS[link].slope(eta + step) for step in (1e-4, -1e-4))
    return np.nan_to_num((above - below) / (above + below) / 1e-4)


@dataclass(frozen=True)
class _Reporting:
    """From where the search ended to a `Fit`, in the data's own units."""

    problem: Problem
    scoring: Scoring
    coordinates: Standardised
    found: Weighed
    groups: list[TermRows]
    telling: np.ndarray
    """Which of the source's rows were searched."""
    limits: list[np.ndarray]
    """For each of the `groups`, the sign of each level's effect if it is infinite, or 0."""

    def fit(self, source: Source, rows: Rows, given: Params, criterion: DPD) -> GroupedFit:
        problem, space, last = self.problem, self.problem.space, self.found.last
        theta = np.append(self.coordinates.to_natural @ last.point.coef, last.point.phi)
        drift = np.append(0 * last.point.coef, last.running)
        origin = Origin(np.float64(0), np.zeros(rows.x.shape[1]))
        jacobian = space.natural_jacobian(theta, problem.fixed, origin) * (drift == 0)
        jacobian[:, : len(last.point.coef)] @= self.coordinates.to_natural
        errors, moves = grouped_errors(self.scoring, self.found, jacobian)

        weights, effects = np.ones(source.count), self._effects(rows.weight)
        weights[self.telling] = self.found.weights
        likelihood = self._log_likelihood + effects.log_likelihood
        params = space.unflatten(natural_values(problem, origin, theta + 1e3 * drift))
        limited = drift.any() or any(each.singular for each in last.updates if each)
        solution = Answer(
            criterion,
            Objective(space),
            Setting(problem.fixed, np.float64(0), np.float64(0)),
            theta,
            origin,
            (Minimum(params, -likelihood / source.total, 1, source.count),),
            0,
            "stopped" if not self.found.converged else "boundary" if limited else "converged",
            drift,
            notes=self._notes(effects, weights),
            effects=effects,
        )
        places = [Places(each.codes, each.values) for each in self.groups]
        known = rows.known | {"offset": rows.known["offset"] + effects.of_rows(places)}
        source = MemorySource(rows._replace(known=known), source.layout, source.labels)
        every = np.zeros((source.count, moves.shape[1]))
        every[self.telling] = moves
        record = problem, solution, errors, source, source.labels, given
        return GroupedFit(*record, checksums={}, places=places, believed=weights, moves=every)

    @cached_property
    def _log_likelihood(self) -> float:
        """Of the rows that are believed, given the effects."""
        family, point = self.scoring.family, self.found.last.point
        natural = replace(family, objective=replace(family.objective, stretched=False))
        weight = self.scoring.frequency * self.found.weights
        return weight[weight > 0] @ natural.observed(point.eta, point.phi).log_f[weight > 0]

    def _effects(self, frequency: np.ndarray) -> Effects:
        coordinates, last = self.coordinates, self.found.last
        estimates, following = coordinates.natural(last.point, last.system.following)
        terms = []
        for number, groups in enumerate(self.groups):
            at = coordinates.order.index(number)
            grouping, back, update = (
                coordinates.groupings[at],
                coordinates.back[at],
                last.updates[at],
            )
            spread = partial(_spread, coordinates.present[at], len(groups.levels))
            own = grouping.totals(self.scoring.frequency * self.found.weights)
            own = np.minimum(2 * own / grouping.totals(self.scoring.frequency), 1)
            limit = self.limits[number][:, None]
            terms.append(
                TermEffects(
                    groups.name,
                    groups.levels,
                    groups.columns,
                    np.where(limit != 0, limit * np.inf, spread(estimates[at], np.nan)),
                    np.bincount(groups.codes, frequency, len(groups.levels)),
                    spread(own * self.found.level_weights[at], 1.0),
                    update and back @ update.reported @ back.T,
                    spread(back @ level_variances(self.found, at) @ back.T, 0.0),
                    spread(following[at], 0.0),
                )
            )
        absorbed = [(coordinates.groupings[at], at) for at in coordinates.absorbed]
        typical, moving = 0.0, np.zeros(len(last.point.coef))
        for grouping, at in absorbed:
            weight = grouping.totals(self.scoring.frequency)
            moving += np.average(following[at][:, 0], 0, weight)
        if absorbed:
            sums = sum(grouping.scattered(estimates[at]) for grouping, at in absorbed)
            typical = np.quantile(sums, 0.5, weights=self.scoring.frequency, method="inverted_cdf")
        size = sum(map(_parameters, self.groups)) + bool(absorbed)
        return Effects(
            tuple(terms), typical, moving, self.scoring.integrated(last, self.found.beliefs), size
        )

    def _notes(self, effects: Effects, weights: np.ndarray) -> tuple[str, ...]:
        notes = []
        if not self.found.converged:
            notes.append(f"The estimates still moved after {procedure.MOST_ROUNDS} steps.")
        if rejected := np.count_nonzero(weights < WILD):
            notes.append(
                f"{rejected:,} row(s) are far from what the others predict, and have little or no "
                "weight."
            )
        for number, term in enumerate(effects.terms):
            subject, update = f"level(s) of `{term.name}`", None
            if len(wild := term.levels[term.weight < WILD]):
                notes.append(
                    f"{len(wild):,} {subject} are wild, in their effects or in most of their rows: "
                    f"{listed(wild.tolist())}."
                )
            if count := np.count_nonzero(self.limits[number]):
                notes.append(
                    f"{count:,} {subject}, in {term.rows[self.limits[number] != 0].sum():,.10g} "
                    "rows, tell nothing: their counts are all 0, or all at the top of their range. "
                    "Their effects are infinite."
                )
            if term.covariance is None and (count := np.count_nonzero(term.rows == 1)):
                notes.append(f"{count:,} {subject} are singletons, whose one row tells nothing.")
            update = self.found.last.updates[self.coordinates.order.index(number)]
            if update and update.singular:
                what = "is 0" if len(term.columns) == 1 else "is 0, or a correlation is ±1"
                notes.append(f"A variance of the effects of `{term.name}` {what}.")
        return tuple(notes)


def _spread(present: np.ndarray, count: int, values: np.ndarray, fill: float) -> np.ndarray:
    """From the levels that were searched to all."""
    every = np.full((count, *values.shape[1:]), fill)
    every[present] = values
    return every


def _parameters(groups: TermRows) -> int:
    return len(groups.levels) - 1 if groups.covaries is None else np.triu(groups.covaries).sum()
