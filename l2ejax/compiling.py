"""How l2ejax compiles its own programs. Nothing here touches a user's."""

from functools import partial

import jax
from jax import Array

_OPTIONS: dict[str, int | bool] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_parallel_codegen_split_count": 1,
}
if jax.__version_info__ < (0, 11):
    # The older code generator, which later versions lack, takes half the time and is as good.
    _OPTIONS["xla_cpu_use_fusion_emitters"] = False

program = partial(jax.jit, compiler_options=_OPTIONS)
"""`jax.jit` for a function that is called from Python only, and never inside another."""


@jax.custom_jvp
def sums(terms: list[Array]) -> list[Array]:
    """The sum of each of several vectors. The older generator makes one vector loop of them all."""
    if "xla_cpu_use_fusion_emitters" not in _OPTIONS or jax.default_backend() != "cpu":
        return [term.sum() for term in terms]
    zeros = [term.dtype.type(0) for term in terms]
    return list(jax.lax.reduce(terms, zeros, partial(jax.tree.map, jax.lax.add), (0,)))


sums.defjvp(lambda terms, tangents: (sums(*terms), [each.sum() for each in tangents[0]]))
