"""Run a whole search as one program, so that a tile of members stays on its device throughout."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from l2ejax.execution.fusing import fusing
from l2ejax.execution.place import current_device
from l2ejax.search.tiles import in_memory, launched, shares

_CALLS, _MOST_IN_CALL = 2, 64
"""On a CPU, so many calls share the most members that a search has, and stay in cache."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Frame:
    """All of a tree but its arrays, which is compiled in."""

    structure: Any
    constants: tuple[Any, ...]

    def filled(self, arrays: list[Any]) -> Any:
        rest = iter(arrays)
        return self.structure.unflatten([next(rest) if c is None else c for c in self.constants])


def _framed(tree: Any) -> tuple[_Frame, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    constants = tuple(None if isinstance(a, np.ndarray | jax.Array) else a for a in leaves)
    arrays = [leaf for leaf, constant in zip(leaves, constants, strict=True) if constant is None]
    return _Frame(structure, constants), arrays


def fused(
    search: Callable[[Any, Any], Any], shared: Any, members: Any, *, rows: int, most: int
) -> tuple[Any, np.ndarray]:
    """`search(shared, members)`, and which members were `rare`, so that their results are void.

    Arrays in `members` and in the result have a leading member axis. Other leaves are hashable.

    Args:
        rows: The padded length of a member.
        most: No call of this search has more members.
    """
    (common, shared), (frame, members) = _framed(shared), _framed(members)
    count = len(members[0])
    devices = shares(most)
    # The members of each device travel as the lanes of one, since a search takes many at once.
    dealt = np.minimum(np.arange(-(-count // devices) * devices), count - 1).reshape(devices, -1)
    call = _search, (search, common, frame), shared, (), [array[dealt] for array in members]
    if current_device().platform == "cpu":
        width = min(-(-most // _CALLS), _MOST_IN_CALL)
    else:
        width = in_memory(*call, (1, -(-most // devices)))[1]
    frame, results, deferred = jax.tree.map(
        lambda array: array.reshape(dealt.size, *array.shape[2:])[:count],
        launched(*call, (1, 1, width), rows),
    )
    return frame.filled(results), deferred


def _search(static: tuple[Callable, _Frame, _Frame], shared: Any, _: Any, members: Any) -> Any:
    search, common, frame = static
    with fusing() as masks:
        frame, results = _framed(search(common.filled(shared), frame.filled(members)))
    return frame, results, reduce(jnp.logical_or, masks, jnp.zeros(len(members[0]), bool))
