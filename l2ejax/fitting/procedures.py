"""Each criterion names its procedure: a module here whose `fit_by` goes from rows to a `Fit`.

    fit_by(problem, source, criterion, given) -> Fit

A problem with a penalty has the procedure `penalised`, whatever its criterion.

A procedure may also fit many small samples at once, for `fit_many`, `simulate` and `bootstrap`:

    fit_batch(problem, rows, criterion) -> Estimates

`rows` are NumPy arrays of shape (members, length, ...), ready for `search.samples.prepare`. Each
member has passed the input checks, has enough rows and independent columns, and is small enough to
be searched whole. All have the same `bucket(count)`, but `length` may be greater, so as to share
compiled code. A member that is `settled` must equal its `fit_by`. The others go through `fit_by`
one at a time, as all do when there is no `fit_batch` or it returns None. So a batch need know only
the ordinary route, and never raises for the sake of one member.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from l2ejax.criteria.base import Criterion
from l2ejax.data.rows import Rows
from l2ejax.data.source import Source
from l2ejax.fitting.ranges import refuse_unsuited
from l2ejax.models.base import Params
from l2ejax.results.fit import Fit
from l2ejax.search.problem import Problem


class Estimates(NamedTuple):
    """What a batch found. Arrays have a leading member axis, and count only where `settled`."""

    settled: Any
    """Whether the member ended, by the ordinary route, with the status "converged"."""
    natural: Any
    """`Fit.params`, flattened as by `Space.natural`."""
    covariance: Any
    """`Errors.covariance`, or NaN where there are no Wald errors."""
    dof: Any
    objective: Any


def procedure(
    problem: Problem, criterion: Criterion
) -> Callable[[Problem, Source, Criterion, Params], Fit]:
    return _module(problem, criterion).fit_by


def batch_estimates(problem: Problem, rows: Rows, criterion: Criterion) -> Estimates | None:
    refuse_unsuited(problem.space, criterion)
    fit_batch = getattr(_module(problem, criterion), "fit_batch", None)
    return fit_batch and fit_batch(problem, rows, criterion)


def _module(problem: Problem, criterion: Criterion) -> Any:
    return import_module(
        "l2ejax.fitting."
        + (
            "penalised"
            if problem.penalty
            else {"alpha": "divergence", "keep": "trimming", None: "hellinger"}[criterion.tuning]
        )
    )
