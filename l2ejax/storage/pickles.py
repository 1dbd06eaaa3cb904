"""Open a pickle or joblib file, of this version or of release 0.1.0."""

import bz2
import gzip
import io
import lzma
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from l2ejax.errors import InputError
from l2ejax.storage import released
from l2ejax.storage.stand_ins import STAND_INS, LaterReleaseError, replaced

_RELEASED = b"l2ejax.data."
"""A folder that releases 0.1.0 and 0.2.0 name in the pickle of every fit, and no later one has."""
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


def is_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(16).startswith(tuple(_OPENINGS))


def unpickled(path: Path) -> Any:
    """The fit in the file, or whatever holds its fits. This runs any code in the file."""
    data, packages = path.read_bytes(), set()
    try:
        data = next(opened(data) for start, opened in _OPENINGS.items() if data.startswith(start))
        base: Any = pickle.Unpickler
        arguments: tuple[Any, ...] = (io.BytesIO(data),)
        if b"joblib.numpy_pickle" in data:
            from joblib.numpy_pickle import NumpyUnpickler

            base, arguments = NumpyUnpickler, (str(path), *arguments, None)

        class Finding(base):
            def find_class(self, module: str, name: str) -> Any:
                package, _, within = module.partition(".")
                packages.add(package)
                if package != "l2ejax":
                    return super().find_class(module, name)
                record = f"{within}:{name}"
                return (is_released and STAND_INS.get(record)) or released.live(record)

        is_released = _RELEASED in data
        found = Finding(*arguments).load()
        found = replaced(found, released.builder) if is_released else found
    except LaterReleaseError:
        raise InputError(
            f"{str(path)!r} is a pickle from l2ejax 0.2.0, and only that release opens it. Load it "
            "there and `save` the fit, in a format that every later version reads."
        ) from None
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{str(path)!r} needs code that is not here: {error}. Install it, or define it as it "
            "was when the fit was pickled."
        ) from error
    except Exception as error:  # damage to a pickle can raise anything
        raise InputError(f"{str(path)!r} is damaged ({type(error).__name__}: {error}).") from error
    if "l2ejax" not in packages:
        raise InputError(f"{str(path)!r} holds a {type(found).__name__}, and no fit.")
    return found
