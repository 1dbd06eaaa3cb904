"""Live objects from the stand-ins of release 0.1.0. This follows the engine, as they do not."""

import ast
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from inspect import Signature, signature
from pkgutil import resolve_name
from typing import Any

import numpy as np

import l2ejax
from l2ejax.criteria.dpd import DPD
from l2ejax.errors import FitError, InputError

_MOVED = {
    "data.design:": "formulas.design:",
    "data.inputs:": "inputs.checks:",
    "data.rows:": "inputs.rows:",
    "data.source:": "inputs.labels:",
    "data.terms:": "formulas.terms:",
    "data.": "sources.",
    "fitting.hellinger:": "results.hellinger:",
    "fitting.members:Members": "fitting.batch:BatchFitter",
    "models.declaration:": "models.declared.declaration:",
    "models.from_numpyro:": "models.declared.from_numpyro:",
    "search.problem:Solution": "search.problem:Answer",
    "studies.resampling:_Units": "studies.resampling:_Draws",
}
"""How a path "module:name" began, and how it does now. The first that matches counts."""
_LADDER = 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 0
"""The shares of its first α that the release's default tried in turn."""


def live(path: str) -> Any:
    """What a class or function of the package is now."""
    if isinstance(public := getattr(l2ejax, path.partition(":")[2], None), type):
        return public
    old = next(filter(path.startswith, _MOVED), "")
    return resolve_name(f"l2ejax.{_MOVED.get(old, '')}{path.removeprefix(old)}")


def builder(path: str) -> Callable[..., Any]:
    """What takes a record's values by name: its class, unless that now takes others."""
    kind = live(path)
    match kind.__name__:
        case "Pool" | "ProcessSource" | "Reader" | "Spares" | "StreamSource":
            return partial(_resumed, kind)
        case "Encoder":
            return partial(_encoder, kind)
        case "TrimmedFit":
            return _renaming(kind, "profile", "rank_weights")
        case "Fits":
            return partial(_fits, kind)
    return kind


def _resumed(kind: type, /, **attributes: Any) -> Any:
    """Without the constructor, which would read the rows."""
    made: Any = object.__new__(kind)
    vars(made).update(attributes)
    return made


def _renaming(kind: type, old: str, new: str) -> Callable[..., Any]:
    """The class, with the signature that it had before one of its values was renamed."""

    def build(**values: Any) -> Any:
        return kind(**{new if name == old else name: value for name, value in values.items()})

    taken = signature(kind).parameters.values()
    build.__signature__ = Signature([p.replace(name=old) if p.name == new else p for p in taken])  # type: ignore[attr-defined]
    return build


def _encoder(kind: type, **values: Any) -> Any:
    """The keys of its state had `_` for all that a name in Python cannot hold."""
    from l2ejax.formulas.names import _ALIAS, syntax, unaliased
    from l2ejax.formulas.terms import is_lookup  # no other fit depends on formulaic

    encoder = kind(**values)
    for factor in (*encoder.terms.response, *encoder.factors):
        for code in () if is_lookup(factor) else map(ast.unparse, ast.walk(syntax(factor.expr))):
            key = _ALIAS.sub(lambda name: re.sub(r"^(?=\d)|\W", "_", unaliased(name[0])), code)
            if key in encoder.state:
                encoder.state[code] = encoder.state[key]
    return encoder


def _fits(kind: type, member: Any, outcomes: Any, **others: Any) -> Any:
    """`member` is what fits one again: the refits of a bootstrap, or the fitter of a batch."""
    if hasattr(member, "member"):
        refit = member.member
    elif isinstance(member.criterion, DPD) and member.criterion.alpha is None:
        refit = partial(_by_old_default, member, outcomes)
    else:
        refit = member.fit
    return kind(member=partial(_with_stored_errors, refit, outcomes), outcomes=outcomes, **others)


def _with_stored_errors(refit: Callable[[int], Any], outcomes: Any, member: int) -> Any:
    """The release kept a member's standard errors alone. Their correlations are found again."""
    errors = (fit := refit(member)).errors
    if errors.factors is None:
        return fit
    with np.errstate(all="ignore"):
        ratio = outcomes.stderr[member] / np.sqrt(np.diag(errors.covariance))
    ratio, (back, middle) = np.where(np.isfinite(ratio), ratio, 1)[:, None], errors.factors
    stored = {"covariance": errors.covariance * ratio * ratio.T, "dof": outcomes.dof[member]}
    return replace(fit, errors=replace(errors, factors=(back * ratio, middle), **stored))


def _by_old_default(fitter: Any, outcomes: Any, member: int) -> Any:
    """A member as the release fitted it. Its objective tells at which α that was."""
    space, fits = fitter.problem.space, []
    first = min(0.5, 0.8 / space.dimension**0.5, outcomes.nobs[member] / (8 * space.size))
    for share in _LADDER:
        criterion = DPD(share * first, fitter.criterion.ranking)
        with suppress(FitError, InputError):
            fits.append(replace(fitter, criterion=criterion).fit(member))
    return min(fits, key=lambda fit: abs(fit.objective - outcomes.objective[member]))
