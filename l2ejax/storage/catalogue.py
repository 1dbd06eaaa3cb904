"""The built-in models, criteria and penalties, by the names and arguments in a file."""

from dataclasses import fields
from typing import Any

import l2ejax
from l2ejax.criteria.base import Criterion
from l2ejax.criteria.penalties import Penalty
from l2ejax.errors import InputError
from l2ejax.models.base import Model
from l2ejax.models.declared.density import Density
from l2ejax.search.problem import Shrinkage


def model_entry(model: Model) -> dict[str, Any] | None:
    """None for a model with any of the user's own code in it."""
    kind = type(model)
    if kind is Density or _public(kind.__name__, Model) is not kind:
        return None
    entry = _entry(model)
    for name, value in entry.items():
        if isinstance(value, Model):
            entry[name] = model_entry(value)
        if value is not None and (entry[name] is None or callable(value)):
            return None
    return entry


def criterion_entry(criterion: Criterion) -> dict[str, Any]:
    """A function among the arguments, as of `rank_weights`, is recorded only as being one."""
    return {name: "function" if callable(v) else v for name, v in _entry(criterion).items()}


def shrinkage_entry(shrinkage: Shrinkage) -> dict[str, Any]:
    penalty, folds, freedom, x_scale, y_scale = shrinkage
    found = {"folds": folds, "effective_df": freedom, "x_scale": x_scale, "y_scale": y_scale}
    return {"penalty": _entry(penalty), **found}


def built_shrinkage(entry: dict[str, Any]) -> Shrinkage:
    found = (entry[key] for key in ("folds", "effective_df", "x_scale", "y_scale"))
    return Shrinkage(_built(entry["penalty"], Penalty), *found)


def built_model(entry: dict[str, Any]) -> Model:
    parts = {name: built_model(v) if isinstance(v, dict) else v for name, v in entry.items()}
    return _built(parts, Model)


def built_criterion(entry: dict[str, Any]) -> Criterion:
    return _built({name: _lost if v == "function" else v for name, v in entry.items()}, Criterion)


def _public(name: str, base: type) -> Any:
    """The exported subclass of `base` with this name, or None. A file can build nothing else."""
    found = getattr(l2ejax, name, None)
    return found if isinstance(found, type) and issubclass(found, base) else None


def _entry(value: Any) -> dict[str, Any]:
    arguments = {field.name: getattr(value, field.name) for field in fields(value)}
    return {"name": type(value).__name__, **arguments}


def _built(arguments: dict[str, Any], base: type) -> Any:
    name = arguments.pop("name")
    if (kind := _public(name, base)) is None:
        raise InputError(f"this version has no {base.__name__.lower()} {name!r}")
    return kind(**arguments)


def _lost(*_: Any) -> Any:
    raise InputError("This criterion had a function, which its file does not hold. Give it again.")
