"""The subsets of rows that starts are fitted to, as masks of shape (members, subsets, rows)."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from l2ejax.execution.arrays import library
from l2ejax.inputs.rows import PREDICTORS
from l2ejax.search.quantiles import weighted_quantile
from l2ejax.search.samples import Samples, bulk, fences, within


def large_subsets(samples: Samples) -> np.ndarray:
    """Subsets that need no luck: most of the rows, less what is extreme in y or in X.

    The first is the safest, and the second is every row.
    """
    rows, real = samples.rows, samples.rows.weight > 0
    weight = rows.weight * samples.ordinary
    total = weight.sum(-1, keepdims=True)
    after = np.cumsum(weight, -1) / total
    before = after - weight / total
    low, high = (before < 0.55) & (weight > 0), (after > 0.45) & (weight > 0)
    if rows.y.ndim == 2:
        subsets = [(after > 0.22) & (before < 0.78) & (weight > 0), real, low, high]
    else:
        middle, deviation = bulk(rows.y, rows.weight)
        reach = fences(rows.y, rows.weight, middle, deviation)
        with np.errstate(over="ignore"):
            distance = (((rows.y - middle[:, None]) / reach[:, None]) ** 2).sum(-1)
        near = distance <= weighted_quantile(distance, weight, 0.6 * total[:, 0])[:, None]
        inside = within(rows.y, middle[:, None], reach[:, None])
        subsets = [near & (weight > 0), real, low, high, inside & real]
    if PREDICTORS in rows.known:
        subsets.append(weight > 0)
    return np.stack(subsets, 1)


def random_subsets(samples: Samples, size: int, number: int, seed: int) -> np.ndarray:
    """`number` subsets of `size` rows, drawn by weight. No member's depend on another's rows."""
    weight, length = samples.rows.weight, samples.rows.weight.shape[1]
    masks = np.zeros((len(weight), number, length), bool)
    even = ((weight == 0) | (weight == weight[:, :1])).all(1)
    for count in np.unique(samples.count[even]).tolist():
        masks[even & (samples.count == count), :, :count] = _even(count, size, number, seed)
    for member, count in zip(np.flatnonzero(~even), samples.count[~even], strict=True):
        masks[member, :, :count] = _drawn(weight[member, :count], size, number, seed)
    return masks


@lru_cache(maxsize=256)
def _even(count: int, size: int, number: int, seed: int) -> np.ndarray:
    return _drawn(np.ones(count), size, number, seed)


def _drawn(weight: np.ndarray, size: int, number: int, seed: int) -> np.ndarray:
    rng, through = np.random.default_rng(seed), np.cumsum(weight)
    # The subsets' first rows are spread evenly over the order of y, so no cluster is missed.
    anchors = through[-1] * ((rng.random() + np.arange(number) * (math.sqrt(5) - 1) / 2) % 1)
    keys = -np.log1p(-rng.random((number, len(weight)))) / weight
    keys[np.arange(number), np.searchsorted(through, anchors)] = -1
    size, mask = min(size, len(weight)), np.zeros(keys.shape, bool)
    np.put_along_axis(mask, np.argpartition(keys, size - 1)[:, :size], True, 1)
    return mask


def packed(masks: np.ndarray) -> np.ndarray:
    """As bits, since the masks would outweigh the rows on their way to a device."""
    return np.packbits(masks, -1)


def unpacked(samples: Samples, bits: Any) -> Any:
    """Each `packed` subset's weights."""
    weight = samples.rows.weight[:, None]
    return library(bits).unpackbits(bits, -1, count=weight.shape[-1]) * weight


def has_ties(samples: Samples) -> np.ndarray:
    """Per member, whether a column of X has enough to make a subset singular more than rarely."""
    weight, x = samples.rows.weight, samples.rows.x
    values = np.sort(np.where(weight[..., None] > 0, x, np.nan).swapaxes(1, 2))
    lag = max(2, samples.length // 8)
    return (values[..., lag:] == values[..., :-lag]).any((1, 2))


def with_full_rank(samples: Samples, masks: np.ndarray, seed: int) -> np.ndarray:
    """Add random rows to each subset until its [1, X] has the rank of the whole sample's."""
    masks = masks.copy()
    for member in np.flatnonzero(has_ties(samples)):
        count, x = samples.count[member], samples.rows.known[PREDICTORS]
        _grow(masks[member, :, :count], x[member, :count] - samples.middle[member], seed)
    return masks


def _grow(masks: np.ndarray, x: np.ndarray, seed: int) -> None:
    rng = np.random.default_rng(seed)
    typical = np.array(
        [np.median(abs(column[column != 0])) if column.any() else 1 for column in x.T]
    )
    design = np.column_stack([np.ones(len(x)), np.clip(x, -1e3 * typical, 1e3 * typical) / typical])
    basis, singular, _ = np.linalg.svd(design, full_matrices=False)
    basis = basis[:, singular > 1e-9 * singular[0]]
    rank = basis.shape[1]
    values, vectors = np.linalg.eigh(np.stack([basis[mask].T @ basis[mask] for mask in masks]))
    null = vectors * (values < 1e-12)[:, None] @ vectors.mT  # projects on what a subset lacks
    pending = np.arange(len(masks))
    for _ in range(rank):
        probe = (null @ rng.standard_normal((len(pending), rank, 1)))[..., 0]
        helps = np.abs(probe @ basis.T) > 1e-5
        if not (lacking := helps.any(1)).all():
            pending, helps, null = pending[lacking], helps[lacking], null[lacking]
        if not len(pending):
            return
        added = (helps * rng.random(helps.shape)).argmax(1)
        masks[pending, added] = True
        gained = null @ basis[added, :, None]
        null -= gained / (gained.mT @ gained) * gained.mT
