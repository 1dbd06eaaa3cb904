"""Regression from a formula and a data frame."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from formulaic.parser.types import Factor
from formulaic.utils.context import capture_context
from scipy.linalg import block_diag

from l2ejax.errors import InputError, SeparationError
from l2ejax.fitting.single import BASES, fit
from l2ejax.formulas.cells import cell, discrete, joined
from l2ejax.formulas.design import Encoder, with_constant
from l2ejax.formulas.groups import GroupTerm, labels_of, refuse_mistakes, split
from l2ejax.formulas.matrix import names_in
from l2ejax.formulas.scope import Scope, bare
from l2ejax.formulas.terms import CENSORINGS, lookup, parse, written
from l2ejax.formulas.variables import Frame, kind
from l2ejax.inputs.checks import Request
from l2ejax.inputs.groups import TermRows
from l2ejax.inputs.rows import Layout
from l2ejax.inputs.scan import MEND_OR_DROP, no_rows
from l2ejax.inputs.tables import as_numbers
from l2ejax.models.base import Model
from l2ejax.models.composite.regression import Regression
from l2ejax.models.families.normal import Normal
from l2ejax.results.fit import Fit


def fit_formula(
    formula: str,
    frame: Any,
    *,
    family: Model | None = None,
    link: str | None = None,
    offset: Any = None,
    trials: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    fixed: Mapping[str, Any] | None = None,
    missing: str = "raise",
    context: Mapping[str, Any] | None = None,
    **options: Any,
) -> Fit:
    """Fit `Regression(family, link)` to the columns of a frame that a formula describes.

    A formula is run as Python code. Never take one from, or build one out of, untrusted text.

    Args:
        formula: Such as `"price ~ np.log(carat) + cut"`. `offset(...)` is a term whose
            coefficient is 1, and `successes + failures ~ ...` gives grouped binomial data.
            `Surv(time, event) ~ ...` and `Censored(low, high) ~ ...` give a censored y.
            `y ~ x | firm + year` absorbs effects, and `(1 + t | id)` is a random one.
        frame: A pandas, polars or pyarrow table, or a dict of columns.
        family: The distribution of the response. `None` is `Normal()`.
        link: As in `Regression`.
        offset: Added to the linear predictor: a column's name, or values.
        trials: The binomial totals: a column's name, or values.
        sample_weight: Frequencies: a column's name, or one value a row.
        groups: Clusters, for cluster-robust errors: a column's name, a list of two, or one
            label a row.
        fixed: As in `fit`, except that text names a column.
        missing: `"drop"` leaves out the rows that lack a value in any column that is used.
        context: The variables that the formula may use. `None` gives it the caller's.
        **options: `criterion`, `penalty`, `start`, `restarts`, `seed` and `devices`, as in `fit`.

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
    table = Frame.open(frame, "frame")
    fixed = _merged(fixed or {}, offset=offset, trials=trials)
    clusters = _cluster_names(groups, table)
    roles = [value for value in (*fixed.values(), sample_weight) if isinstance(value, str)]
    plain, grouping = split(formula, list(table.columns))
    roles += [*clusters, *(name for term in grouping for name in term.columns)]
    terms = parse(plain, list(table.columns), roles)._replace(text=formula)

    sums = {name: (lookup(value),) for name, value in fixed.items() if isinstance(value, str)}
    if terms.offsets:
        if "offset" in fixed and "offset" not in sums:
            raise InputError("The offset is given both in `formula` and as values. Give it once.")
        sums["offset"] = (*sums.get("offset", ()), *terms.offsets)
    parts = [tuple(Encoder(part, {}, missing) for part in term.parts) for term in grouping]
    encoder = Encoder(terms, sums, missing, groups=tuple(zip(grouping, parts, strict=True)))
    factors, random = [*terms.response, *encoder.factors], list(chain(*parts))
    context = (capture_context(1) or {}) if context is None else context
    encoder.resolve(factors, table, context)
    for part in random:
        part.resolve(part.factors, table, context)
        roles += part.columns(part.factors)

    # Rows are left out before encoding, so that they bring no categories and move no knots.
    keep = np.ones(table.count, dtype=bool)
    if isinstance(sample_weight, str):
        sample_weight = as_numbers(table[sample_weight], "sample_weight")
    if table.has_rows_of(sample_weight):
        table.require_rows("sample_weight", sample_weight)
        weight = as_numbers(sample_weight, "sample_weight").reshape(table.count, -1)[:, 0]
        keep = (weight != 0) & ~(np.isnan(weight) & (missing == "drop"))
    for name, value in fixed.items():
        if missing == "drop" and table.has_rows_of(value):
            keep &= np.isfinite(as_numbers(value, name)).reshape(table.count, -1).all(axis=1)
    remedy = MEND_OR_DROP if missing == "raise" else None
    used = dict.fromkeys([*encoder.columns(factors), *roles])
    ends = encoder.columns(terms.ends)
    keep = table.complete(used, keep, remedy, ends)
    if not keep.any():
        every = np.ones(table.count, dtype=bool)
        lacking = {
            f"column {name!r}": table.count - table.complete([name], every, None, ends).sum()
            for name in used
        }
        raise no_rows("`frame`", lacking)
    if clusters:
        groups = np.column_stack([pd.factorize(table[name])[0] for name in clusters])

    for part in random:
        keep = part.learn(part.factors, table, keep).keep
    scope = encoder.learn(factors, table, keep)
    y, y_names = _response(terms.response, encoder, scope)
    paired = y.shape[1] == 2 and not terms.censoring
    if paired and family.multivariate is False and "trials" in family.declare(Layout()):
        if "trials" in fixed:
            raise InputError("`formula` gives successes and failures, so leave out `trials`.")
        sums["trials"] = terms.response
        y, y_names = y[:, :1], y_names[:1]
    X = pd.DataFrame(encoder.predictors(scope), table.index, encoder.names, copy=False)
    X.attrs[BASES] = encoder.bases(scope)
    fixed.update({name: encoder.numbers(each, scope).sum(axis=1) for name, each in sums.items()})
    response = pd.DataFrame(y, table.index, y_names, copy=False)
    if terms.censoring:
        response = CENSORINGS[terms.censoring](response.iloc[:, 0], response.iloc[:, 1])

    options |= {"sample_weight": sample_weight, "groups": groups, "missing": missing}
    try:
        if grouping:
            from l2ejax.fitting.grouped import fit_groups  # its libraries are slow to import

            model = Regression(family, link, terms.intercept and all(parts))
            found = [_groups(*each, table, scope.keep) for each in encoder.groups]
            result = fit_groups(model, response, X, found, fixed=fixed, **options)
        else:
            model = Regression(family, link, terms.intercept)
            result = fit(model, response, X, fixed=fixed, **options)
    except SeparationError as error:
        raise _in_levels(error, encoder, scope, y[:, 0], y_names[0]) from None
    labels = replace(result.labels, index=table.index, intercept="Intercept")
    if terms.censoring:
        labels = replace(labels, y=(y_names[0],))
    return replace(result, labels=labels, encoder=encoder)


