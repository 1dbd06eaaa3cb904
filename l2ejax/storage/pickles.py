"""Open a pickle or joblib file, of this version or of release 0.1.0."""

import io
import pickle
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from l2ejax.errors import InputError
from l2ejax.storage import released
from l2ejax.storage.stand_ins import STAND_INS, LaterReleaseError, replaced

_RELEASED = b"l2ejax.data."
"""A folder that releases 0.1.0 and 0.2.0 name in the pickle of every fit, and no later one has."""
_BARE = b"\x80", b"ccopy_reg"
"""How a pickle begins, from protocol 2 and before it."""


def is_pickle(path: Path) -> bool:
    with path.open("rb") as file, suppress(Exception):  # each method has its own error for damage
        return _decompressed(file, 16).startswith(_BARE)
    return False


def _decompressed(file: IO[bytes], size: int = -1) -> bytes:
    """So many bytes of a file, which is bare or as joblib compresses it."""
    start = file.read(16)
    file.seek(0)
    if not start.startswith((*_BARE, b"PK")):  # a saved fit is a zip archive, and needs no joblib
        from joblib.compressor import _COMPRESSORS

        for method in _COMPRESSORS.values():
            if start.startswith(method.prefix):
                return method.decompressor_file(file).read(size)
    return file.read(size)


def unpickled(path: Path) -> Any:
    """The fit in the file, or whatever holds its fits. This runs any code in the file."""
    data, packages = path.read_bytes(), set()
    try:
        data = _decompressed(io.BytesIO(data))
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
