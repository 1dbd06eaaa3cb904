"""The rows that a search works on: sorted by y, centred and padded, for a batch of members."""

from typing import Any, NamedTuple

import jax
import numpy as np

from l2ejax.execution.arrays import picked, taken
from l2ejax.execution.stages import compiles_stages
from l2ejax.inputs.collinearity import dependent_columns
from l2ejax.inputs.rows import OPEN, Rows, bucket
from l2ejax.models.atoms import at_atoms
from l2ejax.models.layers import core_share, embedding, mixture_of
from l2ejax.models.space import Origin, Space
from l2ejax.search.problem import Problem
from l2ejax.search.quantiles import reaching, weighted_quantile
from l2ejax.sources.sampling import RESERVOIR
from l2ejax.sources.source import Source

_FENCE = 6.0  # standard deviations
_MOST_COPIES = 4096
TYPICAL_ROWS = 48


class Samples(NamedTuple):
    """Every array has a leading member axis. A single fit is a batch of one."""

    rows: Rows
    """Real rows come first, in order of y, so that no result depends on the input's order."""
    origin: Any = None
    reach: Any = None
    """Per column of X: an ordinary row is this near `middle`."""
    middle: Any = None
    ordinary: Any = None
    """Per row: whether its predictors are ordinary."""
    order: Any = None
    """Per row: its position before sorting."""

    @property
    def count(self) -> np.ndarray:  # type: ignore[override]
        return np.count_nonzero(self.rows.weight, axis=-1)

    @property
    def length(self) -> int:
        """The padded length that a member has when alone, on which all budgets depend."""
        weight = self.rows.weight
        return bucket(int(self.count.max()) if isinstance(weight, np.ndarray) else weight.shape[1])

    @property
    def typical(self) -> Rows:
        """A few ordinary rows, evenly spread over the distribution of y."""
        through = np.cumsum(self.rows.weight * self.ordinary, axis=1)
        wanted = through[:, -1:] * (np.arange(TYPICAL_ROWS) + 0.5) / TYPICAL_ROWS
        return picked(self.rows, reaching(through, wanted))

    def take(self, members: Any) -> "Samples":
        return taken(self, members)


def padded_length(count: int) -> int:
    """Where the stages are compiled, lengths are few. In NumPy padding would only cost time."""
    return bucket(count) if compiles_stages() else count


def search_size(problem: Problem) -> int:
    """How many rows are searched. Data up to twice this size are searched whole."""
    size, each = problem.subset_size, 16
    if not _stratifies(problem.space):  # a random sample must be larger to show a small component
        each = max(each, round(4 / (1 - core_share(problem.space.model))))
    return bucket(max(512, min(each * size, RESERVOIR), 2 * size))


def _stratifies(space: Space) -> bool:
    """Whether this is a mixture of one continuous variable, whose quantiles show all there is."""
    layout, model = space.layout, space.model
    alone = not (layout.event or layout.columns or layout.censored)
    return alone and bool(mixture_of(model)) and not model.discrete


def sampled(problem: Problem, source: Source, size: int) -> Rows:
    """So many rows to stand for all: random ones, or else evenly spaced quantiles of many more."""
    if source.count <= size or not _stratifies(problem.space):
        return source.miniature(size, problem.seed)
    rows = source.miniature(max(RESERVOIR, size), problem.seed)
    order = np.argsort(rows.y)
    through = rows.weight[order].cumsum()
    at = np.searchsorted(through, (np.arange(size) + 0.5) / size * through[-1])
    return rows.take(order[at])._replace(weight=np.full(size, min(through[-1] / size, 1.0)))


def rows_to_search(problem: Problem, source: Source, size: int | None = None) -> Rows:
    """They are padded, after a check that their columns can determine a fit."""
    space, size = problem.space, size or search_size(problem)
    rows = sampled(problem, source, source.count if source.count <= 2 * size else size)
    for name, columns in space.reads.items():
        x, names = rows.x[:, columns], source.labels.x and [source.labels.x[at] for at in columns]
        constant = name.replace("coef", "intercept") in space.slots
        dependent_columns(x, names, constant=constant, argument="X")
    if space.layout.event and space.model.spread not in space.fixed:
        free = _free_columns(problem, rows)
        names = source.labels.y and source.labels.y[:free]
        dependent_columns(rows.y[:, :free], names, constant=True, argument="y")
    return rows.padded(padded_length(len(rows.weight)))


