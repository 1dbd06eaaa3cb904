"""`s(x)`: a natural cubic spline, as a line and bends whose squared sizes are its roughness."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers import FactorValues
from formulaic.utils.stateful_transforms import stateful_transform

from l2ejax.errors import InputError
from l2ejax.formulas.variables import bare, is_categorical, kind
from l2ejax.inputs.groups import Smooth
from l2ejax.inputs.tables import listed

_KNOTS, _FEWEST, _MOST = 20, 4, 200
_POINTS = 128
_FURTHEST = 1e3
"""In spans of the middle values. A knot at a code such as 999999999 would round the rest away."""


@stateful_transform
def smooth(
    x: Any, *more: Any, by: Any = None, k: int = _KNOTS, _state: Any = None, **unknown: Any
) -> Any:
    """With `by`, one curve for each level of a factor, or a curve that multiplies a number."""
    if more or unknown:
        raise InputError(
            "a smooth takes one variable, and then only `by=` and `k=`. For two, add `s(x) + s(z)`"
        )
    declared = is_categorical(by)
    x, by = _as_numbers(x), None if by is None else pd.Series(bare(by))
    if not _state:
        levels = declared or (by is not None and kind(by) not in ("number", "integer"))
        _state |= _learnt(x[np.isfinite(x)], k)
        _state["levels"] = pd.factorize(by, sort=True)[1].tolist() if levels else None
        _state["centred"] = by is None or levels
    basis = _basis(x, _state)
    if (levels := _state["levels"]) is None:
        basis = basis if by is None else basis * np.asarray(by, float)[:, None]
        return FactorValues(dict(enumerate(basis.T)), kind="numerical", spans_intercept=False)
    codes = pd.Index(levels).get_indexer(pd.Index(np.asarray(by, object)))
    if (codes < 0).any():
        raise InputError(f"`by` has a level unseen in the fit, which knows {listed(levels)}")
    columns = {
        f"{level}, {at}": column * (codes == code)
        for code, level in enumerate(levels)
        for at, column in enumerate(basis.T)
    }
    return FactorValues(columns, kind="numerical", spans_intercept=False)


def curves(
    name: str, parameter: str, columns: list[int], state: dict[str, Any]
) -> Iterator[Smooth]:
    """Those of one term, which has these `columns` of its parameter's own."""
    knots = state["low"] + state["range"] * state["knots"]
    grid = np.interp(np.linspace(0, len(knots) - 1, _POINTS), np.arange(len(knots)), knots)
    levels, basis = state["levels"] or [None], _basis(grid, state)
    for level, own in zip(levels, np.split(np.array(columns), len(levels)), strict=True):
        label = name if level is None else f"{name}[{level}]"
        yield Smooth(label, parameter, own, 2 - state["centred"], grid, basis)


def _as_numbers(x: Any) -> np.ndarray:
    """Times are in days, since each library has its own unit for them."""
    if kind(x) == "date":
        x = x - pd.Timestamp(0, tz=x.dt.tz)
    return np.asarray(x / pd.Timedelta(days=1) if kind(x) == "duration" else x, float)


def _learnt(x: np.ndarray, count: int) -> dict[str, Any]:
    """The knots are quantiles of the distinct values, so that copies of a row move none."""
    from scipy.interpolate import CubicSpline

    if not (isinstance(count, int) and _FEWEST <= count <= _MOST):
        raise InputError(f"`k` must be a whole number from {_FEWEST} to {_MOST}")
    if len(distinct := np.unique(x)) < _FEWEST:
        raise InputError(f"a smooth needs {_FEWEST} distinct values, and has {len(distinct)}")
    first, low, last = np.quantile(distinct, [0.1, 0.5, 0.9])
    distinct = np.unique(_standard(distinct, low, span := last - first))
    knots = np.quantile(distinct, np.linspace(0, 1, min(count, len(distinct))))
    spline = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")

    # The second derivative is linear between knots, so ∫f″² is a quadratic form in its values.
    widths = np.diff(knots)
    form = np.diag(widths[:-1] + widths[1:]) / 3 + np.diag(widths[1:-1] / 3, -1)
    root = np.linalg.cholesky((form + form.T) / 2).T @ spline(knots[1:-1], 2)
    line, rough = np.column_stack([np.ones(len(knots)), knots]), np.linalg.pinv(root, 1e-14)
    rough -= line @ np.linalg.lstsq(line, rough)[0]
    rough = rough @ np.linalg.svd(rough, full_matrices=False).Vh.T
    rough *= np.sign(rough[0]) / np.sqrt(np.mean(rough[:, 0] ** 2))
    values = np.column_stack([knots - np.median(distinct), rough])
    return {"low": low, "range": span, "knots": knots, "values": values}


def _standard(x: np.ndarray, low: float, span: float) -> np.ndarray:
    return np.clip((x - low) / span, -_FURTHEST, _FURTHEST)


def _basis(x: np.ndarray, state: dict[str, Any]) -> np.ndarray:
    """Each column is a straight line beyond the last knots."""
    from scipy.interpolate import CubicSpline

    knots, z = state["knots"], _standard(x, state["low"], state["range"])
    spline, inside = CubicSpline(knots, state["values"], bc_type="natural"), z.clip(*knots[[0, -1]])
    found = spline(inside)
    beyond = np.flatnonzero(z != inside)
    found[beyond] += (z - inside)[beyond, None] * spline(inside[beyond], 1)
    return found if state["centred"] else np.column_stack([np.ones(len(x)), found])
