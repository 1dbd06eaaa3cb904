"""How a fit sees each row, on a scale that every family shares."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from l2ejax.criteria.evaluation import row_terms
from l2ejax.criteria.objective import Objective, Setting, by_start, distributions
from l2ejax.criteria.row_kernel import RowTerms
from l2ejax.execution.arrays import Arr, library
from l2ejax.execution.stages import by_starts
from l2ejax.inputs.rows import Layout, Rows
from l2ejax.models.base import Params
from l2ejax.models.layers import mixture_of
from l2ejax.models.links import Linkable
from l2ejax.models.space import Space
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples

IMPOSSIBLE = 1e100
"""The surprise of a row with no density. Its square is still finite."""
_MOST_POWER = 50.0


class View(NamedTuple):
    """Arrays with member, start and row axes."""

    log_f: Any
    surprise: Any
    """How far log f is under its peak: z²/2 for a normal."""
    residual: Any
    """y less its fitted centre if the model `predicts` it, and otherwise 0."""
    explained: Any
    """f^α over ∫f^(1+α), whose mean is the share of the rows that the fit explains."""
    log_integral: Any
    """log ∫f^(1+α), which is higher the narrower f is."""

    @property
    def error(self) -> np.ndarray:
        return np.abs(self.residual)


def predicts(space: Space) -> bool:
    """Whether a fit of one variable on a line is also judged by its one fitted value a row.

    A regression is. So are counts with a dispersion, whose tail can carry off the mean.
    """
    model = space.model
    dispersed = (
        model.discrete and isinstance(model, Linkable) and (model.fullness(Layout()) or 0) > 1
    )
    judged = space.layout.columns is not None or dispersed
    return judged and not (space.layout.event or mixture_of(model) or model.circular)


def viewed(
    problem: Problem, objective: Objective, samples: Samples, theta: np.ndarray, alpha: np.ndarray
) -> View:
    """The rows under each θ, of shape (members, starts, q)."""
    members, length = (samples.rows, alpha), samples.rows.weight.shape[1]
    return by_starts(_view, objective, problem.fixed, members, theta, rows=length)


def surprises(
    objective: Objective, theta: Arr, rows: Rows, setting: Setting, terms: RowTerms
) -> Arr:
    """Each row's. Atoms would dwarf the peak of the rest, so it is also measured without them."""
    space, alpha, xp = objective.space, by_start(setting.alpha)[..., None], library(terms)
    whole = _surprise(space, terms.log_f, terms.log_integral, alpha)
    if not space.model.atoms:
        return whole
    at = distributions(space, theta, setting.fixed, rows)
    atoms = xp.stack(
        [at.log_density(xp.full_like(rows.y, atom)[:, None]) for atom in space.model.atoms]
    )
    rest = xp.log1p(-xp.exp(atoms).sum(0))
    log_integral = terms.log_integral + xp.log1p(
        -xp.exp((1 + alpha) * atoms - terms.log_integral).sum(0)
    )
    apart = _surprise(space, terms.log_f - rest, log_integral - (1 + alpha) * rest, alpha)
    return xp.minimum(whole, apart)


def _surprise(space: Space, log_f: Arr, log_integral: Arr, alpha: Arr) -> Arr:
    """The peak is that of a normal with the same ∫f^(1+α), which needs no search for a mode."""
    xp = library(log_f)
    below = (log_integral + space.dimension / 2 * xp.log1p(alpha)) / alpha - log_f
    return xp.where(xp.isfinite(below), xp.clip(below, 0, IMPOSSIBLE), IMPOSSIBLE)


def deviations(surprise: np.ndarray, space: Space) -> np.ndarray:
    """How many standard deviations out a normal of one variable is as rare."""
    z = np.sqrt(2 * surprise)
    if space.dimension == 1:
        return z
    return np.minimum(z, -special.ndtri(special.gammaincc(space.dimension / 2, surprise) / 2))


def _view(objective: Objective, fixed: Params, members: tuple[Rows, Arr], theta: Arr) -> View:
    (rows, alpha), xp = members, library(theta)
    space, setting, y = objective.space, Setting(fixed, alpha, 0.0), rows.y[:, None]
    at = distributions(space, theta, fixed, rows)
    terms = row_terms(objective, theta, rows, setting, 0)
    log_f = at.log_likelihood(y)
    residual = xp.zeros_like(log_f)
    if predicts(space) and not space.layout.censored:
        centre = distributions(space, theta, fixed, rows._replace(width=None)).centre()
        residual += xp.fmax(xp.fmin(y - centre, IMPOSSIBLE**2), -(IMPOSSIBLE**2))
    finite = xp.where(log_f > -IMPOSSIBLE, xp.minimum(log_f, IMPOSSIBLE), -IMPOSSIBLE)
    power = xp.nan_to_num(alpha[:, None, None] * terms.log_f - terms.log_integral, nan=-np.inf)
    explained = xp.exp(xp.minimum(power, _MOST_POWER))
    surprise = surprises(objective, theta, rows, setting, terms)
    return View(finite, surprise, residual, explained, terms.log_integral)
