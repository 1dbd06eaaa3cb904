"""The default's slopes, scales and intervals on simulated groups.

python -m benchmarks.groups.simulated [--replicates 50] [--families normal poisson binary]
"""

import argparse
from itertools import product

import numpy as np
from scipy.special import expit

import l2ejax as l2
from benchmarks.tables import header, row

SLOPES = np.array([0.5, -0.5, 0.25, 0.0])
FORMULAS = {"absorbed": "y ~ a + b + c + d | g", "random": "y ~ a + b + c + d + (1 | g)"}
FAULTS = "clean", "rows in y", "rows in x", "groups in y", "groups in x"
FAMILIES = {"normal": l2.Normal(), "poisson": l2.Poisson(), "binary": l2.Binomial()}


def sample(rng, family, size, fault, *, rows=600):
    """Groups of this mean size, and which rows are good. Every other sample is unbalanced."""
    count = max(rows // size, 50)
    sizes = rng.integers(1, 2 * size, count) if rng.random() < 0.5 else np.full(count, size)
    g = np.repeat(np.arange(count), sizes)
    x = (rng.normal(size=(len(g), 4)) + rng.normal(size=(count, 4))[g]) / np.sqrt(2)
    eta = x @ SLOPES + rng.normal(size=count)[g]
    if family == "normal":
        y = eta + rng.normal(size=len(g))
    else:
        y = rng.poisson(np.exp(1 + eta)) if family == "poisson" else rng.binomial(1, expit(eta))
    bad = (rng.random(count) < 0.1)[g] if "groups" in fault else rng.random(len(g)) < 0.1
    bad &= fault != "clean"
    if family == "binary":
        y = np.where(bad, 0, y)
    else:
        y = y + 15 * bad if family == "normal" else np.where(bad, 50 * y + 500, y)
    if fault.endswith("x"):
        x[:, 0] += bad * (1 if family == "binary" else -1) * rng.uniform(10, 30, len(g))
    return {"y": y, "g": g, **dict(zip("abcd", x.T, strict=True))}, ~bad


def figures(rng, family, formula, size, fault, replicates):
    """Squared error over the classical fit's to the good rows, coverage, slope, and scales."""
    found = []
    for _ in range(replicates):
        data, good = sample(rng, family, size, fault)
        options = {"family": FAMILIES[family]}
        fit = l2.fit_formula(formula, data, **options)
        kept = {name: column[good] for name, column in data.items()}
        classical = l2.fit_formula(formula, kept, criterion=l2.MLE(), **options)
        errors = [np.sum((each.params["coef"] - SLOPES) ** 2) for each in (fit, classical)]
        covered = np.mean((fit.conf_int()["coef"] - SLOPES[:, None]).prod(1) < 0)
        spread = [np.sqrt(each.iloc[0, 0]) for each in fit.effect_covariance.values()] or [np.nan]
        slope = fit.params["coef"] @ SLOPES / (SLOPES @ SLOPES)
        found.append([*errors, covered, slope, fit.params.get("scale", np.nan), *spread])
    ours, theirs, *rest = np.mean(found, 0)
    return ours / theirs, *rest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--families", nargs="*", default=list(FAMILIES), choices=FAMILIES)
    parser.add_argument("--effects", nargs="*", default=list(FORMULAS), choices=FORMULAS)
    parser.add_argument("--sizes", nargs="*", type=int, default=[2, 3, 5, 20])
    given = parser.parse_args()
    header("groups", *FAULTS, "coverage", "slopes", "scale", "their deviation")
    for family, effects, size in product(given.families, given.effects, given.sizes):
        rng, name = np.random.default_rng([given.seed, size]), f"{family}, {effects}, of {size}"
        case = rng, family, FORMULAS[effects], size
        try:
            errors, *rest = np.transpose([figures(*case, f, given.replicates) for f in FAULTS])
        except l2.InputError:
            row(name, "refused", *[""] * 8)
            continue
        covered, *ranges = rest
        ranges = ["" if np.isnan(r[0]) else f"{r.min():.2f}–{r.max():.2f}" for r in ranges]
        row(name, *(f"{each:.2f}" for each in errors), f"{covered.mean():.1%}", *ranges)


if __name__ == "__main__":
    main()
