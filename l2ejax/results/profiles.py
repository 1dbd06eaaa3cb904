"""Profile intervals of a fit: how far its objective may rise, and the search for each end."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from l2ejax.criteria.dpd import DPD
from l2ejax.errors import InputError
from l2ejax.execution.place import working
from l2ejax.inference import intervals, profile
from l2ejax.models.composite.regression import Regression
from l2ejax.models.families.gamma import Gamma
from l2ejax.models.families.normal import Normal
from l2ejax.results.fitted import BaseFit
from l2ejax.search.passes import pass_sums


def profile_ends(fit: BaseFit, function: Callable[[Any], Any] | str, level: float) -> np.ndarray:
    intervals.check_level(level)
    if (
        fit.penalty
        or fit.solution.effects
        or fit.solution.smooths
        or not isinstance(fit.criterion, DPD)
    ):
        raise InputError(
            "`profile` needs a fit by the default, `MLE()` or `DPD`, with no penalty, and no "
            "smooth terms or grouped effects. Use `delta`, or `bootstrap(fit).delta`."
        )
    fit._require_errors("`profile`")
    derived, linearised = fit.delta(function), fit._linearising(function, often=True)
    variances, solution = np.diag(derived.covariance), fit.solution
    if not (variances > 0).all():
        raise InputError(
            "The function must depend on the free parameters, and on none that is at its limit."
        )
    source, theta, point = fit._intact_source, solution.theta, (fit.problem.fixed, solution.origin)

    @lru_cache(maxsize=4)
    def sums_at(moved: bytes) -> Any:
        at = np.frombuffer(moved), solution.setting, solution.origin
        return pass_sums(source, solution.objective, 1, *at)

    def one(index: int, sign: int, moved: np.ndarray) -> tuple[Any, np.ndarray]:
        value, slopes = linearised(fit._space.natural(moved, *point))
        slope = slopes[index] @ fit._space.natural_jacobian(moved, *point)
        return sign * np.ravel(value)[index], sign * slope

    ends = np.empty((len(variances), 2))
    with working(), np.errstate(all="ignore"):
        rise, root = profile.rise(lambda moved: sums_at(moved.tobytes()), theta), _root(fit)
        for index, variance in enumerate(variances):
            margin = _margin(fit, level, variance / np.sum((one(index, 1, theta)[1] @ root) ** 2))
            ends[index] = [
                sign * profile.highest(partial(one, index, sign), rise, theta, root, margin)
                for sign in (-1, 1)
            ]
    return ends.reshape(*np.shape(derived.estimate), 2)


def _root(fit: BaseFit) -> np.ndarray:
    """Of the inverse Hessian of the objective's sum, for the coordinates not at a limit."""
    solution, errors = fit.solution, fit.errors
    free = np.ones(len(solution.theta), bool) if solution.drift is None else solution.drift == 0
    jacobian = fit._space.natural_jacobian(solution.theta, fit.problem.fixed, solution.origin)
    # The errors' own Hessian, which at a kink is a secant.
    rows = np.abs(jacobian[:, free]).max(1, keepdims=True) + 1e-300
    columns = np.abs(jacobian[:, free] / rows).max(0)
    assert errors.bread is not None
    inverse = np.linalg.lstsq(jacobian[:, free] / rows / columns, errors.bread[:, free] / rows)[0]
    inverse /= columns[:, None] * fit.source.total
    unit = np.sqrt(np.diag(inverse))[:, None]
    values, vectors = np.linalg.eigh((inverse + inverse.T) / 2 / unit / unit.T)
    return np.eye(len(free))[:, free] @ (unit * vectors * np.sqrt(np.abs(values)))


def _margin(fit: BaseFit, level: float, inflation: float) -> float:
    """How far the objective's sum may rise.

    Args:
        inflation: The function's variance, over that which the objective's curvature implies.
    """
    count, model = fit.source.total, fit.model
    family = model.family if isinstance(model, Regression) else model
    scales = {"scale", "shape"} & fit._space.slots.keys()
    dof = count - fit._space.size + len(scales)
    if not fit._is_likelihood or fit.errors.clusters is not None:
        square = intervals.critical_value(level, fit.errors.dof) ** 2
        return inflation * (count * np.log1p(square / count) if scales else square) / 2
    square = intervals.critical_value(level, np.inf) ** 2
    if not scales or fit.source.layout.censored:
        return square / 2
    if type(family) is Normal:  # the F test, as for R's nls
        return count * np.log1p(intervals.critical_value(level, dof) ** 2 / dof) / 2
    if type(family) is Gamma and family is not model:  # Pearson's dispersion, as for R's glm
        sampled, rows, _ = fit._sampled
        pearson = np.average((rows.y / sampled._fitted() - 1) ** 2, weights=rows.weight)
        return count * np.log1p(square * pearson * fit.params["shape"] / dof) / 2
    return square / 2
