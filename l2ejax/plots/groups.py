"""The effects of a grouped fit."""

from typing import Any

import numpy as np
from scipy.special import ndtri

from l2ejax.errors import InputError
from l2ejax.inputs.groups import WILD
from l2ejax.plots import canvas
from l2ejax.plots.canvas import GUIDE, ROBUST
from l2ejax.results.fitted import BaseFit

_MOST_BARS = 200


def effects(
    fit: BaseFit, term: str | None = None, column: str | None = None, ax: Any = None
) -> Any:
    """A term's effects in order, against a normal's quantiles, with the wild levels marked.

    Up to 200 levels have 95% bars. Random effects are shrunk, so they lie flatter than their line.

    Args:
        term: A key of `fit.effects`. The default is the first.
        column: Which of its effects to draw. The default is the first.

    Examples:
        >>> sleep = l2.datasets.load("sleep")
        >>> ax = l2.plots.effects(l2.fit_formula("Reaction ~ Days + (Days | Subject)", sleep))
    """
    if not (isinstance(fit, BaseFit) and fit.solution.effects):
        raise InputError("`effects` needs a fit whose formula has absorbed or random effects.")
    terms = {each.name: each for each in fit.solution.effects.terms}
    own = terms[_chosen("term", term, list(terms))]
    at = own.columns.index(column := _chosen("column", column, list(own.columns)))
    order = np.argsort(own.estimates[:, at])
    order = order[np.isfinite(own.estimates[order, at])]
    values, wild = own.estimates[order, at], own.weight[order] < WILD
    ax, scores = canvas.axes(ax), ndtri((np.arange(len(order)) + 0.5) / len(order))
    names = np.fromiter(own.levels[order], object)
    canvas.scatter(ax, scores, values, wild, names)
    ax.set_ylim(ax.get_ylim())  # the bar of a level that has lost its rows has no end
    if len(order) <= _MOST_BARS:
        margin = 1.96 * np.sqrt(own.variance[order, at, at])
        ax.vlines(scores, values - margin, values + margin, **GUIDE | {"linestyle": "-"}, zorder=0)
    if own.covariance is not None:
        ends = scores[[0, -1]]
        ax.plot(ends, ends * np.sqrt(own.covariance[at, at]), **ROBUST, label="fitted normal")
    return canvas.finish(ax, "normal quantile", f"{column} of {own.name}")


def _chosen(argument: str, name: str | None, known: list[str]) -> str:
    if name is not None and name not in known:
        raise InputError(f"`{argument}` must be one of {known}, not {name!r}.")
    return name or known[0]
