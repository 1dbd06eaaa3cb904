"""Fit each textbook density by default: clean and with 10% outliers, in two sets of units.

python -m benchmarks.densities [--seed N] [--mle] [name or kind ...]
"""

import argparse
import time
import zlib

import jax
import numpy as np

import l2ejax as l2
from benchmarks.tables import header, row
from benchmarks.textbook import ANGLE, CATALOGUE

ROWS, BAD = 500, 50
MOST_ERRORS = 4


def _far(rng, y, x, entry, truth):
    """Several times the range of a large clean sample beyond its largest value."""
    large = _drawn(rng, entry, 5000, truth)[0]
    far = large.max(0) + np.ptp(large, axis=0) * rng.uniform(3, 6, y[:BAD].shape)
    return far.round() if entry.model.discrete else far, x


def _rare(rng, y, x, entry, truth):
    """Inside the support, at the end or on the side that is furthest from the rows."""
    if entry.model.circular:
        return _opposite(rng, np.full_like(y, np.angle(np.exp(1j * y).sum())), x, entry, truth)
    top = entry.model.bounds({})[1] * rng.uniform(0.9, 0.999, BAD)
    return top.round() if entry.model.discrete else top, x


def _opposite(rng, y, x, entry, truth):
    return y[:BAD] + np.pi + rng.uniform(-0.3, 0.3, BAD), x


def _discordant(rng, y, x, entry, truth):
    return abs([0, 1] - rng.uniform(0, 0.05, (BAD, 2))), x


def _leverage(rng, y, x, entry, truth):
    """The lowest class, at an x where the highest is all but certain."""
    return np.zeros(BAD), np.vstack([x.std() * rng.uniform(8, 12, (BAD, 1)), x[BAD:]])


OUTLIERS = {f.__name__[1:]: f for f in (_far, _rare, _opposite, _discordant, _leverage)}


def _drawn(rng, entry, rows, truth):
    drawn = entry.draw(rng, rows, **truth)
    y, x = drawn if isinstance(drawn, tuple) else (drawn, None)
    return y.astype(float), x


def data(name, units, spoilt, seed=0):
    """y, X and the true parameters of one case."""
    entry = CATALOGUE[name]
    rng = np.random.default_rng([zlib.crc32(name.encode()), units, spoilt, seed])
    truth = entry.truths[units]
    y, x = _drawn(rng, entry, ROWS, truth)
    if spoilt:
        y[:BAD], x = OUTLIERS[entry.outliers](rng, y, x, entry, truth)
    return y, x, {name: np.array(truth[name]) for name in entry.model.parameters}


def distance(fit, truth):
    """The largest distance of an estimate from the truth, in its own standard errors."""
    gaps = {name: fit.params[name] - value for name, value in truth.items()}
    for name, parameter in fit.model.parameters.items():
        if parameter.constraint is ANGLE:
            gaps[name] = np.angle(np.exp(1j * gaps[name]))
    return np.max([np.max(abs(gap) / fit.stderr[name]) for name, gap in gaps.items()])


def outcome(name, units, spoilt, seed, criterion):
    """The distance, the status, and what to show if the fit is wrong."""
    y, x, truth = data(name, units, spoilt, seed)
    try:
        fit = l2.fit(CATALOGUE[name].model, y, x, criterion=criterion)
    except (l2.FitError, ValueError) as refusal:
        return np.inf, "refused", refusal
    return distance(fit, truth), fit.status, fit.params


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries or kinds; by default all")
    parser.add_argument("--seed", type=int, default=0, help="of the data")
    parser.add_argument("--mle", action="store_true", help="fit the clean cases by likelihood")
    options = parser.parse_args()
    known = {*CATALOGUE, *(entry.kind for entry in CATALOGUE.values())}
    if unknown := set(options.names) - known:
        parser.error(f"there is no {min(unknown)}. Choose among {', '.join(sorted(known))}.")
    cases = [(units, spoilt) for units in (0, 1) for spoilt in range(2 - options.mle)]
    criterion, results = l2.MLE() if options.mle else None, []
    titles = [f"units {units + 1}, {['clean', 'outliers'][spoilt]}" for units, spoilt in cases]
    header("density", *titles, "CPU seconds")
    for name, entry in CATALOGUE.items():
        if options.names and not {name, entry.kind} & set(options.names):
            continue
        began = time.process_time()
        found = [outcome(name, *case, options.seed, criterion) for case in cases]
        cells = [
            f"{gap:.1f}" if gap <= MOST_ERRORS else f"**{gap:.1f}**, {status}: {detail}"
            for gap, status, detail in found
        ]
        row(name, *cells, f"{time.process_time() - began:.0f}")
        results += found
        jax.clear_caches()
    wrong = [status for gap, status, _ in results if not gap <= MOST_ERRORS]
    print(
        f"\n{len(results) - len(wrong)} of {len(results)} fits are within {MOST_ERRORS} standard "
        f"errors. Of the rest, {wrong.count('converged')} say that they converged."
    )


if __name__ == "__main__":
    main()
