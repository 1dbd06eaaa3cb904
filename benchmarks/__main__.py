"""Time l2ejax against its peers, and check every answer against the truth.

python -m benchmarks [workload ...] [--plot FILE]
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version

import numpy as np

from benchmarks.measure import in_new_process, measure, save
from benchmarks.tables import header, row
from benchmarks.workloads import WORKLOADS

_STARS = "stars = l2.datasets.load('stars'); y, x = stars['log_light'], stars['log_Te']\n"
FIRST_FITS = {
    "the stars' summary": (2.2, _STARS + "fit = l2.fit(l2.Regression(l2.Normal()), y, x)"),
    "that of a `Density`": (
        4,
        _STARS
        + """
import jax.numpy as jnp
from numpyro.distributions import constraints
def log_density(p, y):
    return -((y - p["loc"]) / p["scale"]) ** 2 / 2 - jnp.log(p["scale"] * (2 * jnp.pi) ** 0.5)
fit = l2.fit(l2.Density(log_density, {"loc": constraints.real, "scale": constraints.positive}), y)
""",
    ),
    "that of a negative binomial regression": (
        4,
        """
rng = np.random.default_rng(0)
X = rng.standard_normal((200, 2))
y = rng.negative_binomial(3, 3 / (3 + np.exp(1 + X @ [0.5, -0.3])))
fit = l2.fit(l2.Regression(l2.NegativeBinomial()), y, X)
""",
    ),
    "that of a mixture on iris": (
        4,
        """
from sklearn.datasets import load_iris
fit = l2.fit(l2.Mixture(l2.MultivariateNormal(), 3), load_iris().data)
""",
    ),
}
"""Each has its target, and the code that makes `fit`."""
FIRST_ADDITION = "import jax; jax.jit(lambda a: a + 1)(1.0).block_until_ready()"


def seconds(value):
    return f"{value:.3g} s" if value >= 1 else f"{1e3 * value:.3g} ms"


def run(workload, folder):
    """Print the workload's rows, and return our time over the first peer's."""
    truth = np.array(in_new_process(save, folder, *workload.data)["truth"])
    ours, ratios = in_new_process(measure, folder, workload.ours), []

    def cells(result):
        error = np.abs(result["estimate"] - truth).max()
        times = map(seconds, (result["warm"], result["cold"]))
        return *times, f"{result['memory']:.0f} MB", f"{error:.2g}" if error >= 0 else ""

    row(
        f"**{workload.title}**", ", ".join(filter(None, ["l2ejax", ours["note"]])), *cells(ours), ""
    )
    for label, name in workload.peers.items():
        if (peer := in_new_process(measure, folder, name)) is None:
            row("", label, "not installed", "", "", "", "")
            ratios.append(None)
            continue
        target = f" (target {workload.target:.2g})" if workload.target and not ratios else ""
        ratios.append(ours["warm"] / peer["warm"])
        row("", label, *cells(peer), f"{ratios[-1]:.3g}{target}")
    return ratios[0] if ratios else None


def new_process():
    def wall(program):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", program], check=True)
        return time.perf_counter() - start

    for title, (target, code) in FIRST_FITS.items():
        program = (
            f"import numpy as np, l2ejax as l2\n{code}\nassert fit.converged and fit.summary()"
        )
        ours, peer = np.median([[wall(program), wall(FIRST_ADDITION)] for _ in range(3)], axis=0)
        row(f"**New process, to {title}**", "l2ejax", "", seconds(ours), "", "", "")
        row(
            "",
            "JAX, one addition",
            "",
            seconds(peer),
            "",
            "",
            f"{ours / peer:.3g} (target {target})",
        )


def plot(ratios, path):
    import matplotlib.pyplot as plt

    labels = [f"{w.title} ÷ {next(iter(w.peers))}".replace("`", "") for w, _ in ratios]
    values = np.array([ratio for _, ratio in ratios])
    _, ax = plt.subplots(figsize=(8.5, 0.3 * len(values) + 1), layout="constrained")
    ax.barh(labels, values - 1, left=1, color=np.where(values < 1, "C0", "C1"))
    ax.plot([w.target or np.nan for w, _ in ratios], labels, "k|", ms=12, label="target")
    ax.set(xscale="log", xlabel="warm time of l2ejax ÷ the peer's")
    ax.invert_yaxis()
    ax.legend()
    plt.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(WORKLOADS)}, new-process")
    parser.add_argument("--plot", help="where to save a picture of the ratios")
    options = parser.parse_args()
    names = options.names or [*WORKLOADS, "new-process"]

    device = "import jax; print(*(d.device_kind for d in jax.devices()))"
    print(platform.platform(), f"{os.cpu_count()} cores; JAX devices:", end=" ", flush=True)
    subprocess.run([sys.executable, "-c", device], check=True)
    packages = "jax", "numpy", "scipy", "statsmodels", "scikit-learn"
    print(f"Python {platform.python_version()},", ", ".join(f"{p} {version(p)}" for p in packages))
    header("workload", "contender", "warm", "cold", "added memory", "error", "l2ejax ÷ peer")
    with tempfile.TemporaryDirectory() as folder:
        chosen = [WORKLOADS[name] for name in names if name != "new-process"]
        ratios = [(workload, ratio) for workload in chosen if (ratio := run(workload, folder))]
    if "new-process" in names:
        new_process()
    if options.plot:
        plot(ratios, options.plot)


if __name__ == "__main__":
    main()
