"""Keep rare categories in a sample.

Rows are dealt, in order, into layers: each goes to the first layer whose [1, X] it raises the rank
of. A full layer holds a row of every category, however it is coded, and so do all layers before it.
A sample that leaves a layer short takes the missing rows from the layers of the whole data.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from l2ejax.inputs.collinearity import plainly_independent
from l2ejax.inputs.rows import PREDICTORS, Rows
from l2ejax.sources.pages import joined, owned
from l2ejax.sources.sampling import Picked, scrambled

_TOLERANCE = 1e-6
"""How far a row of size 1 must be from a layer's span to raise its rank."""
LEAST_DEPTH = 8
"""Standard errors need the whole of a category that is smaller than this."""


def depth(rows: Rows) -> int:
    """How many rows of each category to keep: 16, or fewer where a wide X makes that dear."""
    x = rows.known.get(PREDICTORS)
    affordable = 0 if x is None else 2048 // (x.shape[1] + 1)
    return affordable and min(max(affordable, LEAST_DEPTH), 16)


def completed(sample: Picked, spares: Callable[[], Picked]) -> Rows:
    """The sample, with rows from `spares` in place of common ones if it needs them."""
    size = len(sample.position)
    x = sample.rows.known.get(PREDICTORS)
    if x is None or x.shape[1] >= size:
        return sample.rows
    terms = x.shape[1] + 1
    wanted = min(depth(sample.rows), max(size // (2 * terms), 1))
    if not wanted or _plainly_full(x, wanted):
        return sample.rows
    if len(_layers(_Units.of(x).apply(x), wanted)[-1]) == terms:
        return sample.rows

    spare = spares()
    rows = joined([sample.rows, spare.rows.take(~np.isin(spare.position, sample.position))])
    x = rows.known[PREDICTORS]
    needed = np.concatenate(_layers(_Units.of(x).apply(x), wanted))
    new = needed[needed >= size]
    index = np.arange(size)
    index[np.setdiff1d(index, needed)[::-1][: len(new)]] = new
    return rows.take(index)


class Spares:
    """The layers of all rows, as if dealt in a random order, found in one pass in their own order.

    A row's turn is a hash of its position. Rows with an early turn are always looked at. A later
    one matters only if it leaves the span of the last layer's early rows, which is quick to test.
    """

    def __init__(self) -> None:
        self._parts: list[Picked] = []
        self._waiting = 0
        self._early = np.iinfo(np.uint64).max
        self._leaves_span: _Outside | None = None

    def add(self, rows: Rows, start: int) -> None:
        """Consider the next rows, of which the first is at `start`."""
        if not depth(rows):
            return
        x = rows.known[PREDICTORS]
        wanted = scrambled(np.arange(start, start + len(x))) <= self._early
        if self._leaves_span is not None:
            wanted[self._leaves_span(x)] = True
        index = np.flatnonzero(wanted)
        if len(index):
            self._parts.append(Picked(start + index, owned(rows.take(index))))
            self._waiting += len(index)
        budget = min(256 * (x.shape[1] + 1), 2**15)
        if self._waiting > budget:
            self._deal(budget / (start + len(x)))

    def rows(self) -> Picked:
        """The rows in the layers, in the order of their turns."""
        if self._waiting:
            self._deal(0.0)
        return self._parts[0]

    def _deal(self, early_share: float) -> None:
        picked = joined(self._parts)
        picked = picked.take(np.argsort(scrambled(picked.position)))
        turn, x = scrambled(picked.position), picked.rows.known[PREDICTORS]
        units = _Units.of(x)
        design = units.apply(x)
        layers = _layers(design, depth(picked.rows))
        kept = np.sort(np.concatenate(layers))
        self._parts, self._waiting = [picked.take(kept)], 0
        self._early = min(int(early_share * 2**64), int(turn[kept[-1]]))
        _, null = _layer(design, layers[-1][turn[layers[-1]] <= self._early])
        self._leaves_span = _Outside(units, null) if null.size else None


class _Units(NamedTuple):
    """An origin and units for X that no far row sways."""

    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray) -> Self:
        head = x[:33] / 2  # so that no difference overflows
        centre = np.sort(head, axis=0)[len(head) // 2]
        scale = np.sort(np.abs(head - centre), axis=0)[len(head) // 2]
        if (tied := scale == 0).any():
            sizes = np.sort(np.abs(x.T[tied] / 2 - centre[tied, None]), axis=1)
            scale[tied] = sizes[np.arange(len(sizes)), -1 - (sizes > 0).sum(axis=1) // 2]
        return cls(2 * centre, np.maximum(scale, 1e-200))

    def apply(self, x: np.ndarray) -> np.ndarray:
        """[1, X] in these units, with each row's largest entry 1 in size."""
        design = np.ones((len(x), x.shape[1] + 1))
        with np.errstate(over="ignore", under="ignore"):
            np.clip((x - self.centre) / self.scale, -1e300, 1e300, out=design[:, 1:])
            design /= np.abs(design).max(axis=1, keepdims=True)
        return design


class _Outside(NamedTuple):
    """Finds the rows that are not orthogonal to the columns of `null`."""

    units: _Units
    null: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        # One generic direction, in the few columns that it involves, rules out most rows.
        direction = self.null @ np.random.default_rng(0).uniform(1, 2, self.null.shape[1])
        used = np.flatnonzero(np.abs(direction[1:]) > 1e-12)
        with np.errstate(all="ignore"):
            slope = direction[1:][used] / self.units.scale[used]
            along = direction[0] + (x[:, used] - self.units.centre[used]) @ slope
        suspects = np.flatnonzero(~(np.abs(along) < _TOLERANCE / 10))
        return suspects[np.abs(self.units.apply(x[suspects]) @ self.null).max(axis=1) > _TOLERANCE]


def _plainly_full(x: np.ndarray, count: int) -> bool:
    """Whether the first rows fall into `count` runs of full rank: the usual case."""
    terms = x.shape[1] + 1
    x = x[: count * min(len(x) // count, 4 * terms)]
    runs = _Units.of(x).apply(x).reshape(count, -1, terms)
    return plainly_independent(runs.mT, 1e-9)


def _layers(design: np.ndarray, count: int) -> list[np.ndarray]:
    """The row numbers in each of `count` layers."""
    free = np.ones(len(design), dtype=bool)
    layers = []
    for _ in range(count):
        layers.append(_layer(design, np.flatnonzero(free))[0])
        free[layers[-1]] = False
    return layers


def _layer(design: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows in `order` that are independent of those before, and their null space."""
    null = np.eye(design.shape[1])
    chosen = [order[:0]]
    step = run = len(null)
    mixing = np.random.default_rng(0).standard_normal((len(null), 2))
    while null.size and len(order):
        step *= 2
        batch, order = order[:step], order[step:]
        residual = design[batch] @ null
        while null.size and (live := np.abs(residual).max(axis=1, initial=0) > _TOLERANCE).any():
            batch, residual = batch[live], residual[live]
            # A run of independent rows would end at the first that repeats a category.
            slant = np.round(np.arctan2(*(residual @ mixing[: null.shape[1]]).T) % np.pi, 12)
            distinct = np.sort(np.unique(slant, return_index=True)[1])
            tried = distinct[: min(2 * run + 4, null.shape[1])]
            q, r = np.linalg.qr(residual[tried].T, mode="complete")
            run = max(1, int(np.cumprod(np.abs(np.diag(r)) > _TOLERANCE).sum()))
            chosen.append(batch[tried[:run]])
            null, residual = null @ q[:, run:], residual @ q[:, run:]
    return np.concatenate(chosen), null
