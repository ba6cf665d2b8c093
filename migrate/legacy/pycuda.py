"""PyCUDA's `driver` and `autoinit`: the real ones where PyCUDA is installed, and else `migrate.legacy.cuda`."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from types import SimpleNamespace
from typing import Any

from migrate.legacy import cuda


@functools.cache
def _autoinit() -> SimpleNamespace:
    """Without a GPU there is no context, and a script that only builds goes on."""
    if cuda.find_gpu() is None:
        return SimpleNamespace()
    return SimpleNamespace(device=(device := cuda.Device(0)), context=device.make_context())


def __getattr__(name: str) -> Any:
    if name not in ("driver", "autoinit", "autoprimaryctx"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if importlib.util.find_spec("pycuda") is not None:
        return importlib.import_module(f"pycuda.{name}")
    return cuda if name == "driver" else _autoinit()
