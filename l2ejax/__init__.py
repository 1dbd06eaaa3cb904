"""Robust parametric fitting in JAX. Each name in __init__.pyi loads its module on first use."""

import ast
from importlib import import_module
from importlib.resources import files
from typing import Any

from l2ejax.execution import forks as _forks  # noqa: F401  (it must see every fork from now on)

__version__ = "0.2.0"

_EXPORTS = {
    alias.name: str(node.module)
    for node in ast.parse(files(__name__).joinpath("__init__.pyi").read_bytes()).body
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
}
__all__ = [name for name, module in _EXPORTS.items() if module != __name__]


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'l2ejax' has no attribute {name!r}")
    if _EXPORTS[name] == __name__:
        return import_module(f"{__name__}.{name}")
    return getattr(import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return list(_EXPORTS)
