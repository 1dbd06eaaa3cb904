"""Notice that a log density depends on y and x only through a residual, y − g(params, x).

Then x only moves the density, and all rows share one integral. If g is also a plane with an
intercept, the rows can be centred for the fit. The proof is a walk over the function's traced
operations, so it holds for every x and every value of the parameters.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from l2ejax.models.base import Params

_REARRANGING = {
    "slice",
    "squeeze",
    "reshape",
    "broadcast_in_dim",
    "concatenate",
    "unstack",
    "split",
}
_LINEAR_IN_ALL = {"add", "sub", "neg", "reduce_sum", "copy", "convert_element_type", *_REARRANGING}
_LINEAR_IN_EACH = {"mul", "dot_general"}
_LINEAR_IN_FIRST = {"div", "gather", "dynamic_slice"}


class Residual(NamedTuple):
    """The one value through which y and x reach a log density."""

    log_density: Callable[[Params, Array], Array]
    """(params, y) → log f with g left out."""
    value: Callable[[Params, Array, Array], Array]
    """(params, y, x) → the residual."""
    parameters: frozenset[str]
    """Those that it depends on."""
    plane: bool
    """Whether g is affine in x and the intercept together."""
    plain: bool
    """Whether g is the intercept itself."""

    def moved(self, params: Params, intercept: str, y_shift: Any, x_shift: Any) -> Array:
        """The intercept of a plane that has been moved with its rows."""

        def value(c: Array, y: Array, x: Array) -> Array:
            return self.value(params | {intercept: c}, y, x)

        zero = jnp.zeros(())
        by_c, by_y, by_x = jax.jacfwd(value, (0, 1, 2))(zero, zero, jnp.zeros(len(x_shift)))
        return params[intercept] - (by_y * y_shift + by_x @ x_shift) / jnp.where(by_c, by_c, 1)


class _Value(NamedTuple):
    """What is known of one traced value."""

    recipe: Hashable
    """Equal for values that are computed in the same way."""
    parameters: frozenset[str] = frozenset()
    shift: bool = False
    """It depends on x or the intercept, and not on y."""
    residual: Hashable = None
    """If it depends on y: the recipe of the residual, or of y itself, through which it does."""
    affine: bool = False
    """In that residual, or else in x and the intercept."""


def traced(log_density: Callable[..., Array], params: Params, y: Any, x: Any) -> core.ClosedJaxpr:
    """The operations of a function of (params, y, x), none hidden in a call."""
    with jax.disable_jit():
        return jax.make_jaxpr(log_density)(params, y, x)


def residual_of(
    function: core.ClosedJaxpr, names: list[str], intercept: str | None = None
) -> Residual | None:
    """The residual of a `traced` function, if x and the `intercept` do no more than move f."""
    jaxpr, names = function.jaxpr, sorted(names)
    *own, y, x = jaxpr.invars
    known = {y: _Value("y", residual="y", affine=True), x: _Value("x", shift=True, affine=True)}
    for var, name in zip(own, names, strict=True):
        known[var] = _Value(var, frozenset([name]), name == intercept, None, name == intercept)
    recipes: dict[Hashable, int] = {}
    residuals: dict[Hashable, tuple[Any, bool, bool]] = {"y": (y, True, False)}

    def read(atom: Any) -> _Value:
        if isinstance(atom, core.Literal):
            return _Value(np.asarray(atom.val).tobytes())
        return known.get(atom) or _Value(atom)

    equations = []
    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, [read(atom) for atom in equation.invars]
        # Operations with a body of their own are never taken to be equal.
        opaque = any(True for _ in core.jaxprs_in_params(equation.params))
        settings = id(equation) if opaque else repr(equation.params)
        recipe = recipes.setdefault((name, settings, *(v.recipe for v in inputs)), len(recipes))
        through = {value.residual for value in inputs} - {None}
        shift, affine = any(value.shift for value in inputs), _stays_affine(equation, inputs)
        if len(through) > 1:
            return None
        residual = next(iter(through), None)
        if shift and through:
            of_y, of_x = sorted(inputs, key=lambda value: value.shift)[-2:]
            if name not in ("add", "sub") or not of_y.affine or equation.outvars[0].aval.shape:
                return None
            plain = name == "sub" and of_y.recipe == "y" and of_x.recipe in own
            residuals[recipe] = equation.outvars[0], residuals[residual][1] and of_x.affine, plain
            shift, residual, affine = False, recipe, True
            operands = [
                core.Literal(np.zeros((), atom.aval.dtype), atom.aval) if value.shift else atom
                for atom, value in zip(equation.invars, inputs, strict=True)
            ]
            equation = equation.replace(invars=operands)
        parameters = frozenset().union(*(value.parameters for value in inputs))
        for index, out in enumerate(equation.outvars):
            known[out] = _Value((recipe, index), parameters, shift, residual, affine)
        equations.append(equation)
    if (last := read(jaxpr.outvars[0]).residual) is None:
        return None
    variable, plane, plain = residuals[last]
    count = max(
        (at + 1 for at, each in enumerate(jaxpr.eqns) if variable in each.outvars), default=0
    )

    def run(params: Params, y: Array, x: Any, **changes: Any) -> Array:
        changed = core.ClosedJaxpr(jaxpr.replace(**changes), function.consts)
        return core.jaxpr_as_fun(changed)(*(params[name] for name in names), y, x)[0]

    return Residual(
        lambda params, y: run(params, y, np.zeros(x.aval.shape, x.aval.dtype), eqns=equations),
        lambda params, y, x: run(params, y, x, outvars=[variable], eqns=jaxpr.eqns[:count]),
        known[variable].parameters,
        plane,
        plain,
    )


def _stays_affine(equation: Any, inputs: list[_Value]) -> bool:
    name = equation.primitive.name
    varying = [i for i, value in enumerate(inputs) if value.shift or value.residual is not None]
    linear = (
        name in _LINEAR_IN_ALL
        or (name in _LINEAR_IN_EACH and len(varying) == 1)
        or (name in _LINEAR_IN_FIRST and varying == [0])
    )
    if not (linear and all(inputs[i].affine for i in varying)):
        return False
    return all(jnp.issubdtype(out.aval.dtype, jnp.floating) for out in equation.outvars)
