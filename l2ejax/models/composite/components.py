"""A mixture's parameters, taken apart by component."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from l2ejax.execution.arrays import library
from l2ejax.inputs.rows import PREDICTORS
from l2ejax.models.base import Params


def split(params: Params, axes: int = 0) -> tuple[Params, Params]:
    """The values that have a component axis after so many others, and those that are shared."""
    stacked = {
        name: value
        for name, value in params.items()
        if name != PREDICTORS and np.ndim(value) > axes
    }
    return stacked, {name: value for name, value in params.items() if name not in stacked}


def as_groups(params: Params, axes: int) -> Params:
    """The components as one more leading axis, along which the shared values broadcast."""
    expand_dims, shared = library(params).expand_dims, split(params, axes)[1]
    return params | {name: expand_dims(value, axes) for name, value in shared.items()}


def each(function: Callable[[Params], Any], params: Params) -> Any:
    """Stack `function` of each component's parameters. Its share of the mass is `weights`."""
    stacked, shared = split(params)
    return jax.vmap(lambda own: function({**shared, **own}))(stacked)


def one(params: Params, index: Any) -> Params:
    """The parameters of one component."""
    stacked, shared = split(params)
    return {**shared, **{name: jnp.asarray(value)[index] for name, value in stacked.items()}}
