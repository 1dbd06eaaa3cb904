"""How well a fit describes its rows: their shape, their total, and their variance."""

from typing import Any

import numpy as np

from l2ejax.inputs.rows import Rows
from l2ejax.models.layers import curve_of
from l2ejax.models.support import wrapped
from l2ejax.search.guards.evidence import ZEROS

_GROSS, _OUTSIDE = 1e-6, 0.01
"""Tail probabilities. Rows under the first are outliers, and say nothing about the family."""
_MOST_OUTSIDE, _MOST_DISTANCE = 0.05, 0.06
"""Beyond chance: the share of the others under the second, and their distance from uniform."""
_TOTALS = 0.05, 0.2
"""The share of y's total by which the means may miss it in silence: if robust, and otherwise."""
_SHORTEST_RUN, _BY_CHANCE = 3, 0.2
"""A run of outliers is reported from this length, if so few are expected at the others' rate."""
_EXPLAINED = 0.999
"""R² leaves out the rows outside this region. It costs normal errors 1.2% of their variance."""


def r_squared(fit: Any, rows: Rows, tail: np.ndarray) -> Any:
    """1 − Σ(y − ŷ)²/Σ(y − ȳ)² over the rows that are not outliers. NaN if their y is constant.

    Here and below, `fit` is as if to these rows alone, and `tail` has their tail probabilities.
    """
    kept = ~(tail < 1 - _EXPLAINED) | fit._is_likelihood
    y, weight = rows.y[kept], rows.weight[kept]
    with np.errstate(all="ignore"):
        deviation = y - weight @ y / weight.sum()
        if fit.model.circular:
            deviation = wrapped(y - np.angle(weight @ np.exp(1j * y)))
        unit = np.abs(deviation).max(0, initial=0)  # squares overflow in extreme units
        left, total = (weight @ (each / unit) ** 2 for each in (fit.residuals[kept], deviation))
        return 1 - left / total


def doubts(fit: Any, rows: Rows, tail: np.ndarray) -> list[str]:
    """Sentences for the summary."""
    y, weight = rows.y, rows.weight
    if fit.source.layout.censored:  # neither the tail probabilities nor the total are known
        return [f"{np.average(np.less(*rows.ends), weights=weight):.0%} of the rows are censored."]
    summed = fit._space.layout.event == () and y.min() >= 0 and y.any()
    # With a penalty or effects, a fit is nearer to its own rows than its scale would say.
    flattered = fit.penalty or fit.solution.effects
    notes = _shape(tail, weight, uniform=not (fit.model.discrete or fit.model.atoms or flattered))
    if summed and (zeros := weight @ ((y == 0) & (tail == 0)) / weight.sum()) > _OUTSIDE:
        notes.append(f"{zeros:.0%} of the rows are 0, which the fit leaves out. {ZEROS}")
    ratio = weight @ fit._fitted() / (weight @ y) if summed else 1
    if not abs(ratio - 1) < _TOTALS[fit._is_likelihood]:
        share = f"{ratio:.0%} of" if 0.01 < ratio < 10 else f"{ratio:.2g} times"
        notes.append(
            f"The fitted means add up to {share} the total of y. If the rows that the fit "
            "discounts are real, as large costs may be, do not take totals from it."
        )
    if curve_of(fit.model) and not fit._is_likelihood:
        notes += _runs(rows, tail < _OUTSIDE, fit.labels.x)
    return notes


def _runs(rows: Rows, outside: np.ndarray, names: Any) -> list[str]:
    """Outliers fall anywhere. Neighbours in x that a curve misses together suggest a wrong one."""
    for column, x in enumerate(rows.x.T):
        values, place = np.unique(x, return_inverse=True)
        count = np.bincount(place)
        missed = np.bincount(place, outside) > count / 2
        run = np.cumsum(~missed)
        longest = missed & (run == np.bincount(run, missed * count).argmax())
        size, elsewhere = count @ longest, outside[~longest[place]]
        by_chance = len(values) * ((elsewhere.sum() + 1) / (len(elsewhere) + 1)) ** size
        if size >= _SHORTEST_RUN and by_chance < _BY_CHANCE:
            name, (low, high) = (
                names[column] if names else f"X[:, {column}]",
                values[longest][[0, -1]],
            )
            return [
                f"Warning: the curve gives up a run of {size:,} adjacent rows, where {name!r} is "
                f"from {low:.4g} to {high:.4g}. Unless they share a fault, the curve has the wrong "
                "form or is at a wrong minimum. Plot it, and try a `start` that is nearer to them."
            ]
    return []


def _shape(tail: np.ndarray, weight: np.ndarray, *, uniform: bool) -> list[str]:
    """Under the model, a continuous y has uniform tail probabilities."""
    order = np.argsort(tail)
    tail, weight = tail[order], (weight * (tail > _GROSS))[order]
    count = weight.sum()
    if not count:
        return []
    below, outside = np.cumsum(weight) / count, weight @ (tail < _OUTSIDE) / count
    opening = "The family describes the data badly: "
    if outside > _MOST_OUTSIDE + 2 * np.sqrt(_MOST_OUTSIDE / count):
        return [f"{opening}{outside:.0%} of the rows are outside its 99% region, yet not far out."]
    gaps = np.where(weight > 0, below - tail, 0)
    worst = np.abs(gaps).argmax()
    if not uniform or abs(gaps[worst]) < _MOST_DISTANCE + 1.4 / np.sqrt(count):
        return []
    return [f"{opening}its {1 - tail[worst]:.0%} region holds {1 - below[worst]:.0%} of the rows."]
