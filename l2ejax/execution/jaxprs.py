"""Read a traced function's operations, and replace some of them."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core

Operation = Callable[..., list[Array]]
Change = Callable[[Any, Operation], Operation | None]
"""From an equation and what it computes to a replacement, or to None to look inside it."""


def equations(jaxpr: Any) -> Iterator[Any]:
    """A program's operations, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def changed(change: Change, function: Callable[..., Any], shapes: Any) -> Callable[..., Any]:
    """The function `rewritten`, for arguments of these shapes."""
    traced, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    run, structure = core.jaxpr_as_fun(rewritten(traced, change)), jax.tree.structure(results)
    return lambda *values: jax.tree.unflatten(structure, run(*jax.tree.leaves(values)))


def rewritten(function: core.ClosedJaxpr, change: Change) -> core.ClosedJaxpr:
    """The function with `change` applied to its equations, at any depth. Repeats are merged."""
    jaxpr = function.jaxpr

    def operation(equation: Any) -> Operation:
        inputs = [core.Var(atom.aval) for atom in equation.invars]
        parts = {"constvars": [], "invars": inputs, "outvars": equation.outvars}
        alone = jaxpr.replace(eqns=[equation.replace(invars=inputs)], **parts)
        return core.jaxpr_as_fun(core.ClosedJaxpr(alone, []))

    def inside(setting: Any) -> Any:
        if type(setting) is tuple:
            return tuple(map(inside, setting))
        return rewritten(setting, change) if isinstance(setting, core.ClosedJaxpr) else setting

    def replaced(equation: Any) -> Operation:
        if equation.primitive is core.primitives.remat_p:  # it only saves memory, so open it
            inner = core.ClosedJaxpr(equation.params["jaxpr"], [])
            return core.jaxpr_as_fun(rewritten(inner, change))
        if (replacement := change(equation, operation(equation))) is not None:
            return replacement
        settings = {name: inside(value) for name, value in equation.params.items()}
        return operation(equation.replace(params=settings))

    def run(*arguments: Array) -> list[Array]:
        known = dict(zip(jaxpr.constvars, function.consts, strict=True))
        known.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> Array:
            return atom.val if isinstance(atom, core.Literal) else known[atom]

        def identity(atom: Any) -> Any:
            if isinstance(atom, core.Literal):
                return atom.aval, np.asarray(atom.val).tobytes()
            return id(known[atom])

        done: dict[Any, list[Array]] = {}
        for equation in jaxpr.eqns:
            settings = {
                name: value if isinstance(value, int | str | tuple) else id(value)
                for name, value in equation.params.items()
            }
            key = equation.primitive, *settings.items(), *map(identity, equation.invars)
            if equation.effects or key not in done:
                done[key] = replaced(equation)(*map(read, equation.invars))
            known.update(zip(equation.outvars, done[key], strict=True))
        return list(map(read, jaxpr.outvars))

    return jax.make_jaxpr(run)(*function.in_avals)
