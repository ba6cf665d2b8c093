"""ONNX to a serialised engine. Native code can crash here: call it through `child`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from migrate.bundle.report import TensorSpec
from migrate.errors import ConversionError
from migrate.runtime import caches, cuda
from migrate.runtime.backends import installed as library
from migrate.runtime.backends.installed import trt

NO_INT8_CONVOLUTION = "CHECK(dtype == myelinTypeFloat || dtype == myelinTypeHalf"


def build_engine(
    onnx_path: Path,
    inputs: Sequence[TensorSpec],
    *,
    tf32: bool = False,
    workspace: int | None = None,
    marked: Sequence[str] = (),
) -> bytes:
    """`marked` names inner tensors that become outputs too."""
    with library.tf32_setting(tf32):
        return _build(onnx_path, inputs, tf32, workspace, marked)


def _build(
    onnx_path: Path, inputs: Sequence[TensorSpec], tf32: bool, workspace: int | None, marked: Sequence[str]
) -> bytes:
    if not library.is_rtx() and cuda.gpu_name() is None:
        raise ConversionError(
            f"{library.describe()} cannot build without a GPU.", "Pass --no-build, or install tensorrt-rtx, which can."
        )
    log = library.logger()
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    log.errors.clear()
    if not parser.parse_from_file(str(onnx_path)):
        raise _parse_error([parser.get_error(index) for index in range(parser.num_errors)])
    _mark_outputs(network, marked)

    config = builder.create_builder_config()
    if not tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    if workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    _add_profile(builder, config, network, inputs)
    timings = None if library.is_rtx() else config.create_timing_cache(caches.load("timings"))
    if timings is not None:
        config.set_timing_cache(timings, ignore_mismatch=False)
    plan = builder.build_serialized_network(network, config)
    if plan is None and any(NO_INT8_CONVOLUTION in message for message in log.errors):
        raise ConversionError(
            f"{library.describe()} has no INT8 convolution.",
            "Build with tensorrt or TensorRT-RTX 1.7, or convert again with this version installed.",
        )
    if plan is None:
        raise ConversionError(
            f"{library.describe()} cannot build the engine.",
            *(_readable(message) for message in log.errors[:3]),
            "Raise --workspace." if workspace is not None else "",
            "If a node is named above, cut the graph before it with --output, or after it with --input.",
        )
    if timings is not None:
        caches.save("timings", bytes(timings.serialize()))
    return bytes(plan)


def _add_profile(
    builder: trt.Builder, config: trt.IBuilderConfig, network: trt.INetworkDefinition, inputs: Sequence[TensorSpec]
) -> None:
    specs = {spec.name: spec for spec in inputs}
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            raise ConversionError(
                f"the values of input {tensor.name!r} decide a shape inside the model.",
                f"Pin it:  --set {tensor.name}=VALUE",
            )
        if (spec := specs.get(tensor.name)) is None:
            raise ConversionError(f"model.onnx has an input {tensor.name!r} that the report lacks.", "Convert again.")
        if -1 in spec.shape:
            low, usual, high = (trt.Dims(shape or []) for shape in (spec.min_shape, spec.opt_shape, spec.max_shape))
            profile.set_shape(tensor.name, low, usual, high)
    config.add_optimization_profile(profile)


def _mark_outputs(network: trt.INetworkDefinition, names: Sequence[str]) -> None:
    wanted = set(names)
    for layer in map(network.get_layer, range(network.num_layers if wanted else 0)):
        for tensor in map(layer.get_output, range(layer.num_outputs)):
            if tensor is not None and tensor.name in wanted and not tensor.is_network_output:
                network.mark_output(tensor)


def _parse_error(errors: Sequence[trt.ParserError]) -> ConversionError:
    lines = [
        f"{e.node_name().partition('#')[0] or 'model'} ({e.node_operator()}): {_readable(e.desc())}" for e in errors
    ]
    return ConversionError(
        f"{library.describe()} does not accept the model.",
        *list(dict.fromkeys(lines))[:10],
        "Cut the graph before these nodes with --output, or after them with --input.",
    )


def _readable(message: str) -> str:
    """TensorRT's words without its source positions, and with the original model's node names."""
    return re.sub(r" In \w+ at /\S+|#\d+|^\[\w+\.cpp::\S+\] ", "", " ".join(message.split()))[:400]
