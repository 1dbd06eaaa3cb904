"""Errors that allow for any dependence among the rows of a cluster."""

from collections.abc import Iterable
from typing import Any

import jax
import narwhals as nw
import numpy as np
from scipy.sparse import csr_array

from l2ejax.criteria.evaluation import row_derivatives
from l2ejax.criteria.objective import Objective, Setting, as_member
from l2ejax.errors import InputError
from l2ejax.execution.arrays import Arr, library, picked, taken
from l2ejax.inference import truncation
from l2ejax.inference.covariance import (
    JACKKNIFE_ROWS,
    LEAST_PIVOT,
    Errors,
    degrees_of_freedom,
    scatter,
    suits_jackknife,
    tempered,
)
from l2ejax.inference.refits import refitted
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Rows
from l2ejax.inputs.tables import Table, aligned
from l2ejax.models.base import Params
from l2ejax.models.space import Origin, Space
from l2ejax.search.members import Point
from l2ejax.search.problem import Answer

_JACKKNIFE_NUMBERS = 2**24  # rows × q²


def cluster_ways(groups: Any, labels: Labels, count: int) -> np.ndarray:
    """`cluster_codes` along the last axis, for each of the one or two columns of `groups`."""
    frame = nw.from_native(groups, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        columns = [column.to_native() for column in frame.iter_columns()]
    else:
        columns = list(groups.T) if getattr(groups, "ndim", 1) == 2 else [groups]
    if len(columns) not in (1, 2):
        raise InputError(f"`groups` has {len(columns)} columns, but takes one label a row, or two.")
    return np.array([cluster_codes(column, labels, count) for column in columns])


def crossed(ways: np.ndarray) -> np.ndarray:
    """The number of each row's cell, which is its cluster in every way."""
    if len(ways) == 1:
        return ways[0]
    return np.unique(np.ravel_multi_index(tuple(ways), ways.max(1) + 1), return_inverse=True)[1]


def two_way_meat(pulls: np.ndarray, cells: np.ndarray, ways: np.ndarray) -> np.ndarray:
    """From the cells' pulls: those of each way's clusters, less what both count, and not negative.

    This is the estimate of Cameron, Gelbach and Miller (2011).
    """
    owners = np.zeros((2, len(pulls)), int)
    owners[:, cells] = ways
    sums = [cluster_sums([pulls], own, own.max() + 1) for own in owners]
    both = sums[0].T @ sums[0] + sums[1].T @ sums[1]
    unit = np.sqrt(both.diagonal() + 1e-300)[:, None]
    sizes, axes = np.linalg.eigh(both / unit / unit.T)
    root = unit * axes * np.sqrt(np.maximum(sizes, 1e-14))
    twice = np.linalg.solve(root, pulls.T)
    values, vectors = np.linalg.eigh(np.eye(len(root)) - twice @ twice.T)
    return (root @ vectors * np.maximum(values, 0)) @ (root @ vectors).T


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
        raise InputError(
            "`groups` has one cluster. Give one label a row that parts them into several, and "
            "ideally 20 or more."
        )
    return codes


def members_codes(labels: np.ndarray, used: np.ndarray) -> np.ndarray:
    """The same for each member's `used` rows, moved to the front; or 0s if a label is missing."""
    first = np.argsort(~used, 1, stable=True)
    labels = picked(labels, np.where(picked(used, first), first, first[:, :1]))
    order = np.argsort(labels)
    steps = np.diff(picked(labels, order), prepend=-1) != 0
    return picked(steps.cumsum(1) - 1, np.argsort(order)) * ~np.isnan(labels).any(1, keepdims=True)


def derivative_order(space: Space, clusters: Any, rows: Any, *, smooth: bool) -> Any:
    """2 for a jackknife. With many clusters a sandwich is as good; with many rows, far cheaper."""
    small = (clusters <= JACKKNIFE_ROWS) & (rows * space.size**2 <= _JACKKNIFE_NUMBERS)
    return 1 + (small & smooth & (not space.layout.censored))  # it needs symmetric Hessians


def block_derivatives(
    static: tuple[Objective, int],
    block: Rows,
    theta: Arr,
    fixed: Params,
    origin: Origin,
    tuning: Any,
) -> tuple[Arr, Arr | None]:
    """Each row's gradient and, at order 2, its Hessian, times its frequency."""
    member = as_member(block, theta, origin)
    return taken(_derivatives(*static, *member, Setting(fixed, *tuning)), 0)


def _derivatives(objective: Objective, order: int, theta: Arr, rows: Rows, setting: Setting) -> Any:
    rows, setting = setting.applied(rows)
    terms, xp = row_derivatives(objective, theta, rows, setting, order), library(rows)

    def weighed(terms: Arr) -> Arr:
        return xp.nan_to_num((terms[:, 0].T * rows.weight.T).T)

    return jax.tree.map(weighed, (terms.slopes, terms.curves))


def cluster_sums(pieces: Iterable[Any], codes: np.ndarray, clusters: int) -> Any:
    """Add up pytrees of per-row arrays, which come in row order, within each cluster."""
    done, totals = 0, None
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


def cluster_errors(
    errors: Errors,
    space: Space,
    total: np.ndarray,
    count: np.ndarray,
    pulls: Any,
    hessians: Any,
    refit: Any = None,
    *,
    meat: Any = None,
    spent: int = 0,
) -> Errors:
    """A batch's `errors` over `count` clusters each, whose sums have zeros in any spare places.

    Args:
        pulls: Each cluster's gradient; or, for errors with no `bread`, its move of the estimates.
        hessians: Each cluster's, for a one-step jackknife. None gives a sandwich.
        refit: For a small sample, the first arguments of `refitted`.
        meat: A sandwich's, if it is not that of the `pulls`.
        spent: The degrees of freedom that absorbed effects take.
    """
    total, clusters = total[:, None, None], count[:, None, None]
    back = np.eye(pulls.shape[2]) + 0 * total if errors.bread is None else errors.bread / total
    if hessians is None:
        method = "sandwich" if meat is None else "two-way sandwich"
        meat = pulls.mT @ pulls if meat is None else meat
        middle = meat * clusters / (clusters - 1) * (total - 1)
        middle /= degrees_of_freedom(space, total - spent)
    else:
        real = np.arange(pulls.shape[1]) < count[:, None]
        root, pulls, moves = _left_out(space, back.any(1), pulls, hessians, refit)
        back, meat, method = back @ root, pulls @ pulls.mT, "one-step jackknife"
        middle = scatter(moves, real) * (clusters - 1) / clusters
    if errors.alone is not None:
        back = np.concatenate([back, errors.alone], 2)
        spare = errors.alone.shape[2]
        middle, meat = np.pad([middle, meat], [(0, 0), (0, 0), (0, spare), (0, spare)])
        middle[:, -spare:, -spare:] = np.eye(spare)
    method += f" over {count.max():,} clusters"
    kept = {name: getattr(errors, name) for name in ("outside", "bread", "alone", "model")}
    return Errors.of(back, middle, meat, count - 1.0, method, unclustered=errors.back, **kept)


def _left_out(
    space: Space, free: np.ndarray, gradients: Any, hessians: Any, refit: Any
) -> tuple[Any, ...]:
    """A root of H; and, where H is the identity, each cluster's gradient and move as a column."""
    hessians = hessians * (free[:, None] & free[..., None])[:, None]
    whole = hessians.sum(1) + np.eye(space.size) * ~free[:, None]
    scale = np.sqrt(np.diagonal(whole, axis1=1, axis2=2))[..., None]
    root = np.linalg.cholesky(whole / scale / scale.mT)
    whiten = np.linalg.inv(root) / scale.mT * free[:, None]
    pulls = whiten @ gradients.mT
    # A direction that one cluster alone fixes, such as its own dummy, has an eigenvalue of 0.
    rest = np.eye(space.size) - whiten[:, None] @ hessians @ whiten.mT[:, None]
    values, vectors = np.linalg.eigh(rest)
    along = np.einsum("mgab,mag->mgb", vectors, pulls) / np.maximum(values, LEAST_PIVOT)
    moves = tempered(space, np.einsum("mgab,mgb->mag", vectors, along), pulls, whiten.mT)
    if refit:
        point, rows, codes = refit
        moves = refitted(point, rows, codes, moves, pulls, whiten)
    return root * scale, pulls, moves


def alone(solution: Answer, rows: Rows, codes: np.ndarray) -> tuple[Point, Rows, np.ndarray]:
    """One fit, its rows and their clusters, as `refitted` takes them."""
    setting, drift = (
        solution.setting,
        0 * solution.theta if solution.drift is None else solution.drift,
    )
    own = taken((setting[1:], solution.theta, solution.origin, drift), None)
    rows = setting.applied(solution.origin.centred(rows))[0].take(None)
    return Point(solution.objective, setting.fixed, *own), rows, codes[None]


def members_errors(
    point: Point, rows: Rows, errors: Errors, codes: np.ndarray, order: int
) -> Errors:
    """`cluster_errors` for padded members, whose rows have these `codes` from 0 without gaps."""
    (members, length), count = codes.shape, codes.max(1) + 1
    space = point.objective.space
    centred = Origin(*taken(point.origin, np.s_[:, None])).centred(rows)
    if point.cut is None:
        setting = point.setting
        each = _derivatives(point.objective, order, point.theta[:, None], centred, setting)
    else:
        each = (
            truncation.moves(space, centred, point.theta, point.fixed, point.cut, errors.back),
            None,
        )
    flat = jax.tree.map(lambda array: array.reshape(members * length, *array.shape[2:]), each)
    small = suits_jackknife(space, int(np.count_nonzero(rows.weight, 1).max()))
    refit = (point, point.setting.applied(centred)[0], codes) if small else None
    codes = codes + count.max() * np.arange(members)[:, None]
    sums = cluster_sums([flat], codes.ravel(), members * count.max())
    pulls, hessians = jax.tree.map(lambda a: a.reshape(members, -1, *a.shape[1:]), sums)
    return cluster_errors(errors, space, rows.weight.sum(1), count, pulls, hessians, refit)
