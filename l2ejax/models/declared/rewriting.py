"""Replace some of a traced function's operations, such as loops that might never end."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

Operation = Callable[..., list[Array]]
Hold = Callable[[list[Array]], list[Array]]
Change = Callable[[Any, Operation], Operation | None]
"""From an equation and what it computes to a replacement, or to None to look inside it."""

MOST_ITERATIONS = 2000
"""An adaptive solver takes tens or hundreds of steps, but billions at absurd parameters."""


def rewritten(function: core.ClosedJaxpr, change: Change) -> core.ClosedJaxpr:
    """The function with `change` applied to its equations, at any depth."""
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

    def run(*arguments: Array) -> list[Array]:
        known = dict(zip(jaxpr.constvars, function.consts, strict=True))
        known.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> Array:
            return atom.val if isinstance(atom, core.Literal) else known[atom]

        for equation in jaxpr.eqns:
            if equation.primitive is core.primitives.remat_p:  # it only saves memory, so open it
                inner = core.ClosedJaxpr(equation.params["jaxpr"], [])
                replacement: Any = core.jaxpr_as_fun(rewritten(inner, change))
            elif (replacement := change(equation, operation(equation))) is None:
                settings = {name: inside(value) for name, value in equation.params.items()}
                replacement = operation(equation.replace(params=settings))
            results = replacement(*map(read, equation.invars))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    return jax.make_jaxpr(run)(*function.in_avals)


def limited(
    function: Callable[..., Any], shapes: Sequence[Any], hold: Hold = list
) -> Callable[..., Any]:
    """The function, except that a loop gives NaN once it has had `MOST_ITERATIONS`.

    Args:
        hold: Applied to a loop's state before each iteration, to stop some of its derivatives.
    """
    traced, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    run = core.jaxpr_as_fun(rewritten(traced, partial(_counted, hold)))
    return jax.jit(lambda *values: jax.tree.unflatten(jax.tree.structure(results), run(*values)))


def _counted(hold: Hold, equation: Any, _: Operation) -> Operation | None:
    if equation.primitive.name != "while":
        return None
    settings = equation.params
    test, body = (
        core.jaxpr_as_fun(rewritten(settings[name], partial(_counted, list)))
        for name in ("cond_jaxpr", "body_jaxpr")
    )
    first, second = settings["cond_nconsts"], settings["cond_nconsts"] + settings["body_nconsts"]

    def loop(*values: Array) -> list[Array]:
        def going(state: Sequence[Array]) -> Array:
            """Under `vmap` there is an answer for each entry of the leading axes."""
            return test(*values[:first], *state)[0]

        def advance(carry: Any) -> Any:
            count, state = carry[0], hold(carry[1])
            new, which = body(*values[first:second], *state), going(state)
            return count + 1, [_chosen(which, *pair) for pair in zip(new, state, strict=True)]

        _, state = jax.lax.while_loop(
            lambda carry: (carry[0] < MOST_ITERATIONS) & going(carry[1]).any(),
            advance,
            (0, list(values[second:])),
        )
        unfinished = going(state)
        return [
            _chosen(unfinished, jnp.nan, each) if jnp.issubdtype(each.dtype, jnp.floating) else each
            for each in state
        ]

    return loop


def _chosen(which: Array, new: Any, old: Array) -> Array:
    return jnp.where(which.reshape(which.shape + (1,) * (old.ndim - which.ndim)), new, old)


def with_strong_zeros(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's result if 0 times anything, and 0 over anything, were 0.

    In the chain rule that is the limit: (x/a)**n does not move with a where x is 0, nor does
    1/(1 + exp(a)) once that overflows. A derivative that is really infinite stays so.
    """
    traced, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
    found = core.jaxpr_as_fun(rewritten(traced, _zero_first))(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(results), found)


def _zero_first(equation: Any, operation: Operation) -> Operation | None:
    factors = {"mul": 2, "div": 1}.get(equation.primitive.name)
    if not factors or any(isinstance(atom, core.Literal) and atom.val for atom in equation.invars):
        return None

    def strong(*values: Array) -> list[Array]:
        (result,) = operation(*values)
        return [jnp.where((values[0] == 0) | (values[factors - 1] == 0), 0, result)]

    return strong
