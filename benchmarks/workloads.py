"""What is timed, against whom, and the target."""

from typing import NamedTuple


class Workload(NamedTuple):
    title: str
    data: tuple
    """The name of a function in `data`, and its arguments."""
    ours: str
    peers: dict[str, str]
    """Label → adapter in `contenders`. The target is against the first."""
    target: float | None = None
    """The most that our time may be, as a multiple of the first peer's."""


LSTSQ = {"NumPy lstsq": "lstsq"}
MAIN = ("regression", 10**6, 20)

WORKLOADS = {
    "regression": Workload(
        "Regression, 1e6 × 20",
        MAIN,
        "regression",
        {**LSTSQ, "one read of X": "read", "scikit-learn Huber": "huber", "statsmodels RLM": "rlm"},
        0.4,
    ),
    "wide": Workload("Regression, 1e5 × 50", ("regression", 10**5, 50), "regression", LSTSQ, 1.2),
    "long": Workload("Regression, 1e7 × 5", ("regression", 10**7, 5), "regression", LSTSQ, 1.5),
    "large": Workload("Regression, 1e7 × 20", ("regression", 10**7, 20), "regression", LSTSQ),
    "small": Workload(
        "Regression, 1e4 × 10",
        ("regression", 10**4, 10),
        "regression",
        {"R lmrob": "lmrob", **LSTSQ},
        0.15,
    ),
    "factor": Workload(
        "A factor of 300 levels, 1e5 rows",
        ("factor", 10**5, 300),
        "regression",
        {"NumPy lstsq": "lstsq_with_constant"},
        1,
    ),
    "density": Workload(
        "Regression as a `Density`, 1e6 × 20", MAIN, "own_density", {"built-in": "regression"}, 4
    ),
    "integral": Workload(
        "Automatic integral, n = 1e6",
        ("normal", 10**6),
        "automatic_integral",
        {"closed form": "own_density"},
        1.5,
    ),
    "normal": Workload(
        "Normal, n = 1e7", ("normal", 10**7), "normal", {"median and MAD": "median_and_mad"}, 1
    ),
    "multivariate": Workload(
        "Multivariate normal, 1e6 × 10",
        ("multivariate", 10**6, 10),
        "multivariate",
        {"R covMcd": "cov_mcd"},
        1 / 3,
    ),
    "multivariate-wide": Workload(
        "Multivariate normal, 20,000 × 50",
        ("multivariate", 20_000, 50),
        "multivariate",
        {"R covMcd": "cov_mcd"},
        1,
    ),
    "mixture-many": Workload(
        "Mixture of 20 normals, n = 20,000",
        ("separated", 20_000, 20),
        "many_components",
        {"GaussianMixture(n_init=10)": "gaussian_mixtures"},
        1,
    ),
    "mixture": Workload(
        "Mixture of three normals, n = 1e6",
        ("mixture", 10**6),
        "mixture",
        {"scikit-learn GaussianMixture": "gaussian_mixture"},
        1 / 2,
    ),
    "poisson": Workload(
        "Poisson regression, 1e6 × 10",
        ("poisson", 10**6, 10),
        "poisson",
        {"statsmodels GLM": "glm"},
        1,
    ),
    "stars": Workload("The 47 stars", ("stars",), "regression", {"statsmodels RLM": "rlm"}, 1.5),
    "lts": Workload("LTS, 1e6 × 20", MAIN, "lts", LSTSQ, 10),
    "lts-small": Workload(
        "LTS, 1e4 × 10", ("regression", 10**4, 10), "lts", {"R ltsReg": "lts_reg"}, 0.5
    ),
    "mcd": Workload(
        "MCD, 1e6 × 10", ("multivariate", 10**6, 10), "mcd", {"R covMcd": "cov_mcd"}, 1 / 3
    ),
    "mcd-small": Workload(
        "MCD, 1e5 × 10",
        ("multivariate", 10**5, 10),
        "mcd",
        {"scikit-learn MinCovDet": "min_cov_det"},
        1 / 20,
    ),
    "batch": Workload(
        "10,000 L2E normals of 100 rows",
        ("samples", 10**4, 100),
        "many_normals",
        {"SciPy loop": "scipy_loop"},
        0.02,
    ),
    "batch-once": Workload(
        "The same, with one start",
        ("samples", 10**4, 100),
        "many_normals_once",
        {"SciPy loop": "scipy_loop"},
        1 / 50,
    ),
    "batch-regression": Workload(
        "10,000 regressions, 100 × 5",
        ("regressions", 10**4, 100, 4),
        "many_regressions",
        {"statsmodels RLM loop": "rlm_loop", "R lmrob loop": "lmrob_loop"},
        0.2,
    ),
    "batch-smaller": Workload(
        "3,000 of them",
        ("regressions", 3000, 100, 4),
        "many_regressions",
        {"statsmodels RLM loop": "rlm_loop"},
        0.2,
    ),
    "stream": Workload("Streamed regression, 1e8 × 10", ("regression", 10**6, 10), "streamed", {}),
}
