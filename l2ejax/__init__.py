"""Robust parametric fitting in JAX. Each name in __init__.pyi loads its module on first use."""

import lazy_loader

from l2ejax.execution import forks as _forks  # noqa: F401  (it must see every fork from now on)

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
