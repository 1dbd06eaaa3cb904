"""Design matrices: a formula's encoding, learnt from one frame and applied to others."""

import ast
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from itertools import chain
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.materializers import FactorValues
from formulaic.parser.types import Factor
from scipy.special import exp10

from l2ejax.errors import InputError
from l2ejax.formulas import levels
from l2ejax.formulas.cells import Gaps, find_gaps
from l2ejax.formulas.groups import GroupTerm
from l2ejax.formulas.matrix import Values, built, names_in, specified
from l2ejax.formulas.names import quoted, syntax
from l2ejax.formulas.scope import Scope, mapped, parts
from l2ejax.formulas.smooths import curves
from l2ejax.formulas.terms import Terms, is_call, mentioned, written
from l2ejax.formulas.variables import Frame, bare, is_categorical, kind, plain
from l2ejax.inputs.arrays import not_numbers
from l2ejax.inputs.groups import Smooth
from l2ejax.inputs.tables import as_numbers, listed

_NUMERIC = ("number", "integer", "boolean")
_TIMES = ("date", "duration", "period")


class _Module(NamedTuple):
    """A module by name, since a module cannot be pickled."""

    name: str


@dataclass
class Encoder:
    """Turns a frame into predictors and per-row fixed values. Its first use fixes the encoding."""

    terms: Terms
    sums: dict[str, tuple[Factor, ...]]
    """Each per-row fixed parameter, as the factors that add up to it."""
    missing: str
    kinds: dict[str, str] = field(default_factory=dict)
    """What each column held in the fit."""
    variables: dict[str, Any] = field(default_factory=dict)
    """Those of the caller's variables that the formula uses."""
    state: dict[Any, Any] = field(default_factory=dict)
    """Knots, centres, summaries and declared categories."""
    spec: Any = None
    """The columns and the levels of each category."""
    gaps: Gaps | None = None
    """The columns that empty cells remove."""
    groups: tuple[tuple[GroupTerm, tuple["Encoder", ...]], ...] = ()
    """The grouping terms, each with an encoder for each of its `parts`."""
    others: dict[str, "Encoder"] = field(default_factory=dict)
    """The formulas of other parameters. In X their columns follow this one's, unless shared."""
    fitted: dict[str, Any] | None = None
    """The columns that the fit read, for its margins. A file does not hold them."""

    def __call__(
        self, frame: Any, given: Collection[str] = ()
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Encode a new frame, but for the fixed values that are `given` apart from it.

        If the fit could drop rows, incomplete ones give rows of NaN.
        """
        new = Frame.open(frame, "X")
        # An offset is a term of the formula. A prediction can do without a known scale or trials.
        sums = {
            name: factors
            for name, factors in self.sums.items()
            if name not in given
            and (name == "offset" or set(self.columns(factors)) <= set(new.columns))
        }
        names = self.columns([*self.terms.factors, *chain(*sums.values())])
        remedy = "Fill in or remove such rows." if self.missing == "raise" else None
        keep = new.complete(names, np.ones(new.count, dtype=bool), remedy)
        scope = self.scope(new, names, keep)
        fixed = {name: self.numbers(factors, scope).sum(axis=1) for name, factors in sums.items()}
        others = {name: each(frame)[0] for name, each in self.others.items()}
        return self.joined(self.predictors(scope), others), fixed

    @property
    def every(self) -> list["Encoder"]:
        """This encoder and all of its parts."""
        return [self, *self.others.values(), *(part for _, own in self.groups for part in own)]

    @property
    def all_names(self) -> list[str]:
        """Those of the columns of X."""
        return list(
            dict.fromkeys(chain(self.names, *(each.names for each in self.others.values())))
        )

    def joined(self, own: np.ndarray, others: dict[str, np.ndarray]) -> np.ndarray:
        """X, from this formula's predictors and those of the `others`."""
        extra = {
            name: column
            for key, encoder in self.others.items()
            for name, column in zip(encoder.names, others[key].T, strict=True)
        }
        more = [extra[name] for name in self.all_names[own.shape[1] :]]
        return np.column_stack([own, *more]) if more else own

    def smooths(self, parameter: str) -> list[Smooth]:
        """The curves of its smooth terms, which are among the coefficients of this name."""
        states = {
            factor.expr: self.state.get(ast.unparse(syntax(factor.expr)), {})
            for factor in self.terms.factors
            if is_call(factor, "s") and "s" not in self.variables
        }
        found: list[Smooth] = []
        for name, (factors, columns) in self.term_columns.items():
            for code in factors & states.keys():
                if len(factors) > 1:
                    raise InputError(
                        f"The smooth in `{name}` cannot be crossed with another term. For a curve "
                        "for each level, write `g + s(x, by=g)`."
                    )
                found += curves(name, parameter, columns, states[code])
        return found

    @property
    def factors(self) -> list[Factor]:
        """Those that a prediction may evaluate."""
        return [*self.terms.factors, *chain(*self.sums.values())]

    @property
    def names(self) -> list[str]:
        """The names of the predictors."""
        return self._spelt(self._kept)

    @property
    def term_columns(self) -> dict[str, tuple[frozenset[str], list[int]]]:
        """Each term of the formula: its factors, and the columns of X that it gives."""
        place = {at: column for column, at in enumerate(self._kept)}
        return {
            self.terms.spelt(":".join(names_in(term))): (frozenset(names_in(term)), columns)
            for term, every in self.spec.term_indices.items()
            if (columns := [place[at] for at in every if at in place])
        }

    def bases(self, scope: Scope) -> tuple[int, ...]:
        """The predictors that come from a numeric factor of several columns, such as a spline."""
        values = self.values(scope)
        wide = {name for name, v in values.items() if not is_categorical(v) and len(parts(v)) > 1}
        terms = self.spec.term_indices.items()
        columns = [at for term, own in terms if wide.intersection(names_in(term)) for at in own]
        return tuple(np.flatnonzero(np.isin(self._kept, columns)).tolist())

    @property
    def notes(self) -> list[str]:
        """Sentences for the summary."""
        if self.gaps is None:
            return []
        columns = listed(self._spelt(self.gaps.columns))
        return [f"Empty cells: {self.gaps.cells}. Left out: {columns}."]

    @property
    def _kept(self) -> list[int]:
        """The columns of formulaic's matrix that are predictors."""
        every = range(self.terms.intercept, len(self.spec.column_names))
        return np.setdiff1d(every, self.gaps.columns if self.gaps else []).astype(int).tolist()

    def _spelt(self, columns: Iterable[int]) -> list[str]:
        return [self.terms.spelt(self.spec.column_names[at]) for at in columns]

    def columns(self, factors: Iterable[Factor]) -> list[str]:
        """The columns that `factors` need."""
        return [k for k, called in mentioned(factors).items() if k in self.kinds and not called]

    def resolve(self, factors: list[Factor], frame: Frame, context: Mapping[str, Any]) -> None:
        """Find each name: in the frame, then among the caller's variables, then the transforms."""
        context = ChainMap(context, {"exp10": exp10})  # type: ignore[arg-type]  # not x**10
        for name, called in mentioned(factors).items():
            value: Any = context.get(name)
            if name in frame.columns and not called:
                self.kinds[name] = kind(frame[name])
            elif name in context and (callable(value) or not called):
                if frame.has_rows_of(value):
                    frame.require_rows(name, value)
                    frame.columns[name] = value
                    self.kinds[name] = kind(frame[name])
                else:
                    is_module = isinstance(value, ModuleType)
                    self.variables[name] = _Module(value.__name__) if is_module else value

    def learn(self, factors: list[Factor], frame: Frame, keep: np.ndarray) -> Scope:
        """The scope of the fit: the rows `keep`, less any to drop for a term such as log(0)."""
        names = self.columns(factors)
        scope = self.scope(frame, names, keep)
        for factor in self.factors:
            scope.require_own_rows(factor)
        for factor in () if keep.all() else self.terms.response:
            scope.require_own_rows(factor, in_any_company=False)  # a difference would span gaps
        finite = [f for f in factors if self.missing == "drop" and f not in self.terms.ends]
        faulty = [f for f in finite if scope.undefined(f).any()]
        if not faulty:
            return scope
        # Those terms keep what they learnt, or log(x - x.min()) would lose another row.
        self.state.clear()
        scope = self.scope(frame, names, keep)
        for factor in faulty:
            keep = keep & ~scope.undefined(factor)
            if not keep.any():
                raise InputError(f"`{factor.expr}` is missing or infinite in every usable row.")
        return self.scope(frame, names, keep)

    def scope(self, frame: Frame, names: list[str], keep: np.ndarray) -> Scope:
        """The rows `keep` of the columns `names`, each in the type that it had in the fit."""
        data = {}
        for name in names:
            values, was = frame.rows(name, keep), self.kinds[name]
            now = kind(values) if keep.any() else "other"
            if was == "category":
                values = self._as_declared(name, values, np.flatnonzero(keep))
            elif was == "text":
                values = values.astype(object)
            elif was in _NUMERIC and now not in (*_NUMERIC, "other"):
                raise TypeError(f"Column {name!r} held numbers in the fit, but now holds {now}.")
            elif was in _TIMES and now in _NUMERIC:
                raise TypeError(f"Column {name!r} held {was}s in the fit, but now holds numbers.")
            elif was == now and now in ("date", "duration"):
                values = self._in_fitted_unit(name, values)
            elif was == "boolean":
                values = values.astype(bool) if values.isin([0, 1]).all() else values.astype(object)
            elif was == "number" or (was == "integer" and now != was):
                values = values.astype(np.float64)
                whole = was == "integer" and (values % 1 == 0).all() and values.abs().max() < 2**63
                values = values.astype(np.int64) if whole else values
            data[name] = values
        variables = {
            name: import_module(value.name) if isinstance(value, _Module) else value
            for name, value in self.variables.items()
        }
        return Scope(frame, keep, data, variables, self.state, learning=self.spec is None)

    def _as_declared(self, name: str, values: pd.Series, rows: np.ndarray) -> pd.Series:
        """With the categories of the fit, so that their codes and order are the same."""
        if self.spec is None:
            self.state["categories", name] = values.cat.categories.tolist(), values.cat.ordered
        elif declared := self.state.get(("categories", name)):
            levels.require_seen(quoted(name), values, declared[0], rows)
            return pd.Series(pd.Categorical(np.asarray(values.astype(object)), *declared))
        return values.astype("category")

    def _in_fitted_unit(self, name: str, values: pd.Series) -> pd.Series:
        """Times in the ticks of the fit, since a term may read them as numbers."""
        if self.spec is None:
            self.state["unit", name] = values.dt.unit
        return values.dt.as_unit(self.state.get(("unit", name), values.dt.unit))

    def numbers(self, factors: Iterable[Factor], scope: Scope) -> np.ndarray:
        """Factors that must be numeric, as columns."""
        if not scope.keep.any():
            return scope.spread(np.empty((0, 1)))
        columns = [as_numbers(bare(scope.evaluate(factor)), factor.expr) for factor in factors]
        return scope.spread(np.column_stack(columns))

    def predictors(self, scope: Scope) -> np.ndarray:
        """The design matrix without its intercept."""
        if not scope.keep.any():
            return scope.spread(np.empty((0, len(self.names))))
        values = self.values(scope)
        spec = self.spec or specified(self.terms, values, scope.count)
        matrix, spec = built(spec, values, scope.count)
        if self.spec is None:
            self.spec, self.gaps = spec, find_gaps(spec, values)
        elif self.gaps:
            self.gaps.require_filled(matrix, values, np.flatnonzero(scope.keep))
        kept = self._kept if self.gaps else slice(self.terms.intercept, None)
        return scope.spread(matrix[:, kept])

    def values(self, scope: Scope) -> Values:
        """The values of the predictors' factors, marked as categorical or not, and checked."""
        return {factor.expr: self._predictor(factor, scope) for factor in self.terms.factors}

    def _predictor(self, factor: Factor, scope: Scope) -> Any:
        value, code, rows = scope.evaluate(factor), written(factor), np.flatnonzero(scope.keep)
        if not isinstance(value, FactorValues) and np.ndim(value) == 1:
            value = plain(pd.Series(value))
            if (content := kind(value)) in _TIMES:
                raise not_numbers(levels.shown(code), f"{content}s")
            if content == "other":
                raise TypeError(
                    f"{levels.shown(code)} holds values such as {value.iloc[0]!r:.40}. Convert "
                    f"them to real numbers, or write `C({code})` to make each a category."
                )
            if self.spec is None:
                categorical = content not in ("number", "integer")
            else:
                categorical = self.spec.encoder_state[factor.expr][0] is Factor.Kind.CATEGORICAL
            if categorical and self.spec is None:
                levels.refuse_mistakes(code, value)
            if categorical:
                value = FactorValues(value, kind="categorical", spans_intercept=True)
        if not is_categorical(value):
            return value
        value = mapped(
            value, lambda x: x.cat.remove_unused_categories() if hasattr(x, "cat") else x
        )
        if self.spec is None:
            levels.require_codable(code, bare(value), rows)
        elif seen := self.spec.encoder_state[factor.expr][1].get("categories"):
            levels.require_seen(code, bare(value), seen, rows)
        return value


def with_constant(encoder: Encoder, predictors: np.ndarray) -> np.ndarray:
    """The predictors, after a column of ones if the encoder's terms have an intercept."""
    return np.hstack([np.ones((len(predictors), int(encoder.terms.intercept))), predictors])
