"""Open the pickle and joblib files of fits that release 0.1.0 wrote.

A pickle names the classes that it holds, so this is the one place that knows their old names.
"""

import bz2
import gzip
import io
import lzma
import pickle
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from l2ejax.errors import InputError
from l2ejax.formulas.names import _ALIAS, unaliased

_MOVED: dict[str, str] = {"l2ejax.data.source:Labels": "l2ejax.inputs.labels:Labels"}
_MODULES = {
    "l2ejax.data.arrays": "l2ejax.inputs.arrays",
    "l2ejax.data.censored": "l2ejax.inputs.censored",
    "l2ejax.data.collinearity": "l2ejax.inputs.collinearity",
    "l2ejax.data.frames": "l2ejax.inputs.frames",
    "l2ejax.data.rows": "l2ejax.inputs.rows",
    "l2ejax.data.scan": "l2ejax.inputs.scan",
    "l2ejax.data.tables": "l2ejax.inputs.tables",
    "l2ejax.data.cells": "l2ejax.formulas.cells",
    "l2ejax.data.design": "l2ejax.formulas.design",
    "l2ejax.data.expressions": "l2ejax.formulas.expressions",
    "l2ejax.data.levels": "l2ejax.formulas.levels",
    "l2ejax.data.matrix": "l2ejax.formulas.matrix",
    "l2ejax.data.names": "l2ejax.formulas.names",
    "l2ejax.data.scope": "l2ejax.formulas.scope",
    "l2ejax.data.terms": "l2ejax.formulas.terms",
    "l2ejax.data.variables": "l2ejax.formulas.variables",
    "l2ejax.data.batch": "l2ejax.sources.batch",
    "l2ejax.data.chunks": "l2ejax.sources.chunks",
    "l2ejax.data.cores": "l2ejax.sources.cores",
    "l2ejax.data.devices": "l2ejax.sources.devices",
    "l2ejax.data.memory": "l2ejax.sources.memory",
    "l2ejax.data.opening": "l2ejax.sources.opening",
    "l2ejax.data.paged": "l2ejax.sources.paged",
    "l2ejax.data.pages": "l2ejax.sources.pages",
    "l2ejax.data.parquet": "l2ejax.sources.parquet",
    "l2ejax.data.processes": "l2ejax.sources.processes",
    "l2ejax.data.rare": "l2ejax.sources.rare",
    "l2ejax.data.reader": "l2ejax.sources.reader",
    "l2ejax.data.sampling": "l2ejax.sources.sampling",
    "l2ejax.data.shards": "l2ejax.sources.shards",
    "l2ejax.data.source": "l2ejax.sources.source",
    "l2ejax.data.stream": "l2ejax.sources.stream",
    "l2ejax.models.components": "l2ejax.models.composite.components",
    "l2ejax.models.mixture": "l2ejax.models.composite.mixture",
    "l2ejax.models.mixture_expansion": "l2ejax.models.composite.mixture_expansion",
    "l2ejax.models.mixture_integral": "l2ejax.models.composite.mixture_integral",
    "l2ejax.models.mixture_start": "l2ejax.models.composite.mixture_start",
    "l2ejax.models.modified": "l2ejax.models.composite.modified",
    "l2ejax.models.partial": "l2ejax.models.composite.partial",
    "l2ejax.models.regression": "l2ejax.models.composite.regression",
    "l2ejax.models.regression_start": "l2ejax.models.composite.regression_start",
    "l2ejax.models.truncated": "l2ejax.models.composite.truncated",
    "l2ejax.models.wrapper": "l2ejax.models.composite.wrapper",
    "l2ejax.models.zero_inflated": "l2ejax.models.composite.zero_inflated",
    "l2ejax.models.declaration": "l2ejax.models.declared.declaration",
    "l2ejax.models.density": "l2ejax.models.declared.density",
    "l2ejax.models.derivatives": "l2ejax.models.declared.derivatives",
    "l2ejax.models.from_numpyro": "l2ejax.models.declared.from_numpyro",
    "l2ejax.models.numpyro_refusals": "l2ejax.models.declared.numpyro_refusals",
    "l2ejax.models.residual": "l2ejax.models.declared.residual",
    "l2ejax.models.rewriting": "l2ejax.models.declared.rewriting",
    "l2ejax.search.checks": "l2ejax.search.guards.checks",
    "l2ejax.search.diagnosis": "l2ejax.search.guards.diagnosis",
    "l2ejax.search.edges": "l2ejax.search.guards.edges",
    "l2ejax.search.evidence": "l2ejax.search.guards.evidence",
    "l2ejax.search.exact": "l2ejax.search.guards.exact",
    "l2ejax.search.factors": "l2ejax.search.guards.factors",
    "l2ejax.search.kinks": "l2ejax.search.guards.kinks",
    "l2ejax.search.levels": "l2ejax.search.guards.levels",
    "l2ejax.search.limits": "l2ejax.search.guards.limits",
    "l2ejax.search.spikes": "l2ejax.search.guards.spikes",
    "l2ejax.search.spurious": "l2ejax.search.guards.spurious",
    "l2ejax.data.inputs": "l2ejax.inputs.checks",
    "l2ejax.data.released": "l2ejax.formulas.released",
}
"""From each released "module:name" that is no longer there to its present one."""

_OPENINGS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x80": bytes,
    b"ccopy_reg": bytes,  # protocols 0 and 1
    **dict.fromkeys([b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"], zlib.decompress),
    b"\x1f\x8b": gzip.decompress,
    b"BZh": bz2.decompress,
    b"\xfd7zXZ": lzma.decompress,
    b"\x5d\x00": lzma.decompress,
}
"""How a pickle begins, bare or as joblib compresses it."""


def as_released(code: str) -> str:
    """A formula's `code` with the identifiers under which the release keeps its state."""
    return _ALIAS.sub(lambda found: re.sub(r"^(?=\d)|\W", "_", unaliased(found[0])), code)


def is_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(16).startswith(tuple(_OPENINGS))


def unpickled(path: Path) -> Any:
    """The fit in the file, or whatever holds its fits. This runs any code in the file."""
    data, modules = path.read_bytes(), set()
    try:
        data = next(opened(data) for start, opened in _OPENINGS.items() if data.startswith(start))
        base: Any = pickle.Unpickler
        arguments: tuple[Any, ...] = (io.BytesIO(data),)
        if b"joblib.numpy_pickle" in data:
            from joblib.numpy_pickle import NumpyUnpickler

            base, arguments = NumpyUnpickler, (str(path), *arguments, None)

        class Renaming(base):
            def find_class(self, module: str, name: str) -> Any:
                modules.add(module.partition(".")[0])
                old = f"{module}:{name}"
                return super().find_class(
                    *_MOVED.get(old, f"{_MODULES.get(module, module)}:{name}").split(":")
                )

        found = Renaming(*arguments).load()
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{str(path)!r} needs code that is not here: {error}. Install it, or define it as it "
            "was when the fit was pickled."
        ) from error
    except Exception as error:  # damage to a pickle can raise anything
        raise InputError(f"{str(path)!r} is damaged ({type(error).__name__}: {error}).") from error
    if "l2ejax" not in modules:
        raise InputError(f"{str(path)!r} holds a {type(found).__name__}, and no fit.")
    return found
