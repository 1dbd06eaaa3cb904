"""How l2ejax compiles its own programs. Nothing here touches a user's."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

_OPTIONS: dict[str, int | bool] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_parallel_codegen_split_count": 2,  # more parts each cost more than they save
}
if jax.__version_info__ < (0, 11):
    # The older code generator, which later versions lack, takes half the time and is as good.
    _OPTIONS["xla_cpu_use_fusion_emitters"] = False

program = partial(jax.jit, compiler_options=_OPTIONS)
"""`jax.jit` for a function that is called from Python only, and never inside another."""


run_once = partial(jax.jit, compiler_options=_OPTIONS | {"xla_backend_optimization_level": 0})
"""The same for a long program that does little work, and so is not worth optimising."""


def row_sums(terms: list[Any]) -> list[Any]:
    """The sums of arrays of one shape along their last axis, which are NumPy's or are traced."""
    if isinstance(terms[0], np.ndarray) or "xla_cpu_use_fusion_emitters" not in _OPTIONS:
        return [term.sum(-1) for term in terms]
    return _in_one_loop(terms)


@jax.custom_jvp
def _in_one_loop(terms: list[Array]) -> list[Array]:
    """The older code generator makes one vector loop of them all."""
    zeros, last = [term.dtype.type(0) for term in terms], terms[0].ndim - 1
    return list(jax.lax.reduce(terms, zeros, partial(jax.tree.map, jax.lax.add), (last,)))


_in_one_loop.defjvp(
    lambda terms, tangents: (_in_one_loop(*terms), [each.sum(-1) for each in tangents[0]])
)
