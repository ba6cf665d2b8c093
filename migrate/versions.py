"""The versions of what a run depends on, read without importing any of it."""

from __future__ import annotations

import importlib.util
import platform
from contextlib import suppress
from importlib import metadata

from migrate.errors import ConversionError

PACKAGES = (
    "trt-migrate tensorflow tensorflow-cpu keras tf-keras tf2onnx onnx onnx-graphsurgeon onnxruntime numpy tensorrt "
    "tensorrt-cu11 tensorrt-cu12 tensorrt-cu13 tensorrt-rtx tensorrt-rtx-cu12"
).split()


def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def require_converter() -> None:
    needed = ("tensorflow", "tf2onnx", "onnx", "onnx_graphsurgeon", "onnxruntime")
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise ConversionError(
            f"converting needs {', '.join(missing)}, which this install lacks.",
            "Convert on a machine with the full install, then copy the bundle here and run `trt-migrate build`.",
        )
