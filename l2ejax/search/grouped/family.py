"""What a family says of rows, given each one's predictor η and the parameters φ that they share."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline, RegularGridInterpolator
from scipy.special import softmax

from l2ejax.criteria.evaluation import log_density_jets
from l2ejax.criteria.objective import Objective, distributions
from l2ejax.execution.threads import overlapped
from l2ejax.inputs.rows import PREDICTORS, Rows
from l2ejax.models.base import Params
from l2ejax.search.grouped.weights import Taper

_SPACING, _REACH = 1 / 3, 20.0
"""Under a link, expectations are tabulated at these steps of η, so far from its median."""
_POINTS, _LEVELS = 48, 12
"""Without one, at so many values of η. And at so many of each value that is fixed row by row."""
_STEP, _PIECE = 1e-4, 2**16


class Observed(NamedTuple):
    """For each row. A coordinate is η, and then each of φ."""

    log_f: np.ndarray
    """On the objective's scale, and −∞ for a row with no derivatives."""
    scores: np.ndarray
    """By coordinate."""
    cross: Any
    """The derivatives of η's score in φ, if W depends on η."""


class Expectations(NamedTuple):
    """The same, under the model. The rows' axis has length 1 if η is only a location."""

    information: np.ndarray
    """W, which is that of η."""
    peak: np.ndarray
    """Of log f."""
    growth: np.ndarray
    """The derivatives of log W."""
    bias: np.ndarray
    """The mean scores under a taper's weights."""
    follows: np.ndarray
    """The regressions of φ's scores on η's."""
    shared: np.ndarray
    """φ's information, flattened."""


class _Nodes(NamedTuple):
    """Values of y that stand for each distribution of a table, along the last axis."""

    grid: np.ndarray
    mass: np.ndarray
    scores: np.ndarray
    squares: np.ndarray
    """Twice the fall of log f from its `peak`."""
    peak: np.ndarray
    growth: np.ndarray
    """The derivatives of log W in φ."""


