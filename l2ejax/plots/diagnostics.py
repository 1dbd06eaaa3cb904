"""Plots with a mark for each row."""

from typing import Any

import numpy as np
from scipy.special import chdtri, expit, logit, ndtri

import l2ejax
from l2ejax.errors import FitError, InputError
from l2ejax.inputs.rows import PREDICTORS
from l2ejax.models.base import Params
from l2ejax.models.composite.components import each
from l2ejax.models.layers import can_sample, mixture_of
from l2ejax.plots import canvas
from l2ejax.plots.canvas import CLASSICAL, GUIDE, ROBUST
from l2ejax.plots.rows import Shown, require, standardised
from l2ejax.results import rowwise
from l2ejax.results.fitted import BaseFit

_POINTS = 256
_QUANTILES = 4096
_DRAWS = 2**16
_DESIGN_ROWS = 4096


def regression(fit: BaseFit, ax: Any = None, *, compare: bool = True) -> Any:
    """y against its one predictor, with the fitted mean and its 95% confidence band.

    With several predictors, or values fixed for each row, y is drawn against the fitted mean.

    Args:
        compare: Whether to fit and draw maximum likelihood's curve too.

    Examples:
        >>> heat, light = l2.datasets.load("stars").values()
        >>> ax = l2.plots.regression(l2.fit(l2.Regression(l2.Normal()), light, heat))
    """
    shown = Shown.of(fit, "regression", exact=True)
    y, known = shown.rows.y, shown.rows.known
    require(y.ndim == 1 and known, "regression", "a univariate y with predictors", "`fit.plot()`")
    ax, mean = canvas.axes(ax), rowwise.centre if fit.status == "exact_fit" else rowwise.mean
    if known.keys() != {PREDICTORS} or known[PREDICTORS].shape[1] != 1:
        fitted = fit._on_new(mean, y, known)
        visible = canvas.scatter(ax, fitted, y, shown.outliers, shown.names)
        ends = fitted[visible].min(), fitted[visible].max()
        ax.plot(ends, ends, **ROBUST, label=shown.label)
        return canvas.finish(ax, "fitted mean", shown.y_name())

    x = known[PREDICTORS][:, 0]
    x = x[canvas.scatter(ax, x, y, shown.outliers, shown.names)]
    # Half of the points follow the rows, so that a dilution series is smooth on a log axis.
    shares = np.linspace(0, 1, _POINTS // 2)
    grid = np.sort(np.append(x.min() + np.ptp(x) * shares, np.quantile(np.unique(x), shares)))
    blank = np.zeros(len(grid))
    new = {PREDICTORS: grid[:, None]}
    if mixture_of(fit.model):
        for index, line in enumerate(fit._on_new(_component_means, blank, new).T):
            ax.plot(grid, line, color=canvas.colour(index), label=f"component {index}")
        return canvas.finish(ax, shown.x_name(), shown.y_name())
    ax.plot(grid, fit._on_new(mean, blank, new), **ROBUST, label=shown.label)
    if compare and (classical := shown.classical()):
        ax.plot(grid, classical._on_new(mean, blank, new), **CLASSICAL)
    if fit.errors.available:
        _, low, high = fit._with_interval(blank, new, 0.95, new_row=False)
        ax.set_ylim(ax.get_ylim())  # a band that flares out must not shrink the data
        ax.fill_between(grid, low, high, color=ROBUST["color"], alpha=0.12, linewidth=0)
    return canvas.finish(ax, shown.x_name(), shown.y_name())


@rowwise.of_each_row
def _component_means(model: Any, params: Params, y: Any) -> Any:
    return each(mixture_of(model).family.mean, params)


def weights(fit: BaseFit, ax: Any = None) -> Any:
    """Each row's weight, in the order of the input.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> ax = l2.plots.weights(l2.fit(l2.Normal(), time))
    """
    shown, ax = Shown.of(fit, "weights", exact=True, censored=True), canvas.axes(ax)
    values = np.concatenate(list(shown.fit.iter_weights()))
    canvas.scatter(ax, shown.positions, values, shown.outliers, shown.names)
    ax.set_ylim(-0.04, 1.04)
    ax.locator_params("x", integer=True)
    return canvas.finish(ax, "row", "weight")


def qq(fit: BaseFit, ax: Any = None) -> Any:
    """The data's quantiles against the fitted model's.

    Where rows have densities of their own, it draws quantile residuals against the normal's. For a
    vector y, it draws distances against those of a large sample from the model.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> ax = l2.plots.qq(l2.fit(l2.Normal(), time))
    """
    shown, ax = Shown.of(fit, "qq"), canvas.axes(ax)
    plain = shown.rows.y.ndim == 1 and not shown.rows.known
    at, rows = (np.arange(len(shown.rows.y)), shown.rows) if plain else shown.copies()
    y, weight = rows.y, rows.weight
    values = y if plain else standardised(fit, rows)
    order = np.argsort(values)
    probability = (np.cumsum(weight[order]) - weight[order] / 2) / weight.sum()
    if plain:
        grid = probability
        if len(grid) > _QUANTILES:
            grid = expit(np.linspace(logit(grid[0]), logit(grid[-1]), _QUANTILES))
        expected = np.interp(probability, grid, fit.quantile(grid))
    elif y.ndim == 1:
        expected = ndtri(probability)
    else:
        require(can_sample(fit.model), "qq", "a model that can draw samples", "`weights`")
        index = np.arange(max(_DRAWS, len(y)))
        shuffled = np.random.default_rng(0).permutation(len(y))
        design = shown.rows.take(np.resize(shuffled, len(index)))
        draws = fit._on_new(rowwise.draw, index, design.known, 0)
        reference = np.sort(standardised(fit, design._replace(y=draws)))
        expected = np.interp(probability, (index + 0.5) / len(index), reference)
    at = at[order]
    visible = canvas.scatter(ax, expected, values[order], shown.outliers[at], shown.names[at])
    ends = expected[visible].min(), expected[visible].max()
    ax.plot(ends, ends, **ROBUST | {"linewidth": 1})
    name = shown.y_name() if plain else "distance" if y.ndim > 1 else "quantile residual"
    return canvas.finish(ax, "quantile of the fitted model", name)


def outlier_map(fit: BaseFit, ax: Any = None) -> Any:
    """Quantile residuals against robust distances in X (Rousseeuw and van Zomeren 1990).

    Rows above or below the band are outliers, and those on the right have leverage. The distances
    are from the minimum covariance determinant of the predictors, without any dummies.

    Examples:
        >>> heat, light = l2.datasets.load("stars").values()
        >>> ax = l2.plots.outlier_map(l2.fit(l2.Regression(l2.Normal()), light, heat))
    """
    shown = Shown.of(fit, "outlier_map")
    y, known = shown.rows.y, shown.rows.known
    require(PREDICTORS in known, "outlier_map", "predictors", "`qq`")
    distance, columns = _distances(known[PREDICTORS])
    if not columns:
        return regression(fit, ax) if y.ndim == 1 else qq(fit, ax)
    ax = canvas.axes(ax)
    canvas.scatter(ax, distance, standardised(fit, shown.rows), shown.outliers, shown.names)
    ax.axvline(np.sqrt(chdtri(columns, 0.01)), **GUIDE)
    for side in (1,) if y.ndim > 1 else (-1, 1):
        ax.axhline(side * np.sqrt(chdtri(y[0].size, 0.01)), **GUIDE)
    name = "distance of the residual" if y.ndim > 1 else "quantile residual"
    return canvas.finish(ax, "robust distance of the predictors", name)


def _distances(x: np.ndarray) -> tuple[np.ndarray, int]:
    """Robust Mahalanobis distances in the columns that vary enough, and how many those are."""
    sample = x[np.random.default_rng(0).permutation(len(x))[:_DESIGN_ROWS]]
    middle = np.quantile(sample, 0.5, axis=0, method="lower")
    spread = np.median(np.abs(sample - middle), axis=0) * 1.4826
    varied = (spread > 0) & (np.count_nonzero(np.diff(np.sort(sample.T)), axis=1) > 1)
    if not varied.any():
        return np.zeros(len(x)), 0
    z, sample = ((each - middle)[:, varied] / spread[varied] for each in (x, sample))
    try:
        design = l2ejax.fit(l2ejax.MultivariateNormal(), sample, criterion=l2ejax.Trimmed()).params
        z = np.linalg.solve(np.linalg.cholesky(design["cov"]), (z - design["loc"]).T).T
    except (FitError, InputError):
        pass  # half of the rows lie on a plane, so each column is judged alone
    return np.hypot.reduce(np.abs(z), axis=1), int(varied.sum())
