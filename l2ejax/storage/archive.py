"""The file: a zip archive of one JSON document and the NumPy arrays to which it refers."""

import io
import json
import math
import os
import secrets
import zipfile
from collections.abc import Callable
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

DOCUMENT = "fit.json"

_TAGGED: dict[str, tuple[Any, Callable[[Any], list[Any]], Callable[..., Any]]] = {
    # Each tag has a type, a way to take a value apart, and a way to put it together again.
    "float": (float, lambda x: [str(x)], float),
    "tuple": (tuple, list, lambda *parts: parts),
    "set": (set | frozenset, list, lambda *parts: set(parts)),
    "mapping": (dict, lambda x: list(map(list, x.items())), lambda *pairs: dict(pairs)),
    "bytes": (bytes, lambda x: [x.hex()], bytes.fromhex),
    "decimal": (Decimal, lambda x: [str(x)], Decimal),
    "timestamp": (
        pd.Timestamp,
        lambda x: [x.isoformat(), getattr(x.tz, "key", getattr(x.tz, "zone", None))],  # or pytz
        lambda text, zone: pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text),
    ),
    "date": (date, lambda x: [x.isoformat()], date.fromisoformat),
    "time": (time, lambda x: [x.isoformat()], time.fromisoformat),
    "duration": (timedelta, lambda x: [pd.Timedelta(x).isoformat()], pd.Timedelta),
    "period": (pd.Period, lambda x: [x.start_time.isoformat(), x.freqstr], pd.Period),
    "interval": (pd.Interval, lambda x: [x.left, x.right, x.closed], pd.Interval),
    "series": (pd.Series, lambda x: [x.tolist(), x.index.tolist()], pd.Series),
    "objects": (np.ndarray, lambda x: [x.tolist()], lambda x: np.array(x, object)),
}


class UnstorableError(TypeError):
    """A value that is not plain data."""


def write(path: Path, document: dict[str, Any]) -> None:
    """Write beside `path` and then rename, so that no reader sees half a file."""
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps(encoded(document, arrays), indent=1, allow_nan=False)
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {str(path.parent)!r} to save the fit in.")
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
                archive.writestr(DOCUMENT, text)
                for name, array in arrays.items():
                    with archive.open(name, "w") as member:
                        np.save(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path, *, bare: bool = False) -> Any:
    """The document with its arrays; or the `bare` JSON, in which no tag need be known."""
    with zipfile.ZipFile(path) as archive:

        def decoded(entry: dict[str, Any]) -> Any:
            if "$" not in entry:
                return entry
            tag, *parts = entry["$"]
            if tag == "array":  # reading a member whole checks its CRC
                return np.load(io.BytesIO(archive.read(*parts)), allow_pickle=False)
            return _TAGGED[tag][2](*parts)

        return json.loads(archive.read(DOCUMENT), object_hook=None if bare else decoded)


def encoded(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """`value` as JSON, with `{"$": [tag, *parts]}` for what JSON lacks. It adds to `arrays`."""
    if isinstance(value, np.datetime64) or (hasattr(value, "tzinfo") and isinstance(value, date)):
        value = pd.Timestamp(value)
    elif isinstance(value, np.timedelta64):
        value = pd.Timedelta(value)
    elif isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, jax.Array):
        value = np.asarray(value)

    if isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list | range | pd.Index):
        return [encoded(part, arrays) for part in value]
    if isinstance(value, dict) and all(isinstance(key, str) and key != "$" for key in value):
        return {key: encoded(part, arrays) for key, part in value.items()}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        arrays[name := f"{len(arrays)}.npy"] = value
        return {"$": ["array", name]}
    for tag, (kind, parts, _) in _TAGGED.items():
        if isinstance(value, kind):
            return {"$": [tag, *encoded(parts(value), arrays)]}
    raise UnstorableError(
        f"The fit holds {value!r:.60}, a {type(value).__name__}, which is not plain data. "
        "Use numbers, text or dates for levels, and compute other terms as columns."
    )
