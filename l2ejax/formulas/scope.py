"""Evaluate the factors of a formula on the complete rows of a frame."""

import ast
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from functools import partial
from numbers import Number
from textwrap import shorten
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers import FactorValues
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS
from formulaic.utils.cast import as_columns

from l2ejax.errors import InputError
from l2ejax.formulas.names import identifier, syntax, unmasked
from l2ejax.formulas.smooths import smooth
from l2ejax.formulas.terms import is_call, is_lookup, mentioned
from l2ejax.formulas.variables import Frame, bare, kind, renumbered
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.tables import listed

_FUNCTIONS = {
    **TRANSFORMS,
    "s": smooth,
    "offset": lambda x: x,
    "cbind": lambda *xs: np.column_stack(xs),
}
_TRIED_TOGETHER = 200
"""How many rows are evaluated again in another order. More would only cost time."""
_ROUNDING = 1e-6
"""How far a row's value may move in other company. A user's function may work in float32."""
NOT_LEARNT = (
    "What it learnt in the fit is missing, or is not in the form that this version of formulaic "
    "expects, so it would learn again from the new rows. Fit again, or use the fit's version."
)


@dataclass
class Scope:
    """What the names in a formula mean: `data` holds the rows `keep` of the frame's columns."""

    frame: Frame
    keep: np.ndarray
    data: dict[str, Any]
    variables: dict[str, Any]
    state: dict[Any, Any]
    learning: bool
    """Whether these are the rows of the fit, from which `state` is filled."""
    _values: dict[tuple[str, bool], Any] = field(default_factory=dict, init=False)

    @property
    def count(self) -> int:
        return int(self.keep.sum())

    def spread(self, columns: np.ndarray) -> np.ndarray:
        """Put rows of NaN where rows were left out."""
        return columns if self.keep.all() else Labels(used=self.keep).align(columns, np.nan)

    def evaluate(self, factor: Factor) -> Any:
        """The factor's value in each row."""
        key = factor.expr, is_lookup(factor)
        if key not in self._values:
            self._values[key] = self._evaluated(factor)
        return self._values[key]

    def undefined(self, factor: Factor) -> np.ndarray:
        """The rows of the frame in which the factor is missing or infinite."""
        found = np.zeros_like(self.keep)
        for part in parts(self.evaluate(factor)):
            found[self.keep] |= ~np.isfinite(part) if part.dtype.kind == "f" else pd.isna(part)
        return found

    def require_own_rows(self, factor: Factor, *, in_any_company: bool = True) -> None:
        """Raise unless rows keep their values in another order and, if asked, among other rows."""
        if is_lookup(factor):
            return
        whole, trials = parts(self.evaluate(factor)), [np.arange(self.count)[::-1]]
        if in_any_company:
            # A rank, a lag or a clip shows at the ends, or where a value is extreme.
            inputs = [self.data[name] for name in mentioned([factor]) if name in self.data]
            rows = {0, self.count - 1}
            for column in (*whole[:1], *(part for x in inputs for part in parts(x)[:1])):
                order = column if column.dtype.kind in "biuf" else pd.factorize(column)[0]
                rows |= {int(order.argmin()), int(order.argmax())}
            mixed = np.random.default_rng(0).permutation(self.count)[:_TRIED_TOGETHER]
            trials = [mixed, *(np.array([row, row]) for row in rows)]
        if not all(self._repeats(factor, whole, rows) for rows in trials):
            raise InputError(
                f"The value of `{factor.expr}` in a row depends on other rows, so it would change "
                "when rows are left out, reordered or predicted apart. Compute it as a column of "
                "the frame first."
            )

    def _repeats(self, factor: Factor, whole: list[np.ndarray], rows: np.ndarray) -> bool:
        used = mentioned([factor])
        data = {name: renumbered(self.data[name], rows) for name in used if name in self.data}
        few = replace(self, keep=np.ones(len(rows), dtype=bool), data=data, learning=False)
        try:
            again = parts(few.evaluate(factor))
        except (ValueError, TypeError):
            return False
        return len(again) == len(whole) and all(map(_agree, whole, again, [rows] * len(whole)))

    def _evaluated(self, factor: Factor) -> Any:
        used = mentioned([factor])
        data = {name: self.data[name] for name in used if name in self.data and not used[name]}
        for name, values in data.items():
            if kind(values) == "integer" and not is_call(factor, "C"):
                data[name] = values.astype(np.float64)  # powers of integers overflow in silence
        if is_lookup(factor) and factor.expr not in {**data, **self.variables}:
            self.frame[factor.expr]  # raises, and lists the columns
        try:
            with np.errstate(all="ignore"):  # the fit reports what is not finite, with its row
                if is_lookup(factor):
                    value = {**self.variables, **data}[factor.expr]
                else:
                    value = Evaluator(self, data)(factor.expr)
        except Exception as error:
            raise self._failure(factor, used, error) from error
        columns = bare(value).values() if isinstance(bare(value), dict) else [bare(value)]
        for shape in map(np.shape, columns):
            if shape[:1] != (self.count,):
                raise InputError(
                    f"`{factor.expr}` has shape {shape}, but needs one value for each of the "
                    f"{len(self.keep)} rows."
                )
        return value

    def _failure(self, factor: Factor, used: dict[str, bool], error: Exception) -> Exception:
        reason = shorten(unmasked(str(error), factor.expr), 300).rstrip(".")
        message = f"`{factor.expr}` in the formula cannot be evaluated: {reason}."
        if isinstance(error, NameError) and used.get(error.name or ""):
            return InputError(
                f"{message} Write NumPy's functions as `np.sqrt(x)`, and a factor as `C(x)`."
            )
        if isinstance(error, NameError | KeyError):
            columns = listed(list(self.frame.columns))
            return InputError(f"{message} The columns of `{self.frame.argument}` are {columns}.")
        if isinstance(error, TypeError) and "^" in factor.expr:
            return TypeError(f"{message} A power is written `**`, not `^`.")
        for name in () if isinstance(error, InputError) else used:
            content = kind(self.data.get(name))
            if content in ("text", "category", "date", "duration", "period"):
                content = {"text": "text", "category": "categories"}.get(content, f"{content}s")
                return TypeError(f"{message} Column {name!r} holds {content}, not numbers.")
        return InputError(message)


