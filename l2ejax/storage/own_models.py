"""What a file keeps of a user's own model, so as to know it when it is passed again."""

from typing import Any

import numpy as np

from l2ejax.errors import InputError
from l2ejax.inputs.rows import PRECISION, Layout
from l2ejax.models.base import Model
from l2ejax.models.composite.precise import Precise
from l2ejax.models.layers import refined
from l2ejax.models.space import limits
from l2ejax.results import rowwise
from l2ejax.results.prediction import NewRows

_SAMPLE = 1000
_GROUPS = 5
_TOLERANCE = 1e-7
"""In a log density: room for another device or version of JAX, and for nothing else."""


def signature(fit: NewRows) -> dict[str, Any]:
    """The model's parameters, and its log density at a few made-up rows.

    Each is the mean of a run of rows in the order of y, so it lies in the support and is no row of
    the data. Each y is tried at its own x and at another's.
    """
    rows = fit._own_rows(_SAMPLE)
    order = np.argsort(rows.y.reshape(len(rows.y), -1)[:, 0])
    groups = np.array_split(order, np.clip(len(order) // 3, 1, _GROUPS))

    def means(column: np.ndarray, shift: int) -> np.ndarray:
        found = np.array([column[group].mean(0) for group in groups])
        found = np.where((column % 1 == 0).all(0), found.round(), found)
        return np.concatenate([found, np.roll(found, shift, axis=0)])

    y, known = means(rows.y, 0), {name: means(column, 1) for name, column in rows.known.items()}
    return {
        "description": repr(fit.model),
        "resolution": fit.model.resolution,
        "parameters": _declared(fit.model, fit.source.layout),
        "y": y,
        "known": known,
        "log_density": fit._on_new(rowwise.log_density, y, known),
    }


def recognised(model: Model, stored: dict[str, Any], layout: Layout, params: Any) -> Model:
    """`model` as the fit had it, once it agrees with the `signature`."""
    problem = f"`model` is not the {stored['description']} that was saved"
    declared = _declared(model, layout)
    if list(declared) != list(stored["parameters"]):
        raise InputError(
            f"{problem}: its parameters are {', '.join(declared)}, and the file's are "
            f"{', '.join(stored['parameters'])}."
        )
    for name, entry in declared.items():
        for key, value in entry.items():
            if not np.array_equal(value, was := stored["parameters"][name][key]):
                raise InputError(f"{problem}: the `{key}` of `{name}` is {value}, and was {was}.")
    for _ in range(stored["resolution"] - model.resolution):
        model = refined(model)
    whole = Precise(model) if PRECISION in stored["known"] else model
    now = rowwise.on_new_rows(whole, rowwise.log_density, params, stored["y"], stored["known"])
    differs = ~np.isclose(now, stored["log_density"], _TOLERANCE, _TOLERANCE)
    if differs.any():
        at = differs.argmax()
        raise InputError(
            f"{problem}: at the estimate and y = {stored['y'][at]}, its log density is "
            f"{now[at]:.9g}, and was {stored['log_density'][at]:.9g}."
        )
    return model


def _declared(model: Model, layout: Layout) -> dict[str, Any]:
    return {
        name: {
            "shape": list(shape),
            "range": [np.asarray(end, float).tolist() for end in limits(constraint)],
            "default": default,
        }
        for name, (constraint, shape, default) in model.declare(layout).items()
    }
