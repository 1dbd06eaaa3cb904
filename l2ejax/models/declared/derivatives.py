"""Two derivatives, in either mode, for a user's function that JAX gives fewer.

The operations that lack them are found by trial and get rules of their own. A first derivative is
JAX's where there is one, in reverse or forward mode, and the second is a difference of the first.
The rest of the function stays exact, and an ODE is still solved once for all values of y.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun

from l2ejax.execution.jaxprs import Operation, rewritten
from l2ejax.models.declared.rewriting import limited
from l2ejax.models.nesting import in_order

_TRANSPARENT = frozenset({"jit", "scan", "cond", "closed_call"})
"""Operations whose derivatives are those of the operations inside them."""
_STEP = 1e-5
"""Relative. Near the cube root of the precision, which is best for a central difference."""
_FIRST_STEP = 1e-4
"""The same for a rule of fourth order, whose result is differenced again."""
_MOST_DIRECTIONS = 24
"""Up to so many share one forward pass. More go by argument, so that unused ones cost nothing."""


class Differentiable:
    """A function with the same values, and with derivatives wherever they can be had."""

    def __init__(self, function: Callable[..., Any]):
        self.function = function
        self._by_shape: dict[Any, Callable[..., Any]] = {}

    def __reduce__(self) -> Any:
        return Differentiable, (self.function,)

    def __call__(self, *arguments: Any) -> Any:
        return self._for(arguments)(*arguments)

    def needs_rules(self, *arguments: Any) -> bool:
        """Whether JAX lacks a derivative for such arguments, as it does for a solver."""
        return self._for(arguments) is not self.function

    def _for(self, arguments: Any) -> Callable[..., Any]:
        leaves, structure = jax.tree.flatten(arguments)
        key = structure, *((jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
        if key not in self._by_shape:
            self._by_shape[key] = self._mended(arguments)
        return self._by_shape[key]

    def _mended(self, arguments: Any) -> Callable[..., Any]:
        traced, shapes = jax.make_jaxpr(
            lambda *sorted_: self.function(*in_order(sorted_, arguments)), return_shape=True
        )(*arguments)
        if _twice_differentiable(jaxpr_as_fun(traced), traced.in_avals):
            return self.function
        run = jaxpr_as_fun(rewritten(traced, _with_rules))
        structure = jax.tree.structure(shapes)
        return lambda *given: jax.tree.unflatten(structure, run(*jax.tree.leaves(given)))


def _is_real(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def _of_reals(operation: Operation, values: Sequence[Any]) -> Callable[[dict], list[Array]]:
    """Its real results, as a function of some of its arguments by position."""

    def partly(some: dict[int, Array]) -> list[Array]:
        results = operation(*(some.get(at, value) for at, value in enumerate(values)))
        return list(filter(_is_real, results))

    return partly


def _reals(values: Sequence[Any]) -> dict[int, Array]:
    return {at: value for at, value in enumerate(values) if _is_real(value)}


def _traces(function: Callable[..., Any], shapes: Sequence[Any]) -> bool:
    try:
        jax.eval_shape(function, *shapes)
    except (NotImplementedError, TypeError, ValueError):  # JAX's ways to say that it has no rule
        return False
    return True


def _twice_differentiable(operation: Operation, shapes: Sequence[Any]) -> bool:
    def trial(*values: Array) -> Any:
        def total(reals: dict[int, Array]) -> Array:
            return sum(map(jnp.sum, _of_reals(operation, values)(reals)), jnp.zeros(()))

        def both(reals: dict[int, Array]) -> Any:
            slope = jax.linearize(total, reals)[1]
            return jax.linear_transpose(slope, reals)(jnp.ones(())), slope(reals)

        return jax.vmap(lambda reals: jax.jvp(both, (reals,), (reals,)))(
            {at: value[None] for at, value in _reals(values).items()}
        )

    return not _reals(shapes) or _traces(trial, shapes)


def _with_rules(equation: Any, operation: Operation) -> Operation | None:
    """The operation with the rules that it lacks, or None to leave it as it is."""
    shapes = [atom.aval for atom in equation.invars]
    if equation.primitive.name in _TRANSPARENT:
        return None
    # A custom rule forbids derivatives in what it closes over, which the first trial has checked.
    operation = partial(_holding, operation, equation.params.get("num_consts", 0))
    if _twice_differentiable(operation, shapes):
        return None
    if _is_odeint(equation):
        operation = limited(jaxpr_as_fun(equation.params["call_jaxpr"]), shapes, _holding_step)
    # A special function has no settings, and its arguments have no units to mislead a difference.
    expand = _first_order(operation, shapes, special=not equation.params)
    if expand is None:
        return None
    plain, expand = limited(operation, shapes), limited(expand, shapes)

    @jax.custom_jvp
    def reals(*values: Array) -> list[Array]:
        return list(filter(_is_real, plain(*values)))

    @jax.custom_jvp
    def expansion(*values: Array) -> Any:
        return expand(*values)

    @partial(reals.defjvp, symbolic_zeros=True)
    def _(values: Sequence[Array], tangents: Sequence[Any]) -> Any:
        results, jacobians = expansion(*values)
        return results, _changes(results, jacobians, _moving(tangents))

    @partial(expansion.defjvp, symbolic_zeros=True)
    def _(values: Sequence[Array], tangents: Sequence[Any]) -> Any:
        (results, jacobians), moving = expansion(*values), _moving(tangents)
        changes = _changes(results, jacobians, moving)
        step = _step([*(values[at] for at in moving), *results], [*moving.values(), *changes])

        def moved(by: Array) -> Any:
            point = [v + by * moving[at] if at in moving else v for at, v in enumerate(values)]
            return expansion(*point)[1]

        ends = jax.vmap(moved)(jnp.stack([step, -step]))
        bends = jax.tree.map(lambda pair: (pair[0] - pair[1]) / (2 * step), ends)
        return (results, jacobians), (changes, bends)

    def mended(*values: Array) -> list[Array]:
        smooth, held = iter(reals(*values)), plain(*jax.lax.stop_gradient(values))
        return [next(smooth) if _is_real(result) else result for result in held]

    return reals if all(_is_real(atom.aval) for atom in equation.outvars) else mended


def _holding(operation: Operation, count: int, *values: Array) -> list[Array]:
    return operation(*jax.lax.stop_gradient(values[:count]), *values[count:])


def _is_odeint(equation: Any) -> bool:
    """Whether this is JAX's ODE solver, whose steps are better differentiated than its own rule.

    That rule solves backwards in time, which is slow, and unstable for any solution that decays.
    """
    inner = equation.params.get("call_jaxpr")
    source = inner.jaxpr.debug_info.func_src_info if inner else ""
    return source.startswith("_odeint ")


def _holding_step(state: list[Array]) -> list[Array]:
    """The state of `odeint`'s loop, with no derivative through its choice of the step size."""
    count, y, slope, time, step, *interpolation = state
    return [count, y, slope, time, jax.lax.stop_gradient(step), *interpolation]


