"""A fitted survival curve beside the one that censored data give without a model."""

from typing import Any

import numpy as np

from l2ejax.inputs.rows import OPEN, Rows, without_ends
from l2ejax.plots import canvas
from l2ejax.plots.canvas import CLASSICAL, ROBUST
from l2ejax.plots.rows import Shown, require
from l2ejax.results import rowwise
from l2ejax.results.fitted import BaseFit

_POINTS = 128
_AVERAGED_ROWS = 256
_MOST_STEPS, _SETTLED = 2000, 1e-6
"""Turnbull's iteration stops when no cumulative probability moves by more than the second."""


def survival(fit: BaseFit, ax: Any = None, *, compare: bool = True) -> Any:
    """The fitted share of rows above each y, against the Kaplan–Meier estimate.

    With left or interval censoring the estimate is Turnbull's. A regression's curve is the mean of
    its rows' curves.

    Args:
        compare: Whether to fit and draw maximum likelihood's curve too.

    Examples:
        >>> days, died, *_ = l2.datasets.load("lung").values()
        >>> fit = l2.fit(l2.Weibull(), l2.Censored.right(days, died), criterion=l2.MLE())
        >>> ax = l2.plots.survival(fit)
    """
    shown = Shown.of(fit, "survival", censored=True)
    rows, (low, high) = shown.rows, shown.rows.ends
    require(rows.y.ndim == 1, "survival", "a univariate y", "`qq`")
    ax, on_the_right = canvas.axes(ax), ((low == high) | (high >= OPEN)).all()
    values, above = (_kaplan_meier if on_the_right else _turnbull)(low, high, rows.weight)
    seen = np.where(high < OPEN, high, low)
    first, last = canvas.window(seen, seen[~shown.outliers], 1)
    canvas.note_beyond(ax, rows.weight[(seen < first) | (seen > last)].sum())
    within = (first <= values) & (values <= last)
    steps = np.r_[first, values[within], last]
    heights = np.r_[1.0, above][np.searchsorted(values, steps, "right")]
    label = "Kaplan–Meier" if on_the_right else "Turnbull"
    ax.step(steps, heights, where="post", color="0.35", linewidth=1.2, label=label)

    grid = np.linspace(first, last, _POINTS)
    ax.plot(grid, _mean_curve(fit, rows, grid), **ROBUST, label=shown.label)
    if compare and (classical := shown.classical()):
        ax.plot(grid, _mean_curve(classical, rows, grid), **CLASSICAL)
    ax.set_ylim(0, 1.02)
    return canvas.finish(ax, shown.y_name(), "share above")


def _mean_curve(fit: BaseFit, rows: Rows, grid: np.ndarray) -> np.ndarray:
    known, weight = without_ends(rows.known), rows.weight
    some = np.random.default_rng(0).permutation(len(weight))[: _AVERAGED_ROWS if known else 1]
    known = {name: np.repeat(values[some], len(grid), 0) for name, values in known.items()}
    below = fit._on_new(rowwise.cdf, np.tile(grid, len(some)), known)
    return 1 - np.average(below.reshape(len(some), -1), 0, weight[some])


def _kaplan_meier(low: np.ndarray, high: np.ndarray, weight: np.ndarray) -> tuple[Any, Any]:
    """The distinct times, and the estimated share above each."""
    times, which = np.unique(low, return_inverse=True)
    at_risk = np.cumsum(np.bincount(which, weight)[::-1])[::-1]
    return times, np.cumprod(1 - np.bincount(which, weight * (low == high)) / at_risk)


def _turnbull(low: np.ndarray, high: np.ndarray, weight: np.ndarray) -> tuple[Any, Any]:
    """The same for any intervals, with masses at their high ends that reproduce themselves.

    As is usual, an interval leaves out its low end, so that adjoining bins share no mass.
    """
    values = np.unique(high)
    last = np.searchsorted(values, high, "right")
    first = np.minimum(np.searchsorted(values, low, "right"), last - 1)
    through = np.linspace(0, 1, len(values) + 1)
    for _ in range(_MOST_STEPS):
        pull = weight / np.maximum(through[last] - through[first], 1e-12)
        opened, closed = (np.bincount(end, pull, len(through)) for end in (first, last))
        masses = np.diff(through) * np.cumsum(opened - closed)[:-1]
        before, through = through, np.r_[0, np.cumsum(masses) / masses.sum()]
        if np.abs(through - before).max() < _SETTLED:
            break
    return values, 1 - through[1:]
