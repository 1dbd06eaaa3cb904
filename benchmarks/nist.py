"""NIST's nonlinear regressions, each fitted in three ways.

python -m benchmarks.nist FOLDER

FOLDER holds the `.dat` files of NIST's Statistical Reference Datasets, as `NIST_STRD` does in the
source package of lmfit. A score is the root mean square residual of the unspoilt rows, over that of
the certified curve.
"""

import ast
import operator
import re
import sys
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

import l2ejax as l2
from benchmarks.tables import header, row

LIMITS = {
    "`MLE()`, far start": 1.0001,
    "default, no start": 1.25,
    "default, near start, errors": 1.25,
}
OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}


def value(node, names, xp):
    """That of an arithmetic expression, so that a file's text is never run."""
    match node:
        case ast.Constant(number):
            return number
        case ast.Name(name):
            return names[name]
        case ast.UnaryOp(ast.USub(), inner):
            return -value(inner, names, xp)
        case ast.BinOp(left, kind, right):
            return OPERATORS[type(kind)](value(left, names, xp), value(right, names, xp))
        case ast.Call(ast.Name("exp" | "cos" | "sin" | "arctan" as name), [inner]):
            return getattr(xp, name)(value(inner, names, xp))
    raise ValueError(f"Unknown term: {ast.unparse(node)}")


def read(path):
    """The mean as a function of (library, params, x); y; X; the far, near and certified values."""
    text = path.read_text()
    left, right = re.search(r"^\s*(y|log\[y\])\s*=(.*?)\+\s*e\s*$", text, re.M | re.S).groups()
    tree = ast.parse(" ".join(right.replace("[", "(").replace("]", ")").split()), mode="eval").body
    lines = re.findall(r"^\s*(b\d+)\s*=\s*(\S+)\s+(\S+)\s+(\S+)", text, re.M)
    values = [{line[0]: float(line[at]) for line in lines} for at in (1, 2, 3)]
    table = np.loadtxt(text[text.rindex("Data:") :].splitlines()[1:])

    def mean(xp, params, x):
        return value(tree, params | {"x": x[0], "x1": x[0], "x2": x[-1], "pi": np.pi}, xp)

    return mean, table[:, 0] if left == "y" else np.log(table[:, 0]), table[:, 1:], *values


def scores(path):
    """For each way. A refusal is NaN."""
    mean, y, X, far, near, certified = read(path)
    model = l2.Regression(
        l2.Normal(),
        function=lambda params, x: mean(jnp, params, x),
        parameters=dict.fromkeys(far, constraints.real),
    )
    inner = np.random.default_rng(0).permutation(np.arange(1, len(y) - 1))
    spoilt, none = np.isin(np.arange(len(y)), inner[: len(y) // 10]), np.zeros(len(y), bool)
    ways = (none, {"criterion": l2.MLE(), "start": far}), (none, {}), (spoilt, {"start": near})
    for bad, options in ways:
        try:
            fitted = l2.fit(model, y + bad * np.ptp(y), X, **options).predict()
        except l2.FitError:
            fitted = np.nan * y
        yield np.divide(
            *(np.linalg.norm((y - a)[~bad]) for a in (fitted, mean(np, certified, X.T)))
        )


def main(folder):
    warnings.simplefilter("ignore", l2.ExactFitWarning)
    header("problem", *LIMITS)
    table = []
    for path in sorted(Path(folder).glob("*.dat")):
        table.append(list(scores(path)))
        row(path.stem, *("refused" if np.isnan(each) else f"{each:.5g}" for each in table[-1]))
    row("wrong", *np.greater(table, list(LIMITS.values())).sum(0))
    row("refused", *np.isnan(table).sum(0))


if __name__ == "__main__":
    main(*sys.argv[1:])
