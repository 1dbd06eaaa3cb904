"""Numerical defaults for the methods of a model that has no closed forms, traced for one row.

Nodes are placed afresh for every value of the parameters, with derivatives switched off, and only
the sum over them is differentiated. They carry derivatives only from the ends of the support.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from l2ejax.errors import InputError
from l2ejax.execution.arrays import Arr
from l2ejax.execution.place import numpy_rules
from l2ejax.inputs.rows import PREDICTORS
from l2ejax.integrals import gauss_hermite, locate, tables, univariate
from l2ejax.integrals.gauss_hermite import MOST_DIMENSIONS, GaussHermite
from l2ejax.integrals.locate import Curve
from l2ejax.integrals.rule import Rule
from l2ejax.integrals.univariate import Univariate
from l2ejax.models.layers import embedding, log_stretch, mixture_of, unshifted
from l2ejax.models.support import wrapped

Params = dict[str, Any]
Model = Any
"""The class of that name, whose module imports this one."""

_MOST_MARKS = 12
_ROUGH = GaussHermite(6)
"""It chooses the flare of a first rule in four dimensions, at a seventh of the cost."""
CUTS = np.linspace(-2 * np.pi, 0, 64, endpoint=False)
"""Where a turn may begin. Any cut is right, and one far from every peak is also accurate."""

STRETCHED = "on the whole line"
"""With this key in its `params`, a `stretchable` model's integral is over log y or logit y."""
FROM, TO = "part from", "part to"
"""The keys in `params` of the ends of a `Part`."""
RULE, MASS_RULE = "rule for the power", "rule for the constant"
"""The keys in `params` of packed rules that are already placed: for f^(1+α), and for a density
that lacks its constant or is truncated. They are for a `location` of 0, except in a mixture. Each
has a first axis of a mixture's components, along which it is repeated."""
CONSTANT = "log of the constant"
"""The key in `params` of what is taken from such a density. At 0 it is the function as written."""


