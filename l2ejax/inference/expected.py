"""What the fitted model expects of each row's gradient g and score s."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from l2ejax.criteria.evaluation import design_of, row_terms, scores, unchained
from l2ejax.criteria.objective import distributions
from l2ejax.criteria.row_kernel import RowTerms
from l2ejax.execution.arrays import either
from l2ejax.execution.stages import directly
from l2ejax.inference.nodes import at_nodes, in_parts, model_nodes, normal_points
from l2ejax.inference.truncation import fall, taper
from l2ejax.inputs.rows import Rows
from l2ejax.models.composite.wrapper import is_normal
from l2ejax.models.space import Space
from l2ejax.search.members import Point

_NORMAL_SCORES = np.linspace(-4.6, 4.6, 24)
"""A normal's nodes, which are far fewer than the general rule's."""
_PREDICTORS = 4
"""So many linear predictors a row, or one for each value of y, are represented exactly."""
_NODES = 256
"""About the number in a rule."""
_FULL_BELIEF = 0.5
"""A row with this share of the weight that the model expects counts as a whole row."""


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
    numbers = _NODES * design_of(point.objective.space).size

    def of_some(own: Any, rows: Rows) -> Expected:
        parts = [_expected(Point(*point[:2], *own), part) for part in in_parts(rows, numbers)]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays, 1), *parts)

    return directly(of_some, point[2:], rows, cells=len(_NORMAL_SCORES) * rows.weight.shape[1])


def _expected(point: Point, rows: Rows) -> Expected:
    objective, fixed = replace(point.objective, chains=False), point.fixed
    theta = point.theta[:, None]
    space, setting = objective.space, point.setting
    plain = rows._replace(width=None)
    design, index, at = design_of(space), located(space), distributions(space, theta, fixed, plain)

    def losses(y: np.ndarray) -> RowTerms:
        return row_terms(objective, theta, plain, setting, 1, np.ones((1, 1, 1)), y)

    def in_theta(terms: np.ndarray) -> np.ndarray:
        terms = np.broadcast_to(terms, (*rows.weight.shape, *terms.shape[2:]))
        return design.each(rows.x, terms[:, None])[:, 0][..., index]

    if is_normal(space.model) and not space.layout.event:
        nodes = normal_points(at, _NORMAL_SCORES[None, :, None])
        mass = softmax(-(_NORMAL_SCORES**2) / 2)
    else:
        nodes, mass, _ = model_nodes(at)
    terms = at_nodes(losses, nodes)
    slopes = at_nodes(partial(scores, space, theta, fixed, plain, chains=False), nodes).slopes
    own = row_terms(objective, theta, rows, setting, 0, np.ones((1, 1, 1))).mass[:, 0]
    if rows.width is not None:  # it divides a row's score, and leaves its gradient as it was
        own, slopes = own / rows.width, slopes / rows.width[..., None, None]
    belief = own / np.vecdot(mass, terms.mass)
    belief = np.minimum(belief / _FULL_BELIEF, 1)
    if point.cut is not None:
        belief *= taper(fall(at, rows.y[:, None])[:, 0], point.cut[:, None])

    # A curve's many parameters act through its few values, so they come in once the nodes are gone.
    wanted, mass = design.touches(np.isin(np.arange(space.size), index)), mass[..., None]
    if (onward := unchained(space, theta, fixed, rows)) is None:
        onward = np.eye(len(wanted))[None, None, None]
    onward = np.where(wanted, onward[:, 0], 0)
    wanted = np.flatnonzero(onward.any((0, 1, 3)))
    both = np.concatenate([slopes[..., wanted], terms.slopes[..., wanted]], -1)
    both = np.where(np.isfinite(both) & (mass > 0), both, 0)
    both = _fewer(np.sqrt(mass) * (both - mass.mT @ both), space)
    both = np.stack(np.split(both, 2, -1)) @ onward[:, :, wanted]
    score = in_theta(scores(space, theta, fixed, rows).slopes[:, 0])
    usable = np.isfinite(belief + score.sum(-1) + (both**2).sum((0, -2, -1)))
    found = Expected(belief, score, *map(in_theta, both))
    return either(usable, found, jax.tree.map(np.zeros_like, found))


def _fewer(matrix: np.ndarray, space: Space) -> np.ndarray:
    """Matrices of few rows with the same MᵀM, since M has little rank however many nodes it has."""
    rank = min(matrix.shape[-1], 2 * max(_PREDICTORS, space.dimension))
    mixing = np.random.default_rng(0).standard_normal((matrix.shape[-1], rank))
    columns = matrix / (np.abs(matrix).max(-2, keepdims=True) + 1e-300)
    return np.linalg.qr(columns @ mixing).Q.mT @ matrix
