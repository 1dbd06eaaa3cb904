"""Numerical defaults for the methods of a model that has no closed forms.

Nodes are placed afresh for every value of the parameters, with derivatives switched off, and only
the sum over them is differentiated. They carry derivatives only from the ends of the support.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from l2ejax.errors import InputError
from l2ejax.inputs.rows import PREDICTORS
from l2ejax.integrals import continuous, counts, gauss_hermite, locate, tables
from l2ejax.integrals.chart import Chart
from l2ejax.integrals.gauss_hermite import MOST_DIMENSIONS, GaussHermite
from l2ejax.integrals.rule import Rule
from l2ejax.models.integrand import Integrand, Params
from l2ejax.models.support import wrapped

_MOST_MARKS = 12
_PANELS, _ROW_PANELS = 22, 8
"""In a rule that all rows share, and in one that each row needs for itself."""
_CELLS, _ROW_CELLS = 64, 24
_AFIELD = np.geomspace(1.05, 200, 128)[None]
"""Multiples of a mode's reach, close enough for another mode as wide to show at one of them."""
_ROUGH = GaussHermite(6)
"""It chooses the flare of a first rule in four dimensions, at a seventh of the cost."""
_CUTS = np.linspace(-2 * np.pi, 0, 64, endpoint=False)
"""Where a turn may begin. Any cut is right, and one far from every peak is also accurate."""

STRETCHED = "on the whole line"
"""With this key in its `params`, a `stretchable` model's integral is over log y or logit y."""
FROM, TO = "part from", "part to"
"""The keys in `params` of the ends of a `Part`."""

_traced_once = partial(jax.jit, static_argnums=0)


def _held(tree: Any) -> Any:
    """The values as floats, without derivatives."""
    return lax.stop_gradient(jax.tree.map(lambda value: jnp.asarray(value, float), tree))


def _ready(model: Integrand, params: Params) -> Params:
    """`params` with what the model derives from them, so that no loop over y repeats that work."""
    return params | model.derived(params)


def turn(model: Integrand, params: Params) -> tuple[Array, Array]:
    """The `bounds` of an angle: a turn that begins where f is lowest, and so splits no peak."""
    params = _ready(model, _held(params))
    cuts = jnp.asarray(_CUTS)
    low = cuts[jnp.argmin(locate.finite(_log_f(model, params)(cuts)))]
    return low, low + 2 * np.pi


def log_stretch(model: Integrand, y: Array) -> Array:
    """log dy/dt, where t is y on the model's `stretchable` scale."""
    slope = y * (1 - y) if model.stretchable == "logit" else y
    if model.stretchable == "atoms":
        slope = 1 / jnp.sum(1 / abs(jnp.expand_dims(y, -1) - np.array(model.atoms)), -1)
    log_slope = jnp.log(jnp.where(slope > 0, slope, 1.0))
    return log_slope.sum(-1) if model.dimension else log_slope


def _log_f(model: Integrand, params: Params, power: Any = 1.0) -> Callable[[Array], Array]:
    """The log of what integrates over y to ∫f^power, over any leading axes of y."""

    def one(y: Array) -> Array:
        value = power * model.log_density(params, y)
        return value + (power - 1) * model.log_stretch(y) if STRETCHED in params else value

    return jnp.vectorize(one, signature="(d)->()" if model.dimension else None)


def _marks(model: Integrand, params: Params) -> Array:
    values = [jnp.ravel(value) for value in model.landmarks(params)]
    return jnp.concatenate([*values, jnp.zeros(0)])[:_MOST_MARKS]


def _panels(model: Integrand, params: Params, power: Any = 1.0, share: Array | None = None) -> Any:
    """Panels for f^power. A `share` of 1 gives twice as many, and ½ the usual, in equal shapes."""
    log_g, marks, bounds = _log_f(model, params, power), _marks(model, params), model.bounds(params)
    marks = wrapped(marks, bounds[0]) if model.circular else marks

    def cover(marks: Array, splits: Any, capacity: int) -> Any:
        if model.discrete:
            return counts.panels(log_g, *bounds, marks, splits, capacity)
        return continuous.panels(log_g, Chart(*bounds), marks, splits, capacity, power)

    if model.resolution:  # what the first rule lacked may be a whole mode
        marks = jnp.append(marks, _far_modes(log_g, cover(marks, 1, 1).rule(), model.discrete))
    count = (_ROW_PANELS if PREDICTORS in params or FROM in params else _PANELS) + 2 * len(marks)
    count *= 2**model.resolution
    if share is None:
        return cover(marks, count - 2, count - 2)
    return cover(marks, (2 * count * share).astype(int) - 2, 2 * count - 2)