def _placing(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of (model, params, *arrays) that has no derivatives, and is traced once."""

    @partial(jax.jit, static_argnums=0)
    @wraps(function)
    def traced(*arguments: Any) -> Any:
        with numpy_rules():
            return function(*arguments)

    return lambda model, *arguments: traced(model, *_held(arguments))


def _held(tree: Any) -> Any:
    """The values as floats, without derivatives."""
    return lax.stop_gradient(jax.tree.map(lambda value: jnp.asarray(value, float), tree))


def _ready(model: Model, params: Params) -> Params:
    """`params` with what the model derives from them, so that no loop over y repeats that work."""
    return params | model.derived(params)


def turn(model: Model, params: Params) -> tuple[Array, Array]:
    """The `bounds` of an angle: a turn that begins where f is lowest, and so splits no peak."""
    params = _ready(model, _held(params))
    cuts = jnp.asarray(CUTS)
    low = cuts[jnp.argmin(locate.finite(_log_f(model, params)(cuts)))]
    return low, low + 2 * np.pi


def _log_f(model: Model, params: Params, power: Any = 1.0) -> Callable[[Array], Array]:
    """The log of what integrates over y to ∫f^power, over any leading axes of y."""

    def one(y: Array) -> Array:
        value = power * model.log_density(params, y)
        if STRETCHED not in params:
            return value
        return value + (power - 1) * params[STRETCHED] * log_stretch(model, y)

    return jnp.vectorize(one, signature="(d)->()" if model.dimension else None)


def marks(model: Model, params: Params) -> Array:
    """The model's first few `landmarks`, as one vector."""
    values = [jnp.ravel(value) for value in model.landmarks(params)]
    return jnp.concatenate([*values, jnp.zeros(0)])[:_MOST_MARKS]


def on_a_line(
    model: Model, log_f: Curve, bounds: tuple, marks: Arr, *, by_row: bool, stretched: Arr
) -> Univariate:
    """The model of a scalar y, as the adaptive rules see it. This is array code."""
    low, high = bounds
    return Univariate(
        log_f,
        low,
        high,
        wrapped(marks, low) if model.circular else marks,
        discrete=model.discrete,
        by_row=by_row
        and (model.discrete or not mixture_of(model)),  # few panels miss a second mode
        resolution=model.resolution,
        hermite=getattr(model, "hermite", None),
        log_stretch=None if stretched is False else lambda y: stretched * log_stretch(model, y),
        terms=high - low + 1 if isinstance(high - low, float | int) else np.inf,
    )


def _row(model: Model, params: Params) -> Univariate:
    return on_a_line(
        model,
        jax.jit(jax.vmap(partial(model.log_density, params))),
        model.bounds(params),
        marks(model, params),
        by_row=PREDICTORS in params or FROM in params,
        stretched=params.get(STRETCHED, False),
    )


def _guesses(model: Model, params: Params) -> Array:
    """Where the search for a vector's mode may begin: 0, and each run of landmarks."""
    size = model.dimension or 1
    values = jnp.append(jnp.zeros(size), marks(model, params))
    return jnp.stack([values[first : first + size] for first in range(len(values) - size + 1)])


def _surface(model: Model, params: Params, power: Any) -> tuple[Any, Array]:
    """The log of f^power as an integrand over all of space, and guesses at its mode."""
    onto, log_g = embedding(model, params), _log_f(model, params, power)

    def height(z: Array) -> Array:
        y = onto(z)
        return log_g(y) + onto.log_abs_det_jacobian(z, y).sum()

    return height, jnp.nan_to_num(jax.vmap(onto.inv)(_guesses(model, params)), posinf=0, neginf=0)


def _vector_rule(model: Model, params: Params, power: Any, scatter: bool) -> Rule:
    height, guesses = _surface(model, params, power)
    size = guesses.shape[1]
    if scatter or size > MOST_DIMENSIONS:
        rule = gauss_hermite.product(height, guesses, gauss_hermite.scattered(size))
    else:
        given = getattr(model, "hermite", None)
        grid = (given or GaussHermite.default(size)).grid(size, model.resolution)
        rough = size == MOST_DIMENSIONS and not (model.resolution or given)
        rule = gauss_hermite.product(height, guesses, grid, _ROUGH.grid(size) if rough else grid)
    onto = embedding(model, params)
    y = jax.vmap(onto)(rule.y)
    log_slope = jax.vmap(lambda z, y: onto.log_abs_det_jacobian(z, y).sum())(rule.y, y)
    return Rule(y, rule.log_weight + log_slope)


@_placing
def _placed_rule(model: Model, params: Params, power: Array) -> Rule:
    if not model.dimension:
        return _row(model, params).rule(power)[0]
    rule = _vector_rule(model, params, power, scatter=False)
    return rule.pruned(_log_f(model, params, power)(rule.y))


def rule_and_values(
    model: Model, params: Params, power: Any, packed: Any = None
) -> tuple[Rule, Array]:
    """The rule for f^power, and log f^power at its points."""
    if packed is None:
        rule = _placed_rule(model, params, power)
    else:
        panels = not (model.discrete or getattr(model, "hermite", None))
        rule = Rule.unpacked(_held(packed)[0], not model.discrete, panels)
    rule = rule.following(*model.bounds(params))
    return rule, _log_f(model, params, power)(rule.y)


def nodes(model: Model, params: Params) -> tuple[Array, Array]:
    """Points and log weights for integrands like f: the model's own, or else `placed_nodes`."""
    return model.nodes(params) if hasattr(model, "nodes") else placed_nodes(model, params)


def placed_nodes(model: Model, params: Params) -> tuple[Array, Array]:
    """Weightless points have a finite log f."""
    rule, log_f = rule_and_values(model, _ready(model, params), 1.0)
    return rule.y, rule.completed(log_f)


def log_integral(model: Model, params: Params, alpha: Array) -> Array:
    """log ∫f^(1+α), or +inf where it diverges."""
    if (model.dimension or 1) > MOST_DIMENSIONS:
        raise InputError(
            f"∫f^(1+α) is numerical in up to {MOST_DIMENSIONS} dimensions, and y has "
            f"{model.dimension}. Give its closed form as `log_integral`, or use MLE() or Trimmed()."
        )
    params = _ready(model, unshifted(model, params))
    if RULE in params and model.location and not mixture_of(model):
        params[model.location] = np.zeros(())
    rule, log_g = rule_and_values(model, params, 1 + alpha, params.get(RULE))
    return rule.log_sum(log_g)


def log_mass_and_integral(model: Model, params: Params, alpha: Array, packed: Any = None) -> Array:
    """log ∫f and log ∫f^(1+α), both by the rule for f, which may be ready made."""
    rule, log_f = rule_and_values(model, _ready(model, params), 1.0, packed)
    stretch = params[STRETCHED] * log_stretch(model, rule.y) if STRETCHED in params else 0.0
    return jnp.stack([rule.log_sum(log_f), rule.log_sum((1 + alpha) * log_f + alpha * stretch)])


@_placing
def _log_peak(model: Model, params: Params) -> Array:
    if not model.dimension:
        return _row(model, params).log_peak()[0]
    mode = gauss_hermite.summit(*_surface(model, params, 1.0))[0]
    return model.log_density(params, embedding(model, params)(mode))


def log_peak(model: Model, params: Params) -> Array:
    """The largest log f or, where f has a pole, its value among typical rows."""
    return _log_peak(model, _ready(model, _held(unshifted(model, params))))


@_placing
def _mass_below(model: Model, params: Params, level: Array) -> Array:
    if not model.dimension:
        return _row(model, params).mass_below(level).reshape(())
    rule = _vector_rule(model, params, 1.0, scatter=True)
    levels = locate.finite(_log_f(model, params)(rule.y))
    return tables.points_below((levels, jnp.exp(levels + rule.log_weight)), level)


def tail_probability(model: Model, params: Params, y: Array) -> Array:
    """P(f(Y) ≤ f(y))."""
    level = model.log_density(params, y)
    found = _mass_below(model, _ready(model, _held(unshifted(model, params))), level)
    return jnp.where(level > -jnp.inf, jnp.clip(found, 0.0, 1.0), 0.0)


@_placing
def _quantile(model: Model, params: Params, probability: Array) -> Array:
    return _row(model, params).quantile(probability[None])[0]


def quantile(model: Model, params: Params, probability: Array) -> Array:
    """The inverse distribution function."""
    if model.dimension:
        raise InputError("A vector y has no quantiles, so drawing from it needs `sample`.")
    return _quantile(model, _ready(model, _held(params)), probability)


def sample(model: Model, params: Params, key: Array) -> Array:
    """One draw, by inversion."""
    eps, _ = locate.precision()
    y = model.quantile(params, jax.random.uniform(key, minval=eps))
    return wrapped(y) if model.circular else y


def mean(model: Model, params: Params) -> Array:
    """The mean or, where the tails are too heavy for the nodes to give one, the median.

    That of an angle is its mean direction.
    """
    params = _ready(model, params)
    y, log_weight = nodes(model, params)
    log_mass = log_weight + _log_f(model, params)(y)
    if model.dimension:
        return jax.nn.softmax(log_mass) @ y
    if model.circular:
        return wrapped(univariate.mean_direction(y, log_mass)[0], model.bounds(params)[0])
    return univariate.mean(y, log_mass, model.quantile(params, jnp.asarray(0.5))[None])[0]
