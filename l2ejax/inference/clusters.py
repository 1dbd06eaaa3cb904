"""Errors that allow for any dependence among the rows of a cluster."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import block_diag
from scipy.sparse import csr_array

from l2ejax.criteria.derivatives import evaluate
from l2ejax.criteria.objective import Objective, Setting
from l2ejax.data.rows import Rows
from l2ejax.data.source import Labels, Source
from l2ejax.data.tables import Table, aligned
from l2ejax.errors import InputError
from l2ejax.inference.covariance import (
    JACKKNIFE_ROWS,
    LEAST_PIVOT,
    Errors,
    degrees_of_freedom,
    tempered,
)
from l2ejax.models.base import Params
from l2ejax.models.space import Origin, Space

_JACKKNIFE_NUMBERS = 2**24  # rows × q²


def cluster_codes(groups: Any, labels: Labels, count: int) -> np.ndarray:
    """For each of the source's `count` rows, the number of its cluster, from 0 without gaps."""
    import pandas as pd

    if isinstance(groups, str) or not hasattr(groups, "__len__"):
        raise TypeError(f"`groups` must hold one label for each row, not be {groups!r}.")
    index = groups.index if isinstance(groups, pd.Series | pd.DataFrame) else None
    rows = count if labels.used is None else len(labels.used)
    tables = {"y": (rows, labels.index), "groups": (len(groups), index)}
    aligned({name: Table(np.empty(n, bool), index=at) for name, (n, at) in tables.items()})
    values = np.fromiter(groups, object) if isinstance(groups, list | tuple) else np.asarray(groups)
    if values.size != rows:
        raise InputError(f"`groups` has shape {values.shape}, but takes one label a row.")
    codes = pd.factorize(values.ravel() if labels.used is None else values.ravel()[labels.used])[0]
    if codes.min() < 0:
        row = labels.position(int(codes.argmin()))
        raise InputError(f"`groups` has no label at row {row}. Give it one, or remove the row.")
    if codes.max() == 0:
        raise InputError("`groups` has one cluster. Errors need several, and ideally 20 or more.")
    return codes


def suits_cluster_jackknife(space: Space, codes: np.ndarray) -> bool:
    """With many clusters the sandwich is as good, and with many rows their Hessians are dear."""
    small = codes.max() < JACKKNIFE_ROWS and len(codes) * space.size**2 <= _JACKKNIFE_NUMBERS
    return small and not space.layout.censored  # it takes the Hessians to be symmetric


def row_derivatives(
    static: tuple[Objective, int],
    block: Rows,
    theta: Array,
    fixed: Params,
    origin: Origin,
    tuning: tuple[Array, Array],
) -> tuple[Array, Array | None]:
    """Each row's gradient and, at order 2, its Hessian, times its frequency."""
    objective, order = static

    def one(row: Rows) -> Any:
        sums = evaluate(objective, theta, row.take(None), Setting(fixed, *tuning), order)
        return sums.gradient, sums.hessian

    return jax.tree.map(jnp.nan_to_num, jax.vmap(one)(origin.centred(block)))


def cluster_sums(pieces: Iterable[Any], codes: np.ndarray) -> Any:
    """Add up pytrees of per-row arrays, which come in row order, within each cluster."""
    clusters, done, totals = codes.max() + 1, 0, None
    for piece in pieces:
        leaves, structure = jax.tree.flatten(piece)
        count = len(leaves[0])
        present, own = np.unique(codes[done : done + count], return_inverse=True)
        member = csr_array((np.ones(count), (own, np.arange(count))))
        totals = totals or [np.zeros((clusters, *leaf.shape[1:])) for leaf in leaves]
        for total, leaf in zip(totals, leaves, strict=True):
            total[present] += (member @ leaf.reshape(count, -1)).reshape(-1, *leaf.shape[1:])
        done += count
    if done != len(codes):
        raise InputError("`groups` cannot be used with rows that several processes hold.")
    return jax.tree.unflatten(structure, totals or [])


def cluster_sandwich(
    errors: Errors, space: Space, source: Source, back: np.ndarray, pulls: np.ndarray
) -> Errors:
    """From each cluster's move of the estimates, `back @ pull`, with a small-sample factor."""
    count, total = len(pulls), source.total
    meat = pulls.T @ pulls
    factor = count / (count - 1) * (total - 1) / degrees_of_freedom(space, total)
    return _errors(errors, back, meat * factor, meat, count, "sandwich")


def cluster_jackknife(
    errors: Errors, space: Space, source: Source, gradients: np.ndarray, hessians: np.ndarray
) -> Errors:
    """The one-step jackknife, leaving out a cluster at a time."""
    assert errors.bread is not None
    free, count = errors.bread.any(0), len(gradients)
    gradients, hessians = gradients[:, free], hessians[:, free][:, :, free]
    scale = np.sqrt(np.diagonal(hessians.sum(0)))
    root = np.linalg.cholesky(hessians.sum(0) / scale / scale[:, None])
    whiten = np.linalg.inv(root) / scale
    pulls = gradients @ whiten.T
    # A direction that one cluster alone fixes, such as its own dummy, has an eigenvalue of 0.
    values, vectors = np.linalg.eigh(np.eye(len(root)) - whiten @ hessians @ whiten.T)
    along = np.einsum("gab,ga->gb", vectors, pulls) / np.maximum(values, LEAST_PIVOT)
    to_theta = np.eye(space.size)[:, free] @ whiten.T
    moves = tempered(space, np.einsum("gab,gb->ag", vectors, along), pulls.T, to_theta).T
    moves -= moves.mean(0)
    back = errors.bread[:, free] @ (root * scale[:, None]) / source.total
    spread = moves.T @ moves * (count - 1) / count
    return _errors(errors, back, spread, pulls.T @ pulls, count, "one-step jackknife")


def _errors(
    errors: Errors, back: np.ndarray, middle: np.ndarray, meat: np.ndarray, count: int, method: str
) -> Errors:
    sandwich = back @ meat @ back.T
    if errors.alone is not None:
        back = np.hstack([back, errors.alone])
        middle = block_diag(middle, np.eye(errors.alone.shape[1]))
    return replace(
        errors,
        covariance=back @ middle @ back.T,
        sandwich=sandwich,
        dof=np.float64(count - 1),
        method=f"{method} over {count:,} clusters",
        factors=(back, middle),
    )
