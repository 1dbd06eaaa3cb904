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
from l2ejax.execution.kernels import LONG_GROUP
from l2ejax.execution.threads import overlapped
from l2ejax.inputs.rows import PREDICTORS, Rows
from l2ejax.models.base import Params
from l2ejax.models.composite.wrapper import innermost
from l2ejax.search.grouped.weights import Taper

_SPACING, _REACH = 1 / 3, 20.0
"""Under a link, expectations are tabulated at these steps of η, so far from its median."""
_POINTS, _LEVELS = 48, 12
"""Without one, at so many values of η. And at so many of each value that is fixed row by row."""
_PREDICTOR = "predictor of "
_STEP = 1e-4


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
    """The objective is a regression's likelihood, with η as offset and other predictors as X."""

    objective: Objective
    fixed: Params
    y: np.ndarray
    known: Params
    designs: Params = field(default_factory=dict)
    """For each parameter that has predictors, their columns. Its coefficients come first in φ."""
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

    @cached_property
    def features(self) -> list[np.ndarray]:
        """What the entries of φ multiply, for each of the family's other parameters."""
        shared = self.objective.space.size - 1 - len(self.designs)
        return [*self.designs.values(), *[np.ones((len(self.y), 1))] * shared]

    @cached_property
    def unitless(self) -> np.ndarray:
        """Which of those are fitted as logarithms or logits."""
        space: Any = self.objective.space
        links = [np.isfinite(link).any() for link in space.model.driven.values()]
        return np.array([*links, *space.unitless[1 + len(links) :]], bool)

    def split(self, phi: np.ndarray) -> list[np.ndarray]:
        """Its entries for each of those."""
        return np.split(phi, np.cumsum([each.shape[1] for each in self.features], dtype=int))[:-1]

    def observed(self, eta: np.ndarray, phi: np.ndarray) -> Observed:
        known, theta = self._at(phi)
        return self._observed(self.y, known, eta, theta)

    def _at(self, phi: np.ndarray) -> tuple[Params, np.ndarray]:
        """The rows' known values, with their other predictors; and what they all share."""
        pairs = list(zip(self.designs.items(), parts := self.split(phi), strict=False))
        own = {_PREDICTOR + name: x @ coef for (name, x), coef in pairs}
        return self.known | own, np.concatenate([np.zeros(len(own)), *parts[len(own) :]])

    def bounds(self, phi: np.ndarray) -> list[np.ndarray]:
        """The ends of each row's range."""
        known, theta = self._at(phi)
        at = self._distributions(known, np.zeros(len(self.y)), theta)
        return [np.broadcast_to(end[0, 0], len(self.y)) for end in at.bounds()]

    def ends(self, phi: np.ndarray) -> np.ndarray:
        """Whether each count is the least that it could be, and whether the greatest."""
        return self.y == self.bounds(phi) if self.discrete else np.zeros((2, len(self.y)), bool)

    def expected(
        self, eta: np.ndarray, phi: np.ndarray, taper: Taper, trusted: np.ndarray
    ) -> Expectations:
        """From a table over η and the rows' other values, as each is an integral over y."""
        (known, theta), log_scale = self._at(phi), np.zeros(1)
        if (scale := self._scale) is not None:  # it only stretches y about η, so the table has one
            name = _PREDICTOR + str(innermost(self.objective.space.model).spread)
            log_scale, theta[scale] = theta[scale] + known.get(name, log_scale), 0
            known = known | {name: np.zeros(1)} if name in known else known
        grid, levels = self._grid(eta, trusted), self._levels(known, trusted)
        key = tuple(each.tobytes() for each in (grid, theta, *levels.values()))
        if key not in self._last:
            self._last.clear()
            self._last[key] = self._nodes(grid, levels, theta)
        table = _table(self._last[key], taper, (len(grid), *map(len, levels.values())))
        table = _looked_up(table, [(grid, eta), *((levels[k], known[k]) for k in known)])
        size = 1 + len(theta)
        growth, bias, follows, shared = np.split(table[2:], np.cumsum([size, size, size - 1]))
        log_unit = 0 if scale is None else -log_scale * growth[1 + scale] / 2
        bias = np.array(np.broadcast_arrays(bias[0] / np.exp(log_unit), *bias[1:]))
        information, peak = np.exp(table[0] - 2 * log_unit), table[1] - log_unit
        return Expectations(information, peak, growth, bias, follows * np.exp(log_unit), shared)

    @cached_property
    def _scale(self) -> int | None:
        """Which of the other parameters is the spread, if η is a location."""
        space, name = self.objective.space, innermost(self.objective.space.model).spread
        slot = space.slots.get(name) or space.slots.get(f"{name}_intercept")
        return slot.theta.start - 1 if slot and self.level else None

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

        pieces = range(0, len(y), LONG_GROUP)
        list(overlapped([partial(fill, slice(start, start + LONG_GROUP)) for start in pieces]))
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

    def _levels(self, known: Params, trusted: np.ndarray) -> Params:
        """Some of each known value, from the least to the greatest."""
        found = dict(self._fixed_levels)
        for name in (name for name in known if name not in found):
            own = known[name] if len(known[name]) == 1 else known[name][trusted]
            step = 2.0 ** np.ceil(np.log2(np.ptp(own) / _LEVELS + 1e-3))
            found[name] = step * np.arange(own.min() // step, -(-own.max() // step) + 1)
        return found

    @cached_property
    def _fixed_levels(self) -> Params:
        distinct = {name: np.unique(values) for name, values in self.known.items()}
        places = {k: np.linspace(0, len(v) - 1, _LEVELS).round() for k, v in distinct.items()}
        return {name: distinct[name][np.unique(at).astype(int)] for name, at in places.items()}

    def _nodes(self, grid: np.ndarray, levels: Params, phi: np.ndarray) -> _Nodes:
        eta, *values = np.array(list(product(grid, *levels.values()))).T
        known = dict(zip(levels, values, strict=True))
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


def _looked_up(table: np.ndarray, axes: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Its last axis at each row, given the levels of each other axis and the rows' values there."""
    if len(grid := axes[0][0]) > 1:
        spline, fine = CubicSpline(grid, table), np.linspace(grid[0], grid[-1], 16 * len(grid))
        table, axes = spline(fine), [(fine, axes[0][1]), *axes[1:]]
        table[..., 2] = spline(fine, 1)[..., 0]
    varying = []
    for at, (levels, values) in enumerate(axes):
        own = levels, np.clip(values, levels[0], levels[-1])
        if len(levels) > 1:  # log W is linear in the logarithm of the trials, or of a scale
            varying.append(tuple(map(np.log, own)) if at and levels[0] > 0 else own)
    table = table.reshape(*(len(levels) for levels, _ in varying), -1)
    if not varying:
        return table[:, None]
    grids, places = zip(*varying, strict=True)
    return RegularGridInterpolator(grids, table, bounds_error=False, fill_value=None)(places).T


def _point(y: np.ndarray, known: Params, eta: np.ndarray, phi: np.ndarray) -> tuple[Any, Rows]:
    x = [value for name, value in known.items() if name.startswith(_PREDICTOR)]
    own = {name: value for name, value in known.items() if not name.startswith(_PREDICTOR)}
    own |= {PREDICTORS: np.reshape(x, (len(x), len(eta))).T, "offset": eta}
    return np.append(0.0, phi)[None, None], Rows(y, own, np.broadcast_to(1.0, len(eta))).take(None)


def _peak(log_f: np.ndarray, mass: np.ndarray, *, discrete: bool) -> np.ndarray:
    """The highest node or, as one may not be at the mode, a normal's with the same ∫f²."""
    top = log_f.max(-1)
    if discrete:
        return top
    mean = np.vecdot(mass, np.exp(log_f - top[:, None])) / mass.sum(-1)
    return top + np.maximum(np.log(mean * np.sqrt(2)), 0)
