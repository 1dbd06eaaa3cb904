"""Draw the samples of a study on the device. Each depends only on the seed and its own number."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.compiling import program
from l2ejax.errors import InputError
from l2ejax.execution.threads import overlapped
from l2ejax.fitting.many import varying
from l2ejax.inputs.censored import Censored
from l2ejax.inputs.rows import PREDICTORS, Layout
from l2ejax.inputs.tables import as_numbers
from l2ejax.models.base import Model, Params
from l2ejax.models.layers import can_sample
from l2ejax.models.nesting import flattened
from l2ejax.models.values import checked_values

_DRAWN_ROWS, _MOST_DRAWN = 2**15, 64
"""The rows, and the samples, in one call."""
_CENSORING_STREAM = 2**31
"""Far from the small numbers that splitting a sample's key uses."""


@dataclass(frozen=True)
class Contamination:
    """The last rows of every simulated sample come from another distribution.

    Args:
        share: Of the n rows, round(share·n) are contaminated.
        params: Their parameters. Any that is left out has its true value.
        model: Their model, if it is not the true one.
    """

    share: float
    params: Mapping[str, Any] = field(default_factory=dict)
    model: Model | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.share, Real) or not 0 <= float(self.share) <= 1:
            raise InputError(f"`share` must be a number from 0 to 1, not {self.share!r}.")
        if not isinstance(self.params, Mapping) or not isinstance(self.model, Model | None):
            raise TypeError("Give a share, a dict and perhaps a model: Contamination(0.1, {...}).")


