"""Which columns of X a regression's parameters follow."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from l2ejax.errors import InputError
from l2ejax.inputs.tables import listed
from l2ejax.models.layers import Layer


def checked_columns(value: Any, argument: str) -> Any:
    """True for all, None for none, or a tuple of positions and names."""
    if value is None or isinstance(value, bool):
        return value or None
    entries = np.ravel(np.array(value, object)).tolist()
    kinds = Integral | str if argument != "scale_columns" else Integral
    if not all(isinstance(each, kinds) and not isinstance(each, bool) for each in entries):
        names = " or names" * (argument != "scale_columns")
        raise TypeError(f"`{argument}` must be True or the positions{names} of columns of `X`.")
    return tuple(each if isinstance(each, str) else int(each) for each in entries)


def checked_choices(columns: Any) -> tuple[tuple[str, Any], ...] | None:
    """A dict of those by parameter, as pairs, which can be hashed."""
    if not isinstance(columns, Mapping | tuple | None):
        raise TypeError('`columns` must be a dict by parameter, such as {"scale": [0, 2]}.')
    found = ((k, checked_columns(v, f"columns[{k!r}]")) for k, v in dict(columns or ()).items())
    return tuple(pair for pair in found if pair[1] is not None) or None


def positions(chosen: Any, names: Sequence[str] | None, parameter: str) -> Any:
    """The `chosen` columns, with each name replaced by its position among the `names` of X."""
    if chosen is True:
        return True
    for unknown in (each for each in chosen if isinstance(each, str) and each not in (names or ())):
        known = f"It has {listed(names)}." if names else "Pass a frame, or give positions."
        raise InputError(f"`X` has no column {unknown!r} for `{parameter}` to follow. {known}")
    return tuple(list(names or ()).index(at) if isinstance(at, str) else at for at in chosen)


def shown_columns(chosen: Any) -> str:
    if chosen is True:
        return "True"
    return str(list(chosen)) if len(chosen) < 6 else f"[{chosen[0]!r}, ..., {chosen[-1]!r}]"


def by_position(model: Any, names: Sequence[str] | None) -> Any:
    """The model, where any regression in it knows its columns by position."""
    if hasattr(model, "by_position"):
        return model.by_position(names)
    if isinstance(model, Layer) and (inner := by_position(model.inner, names)) is not model.inner:
        return model.mapped(lambda _: inner)
    return model
