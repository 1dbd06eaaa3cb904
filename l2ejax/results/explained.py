"""The share of the variance of y that a regression explains, outliers aside."""

from typing import Any

import numpy as np

from l2ejax.models.support import wrapped
from l2ejax.results.fitted import FittedRows
from l2ejax.results.record import Record

_LEVEL = 0.999
"""Rows outside this region are left out. It costs normal errors 1.2% of their variance."""


def is_likelihood(fit: Record) -> bool:
    return not (fit.criterion.power or fit.criterion.compares_rows)


def r_squared(fit: FittedRows) -> Any:
    """1 − Σ(y − ŷ)²/Σ(y − ȳ)² over the rows that are not outliers. NaN if their y is constant."""
    layout = fit.source.layout
    if layout.columns is None:
        raise AttributeError(f"Only a regression has `rsquared`, and this is {fit.model!r}.")
    if layout.censored:
        raise AttributeError("A censored y has no known variance, and so no `rsquared`.")
    shown, rows, tails = fit._sampled
    kept = ~(tails < 1 - _LEVEL) | is_likelihood(fit)
    y, weight = rows.y[kept], rows.weight[kept]
    with np.errstate(all="ignore"):
        deviation = y - weight @ y / weight.sum()
        if fit.model.circular:
            deviation = wrapped(y - np.angle(weight @ np.exp(1j * y)))
        unit = np.abs(deviation).max(0, initial=0)  # squares overflow in extreme units
        left, total = (weight @ (each / unit) ** 2 for each in (shown.residuals[kept], deviation))
        return 1 - left / total
