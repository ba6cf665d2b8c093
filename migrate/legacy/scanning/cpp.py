"""Write out what takes the place of a line of C++, with that line's own names and arguments."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

OBJECT = r"(?P<object>[A-Za-z_](?:\w|->|\.|::|\(\))*?)(?P<dot>->|\.)"
LOGGER, MODEL = "logger", '"BUNDLE/model.onnx"'
TYPED = "1U << static_cast<uint32_t>(nvinfer1::NetworkDefinitionCreationFlag::kSTRONGLY_TYPED)"
RENAMED = {
    "getNbBindings": "getNbIOTensors",
    "getBindingName": "getIOTensorName",
    **{f"add{layer}": f"add{layer}Nd" for layer in ("Convolution", "Deconvolution", "Pooling", "Padding")},
    **{name: f"{name}Nd" for name in ("setStride", "setPadding", "setDilation", "setKernelSize")},
    "getPluginCreator": "getCreator",
}
BY_NAME = {
    "getBindingDimensions": "getTensorShape",
    "getBindingDataType": "getTensorDataType",
    "getBindingFormat": "getTensorFormat",
    "getBindingVectorizedDim": "getTensorVectorizedDim",
    "getBindingBytesPerComponent": "getTensorBytesPerComponent",
    "getBindingComponentsPerElement": "getTensorComponentsPerElement",
    "getProfileDimensions": "getProfileShape",
    "setBindingDimensions": "setInputShape",
}
DELETED = re.compile(
    r"register(?:Input|Output)|set(?:Fp16|Half2|Int8)Mode|setPluginFactory\w*"
    r"|setStrictTypeConstraints|set(?:Int8Calibrator|MinTimingIterations)"
)
WORDS = {
    r"NvUffParser\.h": "NvOnnxParser.h",
    r"(?:nvuffparser::)?createUffParser\(\)": f"nvonnxparser::createParser(*network, {LOGGER})",
    r"(?:nvuffparser::)?\bIUffParser\b": "nvonnxparser::IParser",
    r"\bnvuffparser\b(?!::)": "nvonnxparser",
    r"\bDimsCHW\b": "Dims3",
    r"\bDimsNCHW\b": "Dims4",
}


@dataclass(frozen=True)
class File:
    text: str
    code: str
    """The text with its comments and strings blanked."""

    @cached_property
    def has_parser(self) -> bool:
        return "UffParser" in self.code

    @cached_property
    def leaves_batch_out(self) -> bool:
        return re.search(r"UffParser|[gs]etMaxBatchSize|DimsCHW|(->|\.)(enqueue|execute)\s*\(", self.code) is not None


def replacement(file: File, place: int) -> list[str] | None:
    """Return the lines for the statement at `place`: none if it is to be deleted, and None if there is no rule."""
    start, end = _statement(file.code, place)
    if len(old := file.text[start:end].strip()) > 2000:
        return None
    if re.fullmatch(r"(nvuffparser::)?shutdownProtobufLibrary\(\);|#include .NvUtils\.h.", old):
        return []
    before: list[str] = []
    new = old
    for pattern, words in WORDS.items():
        new = re.sub(pattern, words, new)
    for match in reversed(list(re.finditer(rf"(?<![\w.>:]){OBJECT}(?P<method>\w+)\s*\((?!\)(?:->|\.))", new))):
        if (closed := _arguments(new, match.end())) is None:
            continue
        arguments, stop = closed
        if match["method"] == "setMaxBatchSize":
            return None  # The range is the model's, and needs a profile.
        if DELETED.fullmatch(match["method"]):
            return [] if not match.start() and new[stop:].strip() == ";" else None
        written = _call(match["object"], match["dot"], match["method"], arguments, file, before.append)
        new = new if written is None else new[: match.start()] + written + new[stop:]
    return None if new == old else [*before, *(line.strip() for line in new.splitlines())]


def _statement(code: str, place: int) -> tuple[int, int]:
    """Return the line, with those after it until its brackets close."""
    start = end = code.rfind("\n", 0, place) + 1
    for _ in range(20):
        end = code.find("\n", end + 1) % (len(code) + 1)
        if code.count("(", start, end) <= code.count(")", start, end) or end == len(code):
            break
    return start, end


def _arguments(text: str, start: int) -> tuple[list[str], int] | None:
    depth, found = 0, []
    for token in re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[][(){},]""").finditer(text, start):
        if not depth and token[0] in (",", ")"):
            found.append(text[start : token.start()].strip())
            start = token.end()
            if token[0] == ")":
                return list(filter(None, found)), start
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
    return None


