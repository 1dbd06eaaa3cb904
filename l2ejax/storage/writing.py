"""Save a fit as plain, documented quantities."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

import l2ejax
from l2ejax.results.fitted import BaseFit
from l2ejax.search.problem import Answer
from l2ejax.storage import archive, catalogue, own_models
from l2ejax.storage.effects import effects_entry

FORMAT, VERSION = "l2ejax fit", 2
"""Raise the version with any change that an older reader would misread, and add its fixtures."""


def save(fit: BaseFit, path: str | PathLike[str]) -> None:
    archive.write(Path(path), _document(fit))


def _document(fit: BaseFit) -> dict[str, Any]:
    source, labels, errors = fit.source, fit.labels, fit.errors
    model, own = catalogue.model_entry(fit.model), None
    if model is None:
        own = getattr(fit, "signature", None) or own_models.signature(fit)
    (outliers, rsquared), shrinkage = fit._statistics, fit.solution.shrinkage
    effects = fit.solution.effects
    return {
        "format": FORMAT,
        "version": VERSION,
        "l2ejax": l2ejax.__version__,
        "model": model,
        "own_model": own,
        "criterion": catalogue.criterion_entry(fit.criterion),
        "shrinkage": shrinkage and catalogue.shrinkage_entry(shrinkage),
        "effects": effects and effects_entry(effects),
        "smooths": [each._asdict() for each in fit.solution.smooths],
        "widths": _widths(fit.solution),
        "status": fit.status,
        "starts": fit.solution.starts,
        "notes": fit._notes,
        "minima": [
            {key: getattr(each, key) for key in ("params", "objective", "hits", "rows", "sound")}
            for each in fit.solution.minima
        ],
        "working": fit._working_params,
        "fixed": {k: None if k in source.per_row and v.ndim else v for k, v in fit.given.items()},
        "errors": {
            "method": errors.method,
            "dof": float(errors.dof),
            "covariance": errors.covariance if errors.available else None,
            "sandwich": errors.sandwich if errors.available else None,
            "model": errors.model,
            "shares": errors.shares and list(errors.shares),
            "factors": list(errors.factors) if errors.available and errors.factors else None,
        },
        "rows": {
            "count": source.count,
            "weight": source.total,
            "weights": labels.weights,
            "dropped": labels.dropped,
            "outside_support": float(errors.outside),
            "outliers": outliers,
            "rsquared": rsquared,
            "y_shape": list(source.layout.event),
            "x_columns": source.layout.columns,
            "per_row": list(source.per_row),
        },
        "names": {"y": labels.y, "x": labels.x, "intercept": labels.intercept},
        "formula": fit.encoder and _formula(fit.encoder),
    }


def _formula(encoder: Any) -> dict[str, Any]:
    from l2ejax.storage.formulas import formula_entry  # no other fit depends on formulaic

    return formula_entry(encoder)


def _widths(solution: Answer) -> list[np.ndarray] | None:
    """For X as the user has it."""
    if (widths := solution.setting.widths) is None:
        return None
    constant, *slopes = widths.coef
    return [np.array([constant - np.sum(slopes * solution.origin.x), *slopes]), widths.limits]
