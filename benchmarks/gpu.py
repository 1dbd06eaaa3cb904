"""On a machine with a GPU: the times of fits there, beside those on the same machine's cores.

python -m benchmarks.gpu [--shrink 100] [NAME ...]  # a small card needs fewer rows and samples
"""

import argparse
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import l2ejax as l2
from benchmarks import data
from benchmarks.breadth import FITS, LINE, Data
from benchmarks.catalogue import CURVES
from benchmarks.tables import header, row


def resident(rows, columns=20):
    """The regression of `data`, drawn on the device that fits it."""

    @jax.jit
    def draw():
        keys = jax.random.split(jax.random.key(0), 3)
        X = jax.random.normal(keys[0], (rows, columns))
        bad = jax.random.bernoulli(keys[1], 0.1, (rows,))
        y = X @ np.linspace(1, 2, columns) + jax.random.normal(keys[2], (rows,)) - 50 * bad
        return y, X + 10 * bad[:, None] * (jnp.arange(columns) == 0)

    with jax.enable_x64(True):
        placed = draw()
    arrays = {None: placed, "cpu": jax.device_get(placed)}
    return lambda: l2.fit(LINE, *arrays[jax.default_device.value])


def of_breadth(name, rows):
    return FITS[name](Data.of(rows))[0]


def regressions(count):
    return partial(l2.fit_many, LINE, *data.regressions(count, 100, 4)[0].values())


def normals(count):
    return partial(l2.fit_many, l2.Normal(), data.samples(count, 100)[0]["y"], criterion=l2.L2E())


def curves(count):
    hill = CURVES["Hill"]
    y = hill.sample(np.random.default_rng(0), count, 0.1)[0]
    return partial(l2.fit_many, hill.model, y, np.tile(hill.x[:, None], (count, 1, 1)))


LONG = "Normal", "Gamma", "NegativeBinomial", "censoring", "vector mixture", "Density", "Trimmed"
WORKLOADS = {
    "resident": ("Regression of {:,} × 20, on the device", resident, 10**8),
    **{name: (name + ", {:,} rows", partial(of_breadth, name), 10**7) for name in LONG},
    "regressions": ("{:,} regressions, 100 × 5", regressions, 10**5),
    "normals": ("{:,} L2E normals of 100 rows", normals, 10**5),
    "curves": ("{:,} Hill curves", curves, 10**4),
}


def timed(call):
    """The seconds of a first call and of a second, and its result."""
    marks = [time.perf_counter()]
    for _ in range(2):
        found = call()
        marks.append(time.perf_counter())
    return *np.diff(marks), found


def gap(fit, expected):
    """The largest difference of the estimates, in standard errors."""
    each = (abs(fit.params[k] - expected.params[k]) / v for k, v in expected.stderr.items())
    return max(map(np.nanmax, each))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--shrink", type=int, default=1)
    given = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    header("seconds", "GPU", "CPU", "GPU, first call", "CPU, first call", "largest difference")
    for title, make, size in map(WORKLOADS.get, given.names):
        call = make(size // given.shrink)
        cold, warm, fit = timed(call)
        with jax.default_device("cpu"):
            host_cold, host_warm, expected = timed(call)
        seconds = (f"{each:.3g}" for each in (warm, host_warm, cold, host_cold))
        row(title.format(size // given.shrink), *seconds, f"{gap(fit, expected):.0e}")


if __name__ == "__main__":
    main()