def _call(
    holder: str, dot: str, method: str, arguments: list[str], file: File, before: Callable[[str], None]
) -> str | None:
    on, is_context = holder + dot, re.search("(?i)context|ctx", holder) is not None
    is_context = is_context or method in ("enqueueV2", "setBindingDimensions")
    engine = f"{on}getEngine()." if is_context and "getEngine" not in holder else on
    each = f"for (int32_t io = 0; io < {engine}getNbIOTensors(); ++io)"
    match method, arguments:
        case _ if method in RENAMED:
            return f"{on}{RENAMED[method]}({', '.join(arguments)})"
        case "getBindingDimensions", [index] if file.leaves_batch_out:
            shape = f"{on}getTensorShape({engine}getIOTensorName({index}))"
            return (
                f"[](nvinfer1::Dims s) {{ std::rotate(s.d, s.d + 1, s.d + s.nbDims); --s.nbDims; return s; }}({shape})"
            )
        case _, [index, *rest] if method in BY_NAME:
            return f"{on}{BY_NAME[method]}({', '.join([f'{engine}getIOTensorName({index})', *rest])})"
        case "bindingIsInput", [index]:
            return f"({on}getTensorIOMode({on}getIOTensorName({index})) == nvinfer1::TensorIOMode::kINPUT)"
        case "getBindingIndex", [name]:
            return f"[&] {{ {each} if (std::string({name}) == {on}getIOTensorName(io)) return io; return -1; }}()"
        case "getMaxBatchSize", [] if re.search("(?i)engine", holder):
            return f"{on}getProfileShape({on}getIOTensorName(0), 0, nvinfer1::OptProfileSelector::kMAX).d[0]"
        case "destroy", []:
            return f"delete {holder}" if dot == "->" else None
        case ("createNetwork", []) | ("createNetworkV2", ["0" | "0U" | "0u"]):
            return f"{on}createNetworkV2({TYPED if file.has_parser else 0})"
        case "setMaxWorkspaceSize", [size]:
            config = "config->" if re.search("(?i)builder$", holder) else on
            return f"{config}setMemoryPoolLimit(nvinfer1::MemoryPoolType::kWORKSPACE, {size})"
        case "parse", [_, _, *_] if file.has_parser:
            return f"{on}parseFromFile({MODEL}, static_cast<int>(nvinfer1::ILogger::Severity::kWARNING))"
        case "buildCudaEngine" | "buildEngineWithConfig", [network, *rest]:
            config = rest[0] if rest else "*config"
            for_config = f"({config}).clearFlag" if config[0] != "*" else f"{config[1:]}->clearFlag"
            if file.has_parser:
                before(f"{for_config}(nvinfer1::BuilderFlag::kTF32);")
            before(f"std::unique_ptr<nvinfer1::IHostMemory> plan{{{on}buildSerializedNetwork({network}, {config})}};")
            before(f"static nvinfer1::IRuntime* runtime = nvinfer1::createInferRuntime({LOGGER});")
            return "(plan ? runtime->deserializeCudaEngine(plan->data(), plan->size()) : nullptr)"
        case "deserializeCudaEngine", [data, size, _]:
            return f"{on}{method}({data}, {size})"
        case "setOptimizationProfile", [index]:
            return f"{on}setOptimizationProfileAsync({index}, stream)"
        case ("execute" | "enqueue", [batch, buffers, *rest]) if is_context:
            before(f"{each} {{")
            before(f"    char const* tensor = {engine}getIOTensorName(io);")
            before(f"    nvinfer1::Dims shape = {engine}getTensorShape(tensor);")
            before(f"    bool input = {engine}getTensorIOMode(tensor) == nvinfer1::TensorIOMode::kINPUT;")
            before("    if (!input || shape.d[0] >= 0) continue;")
            before(f"    shape.d[0] = {batch};")
            before(f"    {on}setInputShape(tensor, shape);")
            before("}")
            return _call(holder, dot, "enqueueV2", [buffers, *rest], file, before) or f"{on}executeV2({buffers})"
        case "enqueueV2", [buffers, stream, *_]:
            before(f"{each} {on}setTensorAddress({engine}getIOTensorName(io), ({buffers})[io]);")
            return f"{on}enqueueV3({stream})"
    return None
