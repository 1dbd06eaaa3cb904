"""Small public data sets from the robust statistics literature. SOURCES.md gives the credits."""

from importlib import resources

import numpy as np

from l2ejax.errors import InputError

__all__ = ["NAMES", "load"]

NAMES = (
    "carrots",
    "coleman",
    "engel",
    "faithful",
    "grunfeld",
    "hbk",
    "lung",
    "motorcycle",
    "mustard",
    "newcomb",
    "salinity",
    "sleep",
    "stackloss",
    "stars",
    "urine",
)


def load(name: str) -> dict[str, np.ndarray]:
    """Return the columns of the data set `name`, one of `NAMES`, as float arrays.

    Examples:
        >>> stars = l2.datasets.load("stars")
        >>> list(stars), len(stars["log_Te"])
        (['log_Te', 'log_light'], 47)
    """
    if name not in NAMES:
        raise InputError(f"There is no data set {name!r}. Choose from: {', '.join(NAMES)}.")
    header, *lines = resources.files(__name__).joinpath(f"{name}.csv").read_text().splitlines()
    columns = np.loadtxt(lines, delimiter=",", ndmin=2).T.copy()
    return dict(zip(header.split(","), columns, strict=True))