def _cluster_names(groups: Any, table: Frame) -> list[str]:
    """The columns that `groups` names, if it is not the labels themselves."""
    if isinstance(groups, list | tuple) and not table.has_rows_of(groups):
        return list(groups) if all(isinstance(name, str) for name in groups) else []
    return [groups] if isinstance(groups, str) else []


def _groups(
    term: GroupTerm, parts: tuple[Encoder, ...], table: Frame, keep: np.ndarray
) -> TermRows:
    """A grouping term at the rows `keep`."""
    codes, levels = labels_of(term, table, keep)
    refuse_mistakes(term, levels)
    if not parts:
        return TermRows(term.name, codes, levels, ("Intercept",), np.ones((len(codes), 1)), None)
    scopes = [part.scope(table, part.columns(part.factors), keep) for part in parts]
    blocks = [with_constant(p, p.predictors(s)[keep]) for p, s in zip(parts, scopes, strict=True)]
    names = [name for part in parts for name in ["Intercept"] * part.terms.intercept + part.names]
    values = np.hstack(blocks)
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(
            f"`{term.name}` has two random effects for {twice[0]!r}. For a slope alone, write "
            f"`(0 + x | {term.name})`."
        )
    for row, column in np.argwhere(~np.isfinite(values))[:1]:
        raise InputError(
            f"{names[column]!r} is not finite at row {np.flatnonzero(keep)[row]}. {MEND_OR_DROP}"
        )
    covaries = block_diag(*(np.ones((block.shape[1],) * 2, bool) for block in blocks))
    return TermRows(term.name, codes, levels, tuple(names), values, covaries)


def _merged(fixed: Mapping[str, Any], **shorthands: Any) -> dict[str, Any]:
    given = {name: value for name, value in shorthands.items() if value is not None}
    for name in given.keys() & fixed.keys():
        raise InputError(f"`{name}` is also in `fixed`. Give it once.")
    return {**fixed, **given}


def _in_levels(
    error: SeparationError, encoder: Encoder, scope: Scope, y: np.ndarray, response: str
) -> SeparationError:
    """Name the separated levels or cells. One of them may be the reference, which has no column."""
    if error.ends is None:
        return error
    table, ends = discrete(encoder.values(scope)), pd.DataFrame(error.ends[scope.keep])
    censored = bool(encoder.terms.censoring)
    for names in sorted(map(names_in, encoder.terms.predictors), key=len):
        if names and set(names) <= set(table):
            cells = ends.groupby([table[name] for name in names]).transform("all").any(axis=1)
            if cells.any():
                found = table.loc[cells, names].drop_duplicates().itertuples(index=False)
                some = [cell(names, levels) for levels in found]
                side = error.side(y[scope.keep][cells], censored)
                fact = f"`{response}` is {side} in all {cells.sum():,} rows with "
                fact += f"{joined(some, len(some))}. Merge such a level with another, "
                return error.of(
                    fact + "leave out its rows, or drop the term.", error.ends, censored
                )
    return error


def _response(
    factors: tuple[Factor, ...], encoder: Encoder, scope: Scope
) -> tuple[np.ndarray, list[str]]:
    """The left side as columns, and their names."""
    columns, names = [], []
    for factor in factors:
        try:
            columns.append(encoder.numbers([factor], scope))
        except TypeError:
            values = bare(scope.evaluate(factor))
            if kind(values) not in ("text", "category") or values.nunique() != 2:
                raise
            raise TypeError(
                f"The response `{factor.expr}` has two categories. Say which counts as 1, as in "
                f"`I({written(factor)} == {values.tolist()[0]!r}) ~ ...`."
            ) from None
        width = columns[-1].shape[1]
        names += [factor.expr] if width == 1 else [f"{factor.expr}[{j}]" for j in range(width)]
    return np.hstack(columns), names
