"""The smooth terms of a fit."""

from typing import Any

import numpy as np

from l2ejax.errors import InputError
from l2ejax.inference.intervals import critical_value
from l2ejax.inputs.groups import Smooth
from l2ejax.inputs.rows import PREDICTORS
from l2ejax.plots import canvas
from l2ejax.plots.canvas import ROBUST
from l2ejax.plots.rows import Shown
from l2ejax.results.fitted import BaseFit


def smooths(fit: BaseFit, term: str | None = None, ax: Any = None) -> Any:
    """Each smooth term with its 95% band, a panel each, on the scale of its parameter's link.

    A curve that is all of the mean is drawn as that mean, among the rows.

    Args:
        term: One of `fit.smooths`, to draw alone.

    Examples:
        >>> fit = l2.fit_formula("waiting ~ s(eruptions)", l2.datasets.load("faithful"))
        >>> ax = l2.plots.smooths(fit)
    """
    if not (isinstance(fit, BaseFit) and fit.solution.smooths):
        raise InputError("`smooths` needs a fit whose formula has a term such as `s(x)`.")
    curves = dict(zip(fit.smooths, fit.solution.smooths, strict=True))
    if term is not None and term not in curves:
        raise InputError(f"`term` must be one of {list(curves)}, not {term!r}.")
    names = list(curves) if term is None else [term]
    axes = canvas.panels(ax, len(names))
    for name, own in zip(names, axes, strict=False):
        curve = curves[name]
        (value, low, high), y_name = _whole_mean(fit, curve, own) or (_alone(fit, curve), name)
        own.plot(curve.grid, value, **ROBUST)
        own.fill_between(curve.grid, low, high, color=ROBUST["color"], alpha=0.15, linewidth=0)
        canvas.note(own, f"{curve.freedom:.1f} degrees of freedom")
        canvas.finish(own, curve.name[2:].partition(",")[0].removesuffix(")"), y_name)
    return axes[0] if len(axes) == 1 else axes


def _alone(fit: BaseFit, curve: Smooth) -> tuple[np.ndarray, ...]:
    """About its own mean, since the intercept has the level."""
    slopes = np.zeros((len(curve.grid), len(fit._flat)))
    slopes[:, fit._flat_columns(curve)] = curve.basis - curve.basis.mean(0) * (curve.free == 1)
    error = np.sqrt(fit.errors.propagated(slopes, diagonal=True))
    value, margin = (
        fit._combined(slopes, 0.0).estimate,
        critical_value(0.95, fit.errors.dof) * error,
    )
    return value, value - margin, value + margin


def _whole_mean(fit: BaseFit, curve: Smooth, ax: Any) -> Any:
    """The mean with its band, once the rows are drawn; or None if it depends on anything else."""
    alone = curve.parameter == "coef" and len(curve.columns) == fit.source.layout.columns
    if not (
        alone and curve.free == 1 and fit.source.per_row == (PREDICTORS,) and fit.encoder.fitted
    ):
        return None
    shown, line = Shown.of(fit, "smooths"), curve.basis[:, 0]
    x = np.interp(shown.rows.x[:, 0], line, curve.grid)
    canvas.scatter(ax, x, shown.rows.y, shown.outliers, shown.names)
    band = fit._with_interval(0 * line, {PREDICTORS: curve.basis}, 0.95, new_row=False)
    return band, shown.y_name()
