"""The default for a regression whose X has the dummies of a factor of many levels.

The factor is absorbed, and its effects are then written out as the dummies' coefficients.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from l2ejax.criteria.base import Criterion
from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.objective import Objective
from l2ejax.errors import FitError, InputError, SeparationError
from l2ejax.estimators.grouped import can_group, fit_grouped
from l2ejax.inference.covariance import Errors
from l2ejax.inputs.groups import TermRows
from l2ejax.inputs.rows import PREDICTORS
from l2ejax.models.base import Params
from l2ejax.models.space import Origin, Space
from l2ejax.results.grouped import FactorFit, GroupedFit
from l2ejax.search.answers import obstacle
from l2ejax.search.grouped.checks import FewTrialsError
from l2ejax.search.problem import HESSIAN_LIMIT, NEWTON_LIMIT, Problem
from l2ejax.sources import pages
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.source import Source


class _Factor(NamedTuple):
    columns: np.ndarray
    codes: np.ndarray
    """Each row's level. With an intercept, level 0 has no column."""


def fit_factor(problem: Problem, source: Source, criterion: Criterion, given: Params) -> Any:
    """The fit; or None if X has no such factor, or in a rare case such as a scale of 0."""
    space: Any = problem.space
    plain = problem.restarts is None and not (problem.start or problem.solver or source.devices)
    default = isinstance(criterion, DPD) and criterion.alpha is None
    if not (plain and default and isinstance(source, MemorySource) and can_group(space)):
        return None
    if (factor := _factor(source.rows.x, space.model.intercept)) is None:
        return None
    try:
        inner = _absorbed(problem, source, criterion, factor)
    except (FewTrialsError, SeparationError):
        raise
    except (FitError, InputError):
        return None
    if not np.isfinite(inner._effects("effects").terms[0].estimates).all():
        raise FitError("The counts of some levels are all at one end of their range.")
    return _written_out(inner, problem, source, given, factor)


def _factor(x: np.ndarray, intercept: bool) -> _Factor | None:
    """The longest run of columns of 0s and 1s that have no 1 in the same row."""
    width, sample = x.shape[1], x[:: len(x) // 64 + 1]
    if np.count_nonzero(np.mean(sample == 0, 0) > 0.5) < NEWTON_LIMIT:
        return None
    row, column = np.divmod(np.flatnonzero(x != 0), width)
    earliest, every, same = np.zeros(width, int), np.arange(width), row[1:] == row[:-1]
    np.maximum.at(earliest, column[1:][same], column[:-1][same] + 1)
    ones, filled = (np.bincount(column, each, width) for each in (x[row, column] == 1, None))
    earliest = np.maximum.accumulate(np.where(ones < filled.clip(1), every + 1, earliest))
    first = earliest[last := (every - earliest).argmax()]
    inside, codes = (first <= column) & (column <= last), np.full(len(x), -1)
    codes[row[inside]] = column[inside] - first
    if last + 1 - first < NEWTON_LIMIT or (codes < 0).any() != intercept:
        return None
    return _Factor(every[first : last + 1], codes + intercept)


def _absorbed(
    problem: Problem, source: MemorySource, criterion: Any, factor: _Factor
) -> GroupedFit:
    import pandas as pd

    rows, space, fixed = source.rows, problem.space, dict(problem.fixed)
    others = np.setdiff1d(np.arange(rows.x.shape[1]), factor.columns)
    offset = np.broadcast_to(fixed.pop("offset", 0.0), source.count)
    rows = pages.owned(
        rows._replace(known={"offset": offset} | rows.known | {PREDICTORS: rows.x[:, others]})
    )
    model: Any = space.model
    layout = space.layout._replace(columns=len(others))
    space = Space(replace(model, intercept=False), layout, space.fixed | {"offset"})
    names = source.labels.x or [f"coef[{at}]" for at in range(len(others) + len(factor.columns))]
    labels = replace(source.labels, x=tuple(names[at] for at in others))
    name, levels = (
        names[factor.columns[0]].partition("[")[0] if source.labels.x else "X",
        pd.RangeIndex(factor.codes.max() + 1),
    )
    groups = TermRows(name, factor.codes, levels, ("Intercept",), np.ones((source.count, 1)), None)
    problem = replace(problem, space=space, fixed=fixed)
    return fit_grouped(problem, MemorySource(rows, layout, labels), criterion, {}, [groups], [])


def _written_out(
    inner: GroupedFit, problem: Problem, source: Source, given: Params, factor: _Factor
) -> FactorFit:
    space, term = problem.space, inner._effects("effects").terms[0]
    first, count = int(space.intercept is not None), len(term.levels)
    linear = first + (space.layout.columns or 0)
    places = np.append(np.arange(first), first + factor.columns)
    others = np.setdiff1d(np.arange(linear), places)

    def placed(of_levels: np.ndarray, of_inner: np.ndarray) -> np.ndarray:
        """Along the first axis: from the levels and the inner parameters to this fit's."""
        found = np.zeros((linear + len(of_inner) - len(others), *of_inner.shape[1:]))
        found[places] = of_levels
        found[places[1:]] -= first * of_levels[0]
        found[np.setdiff1d(np.arange(len(found)), places)] = of_inner
        return found

    solution, size = inner.solution, len(inner._flat)
    params = space.unflatten(placed(term.estimates[:, 0], inner._flat))
    rejected = [note for note in solution.notes if f"`{term.name}`" not in note]
    solution = replace(
        solution,
        objective=Objective(space),
        setting=solution.setting._replace(fixed=problem.fixed),
        theta=placed(term.estimates[:, 0], solution.theta),
        origin=Origin(np.float64(0), np.zeros(linear - first)),
        minima=(solution.minima[0]._replace(params=params),),
        drift=placed(np.zeros(count), solution.drift),
        notes=(
            *rejected,
            f"The {count:,} levels of `{term.name}` were fitted as absorbed effects.",
        ),
        effects=None,
    )
    jacobian = placed(
        -np.pad(term.following[:, 0], [(0, 0), (0, size - len(others))]), np.eye(size)
    )
    errors = Errors.unavailable(space, obstacle(problem, None))
    if space.size <= HESSIAN_LIMIT and inner.errors.factors:
        own, (back, middle) = inner.errors, inner.errors.factors
        alone = placed(np.diag(np.sqrt(term.variance.ravel())), np.zeros((size, count)))
        back, middle = np.hstack([jacobian @ back, alone]), block_diag(middle, np.eye(count))
        errors = Errors.of(
            back, middle, middle, own.dof, own.method, outside=own.outside, alone=alone
        )
    record = problem, solution, errors, source, source.labels, given
    return FactorFit(
        *record, places=[], believed=inner.believed, moves=inner.moves, jacobian=jacobian
    )