@dataclass(frozen=True, eq=False)
class Conditional:
    """The objective is the likelihood of a regression with no columns, and with η as its offset."""

    objective: Objective
    fixed: Params
    y: np.ndarray
    known: Params
    _last: dict[Any, _Nodes] = field(default_factory=dict, init=False)

    @property
    def discrete(self) -> bool:
        return self.objective.space.model.discrete

    @cached_property
    def linked(self) -> bool:
        """Whether η is a logarithm or the like, and so has no units."""
        model: Any = self.objective.space.model
        return model.link_name != "identity"

    @cached_property
    def level(self) -> bool:
        """Whether W is the same at every η."""
        return self.objective.space.model.location is not None

    @cached_property
    def at_atom(self) -> np.ndarray:
        return np.isin(self.y, self.objective.space.model.atoms)

    def observed(self, eta: np.ndarray, phi: np.ndarray) -> Observed:
        return self._observed(self.y, self.known, eta, phi)

    def bounds(self, phi: np.ndarray) -> list[np.ndarray]:
        """The ends of each row's range."""
        at = self._distributions(self.known, np.zeros(len(self.y)), phi)
        return [np.broadcast_to(end[0, 0], len(self.y)) for end in at.bounds()]

    def ends(self, phi: np.ndarray) -> np.ndarray:
        """Whether each count is the least that it could be, and whether the greatest."""
        return self.y == self.bounds(phi) if self.discrete else np.zeros((2, len(self.y)), bool)

    def expected(
        self, eta: np.ndarray, phi: np.ndarray, taper: Taper, trusted: np.ndarray
    ) -> Expectations:
        """From a table over η and the fixed values, since each entry is an integral over y."""
        grid, stretch = self._grid(eta, trusted), phi * self._scales
        key = grid.tobytes(), (phi - stretch).tobytes()
        if key not in self._last:
            self._last.clear()
            self._last[key] = self._nodes(grid, phi - stretch)
        table = _table(self._last[key], taper, (len(grid), *map(len, self._levels.values())))
        axes, places = self._fixed_axes
        if len(grid) > 1:
            spline, fine = CubicSpline(grid, table), np.linspace(grid[0], grid[-1], 16 * len(grid))
            table = spline(fine)
            table[..., 2] = spline(fine, 1)[..., 0]
            axes, places = [fine, *axes], [np.clip(eta, *grid[[0, -1]]), *places]
        else:
            table = table[0]
        table = RegularGridInterpolator(axes, table)(tuple(places)).T if axes else table[:, None]
        size = 1 + len(phi)
        growth, bias, follows, shared = np.split(table[2:], np.cumsum([size, size, size - 1]))
        log_unit = -stretch @ growth[1:] / 2
        bias[0] /= np.exp(log_unit)
        information, peak = np.exp(table[0] - 2 * log_unit), table[1] - log_unit
        return Expectations(information, peak, growth, bias, follows * np.exp(log_unit), shared)

    @cached_property
    def _scales(self) -> np.ndarray:
        """Which of φ only stretches y about η, so that one table serves for all of its values."""
        space = self.objective.space
        names = [space.model.spread] if self.level and space.model.spread in space.slots else []
        return np.isin(np.arange(1, space.size), space.positions(names))

    def _observed(self, y: Any, known: Params, eta: Any, phi: np.ndarray) -> Observed:
        """In pieces, which stay in the cache."""
        size, order = 1 + len(phi), 1 + (len(phi) > 0 and not self.level)
        found = np.empty((1 + size * order, len(y)))

        def fill(rows: slice) -> None:
            point = _point(y[rows], {name: v[rows] for name, v in known.items()}, eta[rows], phi)
            own = found[:, rows]
            own[:] = log_density_jets(self.objective, *point, self.fixed, order)[0, 0].T[: len(own)]
            if not (finite := np.isfinite(own.sum(0))).all():
                own[:, ~finite], own[0, ~finite] = 0, -np.inf

        pieces = range(0, len(y), _PIECE)
        list(overlapped([partial(fill, slice(start, start + _PIECE)) for start in pieces]))
        return Observed(found[0], found[1 : 1 + size], found[2 + size :] if order > 1 else None)

    def _distributions(self, known: Params, eta: np.ndarray, phi: np.ndarray) -> Any:
        theta, rows = _point(eta, known, eta, phi)
        return distributions(self.objective.space, theta, self.fixed, rows)

    def _grid(self, eta: np.ndarray, trusted: np.ndarray) -> np.ndarray:
        if self.level:
            return np.zeros(1)
        if not self.linked:
            low, high = eta[trusted].min(), eta[trusted].max()
            return np.linspace(low, high + 1e-3 * (abs(high) + (high == 0)), _POINTS)
        middle = np.median(eta[trusted])
        low, high = np.clip([eta.min(), eta.max()], middle - _REACH, middle + _REACH)
        for grid, *_ in self._last.values():
            if grid[0] <= low and high <= grid[-1] < grid[0] + high - low + 8:
                return grid
        return np.arange(np.floor(low) - 2, np.ceil(high) + 2, _SPACING)

    @cached_property
    def _levels(self) -> Params:
        """Some of each fixed value, from the least to the greatest."""
        distinct = {name: np.unique(values) for name, values in self.known.items()}
        places = {k: np.linspace(0, len(v) - 1, _LEVELS).round() for k, v in distinct.items()}
        return {name: distinct[name][np.unique(at).astype(int)] for name, at in places.items()}

    @cached_property
    def _fixed_axes(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Those, and each row's. log W is linear in the logarithm of the trials, or of a scale."""
        pairs = [(levels, self.known[name]) for name, levels in self._levels.items()]
        pairs = [(np.log(a), np.log(b)) if a[0] > 0 else (a, b) for a, b in pairs]
        return [axis for axis, _ in pairs], [place for _, place in pairs]

    def _nodes(self, grid: np.ndarray, phi: np.ndarray) -> _Nodes:
        eta, *values = np.array(list(product(grid, *self._levels.values()))).T
        known = dict(zip(self._levels, values, strict=True))
        y, log_weight = self._distributions(known, eta, phi).nodes()
        y, log_weight = (np.broadcast_to(a[0, 0], (len(eta), a.shape[-1])) for a in (y, log_weight))

        def at_nodes(phi: np.ndarray) -> tuple[Any, ...]:
            log_f = self._distributions(known, eta, phi).log_density_at(y[None, None])[0, 0]
            mass = softmax(np.nan_to_num(log_f + log_weight, nan=-np.inf, posinf=-np.inf), -1)
            each = {name: value.repeat(y.shape[1]) for name, value in known.items()}
            seen = self._observed(y.ravel(), each, eta.repeat(y.shape[1]), phi)
            scores = np.where(mass > 1e-200, seen.scores.reshape(-1, *y.shape), 0)
            return mass, seen.log_f.reshape(y.shape), scores, np.vecdot(mass * scores[0], scores[0])

        mass, log_f, scores, information = at_nodes(phi)
        atom = np.isin(y, self.objective.space.model.atoms)
        peak = _peak(np.where(atom, -np.inf, log_f), mass * ~atom, discrete=self.discrete)
        squares = np.where(atom, 0, np.clip(2 * (peak[:, None] - log_f), 0, 1e300))
        nearby = np.reshape(
            [at_nodes(phi + _STEP * e)[3] for e in np.eye(len(phi))], (-1, len(eta))
        )
        return _Nodes(grid, mass, scores, squares, peak, np.log(nearby / information) / _STEP)


def _table(nodes: _Nodes, taper: Taper, shape: tuple[int, ...]) -> np.ndarray:
    """The fields of `Expectations` along the last axis, with log W, and room for its slope in η."""
    _, mass, scores, squares, peak, growth = nodes
    weight, products = taper(squares), np.vecdot(mass * scores[:, None], scores)
    columns = [
        np.log(products[0, 0]),
        peak,
        np.zeros(len(peak)),
        *growth,
        *np.vecdot(mass * (weight - 1), scores) / np.vecdot(mass, weight),
        *products[0, 1:] / products[0, 0],
        *products[1:, 1:].reshape(-1, len(peak)),
    ]
    table = np.stack(columns, -1).reshape(*shape, -1)
    finite = np.flatnonzero(np.isfinite(table).reshape(len(table), -1).all(1))
    if not len(finite):
        raise np.linalg.LinAlgError("the information is not finite")
    return table[finite[np.abs(np.arange(len(table))[:, None] - finite).argmin(1)]]


def _point(y: np.ndarray, known: Params, eta: np.ndarray, phi: np.ndarray) -> tuple[Any, Rows]:
    own = known | {PREDICTORS: np.empty((len(eta), 0)), "offset": eta}
    return np.append(0.0, phi)[None, None], Rows(y, own, np.broadcast_to(1.0, len(eta))).take(None)


def _peak(log_f: np.ndarray, mass: np.ndarray, *, discrete: bool) -> np.ndarray:
    """The highest node or, as one may not be at the mode, a normal's with the same ∫f²."""
    top = log_f.max(-1)
    if discrete:
        return top
    mean = np.vecdot(mass, np.exp(log_f - top[:, None])) / mass.sum(-1)
    return top + np.maximum(np.log(mean * np.sqrt(2)), 0)
