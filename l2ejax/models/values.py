"""The one check of the values that a user gives to a model's parameters."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np
from numpyro.distributions import constraints

from l2ejax.errors import InputError
from l2ejax.inputs.rows import Layout
from l2ejax.inputs.tables import as_numbers
from l2ejax.models.base import Model, Parameter, Params
from l2ejax.models.bijections import is_angle
from l2ejax.models.nesting import flattened
from l2ejax.models.space import limits


def checked_values(
    model: Model, layout: Layout, values: Any, argument: str, *, per_row: bool = False
) -> Params:
    """Values for any of the parameters, as arrays that meet their constraints.

    Args:
        per_row: Whether a value may have a leading axis of rows.
    """
    declared = model.declare(layout)
    return {
        name: _value(value, f"{argument}[{name!r}]", declared[name], per_row=per_row)
        for name, value in named_values(model, layout, values, argument).items()
    }


def completed_values(model: Model, layout: Layout, checked: Params, argument: str) -> Params:
    """A value for every parameter, with the defaults of those that have one."""
    declared = model.declare(layout)
    for name, parameter in declared.items():
        if name not in checked and parameter.default is None:
            raise InputError(
                f"`{argument}` lacks {name!r}. The parameters are: {', '.join(declared)}."
            )
    return {
        name: checked[name] if name in checked else np.full(shape, default, float)
        for name, (_, shape, default) in declared.items()
    }


def named_values(model: Model, layout: Layout, values: Any, argument: str) -> Params:
    """The values under their flat names, all of which are the model's. They may be traced."""
    declared = model.declare(layout)
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise TypeError(f"`{argument}` must be a dict from parameter names to values.")
    values = flattened(model.nesting, values)
    for name in values:
        if name not in declared:
            close = "".join(
                f" Did you mean {m!r}?" for m in get_close_matches(str(name), declared, 1)
            )
            raise InputError(
                f"`{argument}` names {name!r}, but the parameters are: {', '.join(declared)}."
                + close
            )
    return values


def _value(value: Any, argument: str, parameter: Parameter, *, per_row: bool) -> Any:
    array = np.array(as_numbers(value, argument))
    rowwise = per_row and array.ndim > len(parameter.shape)
    if rowwise and not parameter.shape:
        array = array.reshape(len(array), -1).squeeze(1) if array.size == len(array) else array
    shape = array.shape[:1] * rowwise + parameter.shape
    try:
        array = np.broadcast_to(array, shape)
    except ValueError:
        raise InputError(f"`{argument}` has shape {array.shape}, but needs {shape}.") from None
    # The input checks deal with a missing or infinite value in a row.
    bad = ~_allowed(array, parameter) & ~(rowwise & ~np.isfinite(array))
    if bad.any():
        place = f" at row {np.argwhere(bad)[0, 0]}" if rowwise else ""
        shown = array[bad][0] if parameter.constraint.event_dim == 0 else array.tolist()
        raise InputError(
            f"`{argument}` is {shown}{place}, but must be finite "
            f"and satisfy {parameter.constraint}."
        )
    return array[()]


def _allowed(array: np.ndarray, parameter: Parameter) -> np.ndarray:
    constraint = parameter.constraint
    if constraint is constraints.real or is_angle(constraint):
        return np.isfinite(array)
    low, high = limits(constraint)
    with np.errstate(invalid="ignore"):
        inside = np.asarray(constraint(np.nan_to_num(array)))
    inside = inside.reshape(inside.shape + (1,) * (array.ndim - inside.ndim))
    return inside & np.isfinite(array) & (low <= array) & (array <= high)
