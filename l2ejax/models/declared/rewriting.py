"""Changes to a user's function: loops that end, strong zeros, and powers computed once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from l2ejax.execution.jaxprs import Operation, changed, rewritten

Hold = Callable[[list[Array]], list[Array]]

MOST_ITERATIONS = 2000
"""An adaptive solver takes tens or hundreds of steps, but billions at absurd parameters."""


def limited(
    function: Callable[..., Any], shapes: Sequence[Any], hold: Hold = list
) -> Callable[..., Any]:
    """The function, except that a loop gives NaN once it has had `MOST_ITERATIONS`.

    Args:
        hold: Applied to a loop's state before each iteration, to stop some of its derivatives.
    """
    return jax.jit(changed(partial(_counted, hold), function, shapes))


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


def with_strong_zeros(value: Callable[..., Any], derivatives: Callable[..., Any], *at: Any) -> Any:
    """A value, and its derivatives if 0 times anything, and 0 over anything, were 0.

    In the chain rule that is the limit: (x/a)**n does not move with a where x is 0, nor does
    1/(1 + exp(a)) once that overflows. A derivative that is really infinite stays so.
    """
    both = jax.make_jaxpr(lambda *a: (value(*a), derivatives(*a)), return_shape=True)
    traced, results = both(*at)
    # The value's own operations come first. They stay as they are, for the derivatives too.
    equations, first = traced.jaxpr.eqns, traced.jaxpr.outvars[0]
    count = sum(k + 1 for k, each in enumerate(equations) if any(a is first for a in each.outvars))
    plain = set(map(id, equations[:count]))

    def change(equation: Any, operation: Operation) -> Operation | None:
        return operation if id(equation) in plain else _zero_first(equation, operation)

    found = core.jaxpr_as_fun(rewritten(traced, change))(*jax.tree.leaves(at))
    return jax.tree.unflatten(jax.tree.structure(results), found)


def with_shared_powers(function: Callable[..., Any], *shapes: Any) -> Callable[..., Any]:
    """The function, such that all the derivatives of a power come from its one value."""
    return changed(_shared_power, function, shapes)


def _zero_first(equation: Any, operation: Operation) -> Operation | None:
    factors = {"mul": 2, "div": 1}.get(equation.primitive.name)
    if not factors or any(isinstance(atom, core.Literal) and atom.val for atom in equation.invars):
        return None

    def strong(*values: Array) -> list[Array]:
        (result,) = operation(*values)
        return [jnp.where((values[0] == 0) | (values[factors - 1] == 0), 0, result)]

    return strong


def _shared_power(equation: Any, _: Operation) -> Operation | None:
    return (lambda x, y: [_power(0, x, y)]) if equation.primitive.name == "pow" else None


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _power(less: int, x: Array, y: Array) -> Array:
    """x to the power y − `less`."""
    if not less:
        return jax.lax.pow(x, y)
    at_zero = jnp.where(y > less, 0.0, jnp.where(y == less, 1.0, jnp.inf))
    return jnp.where(x == 0, at_zero, _power(less - 1, x, y) / x)


@partial(_power.defjvp, symbolic_zeros=True)
def _power_jvp(less: int, at: tuple[Array, Array], moves: tuple[Any, Any]) -> tuple[Array, Any]:
    (x, y), value = at, _power(less, *at)
    slopes = (y - less) * _power(less + 1, x, y), jnp.log(jnp.where(x == 0, 1, x)) * value
    terms = zip(moves, slopes, strict=True)
    return value, sum(move * slope for move, slope in terms if type(move) is not SymbolicZero)
