"""What was removed, the first TensorRT without it, and what takes its place."""

from __future__ import annotations

from typing import NamedTuple


class Rule(NamedTuple):
    pattern: str
    gone_in: str
    replacement: str


ONNX_FILE = "convert the model with trt-migrate, and load model.onnx"
SETTLED = "drop it: trt-migrate convert --input NAME=SHAPE --output NAME settles this in the model"
PROFILE = "convert with --input NAME=MIN..MAX, and add an optimization profile"
PRECISION = "convert with --precision fp16 or int8; the types are in the model"
BATCH_AXIS = "the shape has the batch axis now, so do not multiply by the batch size"
SELF = r"(?<![\w.])"

PYTHON_IMPORTS = [
    Rule(r"\bimport\s+(?:\w+\s*,\s*)*uff\b|\bfrom\s+uff\b", "9", "from migrate.legacy import uff"),
    Rule(r"\b(?:import\s+(?:\w+\s*,\s*)*|from\s+)graphsurgeon\b", "9", "from migrate.legacy import graphsurgeon"),
]
PYTHON_STAND_INS = [
    Rule(r"\buff\.from_tensorflow\w*", "9", "the same call of migrate.legacy.uff, or migrate.convert"),
    Rule(r"\bregister_(?:input|output)\b", "9", "the same call of migrate.legacy.UffParser"),
    Rule(r"\bparse_buffer\b", "9", "the same call of migrate.legacy.UffParser"),
    Rule(SELF + r"Uff(?:Parser|InputOrder)\b", "9", "import it from migrate.legacy"),
]
"""Not reported for a file that imports migrate.legacy."""
PYTHON = [
    Rule(r"\b(?:trt|tensorrt)\.UffParser\b", "9", "migrate.legacy.UffParser(), or trt.OnnxParser on model.onnx"),
    Rule(r"\b(?:trt|tensorrt)\.UffInputOrder\b", "9", "migrate.legacy.UffInputOrder"),
    Rule(r"\bcreate_uff_parser\b|\buffparser\b|\buff(?:_file)?_to_trt_engine\b", "9", "migrate.convert"),
    Rule(r"\btensorrt\.legacy\b|\butils\.(?:load_engine|write_engine_to_file)\b", "9", "migrate.Engine"),
    Rule(r"\bCaffeParser\b", "9", "export the Caffe model to ONNX"),
    Rule(r"\buff_required_version_\w+", "9", "drop it"),
    Rule(
        r"\.plugin_factory(?:_ext)?\b|\bIPluginFactory\w*", "8", "the plugin registry; the stock plugins need nothing"
    ),
    Rule(r"\.max_batch_size\b(?=\s*=[^=])", "10", f"UffParser(batch_size=N), or {PROFILE}"),
    Rule(r"\.max_batch_size\b(?!\s*=[^=])", "10", f"engine.get_tensor_profile_shape(name, 0); {BATCH_AXIS}"),
    Rule(r"\.max_workspace_size\b", "10", "config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, n)"),
    Rule(r"\.(?:fp16_mode|int8_mode|strict_type_constraints)\b", "8", PRECISION),
    Rule(r"\.int8_calibrator\b|\bIInt8\w*Calibrator\w*", "11", "convert with --precision int8 --data FOLDER"),
    Rule(r"\bBuilderFlag\.(?:FP16|INT8|STRICT_TYPES)\b|\bset_dynamic_range\b", "11", PRECISION),
    Rule(
        r"\.build_cuda_engine\b", "8", "builder.build_serialized_network(network, config), then deserialize_cuda_engine"
    ),
    Rule(r"(?i:builder)\w*\.build_engine\b", "10", "builder.build_serialized_network, then deserialize_cuda_engine"),
    Rule(r"\bplatform_has_fast_(?:fp16|int8)\b", "11", "drop it; --precision auto measures"),
    Rule(r"\.EXPLICIT_BATCH\b", "11", "builder.create_network() without it"),
    Rule(r"\.num_bindings\b", "10", "engine.num_io_tensors"),
    Rule(r"\bget_binding_name\b", "10", "engine.get_tensor_name(index)"),
    Rule(r"\bget_binding_index\b", "10", "use the tensor's name"),
    Rule(r"\bget_binding_shape\b", "10", f"get_tensor_shape(name); {BATCH_AXIS}"),
    Rule(r"\bget_binding_dtype\b", "10", "engine.get_tensor_dtype(name)"),
    Rule(r"\bbinding_is_input\b", "10", "engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT"),
    Rule(r"\bset_binding_shape\b", "10", "context.set_input_shape(name, shape)"),
    Rule(r"\bhas_implicit_batch_dimension\b", "11", "drop it: the batch is always explicit"),
    Rule(r"(?i:context|ctx)\w*\.execute(?=\s*\()", "10", "context.execute_v2(bindings), or migrate.Engine"),
    Rule(r"\bexecute_async(?:_v2)?\b", "10", "set_tensor_address for each tensor, then execute_async_v3(stream)"),
    Rule(r"\bplugin_creator_list\b", "11", "registry.all_creators"),
    Rule(r"\bget_plugin_creator\b", "11", "registry.get_creator"),
    Rule(r"\bDims(?:N?CHW)\b", "8", "trt.Dims3 or trt.Dims4"),
    Rule(r"\badd_fully_connected\b", "10", "network.add_matrix_multiply"),
]
CPP = [
    Rule(
        r"\bnvuffparser\b(?!\s*::)|\bcreateUffParser\b",
        "9",
        f"nvonnxparser::createParser(*network, logger); {ONNX_FILE}",
    ),
    Rule(r"\bIUffParser\b", "9", "nvonnxparser::IParser"),
    Rule(r"\bregister(?:Input|Output)\b", "9", SETTLED),
    Rule(r"\bUffInputOrder\b", "9", "convert with --io-layout uff for kNCHW, or without it for kNHWC"),
    Rule(r"\bparseBuffer\b", "9", "IParser::parse(data, size)"),
    Rule(r"\bshutdownProtobufLibrary\b", "9", "drop it"),
    Rule(r"\bcreateCaffeParser\b", "9", "export the Caffe model to ONNX"),
    Rule(r"\bsetPluginFactory\w*|\bIPluginFactory\w*", "8", "the plugin registry; the stock plugins need nothing"),
    Rule(r"\bcreateNetwork(?=\s*\()", "8", "createNetworkV2(flags)"),
    Rule(r"\bkEXPLICIT_BATCH\b", "11", "createNetworkV2(0)"),
    Rule(r"\bsetMaxBatchSize\b", "10", PROFILE),
    Rule(r"\bgetMaxBatchSize\b", "10", f"getProfileShape(name, 0, kMAX); {BATCH_AXIS}"),
    Rule(r"\bsetMaxWorkspaceSize\b", "10", "config->setMemoryPoolLimit(MemoryPoolType::kWORKSPACE, n)"),
    Rule(r"\bset(?:Fp16|Half2|Int8)Mode\b|\bsetStrictTypeConstraints\b", "8", PRECISION),
    Rule(r"\bBuilderFlag::k(?:FP16|INT8|STRICT_TYPES)\b|\bsetDynamicRange\b", "11", PRECISION),
    Rule(r"\bsetInt8Calibrator\b|\bIInt8\w*Calibrator\w*", "11", "convert with --precision int8 --data FOLDER"),
    Rule(r"\bplatformHasFast(?:Fp16|Int8)\b", "11", "drop it; --precision auto measures"),
    Rule(r"\bbuildCudaEngine\b", "8", "buildSerializedNetwork(*network, *config), then deserializeCudaEngine"),
    Rule(r"\bgetNbBindings\b", "10", "getNbIOTensors()"),
    Rule(r"\bgetBindingName\b", "10", "getIOTensorName(index)"),
    Rule(r"\bgetBindingIndex\b", "10", "use the tensor's name"),
    Rule(r"\bgetBindingDimensions\b", "10", f"getTensorShape(name); {BATCH_AXIS}"),
    Rule(r"\bgetBindingDataType\b", "10", "getTensorDataType(name)"),
    Rule(r"\bbindingIsInput\b", "10", "getTensorIOMode(name) == TensorIOMode::kINPUT"),
    Rule(r"\bsetBindingDimensions\b", "10", "setInputShape(name, dims)"),
    Rule(r"(?i:context|ctx)\w*\s*(?:->|\.)\s*execute(?=\s*\()", "10", "executeV2(bindings)"),
    Rule(
        r"(?i:context|ctx)\w*\s*(?:->|\.)\s*enqueue(?=\s*\()|\benqueueV2\b",
        "10",
        "setTensorAddress for each tensor, then enqueueV3(stream)",
    ),
    Rule(r"(?i:builder|config|network|parser|engine|context|runtime)\w*\s*->\s*destroy(?=\s*\()", "10", "delete"),
    Rule(r"\bDims(?:N?CHW)\b", "8", "Dims3 or Dims4"),
    Rule(r"\baddFullyConnected\b", "10", "addMatrixMultiply"),
]
ANYWHERE = [
    Rule(r"\bNvUffParser\.h\b", "9", "NvOnnxParser.h"),
    Rule(r"(?<!\w)(?:-l|lib)?nvparsers\b", "9", "link nvonnxparser"),
    Rule(
        r"(?<!trt-migrate )\b(?:convert-to-uff\b|convert_to_uff\.py\b)",
        "9",
        "trt-migrate convert-to-uff, with the same flags",
    ),
    Rule(r"\b(?:uff-converter-tf|graphsurgeon-tf)\b", "9", "pip install trt-migrate"),
    Rule(r"\b(?:NMS|LReLU|Clip|BatchTilePlugin|SpecialSlice)_TRT\b", "11", "nothing: it converts to standard ops"),
    Rule(r"\blibflattenconcat\.so\b", "9", "do not load it: FlattenConcat_TRT converts to standard ops"),
    Rule(r"--uff(?==)", "10", "--onnx=model.onnx"),
    Rule(r"--uffInput\b", "10", "--shapes=NAME:NxCxHxW if the model takes a range; else drop it"),
    Rule(r"--uffNHWC\b", "10", "drop it, and convert without --io-layout uff"),
]
"""Looked for in strings too, and in every kind of file."""
TRTEXEC = [
    Rule(r"--output(?![\w-])", "10", "drop it: the outputs are in the model"),
    Rule(r"--maxBatch\b", "10", "--minShapes, --optShapes and --maxShapes"),
    Rule(r"--batch(?![\w-])", "10", "--shapes"),
    Rule(r"--workspace\b", "10", "--memPoolSize=workspace:N"),
    Rule(r"--(?:explicitBatch|minTiming)\b", "10", "drop it"),
    Rule(r"--buildOnly\b", "10", "--skipInference"),
    Rule(r"--(?:fp16|bf16|int8|best|calib|layerPrecisions|precisionConstraints)\b", "11", PRECISION),
]


def _key(names: str) -> str:
    return rf"(?<![\w-])(?:{names})(?=[ \t]*[=:])"


DEEPSTREAM = [
    Rule(_key("uff-file"), "9", "onnx-file=BUNDLE/model.onnx, converted with --io-layout uff"),
    Rule(_key("uff-input-blob-name"), "9", "drop it"),
    Rule(_key("uff-input-dims"), "9", "infer-dims=C;H;W"),
    Rule(_key("uff-input-order"), "9", "network-input-order: 0 for NCHW, 1 for NHWC"),
]
DEEPSTREAM_WITH_UFF = [
    Rule(_key("input-dims"), "9", "infer-dims=C;H;W"),
    Rule(_key("output-blob-names") + r"(?=.*MarkOutput_)", "9", "the outputs' own names, such as NMS;NMS_1"),
    Rule(_key("model-engine-file"), "9", "keep the key, and delete the old engine so that it is built again"),
    Rule(_key("int8-calib-file"), "11", "convert with --precision int8 --data FOLDER"),
    Rule(_key("tlt-encoded-model"), "9", "export the model again as ONNX with TAO, and use onnx-file"),
]
"""Keys that matter only in a config with a UFF model."""
