"""What a fit reads from a new frame beside its X: the response, the groups, or one column."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from l2ejax.errors import InputError
from l2ejax.formulas.design import Encoder, with_constant
from l2ejax.formulas.groups import positions
from l2ejax.formulas.names import quoted
from l2ejax.formulas.terms import CENSORINGS, mentioned
from l2ejax.formulas.variables import Frame, kind, plain
from l2ejax.inputs.groups import Effects, Places
from l2ejax.inputs.tables import listed


def response(encoder: Encoder, frame: Any) -> tuple[Any, dict[str, np.ndarray]]:
    """A new frame's y, and the trials if its left side has failures too."""
    new, factors = Frame.open(frame, "data"), encoder.terms.response
    if not factors:
        raise InputError("The response's code is not a known transform. Load with trust=True.")
    read = [k for k, called in mentioned(factors).items() if k in new.columns and not called]
    kinds = {name: kind(new[name]) for name in read}
    reader, names = replace(encoder, kinds=kinds | encoder.kinds), list(kinds)
    remedy = "Fill in or remove such rows." if encoder.missing == "raise" else None
    every = np.ones(new.count, dtype=bool)
    keep = new.complete(names, every, remedy, reader.columns(encoder.terms.ends))
    y = reader.numbers(factors, reader.scope(new, names, keep))
    if encoder.terms.censoring:
        return CENSORINGS[encoder.terms.censoring](*y.T), {}
    return (y[:, :1], {"trials": y.sum(1)}) if encoder.sums.get("trials") == factors else (y, {})


def places(encoder: Encoder, frame: Any, effects: Effects, *, typical: bool) -> list[Places]:
    """The groups of a new frame's rows. If they are to be `typical`, it needs no labels."""
    new, found = Frame.open(frame, "X"), []
    every = np.ones(new.count, dtype=bool)
    for (term, encoders), fitted in zip(encoder.groups, effects.terms, strict=True):
        codes, keep = np.full(new.count, -1), every
        if not typical:
            remedy = "Fill in or remove such rows." if encoder.missing == "raise" else None
            keep = new.complete(term.columns, every, remedy)
            codes[keep] = positions(term, new, keep, fitted.levels)
        columns = [with_constant(each, each(frame)[0]) for each in encoders] or [every[:, None]]
        found.append(Places(codes, np.where(keep[:, None], np.hstack(columns), np.nan)))
    return found


def column(encoder: Encoder, name: Any, frame: Any) -> tuple[Any, Callable[[Any], dict[str, Any]]]:
    """A column that is used, and a function that gives the frame with others in its place."""
    used = list(dict.fromkeys(chain(*(each.columns(each.factors) for each in encoder.every))))
    if name not in used:
        raise InputError(f"The predictors use no column {name!r}. They use {listed(used)}.")
    new = Frame.open(frame, "X")
    wanted = [*used, *(label for term, _ in encoder.groups for label in term.columns)]
    columns = {each: new[each] for each in wanted if each in new.columns}
    return new[name], lambda values: columns | {name: pd.Series(values, range(new.count))}


def levels_of(encoder: Encoder, name: str) -> list[Any] | None:
    """Those of a column that is a category, or that a term makes one."""
    for each in encoder.every:
        for code, (_, state) in each.spec.encoder_state.items():
            whole = code == name or re.match(rf"C\({re.escape(quoted(name))}[,)]", code)
            if whole and state.get("categories") is not None:
                return list(state["categories"])
    content = next(each.kinds[name] for each in encoder.every if name in each.kinds)
    if content in ("date", "duration", "period"):
        raise InputError(f"`{name}` holds {content}s. Use `contrast` for two of them.")
    if content not in ("text", "category", "boolean"):
        return None
    if encoder.fitted is None:
        raise InputError(f"`{name}` has no term of its own. Use `contrast` for two of its levels.")
    return pd.factorize(encoder.fitted[name], sort=True)[1].tolist()


def labels(frame: Any, name: str) -> Any:
    """A new frame's column of this name, or None."""
    new = Frame.open(frame, "X")
    return np.asarray(plain(new[name]), object) if name in new.columns else None
