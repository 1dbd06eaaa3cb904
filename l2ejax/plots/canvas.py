"""What all plots share: axes, colours, literal text, and marks for any number of rows."""

import textwrap
from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
"""Okabe and Ito's, which stay distinct to colour-blind readers."""
ROBUST = {"color": COLOURS[0], "linewidth": 2}
CLASSICAL = {"color": COLOURS[1], "linewidth": 2, "linestyle": "--", "label": "maximum likelihood"}
GUIDE = {"color": "0.45", "linewidth": 0.8, "linestyle": ":"}
OUTLIER = "#C1272D"
LITERAL = {"parse_math": False, "usetex": False}

_FEW = 5000
_CELLS = 400
_MOST_NAMED = 12


def panels(ax: Any, count: int) -> list[Any]:
    """The user's axes, or `count` of them on a new figure."""
    if ax is not None:
        return list(np.ravel(ax))
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            'Plots need matplotlib. Run: pip install matplotlib (or pip install ".[plot]" in a '
            "clone of l2ejax)."
        ) from error
    columns = 2 if count == 4 else min(count, 3)
    rows = -(-count // columns)
    size = (6.4, 4.2) if count == 1 else (4.2 * columns, 3.2 * rows)
    figure = pyplot.figure(figsize=size, layout="constrained")
    made = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for each in made:
        each.spines[["top", "right"]].set_visible(False)
    return made


def axes(ax: Any) -> Any:
    return panels(ax, 1)[0]


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def finish(ax: Any, x: str, y: str, *, legend: bool = True) -> Any:
    """Label the axes and add the legend. No text is read as markup."""
    ax.set_xlabel(x, **LITERAL)
    ax.set_ylabel(y, **LITERAL)
    if legend and len(ax.get_legend_handles_labels()[0]) > 1:
        for text in ax.legend(loc="best", edgecolor="none", fontsize="small").get_texts():
            text.set(**LITERAL)
    return ax


def window(values: np.ndarray, bulk: np.ndarray, widths: float) -> tuple[float, float]:
    """The range of the values that are within some `widths` of the range of the `bulk`."""
    low, high = np.min(bulk), np.max(bulk)
    reach = widths * ((high - low) or abs(low) or 1)
    near = values[(values >= low - reach) & (values <= high + reach)]
    return near.min(initial=low), near.max(initial=high)


def note(ax: Any, text: str, **style: Any) -> None:
    ax.set_title(text, loc="right", fontsize="small", **style)


def note_beyond(ax: Any, count: float) -> None:
    if count:
        rows = "1 row lies" if count == 1 else f"{count:,.10g} rows lie"
        note(ax, f"{rows} beyond the axes", color=OUTLIER)


def scatter(
    ax: Any,
    x: np.ndarray,
    y: np.ndarray,
    outliers: np.ndarray,
    names: np.ndarray,
    cluster: Any = None,
) -> np.ndarray:
    """Mark the rows, and name the outliers if they are few. Returns which rows are in view."""
    visible = np.isfinite(x) & np.isfinite(y)
    for values in (x, y):
        bulk = values[visible & ~outliers]
        if len(bulk) and np.ptp(bulk):
            low, high = window(values, bulk, 50)
            visible &= (low <= values) & (values <= high)
    note_beyond(ax, len(x) - visible.sum())
    size = 16 if len(x) <= 500 else 6 if len(x) <= _FEW else 2
    for flagged, style in (
        (False, {"color": "0.45", "s": size}),
        (True, {"color": OUTLIER, "s": 1.6 * size, "marker": "D", "label": "outliers"}),
    ):
        rows = np.flatnonzero(visible & (outliers == flagged))
        if len(rows):
            rows = rows[_thinned(x[rows], y[rows])]
            if cluster is not None and not flagged:
                style |= {"color": np.take(COLOURS, cluster[rows], mode="wrap"), "alpha": 0.6}
            ax.scatter(x[rows], y[rows], linewidths=0, rasterized=len(x) > _FEW, **style)
    rows = np.flatnonzero(visible & outliers)
    name_points(ax, x[rows], y[rows], names[rows])
    return visible


def name_points(
    ax: Any, x: np.ndarray, y: np.ndarray, names: np.ndarray, *, below: bool = False
) -> None:
    """Write a few points' names beside them. Points that are close together share one label."""
    if not 0 < len(x) <= _MOST_NAMED:
        return
    (left, right), height = ax.get_xlim(), np.ptp(ax.get_ylim())
    near = (abs(x - x[:, None]) <= 0.1 * (right - left)) & (abs(y - y[:, None]) <= 0.06 * height)
    count, group = connected_components(near)
    for number in range(count):
        own_x, own_y = x[group == number], y[group == number]
        if below:
            place, offset, align = own_x.mean(), (0, -11), "center"
        elif own_x.mean() < (left + 2 * right) / 3:
            place, offset, align = own_x.max(), (5, 0), "left"
        else:
            place, offset, align = own_x.min(), (-5, 0), "right"
        text = textwrap.fill(", ".join(map(str, names[group == number])), 24)
        style = {"ha": align, "va": "center", "color": OUTLIER, "fontsize": "small", **LITERAL}
        ax.annotate(text, (place, own_y.mean()), offset, textcoords="offset points", **style)


def _thinned(x: np.ndarray, y: np.ndarray) -> Any:
    """Of many points, one in each cell of a fine grid. The others would hide behind it."""
    if len(x) <= _FEW:
        return slice(None)
    across, up = (((v - v.min()) / (np.ptp(v) or 1) * _CELLS).astype(int) for v in (x, y))
    return np.unique(across * (_CELLS + 1) + up, return_index=True)[1]
