"""One model fitted to each of many samples."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from l2ejax.criteria.base import Criterion
from l2ejax.criteria.penalties import Penalty
from l2ejax.errors import InputError
from l2ejax.execution.place import sharded
from l2ejax.execution.progress import progress
from l2ejax.fitting.batch import BatchFitter
from l2ejax.fitting.options import checked_criterion, problem_for, with_penalty
from l2ejax.fitting.weights import weighed_batch
from l2ejax.inputs.checks import Request
from l2ejax.inputs.rows import ENDS, PRECISION, PREDICTORS, Layout
from l2ejax.models.base import Model
from l2ejax.models.composite.columns import by_position
from l2ejax.models.nesting import flattened
from l2ejax.results.many import INVALID, Fits
from l2ejax.search.problem import Problem
from l2ejax.sources.batch import Batch, read_batch


def fit_many(
    model: Model,
    ys: Any,
    X: Any = None,
    *,
    by: Any = None,
    criterion: Criterion | None = None,
    penalty: Penalty | None = None,
    start: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    sample_weight: Any = None,
    weight_kind: str | None = None,
    restarts: int | None = None,
    seed: int = 0,
    devices: Any = None,
    missing: str = "raise",
    groups: Any = None,
    solver: Any = None,
) -> Fits:
    """Fit a model to each of many samples. Each result is that of `fit` with the same options.

    A sample that has bad values, or no valid minimum, gets its own status and harms no other.

    Args:
        ys: An array of shape (samples, rows), or (samples, rows, d) for a multivariate model; a
            list or dict of samples of any lengths; or, with `by`, one long column.
        X: The predictors: (rows, p) for all samples to share, (samples, rows, p), a list or dict
            like `ys`, or with `by` one long table.
        by: A label for each row of a long column. Samples come in the order of the sorted labels.
        fixed: Values for all rows; or, in the forms that `X` takes, one a row; or, with shape
            (samples, 1), one a sample.
        sample_weight: In the forms that `X` takes.
        devices: JAX devices to share the samples among.
        groups: Cluster labels within each sample, in the forms that `X` takes.

    The other arguments are those of `fit`.

    Raises:
        InputError: A shape or an option is wrong, or every sample has the same fault.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> fits = l2.fit_many(l2.Normal(), [time, time + 100], criterion=l2.L2E())
        >>> fits.params["loc"].round(1)
        array([ 27.3, 127.3])
    """
    criterion = checked_criterion(model, criterion, solver)
    request = Request(model.multivariate, model.discrete, missing, weight_kind=weight_kind)
    with sharded(devices):
        read = partial(read_batch, ys, X, request, by=by, weight=sample_weight, groups=groups)
        batch, keys = read({})
        if per_row := varying(model, batch.layout, fixed):
            batch, keys = read(per_row)
        model, batch = weighed_batch(by_position(model, batch.labels.x), batch, weight_kind)
        problem = shared_problem(model, batch, fixed, start, restarts, seed, solver)
        problem = with_penalty(problem, penalty, criterion, groups, batch.labels)
        members = BatchFitter(problem, criterion, batch, missing)
        with progress(len(keys)) as advance:
            outcomes = members.outcomes(advance)
    faults = set(outcomes.messages.values())
    if len(keys) > 1 and (outcomes.code == INVALID).all() and len(faults) == 1:
        raise InputError(f"Every sample has the same fault. {faults.pop()}")
    given = {name: value for name, value in problem.fixed.items() if name in problem.space.fixed}
    return Fits(keys, problem.space, batch.labels, outcomes, members.fit, given, members)


def varying(model: Model, layout: Layout, fixed: Any) -> dict[str, Any]:
    """The fixed values that have more axes than their parameter, and so differ between rows."""

    def axes(value: Any) -> int:
        if isinstance(value, Mapping):
            value = list(value.values())
        return 1 + axes(value[0]) if isinstance(value, list | tuple) and value else np.ndim(value)

    declared = model.declare(layout)
    values = flattened(model.nesting, fixed) if isinstance(fixed, Mapping) else {}
    return {k: v for k, v in values.items() if k in declared and axes(v) > len(declared[k].shape)}


def shared_problem(model: Model, batch: Batch, fixed: Any, *options: Any) -> Problem:
    """The problem of every member. The values of their rows are checked member by member."""
    if isinstance(fixed, Mapping):
        fixed = flattened(model.nesting, fixed)
        for name in batch.known.keys() - {PREDICTORS, PRECISION, *ENDS}:
            fixed[name] = np.full((1, *batch.known[name].values.shape[1:]), np.nan)
    return problem_for(model, batch.layout, fixed, *options)[0]
