"""Ask a model about many sets of parameters at once, whether its method is array code or JAX.

A complex value stands for a real one and its derivative, as in `Space.natural_jacobian`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.scipy.special
import numpy as np
import scipy.special

from l2ejax.execution.arrays import Arr, library
from l2ejax.execution.kernels import over_groups
from l2ejax.models.base import Model, Params

Method = TypeVar("Method", bound=Callable[..., Any])


def array_code(method: Method) -> Method:
    """Mark a method that takes leading axes and either library. An override is not marked."""
    method.is_array_code = True  # type: ignore[attr-defined]
    return method


def is_array_code(method: Callable[..., Any]) -> bool:
    return getattr(method, "is_array_code", False)


def special(*arrays: Arr) -> Any:
    """`scipy.special`, or JAX's like of it."""
    return scipy.special if library(arrays) is np else jax.scipy.special


def translated(model: Model, params: Params, y_shift: Arr, x_shift: Arr) -> Params:
    """`Model.translate`, where every value has the leading axes of `x_shift`. They broadcast."""
    axes = np.ndim(x_shift) - 1
    if is_array_code(model.translate) or type(model).translate is Model.translate:
        return model.translate(params, y_shift, x_shift)
    if library(y_shift, x_shift) is np and not (np.any(y_shift) or np.any(x_shift)):
        return params
    return params | with_slopes(_translate, model, (params, y_shift, x_shift), axes)


def with_slopes(function: Callable[[Any, Any], Any], static: Any, values: Any, axes: int) -> Any:
    """`over_groups`, which also carries any imaginary parts through the function's derivative."""
    if library(values) is not np:
        return over_groups(function, static, values, axes)
    values = jax.tree.map(np.asarray, values)
    parts = jax.tree.map(np.real, values), jax.tree.map(np.imag, values)
    found, slopes = over_groups(_differentiated, (function, static), parts, axes)
    if not any(map(np.iscomplexobj, jax.tree.leaves(values))):
        return found
    return jax.tree.map(lambda value, slope: value + 1j * slope, found, slopes)


def _differentiated(static: tuple[Callable, Any], parts: tuple[Any, Any]) -> Any:
    return jax.jvp(partial(static[0], static[1]), parts[:1], parts[1:])


def _translate(model: Model, values: tuple[Params, Arr, Arr]) -> Params:
    return model.translate(*values)
