"""Why a search found no minimum, in words."""

from typing import Any

import numpy as np

from l2ejax.criteria.evaluation import row_terms
from l2ejax.criteria.objective import Objective, Setting, as_member, log_densities, on_block
from l2ejax.errors import FitError, InputError
from l2ejax.execution.arrays import Arr, library
from l2ejax.inputs.rows import PREDICTORS, Rows
from l2ejax.models.base import Params
from l2ejax.models.layers import curve_of
from l2ejax.models.space import Origin, Space
from l2ejax.search.candidates import Candidates
from l2ejax.search.given import shown
from l2ejax.search.guards.checks import NORMALISE
from l2ejax.search.guards.evidence import Evidence
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples, bulk, within
from l2ejax.solvers.status import Status
from l2ejax.sources.source import Source

_WEIGHTLESS = -700.0
"""A log density at which f underflows."""
_ENDINGS = {
    Status.CONVERGED: "ended at a minimum that did not hold",
    Status.RUNNING: "ran out of iterations",
    Status.DRIFTED: "ran off towards infinity",
    Status.UNBOUNDED: "collapsed into a spike",
    Status.STALLED: "stalled",
    Status.INVALID: "had no finite objective or derivatives",
    Status.SPURIOUS: "ended where the log density is rounding noise or integrates to more than 1",
}


def block_log_densities(space: Space, block: Rows, *point: Any) -> Arr:
    at, y = on_block(space, block, *point)
    return at.log_likelihood(y)


def _block_slopes(space: Space, block: Rows, theta: Arr, fixed: Params, origin: Origin) -> Arr:
    """The sum of each row's derivatives, or 0 for a row without a density, which needs none."""
    theta, rows = as_member(block, theta, origin)
    terms = row_terms(Objective.likelihood(space), theta, rows, Setting(fixed, 0.0, 0.0), 1)
    return library(terms).where(terms.log_f > _WEIGHTLESS, terms.slopes.sum(-1), 0)[0, 0]


def _first_row(
    problem: Problem,
    source: Source,
    samples: Samples,
    theta: Any,
    test: Any,
    kernel: Any = block_log_densities,
) -> Any:
    """The input position of the first row whose value under `kernel` passes `test`, or None."""
    arguments, seen = (theta, problem.fixed, samples.take(0).origin), 0
    for log_f in source.map(kernel, problem.space, *arguments):
        if test(log_f).any():
            return source.labels.position(seen + int(test(log_f).argmax()))
        seen += len(log_f)
    return None


def refuse_undefined(problem: Problem, source: Source, samples: Samples, theta: np.ndarray) -> None:
    """Raise if the log density is NaN on a row that is not wild enough to excuse overflow."""
    rows = samples.rows
    columns = rows.y.reshape(*rows.weight.shape, -1)
    if PREDICTORS in rows.known:
        columns = np.concatenate([columns, rows.known[PREDICTORS]], -1)
    middle, deviation = bulk(columns, rows.weight)
    tame = within(columns[0], middle[0], np.where(deviation[0] > 0, 100 * deviation[0], np.inf))
    log_f = log_densities(problem.space, theta[None, None], problem.fixed, rows)[0, 0]
    if (np.isnan(log_f) & tame & (rows.weight[0] > 0)).any():
        row = _first_row(problem, source, samples, theta, np.isnan)
        raise InputError(
            f"The log density is NaN at row {row}. "
            "It must be a number inside the support and −inf outside it. Declare `support`, and "
            "check that the constraints keep every parameter where the density is defined."
        )


def refuse_undefined_slope(
    problem: Problem, source: Source, samples: Samples, theta: np.ndarray
) -> None:
    """Raise if a row has a log density but no derivative, which stops every descent."""
    row = _first_row(problem, source, samples, theta, lambda s: ~np.isfinite(s), _block_slopes)
    if row is not None:
        raise InputError(
            f"The log density is finite at row {row}, but its derivative in the parameters is not, "
            f"at {shown(problem, samples, theta)}. Common causes are 0·log 0 or √0 at an end of "
            "the support, and a jnp.where whose unused branch is NaN. Give that value a safe "
            "branch of its own, or leave it out of `support`."
        )


