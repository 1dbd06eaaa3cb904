"""From where a grouped search ended to a `Fit`, in the data's own units."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.linalg import block_diag

from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.objective import Objective, Setting
from l2ejax.inference.grouped import grouped_errors, level_variances
from l2ejax.inputs.groups import WILD, Effects, Places, Smooth, TermEffects, TermRows
from l2ejax.inputs.rows import Rows
from l2ejax.inputs.tables import listed
from l2ejax.models.base import Params
from l2ejax.models.space import Origin
from l2ejax.results.grouped import GroupedFit
from l2ejax.search.given import natural_values
from l2ejax.search.grouped import procedure
from l2ejax.search.grouped.coordinates import Standardised
from l2ejax.search.grouped.procedure import Weighed
from l2ejax.search.grouped.scoring import Scoring
from l2ejax.search.problem import Answer, Minimum, Problem
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.source import Source


@dataclass(frozen=True)
class Reporting:
    """All that the search was given, and what it found."""

    problem: Problem
    scoring: Scoring
    coordinates: Standardised
    found: Weighed
    groups: list[TermRows]
    smooths: list[Smooth]
    telling: np.ndarray
    """Which of the source's rows were searched."""
    limits: list[np.ndarray]
    """For each of the `groups`, the sign of each level's effect if it is infinite, or 0."""

    def fit(self, source: Source, rows: Rows, given: Params, criterion: DPD) -> GroupedFit:
        problem, space, last = self.problem, self.problem.space, self.found.last
        blocks = [
            each.to_natural for each in (self.coordinates.linked, *self.coordinates.others.values())
        ]
        back = block_diag(*blocks, np.eye(space.size - sum(map(len, blocks))))
        theta = back @ np.append(last.point.coef, last.point.phi)
        drift = np.append(0 * last.point.coef, last.running)
        origin = Origin(np.float64(0), np.zeros(rows.x.shape[1]))
        jacobian = space.natural_jacobian(theta, problem.fixed, origin) * (drift == 0)
        errors, moves, spent = grouped_errors(self.scoring, self.found, jacobian @ back)
        smooths = tuple(
            each._replace(freedom=spent[space.slots[each.parameter].theta][each.columns].sum())
            for each in self.smooths
        )

        weights, effects = (
            np.ones(source.count),
            self._effects(rows.weight) if self.groups else None,
        )
        weights[self.telling] = self.found.weights
        likelihood = self._log_likelihood + (effects.log_likelihood if effects else 0)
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
            smooths=smooths,
        )
        places = [Places(each.codes, each.values) for each in self.groups]
        if effects:
            known = rows.known | {"offset": rows.known["offset"] + effects.of_rows(places)}
            source = MemorySource(rows._replace(known=known), source.layout, source.labels)
        every = np.zeros((source.count, moves.shape[1]))
        every[self.telling] = moves
        record = problem, solution, errors, source, source.labels, given
        return GroupedFit(*record, places=places, believed=weights, moves=every)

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

    def _notes(self, effects: Effects | None, weights: np.ndarray) -> tuple[str, ...]:
        notes = []
        if not self.found.converged:
            notes.append(f"The estimates still moved after {procedure.MOST_ROUNDS} steps.")
        if rejected := np.count_nonzero(weights < WILD):
            notes.append(
                f"{rejected:,} row(s) are far from what the others predict, and have little or no "
                "weight."
            )
        for number, term in enumerate(effects.terms if effects else ()):
            subject = f"level(s) of `{term.name}`"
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