def _far_modes(log_g: Callable[[Array], Array], rule: Rule, discrete: bool) -> Array:
    """On each side, the rule's last high point, and the highest of many beyond its mass."""
    heights = locate.finite(log_g(rule.y))
    near = rule.pruned(heights).y
    y = (near.max() + near.min()) / 2 + locate.SIDES[:, None] * jnp.ptp(near) / 2 * _AFIELD
    y = y.round() if discrete else y
    far = y[np.arange(2), locate.finite(log_g(y)).argmax(1)]
    high = heights > heights.max() - locate.NEGLIGIBLE / 2
    last = [rule.y.min(where=high, initial=np.inf), rule.y.max(where=high, initial=-np.inf)]
    return jnp.append(far, jnp.stack(last))


def _guesses(model: Integrand, params: Params) -> Array:
    """Where the search for a vector's mode may begin: 0, and each run of landmarks."""
    size = model.dimension or 1
    marks = jnp.append(jnp.zeros(size), _marks(model, params))
    return jnp.stack([marks[first : first + size] for first in range(len(marks) - size + 1)])


def _surface(model: Integrand, params: Params, power: Any) -> tuple[Any, Array]:
    """The log of f^power as an integrand over all of space, and guesses at its mode."""
    onto, log_g = model.embedding(params), _log_f(model, params, power)

    def height(z: Array) -> Array:
        y = onto(z)
        return log_g(y) + onto.log_abs_det_jacobian(z, y).sum()

    return height, jnp.nan_to_num(jax.vmap(onto.inv)(_guesses(model, params)), posinf=0, neginf=0)


def _vector_rule(model: Integrand, params: Params, power: Any, scatter: bool) -> Rule:
    height, guesses = _surface(model, params, power)
    size = guesses.shape[1]
    if scatter or size > MOST_DIMENSIONS:
        rule = gauss_hermite.product(height, guesses, gauss_hermite.scattered(size))
    else:
        grid = (model.hermite or GaussHermite.default(size)).grid(size, model.resolution)
        rough = size == MOST_DIMENSIONS and not (model.resolution or model.hermite)
        rule = gauss_hermite.product(height, guesses, grid, _ROUGH.grid(size) if rough else grid)
    onto = model.embedding(params)
    y = jax.vmap(onto)(rule.y)
    log_slope = jax.vmap(lambda z, y: onto.log_abs_det_jacobian(z, y).sum())(rule.y, y)
    return Rule(y, rule.log_weight + log_slope)


@_traced_once
def _held_rule(model: Integrand, params: Params, power: Array) -> Rule:
    log_g = _log_f(model, params, power)
    if model.dimension:
        rule = _vector_rule(model, params, power, scatter=False)
    elif model.hermite:
        chart, grid = Chart(*model.bounds(params)), model.hermite.grid(1, model.resolution)
        rule = gauss_hermite.univariate(log_g, chart, _marks(model, params), grid)
    else:
        rule = _panels(model, params, power).rule()
    return rule.pruned(log_g(rule.y))


def _rule(model: Integrand, params: Params, power: Any) -> tuple[Rule, Array]:
    """The rule for f^power, and log f^power at its points."""
    rule = _held_rule(model, *_held((params, power))).following(*model.bounds(params))
    return rule, _log_f(model, params, power)(rule.y)


def nodes(model: Integrand, params: Params) -> tuple[Array, Array]:
    """Points and log weights for integrands like f. Weightless points have a finite log f."""
    rule, log_f = _rule(model, _ready(model, params), 1.0)
    return rule.y, rule.completed(log_f)


def log_integral(model: Integrand, params: Params, alpha: Array) -> Array:
    """log ∫f^(1+α), or +inf where it diverges."""
    if (model.dimension or 1) > MOST_DIMENSIONS:
        raise InputError(
            f"∫f^(1+α) is numerical in up to {MOST_DIMENSIONS} dimensions, and y has "
            f"{model.dimension}. Give its closed form as `log_integral`, or use MLE() or Trimmed()."
        )
    if model.own_nodes:
        y, log_weight = model.nodes(params)
        return Rule(y, log_weight).log_sum(_log_f(model, params, 1 + alpha)(y))
    rule, log_g = _rule(model, _ready(model, model.unshifted(params)), 1 + alpha)
    return rule.log_sum(log_g)


def log_mass_and_integral(model: Integrand, params: Params, alpha: Array) -> Array:
    """log ∫f and log ∫f^(1+α), both by the rule for f."""
    rule, log_f = _rule(model, _ready(model, params), 1.0)
    stretch = model.log_stretch(rule.y) if STRETCHED in params else 0.0
    return jnp.stack([rule.log_sum(log_f), rule.log_sum((1 + alpha) * log_f + alpha * stretch)])


