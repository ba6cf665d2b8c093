"""Lowerings, one file per family. The registry finds every module here."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from migrate.frontends.tensorflow.export.registry import REGISTERED, Entry


@functools.cache
def entries() -> dict[str, Entry]:
    """Import every module of this package, and return the lowerings that they have registered."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return REGISTERED
