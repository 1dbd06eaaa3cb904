"""A mixture's parameters, taken apart by component."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from l2ejax.inputs.rows import PREDICTORS
from l2ejax.models.base import Params


def split(params: Params, row_axes: int = 0) -> tuple[Params, Params]:
    """The values that have a component axis, and those that all components share."""
    stacked = {
        name: jnp.asarray(value)
        for name, value in params.items()
        if name != PREDICTORS and jnp.ndim(value) > row_axes
    }
    return stacked, {name: value for name, value in params.items() if name not in stacked}


def each(function: Callable[[Params], Any], params: Params) -> Any:
    """Stack `function` of each component's parameters. Its share of the mass is `weights`."""
    stacked, shared = split(params)
    return jax.vmap(lambda own: function({**shared, **own}))(stacked)


def one(params: Params, index: Any) -> Params:
    """The parameters of one component."""
    stacked, shared = split(params)
    return {**shared, **{name: value[index] for name, value in stacked.items()}}