def refuse_impossible(
    problem: Problem, source: Source, samples: Samples, theta: np.ndarray, candidates: Candidates
) -> None:
    """Raise if a row has density 0, which leaves no likelihood to maximise."""
    evidence = None if problem.space.layout.event else Evidence(problem, source)
    outside = evidence is not None and evidence.outside.any()
    if (
        not outside and (candidates.status == Status.UNBOUNDED).any()
    ):  # a spike gives most rows none
        return
    row = _first_row(problem, source, samples, theta, lambda log_f: ~np.isfinite(log_f))
    if row is None:
        return
    fact = (
        f"Row {row} of `y` is outside the model's support, or so far out that its density is 0, "
        "so the likelihood has no maximum. "
    )
    robust = "A criterion with alpha > 0 gives such rows weight 0."
    if evidence and outside:
        fact += f"{evidence.outside_support()} "
        robust = "" if evidence.mostly_outside else robust
    raise InputError((fact + robust).strip())


def failure(problem: Problem, samples: Samples, candidates: Candidates, alpha: float) -> FitError:
    """How a single member's candidates ended."""
    return FitError(
        f"The {type(problem.space.model).__name__} fit found no valid minimum at "
        f"alpha={alpha:.3g}. {_cause(problem, samples, candidates, alpha)} "
        + describe_ends(problem, samples, candidates.status, candidates.theta, candidates.score)
    )


def describe_ends(problem: Problem, samples: Samples, status: Any, theta: Any, score: Any) -> str:
    """Sentences on where a single member's starts ended."""
    kinds, counts = np.unique(status[0].astype(int), return_counts=True)
    order = np.argsort(-counts, kind="stable")
    tally = "; ".join(f"{counts[at]} {_ENDINGS[kinds[at]]}" for at in order)
    commonest = np.flatnonzero(status[0] == kinds[order[0]])
    best = commonest[np.argsort(score[0, commonest])[0]]
    where = shown(problem, samples, theta[0, best])
    return f"Of the starts, {tally}. The best of the first {len(commonest)} ended at {where}."


def _cause(problem: Problem, samples: Samples, candidates: Candidates, alpha: float) -> str:
    model, status = problem.space.model, candidates.status[0]
    lower = " If you chose alpha, a smaller one may have a minimum." if alpha else ""
    rows = samples.rows.take((0, slice(samples.count[0])))
    collapsed = int((status == Status.UNBOUNDED).sum())
    if np.mean(status == Status.SPURIOUS) > 0.5:
        return (
            f"The formula is no density where the search leads. {NORMALISE} If it cancels or "
            "overflows there, write it with log1p, expm1 or logaddexp, or narrow the constraints."
        )
    ended = ~np.isin(status, (Status.INVALID, Status.SPURIOUS))
    perfect = ended & (candidates.nats[0] < 1e-3)
    if (
        model.discrete
        and problem.space.layout.columns
        and (perfect | (status == Status.DRIFTED)).any()
    ):
        return (
            "The coefficients run to infinity: the predictors separate the outcomes "
            "in the rows that the fit believes, so that a steeper fit is always better." + lower
        )
    if (
        problem.space.layout.censored
        and PREDICTORS in rows.known
        and (status == Status.DRIFTED).any()
    ):
        return (
            "The coefficients run to infinity, as they do when all rows of a level are censored on "
            "one side. Merge such a level with another, or leave out its rows."
        )
    if (status == Status.INVALID).all():
        return (
            "The objective or its derivatives are not finite at any start. Check that "
            "the rows are inside the support, that ∫f^(1+alpha) is finite, or give `start`."
        )
    if collapsed:
        subject = (
            f"`{model.spread}` collapsed towards 0" if model.spread else "The density collapsed"
        )
        return (
            f"{subject} in {collapsed} of {len(status)} starts. {_ties(rows, samples)}"
            "A narrower spike on a few rows always scores better. Try a simpler model; if the "
            "values are rounded, a discrete family; if the spread is known, `fixed`." + lower
        )
    network = ' For a network, whose weights are never all determined, pass solver="lbfgs".'
    return (
        "The objective is flat, or keeps falling, in some direction, so the data do not "
        "determine every parameter. Fix or remove one, or give `start`."
        + lower
        + (
            ""
            if problem.limited
            or (model.predicted and not curve_of(model))
            or problem.space.layout.event
            else network
        )
    )


def _ties(rows: Rows, samples: Samples) -> str:
    values, which = np.unique(rows.y, axis=0, return_inverse=True)
    counts = np.bincount(which.ravel(), rows.weight)
    if counts.max() < max(2, 0.1 * counts.sum()):
        return ""
    value = np.round(values[counts.argmax()] + samples.origin.y[0], 12)
    return f"{counts.max():g} of {counts.sum():g} values of `y` equal {value}. "
