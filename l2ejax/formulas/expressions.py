"""Run the Python in a formula, and keep what it learns from the rows of the fit."""

import ast
from collections.abc import Callable, Mapping
from datetime import date, timedelta
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from l2ejax.formulas.names import as_python, identifier

_FUNCTIONS = {**TRANSFORMS, "offset": lambda x: x, "cbind": lambda *xs: np.column_stack(xs)}


class Evaluator(ast.NodeTransformer):
    """Evaluates calls from the inside out, so that each can take its part of `state`.

    That is the knots or centre of a stateful transform, or the value of a summary such as
    `x.min()`. While `learning`, whatever is not there yet is added.
    """

    def __init__(
        self,
        data: Mapping[str, Any],
        variables: Mapping[str, Any],
        state: dict[Any, Any],
        count: int,
        learning: bool,
    ):
        self._state, self._count, self._learning = state, count, learning
        self._functions = {**_FUNCTIONS, "Q": lambda name: data[str(name)]}
        self._functions |= {name: value for name, value in variables.items() if callable(value)}
        own = {identifier(name): value for name, value in {**variables, **data}.items()}
        self._names = self._functions | own

    def __call__(self, expression: str) -> Any:
        return self._run(self.visit(ast.parse(as_python(expression), mode="eval").body))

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
        if self._learning and _is_summary(value, self._count):
            self._state["summary", code] = value
        return self._bound(value)

    def _function(self, node: ast.expr, code: str) -> Callable[..., Any]:
        """What a call calls. A column of the same name does not hide it."""
        function = self._functions.get(getattr(node, "id", "")) or self._run(node)
        if not getattr(function, "__is_stateful_transform__", False):
            return function
        function = partial(function, _state=self._state.setdefault(code, {}), _context=self._names)
        return partial(_on_finite, function)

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


def _on_finite(transform: Callable[..., Any], x: Any, *args: Any, **options: Any) -> Any:
    """Keep one row's log(0) out of the centre or knots, where it would spoil every row."""
    if np.ndim(x) == 1 and np.asarray(x).dtype.kind == "f" and not np.isfinite(x).all():
        if np.isfinite(x).any():
            transform(x[np.isfinite(x)], *args, **options)
        x = np.where(np.isfinite(x), x, np.nan)
    return transform(x, *args, **options)
