"""What takes the place of the packages and calls of the UFF flow. `trt-migrate scan --fix` writes these into scripts.

    from migrate import legacy
    from migrate.legacy import graphsurgeon as gs, tensorrt as trt, uff

docs/migrating-from-uff.md and docs/scan.md say what differs.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from migrate.errors import ConversionError
from migrate.legacy.bindings import (
    enqueue,
    enqueue_v2,
    hides_batch,
    is_input,
    largest_batch,
    run,
    sample_shape,
    set_input_shape,
    tensor_dtype,
    tensor_index,
    tensor_shape,
)
from migrate.legacy.building import build_engine, build_plan
from migrate.legacy.command import convert_to_uff
from migrate.legacy.library import explicit_batch, has_fast, installed, version
from migrate.legacy.networks import configure, create_network
from migrate.legacy.parser import UffInputOrder, UffParser
from migrate.versions import require_converter

if TYPE_CHECKING:
    from migrate.legacy import graphsurgeon, uff

    tensorrt: Any

__all__ = [
    "UffInputOrder",
    "UffParser",
    "build_engine",
    "build_plan",
    "configure",
    "convert_to_uff",
    "create_network",
    "enqueue",
    "enqueue_v2",
    "explicit_batch",
    "graphsurgeon",
    "has_fast",
    "hides_batch",
    "is_input",
    "largest_batch",
    "run",
    "sample_shape",
    "set_input_shape",
    "tensor_dtype",
    "tensor_index",
    "tensor_shape",
    "tensorrt",
    "uff",
    "version",
]


class _Unavailable:
    """A script that converts only when its engine is missing still starts on a machine without TensorFlow."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            require_converter()
        raise AttributeError(name)


def __getattr__(name: str) -> Any:
    """These load TensorRT or TensorFlow, which not every script needs."""
    if name == "tensorrt":
        return installed()
    if name not in ("graphsurgeon", "uff"):
        raise AttributeError(f"module 'migrate.legacy' has no attribute {name!r}")
    try:
        require_converter()
    except ConversionError:
        return _Unavailable()
    return importlib.import_module(f"{__name__}.{name}")