def parts(value: Any) -> list[np.ndarray]:
    """A factor's columns, one by one."""
    columns = bare(as_columns(value))
    return list(map(np.asarray, columns.values() if isinstance(columns, dict) else [columns]))


def mapped(value: Any, function: Callable[[pd.Series], Any]) -> Any:
    """A factor with `function` applied to each column, and with its names and coding."""
    value = as_columns(value if isinstance(value, FactorValues) else FactorValues(value))
    if isinstance(bare(value), dict):
        columns = {name: function(pd.Series(column)) for name, column in value.items()}
    else:
        columns = function(pd.Series(bare(value)))
    return FactorValues(columns, metadata=value.__formulaic_metadata__)


def _agree(whole: np.ndarray, again: np.ndarray, rows: np.ndarray) -> bool:
    before = whole[rows]
    if not {whole.dtype.kind, again.dtype.kind} <= set("biuf"):
        codes = pd.factorize(np.concatenate([before, again], dtype=object))[0]
        return np.array_equal(codes[: len(rows)], codes[len(rows) :])
    some = np.abs(whole[:: 1 + len(whole) // _TRIED_TOGETHER], dtype=float)
    size = some.max(initial=0, where=np.isfinite(some))
    return np.allclose(again, before, _ROUNDING, _ROUNDING**2 * size, equal_nan=True)


class Evaluator(ast.NodeTransformer):
    """Evaluates calls from the inside out, so that each can take its part of the state.

    That is the knots or centre of a stateful transform, or the value of a summary such as
    `x.min()`. While the scope is `learning`, whatever is not there yet is added.
    """

    def __init__(self, scope: Scope, data: Mapping[str, Any]):
        self._scope, self._state, variables = scope, scope.state, scope.variables
        self._functions = {**_FUNCTIONS, "Q": lambda name: data[str(name)]}
        self._functions |= {name: value for name, value in variables.items() if callable(value)}
        own = {identifier(name): value for name, value in {**variables, **data}.items()}
        self._names = self._functions | own

    def __call__(self, expression: str) -> Any:
        return self._run(self.visit(syntax(expression)))

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.Lambda) or hasattr(node, "generators"):
            return node  # its names have no values yet
        if not isinstance(node, ast.Call | ast.Subscript):
            return self.generic_visit(node)
        code = ast.unparse(node)
        if ("summary", code) in self._state:
            return self._bound(self._state["summary", code])
        self.generic_visit(node)
        if isinstance(node, ast.Call):
            node.func = self._bound(self._function(node.func, code))
        value = self._run(node)
        if _is_summary(value, self._scope.count):
            if not self._scope.learning:
                raise InputError(NOT_LEARNT)
            self._state["summary", code] = value
        return self._bound(value)

    def _function(self, node: ast.expr, code: str) -> Callable[..., Any]:
        """What a call calls. A column of the same name does not hide it."""
        function = self._functions.get(getattr(node, "id", "")) or self._run(node)
        if not getattr(function, "__is_stateful_transform__", False):
            return function
        function = partial(_on_finite, function, _context=self._names)
        if self._scope.learning:
            return partial(function, _state=self._state.setdefault(code, {}))
        return partial(_as_learnt, function, deepcopy(self._state.get(code, {})))

    def _bound(self, value: Any) -> ast.Name:
        name = f"_value_{len(self._names)}_alias"
        self._names[name] = value
        return ast.Name(name, ast.Load())

    def _run(self, node: ast.expr) -> Any:
        tree = ast.fix_missing_locations(ast.Expression(node))
        return eval(compile(tree, "<formula>", "eval"), self._names)


def _is_summary(value: Any, count: int) -> bool:
    if isinstance(value, np.ndarray | pd.Series):
        return count not in value.shape
    return isinstance(value, Number | np.generic | str | date | timedelta | pd.Period)


def _as_learnt(transform: Callable[..., Any], state: Any, /, *args: Any, **options: Any) -> Any:
    """Apply a stateful transform, which must find all that it needs in `state` and add nothing."""
    learnt = repr(state)
    value = transform(*args, _state=state, **options)
    if repr(state) != learnt:
        raise InputError(NOT_LEARNT)
    return value


def _on_finite(transform: Callable[..., Any], x: Any, *args: Any, **options: Any) -> Any:
    """Keep one row's log(0) out of the centre or knots, where it would spoil every row."""
    if np.ndim(x) == 1 and np.asarray(x).dtype.kind == "f" and not np.isfinite(x).all():
        if np.isfinite(x).any():
            transform(x[np.isfinite(x)], *args, **options)
        x = np.where(np.isfinite(x), x, np.nan)
    return transform(x, *args, **options)
