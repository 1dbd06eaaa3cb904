"""Values of y that stand for each row's distribution, and the derivatives there. It is array code.

Nodes have the axes (member, row, node), where the rows' has length 1 if they share a distribution.
"""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from l2ejax.criteria.row_kernel import RowTerms
from l2ejax.execution.arrays import Arr, library
from l2ejax.execution.kernels import BLOCK
from l2ejax.inputs.rows import Rows
from l2ejax.models.distributions import Distributions
from l2ejax.models.matrices import cholesky
from l2ejax.models.special import HALF_LOG_2PI

_NUMBERS = 2**19
"""In an array over rows and nodes."""


def normal_points(at: Distributions, z: Arr) -> Arr:
    """The y of a `normal` model at standard values z, which have the axes (member, node, entry)."""
    xp, centre = library(at[1:3], z), at.centre()[:, 0, :, None]
    if centre.ndim == 3:
        return centre + xp.exp(-at.log_peak()[:, 0, :, None] - HALF_LOG_2PI) * z[:, None, :, 0]
    name = str(at.model.spread)
    spread = at.own[name][:, 0] if name in at.own else at.common[name]
    return centre + z[:, None] @ cholesky(spread).mT


def model_nodes(at: Distributions) -> tuple[Arr, Arr, Arr]:
    """The model's own nodes, their probabilities, and log f there."""
    y, log_weight = at.nodes()
    xp, log_f = library(y), at.log_density_at(y)
    log_mass = xp.where(xp.isfinite(log_f + log_weight), log_f + log_weight, -np.inf)
    mass = xp.exp(log_mass - log_mass.max(-1, keepdims=True))
    return y[:, 0], (mass / mass.sum(-1, keepdims=True))[:, 0], log_f[:, 0]


def at_nodes(terms: Callable[[Arr], RowTerms], y: Arr) -> RowTerms:
    """`terms(y)` at nodes. Those of many rows take the place of starts, so that no x is copied."""
    if y.shape[1] == 1:
        return terms(y)
    return jax.tree.map(lambda array: array.swapaxes(1, 2), terms(y.swapaxes(1, 2)))


def in_parts(rows: Rows, numbers: int) -> Iterator[Rows]:
    """The rows a few at a time, where each that has its own distribution takes so many numbers."""
    members, count = rows.weight.shape
    whole = not rows.known or library(rows) is not np
    size = count if whole else max(_NUMBERS // (members * numbers), BLOCK)
    return (rows.take(np.s_[:, first : first + size]) for first in range(0, count, size))
