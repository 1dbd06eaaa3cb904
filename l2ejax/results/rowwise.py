"""What a fitted model says of rows: its own, or new ones. It is array code."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.criteria.evaluation import row_terms
from l2ejax.criteria.objective import (
    Objective,
    Setting,
    Widths,
    as_member,
    by_start,
    distributions,
    on_block,
    widened,
)
from l2ejax.errors import InputError
from l2ejax.execution.arrays import Arr, library, taken
from l2ejax.execution.place import working
from l2ejax.inference.truncation import falls, taper
from l2ejax.inputs.rows import ENDS, OPEN, Rows
from l2ejax.models.base import Model, Params
from l2ejax.models.declared.rewriting import with_strong_zeros
from l2ejax.models.distributions import Distributions
from l2ejax.models.layers import curve_of
from l2ejax.models.space import Origin, Space
from l2ejax.models.support import wrapped
from l2ejax.search.default.views import surprises
from l2ejax.search.members import Point
from l2ejax.search.weighted import fixed_ends
from l2ejax.sources.pages import joined, split

RowFunction = Callable[..., Any]
"""(the rows' `Distributions`, their y, *args) → arrays by row, which may broadcast."""

_BLOCK = 2**16


def log_density(at: Distributions, y: Arr) -> Arr:
    log_f = at.log_likelihood(y)
    return library(y).where(log_f == log_f, log_f, -np.inf)


def mean(at: Distributions, y: Arr) -> Arr:
    return at.mean()


def centre(at: Distributions, y: Arr) -> Arr:
    return at.centre()


def residual(at: Distributions, y: Arr) -> Arr:
    if ENDS[0] in at.own:
        y = library(y).where(at.own[ENDS[0]] < at.own[ENDS[1]], np.nan, y)
    difference = y - at.mean()
    return wrapped(difference) if at.model.circular else difference


def cdf(at: Distributions, y: Arr) -> Arr:
    return at.cdf(y)


def reaches_centre(at: Distributions, y: Arr) -> Arr:
    """The `cdf` of an exact fit."""
    return 1.0 * (y >= at.centre())


def quantile(at: Distributions, probability: np.ndarray) -> np.ndarray:
    return np.select([probability == 0, probability == 1], at.bounds(), at.quantile(probability))


def quantiles(at: Distributions, y: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return np.stack([at.quantile(np.full(len(y), each)) for each in probabilities], 1)


def of_each_row(function: Callable[..., Any]) -> RowFunction:
    """From a JAX function of (model, one row's params, its y, *args)."""
    return lambda at, y, *args: at.apply(function, y, *args)


@of_each_row
def mean_and_slopes(model: Model, params: Params, y: Array, zeros: Params) -> tuple[Any, ...]:
    """The mean, its derivatives in the parameters that `zeros` names, and the support's ends."""

    def moved(shift: Params, params: Params) -> Array:
        return model.mean(params | {name: params[name] + shift[name] for name in shift})

    slopes, ends = jax.jacfwd(moved), jnp.array(model.bounds(params), float)
    if curve_of(model):
        return *with_strong_zeros(moved, slopes, zeros, params), ends
    return model.mean(params), slopes(zeros, params), ends


def draw(at: Distributions, index: np.ndarray, seed: int) -> np.ndarray:
    return at.apply(_draw, index, np.array(divmod(seed, 2**32)))  # a kernel takes floats


def _draw(model: Model, params: Params, index: Array, halves: Array) -> Array:
    key = jax.random.key(halves.astype(int) @ np.array([2**32, 1]))
    return model.sample(params, jax.random.fold_in(key, index.astype(jnp.uint32)))


def weights(objective: Objective, theta: Arr, rows: Rows, setting: Setting) -> Arr:
    """By member and row, (f/peak)^α on the objective's scale: the factor on the row's score."""
    rows = widened(rows, setting.widths)
    terms, xp = row_terms(objective, theta, rows, setting, 0), library(rows)
    if objective.stretched:
        below = surprises(objective, theta, rows, setting, terms)
    else:
        below = distributions(objective.space, theta, setting.fixed, rows).log_peak() - terms.log_f
    found = xp.exp(-by_start(setting.alpha)[..., None] * xp.maximum(below, 0))
    return xp.where(xp.isfinite(terms.log_f), found, 0)[:, 0] * setting.admits(rows)


def block_weights(
    objective: Objective, block: Rows, theta: Arr, fixed: Params, origin: Origin, tuning: Any
) -> Arr:
    """The same, as a kernel for `Source.map`."""
    return weights(objective, *as_member(block, theta, origin), Setting(fixed, *tuning))[0]


def tails(space: Space, theta: Arr, rows: Rows, fixed: Params) -> Arr:
    """By member and row, the model's chance of a row with so low a density."""
    return distributions(space, theta, fixed, rows).tail_probability(rows.y[:, None])[:, 0]


def block_tails(
    space: Space, block: Rows, theta: Arr, fixed: Params, origin: Origin, widths: Widths | None
) -> Arr:
    """The same, as a kernel for `Source.map`."""
    theta, rows = as_member(block, theta, origin)
    return tails(space, theta, widened(rows, widths), fixed)[0]


def on_fitted_rows(
    static: tuple[Space, RowFunction], block: Rows, theta: Arr, fixed: Params, origin: Origin
) -> Any:
    """The kernel for `Source.map`. It works on centred rows, as the fit did."""
    space, function = static
    return _for_each(function(*on_block(space, block, theta, fixed, origin)), len(block.weight))


def says_nothing(space: Space, block: Rows, theta: Arr, fixed: Params, origin: Origin) -> Arr:
    """The kernel for which censored rows hold the whole support, whatever the parameters."""
    (low, high), (least, most) = block.ends, fixed_ends(space, fixed, block.take(None))
    return (low < high) & (low <= least[0].clip(min=-OPEN)) & (high >= most[0].clip(max=OPEN))


def members_weights(point: Point, rows: Rows) -> np.ndarray:
    """`Fit.weights` for a batch of padded samples."""
    space, rows = point.objective.space, taken(point.origin, np.s_[:, None]).centred(rows)
    if point.cut is not None:
        return taper(falls(space, rows, point.theta, point.fixed), point.cut[:, None])
    return weights(point.objective, point.theta[:, None], rows, point.setting)


def members_tails(point: Point, rows: Rows) -> np.ndarray:
    """Their tail probabilities."""
    space, rows = point.objective.space, taken(point.origin, np.s_[:, None]).centred(rows)
    return tails(space, point.theta[:, None], widened(rows, point.setting.widths), point.fixed)


def members_means(point: Point, rows: Rows) -> np.ndarray:
    """Their fitted means."""
    space, origin = point.objective.space, taken(point.origin, np.s_[:, None])
    if space.layout.event:
        raise InputError("For a vector y, pass the rows to `predict` as X.")
    at = distributions(space, point.theta[:, None], point.fixed, origin.centred(rows))
    return np.broadcast_to(at.mean()[:, 0] + origin.y, rows.y.shape)


def on_new_rows(
    model: Model, function: RowFunction, params: Params, y: np.ndarray, known: Params, *args: Any
) -> Any:
    """Apply a row function to NumPy rows, with natural parameters."""
    if not len(y):
        raise InputError("There are no rows to apply the fit to.")
    # Derivatives in the coefficients need the model with its columns.
    make = Distributions if function is mean_and_slopes else Distributions.of
    params = {name: np.asarray(value, float) for name, value in params.items()}

    def of_block(block: Rows) -> Any:
        at = make(model, {k: v for k, v in params.items() if k not in known}, block.known, 0)
        return _for_each(function(at, block.y, *args), len(block.y))

    with working():
        return joined(map(of_block, split(Rows(y, known, np.ones(len(y))), _BLOCK)))


def _for_each(values: Any, count: int) -> Any:
    return jax.tree.map(lambda a: library(a).broadcast_to(a, (count, *a.shape[1:])), values)
