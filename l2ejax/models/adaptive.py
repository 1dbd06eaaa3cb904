"""Ask the adaptive rules about many distributions in NumPy, and about none of them twice."""

import math
from typing import Any

import jax
import numpy as np

from l2ejax.execution.arrays import Arr, taken
from l2ejax.inputs.rows import ENDS
from l2ejax.integrals import counts
from l2ejax.integrals.univariate import Univariate

Distributions = Any
"""That of `models.distributions`, which imports this module."""

_CHUNK = 128
"""The distributions whose nodes are placed together."""
_NEIGHBOURS, _MOST_LOST = 16, 1e-6
"""So many rows share their nodes, unless one would lose so much of its mass."""


def answers(
    at: Distributions,
    method: str,
    argument: Arr | None = None,
    stretched: bool = False,
    **options: Any,
) -> Any:
    """Those of a method of `Univariate`, found once for each distinct distribution.

    Args:
        argument: It has the axes of the groups and one of rows, and so has the answer. The
            answer has a further axis, of points, for a rule or without an argument.
    """
    at, axes, given = at.with_recorded(), at.axes, [] if argument is None else [argument]
    own = at.own | {name: at.own[name][..., :1] for name in ENDS if name in at.own}
    arrays = [*at.common.values(), *own.values(), *given]
    groups = np.broadcast_shapes(*(each.shape[:axes] for each in arrays))
    rows = max((each.shape[axes] for each in own.values()), default=1)

    common = {name: _flat(value, groups) for name, value in at.common.items()}
    own = {name: _flat(value, (*groups, rows))[:, None] for name, value in own.items()}
    given = [_flat(each, groups) for each in given]
    group = np.arange(math.prod(groups)).repeat(rows)
    if rows > 1:
        given = [_flat(each, (len(each), rows))[:, None] for each in given]
    distinct, inverse = _distinct([group, *own.values(), *given]) if rows > 1 else (group, ...)
    chunks = [distinct[first : first + _CHUNK] for first in range(0, len(distinct), _CHUNK)]
    parts = (type(at)(at.model, taken(common, group[some]), taken(own, some), 1) for some in chunks)
    lines: list[Any] = [part.univariate(bool(stretched)) for part in parts]
    if at.model.discrete and method != "packed_rule":  # a kernel is compiled for the size of that
        terms = _terms(lines)
        lines = [line._replace(terms=terms) for line in lines]
    found = [
        getattr(line, method)(*taken(given, some), **options)
        for line, some in zip(lines, chunks, strict=True)
    ]
    shape = (*groups, rows, -1) if argument is None or method.endswith("rule") else (*groups, -1)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[inverse].reshape(shape), *found)


def nodes(at: Distributions) -> tuple[Arr, Arr]:
    """Rows with near values share the nodes of one of them, unless those miss some mass."""
    axes, names = at.axes, sorted(at.own.keys() - {*ENDS})
    varying = [at.own[name] for name in names if at.own[name].shape[axes] > _NEIGHBOURS]
    if not varying or any(each.ndim > axes + 1 for each in varying):
        return answers(at, "nodes")
    order = np.argsort(max(varying, key=np.size))
    middle = np.argsort(order) // _NEIGHBOURS * _NEIGHBOURS + _NEIGHBOURS // 2
    lender = np.take_along_axis(order, middle.clip(max=order.shape[-1] - 1), -1)

    def those_of(rows: np.ndarray) -> tuple[Arr, Arr]:
        own = {
            name: np.take_along_axis(value, rows, axes) if value.shape[axes] > 1 else value
            for name, value in at.own.items()
        }
        return answers(at._replace(own=own), "nodes")

    y, log_weight = those_of(lender)
    mass = np.exp(log_weight + at.log_density_at(y)).sum(-1)
    served = abs(mass - np.take_along_axis(mass, lender, -1)) < _MOST_LOST
    if served.all():
        return y, log_weight
    return those_of(np.where(served, lender, np.arange(order.shape[-1])))


def _terms(lines: list[Univariate]) -> float:
    """How many of the first counts hold all the mass. A few are quicker to add than to seek."""
    every, most = np.max([np.max(line.high - line.low) + 1 for line in lines]), 0.0
    if every <= counts.FEW or not lines[0].by_row:
        return every
    for line in lines:
        low = line.low + np.zeros((len(line.marks), 1))
        if (most := max(most, counts.holding_all(line.log_f, low))) > counts.FEW:
            return every
    return most


def _flat(array: Arr, leading: tuple[int, ...]) -> Arr:
    """With its first axes broadcast to these lengths, and then as one."""
    rest = array.shape[len(leading) :]
    return np.broadcast_to(array, leading + rest).reshape(math.prod(leading), *rest)


def _distinct(columns: list[Arr]) -> tuple[np.ndarray, np.ndarray]:
    """The first of each set of equal rows, and each row's place among those."""
    table = np.column_stack([each.reshape(len(each), each[0].size) for each in columns])
    keys = np.ascontiguousarray(table).view((np.void, table.itemsize * table.shape[1]))
    return np.unique(keys[:, 0], return_index=True, return_inverse=True)[1:]
