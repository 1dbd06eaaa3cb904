"""On a machine with a GPU: record the hardware, run the GPU tests, and time l2ejax there.

python -m benchmarks.gpu [--rows 100000000]
"""

import argparse
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import l2ejax as l2
from l2ejax.search.passes import pass_sums


def best_time(function):
    def once():
        start = time.perf_counter()
        jax.block_until_ready(function())
        return time.perf_counter() - start

    return min(once() for _ in range(4))


def resident(rows, columns=20):
    """The regression workload, drawn on the device and fitted where it lies."""

    @jax.jit
    def draw():
        keys = jax.random.split(jax.random.key(0), 3)
        X, bad = (
            jax.random.normal(keys[0], (rows, columns)),
            jax.random.bernoulli(keys[1], 0.1, (rows,)),
        )
        y = X.sum(1) + jax.random.normal(keys[2], (rows,)) - 50 * bad
        return y, X + 10 * bad[:, None] * (jnp.arange(columns) == 0)

    y, X = draw()
    model = l2.Regression(l2.Normal())
    fit = l2.fit(model, y, X)
    found = fit.solution
    point = found.objective, 1, found.theta, found.setting, found.origin
    for name, seconds in (
        ("one read of X", best_time(X.sum)),
        ("a gradient pass", best_time(lambda: pass_sums(fit.source, *point))),
    ):
        print(f"{name}: {seconds:.4f} s, {X.nbytes / seconds / 1e9:.0f} GB/s")
    seconds = best_time(lambda: l2.fit(model, y, X).stderr)
    print(f"a whole fit: {seconds:.3f} s, largest error {np.abs(fit.params['coef'] - 1).max():.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**8)
    rows = parser.parse_args().rows
    query = "--query-gpu=name,memory.total,driver_version"
    subprocess.run(["nvidia-smi", query, "--format=csv"], check=True)
    # These come first, since this process keeps the GPU's memory once it has used it.
    subprocess.run([sys.executable, "-m", "pytest", "-m", "gpu"], check=True)
    subprocess.run([sys.executable, "-m", "benchmarks", "regression", "batch"], check=True)
    with jax.enable_x64(True):
        resident(rows)


if __name__ == "__main__":
    main()
