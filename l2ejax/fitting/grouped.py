"""One fit with absorbed or random effects."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from l2ejax.criteria.dpd import DPD
from l2ejax.errors import InputError
from l2ejax.estimators.grouped import fit_grouped
from l2ejax.execution.place import working
from l2ejax.execution.threads import one_blas_thread
from l2ejax.fitting.options import checked_criterion, problem_for, request
from l2ejax.fitting.ranges import require_fittable
from l2ejax.inputs.groups import TermRows
from l2ejax.models.composite.regression import Regression
from l2ejax.models.composite.wrapper import wrappers
from l2ejax.models.composite.zero_inflated import ZeroInflated
from l2ejax.models.layers import mixture_of
from l2ejax.results.fit import Fit
from l2ejax.sources.opening import open_source

_INSTEAD = "Leave it out or, for a factor of few levels, write `C(name)` before the `|`."


def fit_groups(
    model: Regression,
    y: Any,
    X: Any,
    terms: list[TermRows],
    *,
    fixed: Mapping[str, Any],
    sample_weight: Any,
    groups: Any,
    missing: str,
    criterion: Any = None,
    seed: int = 0,
    **others: Any,
) -> Fit:
    """As `fit`, where each of the `terms` describes the rows that it will use."""
    criterion = checked_criterion(model, criterion)
    _refuse_unsuited(model, terms, criterion, fixed, others)
    offset = fixed.get("offset", 0.0)
    own = {**fixed, "offset": offset if np.ndim(offset) else np.full(len(X), offset)}
    with working(), one_blas_thread:
        source = open_source(y, X, request(model, own, sample_weight, missing))
        if source.layout.event or source.layout.censored:
            what = "a censored y" if source.layout.censored else "a y of several columns"
            raise InputError(f"Absorbed and random effects cannot take {what}.")
        problem, given = problem_for(model, source.layout, own, None, None, seed)
        require_fittable(problem, source, criterion)
        given |= {} if np.ndim(offset) else {"offset": np.float64(offset)}
        given = {name: value for name, value in given.items() if name in fixed}
        result = fit_grouped(problem, source, criterion, given, terms)
    return result if groups is None else result.clustered(groups)


def _refuse_unsuited(
    model: Regression, terms: list[TermRows], criterion: Any, fixed: Any, others: dict[str, Any]
) -> None:
    for name in others.keys() - {"penalty", "start", "restarts", "devices", "solver"}:
        raise TypeError(f"`fit_formula` has no option `{name}`.")
    for name in (name for name, value in others.items() if value is not None):
        raise InputError(f"A formula with absorbed or random effects takes no `{name}`. {_INSTEAD}")
    for name in fixed.keys() & {"coef", "intercept"}:
        raise InputError(f"With grouped effects, `fixed` cannot hold `{name}`. Use `offset(...)`.")
    if not isinstance(criterion, DPD) or criterion.alpha:
        raise InputError(
            f"Absorbed and random effects take the default criterion or `MLE()`, and not "
            f"{criterion!r}. {_INSTEAD}"
        )
    if mixture_of(model):
        raise InputError("Absorbed and random effects cannot take a Mixture.")
    inflated = any(isinstance(each, ZeroInflated) for each in (model.family, *wrappers(model)))
    if inflated and any(each.covaries is None for each in terms):
        raise InputError(
            "With ZeroInflated, `y ~ x | z` is ambiguous: in pscl, z predicts the zeros, and here "
            "its effects would be absorbed. For effects of z on the counts, write `y ~ x + C(z)` "
            "or `y ~ x + (1 | z)`."
        )
