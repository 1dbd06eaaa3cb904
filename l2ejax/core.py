"""The objective, the solver and the covariance as pure functions, for `jit`, `vmap` and `grad`.

They need float64, so call them under `jax.enable_x64(True)`. They do not check values, search
among starts or choose α: `l2ejax.fit` does that.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from l2ejax.criteria.evaluation import evaluate, row_terms
from l2ejax.criteria.objective import Objective, Setting, Sums
from l2ejax.errors import InputError
from l2ejax.execution.arrays import repeated, taken
from l2ejax.execution.stalls import unstalled
from l2ejax.inputs.rows import PREDICTORS, Layout, Rows
from l2ejax.models.base import Model, Params
from l2ejax.models.nesting import flattened, nested
from l2ejax.models.quick_fits import has_quick_fit
from l2ejax.models.space import Space, relabelled
from l2ejax.models.values import named_values
from l2ejax.search.concentration import TrimmedRows
from l2ejax.search.descent import GAIN, ITERATIONS, top_level
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.search.solving import Descents, answer
from l2ejax.solvers.status import Status

__all__ = ["Solution", "covariance", "objective", "solve"]

Values = Mapping[str, Any]
_CONCENTRATIONS = 4


class Solution(NamedTuple):
    """What `solve` returns: a pytree of JAX arrays."""

    params: Params
    """The free parameters. Their derivatives follow from the implicit function theorem."""
    converged: Array
    """Whether they are a local minimum with a positive definite Hessian."""


def objective(
    model: Model,
    params: Values,
    y: Any,
    X: Any = None,
    *,
    alpha: Any,
    fixed: Values | None = None,
    sample_weight: Any = None,
) -> Array:
    """∫f^(1+α) − (1 + 1/α)·mean f(yᵢ)^α at `params`, or the mean of −log f at α = 0.

    Examples:
        >>> import jax
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> with jax.enable_x64(True):
        ...     value = l2.core.objective(l2.Normal(), {"loc": 27.0, "scale": 5.0}, time, alpha=1)
        >>> print(f"{value:.3f}")
        -0.054
    """
    target, rows, setting = _problem(model, y, X, alpha, fixed, sample_weight)

    @unstalled
    def mean_loss(params: Params) -> Array:
        theta = target.space.unconstrain(params)[None, None]
        loss = row_terms(target, theta, rows.take(None), setting, 0).loss[0, 0]
        return jnp.average(loss, weights=rows.weight)

    loss = mean_loss(_floats(model, params))
    return loss - jnp.where(setting.alpha > 0, 1 / jnp.maximum(setting.alpha, 1e-150), 0)


def solve(
    model: Model,
    y: Any,
    X: Any = None,
    *,
    alpha: Any,
    start: Values | None = None,
    fixed: Values | None = None,
    sample_weight: Any = None,
    iterations: int = ITERATIONS,
) -> Solution:
    """Descend from one start to a local minimum, by the trust-region Newton method of `fit`.

    Args:
        start: A value for every free parameter. A built-in model can do without, and then starts
            from a fit to the half of the rows that it explains best. For restarts, `vmap` over it.

    Examples:
        >>> import jax
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> with jax.enable_x64(True):
        ...     found = l2.core.solve(l2.Normal(), time, alpha=1)
        >>> print("{loc:.1f} {scale:.1f}".format(**found.params))
        27.3 4.7
    """
    target, rows, setting = _problem(model, y, X, alpha, fixed, sample_weight)
    space = target.space
    given = None if start is None else _floats(model, start)

    @unstalled
    def descended(rows: Rows, setting: Setting, start: Params | None) -> tuple[Array, ...]:
        first = space.unconstrain(start) if start else _concentrated(space, rows, setting.fixed)
        theta, rows = first[None, None], rows.take(None)
        level = top_level(target, theta, setting.fixed, rows)
        descents = Descents(target, rows, setting._replace(level=level), None)
        state = descents.traced(descents.begun(theta, 4 * GAIN), iterations)
        return taken((answer(state), state.status, level), (0, 0))

    minimum, status, level = descended(*lax.stop_gradient((rows, setting, given)))

    def slope(theta: Array) -> Array:
        return _sums(target, theta, rows, setting._replace(level=level), 1).mean().gradient

    def undo(linear: Any, change: Array) -> Array:
        return jnp.linalg.solve(jax.jacfwd(linear)(change), change)

    @unstalled
    def differentiable() -> Params:
        theta = lax.custom_root(slope, minimum, lambda _, theta: theta, undo)
        params = relabelled(model, setting.fixed | space.constrain(theta), 0)
        return {name: params[name] for name in space.slots}

    free = differentiable()
    free = nested(model.nesting, {name: free[name] for name in space.slots})
    return Solution(free, status == Status.CONVERGED)


def covariance(
    model: Model,
    params: Values,
    y: Any,
    X: Any = None,
    *,
    alpha: Any,
    fixed: Values | None = None,
    sample_weight: Any = None,
) -> Array:
    """The sandwich H⁻¹KH⁻¹/n over the free parameters, flattened in the model's order.

    Examples:
        >>> import jax
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> with jax.enable_x64(True):
        ...     params = l2.core.solve(l2.Normal(), time, alpha=0).params
        ...     matrix = l2.core.covariance(l2.Normal(), params, time, alpha=0)
        >>> print(f"{matrix.item(0):.2f}")
        1.72
    """
    target, rows, setting = _problem(model, y, X, alpha, fixed, sample_weight)
    space = target.space

    def flat(theta: Array) -> Array:
        return jnp.concatenate([value.ravel() for value in space.constrain(theta).values()])

    @unstalled
    def sandwich(params: Params) -> Array:
        theta = space.unconstrain(params)
        level = lax.stop_gradient(
            top_level(target, theta[None, None], setting.fixed, rows.take(None))
        )
        sums = _sums(target, theta, rows, setting._replace(level=level), 3)
        bread = jnp.linalg.solve(sums.hessian, jax.jacfwd(flat)(theta).T)
        return bread.T @ sums.meat @ bread

    return sandwich(_floats(model, params))


def _sums(target: Objective, theta: Array, rows: Rows, setting: Setting, order: int) -> Sums:
    return taken(evaluate(target, theta[None, None], rows.take(None), setting, order), (0, 0))


def _floats(model: Model, values: Values) -> Params:
    return {name: jnp.asarray(v, float) for name, v in flattened(model.nesting, values).items()}


def _problem(
    model: Model, y: Any, X: Any, alpha: Any, fixed: Values | None, sample_weight: Any
) -> tuple[Objective, Rows, Setting]:
    if jnp.result_type(float) != jnp.float64:
        raise TypeError("l2ejax.core needs float64. Call it inside `with jax.enable_x64(True):`.")
    if not model.smooth:
        raise InputError(f"{model!r} has kinks, which Newton's method cannot follow. Use `fit`.")
    y = jnp.asarray(y, float)
    known = {} if X is None else {PREDICTORS: jnp.asarray(X, float).reshape(len(X), -1)}
    layout = Layout(y.shape[1:], None if X is None else known[PREDICTORS].shape[1])
    declared, given = model.declare(layout), named_values(model, layout, fixed, "fixed")
    shared = {}
    for name, parameter in declared.items():
        if (value := given.get(name, parameter.default)) is not None:
            value = jnp.asarray(value, float)
            if value.ndim > len(parameter.shape):
                known[name] = value
            else:
                shared[name] = jnp.broadcast_to(value, parameter.shape)
    weight = jnp.ones(len(y)) if sample_weight is None else jnp.asarray(sample_weight, float)
    target = Objective(Space(model, layout, frozenset(given)))
    return target, Rows(y, known, weight), Setting(shared, jnp.asarray(alpha, float), 0.0)


def _concentrated(space: Space, rows: Rows, fixed: Params) -> Array:
    """A fit to the rows with central y, refitted a few times to the better half."""
    if not has_quick_fit(space.model):
        raise InputError(f"{space.model!r} offers no start of its own here. Give `start`.")
    problem = Problem(space, fixed, {}, None, 0, smooth=True)
    task = TrimmedRows.cores(problem, Samples(rows.take(None)))
    gap = jnp.abs(rows.y - jnp.median(rows.y, axis=0)).reshape(len(rows.y), -1)
    central = task.kept((gap / (gap.mean(0) + 1e-300)).max(1)[None, None])
    first = task.begun(central, jnp.zeros((1, 1, space.size)))
    return repeated(task.stepped, first, _CONCENTRATIONS).theta[0, 0]
