"""From the values of a formula's factors to its matrix: the order of terms, and a limit on size."""

import math
import warnings
from copy import deepcopy
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.errors import DataMismatchWarning
from formulaic.parser.types import Factor, Term

from l2ejax.errors import InputError
from l2ejax.formulas.scope import NOT_LEARNT, parts
from l2ejax.formulas.terms import Terms, is_literal, is_lookup, lookup
from l2ejax.formulas.variables import bare, is_categorical
from l2ejax.inputs.arrays import MOST_NUMBERS

MOST_COLUMNS = 10_000
"""Coding a factor and testing for collinearity each take a square matrix of this side."""

Values = dict[str, Any]
"""Each factor's values, by its expression."""


def specified(terms: Terms, values: Values, count: int) -> ModelSpec:
    """The terms as look-ups in `values`, in statsmodels' order, on which the coding depends.

    Terms with the same numeric factors stay together, lowest degree first; those with none lead.
    """
    groups: dict[frozenset[str], list[Term]] = {frozenset(): []}
    for term in terms.predictors:
        factors = [_literal(f) if is_literal(f) else lookup(f.expr) for f in term.factors]
        numeric = (f.expr for f in factors if is_lookup(f) and not is_categorical(values[f.expr]))
        groups.setdefault(frozenset(numeric), []).append(Term(factors))
    ordered = [term for group in groups.values() for term in sorted(group, key=lambda t: t.degree)]
    _require_room(ordered, values, count)
    return ModelSpec(SimpleFormula(ordered, _ordering="none"), na_action="ignore", output="numpy")


def built(spec: ModelSpec, values: Values, count: int) -> tuple[np.ndarray, ModelSpec]:
    """The matrix, with its intercept, and the `spec` that has learnt its columns."""
    learnt = {code: set(state) for code, (_, state) in spec.encoder_state.items()}
    spec = spec.update(encoder_state=deepcopy(spec.encoder_state))
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("error", DataMismatchWarning)
        try:
            matrix: Any = spec.get_model_matrix(pd.DataFrame(index=range(count)), values)
        except DataMismatchWarning as warning:
            extra = str(warning).partition(": ")[2].partition(". They")[0]
            raise InputError(f"The categories {extra} are not among `levels`. Add them.") from None
    for code, (_, state) in matrix.model_spec.encoder_state.items() if learnt else ():
        # formulaic also notes the contrasts, which follow from the levels.
        if set(state) - learnt.get(code, set()) - {"contrasts"}:
            raise InputError(f"`{code}` in the formula cannot be encoded. {NOT_LEARNT}")
    return np.asarray(matrix, dtype=np.float64), matrix.model_spec


def names_in(term: Term) -> list[str]:
    """The expressions of a term's factors."""
    return [factor.expr for factor in term.factors if not is_literal(factor)]


def _literal(factor: Factor) -> Factor:
    """formulaic knows a factor by its text alone, and a column may be called "1"."""
    return Factor(f"{factor.expr}  # a number", eval_method="literal")


def _require_room(terms: list[Term], values: Values, count: int) -> None:
    levels = {name: pd.Series(bare(v)).nunique() for name, v in values.items() if is_categorical(v)}
    widths = {
        name: levels[name] - 1 if name in levels else len(parts(values[name])) for name in values
    }
    # A term spans its numeric factors times the contrasts of each subset of its categorical ones.
    spans = {
        frozenset(names).difference(absent)
        for names in map(names_in, terms)
        for size in range(len(names) + 1)
        for absent in combinations(levels.keys() & names, size)
    }
    columns = {span: math.prod(widths[name] for name in span) for span in spans}
    width = sum(columns.values())
    if width > MOST_COLUMNS or width * count > MOST_NUMBERS:
        widest = [name for name in values if name in max(columns, key=columns.__getitem__)]
        many = [f"`{name}` has {levels[name]:,} levels" for name in widest if name in levels]
        cause = f"{' and '.join(many)}: merge rare levels, or absorb it after a `|`" if many else ""
        raise InputError(
            f"The design would have {count:,} rows and {width:,} columns "
            f"({8e-9 * width * count:,.1f} GB). The limits are {MOST_NUMBERS:,} numbers and "
            f"{MOST_COLUMNS:,} columns. {cause or 'Use fewer terms'}. For many rows, encode "
            "blocks of them yourself and pass `Chunks` to `fit`."
        )
