"""Curves fitted with no start: how often they are right, their profile intervals, and their speed.

python -m benchmarks.curves [--seed 0] [--replicates 5] [catalogue profile speed]
"""

import argparse
import subprocess
import sys
import time
from functools import partial

import numpy as np
from scipy import optimize, special

import l2ejax as l2
from benchmarks.catalogue import CURVES, hill
from benchmarks.tables import header, row

UNITS = (1, 1), (1e-6, 3e4)
ADDITION = "import jax; jax.jit(lambda x: x + 1)(1.0).block_until_ready()"
FIRST_FIT = """
import numpy as np, l2ejax as l2
from benchmarks.catalogue import CURVES
curve = CURVES["Hill"]
fit = l2.fit(curve.model, curve.sample(np.random.default_rng(0), 1, 0.1)[0][0], curve.x)
assert abs(fit.params["EC"] - 0.9) < 0.4, fit.summary()
str(fit.summary())
"""


def classical(curve, y, good):
    """Maximum likelihood on the good rows, from the truth, by SciPy on the deviance residuals."""

    def residuals(values):
        mean = curve.mean(values)
        if not isinstance(curve.noise, str):
            return ((y - mean) / curve.noise)[good]
        pair = (y, mean) if curve.noise == "counts" else (1, y / mean)
        deviance = np.nan_to_num(special.kl_div(*pair), posinf=1e10)
        return (np.sign(y - mean) * np.sqrt(np.maximum(deviance, 0)))[good]

    unit = np.where(np.equal(curve.truth, 0), np.mean(y), curve.truth)
    return unit * optimize.least_squares(lambda a: residuals(a * unit), curve.truth / unit).x


def ratios(curve, rng, replicates, share):
    """Each fit's distance from the true curve, over the classical one's. A failure scores ∞."""
    (y, good), truth = curve.sample(rng, replicates, share), curve.mean(curve.truth)
    fits = l2.fit_many(curve.model, y, np.tile(curve.x[:, None], (replicates, 1, 1)))
    ours = np.column_stack([fits.params[name] for name in curve.names])
    theirs = [classical(curve, *each) for each in zip(y, good, strict=True)]
    errors = [[np.linalg.norm(curve.mean(a) - truth) for a in each] for each in (ours, theirs)]
    return np.nan_to_num(np.divide(*errors), nan=np.inf)


def catalogue(seed, replicates, names):
    header("curve", "median", "worst", "over 1.5", "over 3")
    every = []
    for number, (name, curve) in enumerate(CURVES.items()):
        if names and name not in names:
            continue
        rng = np.random.default_rng([seed, number])
        cases = [(curve.in_units(*units), share) for units in UNITS for share in (0, 0.1)]
        found = np.concatenate([ratios(own, rng, replicates, share) for own, share in cases])
        row(
            name,
            f"{np.median(found):.2f}",
            f"{found.max():.2f}",
            *(sum(found > a) for a in (1.5, 3)),
        )
        every.extend(found)
    within = [np.mean(np.array(every) <= limit) for limit in (1.5, 3)]
    print("\nOf {} fits, {:.1%} are within 1.5 and {:.1%} within 3.".format(len(every), *within))


def profile(seed, replicates):
    """The ED90 of a Hill curve, from 8 doses in triplicate that barely reach its lower plateau."""
    curve = CURVES["Hill"]._replace(x=np.repeat(np.geomspace(0.01, 10, 8), 3), noise=0.06)
    truth, covered = 0.9 * 9, []

    def ed90(p):
        return p["EC"] * 9 ** (1 / p["N"])

    for y in curve.sample(np.random.default_rng(seed), replicates, 0)[0]:
        fit = l2.fit(curve.model, y, curve.x)
        both = fit.profile(ed90), fit.delta(ed90).conf_int()
        covered.append([low <= truth <= high for low, high in both])
    header("coverage of an ED90 at 24 rows", "profile", "Wald")
    row(f"{replicates} samples", *(f"{share:.1%}" for share in np.mean(covered, 0)))


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def speed(seed, members):
    def new_process(code):
        command = [sys.executable, "-c", code]
        return np.median([timed(lambda: subprocess.run(command, check=True))[1] for _ in range(3)])

    first, addition = map(new_process, (FIRST_FIT, ADDITION))
    header("a Hill curve of 30 rows", "l2ejax", "peer", "ratio")
    row(
        "New process, beside one addition",
        f"{first:.2f} s",
        f"{addition:.2f} s",
        f"{first / addition:.1f}",
    )

    curve = CURVES["Hill"]
    y, x = curve.sample(np.random.default_rng(seed), members, 0.1)[0], curve.x
    options = {"method": "trf", "loss": "soft_l1", "f_scale": curve.noise, "max_nfev": 2000}

    def loop():
        with np.errstate(all="ignore"):
            found = (optimize.curve_fit(partial(hill, np), x, a, curve.truth, **options) for a in y)
            return np.array([values[2] for values, _ in found])

    def batch():
        return l2.fit_many(curve.model, y, np.tile(x[:, None], (members, 1, 1))).params["EC"]

    (ours, cold), (_, warm), (theirs, peer) = map(timed, (batch, batch, loop))
    for name, seconds in ("cold", cold), ("warm", warm):
        cells = f"{seconds:.1f} s", f"{peer:.1f} s", f"{seconds / peer:.2f}"
        row(f"{members:,} in `fit_many`, {name}, beside `curve_fit`", *cells)
    errors = (
        np.median(np.nan_to_num(np.abs(each / 0.9 - 1), nan=np.inf)) for each in (ours, theirs)
    )
    row("Median error of their EC50", *(f"{each:.1%}" for each in errors), "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["catalogue", "profile", "speed"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replicates", type=int, default=5, help="in each of four cases a curve")
    parser.add_argument("--members", type=int, default=10_000)
    parser.add_argument("--curves", nargs="*", default=[], choices=CURVES, metavar="NAME")
    given = parser.parse_args()
    if "catalogue" in given.parts:
        catalogue(given.seed, given.replicates, given.curves)
    if "profile" in given.parts:
        profile(given.seed, 60 * given.replicates)
    if "speed" in given.parts:
        speed(given.seed, given.members)


if __name__ == "__main__":
    main()
