"""A model's density on a grid that points from it guide, as a check on the numerical rules."""

from functools import partial

import numpy as np

from l2ejax.inputs.rows import PREDICTORS
from l2ejax.integrals import brute
from l2ejax.models.atoms import at_atoms
from l2ejax.models.base import Model, Params
from l2ejax.models.distributions import Distributions
from l2ejax.models.layers import embedding, is_mixed
from l2ejax.models.support import wrapped


def _one(model: Model, params: Params) -> Distributions:
    values = {name: np.asarray(value, float)[None] for name, value in params.items()}
    own = {PREDICTORS: values.pop(PREDICTORS)[None]} if PREDICTORS in values else {}
    return Distributions.of(model, values, own, 1)


def log_densities(model: Model, params: Params, y: np.ndarray) -> np.ndarray:
    """log f at any number of points."""
    with np.errstate(all="ignore"):
        return _one(model, params).log_density(np.asarray(y)[None])[0]


def grid(model: Model, params: Params, points: np.ndarray) -> brute.Grid:
    """A grid over the whole support, which is fine wherever the `points` lie."""
    log_f = partial(log_densities, model, params)
    if points.ndim > 1:
        onto = embedding(model, params)
        z, weight = brute.over_space(np.asarray(onto.inv(points)))
        y = np.asarray(onto(z))
        log_slope = np.reshape(onto.log_abs_det_jacobian(z, y), (len(z), -1)).sum(1)
        return brute.Grid.sampled(y, weight * np.exp(log_slope), log_f(y))
    low, high = (end.item() for end in _one(model, params).bounds())
    integrate = brute.over_counts if model.discrete else brute.over_interval
    found = integrate(log_f, wrapped(points, low) if model.circular else points, low, high)
    if not is_mixed(model):
        return found
    atoms, between = np.array(model.atoms), ~at_atoms(model, found.y)
    masses = atoms, np.ones(len(atoms)), log_f(atoms), np.zeros(len(atoms))
    return brute.Grid._make([*map(np.append, (each[between] for each in found[:4]), masses), False])


def undefined(found: brute.Grid, points: np.ndarray) -> np.ndarray:
    """Where the log density is NaN or +inf among the points. Beyond them it may overflow."""
    inner = (found.y >= points.min(0)) & (found.y <= points.max(0))
    return ~(found.log_f < np.inf) & inner.reshape(len(inner), -1).all(1)
