"""A model's density on a grid that points from it guide, as a check on the numerical rules."""

from functools import partial

import jax
import numpy as np
from jax import Array

from l2ejax.integrals import brute
from l2ejax.models.atoms import at_atoms
from l2ejax.models.base import Model, Params
from l2ejax.models.support import wrapped

_BLOCK = 4096


def log_densities(model: Model, params: Params, y: np.ndarray) -> np.ndarray:
    """log f at any number of points, by one compiled program."""
    blocks = np.resize(y, (-(-len(y) // _BLOCK), _BLOCK, *y.shape[1:]))
    return np.concatenate([_log_densities(model, params, block) for block in blocks])[: len(y)]


def grid(model: Model, params: Params, points: np.ndarray) -> brute.Grid:
    """A grid over the whole support, which is fine wherever the `points` lie."""
    log_f = partial(log_densities, model, params)
    if points.ndim > 1:
        onto = model.embedding(params)
        z, weight = brute.over_space(np.asarray(onto.inv(points)))
        y = np.asarray(onto(z))
        log_slope = np.reshape(onto.log_abs_det_jacobian(z, y), (len(z), -1)).sum(1)
        return brute.Grid.sampled(y, weight * np.exp(log_slope), log_f(y))
    low, high = map(float, _bounds(model, params))
    integrate = brute.over_counts if model.discrete else brute.over_interval
    found = integrate(log_f, wrapped(points, low) if model.circular else points, low, high)
    if not model.mixed:
        return found
    atoms, between = np.array(model.atoms), ~at_atoms(model, found.y)
    masses = atoms, np.ones(len(atoms)), log_f(atoms), np.zeros(len(atoms))
    return brute.Grid._make([*map(np.append, (each[between] for each in found[:4]), masses), False])


def undefined(found: brute.Grid, points: np.ndarray) -> np.ndarray:
    """Where the log density is NaN or +inf among the points. Beyond them it may overflow."""
    inner = (found.y >= points.min(0)) & (found.y <= points.max(0))
    return ~(found.log_f < np.inf) & inner.reshape(len(inner), -1).all(1)


@partial(jax.jit, static_argnums=0)
def _log_densities(model: Model, params: Params, y: Array) -> Array:
    return jax.vmap(partial(model.log_density, params))(y)


@partial(jax.jit, static_argnums=0)
def _bounds(model: Model, params: Params) -> tuple[Array, Array]:
    return model.bounds(params)