def integral_error(model: Integrand, params: Params, alpha: Array) -> tuple[Array, Array]:
    """The log of the rule's total mass, and the change in `log_integral` with twice the nodes."""
    powers = jnp.stack([jnp.ones_like(alpha), 1 + alpha, 1 + alpha])
    finer, params = model.refined(), _held(model.unshifted(params))

    def total(power: Array, share: Array) -> Array:
        ready = _ready(model, params)
        rule = _panels(model, ready, power, share).rule()
        log_g = _log_f(model, ready, power)(rule.y)
        return rule.log_sum(locate.finite(log_g))

    if model.dimension or model.hermite or model.own_nodes:
        log_mass, value = jax.vmap(partial(log_integral, model, params))(powers[:2] - 1)
        if model.constant == "numerical":  # the rule that found it would only agree with itself
            log_mass = log_integral(finer, _ready(model, params), powers[0] - 1)
        change = abs(log_integral(finer, params, alpha) - value)
    else:  # one compiled rule serves for all three
        shares = jnp.array([1.0 if model.constant == "numerical" else 0.5, 0.5, 1.0])
        log_mass, value, better = jax.vmap(total)(powers, shares)
        change = abs(better - value)
    return log_mass, jnp.where(jnp.isfinite(change), change, jnp.inf)


@_traced_once
def _log_peak(model: Integrand, params: Params) -> Array:
    log_f = _log_f(model, params)
    if model.dimension:
        onto = model.embedding(params)
        return log_f(onto(gauss_hermite.summit(*_surface(model, params, 1.0))[0]))
    found = _panels(model, params)
    if model.discrete:
        return locate.finite(log_f(jnp.append(found.rule().y, found.mode))).max()
    return continuous.log_peak(log_f, found)


def log_peak(model: Integrand, params: Params) -> Array:
    """The largest log f or, where f has a pole, its value among typical rows."""
    return _log_peak(model, _ready(model, _held(model.unshifted(params))))


def _cells(model: Integrand, params: Params) -> tuple[Any, tables.Cells, Array]:
    """The panels, their cells, and the mass beyond each end."""
    found, log_f = _panels(model, params), _log_f(model, params)
    cells = found.cells(log_f, _ROW_CELLS if PREDICTORS in params else _CELLS)
    if model.discrete:
        return found, cells, jnp.zeros(2)
    rule = found.rule()
    probes = log_f(rule.y[-4:])
    return found, cells, jnp.exp(locate.finite(rule.completed(probes)[-4::2] + probes[::2]))


@_traced_once
def _tail_probability(model: Integrand, params: Params, level: Array) -> Array:
    if model.dimension:
        rule = _vector_rule(model, params, 1.0, scatter=True)
        levels = locate.finite(_log_f(model, params)(rule.y))
        return tables.points_below((levels, jnp.exp(levels + rule.log_weight)), level)
    _, cells, beyond = _cells(model, params)
    if model.discrete:
        return tables.points_below((cells.level.ravel(), cells.mass.ravel()), level)
    return tables.cells_below(cells, level) * (1 - beyond.sum())


def tail_probability(model: Integrand, params: Params, y: Array) -> Array:
    """P(f(Y) ≤ f(y))."""
    level = model.log_density(params, y)
    found = _tail_probability(model, _ready(model, _held(model.unshifted(params))), _held(level))
    return jnp.where(level > -jnp.inf, jnp.clip(found, 0.0, 1.0), 0.0)


@_traced_once
def _quantile(model: Integrand, params: Params, probability: Array) -> Array:
    found, cells, beyond = _cells(model, params)
    return found.point(cells.position(probability, beyond))


def quantile(model: Integrand, params: Params, probability: Array) -> Array:
    """The inverse distribution function."""
    if model.dimension:
        raise InputError("A vector y has no quantiles, so drawing from it needs `sample`.")
    return _quantile(model, _ready(model, _held(params)), _held(probability))


def sample(model: Integrand, params: Params, key: Array) -> Array:
    """One draw, by inversion."""
    eps, _ = locate.precision()
    y = model.quantile(params, jax.random.uniform(key, minval=eps))
    return wrapped(y) if model.circular else y


def mean(model: Integrand, params: Params) -> Array:
    """The mean or, where the tails are too heavy for the nodes to give one, the median.

    That of an angle is its mean direction.
    """
    params = _ready(model, params)
    y, log_weight = model.nodes(params)
    share = jax.nn.softmax(log_weight + _log_f(model, params)(y))
    if model.circular:
        return wrapped(jnp.arctan2(share @ jnp.sin(y), share @ jnp.cos(y)), model.bounds(params)[0])
    average = share @ y
    if model.dimension:
        return average
    median = model.quantile(params, jnp.asarray(0.5))
    moment = share * abs(y - median)
    rare = share < 1e-10
    return jnp.where(jnp.sum(moment * rare) < 0.02 * moment.sum(), average, median)
