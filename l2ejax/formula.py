"""Regression from a formula and a data frame."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic.utils.context import capture_context

from l2ejax.criteria.penalties import Penalty
from l2ejax.errors import InputError, SeparationError
from l2ejax.fitting.many import fit_many
from l2ejax.fitting.single import fit
from l2ejax.formulas.design import Encoder
from l2ejax.formulas.reading import Reading, Roles, read_formula
from l2ejax.formulas.variables import Frame
from l2ejax.inputs.checks import Request
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Layout
from l2ejax.models.base import Model
from l2ejax.models.composite.regression import Regression
from l2ejax.models.families.normal import Normal
from l2ejax.results.many import Fits


def fit_formula(
    formula: str,
    frame: Any,
    *,
    family: Model | None = None,
    link: str | None = None,
    predictors: Mapping[str, str] | None = None,
    by: Any = None,
    offset: Any = None,
    trials: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    fixed: Mapping[str, Any] | None = None,
    missing: str = "raise",
    context: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Fit `Regression(family, link)` to the columns of a frame that a formula describes.

    A formula is run as Python code. Never take one from, or build one out of, untrusted text.

    Args:
        formula: Such as `"price ~ np.log(carat) + cut"`. `offset(...)` is a term whose
            coefficient is 1, and `successes + failures ~ ...` gives grouped binomial data.
            `Surv(time, event) ~ ...` and `Censored(low, high) ~ ...` give a censored y.
            `y ~ x | firm + year` absorbs effects, and `(1 + t | id)` is a random one.
            `s(x)` is a smooth curve, and `s(x, by=g)` one for each level.
        frame: A pandas, polars or pyarrow table, or a dict of columns.
        family: The distribution of the response. `None` is `Normal()`.
        link: As in `Regression`.
        predictors: The right side of a formula for any other parameter, as in `{"scale": "x + g"}`.
        by: A column's name, or one label a row. The result is then `Fits`, one for each label.
        offset: Added to the linear predictor: a column's name, or values.
        trials: The binomial totals: a column's name, or values.
        sample_weight: A column's name, or one value a row.
        groups: Clusters, for cluster-robust errors: a column's name, a list of two, or one
            label a row.
        fixed: As in `fit`, except that text names a column.
        missing: `"drop"` leaves out the rows that lack a value in any column that is used.
        context: The variables that the formula may use. `None` gives it the caller's.
        **options: Any others of `fit`, such as `criterion`, `penalty` and `weight_kind`.

    Returns:
        A `Fit` whose `predict`, `log_density` and `sample` take a frame, and encode it alike.

    Examples:
        >>> fit = l2.fit_formula("log_light ~ log_Te", l2.datasets.load("stars"))
        >>> fit.names
        ['Intercept', 'log_Te', 'scale']
    """
    Request(missing=missing)
    family = Normal() if family is None else family
    if not isinstance(family, Model):
        raise TypeError(f"`family` must be an instance such as `l2ejax.Gamma()`, not {family!r}.")
    table, roles = (
        Frame.open(frame, "frame"),
        Roles(_merged(fixed or {}, offset=offset, trials=trials), sample_weight, groups, by),
    )
    context = (capture_context(1) or {}) if context is None else context
    counted = family.multivariate is False and "trials" in family.declare(Layout())
    read = read_formula(
        formula, predictors or {}, table, roles, missing, context, takes_trials=counted
    )
    model, roles = _model(family, link, read), read.roles
    options |= {"fixed": roles.fixed, "sample_weight": roles.sample_weight, "groups": roles.groups}
    options |= {"missing": missing} | _by_term(options.get("penalty"), read.encoder)
    if by is not None:
        return _for_each(model, read, by, options)
    try:
        if read.terms or read.smooths:
            from l2ejax.fitting.grouped import fit_groups  # its libraries are slow to import

            result = fit_groups(model, read.y, read.X, read.terms, read.smooths, **options)
        else:
            result = fit(model, read.y, read.X, **options)
    except SeparationError as error:
        raise read.in_levels(error) from None
    labels = replace(_labelled(result.labels, read), index=table.index)
    return replace(result, labels=labels, encoder=read.encoder)


def _model(family: Model, link: str | None, read: Reading) -> Regression:
    encoder = read.encoder
    absorbed = any(term.covaries is None for term in read.terms)
    model = Regression(family, link, encoder.terms.intercept and not absorbed)
    if model.linked_name in encoder.others:
        raise InputError(f"`formula` gives `{model.linked_name}`, so leave it out of `predictors`.")
    names = encoder.all_names
    columns = {name: list(map(names.index, each.names)) for name, each in encoder.others.items()}
    if len(names) > len(encoder.names):
        columns[model.linked_name] = list(range(len(encoder.names)))
    return replace(model, columns=columns)


def _by_term(penalty: Any, encoder: Encoder) -> dict[str, Penalty]:
    """The option for a penalty whose multipliers may name the formula's terms."""
    if not isinstance(penalty, Penalty):
        return {}
    named = {name: columns for name, (_, columns) in encoder.term_columns.items()}
    named |= {name: [at] for at, name in enumerate(encoder.names)}
    return {"penalty": penalty.by_column(len(encoder.all_names), named)}


def _labelled(labels: Labels, read: Reading) -> Labels:
    y = (read.y_names[0],) if read.encoder.terms.censoring else labels.y
    return replace(labels, y=y, intercept="Intercept")


def _for_each(model: Regression, read: Reading, by: Any, options: dict[str, Any]) -> Fits:
    """One fit for each label of `by`, with one encoding for them all."""
    if read.terms or read.smooths:
        raise InputError("`by` takes no smooth terms, and no absorbed or random effects.")
    if np.ndim(read.roles.groups) > 1:
        raise InputError("`by` takes clusters in one way only.")
    labels = read.roles.by
    if np.ndim(labels) == 1 and (lacking := np.asarray(pd.isna(labels)) & ~read.scope.keep).any():
        labels = pd.Series(labels).mask(lacking, pd.Series(labels).dropna().iloc[0])
    fits = fit_many(model, read.y, read.X, by=labels, **options)
    named = by if isinstance(by, str) else None
    encoder = replace(read.encoder, fitted=None)
    return replace(fits, labels=_labelled(fits.labels, read), encoder=encoder, by=named)


def _merged(fixed: Mapping[str, Any], **shorthands: Any) -> dict[str, Any]:
    given = {name: value for name, value in shorthands.items() if value is not None}
    for name in given.keys() & fixed.keys():
        raise InputError(f"`{name}` is also in `fixed`. Give it once.")
    return {**fixed, **given}
