"""The versions of what a run depends on, read without importing any of it."""

from __future__ import annotations

import platform
from contextlib import suppress
from importlib import metadata

PACKAGES = (
    "trt-migrate tensorflow tensorflow-cpu keras tf-keras tf2onnx onnx onnx-graphsurgeon onnxruntime numpy tensorrt "
    "tensorrt-rtx cuda-bindings"
).split()


def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