def _free_columns(problem: Problem, rows: Rows) -> int:
    """How many of y's entries its support lets vary: all, or on a simplex all but the last."""
    space, row = problem.space, rows.take(0)
    if not space.model.dimension:
        return space.dimension

    def coordinates(theta: Any) -> Any:
        return embedding(space.model, problem.fixed | space.constrain(theta) | row.known).inv(row.y)

    return jax.eval_shape(coordinates, np.zeros(space.size)).size


def prepare(space: Space, rows: Rows) -> Samples:
    """Sort and centre padded rows, which have a leading member axis."""
    members, length = rows.weight.shape
    key = np.where(rows.weight > 0, rows.y.reshape(members, length, -1)[..., 0], np.inf)
    # Ties in y are broken by the first predictor.
    order = np.lexsort((rows.x[..., 0], key)) if rows.x.size else np.argsort(key)
    rows = rows.take((np.arange(members)[:, None], order))
    x = rows.x

    middle, deviation = bulk(x, rows.weight)
    reach = fences(x, rows.weight, middle, deviation)
    move_y, move_x = space.model.movable(space.fixed, space.layout)
    y_origin = np.zeros((members, *space.layout.event))
    if move_y and space.layout.event:
        y_origin = bulk(rows.y, rows.weight)[0]
    elif move_y:
        # Half a step from the median, so that a fit, which keeps its origin, quotes no single row.
        count = np.count_nonzero(rows.weight, axis=1)[:, None]
        near = np.take_along_axis(rows.y, np.clip(count // 2 + [-1, 0, 1], 0, count - 1), 1)
        y_origin = near[:, 1] + np.diff(near / 2).min(1) * (not space.model.discrete)
    origin = Origin(y_origin, middle * move_x)
    centred = Origin(origin.y[:, None], origin.x[:, None]).centred(rows)
    ordinary = within(x, middle[:, None], reach[:, None])
    return Samples(centred, origin, reach, middle - origin.x, ordinary, order)


def is_telling(space: Space, rows: Rows) -> Any:
    """Which rows show where a density lies: not those with an open end, nor those at an atom."""
    telling: Any = True
    if space.layout.censored:
        telling = (rows.ends[0] > -OPEN / 2) & (rows.ends[1] < OPEN / 2)
    return telling & ~at_atoms(space.model, rows.y) if space.model.atoms else telling


def within(x: Any, middle: Any, reach: Any) -> Any:
    """Which rows are inside the fences in every column."""
    return (abs(x - middle) <= reach).all(-1)


def bulk(columns: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation over the rows near its shortest half.

    The deviation is 0 for a column in which one value makes up half of the rows, as in a dummy.
    """
    middle, deviation = np.zeros((2, len(columns), columns.shape[-1]))
    if not middle.size:
        return middle, deviation
    count = np.count_nonzero(weight, axis=1)
    plain = ((weight == 0) | (weight == 1)).all(1)
    for size in np.unique(count[plain]):
        group = plain & (count == size)
        middle[group], deviation[group] = _bulk(columns[group, :size])
    for member in np.flatnonzero(~plain):
        edges = np.cumsum(weight[member])
        size = int(np.clip(round(edges[-1]), count[member], _MOST_COPIES))
        copies = np.searchsorted(edges, (np.arange(size) + 0.5) * edges[-1] / size)
        middle[member], deviation[member] = _bulk(columns[member, copies][None])
    return middle, deviation


def _bulk(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values = np.sort(columns.swapaxes(1, 2))
    count = values.shape[-1]
    half = count // 2
    widths = values[..., half:] - values[..., : count - half]
    first = widths.argmin(-1)[..., None]
    width = np.take_along_axis(widths, first, -1)
    centre = np.take_along_axis(values, first, -1) + width / 2
    near = np.abs(values - centre) <= 2.5 * width  # 3.4 standard deviations of a normal
    scaled = np.where(near, values - centre, 0) / np.where(width > 0, width, 1)
    mean = scaled.sum(-1) / near.sum(-1)
    variance = np.maximum((scaled**2).sum(-1) / near.sum(-1) - mean**2, 0)
    return centre[..., 0] + mean * width[..., 0], np.sqrt(variance) * width[..., 0]


def fences(
    columns: np.ndarray, weight: np.ndarray, middle: np.ndarray, deviation: np.ndarray
) -> np.ndarray:
    """How far an ordinary row may lie from `middle`. At least half of the rows are ordinary."""
    reach = np.where(deviation > 0, _FENCE * deviation, np.inf)
    with np.errstate(over="ignore"):
        excess = (np.abs(columns - middle[:, None]) / reach[:, None]).max(-1, initial=0)
    if (excess <= 1).all():
        return reach
    median = weighted_quantile(excess, weight, weight.sum(-1) / 2)
    return reach * np.maximum(median * (1 + 1e-9), 1)[:, None]
