"""Gauss–Hermite rules, centred and scaled on the integrand: in one dimension, or as a product."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from l2ejax.errors import InputError
from l2ejax.execution.arrays import Arr, library, repeated
from l2ejax.integrals import locate
from l2ejax.integrals.chart import Chart
from l2ejax.integrals.continuous import Bell
from l2ejax.integrals.locate import Curve
from l2ejax.integrals.rule import Rule

Surface = Callable[[Array], Array]
"""The log of an integrand at one point of d-dimensional space."""
Grid = tuple[np.ndarray, np.ndarray]
"""(n, d) points and log weights that integrate functions near the standard normal density."""

MOST_DIMENSIONS = 4
_SWEEPS = 3
_NEWTON_STEPS = 12
_FLARES = (0.01, 0.15, 0.3, 0.45, 0.6, 0.8)


@dataclass(frozen=True)
class GaussHermite:
    """A Gauss–Hermite rule with `nodes` points on each axis, for `Density(quadrature=...)`.

    A bounded support is first mapped to the line, and the nodes follow the parameters. The rule
    suits shapes near the normal. A fit checks it, and adds nodes if it falls short.
    """

    nodes: int = 64

    def __post_init__(self) -> None:
        if not isinstance(self.nodes, Integral) or self.nodes < 2:
            raise InputError(f"`nodes` must be a whole number of 2 or more, not {self.nodes!r}.")

    @classmethod
    def default(cls, dimension: int) -> "GaussHermite":
        """The rule for a vector y when none is given."""
        return cls({1: 64, 2: 32, 3: 18}.get(dimension, 10))

    def grid(self, dimension: int, doublings: int = 0) -> Grid:
        """The product rule. A doubling applies to the nodes on a line, or else on a plane."""
        from scipy.special import roots_hermitenorm

        nodes, weights = roots_hermitenorm(round(self.nodes * 2 ** (doublings / min(dimension, 2))))
        nodes, weights = nodes[weights > 1e-250], weights[weights > 1e-250]
        index = np.indices([len(nodes)] * dimension).reshape(dimension, -1).T
        if dimension > 1:
            index = index[(nodes[index] ** 2).sum(1) < 64]
        return nodes[index], (np.log(weights) + nodes**2 / 2)[index].sum(1)


def scattered(dimension: int) -> Grid:
    """Fixed quasi-random points of a heavy-tailed law, for the mass of regions with edges."""
    from scipy.special import gammaincinv, gammaln, ndtri
    from scipy.stats import qmc

    uniform = qmc.Sobol(dimension + 1, seed=0).random_base2(14)
    df = 4.0
    points = ndtri(uniform[:, 1:]) / np.sqrt(gammaincinv(df / 2, uniform[:, :1]) * 2 / df)
    constant = gammaln((df + dimension) / 2) - gammaln(df / 2) - dimension / 2 * np.log(df * np.pi)
    log_density = constant - (df + dimension) / 2 * np.log1p((points**2).sum(1) / df)
    return points, -log_density - np.log(len(points))


def univariate(log_g: Curve, chart: Chart, marks: Arr, grid: Grid) -> Rule:
    """The rule for g on the chart's support, matched to its mean and variance in z. Array code."""
    xp, height = library(marks), chart.height(log_g)
    bell = Bell.of(height, chart, chart.invert(marks))
    mode, reach, nodes, log_weights = bell.mode, bell.reach, grid[0][:, 0], grid[1]

    def match(state: tuple[Arr, Arr]) -> tuple[Arr, Arr]:
        centre, scale = state
        share = locate.shares(locate.finite(height(mode + centre + scale * nodes)) + log_weights)
        mean = (share * nodes).sum(-1, keepdims=True)
        spread = xp.sqrt((share * (nodes - mean) ** 2).sum(-1, keepdims=True))
        return centre + scale * mean, scale * xp.clip(spread, 0.5, 2.0)

    centre, scale = repeated(match, (xp.zeros_like(mode), bell.width.mean(-1, keepdims=True)), 3)
    offset = centre + scale * nodes
    y, error = chart.rounded(mode, offset)
    log_slope = xp.log(scale) + chart.log_slope(mode + offset)
    moved = xp.clip(xp.nan_to_num(error * xp.exp(-log_slope) * nodes), -1e-3, 1e-3)
    inside = (offset > -1.5 * reach[..., :1]) & (offset < 1.5 * reach[..., 1:])
    log_weight = xp.where(inside, log_weights + log_slope + moved, -np.inf)
    bounded = bell.by_side(chart.has_low, chart.has_high)
    return Rule(y, log_weight, bounded & (bell.cut_short | (reach > 2)))


