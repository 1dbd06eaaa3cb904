"""Time one contender on saved arrays, in a process of its own so that its first call is cold."""

import json
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import contenders, data

_REPEAT_SECONDS = 2.5
_TOO_SLOW_TO_REPEAT = 40.0
_R = """
suppressMessages(library(robustbase))
{load}
set.seed(0); before <- sum(gc(reset = TRUE)[, 2])
seconds <- system.time(estimate <- suppressWarnings({code}))[[3]]
cat(seconds, sum(gc()[, 6]) - before, estimate)
"""


def in_new_process(function, *arguments):
    """The result of one of this module's functions, and what it printed first."""
    command = [sys.executable, "-m", __spec__.name, function.__name__, json.dumps(arguments)]
    *notes, last = subprocess.check_output(command, text=True).splitlines()
    result = json.loads(last)
    return result and {**result, "note": "".join(notes[-1:])}


def save(folder, name, *arguments):
    arrays, truth = getattr(data, name)(*arguments)
    for path in Path(folder).iterdir():
        path.unlink()
    for name, array in arrays.items():
        np.save(Path(folder, name), array)
    return {"truth": truth.tolist()}


def measure(folder, name):
    """Cold and warm seconds, the memory added to that of the data, and the estimate."""
    arrays = {path.stem: np.load(path) for path in Path(folder).glob("*.npy")}
    contender = getattr(contenders, name)
    if isinstance(contender, str):
        return _in_r(folder, contender, arrays) if shutil.which("Rscript") else None
    before, times = _peak_megabytes(), []
    while not times or (
        times[-1] < _TOO_SLOW_TO_REPEAT and sum(times[1:]) < _REPEAT_SECONDS and len(times) < 200
    ):
        start = time.perf_counter()
        estimate = contender(**arrays)
        times.append(time.perf_counter() - start)
    warm = float(np.median(times[1:] or times))
    memory = _peak_megabytes() - before
    return {"cold": times[0], "warm": warm, "memory": memory, "estimate": estimate.tolist()}


def _peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def _in_r(folder, code, arrays):
    load = []
    for name, array in arrays.items():
        array.T.tofile(path := Path(folder, f"{name}.bin"))
        shape = ", ".join(map(str, array.shape))
        load.append(f"{name} <- drop(array(readBin('{path}', 'double', {array.size}), c({shape})))")
    script = _R.format(load="\n".join(load), code=code)
    output = subprocess.check_output(["Rscript", "-"], input=script, text=True)
    seconds, memory, *estimate = map(float, output.split())
    return {"cold": seconds, "warm": seconds, "memory": memory, "estimate": estimate}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