def _first_order(operation: Operation, shapes: Sequence[Any], *, special: bool) -> Any:
    """A function for the real results, and each one's Jacobians by argument; or None."""

    def at_once(mode: Callable[..., Any], *values: Array) -> Any:
        twice = lambda some: (_of_reals(operation, values)(some),) * 2  # noqa: E731
        return mode(twice, has_aux=True)(_reals(values))[::-1]

    def forward(at: int, *values: Array) -> list[Array]:
        return jax.jacfwd(lambda value: _of_reals(operation, values)({at: value}))(values[at])

    def by_differences(at: int, *values: Array) -> list[Array]:
        function, value = _of_reals(operation, values), values[at]
        step = _FIRST_STEP * jnp.where(value == 0, 1.0, abs(value))
        ends = jax.vmap(lambda by: function({at: value + by * step})[0])(jnp.array([-2, -1, 1, 2]))
        slope = (8 * (ends[2] - ends[1]) - (ends[3] - ends[0])) / (12 * step)
        return [jax.jacfwd(lambda value: slope * value)(value)]  # it acts on each entry alone

    few = sum(shape.size for shape in shapes) <= _MOST_DIRECTIONS
    for mode in [jax.jacrev] + [jax.jacfwd] * few:
        if _traces(partial(at_once, mode), shapes):
            return partial(at_once, mode)
    exact = {at: _traces(partial(forward, at), shapes) for at in _reals(shapes)}
    if not (special or all(exact.values())):
        return None

    def by_argument(*values: Array) -> Any:
        found = {at: (forward if exact[at] else by_differences)(at, *values) for at in exact}
        results = _of_reals(operation, values)({})
        return results, [{at: found[at][k] for at in found} for k in range(len(results))]

    return by_argument


def _moving(tangents: Sequence[Any]) -> dict[int, Array]:
    return {at: t for at, t in _reals(tangents).items() if not isinstance(t, SymbolicZero)}


def _changes(results: list[Array], jacobians: list[dict], moving: dict[int, Array]) -> list[Array]:
    return [
        sum((jnp.tensordot(own[at], t, t.ndim) for at, t in moving.items()), jnp.zeros_like(result))
        for result, own in zip(results, jacobians, strict=True)
    ]


def _step(values: list[Array], changes: list[Array]) -> Array:
    """How far to go along the changes, so that no value moves by more than `_STEP` of its size."""
    rates = [
        jnp.where(value != 0, abs(change / value), 0).max(initial=0)
        for value, change in zip(values, changes, strict=True)
    ]
    rate = reduce(jnp.fmax, rates)
    return _STEP / jnp.where(rate > 0, rate, 1.0)