def summit(height: Surface, guesses: Array) -> tuple[Array, Array, Array]:
    """A mode, the height there, and a matrix R that makes mode + R·x roughly standard normal in x.

    Searches along the axes find the units. Newton's method then finds the correlations.
    """
    dimension = guesses.shape[1]
    axes, line = jnp.eye(dimension, dtype=guesses.dtype), Chart(-np.inf, np.inf)

    def along(turn: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        point, widths = state
        axis = axes[turn % dimension] > 0
        section = jnp.vectorize(lambda value: height(jnp.where(axis, value, point)))
        bell = Bell.of(section, line, point[turn % dimension][None])
        return jnp.where(axis, bell.mode, point), jnp.where(axis, bell.width.mean(), widths)

    point = guesses[jnp.argmax(locate.finite(jax.vmap(height)(guesses)))]
    point, widths = lax.fori_loop(0, _SWEEPS * dimension, along, (point, jnp.ones_like(point)))

    def newton(_: int, state: Any) -> Any:
        point = state[0]

        def twice(x: Array) -> tuple[Array, Array]:
            gradient = jax.grad(lambda x: height(point + widths * x))(x)
            return gradient, gradient

        hessian, gradient = jax.jacfwd(twice, has_aux=True)(jnp.zeros_like(point))
        values, vectors = jnp.linalg.eigh(-hessian)
        root = vectors / jnp.sqrt(abs(values))[None]
        root = widths[:, None] * jnp.where((abs(values) > 1e-12).all(), root, axes)
        step = jnp.nan_to_num(root @ (root.T @ (gradient / widths)))
        trials = point[None] + jnp.array([0, 1, 2, 0.5, 0.1, 0.01])[:, None] * step[None]
        heights = locate.finite(jax.vmap(height)(trials))
        return trials[jnp.argmax(heights)], heights.max(), root

    return lax.fori_loop(0, _NEWTON_STEPS, newton, (point, point[0], axes))


def product(height: Surface, guesses: Array, grid: Grid, trial: Grid | None = None) -> Rule:
    """The rule for an integrand on all of space.

    Points at radius r move out to sinh(c·r)/c, so that heavy tails look normal. The c taken is the
    one whose sum over the `trial` grid is most stable when that shrinks, or without one the least.
    """
    mode, _, root = summit(height, guesses)

    def placed(grid: Grid, c: Any, zoom: Any) -> tuple[Array, Any]:
        points, log_weights = grid
        radius = np.maximum(np.linalg.norm(points, axis=1), 1e-9)
        ratio = zoom * jnp.sinh(c * radius) / (c * radius)
        log_slope = (len(mode) - 1) * jnp.log(ratio) + jnp.log(zoom * jnp.cosh(c * radius))
        return mode[None] + (points * ratio[:, None]) @ root.T, log_weights + log_slope

    def total(setting: Array) -> Array:
        z, log_weight = placed(trial or grid, *setting)
        return jax.nn.logsumexp(locate.finite(jax.vmap(height)(z)) + log_weight)

    c: Any = _FLARES[0]
    if trial:
        settings = jnp.array([(c, zoom) for c in _FLARES for zoom in (1.0, 0.85, 1.15)])
        totals = lax.map(total, settings).reshape(-1, 3)
        c = jnp.array(_FLARES)[jnp.argmax(locate.finite(-jnp.ptp(totals, axis=1)))]
    z, log_weight = placed(grid, c, 1.0)
    return Rule(z, log_weight + jnp.linalg.slogdet(root)[1])
