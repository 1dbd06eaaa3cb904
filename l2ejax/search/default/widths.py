"""A spread that follows X is no set of outliers, so each row is judged against its own.

The logarithm of the spread is fitted as a linear function of X, to the cautious fit's residuals.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from l2ejax.criteria.objective import Widths, distributions
from l2ejax.execution.arrays import either, some
from l2ejax.execution.stages import compiles_stages
from l2ejax.inputs.rows import PRECISION, Rows
from l2ejax.models.composite.precise import unweighted
from l2ejax.models.composite.regression import Regression
from l2ejax.models.families.log_normal import LogNormal
from l2ejax.models.space import Space
from l2ejax.search.problem import HESSIAN_LIMIT, Problem
from l2ejax.search.quantiles import weighted_quantile

_FALSE_ALARMS = 0.005
"""The level of each of two tests for an equal spread: in all the columns, and in each."""
QUIET, _NARROWEST = 1 / 3, 2.5
"""The spread at this quantile is about the cautious fit's. No row's is over so many times less,
since ties may have none."""
_FEWEST = 8
"""No row passes the widest or narrowest so many, so a few outliers cannot excuse themselves."""
_LEAST_RATIO = 2.0
"""Of the widest spread to the quiet rows'. One scale serves for less."""
_MOST_LOPSIDED = 0.6
"""The mean sign of the wide rows' residuals, past which they are outliers or a wrong mean."""
_BOUNDED_STEPS, _REDESCENDING_STEPS, _CENTRING_STEPS = 10, 6, 12
_ALPHA = 0.5
_CLIP = 3.7
"""Median residuals, or 2.5 standard deviations, past which the test counts all rows alike."""
_CAUCHY_SCALE, _QUARTILE = 0.612, 0.6745
"""Of a standard normal."""
_PRIOR = 1.7
"""The weight in rows of the spread that stands in, for each coefficient. Its pull is bounded."""


class _Design(NamedTuple):
    """Least squares on a constant and X. Every array has a leading member axis."""

    columns: Any
    weight: Any
    solver: Any
    """Maps values by row to their coefficients."""

    @classmethod
    def of(cls, columns: np.ndarray, weight: np.ndarray) -> "_Design":
        size = np.abs(columns).max(1, keepdims=True) + 1e-300
        weighted = (columns / size * weight[..., None]).mT
        inverse = np.linalg.pinv(weighted @ (columns / size), 1e-13, hermitian=True)
        return cls(columns, weight, inverse @ weighted / size.mT)

    @property
    def leverage(self) -> np.ndarray:
        """That of one copy of each row."""
        return np.vecdot(self.columns, self.solver.mT) / np.maximum(self.weight, 1)

    def coef(self, values: np.ndarray) -> np.ndarray:
        return (self.solver @ values[..., None])[..., 0]

    def fitted(self, coef: np.ndarray) -> np.ndarray:
        return (self.columns @ coef[..., None])[..., 0]


def may_vary(space: Space) -> bool:
    """Whether this is a regression for a location, of y or of log y, with one fitted scale."""
    model, layout = unweighted(space.model), space.layout
    if type(model) is not Regression or model.spread not in space.slots or not layout.columns:
        return False
    shifts = model.linked_name == model.inner.location or type(model.inner) is LogNormal
    plain = not (layout.event or layout.censored or model.circular or model.atoms)
    return shifts and plain and model.link_name == "identity" and space.size <= HESSIAN_LIMIT


def unequal_widths(problem: Problem, rows: Rows, theta: np.ndarray) -> Widths | None:
    """Those of the centred rows about each member's θ. They are 1 where the spread is equal."""
    if not may_vary(problem.space):
        return None
    at = distributions(problem.space, theta[:, None], problem.fixed, rows)
    with np.errstate(all="ignore"):
        residual = (at.fitting(rows.y[:, None]).predictor - at.predictor)[:, 0]
        residual *= np.sqrt(rows.known.get(PRECISION, 1))
        weight = rows.weight * np.isfinite(residual)
        residual = np.where(weight > 0, residual, 0)
        x = np.where(weight[..., None] > 0, rows.x, 0)
        design = _Design.of(np.concatenate([np.ones_like(x[..., :1]), x], -1), weight)
        equal = Widths(np.zeros(design.solver.shape[:2]), np.zeros((len(theta), 2)))
        found = some(_is_unequal(design, residual), _fitted, (design, residual), equal)
    return found if found.limits.any() or compiles_stages() else None


