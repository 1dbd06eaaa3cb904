"""Check a call's options against the model, and turn them into a `Problem`."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from l2ejax.criteria.adaptive import Adaptive
from l2ejax.criteria.base import Criterion
from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.penalties import Penalty
from l2ejax.errors import InputError
from l2ejax.fitting.weights import weighed
from l2ejax.inputs.arrays import is_placed
from l2ejax.inputs.checks import Request
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import PRECISION, Layout
from l2ejax.models.base import Model, Params
from l2ejax.models.composite.columns import by_position
from l2ejax.models.composite.regression import Regression
from l2ejax.models.space import Space
from l2ejax.models.values import checked_values, named_values
from l2ejax.results.penalised import NO_GROUPS
from l2ejax.search.problem import Problem
from l2ejax.search.samples import search_size
from l2ejax.solvers.minibatch import Minibatch
from l2ejax.sources.opening import open_source
from l2ejax.sources.source import Source

MOST_RESTARTS = 20_000
MOST_PARAMETERS = 100_000
_MOST_START_NUMBERS = 2**27  # restarts × (parameters + rows searched)


def checked_criterion(model: Any, criterion: Any, solver: Any = None) -> Criterion:
    """The criterion to use, once the model and it are of the right kinds."""
    if not isinstance(model, Model):
        hint = f" Write {model.__name__}(), with parentheses." if isinstance(model, type) else ""
        raise TypeError(
            f"`model` must be a model such as Normal() or Density(...), not {model!r}.{hint}"
        )
    if criterion is not None and not isinstance(criterion, Criterion):
        raise TypeError(
            f"`criterion` must be one such as DPD(0.5), L2E() or Trimmed(), not {criterion!r}."
        )
    if solver is not None and not isinstance(criterion, DPD | None):
        raise InputError(f"{criterion!r} has a solver of its own. Leave `solver` out.")
    return Adaptive() if criterion is None else criterion


def opened(
    model: Model,
    y: Any,
    X: Any,
    fixed: Any,
    sample_weight: Any,
    weight_kind: str | None,
    missing: str,
    devices: Any = None,
) -> tuple[Model, Source]:
    """The checked rows, and the model as it applies to their columns and their weights."""

    def per_row(layout: Layout) -> dict[str, Any]:
        declared = model.declare(layout)
        values = named_values(model, layout, fixed, "fixed")
        return {
            name: np.asarray(v) if is_placed(v) else v  # its mesh may not be that of y and X
            for name, v in values.items()
            if np.ndim(v) > len(declared[name].shape)
        }

    request = Request(
        model.multivariate, model.discrete, missing, sample_weight, per_row, weight_kind
    )
    source = open_source(y, X, request, devices=devices)
    return weighed(by_position(model, source.labels.x), source, weight_kind)


def problem_for(
    model: Model,
    layout: Layout,
    fixed: Any,
    start: Any,
    restarts: Any,
    seed: Any,
    solver: Any = None,
) -> tuple[Problem, Params]:
    """The problem, and the user's fixed values as arrays."""
    declared = model.declare(layout)
    given = checked_values(model, layout, fixed, "fixed", per_row=True)
    given.pop(PRECISION, None)
    by_row = {PRECISION} & declared.keys()
    space = Space(model, layout, frozenset(given.keys() | by_row))
    if not space.slots:
        raise InputError("`fixed` holds every parameter, so there is nothing to fit.")
    if space.size > MOST_PARAMETERS:
        raise InputError(
            f"The model has {space.size:,} free parameters here, and the limit is "
            f"{MOST_PARAMETERS:,}. Check that rows run down the first axis of `y` and `X`."
        )
    shared = {
        name: given.get(name, np.full(parameter.shape, parameter.default, float))
        for name, parameter in declared.items()
        if name not in {*space.slots, *by_row}
        and np.ndim(given.get(name, 0)) <= len(parameter.shape)
    }
    start = checked_values(model, layout, start, "start")
    start = {name: value for name, value in start.items() if name in space.slots}
    if not (solver is None or solver == "lbfgs" or isinstance(solver, Minibatch)):
        solver = Minibatch(solver)
    seed = checked_count(seed, "seed", 2**63 - 1)
    problem = Problem(space, shared, start, None, seed, model.smooth, solver)
    if restarts is None:
        return problem, given
    most = min(MOST_RESTARTS, _MOST_START_NUMBERS // (space.size + 2 * search_size(problem)))
    return replace(problem, restarts=checked_count(restarts, "restarts", most)), given


def with_penalty(
    problem: Problem, penalty: Any, criterion: Criterion, groups: Any, labels: Labels
) -> Problem:
    """The problem with its penalty, if any, once the model and the options can take one."""
    if penalty is None:
        return problem
    if not isinstance(penalty, Penalty):
        raise TypeError(f"`penalty` must be Lasso(), Ridge() or ElasticNet(), not {penalty!r:.60}.")
    space = problem.space
    if labels.weight_kind == "precision":
        raise InputError('A `penalty` takes no precision weights. Use weight_kind="sampling".')
    if not (isinstance(space.model, Regression) and space.layout.columns) or space.model.function:
        raise InputError(
            f"{space.model!r} has no coefficients for a `penalty` to shrink. It applies to the "
            "`coef` of a linear Regression(family), whose family may be your own `Density`."
        )
    if space.model.reads(space.model.linked_name) is not None:
        raise InputError(
            f"With a `penalty`, `{space.model.linked_name}` follows all of X. Give the other "
            "parameters only columns that it has too."
        )
    penalty.form(space.layout.columns or 0)
    named = {name: [at] for at, name in enumerate(labels.x or ())}
    penalty = penalty.by_column(space.layout.columns or 0, named)
    if space.layout.censored:
        raise InputError("`penalty` cannot take a censored `y`, whose rows have no residuals.")
    if "coef" in space.fixed:
        raise InputError("`fixed` holds `coef`, so `penalty` has no coefficients to shrink.")
    if not isinstance(criterion, DPD):
        raise InputError(
            f"{type(criterion).__name__} takes no `penalty`. Use the default criterion, which is "
            "robust, or DPD(alpha), L2E() or MLE()."
        )
    if problem.start or problem.restarts is not None or problem.solver is not None:
        raise InputError(
            "A penalised fit walks down from coefficients of 0, with a solver of its own. "
            "Leave out `start`, `restarts` and `solver`."
        )
    if groups is not None:
        raise InputError(NO_GROUPS)
    return problem if penalty.strength == 0 else replace(problem, penalty=penalty)


def require_rows(problem: Problem, count: int, total: float) -> None:
    fewest = 0 if problem.penalty else problem.fullness  # its procedure knows what it needs
    if min(count, total) < fewest:
        weights = ""
        if total < fewest <= count:
            weights = f", and its weights, which are frequencies, add up to {total:g}"
        raise InputError(
            f"`y` has {count} usable row(s){weights}. "
            f"{type(problem.space.model).__name__} needs at least {fewest} here."
        )


def checked_count(value: Any, argument: str, most: int, least: int = 0) -> int:
    if not isinstance(value, Integral):
        raise TypeError(f"`{argument}` must be a whole number, not {value!r}.")
    if not least <= int(value) <= most:
        raise InputError(f"`{argument}` must be between {least} and {most:,}, not {value}.")
    return int(value)
