"""What the fitted model expects of each row's gradient g and score s."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr

from l2ejax.criteria.derivatives import evaluate
from l2ejax.criteria.objective import Objective, Setting
from l2ejax.execution.fusing import taken
from l2ejax.inference.truncation import fall, taper
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.space import Origin, Space
from l2ejax.search.tiles import tiled

_NORMAL_SCORES = np.linspace(-4.6, 4.6, 24)
"""Of the quantiles that serve as a rigid family's nodes. They cost little to compile and run."""
_PREDICTORS = 4
"""So many linear predictors a row, or one for each value of y, are represented exactly."""
_FULL_BELIEF = 0.5
"""A row with this share of the weight that the model expects counts as a whole row."""


class Point(NamedTuple):
    """Fitted models. All but the first two fields have a leading member axis."""

    objective: Objective
    fixed: Params
    tuning: Any
    """The rest of the `Setting`."""
    theta: Any
    origin: Origin
    held: Any
    """Which coordinates are at a limit, and have no error."""
    cut: Any = None
    """Where the weights of a trimmed fit begin to fall."""

    def take(self, members: np.ndarray) -> "Point":
        return Point(*self[:2], *taken(self[2:], members))


class Expected(NamedTuple):
    """For each row, in the `located` coordinates of θ."""

    belief: Any
    """How much of the row the fit uses, from 0 to 1."""
    score: Any
    """At its own y."""
    scores: Any
    gradients: Any
    """S and G, with E[ssᵀ] = SᵀS, E[ggᵀ] = GᵀG and an expected Hessian of −GᵀS."""


def located(space: Space) -> np.ndarray:
    """The coordinates that place the rows. Scales and shapes are shared by them all."""
    return np.flatnonzero(~space.unitless | (space.size == 1))


def expected(point: Point, rows: Rows) -> Expected:
    """The expectations at centred rows, which have a leading member axis."""
    members, lanes = (point.tuning, point.theta, point.cut), (rows.y, rows.known)
    return tiled(_expected, point.objective, point.fixed, members, lanes, rows=128, width=32)


def _expected(objective: Objective, fixed: Params, member: Any, lanes: Any) -> Expected:
    tuning, theta, cut = member
    space, setting = objective.space, Setting(fixed, *tuning)
    index = located(space)

    def at(y: Array, known: Params) -> tuple[Array, Array, Array]:
        row = Rows(y, known, jnp.ones(())).take(None)
        sums = evaluate(objective, theta, row, setting, 1)
        score = jax.grad(lambda theta: space.log_densities(theta, fixed, row)[0])(theta)
        return sums.mass, score[index], sums.gradient[index]

    def one(y: Array, known: Params) -> Expected:
        params = fixed | space.constrain(theta) | known
        nodes, mass = _nodes(space, params)
        weight, *slopes = jax.vmap(at, (0, None))(jnp.concatenate([y[None], nodes]), known)
        belief = jnp.minimum(weight[0] / (mass @ weight[1:]) / _FULL_BELIEF, 1)
        if cut is not None:
            belief *= taper(fall(space.model, params, y), cut)
        both = jnp.hstack(slopes)[1:]
        both = jnp.where(jnp.isfinite(both) & (mass > 0)[:, None], both, 0)
        both = _fewer(jnp.sqrt(mass)[:, None] * (both - mass @ both), space)
        usable = jnp.isfinite(belief + slopes[0][0].sum() + (both**2).sum())
        found = Expected(belief, slopes[0][0], *jnp.split(both, 2, axis=1))
        return jax.tree.map(lambda array: jnp.where(usable, array, 0), found)

    return jax.vmap(one)(*lanes)


def _nodes(space: Space, params: Params) -> tuple[Array, Array]:
    """Values of y, and probabilities, that stand for one row's distribution."""
    model = space.model
    if model.rigid and not space.layout.event:
        y = jax.vmap(model.quantile, (None, 0))(params, jnp.asarray(ndtr(_NORMAL_SCORES)))
        return y, jax.nn.softmax(-(_NORMAL_SCORES**2) / 2)
    lattice = model.lattice(params)
    y, log_weight = model.nodes(params) if lattice is None else (lattice, 0.0)
    log_mass = jax.vmap(model.log_density, (None, 0))(params, y) + log_weight
    return y, jax.nn.softmax(jnp.where(jnp.isfinite(log_mass), log_mass, -jnp.inf))


def _fewer(matrix: Array, space: Space) -> Array:
    """A matrix of few rows with the same MᵀM, since M has little rank however many nodes it has."""
    rank = min(matrix.shape[1], 2 * max(_PREDICTORS, space.dimension))
    mixing = np.random.default_rng(0).standard_normal((matrix.shape[1], rank))
    columns = matrix / (jnp.abs(matrix).max(0) + 1e-300)
    return jnp.linalg.qr(columns @ mixing)[0].T @ matrix