def _is_unequal(design: _Design, residual: np.ndarray) -> np.ndarray:
    """A score test, on a bounded function of each residual's size."""
    columns, weight, leverage = design.columns[..., 1:], design.weight, design.leverage
    size = np.abs(residual) / np.sqrt(np.maximum(1 - leverage, 1e-6))
    score = np.fmin(size / _median(size, weight * (size > 0)), _CLIP) ** 2 * (1 - leverage)
    score -= _mean(score, weight)
    variance = _mean(score**2, weight)[:, 0]
    joint = np.vecdot(weight, design.fitted(design.coef(score)) ** 2) / variance
    centred = columns.mT - _mean(columns.mT, weight[:, None])
    centred /= np.abs(centred).max(-1, keepdims=True) + 1e-300
    each = np.vecdot(centred, (weight * score)[:, None]) ** 2
    each /= np.vecdot(centred**2, weight[:, None]) * variance[:, None]
    count = columns.shape[-1]
    alone = (each > special.chdtri(1, _FALSE_ALARMS / count)).any(1)
    return alone | (joint > special.chdtri(count, _FALSE_ALARMS))


def _fitted(inputs: tuple[_Design, np.ndarray]) -> Widths:
    design, residual = inputs
    weight, total = design.weight, design.weight.sum(1)
    residual = _about_medians(design, residual)
    coef = _log_spread(design, residual)
    log_spread = design.fitted(coef)
    fewest = np.minimum(_FEWEST, QUIET * total)
    low, quiet = (
        weighted_quantile(log_spread, weight, a)[:, None] for a in (fewest, QUIET * total)
    )
    high = -weighted_quantile(-log_spread, weight, fewest)[:, None]
    low = np.maximum(low, quiet - np.log(_NARROWEST))
    log_spread = np.clip(log_spread, low, high)

    say = np.maximum(log_spread - quiet, 0) * np.minimum((residual / np.exp(log_spread)) ** 2, 1)
    lopsided = np.abs(_mean(np.sign(residual), weight * say))
    unequal = (high - quiet > np.log(_LEAST_RATIO)) & (lopsided < _MOST_LOPSIDED)
    # The model's scale is then the pooled one, as in least squares.
    pooled = high + np.log(_mean(np.exp(2 * (log_spread - high)), weight)) / 2
    coef[:, :1] -= pooled
    found = Widths(coef, np.concatenate([low, high], 1) - pooled)
    return either(unequal[:, 0], found, Widths(*map(np.zeros_like, found)))


def _about_medians(design: _Design, residual: np.ndarray) -> np.ndarray:
    """A cautious fit may put a noisy level anywhere among its rows, so each goes to its median.

    This is least absolute deviations by reweighting, on the columns with the codes of a factor.
    """
    columns, weight = design.columns, design.weight
    ordered = np.sort(np.where(weight[..., None] > 0, columns, np.nan), 1)
    coding = (np.diff(ordered, axis=1) > 0).sum(1, keepdims=True) <= 2
    columns = (columns * coding)[..., coding.any((0, 1))]
    floor = _median(np.abs(residual), weight * (residual != 0)) / 2
    for _ in range(_CENTRING_STEPS):
        levels = _Design.of(columns, weight * floor / np.maximum(np.abs(residual), floor))
        residual = residual - levels.fitted(levels.coef(residual))
    return residual


def _log_spread(design: _Design, residual: np.ndarray) -> np.ndarray:
    """Its coefficients, by Fisher scoring.

    An estimate like the median's has one solution. The normalised divergence's then drops outliers.
    A row says less of its spread the more it decides its own fit. A rather wide one then stands in,
    so that a level of two rows is not trusted for their being close.
    """
    leverage = design.leverage
    size = np.abs(residual) / np.sqrt(np.maximum(1 - leverage, 1e-6))
    typical = np.log(_median(size, design.weight * (size > 0)) / _QUARTILE)
    coef = np.zeros(design.solver.shape[:2])
    for score in [_cauchy_score] * _BOUNDED_STEPS + [_divergence_score] * _REDESCENDING_STEPS:
        excess = design.fitted(coef)
        squares = np.fmin((size / np.exp(typical + excess)) ** 2, 1e6)
        centred = excess - _mean(excess, design.weight)
        pull = _PRIOR * np.tanh(np.sqrt(_mean(centred**2, design.weight)) - centred)
        coef += design.coef((1 - leverage) * score(squares) + leverage * pull)
    coef[:, :1] += typical
    return coef


def _cauchy_score(squares: np.ndarray) -> np.ndarray:
    """Like the next, it has mean 0 for a standard normal, and is scaled to be a step."""
    return 1.5 * (squares - _CAUCHY_SCALE**2) / (squares + _CAUCHY_SCALE**2)


def _divergence_score(squares: np.ndarray) -> np.ndarray:
    return (1 + _ALPHA) ** 1.5 / 2 * np.exp(-_ALPHA * squares / 2) * ((1 + _ALPHA) * squares - 1)


def _median(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return weighted_quantile(values, weight, weight.sum(-1) / 2)[..., None]


def _mean(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return (np.vecdot(values, weight) / weight.sum(-1))[..., None]
