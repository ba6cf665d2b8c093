"""The TensorRT of an old script: `tensorrt` or, where only that is installed, `tensorrt_rtx`."""

from __future__ import annotations

import functools
import importlib
import os
import re
from typing import Any

from migrate.errors import ConversionError, first_line
from migrate.runtime.backends.installed import CHOICE, INSTALL
from migrate.runtime.backends.rtx import TF32_VARIABLE
from migrate.targets import RTX

MODULES = ("tensorrt", "tensorrt_rtx")


@functools.cache
def installed() -> Any:
    """Import the library itself. CUDA is not started, so the script may still fork or choose its GPU."""
    choice, problems = os.environ.get(CHOICE, "").replace("-", "_"), []
    for name in [choice] if choice in MODULES else MODULES:
        try:
            module = importlib.import_module(name)
        except (ImportError, OSError) as error:
            problems.append(f"{name}: {first_line(error)}")
            continue
        if hasattr(module, "Builder"):  # tensorrt-stubs alone imports as an empty package.
            if name == "tensorrt_rtx":
                os.environ.setdefault(TF32_VARIABLE, "0")  # Its engines load only under the setting of their build.
            return module
    raise ConversionError("TensorRT is not installed.", *problems, *INSTALL)


def owner(thing: Any) -> Any:
    """Return the TensorRT that made a builder or a network."""
    return importlib.import_module(type(thing).__module__.partition(".")[0].removesuffix("_bindings"))


def version() -> tuple[int, ...]:
    """Return TensorRT's version as numbers. TensorRT-RTX, which calls itself 1, has the calls of 10."""
    trt = installed()
    return RTX.version if "rtx" in trt.__name__ else tuple(map(int, re.findall(r"\d+", trt.__version__)))


def explicit_batch() -> int:
    """Return the flags for a network with a batch axis. From TensorRT 10 on, that takes none."""
    return 1 << int(installed().NetworkDefinitionCreationFlag.EXPLICIT_BATCH) if version() < (10,) else 0


def has_fast(builder: Any, precision: str) -> bool:
    """Tell whether the GPU is fast in "fp16" or "int8". Each is, if its TensorRT no longer says."""
    return bool(getattr(builder, f"platform_has_fast_{precision}", True))
