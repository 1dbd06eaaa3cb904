"""Absorbed and random effects as plain data."""

from typing import Any

import pandas as pd

from l2ejax.errors import InputError
from l2ejax.inputs.groups import Effects, TermEffects

_ARRAYS = "estimates", "rows", "weight", "covariance", "variance", "following"
_TOTALS = "typical", "typical_following", "log_likelihood", "size"


def effects_entry(effects: Effects) -> dict[str, Any]:
    terms = [
        {
            "name": term.name,
            "labels": {name: term.levels.get_level_values(name) for name in term.levels.names},
            "columns": list(term.columns),
            **{key: getattr(term, key) for key in _ARRAYS},
        }
        for term in effects.terms
    ]
    return {"terms": terms, **{key: getattr(effects, key) for key in _TOTALS}}


def built_effects(entry: dict[str, Any]) -> Effects:
    return Effects(tuple(map(_term, entry["terms"])), *(entry[key] for key in _TOTALS))


def _term(entry: dict[str, Any]) -> TermEffects:
    first, *more = (pd.Index(labels, name=name) for name, labels in entry["labels"].items())
    levels = pd.MultiIndex.from_arrays([first, *more]) if more else first
    if entry["estimates"].shape != (shape := (len(levels), len(entry["columns"]))):
        raise InputError(f"the effects of `{entry['name']}` must have shape {shape}")
    arrays = (entry[key] for key in _ARRAYS)
    return TermEffects(entry["name"], levels, tuple(entry["columns"]), *arrays)
