"""The procedure for any divergence with a penalty."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpyro.distributions import constraints

from l2ejax.criteria.adaptive import Adaptive
from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.objective import equation_nine
from l2ejax.criteria.penalties import Penalty
from l2ejax.errors import InputError
from l2ejax.execution.place import working
from l2ejax.execution.progress import progress
from l2ejax.inference.covariance import Errors
from l2ejax.inference.shrinkage import ridge_errors
from l2ejax.inputs.rows import PREDICTORS
from l2ejax.models.base import Params
from l2ejax.models.quick_fits import has_exact_start
from l2ejax.models.space import Origin, Space
from l2ejax.results.many import Outcomes
from l2ejax.results.penalised import PenalisedFit, StrengthPath
from l2ejax.search.penalised.columns import ScaledColumns
from l2ejax.search.penalised.dealing import dealt
from l2ejax.search.penalised.descent import PenalisedDescent, Standing
from l2ejax.search.penalised.finish import MOST_STEPS, finished
from l2ejax.search.penalised.folds import Stand
from l2ejax.search.penalised.remainder import Remainder
from l2ejax.search.penalised.trust import Trial, Trusted
from l2ejax.search.problem import Answer, Minimum, Problem, Shrinkage
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.source import Source

_SPARE_ROWS = 4
"""Beyond those that the unpenalised parameters need: to hold some out, and to reject some."""
_FOLD_TOLERANCE = 1e-12
"""For the folds that give the other parameters, so that a stated strength repeats a chosen one."""
_SELECTED = "as the penalty has selected the columns"


def fit_penalised(problem: Problem, source: Source, criterion: Any, given: Params) -> PenalisedFit:
    fitting = _Fitting.of(problem, source, criterion, given)
    if fitting.penalty.strength is not None:
        return fitting.at(fitting.penalty.strength)
    best = fitting.trusted.walk.best
    return fitting.fit(fitting.reach(best, best.strength))


def strength_path(
    problem: Problem, source: Source, criterion: Any, given: Params, strengths: np.ndarray | None
) -> StrengthPath:
    """The fit at each of `strengths`, or at each that cross-validation tries."""
    fitting = _Fitting.of(problem, source, criterion, given)
    folds = fitting.trusted.folds
    values = fitting.trusted.walk.strengths if strengths is None else strengths
    outcomes = Outcomes.blank(problem.space, len(values))
    stand, order, rises = folds.top, np.argsort(-values), []
    with progress(len(values)) as advance:
        for at in order.tolist():
            last, stand = stand, fitting.reach(stand, float(values[at]))
            rises.append(folds.excess(stand, last)[0])
            outcomes.attempt(at, partial(fitting.fit, stand))
            advance(1)
    # Added up from the lowest strength, since the first changes may dwarf the rest.
    scores = np.cumsum([0, *rises[:0:-1]])[::-1][np.argsort(order)]
    chosen = scores[values == fitting.trusted.walk.best.strength] if strengths is None else scores
    scores -= chosen.min()
    shared = {name: value for name, value in given.items() if name in problem.fixed}
    member = partial(_member, fitting, values)  # kept, each ridge would hold p × p numbers
    record = values, problem.space, source.labels, outcomes, member, shared
    return StrengthPath(*record, over="strength", jumps=np.empty(0), scores=scores)


def _member(fitting: "_Fitting", strengths: np.ndarray, position: int) -> PenalisedFit:
    with working():
        return fitting.at(float(strengths[position]))


def _fewest_rows(space: Space) -> int:
    others = space.size - math.prod(space.slots["coef"].parameter.shape)
    return math.ceil(others / space.dimension) + _SPARE_ROWS


@dataclass(frozen=True)
class _Fitting:
    """A problem whose rows have been judged, ready to be fitted at any strength."""

    problem: Problem
    source: Source
    criterion: DPD
    given: Params
    penalty: Penalty
    trusted: Trusted

    @classmethod
    def of(cls, problem: Problem, source: Source, criterion: DPD, given: Params) -> "_Fitting":
        assert problem.penalty is not None
        if not isinstance(source, MemorySource):
            raise InputError(
                "A penalised fit needs its rows in the memory of one process, so it takes no "
                "`Chunks`. Pass arrays or a frame, of a sample if need be."
            )
        rows, space = source.sample(source.count, 0), problem.space
        if min(source.count, source.total) < (fewest := _fewest_rows(space)):
            raise InputError(
                f"`y` has {source.count} usable row(s), whose frequencies add up to "
                f"{source.total:g}. With a penalty, this model needs at least {fewest}."
            )
        columns = ScaledColumns.of(rows.known[PREDICTORS].T, rows.weight)
        remoteness = np.zeros(source.count)
        if robust := criterion.alpha != 0:
            remoteness = columns.remoteness(rows.weight, problem.bases, problem.seed)
        row, weight, fold, sampled = dealt(rows, columns, problem.seed)
        if len(row) > source.count:
            rows, columns = rows.take(row)._replace(weight=weight), columns.take(row)
        remainder = Remainder.of(problem, rows, source.labels)
        trial = Trial(remainder, columns, fold, problem.penalty, remoteness[row])
        exact = has_exact_start(space.model, space.fixed) and not space.layout.event
        trusted = trial.screened(sampled) if robust else trial.everyone(criterion, exact=exact)
        return cls(problem, source, criterion, given, problem.penalty, trusted)

    def reach(self, stand: Stand, strength: float) -> Stand:
        return self.trusted.folds.reach(stand, strength, _FOLD_TOLERANCE)

    def at(self, strength: float) -> PenalisedFit:
        return self.fit(self.reach(self.trusted.folds.top, strength))

    def fit(self, stand: Stand) -> PenalisedFit:
        """Fit the other parameters to the held-out rows, and then the coefficients to all."""
        folds, strength, space = self.trusted.folds, stand.strength, self.problem.space
        design, criterion = folds.design, self.criterion
        used = folds.kept | (not criterion.adapts)  # a stated α weighs every row
        if criterion.alpha is None:
            criterion = Adaptive(self.trusted.alpha, criterion.ranking)
        losses = folds.losses.remainder.fitted(folds.predictor(stand), used, criterion)
        descent, point, converged = finished(folds, stand, losses, used)

        freedom = descent.freedom(point, strength)
        errors = Errors.unavailable(space, _SELECTED)
        if not self.penalty.absolute:
            errors = ridge_errors(space, descent, point, strength, freedom)
        tried = len(stand.point.coef) if self.penalty.strength is None else 0
        scale = np.where(self.penalty.form(len(design.scale)) is None, design.scale, 1)
        unit = design.unit.reshape(space.layout.event)[()]
        shrinkage = Shrinkage(replace(self.penalty, strength=strength), tried, freedom, scale, unit)
        solution = replace(
            self._solution(losses.solution, descent, point),
            status=losses.solution.status if converged else "stopped",
            notes=self._notes(errors, converged=converged),
            shrinkage=shrinkage,
        )
        record = self.problem, solution, errors, self.source, self.source.labels, self.given
        return PenalisedFit(*record, aside=np.flatnonzero(~used[: self.source.count]))

    def _solution(self, rest: Answer, descent: PenalisedDescent, point: Standing) -> Answer:
        """The whole model's, from that of the other parameters."""
        space, slots = self.problem.space, rest.objective.space.slots
        intercept, coef = descent.design.natural(point.coef[0])
        params = rest.minima[0].params | {"intercept": intercept, "coef": coef + 0.0}
        params = {k: np.reshape(params[k], v.parameter.shape)[()] for k, v in space.slots.items()}
        theta, drift = np.zeros((2, space.size))
        for name, slot in space.slots.items():
            if slot.parameter.constraint is constraints.real:
                theta[slot.theta] = np.ravel(params[name])
            else:
                theta[slot.theta] = rest.theta[slots[name].theta]
                drift[slot.theta] = rest.drift[slots[name].theta]
        shift, setting = descent.losses.remainder.shift, rest.setting
        if "intercept" in params:
            params["intercept"] = params["intercept"] + shift
        loss = np.average(point.terms.loss[0], weights=descent.weight[0])
        value = float(equation_nine(loss, setting.alpha, descent.losses.solution.setting.base))
        return Answer(
            rest.criterion,
            replace(rest.objective, space=space),
            setting._replace(fixed=self.problem.fixed, fences=None),
            theta,
            Origin(shift, np.zeros(len(coef))),
            (Minimum(params, value, 1, self.source.count),),
            1,
            drift=drift,
            smooth=rest.smooth,
        )

    def _notes(self, errors: Errors, *, converged: bool) -> tuple[str, ...]:
        own = slice(self.source.count)
        ordinary, kept = self.trusted.ordinary[own], self.trusted.folds.kept[own]
        remainder, notes = self.trusted.folds.losses.remainder, []
        if not converged:
            notes.append(
                f"The coefficients still moved after {MOST_STEPS} steps. Raise `strength`."
            )
        fate = (
            "have weight 0" if self.criterion.adapts else "had no say in the start or the strength"
        )
        for rows, why in (
            (~ordinary, "with extreme predictors disagree with the rest"),
            (ordinary & ~kept, "are far from their held-out predictions"),
        ):
            notes += [f"{rows.sum():,} row(s) {why}, and {fate}."] * bool(rows.any())
        if remainder.others:
            names = ", ".join(f"`{name}`" for name in remainder.others)
            notes.append(f"Fitted to held-out predictions, and so with their error in it: {names}.")
        if self.penalty.absolute:
            notes.append(
                "Errors, intervals and tests would not be valid: the same rows chose the columns, "
                "and the estimates are shrunk. Use `Ridge`, or fit those columns to new rows."
            )
        elif errors.available:
            notes.append(
                "The estimates are shrunk. Intervals allow for that on average over the "
                "coefficients, but cover one that is far larger than the rest less often."
            )
        return tuple(notes)
