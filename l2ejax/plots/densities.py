"""Fitted densities over the data."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import chdtri

from l2ejax.errors import InputError
from l2ejax.inference.intervals import check_level
from l2ejax.models.base import Params
from l2ejax.models.composite.wrapper import is_normal
from l2ejax.models.layers import mass_name, mixture_of
from l2ejax.plots import canvas
from l2ejax.plots.canvas import CLASSICAL, ROBUST
from l2ejax.plots.rows import Shown, curve, require, standardised
from l2ejax.plots.smoothing import histogram, kernel_estimate
from l2ejax.results import rowwise
from l2ejax.results.fitted import BaseFit

_POINTS = 512
_MOST_COUNTS = 150
_BARS = {"fill": True, "color": "0.85", "label": "data"}
_CIRCLE = np.linspace(0, 2 * np.pi, 181)


def density(fit: BaseFit, ax: Any = None, *, compare: bool = True) -> Any:
    """The fitted density over a histogram whose bin width minimises Scott's equation 4.

    Args:
        compare: Whether to fit and draw maximum likelihood's density too.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> ax = l2.plots.density(l2.fit(l2.Normal(), time))
    """
    shown, ax, grid, style = _over_histogram(fit, "density", ax)
    if compare and fit.status != "exact_fit" and (classical := shown.classical()):
        ax.plot(grid, curve(classical, grid), **CLASSICAL | style)
    return canvas.finish(ax, shown.y_name(), "probability" if fit.model.discrete else "density")


def components(fit: BaseFit, ax: Any = None) -> Any:
    """A univariate mixture and each of its weighted components, over a histogram.

    Examples:
        >>> minutes = l2.datasets.load("faithful")["eruptions"]
        >>> ax = l2.plots.components(l2.fit(l2.Mixture(l2.Normal(), 2), minutes))
    """
    require(mixture_of(fit.model), "components", "a Mixture", "`fit.plot()`")
    shown, ax, grid, _ = _over_histogram(fit, "components", ax)
    parts, shares = fit._on_new(_parts, grid, {}), fit.params["weights"]
    for index, (part, share) in enumerate(zip(parts.T, shares, strict=True)):
        label = f"component {index} ({share:.0%})"
        ax.fill_between(grid, part, color=canvas.colour(index + 1), alpha=0.35, lw=0, label=label)
    return canvas.finish(ax, shown.y_name(), "probability" if fit.model.discrete else "density")


@rowwise.of_each_row
def _parts(model: Any, params: Params, y: Array) -> Array:
    return jnp.exp(model.log_density(params, y)) * mixture_of(model).shares(params, y)


def _over_histogram(
    fit: BaseFit, plot: str, ax: Any
) -> tuple[Shown, Any, np.ndarray, dict[str, Any]]:
    """Draw the data and the fit. Returns also the values of y to draw at, and a style for them."""
    shown = Shown.of(fit, plot, exact=True)
    y, known, weight, _ = shown.rows
    require(y.ndim == 1, plot, "a univariate y", "`ellipses` or `qq`")
    require(not known, plot, "one density for all rows", "`residual_density`")
    ax, bulk = canvas.axes(ax), y[~shown.outliers]
    low, high = canvas.window(y, bulk if len(bulk) else y, 4)
    canvas.note_beyond(ax, weight[(y < low) | (y > high)].sum())
    if fit.model.discrete and high - low < _MOST_COUNTS:
        counts, edges = np.histogram(y, np.arange(low - 0.5, high + 1), weights=weight)
        grid, style = edges[1:] - 0.5, {"marker": "o", "markersize": 3, "linewidth": 1}
        ax.locator_params("x", integer=True)
    else:
        counts, edges = histogram(y, weight, low, high)
        margin = 0.08 * np.ptp(edges)
        grid, style = np.linspace(edges[0] - margin, edges[-1] + margin, _POINTS), {}
        grid = grid.round() if fit.model.discrete else grid
    heights = counts / weight.sum() / np.diff(edges)
    ax.stairs(heights, edges, **_BARS)
    if fit.status == "exact_fit":
        ax.axvline(np.median(bulk), **ROBUST, label="exact fit")
        return shown, ax, grid, style
    fitted = curve(fit, grid)
    ax.plot(grid, fitted, **ROBUST | style, label=shown.label)
    # A pole must not flatten the rest of the picture.
    ax.set_ylim(0, 1.3 * max(heights.max(), min(fitted.max(), 1.5 * heights.max())))
    return shown, ax, grid, style


def residual_density(fit: BaseFit, ax: Any = None, *, compare: bool = True) -> Any:
    """A kernel estimate of the residuals beside the model's density (Scott's Figures 8 and 9).

    They are quantile residuals, which are standard normal under any model. A normal with one scale
    has them in the units of y.

    Args:
        compare: Whether to fit maximum likelihood, and draw its residuals too.

    Examples:
        >>> heat, light = l2.datasets.load("stars").values()
        >>> ax = l2.plots.residual_density(l2.fit(l2.Regression(l2.Normal()), light, heat))
    """
    shown = Shown.of(fit, "residual_density")
    at, rows = shown.copies()
    (y, known, weight, _), outliers = rows, shown.outliers[at]
    require(y.ndim == 1, "residual_density", "a univariate y", "`qq`")
    model, ax = fit.model, canvas.axes(ax)
    shifted = is_normal(model) and model.location and known.keys() <= {"X", "offset"}

    def residuals(of: BaseFit) -> np.ndarray:
        return of._on_new(rowwise.residual, y, known) if shifted else standardised(of, rows)

    own = residuals(fit)
    low, high = canvas.window(own, own[~outliers & np.isfinite(own)], 4)
    grid, heights = kernel_estimate(own, weight, low, high)
    ax.plot(grid, heights, **ROBUST, label=shown.label)
    if shifted:
        typical = shown.rows.take([int(np.abs(own).argmin())]).known
        expected = curve(fit, grid + fit._on_new(rowwise.mean, np.zeros(1), typical), typical)
    else:
        mass = fit._working_params.get(str(mass_name(model)), 1)
        expected = mass * np.exp(-(grid**2) / 2) / np.sqrt(2 * np.pi)
    ax.plot(grid, expected, ":", color="black", label="the model's density")
    if compare and (classical := shown.classical()):
        theirs = residuals(classical)
        ax.plot(*kernel_estimate(theirs, weight, low, high), **CLASSICAL)

    visible = (low <= own) & (own <= high)
    canvas.note_beyond(ax, weight[~visible].sum())
    if len(own) <= 500:
        colours = np.where(outliers, canvas.OUTLIER, "0.45")[visible]
        ax.scatter(own[visible], 0 * own[visible], marker="|", c=colours, linewidths=1)
        named = visible & outliers
        canvas.name_points(ax, own[named], 0 * own[named], shown.names[at][named], below=True)
    ax.set_ylim(np.array([-0.12, 1.3]) * max(heights.max(), expected.max()))
    return canvas.finish(ax, "residual" if shifted else "quantile residual", "density")


def ellipses(
    fit: BaseFit,
    ax: Any = None,
    *,
    columns: tuple[Any, Any] | None = None,
    level: float = 0.99,
    compare: bool = True,
) -> Any:
    """Tolerance ellipses of a multivariate normal or t, or of each component of a mixture of them.

    A mixture's rows take the colour of their likeliest component, whatever its family.

    Args:
        columns: The names or positions of the two columns of y to draw. `None` is the first two or,
            for a mixture, the two in which its clusters lie furthest apart.
        level: The probability inside an ellipse.
        compare: Whether to fit and draw maximum likelihood's ellipse too. A mixture has none.

    Examples:
        >>> fit = l2.fit(l2.MultivariateNormal(), l2.datasets.load("stars"))
        >>> ax = l2.plots.ellipses(fit, level=0.95)
    """
    shown = Shown.of(fit, "ellipses")
    y, known = shown.rows.y, shown.rows.known
    check_level(level)
    mixture, elliptical = mixture_of(fit.model), _matrix(fit) is not None
    suited = y.ndim == 2 and not known and (elliptical or mixture)
    require(suited, "ellipses", "a multivariate normal or t, or a mixture of vectors", "`qq`")
    cluster = fit.membership(y).argmax(axis=1) if mixture else None
    if columns is None and cluster is not None:
        columns = _most_apart(y[~shown.outliers], cluster[~shown.outliers])
    pair = [_column(column, fit.labels.y or (), y.shape[1]) for column in columns or (0, 1)]
    ax = canvas.axes(ax)
    canvas.scatter(ax, y[:, pair[0]], y[:, pair[1]], shown.outliers, shown.names, cluster)
    for index, outline in enumerate(_outlines(fit, pair, level) if elliptical else ()):
        label = f"component {index}" if mixture else shown.label
        ax.plot(*outline, **ROBUST | {"color": canvas.colour(index)}, label=label)
    if compare and not mixture and (classical := shown.classical()):
        ax.plot(*_outlines(classical, pair, level)[0], **CLASSICAL)
    return canvas.finish(ax, *map(shown.y_name, pair))


def _most_apart(y: np.ndarray, cluster: np.ndarray) -> tuple[int, int]:
    """The two columns with the least share of their variance within the clusters."""
    within = sum(y[cluster == k].var(axis=0) * np.mean(cluster == k) for k in np.unique(cluster))
    return tuple(np.sort(np.argsort(within / y.var(axis=0))[:2]).tolist())


def _matrix(fit: BaseFit) -> np.ndarray | None:
    params = fit._working_params
    return params.get("cov", params.get("scale_matrix")) if "loc" in params else None


def _column(column: Any, names: tuple[str, ...], count: int) -> int:
    if column in names:
        return names.index(column)
    if column not in range(count):
        raise InputError(f"`columns` has {column!r}, but y has {list(names) or range(count)}.")
    return column


def _outlines(fit: BaseFit, pair: list[int], level: float) -> np.ndarray:
    """Each component's ellipse for the marginal of a pair of columns: (components, 2, points)."""
    params = fit._working_params
    centres = np.atleast_2d(params["loc"])[:, pair]
    matrices = np.array(_matrix(fit), ndmin=3)[:, pair][:, :, pair]
    squared = chdtri(2, 1 - level)
    if "df" in params:
        squared = params["df"] * np.expm1(squared / params["df"])
    circles = np.sqrt(squared).reshape(-1, 1, 1) * np.array([np.cos(_CIRCLE), np.sin(_CIRCLE)])
    return centres[..., None] + np.linalg.cholesky(matrices) @ circles
