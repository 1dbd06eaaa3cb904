"""Weights that are not frequencies. They are scaled to a mean of 1, so their units change nothing.

A sampling weight is then fitted as a frequency, and each row is a cluster for the errors. A
precision weight becomes a known value of its row.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from l2ejax.errors import InputError
from l2ejax.inference.covariance import Errors
from l2ejax.inputs.checks import NOT_WHOLE
from l2ejax.inputs.rows import PRECISION
from l2ejax.models.base import Model
from l2ejax.models.composite.precise import Precise
from l2ejax.results.fit import Fit
from l2ejax.sources.batch import Batch, Column
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.source import Source


def weighed(model: Model, source: Source, kind: str | None) -> tuple[Model, Source]:
    """The model and the source that fit weights of this kind."""
    if kind in (None, "frequency"):
        return model, source
    if not isinstance(source, MemorySource):
        raise InputError(f"Weights for {kind} need the rows in one process's memory, not `Chunks`.")
    rows = source.rows
    weight = _of_mean_one(np.asarray(rows.weight, float))
    labels = replace(source.labels, weights=(kind, float(len(weight) / np.mean(weight**2))))
    if kind == "precision":
        rows = rows._replace(known=rows.known | {PRECISION: weight})
        model, weight = Precise(model), np.ones(len(weight))
    return model, MemorySource(rows._replace(weight=weight), source.layout, labels, source.devices)


def weighed_batch(model: Model, batch: Batch, kind: str | None) -> tuple[Model, Batch]:
    """The same for each member."""
    if batch.weight is None or kind == "frequency":
        return model, batch
    if kind is None:
        if (fractions := batch.weight.values[batch.weight.values % 1 > 0]).size:
            raise InputError(f"`sample_weight` has {fractions[0]:g}. {NOT_WHOLE}")
        return model, batch
    each = (batch.own(batch.weight, member) for member in range(len(batch.count)))
    weight = np.concatenate([_of_mean_one(own.astype(float)) for own in each])
    batch = replace(batch, labels=replace(batch.labels, weights=(kind, np.nan)))
    if kind == "sampling":
        clusters = batch.clusters or Column.shared(np.arange(batch.count.max()), len(batch.count))
        return model, replace(batch, weight=Column.of(weight, batch.count), clusters=clusters)
    known = {PRECISION: Column.of(np.where(weight > 0, weight, 1), batch.count)}
    used = Column.of(np.where(weight > 0, 1, weight), batch.count)
    return Precise(model), replace(batch, known=batch.known | known, weight=used)


def with_clusters(fit: Fit, groups: Any) -> Fit:
    """With the errors that its `groups` and its kind of weights call for."""
    if groups is not None:
        return fit.clustered(groups)
    if fit.labels.weight_kind != "sampling" or not fit.errors.available:
        return fit
    if fit.penalty:
        return replace(
            fit, errors=Errors.unavailable(fit._space, "as the weights are for sampling")
        )
    errors = fit.clustered(fit.labels.align(np.arange(fit.source.count), 0)).errors
    return replace(fit, errors=replace(errors, method=errors.method.replace("clusters", "rows")))


def _of_mean_one(weight: np.ndarray) -> np.ndarray:
    """Over those that are positive. The others are for the checks to name."""
    used = weight[(weight > 0) & np.isfinite(weight)]
    return weight / used.max() / np.mean(used / used.max()) if len(used) else weight
