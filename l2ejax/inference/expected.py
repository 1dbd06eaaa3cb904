"""What the fitted model expects of each row's gradient g and score s."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from l2ejax.criteria.evaluation import design_of, row_terms, scores
from l2ejax.criteria.objective import distributions
from l2ejax.criteria.row_kernel import RowTerms
from l2ejax.execution.arrays import either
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
    size = design_of(point.objective.space).size
    parts = [_expected(point, part) for part in in_parts(rows, _NODES * size)]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, 1), *parts)


def _expected(point: Point, rows: Rows) -> Expected:
    objective, fixed, theta = point.objective, point.fixed, point.theta[:, None]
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
    slopes = at_nodes(partial(scores, space, theta, fixed, plain), nodes).slopes
    own = row_terms(objective, theta, rows, setting, 0, np.ones((1, 1, 1))).mass[:, 0]
    if rows.width is not None:  # it divides a row's score, and leaves its gradient as it was
        own, slopes = own / rows.width, slopes / rows.width[..., None, None]
    belief = own / np.vecdot(mass, terms.mass)
    belief = np.minimum(belief / _FULL_BELIEF, 1)
    if point.cut is not None:
        belief *= taper(fall(at, rows.y[:, None])[:, 0], point.cut[:, None])

    wanted, mass = design.touches(np.isin(np.arange(space.size), index)), mass[..., None]
    both = np.concatenate([slopes, terms.slopes], -1)
    both = np.where(np.isfinite(both) & (mass > 0) & np.tile(wanted, 2), both, 0)
    both = _fewer(
        np.sqrt(mass) * (both - (mass * both).sum(-2, keepdims=True)), 2 * wanted.sum(), space
    )
    score = in_theta(scores(space, theta, fixed, rows).slopes[:, 0])
    usable = np.isfinite(belief + score.sum(-1) + (both**2).sum((-2, -1)))
    found = Expected(belief, score, *map(in_theta, np.split(both, 2, -1)))
    return either(usable, found, jax.tree.map(np.zeros_like, found))


def _fewer(matrix: np.ndarray, rank: int, space: Space) -> np.ndarray:
    """Matrices of few rows with the same MᵀM, since M has little rank however many nodes it has."""
    rank = min(rank, 2 * max(_PREDICTORS, space.dimension))
    mixing = np.random.default_rng(0).standard_normal((matrix.shape[-1], rank))
    columns = matrix / (np.abs(matrix).max(-2, keepdims=True) + 1e-300)
    return np.linalg.qr(columns @ mixing).Q.mT @ matrix
