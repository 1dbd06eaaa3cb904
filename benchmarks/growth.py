"""How the warm time of a default fit grows with ten times the size, one dimension at a time.

python -m benchmarks.growth [rows columns levels components members]
"""

import sys
import time

import numpy as np

import l2ejax as l2
from benchmarks import data
from benchmarks.tables import header, row

LINE = l2.Regression(l2.Normal())
DIMENSIONS = {
    "rows": (10**5, lambda n: (l2.fit, LINE, data.regression(n, 10), "coef")),
    "columns": (5, lambda p: (l2.fit, LINE, data.regression(10**5, p), "coef")),
    "levels": (10, lambda levels: (l2.fit, LINE, data.factor(20_000, levels), "coef")),
    "components": (
        2,
        lambda k: (l2.fit, l2.Mixture(l2.Normal(), k), data.separated(20_000, k), "loc"),
    ),
    "members": (200, lambda m: (l2.fit_many, LINE, data.regressions(m, 100, 4), "coef")),
}
"""The smaller size; and from a size to the call, its model, its data and the parameter to check."""


def timed(call, model, case, name):
    """The seconds of a second call, and the median distance of the estimates from the truth."""
    arrays, truth = case
    for _ in range(2):
        began = time.perf_counter()
        estimate = call(model, arrays["y"], arrays.get("X")).params[name]
    return time.perf_counter() - began, np.median(np.abs(estimate - truth))


def main():
    header("more", "from", "seconds", "at ten times", "growth", "median errors")
    for dimension in sys.argv[1:] or DIMENSIONS:
        size, make = DIMENSIONS[dimension]
        (small, first), (large, second) = timed(*make(size)), timed(*make(10 * size))
        times = f"{small:.2g}", f"{large:.2g}", f"{large / small:.1f}"
        row(dimension, f"{size:,}", *times, f"{first:.2g}, {second:.2g}")


if __name__ == "__main__":
    main()
