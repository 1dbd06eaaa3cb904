"""How a fit sees each row, on a scale that every family shares."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.criteria.objective import Objective, Setting, acting_log_densities, log_integrals
from l2ejax.execution.fusing import special, xp
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.space import Space
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.search.tiles import tiled

IMPOSSIBLE = 1e100
"""The surprise of a row with no density. Its square is still finite."""


class View(NamedTuple):
    """Arrays with member, lane and row axes."""

    log_f: Any
    surprise: Any
    """How far log f is under its peak: z²/2 for a normal."""
    error: Any
    """The distance of y from its fitted centre if the model `predicts` it, and otherwise 0."""


def predicts(space: Space) -> bool:
    """Whether a fit of one variable on a line is also judged by its one fitted value a row.

    A regression is. So is a family with a `loose_mean`.
    """
    model = space.model
    judged = space.layout.columns is not None or model.loose_mean
    return judged and not (space.layout.event or model.mixture or model.circular)


def viewed(
    problem: Problem, objective: Objective, samples: Samples, theta: np.ndarray, alpha: np.ndarray
) -> View:
    """The rows under each θ, of shape (members, lanes, q)."""
    member, length = (samples.rows, alpha), samples.rows.weight.shape[1]
    width = 1 if problem.dear else 8
    return tiled(_view, objective, problem.fixed, member, theta, rows=length, width=width)


def surprises(objective: Objective, theta: Array, rows: Rows, setting: Setting) -> Array:
    """Each row's. Atoms would dwarf the peak of the rest, so it is also measured without them."""
    space, alpha = objective.space, setting.alpha
    log_f = acting_log_densities(objective, theta, rows, setting)
    log_integral = log_integrals(objective, theta, rows.known, setting)
    whole = _surprise(space, log_f, log_integral, alpha)
    if not space.model.atoms:
        return whole
    at_atoms = [rows._replace(y=jnp.full_like(rows.y, atom)) for atom in space.model.atoms]
    atoms = jnp.stack([space.log_densities(theta, setting.fixed, each) for each in at_atoms])
    rest = jnp.log1p(-jnp.exp(atoms).sum(0))
    log_integral += jnp.log1p(-jnp.exp((1 + alpha) * atoms - log_integral).sum(0))
    apart = _surprise(space, log_f - rest, log_integral - (1 + alpha) * rest, alpha)
    return jnp.minimum(whole, apart)


def _surprise(space: Space, log_f: Array, log_integral: Array, alpha: Array) -> Array:
    """The peak is that of a normal with the same ∫f^(1+α), which needs no search for a mode."""
    below = (log_integral + space.dimension / 2 * jnp.log1p(alpha)) / alpha - log_f
    return jnp.where(jnp.isfinite(below), jnp.clip(below, 0, IMPOSSIBLE), IMPOSSIBLE)


def deviations(surprise: np.ndarray, space: Space) -> np.ndarray:
    """How many standard deviations out a normal of one variable is as rare."""
    z = xp.sqrt(2 * surprise)
    if space.dimension == 1:
        return z
    return xp.minimum(z, -special.ndtri(special.gammaincc(space.dimension / 2, surprise) / 2))


def _view(objective: Objective, fixed: Params, member: tuple[Rows, Array], theta: Array) -> View:
    space, (rows, alpha) = objective.space, member

    def one(theta: Array) -> View:
        log_f = space.log_likelihoods(theta, fixed, rows)
        error = jnp.zeros_like(log_f)
        if predicts(space) and not space.layout.censored:
            params = fixed | space.constrain(theta)
            centre = jax.vmap(lambda row: space.model.centre(params | row.known))(rows)
            error = jnp.fmin(abs(rows.y - centre), IMPOSSIBLE**2)
        finite = jnp.where(log_f > -IMPOSSIBLE, jnp.minimum(log_f, IMPOSSIBLE), -IMPOSSIBLE)
        return View(finite, surprises(objective, theta, rows, Setting(fixed, alpha, 0.0)), error)

    return jax.vmap(one)(theta)