class Sampler(NamedTuple):
    """`function(static, key, traced)` gives one sample's y, and its own X or None."""

    function: Callable[[Any, Array, Any], tuple[Array, Array | None]]
    static: Any
    traced: Any
    rows: int
    seed: int
    shared_x: Any = None
    censoring: Callable | None = None
    """The user's function of (key, y), through which each sample is passed."""

    def draw(self, replications: np.ndarray) -> tuple[np.ndarray, Any]:
        """`ys` and `X`, as `fit_many` takes them. Call it under `working()`."""
        # One size of call serves for any number, since another program might round differently.
        size = min(max(_DRAWN_ROWS // self.rows, 2), _MOST_DRAWN)
        numbers = np.resize(replications, (-(-len(replications) // size), size)).astype(np.uint32)
        draw = partial(_draw, self.function, self.static, self.censoring, self.seed, self.traced)
        parts = overlapped([partial(draw, part) for part in numbers])
        y, x = jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(replications)], *parts)
        return y, self.shared_x if x is None else x


@program(static_argnums=(0, 1, 2))
def _draw(function: Any, static: Any, censoring: Any, seed: Any, traced: Any, numbers: Any) -> Any:
    def one(number: Array) -> Any:
        key = jax.random.fold_in(jax.random.key(seed), number)
        y, x = function(static, key, traced)
        if censoring is None:
            return y, x
        observed = censoring(jax.random.fold_in(key, _CENSORING_STREAM), y)
        if not isinstance(observed, Censored):
            raise TypeError(
                "`censoring` must return `Censored`, such as Censored.right(time, event)."
            )
        return _with_rows(observed, len(y), "censoring"), x

    return jax.lax.map(one, numbers)


def from_function(function: Callable, rows: int, setting: Mapping[str, Any], seed: int) -> Sampler:
    """The user's own sampler. Floats and arrays are traced, so that new values compile nothing."""
    traced = {
        name: np.asarray(value)
        for name, value in setting.items()
        if isinstance(value, float | np.floating | np.ndarray | jax.Array | list)
    }
    others = tuple((name, value) for name, value in setting.items() if name not in traced)
    return Sampler(_by_function, (function, rows, others), traced, rows, seed)


def _by_function(static: Any, key: Array, traced: Params) -> tuple[Array, Array | None]:
    function, rows, others = static
    drawn = function(key, rows, **dict(others), **traced)
    y, x = drawn if isinstance(drawn, tuple) and len(drawn) == 2 else (drawn, None)
    return _with_rows(y, rows, "sampler"), None if x is None else _with_rows(x, rows, "sampler")


def _with_rows(value: Any, rows: int, argument: str) -> Any:
    if isinstance(value, Censored):
        return jax.tree.map(lambda end: _with_rows(end, rows, argument), value)
    array = jnp.asarray(value, float)
    if array.shape[:1] != (rows,):
        raise InputError(f"`{argument}` returned shape {array.shape}, but n is {rows} rows.")
    return array


def from_model(
    model: Model,
    truth: Mapping[str, Any],
    contamination: Contamination | None,
    X: Any,
    fixed: Mapping[str, Any],
    rows: int,
    seed: int,
) -> Sampler:
    """Draws from a model, at given predictors or at those that the function `X` draws."""
    known, design, columns = {}, X if callable(X) else None, None
    if design is not None:
        shape = jax.eval_shape(lambda: _with_rows(design(jax.random.key(0), rows), rows, "X")).shape
        columns = int(np.prod(shape[1:]))
    elif X is not None:
        x = np.atleast_1d(as_numbers(X, "X"))
        known[PREDICTORS] = x.reshape(len(x), -1)
        columns = known[PREDICTORS].shape[1]
    layout = Layout(_event(model, truth), columns)
    per_row = varying(model, layout, fixed)
    known |= {name: as_numbers(value, f"fixed[{name!r}]") for name, value in per_row.items()}
    for name, column in known.items():
        if len(column) != rows:
            argument = "X" if name == PREDICTORS else f"fixed[{name!r}]"
            raise InputError(f"`{argument}` has {len(column)} rows, but `n` is {rows}.")
    held = {name: value for name, value in fixed.items() if name not in per_row}
    values = checked_values(model, layout, held, "fixed")
    values |= checked_values(model, layout, truth, "truth")
    parts, clean = [(model, values, "truth")], rows
    if contamination is not None:
        other, argument = contamination.model or model, "contamination.params"
        own = checked_values(other, layout, contamination.params, argument)
        parts.append((other, values | own, argument))
        clean -= round(contamination.share * rows)
    completed = [_complete(*part, layout, known) for part in parts]
    static = tuple(part[0] for part in parts), design, rows
    return Sampler(_by_models, static, (completed, known, clean), rows, seed, None if design else X)


def _event(model: Model, truth: Mapping[str, Any]) -> tuple[int, ...]:
    """The shape of one y, which for most multivariate models is that of the location."""
    if model.dimension or not model.multivariate:
        return (model.dimension,) if model.dimension else ()
    return np.shape(flattened(model.nesting, truth).get(str(model.location), 0))[-1:] or (1,)


def _complete(model: Model, values: Params, argument: str, layout: Layout, known: Params) -> Params:
    if not can_sample(model):
        raise InputError(f"{model!r} cannot draw samples. Give it `sample`, or pass `sampler`.")
    declared = model.declare(layout)
    given = {name: entry.default for name, entry in declared.items() if name not in known} | values
    if absent := [name for name, value in given.items() if value is None]:
        raise InputError(f"`{argument}` needs a value for: {', '.join(absent)}.")
    return {name: np.asarray(value, float) for name, value in given.items() if name in declared}


def _by_models(static: Any, key: Array, traced: Any) -> tuple[Array, Array | None]:
    (models, design, rows), (params, known, clean) = static, traced
    x_key, y_key = jax.random.split(key)
    x = None if design is None else _with_rows(design(x_key, rows), rows, "X").reshape(rows, -1)

    def one(key: Array, position: Array, row: Params) -> Array:
        draws = [model.sample(row | own, key) for model, own in zip(models, params, strict=True)]
        return jnp.where(position < clean, draws[0], draws[-1]).astype(float)

    known = known if x is None else known | {PREDICTORS: x}
    return jax.vmap(one)(jax.random.split(y_key, rows), jnp.arange(rows), known), x
