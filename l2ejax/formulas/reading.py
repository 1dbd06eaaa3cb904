"""A formula and a frame, read as the arrays of a fit."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.parser.types import Factor
from scipy.linalg import block_diag

from l2ejax.errors import InputError, SeparationError
from l2ejax.formulas.cells import cell, discrete, joined
from l2ejax.formulas.design import Encoder, with_constant
from l2ejax.formulas.groups import GroupTerm, labels_of, refuse_mistakes, split
from l2ejax.formulas.matrix import names_in
from l2ejax.formulas.names import masked, unmasked
from l2ejax.formulas.scope import Scope
from l2ejax.formulas.terms import CENSORINGS, Terms, lookup, parse, written
from l2ejax.formulas.variables import Frame, bare, kind, renumbered
from l2ejax.inputs.groups import Smooth, TermRows
from l2ejax.inputs.rows import BASES
from l2ejax.inputs.scan import MEND_OR_DROP, no_rows
from l2ejax.inputs.tables import as_numbers


class Roles(NamedTuple):
    """What a fit reads beside its formula. Each is values, or text that names a column."""

    fixed: dict[str, Any]
    sample_weight: Any
    groups: Any
    by: Any

    def names(self, table: Frame) -> list[str]:
        given = *self.fixed.values(), self.sample_weight, self.by
        return [each for each in given if isinstance(each, str)] + _cluster_names(
            self.groups, table
        )


class Reading(NamedTuple):
    """Each array has a row for each row of the frame, with NaN in those that are left out."""

    encoder: Encoder
    scope: Scope
    y: Any
    y_names: list[str]
    X: pd.DataFrame
    roles: Roles
    """With values in place of names."""
    terms: list[TermRows]
    """The grouping terms, at the rows that are kept."""
    smooths: list[Smooth]

    def in_levels(self, error: SeparationError) -> SeparationError:
        """With the separated levels or cells by name."""
        y = self.y.low if self.encoder.terms.censoring else self.y.iloc[:, 0]
        return _in_levels(error, self.encoder, self.scope, np.asarray(y), self.y_names[0])


def read_formula(
    formula: str,
    predictors: Any,
    table: Frame,
    roles: Roles,
    missing: str,
    context: Mapping[str, Any],
    *,
    takes_trials: bool,
) -> Reading:
    encoder = _encoder(formula, predictors, table, roles, missing)
    terms, (_, *parts) = encoder.terms, encoder.every
    factors = [*terms.response, *encoder.factors]
    encoder.resolve(factors, table, context)
    for part in parts:
        part.resolve(part.factors, table, context)

    # Rows are left out before encoding, so that they bring no categories and move no knots.
    labels = [name for term, _ in encoder.groups for name in term.columns]
    read = dict.fromkeys([*chain(*(each.columns(each.factors) for each in encoder.every)), *labels])
    used = dict.fromkeys([*encoder.columns(factors), *read, *roles.names(table)])
    roles = _with_values(roles, table)
    keep = _complete(table, list(used), roles, missing, encoder.columns(terms.ends))
    for part in parts:
        keep = part.learn(part.factors, table, keep).keep
    scope = encoder.learn(factors, table, keep)
    encoder.fitted = {name: renumbered(table[name], scope.keep) for name in read}

    y, y_names = _response(terms.response, encoder, scope)
    if y.shape[1] == 2 and not terms.censoring and takes_trials:
        if "trials" in roles.fixed:
            raise InputError("`formula` gives successes and failures, so leave out `trials`.")
        encoder.sums["trials"] = terms.response
        y, y_names = y[:, :1], y_names[:1]
    response = pd.DataFrame(y, table.index, y_names, copy=False)
    if terms.censoring:
        response = CENSORINGS[terms.censoring](response.iloc[:, 0], response.iloc[:, 1])
    sums = {name: encoder.numbers(own, scope).sum(axis=1) for name, own in encoder.sums.items()}

    own = encoder.predictors(scope)
    scopes = {
        k: e.scope(table, e.columns(e.factors), scope.keep) for k, e in encoder.others.items()
    }
    others = {name: each.predictors(scopes[name]) for name, each in encoder.others.items()}
    X = pd.DataFrame(encoder.joined(own, others), table.index, encoder.all_names, copy=False)
    bases = [
        each.names[at]
        for each, own in [
            (encoder, scope),
            *zip(encoder.others.values(), scopes.values(), strict=True),
        ]
        for at in each.bases(own)
    ]
    X.attrs[BASES] = tuple(sorted(set(map(encoder.all_names.index, bases))))
    smooths = encoder.smooths("coef")
    smooths += [curve for k, each in encoder.others.items() for curve in each.smooths(f"{k}_coef")]
    grouping = [_groups(*each, table, scope.keep) for each in encoder.groups]
    roles = roles._replace(fixed=roles.fixed | sums)
    return Reading(encoder, scope, response, y_names, X, roles, grouping, smooths)


def _encoder(formula: str, predictors: Any, table: Frame, roles: Roles, missing: str) -> Encoder:
    """One that has learnt nothing yet."""
    columns, fixed = list(table.columns), roles.fixed
    plain, grouping = split(formula, columns)
    reserved = [*roles.names(table), *(name for term in grouping for name in term.columns)]
    terms = parse(plain, columns, reserved)._replace(text=formula)
    sums = {name: (lookup(value),) for name, value in fixed.items() if isinstance(value, str)}
    if terms.offsets:
        if "offset" in fixed and "offset" not in sums:
            raise InputError("The offset is given both in `formula` and as values. Give it once.")
        sums["offset"] = (*sums.get("offset", ()), *terms.offsets)
    groups = tuple((term, tuple(Encoder(p, {}, missing) for p in term.parts)) for term in grouping)
    texts = isinstance(predictors, Mapping) and all(isinstance(v, str) for v in predictors.values())
    if not texts:
        raise TypeError('`predictors` must be a dict of right sides, such as {"scale": "x + g"}.')
    others = {
        name: Encoder(_right_side(name, text, plain, columns, reserved), {}, missing)
        for name, text in predictors.items()
    }
    return Encoder(terms, sums, missing, groups=groups, others=others)


def _right_side(name: str, text: str, formula: str, columns: list[str], reserved: Any) -> Terms:
    left = unmasked(masked(formula, columns).partition("~")[0], formula)
    plain, grouping = split(f"{left}~ {text.strip().removeprefix('~')}", columns)
    terms = parse(plain, columns, reserved)
    if grouping or terms.offsets or not terms.intercept:
        raise InputError(
            f"`predictors[{name!r}]` is {text!r}. It must keep its intercept, and takes no offset "
            "and no grouped effects."
        )
    return terms


def _with_values(roles: Roles, table: Frame) -> Roles:
    weight, groups, by = roles[1:]
    if isinstance(weight, str):
        weight = as_numbers(table[weight], "sample_weight")
    if clusters := _cluster_names(groups, table):
        groups = np.column_stack([pd.factorize(table[name])[0] for name in clusters]).squeeze()
    if isinstance(by, str):
        by = table[by].set_axis(table.index) if table.index is not None else table[by]
    elif by is not None and not table.has_rows_of(by):
        raise InputError(
            "`by` must be one column's name, or one label a row. To divide by several columns, "
            "join their labels in one."
        )
    return Roles(roles.fixed, weight, groups, by)


def _complete(table: Frame, used: list[str], roles: Roles, missing: str, ends: Any) -> np.ndarray:
    """The rows that have a weight, and lack nothing."""
    keep = every = np.ones(table.count, dtype=bool)
    if table.has_rows_of(roles.sample_weight):
        table.require_rows("sample_weight", roles.sample_weight)
        weight = as_numbers(roles.sample_weight, "sample_weight").reshape(table.count, -1)[:, 0]
        keep = (weight != 0) & ~(np.isnan(weight) & (missing == "drop"))
    for name, value in roles.fixed.items():
        if missing == "drop" and table.has_rows_of(value):
            keep = keep & np.isfinite(as_numbers(value, name)).reshape(table.count, -1).all(axis=1)
    keep = table.complete(used, keep, MEND_OR_DROP if missing == "raise" else None, ends)
    if not keep.any():
        whole = {name: table.complete([name], every, None, ends).sum() for name in used}
        raise no_rows("`frame`", {f"column {k!r}": table.count - n for k, n in whole.items()})
    return keep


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
