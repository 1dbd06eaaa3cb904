"""Parameters that users declare, perhaps in nested dicts, lists and tuples.

The engine sees flat names such as `layers.0.weight`. A `Nesting` has the user's containers with
those names as leaves, and converts between the two forms.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpyro.distributions import constraints

from l2ejax.errors import InputError
from l2ejax.inputs.rows import PREDICTORS
from l2ejax.models.base import Nesting, Parameter, Params

_CONTAINERS = (Mapping, list, tuple)


def declared(parameters: Any) -> tuple[dict[str, Parameter], Nesting]:
    """Each parameter by its flat name, and the nesting of those that are in containers."""
    if not isinstance(parameters, Mapping) or not parameters:
        raise TypeError("`parameters` must be a dict from each name to its numpyro constraint.")
    flat: dict[str, Parameter] = {}

    def walk(name: str, entry: Any) -> Any:
        if isinstance(entry, _CONTAINERS) and entry and not _is_pair(entry):
            return _like(entry, [walk(f"{name}.{key}", part) for key, part in _items(entry)])
        if name in flat:
            raise InputError(f"Two parameters have the name {name!r}. Rename one.")
        flat[name] = _parameter(name, entry)
        return name

    tree = {name: walk(name, entry) for name, entry in parameters.items()}
    return flat, {name: branch for name, branch in tree.items() if branch != name}


def nested(nesting: Nesting, flat: Mapping[str, Any]) -> Params:
    """Values by flat name, in the user's containers. One that is absent there is None."""

    def build(branch: Any) -> Any:
        if isinstance(branch, str):
            return flat.get(branch)
        return _like(branch, [build(part) for _, part in _items(branch)])

    roots = {leaf: name for name, branch in nesting.items() for leaf in _leaves(branch)}
    names = dict.fromkeys(roots.get(name, name) for name in flat)
    return {name: build(nesting[name]) if name in nesting else flat[name] for name in names}


def flattened(nesting: Nesting, values: Mapping[str, Any]) -> Params:
    """The inverse of `nested`. Some values may be absent or None, and flat names pass through."""
    flat: Params = {}

    def walk(name: str, branch: Any, value: Any) -> None:
        if isinstance(branch, _CONTAINERS) and isinstance(value, _CONTAINERS):
            branches = dict(_items(branch))
            for key, part in _items(value):
                if part is not None:
                    walk(f"{name}.{key}", branches.get(key), part)
        else:
            flat[name] = value

    for name, value in values.items():
        walk(name, nesting.get(name), value)
    return flat


def in_order(tree: Any, like: Any) -> Any:
    """`tree` with its dicts in the order of those in `like`. JAX sorts the ones that it traces."""
    if not isinstance(like, _CONTAINERS):
        return tree
    return _like(like, [in_order(tree[key], part) for key, part in _items(like)])


def _items(container: Any) -> Any:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def _like(container: Any, parts: list[Any]) -> Any:
    if isinstance(container, Mapping):
        return dict(zip(container, parts, strict=True))
    return getattr(container, "_make", type(container))(parts)


def _leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, _CONTAINERS):
        return [tree]
    return [leaf for _, part in _items(tree) for leaf in _leaves(part)]


def _is_pair(entry: Any) -> bool:
    """Whether this is (constraint, shape), and not a container of declarations."""
    if not isinstance(entry, tuple) or not isinstance(entry[0], constraints.Constraint):
        return False
    return not any(isinstance(leaf, constraints.Constraint) for leaf in _leaves(entry[1:]))


def _parameter(name: str, entry: Any) -> Parameter:
    parameter = Parameter(*entry) if isinstance(entry, tuple) and entry else Parameter(entry)
    if not isinstance(parameter.constraint, constraints.Constraint):
        raise TypeError(
            f"parameters[{name!r}] must be a numpyro constraint, such as constraints.positive, or "
            f"a pair (constraint, shape), not {entry!r}. Starting values go in `start`."
        )
    if name == PREDICTORS:
        raise InputError(f"The name {name!r} is kept for the predictors. Rename that parameter.")
    shape = tuple(int(size) for size in np.atleast_1d(parameter.shape))
    if len(shape) < parameter.constraint.event_dim:
        raise InputError(f"parameters[{name!r}] needs a shape: declare it as (constraint, shape).")
    return parameter._replace(shape=shape)
