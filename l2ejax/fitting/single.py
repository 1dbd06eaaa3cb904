"""One fit."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from l2ejax.criteria.base import Criterion
from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.hellinger import Hellinger
from l2ejax.criteria.penalties import Penalty
from l2ejax.criteria.trimmed import Trimming
from l2ejax.errors import ExactFitWarning, FitError
from l2ejax.estimators.base import Estimator
from l2ejax.estimators.divergence import DivergenceEstimator
from l2ejax.estimators.hellinger import HellingerEstimator
from l2ejax.estimators.penalised import fit_penalised
from l2ejax.estimators.trimmed import TrimmedEstimator
from l2ejax.execution.place import working
from l2ejax.fitting.options import checked_criterion, opened, problem_for, with_penalty
from l2ejax.fitting.ranges import require_fittable
from l2ejax.fitting.weights import with_clusters
from l2ejax.inputs.rows import BASES
from l2ejax.models.base import Model, Params
from l2ejax.models.layers import is_mixed
from l2ejax.results.fit import Fit
from l2ejax.search.guards.evidence import Evidence, explained
from l2ejax.search.members import Members
from l2ejax.search.problem import Problem
from l2ejax.sources.source import Source

_ESTIMATORS: dict[type, type[Estimator]] = {
    DPD: DivergenceEstimator,
    Trimming: TrimmedEstimator,
    Hellinger: HellingerEstimator,
}


def fit(
    model: Model,
    y: Any,
    X: Any = None,
    *,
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
) -> Fit:
    """Fit a model robustly. On a CPU, the same call gives the same numbers every time.

    Args:
        model: A family such as `Normal()`, a `Regression`, `Mixture` or `Partial` of one, or your
            own `Density`.
        y: One value, or one vector, a row: an array, a list, a column, a frame, `Censored`
            or `Chunks`.
        X: The predictors, one row for each of y.
        criterion: What to minimise. The default, `Adaptive()`, is a divergence with as small
            an α as the data allow; `fit.criterion` says which.
        penalty: `Lasso()`, `Ridge()` or `ElasticNet()`, on the `coef` of a `Regression`. X may
            then have collinear columns, or more columns than rows.
        start: Values for some or all parameters. They join the automatic starts.
        fixed: Parameters held at a value, or at one value a row.
        sample_weight: A weight for each row.
        weight_kind: `"frequency"`: a weight of 3 equals three copies of the row. `"sampling"`: the
            row stands for so many of a population. `"precision"`: its variance is divided by so
            much. Unstated, the weights are frequencies, and must be whole.
        restarts: How many automatic starts to try. The default grows with the model. With 0,
            `start` is the only one.
        seed: For the random starts and subsamples.
        devices: JAX devices to share the rows among.
        missing: `"drop"` leaves out rows with missing or infinite values.
        groups: A cluster label for each row, for cluster-robust errors.
        solver: For a divergence: `"lbfgs"`, an optax optimiser, or `Minibatch(optimizer, ...)`.
            The default is Newton's method up to 150 free parameters, and L-BFGS beyond.

    Raises:
        InputError: The input or an option is wrong.
        FitError: The criterion has no valid minimum for these data.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> fit = l2.fit(l2.Normal(), time)
        >>> time[fit.outliers()]
        array([-44.,  -2.])
    """
    criterion = checked_criterion(model, criterion, solver)
    with working():
        model, source = opened(model, y, X, fixed, sample_weight, weight_kind, missing, devices)
        problem, given = problem_for(model, source.layout, fixed, start, restarts, seed, solver)
        problem = replace(problem, bases=getattr(X, "attrs", {}).get(BASES, ()))
        problem = with_penalty(problem, penalty, criterion, groups, source.labels)
        result = fit_source(problem, source, criterion, given)
    if result.status == "exact_fit":
        warnings.warn(result.solution.notes[0], ExactFitWarning, stacklevel=2)
    return with_clusters(result, groups)


def fit_source(problem: Problem, source: Source, criterion: Criterion, given: Params) -> Fit:
    """Fit rows that have been checked. Call it under `working()`."""
    with explaining(problem, source):
        require_fittable(problem, source, criterion)
        if problem.penalty:
            return fit_penalised(problem, source, criterion, given)
        if problem.limited:
            from l2ejax.estimators.factor import fit_factor  # its libraries are slow to import

            if result := fit_factor(problem, source, criterion, given):
                return result
        estimator = estimator_for(problem, criterion)
        result = estimator.fit(Members.of(problem, source, estimator.size(source)), given)
        # A level that lies wholly on an atom leaves the objective flat, so no descent fails.
        flat = is_mixed(problem.space.model) and not result.errors.available
        if flat and (error := Evidence(problem, source).separation()):
            raise error
        return result


def estimator_for(problem: Problem, criterion: Criterion) -> Estimator:
    for kind, estimator in _ESTIMATORS.items():
        if isinstance(criterion, kind):
            return estimator(problem, criterion)
    raise TypeError(f"`criterion` must be one such as DPD(0.5) or Trimmed(), not {criterion!r}.")


@contextmanager
def explaining(problem: Problem, source: Source) -> Iterator[None]:
    """Work where the rows are, and add to any failure what the rows say of its cause."""
    try:
        with working(source.devices), problem.context():
            yield
    except FitError as error:
        raise explained(error, problem, source) from None
