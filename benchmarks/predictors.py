"""Predictors for a second parameter, and smooth terms beside mgcv.

python -m benchmarks.predictors [--replicates 200] [parameters smooths]

The smooths need `Rscript` with mgcv.
"""

import argparse
import subprocess
import tempfile

import numpy as np
import pandas as pd
from scipy.special import expit

import l2ejax as l2
from benchmarks.tables import header, row

ROWS = 500
MODELS = {
    "Normal, `scale`": (l2.Normal(), "scale", [0, 1], lambda r, eta, z: r.normal(eta, np.exp(z))),
    "Gamma, `shape`": (
        l2.Gamma(),
        "shape",
        [1.5, 0.5],
        lambda r, eta, z: r.gamma(np.exp(z), np.exp(eta - z)),
    ),
    "Zero-inflated Poisson, `zero_prob`": (
        l2.ZeroInflated(l2.Poisson()),
        "zero_prob",
        [-1, 1],
        lambda r, eta, z: r.poisson(np.exp(eta)) * (r.random(z.shape) > expit(z)),
    ),
}
CURVES = {
    "a line": lambda x: 2 * x,
    "a wave": lambda x: np.sin(2 * np.pi * x),
    "three waves": lambda x: np.sin(6 * np.pi * x),
    "a peak": lambda x: 2 * np.exp(-0.5 * ((x - 0.4) / 0.06) ** 2),
    "a step": lambda x: 2 * expit(25 * (x - 0.5)),
}
GAM = """d <- read.csv("{}"); suppressMessages(library(mgcv))
for (own in split(d, d$sample)) for (rows in list(own, own[own$good == 1, ]))
  cat(mean((predict(gam(y ~ s(x), {}, rows, method = "REML"), own) - own$eta)^2), "")"""


def parameters(name, replicates):
    """The worst parameter's efficiency and cost of gross errors, and the range of the coverages."""
    (family, driven, line, draw), rng = MODELS[name], np.random.default_rng(0)
    x, truth = rng.normal(size=(replicates, ROWS, 2)), np.array([1.5, 0.5, *line])
    eta, other = 1.5 + 0.5 * x[..., 0], line[0] + line[1] * x[..., 1]
    y, good = draw(rng, eta, other), np.s_[:, ROWS // 10 :]
    linked = l2.Regression(family).linked_name
    model = l2.Regression(family, columns={linked: [0], driven: [1]})
    dirty = y + 10 * np.exp(other) if driven == "scale" else np.round(y + 30 * np.exp(eta))
    dirty[good] = y[good]

    def fitted(y, x, **options):
        table = l2.fit_many(model, y, x, **options).to_frame()
        estimate, low, high = (
            table[k].to_numpy().reshape(-1, 4) for k in ("estimate", "low", "high")
        )
        return np.mean((estimate - truth) ** 2, 0), np.mean((low < truth) & (truth < high), 0)

    (error, covered), likelihood = fitted(y, x), {"criterion": l2.MLE()}
    efficiency = fitted(y, x, **likelihood)[0] / error
    cost = fitted(dirty, x)[0] / fitted(y[good], x[good], **likelihood)[0]
    return (
        f"{efficiency.min():.0%}",
        f"{covered.min():.1%}–{covered.max():.1%}",
        f"{cost.max():.2f}",
    )


def smooths(curve, counts, replicates):
    """The curve's root mean square error over gam's: clean, and with a tenth of gross errors."""
    rng, frames, ours = np.random.default_rng(0), [], []
    for number in range(replicates):
        x, good = rng.uniform(size=300), rng.random(300) > 0.1
        eta = 1 + curve(x)
        y = rng.poisson(np.exp(eta)) if counts else eta + rng.normal(0, 0.4, 300)
        frames.append(
            pd.DataFrame({"x": x, "y": y, "eta": eta, "good": 1 * good, "sample": number})
        )
        for own in y, y + ~good * (150 if counts else 4):
            family = l2.Poisson() if counts else None
            mean = l2.fit_formula("y ~ s(x)", {"x": x, "y": own}, family=family).predict()
            ours.append(np.mean(((np.log(mean) if counts else mean) - eta) ** 2))
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        pd.concat(frames).to_csv(file.name)
        command = ["Rscript", "-e", GAM.format(file.name, "poisson" if counts else "gaussian")]
        theirs = subprocess.run(command, capture_output=True, check=True).stdout.split()
    own, peer = (np.array(each, float).reshape(-1, 2).mean(0) for each in (ours, theirs))
    return np.sqrt(own / peer)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["parameters", "smooths"])
    parser.add_argument("--replicates", type=int, default=200)
    parts, replicates = vars(parser.parse_args()).values()
    if "parameters" in parts:
        header("", "efficiency", "coverage", "with gross errors")
        for name in MODELS:
            row(name, *parameters(name, replicates))
    if "smooths" in parts:
        header("normal / Poisson", "clean", "with gross errors")
        for name, curve in CURVES.items():
            both = np.transpose([smooths(curve, counts, replicates // 8) for counts in (0, 1)])
            row(name, *("{:.2f} / {:.2f}".format(*each) for each in both))


if __name__ == "__main__":
    main()
