"""One fit with smooth terms, or absorbed or random effects."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from l2ejax.criteria.dpd import DPD
from l2ejax.errors import InputError
from l2ejax.estimators.grouped import fit_grouped
from l2ejax.execution.place import working
from l2ejax.execution.threads import one_blas_thread
from l2ejax.fitting.options import checked_criterion, opened, problem_for
from l2ejax.fitting.ranges import require_recordable
from l2ejax.fitting.weights import with_clusters
from l2ejax.inputs.groups import Smooth, TermRows
from l2ejax.models.composite.regression import Regression
from l2ejax.models.composite.wrapper import wrappers
from l2ejax.models.composite.zero_inflated import ZeroInflated
from l2ejax.models.layers import mixture_of
from l2ejax.results.fit import Fit

_SUBJECT = "Smooth terms, and absorbed or random effects,"
_INSTEAD = "Leave it out, or write such a term as `bs(x, df=6)` or `C(name)`."


def fit_groups(
    model: Regression,
    y: Any,
    X: Any,
    terms: list[TermRows],
    smooths: list[Smooth],
    *,
    fixed: Mapping[str, Any],
    sample_weight: Any,
    groups: Any,
    missing: str,
    criterion: Any = None,
    seed: int = 0,
    weight_kind: str | None = None,
    **others: Any,
) -> Fit:
    """As `fit`, where each of the `terms` describes the rows that it will use."""
    criterion = checked_criterion(model, criterion)
    _refuse_unsuited(model, terms, criterion, fixed, others)
    if weight_kind == "precision" or (
        weight_kind == "sampling" and any(t.covaries is not None for t in terms)
    ):
        raise InputError(
            "Random effects take only frequencies as weights. Absorbed ones and smooth terms take "
            "sampling weights too, whose estimates are those of weighted least squares."
        )
    offset = fixed.get("offset", 0.0)
    own = {**fixed, "offset": np.full(len(X), offset)} if terms and not np.ndim(offset) else fixed
    with working(), one_blas_thread:
        source = opened(model, y, X, own, sample_weight, weight_kind, missing)[1]
        if source.layout.event or source.layout.censored:
            what = "a censored y" if source.layout.censored else "a y of several columns"
            raise InputError(f"{_SUBJECT} cannot take {what}.")
        problem, given = problem_for(model, source.layout, own, None, None, seed)
        require_recordable(problem, source, criterion)
        given |= {} if np.ndim(offset) else {"offset": np.float64(offset)}
        given = {name: value for name, value in given.items() if name in fixed}
        result = fit_grouped(problem, source, criterion, given, terms, smooths)
    return with_clusters(result, groups)


def _refuse_unsuited(
    model: Regression, terms: list[TermRows], criterion: Any, fixed: Any, others: dict[str, Any]
) -> None:
    for name in others.keys() - {"penalty", "start", "restarts", "devices", "solver"}:
        raise TypeError(f"`fit_formula` has no option `{name}`.")
    for name in (name for name, value in others.items() if value is not None):
        raise InputError(f"{_SUBJECT} take no `{name}`. {_INSTEAD}")
    for name in (name for name in fixed if name.endswith(("coef", "intercept"))):
        raise InputError(f"{_SUBJECT} take no `{name}` in `fixed`. Use `offset(...)`.")
    if not isinstance(criterion, DPD) or criterion.alpha:
        raise InputError(
            f"{_SUBJECT} take the default criterion or `MLE()`, and not {criterion!r}. {_INSTEAD}"
        )
    if mixture_of(model):
        raise InputError(f"{_SUBJECT} cannot take a Mixture.")
    inflated = any(isinstance(each, ZeroInflated) for each in (model.family, *wrappers(model)))
    if inflated and any(each.covaries is None for each in terms):
        raise InputError(
            "With ZeroInflated, `y ~ x | z` is ambiguous: in pscl, z predicts the zeros, and here "
            "its effects would be absorbed. For effects of z on the counts, write `y ~ x + C(z)` "
            'or `y ~ x + (1 | z)`. For the zeros, pass predictors={"zero_prob": "z"}.'
        )
