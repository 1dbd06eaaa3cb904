"""Kim and Terrell's mixture: penalised L2E over a grid of normal components (Scott 2001, §5).

With the components φⱼ held fixed, L2E is a quadratic in their weights:

    minimise wᵀQw − 2·Σ wⱼ·(mean φⱼ(y) − λ/σⱼ)  over w ≥ 0 with Σw = 1,  where Qⱼₖ = ∫φⱼφₖ.

The penalty also moves weight from narrow components to wide ones. So it only selects them, and the
program is solved again without it for those that have weight.
"""

import math
from numbers import Real
from typing import Any

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

from l2ejax.errors import InputError
from l2ejax.execution.place import working
from l2ejax.inputs.checks import Request
from l2ejax.results.decomposition import Decomposition, log_normal, overlaps
from l2ejax.sources.opening import open_source

_MOST_ROWS = 2**20
"""More are sampled."""
_MOST_POINTS = 2**13
"""More distinct values give way to this many quantiles."""
_MOST_COMPONENTS = 2000
_OCTAVES = 20
"""How far a scale may be from the spread of the middle half of the rows, in either direction."""
_FARTHEST = 1e9
"""In the same units, how far out a component may lie before rounding blurs its grid."""
_RIDGE = 1e-8
"""Added to the diagonal of Q in proportion, as neighbouring components are nearly dependent."""


def decompose(
    y: Any, *, penalty: float | None = None, sample_weight: Any = None, missing: str = "raise"
) -> Decomposition:
    """Describe y as a mixture of normals, with no start and no number of components.

    The problem is convex, so the answer is its one minimum. Most components of the grid get a
    weight of exactly 0, and a true component is usually shared among a few neighbours.

    Args:
        y: One value a row, as in `fit`.
        penalty: λ, which has no units. A larger one gives fewer and wider components. The default
            is n^(−3/5)/2.
        sample_weight: Frequencies.
        missing: `"drop"` leaves out rows with missing or infinite values.

    Examples:
        >>> minutes = l2.datasets.load("faithful")["eruptions"]
        >>> l2.decompose(minutes).merged(2)["loc"].round()
        array([2., 4.])
    """
    if penalty is not None and not (isinstance(penalty, Real) and 0 <= penalty < math.inf):
        raise InputError(f"`penalty` must be a finite number, at least 0, not {penalty!r}.")
    with working():
        source = open_source(y, None, Request(missing=missing, sample_weight=sample_weight))
        rows = source.sample(_MOST_ROWS, 0)
    if source.per_row:
        raise InputError("`decompose` takes y alone, but the blocks of `Chunks` hold more.")
    penalty = rows.weight.sum() ** -0.6 / 2 if penalty is None else penalty
    points, share = _distribution(rows.y, rows.weight)
    if len(points) < 2:
        raise InputError("`y` needs at least two different values to be decomposed.")

    low, centre, high = points[np.searchsorted(np.cumsum(share), [0.25, 0.5, 0.75])]
    unit = high - low or np.median(np.abs(points - centre)[points != centre])
    points = np.clip(points - centre, -2 * _FARTHEST * unit, 2 * _FARTHEST * unit) / unit
    loc, scale = _grid(points, share, least=np.clip(source.total**-0.5 / 2, 0.01, 0.5))
    means = np.array([share @ np.exp(log_normal(points, *each)) for each in np.c_[loc, scale]])
    weights = _on_simplex(overlaps(loc, scale), means - penalty / scale)
    chosen = np.flatnonzero(weights)
    final = _on_simplex(overlaps(loc[chosen], scale[chosen]), means[chosen])
    grid = {"weights": weights, "loc": centre + unit * loc, "scale": unit * scale}
    params = {name: values[chosen[final > 0]] for name, values in grid.items()}
    return Decomposition(params | {"weights": final[final > 0]}, grid, float(penalty))


def _distribution(y: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in order, and the share of the weight at each."""
    points, index = np.unique(y, return_inverse=True)
    share = np.bincount(index, weight) / weight.sum()
    if len(points) <= _MOST_POINTS:
        return points, share
    at = np.searchsorted(np.cumsum(share), (np.arange(_MOST_POINTS) + 0.5) / _MOST_POINTS)
    return _distribution(points[at], np.ones(_MOST_POINTS))


def _grid(points: np.ndarray, share: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
    """Scales a factor √2 apart and, for each, locations half a scale apart.

    A component needs the share `least` of the rows within one scale of it, so the grid is fine only
    where they are dense. None is narrower than the rounding of y.
    """
    before = np.append(0, np.cumsum(share))
    finest = np.clip(np.median(np.diff(points)), 2.0**-_OCTAVES, 1)
    widest = np.clip(np.ptp(points), 1, 2.0**_OCTAVES)
    locs, scales = np.empty(0), np.empty(0)
    for step in range(int(2 * np.log2(widest)), math.floor(2 * np.log2(finest)) - 1, -1):
        scale = 2 ** (step / 2)
        loc = np.unique(np.unique(np.round(2 * points / scale))[:, None] + np.arange(-2, 3))
        loc *= scale / 2
        # The margin keeps rounding errors from deciding for a row that is exactly one scale away.
        first, last = np.searchsorted(points, loc + 1.001 * scale * np.array([[-1], [1]]))
        loc = loc[(before[last] - before[first] > 0.999 * least) & (np.abs(loc) < _FARTHEST)]
        if len(locs) + len(loc) > _MOST_COMPONENTS:
            break
        locs, scales = np.append(locs, loc), np.append(scales, np.full(len(loc), scale))
    order = np.argsort(locs, kind="stable")
    return locs[order], scales[order]


def _on_simplex(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Minimise wᵀQw − 2cᵀw over the simplex, by Lawson and Hanson's non-negative least squares.

    With Q = RᵀR and Rᵀt = c, that is ‖(R − t1ᵀ)w‖² plus a constant. It is homogeneous in w, so a
    row that asks for Σw = 1 changes the length of the solution and not its direction.
    """
    root = cholesky(matrix + _RIDGE * np.diag(matrix.diagonal()))
    target = solve_triangular(root, vector, trans="T")
    system = np.vstack([root - target[:, None], np.full(len(vector), 1 + np.linalg.norm(target))])
    found, _ = nnls(system, np.append(0 * vector, 1), maxiter=30 * len(vector))
    return found / found.sum()
