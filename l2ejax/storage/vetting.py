"""Which of a formula's code is safe to run from a file: arithmetic and the known transforms."""

import ast
from collections.abc import Collection

import numpy as np

from l2ejax.formulas.names import syntax, unaliased


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


NUMPY = _words(
    """amax amin array asarray average clip column_stack digitize e float64 inf int64 interp isin
    max mean median min nan nan_to_num nanmax nanmean nanmedian nanmin nanstd percentile pi
    quantile round select sinc std sum unique var where"""
).union(name for name, value in vars(np).items() if isinstance(value, np.ufunc))
"""Functions that only compute. None reads or writes a file."""
_FUNCTIONS = _words(
    """C Diff Helmert I Poly Q Sum Treatment bs cbind cc center cr cs exp exp10 exp2 hashed log
    log10 log2 offset poly s scale standardize abs bool float int max min pow round str"""
)
_ATTRIBUTES = NUMPY | _words(
    """astype between cat codes eq fillna ge gt isna le lt map mask ne notna replace to_numpy values
    dt date day day_name day_of_week day_of_year dayofweek dayofyear days hour minute month
    month_name quarter second total_seconds weekday year
    str contains endswith len lower startswith strip upper
    SAS custom diff helmert poly treatment"""
)
"""Those of NumPy, of a column, of its dates and text, and of `contr`."""
_SYNTAX = (
    ast.BinOp | ast.BoolOp | ast.Compare | ast.UnaryOp | ast.IfExp | ast.Subscript | ast.Slice,
    ast.Constant | ast.Dict | ast.List | ast.Set | ast.Tuple | ast.Load,
    ast.operator | ast.boolop | ast.cmpop | ast.unaryop,
)


def unknown_part(code: str, data: Collection[str], functions: Collection[str]) -> str | None:
    """The first part of `code` that is not known to be harmless, if any.

    Args:
        data: The names that stand for columns and constants.
        functions: The names that stand for NumPy, or for functions already known to be harmless.
    """
    callables = _FUNCTIONS.union(functions)
    values = callables.union(data, ["np", "contr"])
    for node in ast.walk(syntax(code)):
        match node:
            case ast.Call(func=ast.Name(id=name)):
                # A column does not hide a built-in function of its name.
                known = unaliased(name) in callables
            case ast.Call(func=function):
                known, name = isinstance(function, ast.Attribute), ast.unparse(function)
            case ast.Name(id=name):
                known = unaliased(name) in values
            case ast.Attribute(attr=name):
                known = name in _ATTRIBUTES
            case ast.keyword(arg=argument):
                name = argument or "**"
                known = name[0].isalpha()
            case _:
                known, name = isinstance(node, _SYNTAX), ast.unparse(node)
        if not known:
            return unaliased(name)
    return None
