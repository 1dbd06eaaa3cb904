"""Fits of one sample along α, the number of rows kept, or a penalty's strength."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from l2ejax.criteria.base import Criterion
from l2ejax.criteria.dpd import MLE
from l2ejax.criteria.penalties import Penalty
from l2ejax.criteria.trimmed import Trimmed
from l2ejax.errors import FitError, InputError
from l2ejax.estimators.penalised import strength_path
from l2ejax.execution.place import working
from l2ejax.execution.progress import progress
from l2ejax.fitting.options import checked_criterion, opened, problem_for, with_penalty
from l2ejax.fitting.single import explaining, fit_source
from l2ejax.fitting.weights import with_clusters
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Model
from l2ejax.results import rowwise
from l2ejax.results.fit import Fit
from l2ejax.results.many import Outcomes
from l2ejax.results.path import Path

_FINE_UP_TO = 10_000  # rows
_COMPARED_ROWS = 1024
_JUMP = 0.1
"""A `_distance`. A normal moves as far by 0.35 standard deviations, or 25% in scale."""
_NARROWEST = 1e-4  # in α


def fit_path(
    model: Model,
    y: Any,
    X: Any = None,
    alphas: Any = None,
    *,
    keeps: Any = None,
    strengths: Any = None,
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
) -> Path:
    """Fit at each α, `keep` or strength, find where the fit jumps, and let the data choose one.

    Each fit is a whole search, and equals `fit` at that value. One that fails has its own status.

    Args:
        alphas: By default 0 to 1, in steps of 0.01; or of 0.05 for over 10,000 rows.
        keeps: Numbers of rows (ints) or shares (floats), for a path of trimmed fits. With a trimmed
            `criterion` the default is up to 26 numbers, from the most robust to all rows.
        strengths: For a path along the strength of a `penalty`. The default is those that
            cross-validation tries: from the least that leaves no coefficient to past the best.
        criterion: Its other settings hold along the path: `DPD(ranking="ordinary")`, say, or
            `LeastQuantile()`.

    The other arguments are those of `fit`.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> l2.fit_path(l2.Normal(), time, alphas=[0, 0.5, 1]).params["scale"].round(1)
        array([10.7,  4.9,  4.7])
    """
    penalised = penalty is not None or strengths is not None
    if criterion is None and not penalised:
        criterion = MLE() if keeps is None else Trimmed()
    criterion = checked_criterion(model, criterion, solver)
    over, values, unused = "alpha", alphas, keeps
    if criterion.tuning == "keep":
        over, values, unused = "keep", keeps, alphas
    if unused is not None or criterion.tuning != over:
        raise InputError(
            "A path takes either `alphas`, with a DPD `criterion`, or `keeps`, with a trimmed one."
        )

    def tuned(value: Any) -> Criterion:
        return replace(criterion, **{over: value})

    if values is not None:
        values = _checked(values, f"{over}s", tuned)
    with working():
        model, source = opened(model, y, X, fixed, sample_weight, weight_kind, missing, devices)
        problem, given = problem_for(model, source.layout, fixed, start, restarts, seed, solver)
        if penalised:
            problem = with_penalty(problem, penalty, criterion, groups, source.labels)
            strengths = _checked_strengths(problem.penalty, strengths, values)
            with explaining(problem, source):
                return strength_path(problem, source, criterion, given, strengths)

        def fit_at(value: Any) -> Fit:
            fit = fit_source(problem, source, tuned(value), given)
            return with_clusters(fit, groups)

        if values is None and over == "alpha":
            steps = 100 if source.count <= _FINE_UP_TO else 20
            values = np.arange(steps + 1) / steps
        elif values is None:
            fewest = _position(fit_at(None), over)
            values = np.unique(np.linspace(fewest, int(source.total), 26).round().astype(int))
        outcomes, fits = Outcomes.blank(problem.space, len(values)), []
        with progress(len(values)) as advance:
            for at, value in enumerate(values.tolist()):
                fits.append(outcomes.attempt(at, partial(fit_at, value)))
                advance(1)
        found = [fit for at in np.argsort(values) if (fit := fits[at]) is not None]
        if not found:
            raise outcomes.error(int(values.argmax()))
        distance = partial(_distance, source.sample(_COMPARED_ROWS, seed))
        leaps = [_jump(*pair, over, fit_at, distance) for pair in pairwise(found)]
    unit = source.total if over == "keep" and values.dtype.kind == "f" else 1
    jumps = np.array([leap / unit for leap in leaps if leap is not None])
    shared = {name: value for name, value in given.items() if name in problem.fixed}
    member = tuple(fits).__getitem__
    return Path(
        values, problem.space, source.labels, outcomes, member, shared, over=over, jumps=jumps
    )


def _checked(values: Any, argument: str, tuned: Callable[[Any], Any]) -> np.ndarray:
    array = np.array(values)
    if array.ndim != 1 or not len(array) or array.dtype.kind not in "iuf":
        raise InputError(f"`{argument}` must be a list of one or more numbers, not {values!r:.60}.")
    for value in array.tolist():
        tuned(value)
    return array if argument == "keeps" else array.astype(float)


def _checked_strengths(penalty: Penalty | None, strengths: Any, others: Any) -> np.ndarray | None:
    if penalty is None or penalty.strength is not None or others is not None:
        raise InputError(
            "A path of `strengths` takes a `penalty` without a strength of its own, such as "
            "Lasso(), and no `alphas` or `keeps`."
        )
    if strengths is not None and not (strengths := _checked(strengths, "strengths", Penalty)).all():
        raise InputError("`strengths` must be above 0. For no penalty, use `fit`.")
    return strengths


def _position(fit: Fit, over: str) -> Any:
    return getattr(fit.criterion, over)


def _jump(
    left: Fit, right: Fit, over: str, fit_at: Callable[[Any], Fit], distance: Callable
) -> float | None:
    """Where the path breaks between two fits, if it does. Halving shrinks a smooth change."""
    while distance(left, right) > _JUMP:
        low, high = _position(left, over), _position(right, over)
        middle = None
        if high - low > (1 if over == "keep" else _NARROWEST):
            with suppress(FitError, InputError):
                middle = fit_at((low + high) // 2 if over == "keep" else (low + high) / 2)
        if middle is None:
            return (low + high) / 2
        left, right = max((left, middle), (middle, right), key=lambda pair: distance(*pair))
    return None


def _distance(rows: Rows, first: Fit, second: Fit) -> float:
    """Σ|f − g| / Σ(f + g) over the rows: from 0 to 1, whatever the units and the parameters."""
    if "exact_fit" in (first.status, second.status):
        return float(first.status != second.status)
    log_f = np.stack([_log_densities(fit, rows) for fit in (first, second)])
    f, g = np.exp(log_f - log_f.max()) * rows.weight
    return float(np.abs(f - g).sum() / (f + g).sum())


def _log_densities(fit: Fit, rows: Rows) -> np.ndarray:
    return rowwise.on_new_rows(
        fit._space.model, rowwise.log_density, fit._working_params, *rows[:2]
    )
