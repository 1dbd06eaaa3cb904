"""Objectives with kinks: noticing one, and measuring the curvature that autodiff misses there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from l2ejax.criteria.objective import Sums
from l2ejax.execution.arrays import either, taken
from l2ejax.inputs.rows import PREDICTORS, Rows
from l2ejax.models.layers import curve_of, mixture_of
from l2ejax.models.space import Space
from l2ejax.search.candidates import SOUND_SHARE, Candidates, valid
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.solvers.status import Status

_BRANCHING = frozenset({"abs", "max", "min", "sign", "clamp", "lt", "le", "gt", "ge"})
_NUDGE = 1e-5
"""Standard deviations of a row's score: more than the solver leaves, and less than rows differ."""
_may_branch: dict[Space, bool] = {}


def stuck_at_kink(problem: Problem, samples: Samples, candidates: Candidates) -> np.ndarray:
    """Per member, whether Newton's method stalled below every minimum, where a kink could be."""
    stuck = (candidates.status == Status.STALLED) | (candidates.status == Status.RUNNING)
    stuck &= candidates.share > SOUND_SHARE
    best = np.where(valid(problem, candidates), candidates.score, np.inf).min(1, keepdims=True)
    stuck &= problem.space.model.spread is None or not problem.space.layout.event  # or collapsing
    stuck = (stuck & (candidates.score < best - 1e-6)).any(1)
    if stuck.any() and problem.space not in _may_branch:
        _may_branch[problem.space] = _has_kinks(
            problem, samples.rows.take(0), candidates.theta[0, 0]
        )
    return stuck & _may_branch.get(problem.space, False)


def _has_kinks(problem: Problem, rows: Rows, theta: np.ndarray) -> bool:
    """Whether the density branches on θ and y, or a curve on θ and x, as a broken stick does."""
    space, row = problem.space, rows.take(0).known

    def branches(function: Callable[[Any, Any], Any], data: np.ndarray) -> bool:
        return _branches(jax.make_jaxpr(function)(theta, data).jaxpr, [1, 2])

    def mean(theta: Any, x: Any) -> Any:
        return curve.predictor(problem.fixed | space.constrain(theta) | row | {PREDICTORS: x})

    def log_f(theta: Any, y: Any) -> Any:
        return space.log_densities(theta, problem.fixed, rows._replace(y=y))

    curve: Any = not mixture_of(space.model) and curve_of(space.model)
    if curve and branches(mean, row[PREDICTORS]):
        return True
    agree = space.model.discrete and space.model.constant == "exact"
    return not agree and branches(log_f, rows.y)


def _branches(jaxpr: Any, inputs: list[int]) -> bool:
    """Whether a branch depends on both θ (bit 1) and the data (bit 2)."""
    bits = dict(zip(jaxpr.invars, inputs, strict=True))
    for equation in jaxpr.eqns:
        operands = [0 if isinstance(v, core.Literal) else bits.get(v, 0) for v in equation.invars]
        merged = int(np.bitwise_or.reduce([0, *operands]))
        if merged == 3 and equation.primitive.name in _BRANCHING:
            return True
        for inner in core.jaxprs_in_params(equation.params):
            direct = len(inner.invars) == len(operands)
            if _branches(inner, operands if direct else [merged] * len(inner.invars)):
                return True
        bits |= dict.fromkeys(equation.outvars, merged)
    return False


class Secants(NamedTuple):
    """Every array has a leading member axis."""

    means: Sums
    """With the secant Hessian, where the objective is `curved`."""
    curved: Any
    """Whether it curves upwards."""
    edge: Any
    """Whether the edge of the support moves across rows instead, so that no Wald errors exist."""


def secant_hessians(means: Callable[[Any, int], Sums], theta: np.ndarray, total: Any) -> Secants:
    """Check points by differences of the gradient, over a span that many rows' kinks fall in.

    The span is n^(−1/3) standard deviations of a row's score, the rate of Hall and Sheather (1988).

    Args:
        means: From θ of shape (members, starts, q), and an order, to the means over the rows.
    """
    centre = taken(means(theta[:, None], 3), np.s_[:, 0])
    variance = np.diagonal(centre.meat, axis1=1, axis2=2)[..., None]
    pending = np.isfinite(centre.meat).all((1, 2)) & (variance >= 0).all((1, 2))
    curved = edge = np.zeros(len(theta), bool)
    hessian = centre.hessian
    with np.errstate(all="ignore"):
        scale = 1 / np.sqrt(variance + 1e-300)
        # A minimum sits on some rows' kinks. Rounding must not decide which side's score counts.
        nudge = np.where(variance > 0, _NUDGE * scale, 0).mT * centre.mass[:, None, None]
        meat = means(theta[:, None] + nudge * np.array([[1], [-1]]), 3).meat.mean(1)
        centre = centre._replace(meat=np.where(np.isfinite(meat), meat, centre.meat))
        scale = 1 / np.sqrt(np.diagonal(centre.meat, axis1=1, axis2=2)[..., None] + 1e-300)
        values, vectors = np.linalg.eigh(np.nan_to_num(centre.meat * scale * scale.mT))
        lengths = centre.mass[:, None, None] / np.sqrt(np.maximum(values, 1e-6))[:, None]
        axes, inverse = scale * vectors * lengths, (vectors / lengths / scale).mT
        for times in (1, 2, 4):
            if not pending.any():
                break
            span = times * total[:, None, None] ** (-1 / 3)
            ends = means(theta[:, None] + span * np.hstack([axes.mT, -axes.mT]), 1)
            edge = edge | pending & (ends.outside != centre.outside[:, None]).any(1)
            secant = np.subtract(*np.split(ends.gradient, 2, 1)) @ axes / (2 * span)
            secant = (secant + secant.mT) / 2
            usable = pending & ~edge & np.isfinite(secant).all((1, 2))
            least = np.linalg.eigvalsh(np.where(usable[:, None, None], secant, 0))[:, 0]
            usable &= least > 0.02 * centre.mass
            hessian = either(usable, inverse.mT @ secant @ inverse, hessian)
            curved = curved | usable
            pending &= ~(edge | usable)
    return Secants(centre._replace(hessian=hessian), curved, edge)
