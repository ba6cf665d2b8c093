"""Tell from a machine's package versions, without loading TensorRT, what builds there."""

from typing import Mapping

TENSORRT_PACKAGES = ("tensorrt", "tensorrt-rtx")


def int8_depends_on_build(versions: Mapping[str, str]) -> bool:
    """Tell whether `convert` asks the installed TensorRT which layers may become INT8, as it does TensorRT-RTX."""
    return "tensorrt-rtx" in versions and "tensorrt" not in versions
