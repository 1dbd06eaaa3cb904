"""Keep programs from hanging a CPU.

jaxlib splits a large batch of matrix factorisations or solves over XLA's thread pool, and waits for
the parts on a thread of that same pool. Once every thread is waiting, nothing runs again.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from l2ejax.execution.jaxprs import Operation, changed, equations, rewritten
from l2ejax.execution.place import current_device, numpy_rules

_SPLIT_AT = 200_000  # floating-point operations
_OPERATIONS = {"cholesky": 1, "triangular_solve": 1, "lu": 1, "qr": 2, "eigh": 5, "svd": 10}
"""For each matrix, in units of its entries times its order."""


def may_stall(jaxpr: Any) -> bool:
    """Whether jaxlib would split some batch of matrices."""
    return any(map(_most_unsplit, equations(jaxpr)))


def _most_unsplit(equation: Any) -> int:
    """If jaxlib would split this operation, how many matrices it would not split; otherwise 0."""
    if not (operations := _OPERATIONS.get(equation.primitive.name)):
        return 0
    shape, entries = equation.invars[0].aval.shape, equation.invars[-1].aval.size
    count, work = math.prod(shape[:-2]), operations * entries * shape[-1]
    return max((_SPLIT_AT - 1) * count // work, 1) if count > 1 and work >= _SPLIT_AT else 0


def unsplit(function: Callable) -> Callable:
    """The same function, which a CPU runs with a loop over any batch that could hang it."""
    function = jax.jit(function)  # so that it is traced once

    def call(*args: Any) -> Any:
        if current_device().platform == "cpu" and may_stall(function.trace(*args).jaxpr):
            return changed(_looped, function, args)(*args)
        return function(*args)

    return call


def _looped(equation: Any, _: Operation) -> Operation | None:
    bind, settings = equation.primitive.bind, equation.params
    if equation.primitive.name == "custom_linear_solve":  # `rewritten` leaves its parts alone
        parts = settings["jaxprs"]
        parts = parts._make(each and rewritten(each, _looped) for each in parts)
        return partial(bind, **settings | {"jaxprs": parts})
    if not (most := _most_unsplit(equation)):
        return None
    batch = equation.invars[0].aval.shape[:-2]

    def loop(*stacks: Any) -> list[Any]:
        flat = [each.reshape(-1, *each.shape[-2:]) for each in stacks]
        found = jax.lax.map(lambda each: bind(*each, **settings), flat, batch_size=most)
        return [each.reshape(*batch, *each.shape[1:]) for each in jax.tree.leaves(found)]

    return loop


def unstalled(function: Callable) -> Callable:
    """The function `unsplit`, under a caller's `vmap` too.

    So are its derivatives, of any order and in either mode. Like all of l2ejax, it is traced with
    NumPy's broadcasting.
    """

    def call(*args: Any) -> Any:
        with numpy_rules():
            traced, shapes = jax.make_jaxpr(unsplit(function), return_shape=True)(*args)
        operands = (*traced.consts, *jax.tree.leaves(args))
        whole = jax.make_jaxpr(
            lambda consts, *rest: jax.core.eval_jaxpr(traced.jaxpr, consts, *rest)
        )(traced.consts, *jax.tree.leaves(args))
        results = _guard.bind(*map(jnp.asarray, operands), program=whole)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def _run(*args: Any, program: Any) -> list[Any]:
    return core.jaxpr_as_fun(program)(*args)


def _varying(program: Any, args: Sequence[Any], chosen: Sequence[int]) -> Callable:
    """The program as a function of the chosen arguments alone."""

    def run(*values: Any) -> list[Any]:
        given = dict(zip(chosen, values, strict=True))
        return _run(*(given.get(at, arg) for at, arg in enumerate(args)), program=program)

    return run


def _batched(args: Sequence[Any], axes: Sequence[Any], *, program: Any) -> Any:
    chosen = [at for at, axis in enumerate(axes) if axis is not None]
    stacks = [jnp.moveaxis(args[at], axes[at], 0) for at in chosen]
    results = unstalled(jax.vmap(_varying(program, args, chosen)))(*stacks)
    return results, [0] * len(results)


def _pushed(args: Sequence[Any], tangents: Sequence[Any], *, program: Any) -> Any:
    chosen = [at for at, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    point, along = ([each[at] for at in chosen] for each in (args, tangents))
    change = unstalled(lambda *both: jax.jvp(_varying(program, args, chosen), *both)[1])
    return _guard.bind(*args, program=program), change(point, along)


def _pulled(cotangents: Sequence[Any], *args: Any, program: Any) -> list[Any]:
    chosen = [at for at, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    zeros = [jnp.zeros(args[at].aval.shape, args[at].aval.dtype) for at in chosen]
    pull = unstalled(lambda each: jax.vjp(_varying(program, args, chosen), *zeros)[1](each))
    found = dict(zip(chosen, pull(list(map(ad.instantiate_zeros, cotangents))), strict=True))
    return [found.get(at) for at in range(len(args))]


_guard = core.Primitive("l2ejax_unstalled")
_guard.multiple_results = True
_guard.def_impl(_run)
vars(_guard)["to_lojax"] = _run  # JAX 0.12 expands its own high-level operations through it
_guard.def_abstract_eval(lambda *_, program: program.out_avals)
mlir.register_lowering(_guard, mlir.lower_fun(_run))
batching.primitive_batchers[_guard] = _batched
ad.primitive_jvps[_guard] = _pushed
ad.primitive_transposes[_guard] = _pulled
