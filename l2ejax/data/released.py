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

from l2ejax.data.names import _ALIAS, unaliased
from l2ejax.errors import InputError

_MOVED: dict[str, str] = {}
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
                return super().find_class(*_MOVED.get(old, old).split(":"))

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
