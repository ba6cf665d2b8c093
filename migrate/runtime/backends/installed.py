"""Find TensorRT: `tensorrt` where it is installed and has a GPU to build on, else `tensorrt-rtx`."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from migrate.errors import ConversionError, first_line
from migrate.runtime import cuda

CHOICE = "TRT_MIGRATE_LIBRARY"
TF32_VARIABLE = "NVIDIA_TF32_OVERRIDE"


@functools.cache
def _load() -> Any:
    usual = ["tensorrt", "tensorrt_rtx"] if cuda.gpu_name() else ["tensorrt_rtx", "tensorrt"]
    problems = []
    for name in [os.environ[CHOICE].replace("-", "_")] if os.environ.get(CHOICE) else usual:
        try:
            module = importlib.import_module(name)
        except (ImportError, OSError) as error:
            problems.append(f"{name}: {first_line(error)}")
            continue
        if hasattr(module, "Builder"):  # tensorrt-stubs alone imports as an empty package.
            return module
    raise ConversionError("TensorRT is not installed.", *problems, "Install it:  pip install 'tensorrt-rtx<1.7'")


if TYPE_CHECKING:
    import tensorrt as trt  # The calls are checked against `tensorrt`; those that only TensorRT-RTX has go through Any.
else:

    class _Deferred:
        def __getattr__(self, name: str) -> Any:
            return getattr(_load(), name)

    trt = _Deferred()

__all__ = ["describe", "is_rtx", "logger", "tf32_setting", "trt"]


def is_rtx() -> bool:
    return bool(_load().__name__ == "tensorrt_rtx")


def describe() -> str:
    return f"{'tensorrt-rtx' if is_rtx() else 'tensorrt'} {_load().__version__}"


@contextmanager
def tf32_setting(allowed: bool) -> Iterator[None]:
    """TensorRT-RTX ignores its own TF32 flag and obeys a variable, which must be the same to build and to load."""
    before = os.environ.pop(TF32_VARIABLE, None)
    if not allowed and is_rtx():
        os.environ[TF32_VARIABLE] = "0"
    try:
        yield
    finally:
        os.environ.pop(TF32_VARIABLE, None)
        if before is not None:
            os.environ[TF32_VARIABLE] = before


@functools.cache
def logger() -> Any:
    """The process's one logger. Its `errors` list holds what TensorRT has complained of."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors = [*self.errors[-19:], message.strip()]

    return Logger()
