"""What censoring, truncation and atoms ask of the rows and of the criterion."""

from typing import Any

import numpy as np
from jax import Array

from l2ejax.criteria.base import Criterion
from l2ejax.errors import InputError
from l2ejax.execution.arrays import library
from l2ejax.fitting.options import require_rows
from l2ejax.inputs.rows import OPEN, Rows
from l2ejax.models.base import Model, Params
from l2ejax.models.layers import is_mixed, is_recordable
from l2ejax.models.space import Space
from l2ejax.search.problem import Problem
from l2ejax.sources.source import Source


def refuse_unsuited(space: Space, criterion: Criterion) -> None:
    """Raise for a criterion that would have to weigh a probability against a density."""
    if criterion.compares_rows and (space.layout.censored or is_mixed(space.model)):
        what = "a censored `y`" if space.layout.censored else "a density with a point mass"
        raise InputError(
            f"{type(criterion).__name__} cannot take {what}: it would compare probabilities with "
            "densities, which depend on the units of y. Use the default criterion, DPD or MLE."
        )


def require_fittable(problem: Problem, source: Source, criterion: Criterion) -> None:
    """Raise for too few rows, one that truncation excludes, or all open on the same side."""
    require_rows(problem, source.count, source.total)
    require_recordable(problem, source, criterion)


def require_recordable(problem: Problem, source: Source, criterion: Criterion) -> None:
    """The same, however few the rows are."""
    space, model = problem.space, problem.space.model
    refuse_unsuited(space, criterion)
    unknown = dict.fromkeys(model.declare(space.layout), np.nan)
    if not space.layout.censored and is_recordable(
        model, unknown, np.nan, np.nan
    ):  # then any row is
        return
    lost, floored, capped = source.sum(_counted, model, problem.fixed)
    if lost:
        marks = np.concatenate([each[0] for each in source.map(_marks, model, problem.fixed)])
        row = source.labels.position(int(marks.argmax()))
        place = f", the first at row {row}" if marks.any() else ""
        raise InputError(
            f"`y` has {lost:,} row(s) outside the range of {model!r}{place}. Such rows could not "
            "have been recorded: mend them or the range. If a value at the limit stands for all "
            "beyond it, the data are not truncated but `Censored`."
        )
    if not (floored and capped):
        raise InputError(
            f"Every row of `y` is censored on the {'right' if floored else 'left'}, so the data "
            "set no limit on that side, and no fit is best. Check which rows are marked as exact."
        )


def are_fittable(problem: Problem, rows: Rows) -> np.ndarray:
    """Which members of a batch pass the same checks."""
    marks = _marks(problem.space.model, rows, problem.fixed)
    lost, floored, capped = (each.any(1) for each in marks)
    return ~lost & floored & capped


def _marks(model: Model, rows: Rows, fixed: Params) -> tuple[Any, Any, Any]:
    """Which rows could not have been recorded, which have a low end, and which a high one."""
    real = rows.weight > 0
    low, high = rows.ends if rows.y.shape == real.shape else (0 * rows.weight,) * 2
    lost = real ^ (real & is_recordable(model, fixed | rows.known, low, high))
    return lost, real & (low > -OPEN), real & (high < OPEN)


def _counted(model: Model, rows: Rows, fixed: Params) -> Array:
    return library(rows).stack(_marks(model, rows, fixed)).sum(1)
