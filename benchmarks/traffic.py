"""Where a fit's time goes: the programs that it launches, the bytes that they move, and the host.

python -m benchmarks.traffic

It runs on one core, and waits for each program, so that the rest of the time is host code. Bytes
are those of the NumPy arguments and of the results, which an accelerator would have to copy. On a
CPU they are the same memory.
"""

import os
import time
from collections import Counter

import jax
import numpy as np

from benchmarks import data
from benchmarks.tables import header, row
from l2ejax import compiling

WORKLOADS = {
    "Regression, 1e6 × 20": ("fit", data.regression, 10**6, 20),
    "1,000 regressions, 100 × 5": ("fit_many", data.regressions, 1000, 100, 4),
    "10,000 regressions, 100 × 5": ("fit_many", data.regressions, 10**4, 100, 4),
}
seen = Counter()


def counted(function=None, *, program=compiling.program, **options):
    """`compiling.program`, with every call counted."""
    if function is None:
        return lambda function: counted(function, **options)
    compiled = program(function, **options)

    def call(*arguments):
        began = time.perf_counter()
        result = jax.block_until_ready(compiled(*arguments))
        seen["seconds"] += time.perf_counter() - began
        sent = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, np.ndarray)]
        seen.update(programs=1, sent=sum(leaf.nbytes for leaf in sent))
        seen.update(returned=sum(leaf.nbytes for leaf in jax.tree.leaves(result)))
        return result

    return call


def main():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    compiling.program = counted  # before the engine is imported
    import l2ejax as l2

    header("workload", "programs", "sent", "returned", "time in host code")
    for title, (entry, make, *sizes) in WORKLOADS.items():
        arrays = make(*sizes)[0]
        for _ in range(2):
            seen.clear()
            began = time.perf_counter()
            getattr(l2, entry)(l2.Regression(l2.Normal()), arrays["y"], arrays["X"])
            host = 1 - seen["seconds"] / (time.perf_counter() - began)
        moved = (f"{seen[way] / 2**20:,.0f} MB" for way in ("sent", "returned"))
        row(title, f"{seen['programs']:,}", *moved, f"{host:.0%}")


if __name__ == "__main__":
    main()
