"""What was removed, the first TensorRT without it, and what takes its place.

The names come from the differences between the headers and the Python bindings of 7.2, 8.0, 8.6, 10.0 and 11.0.
In a Python pattern, `<builder>` and the like stand for the names that hold one; see `receivers`.
"""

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
BATCH_AXIS = "the shape has the batch axis now, which UFF left out"
SELF = r"(?<![\w.])"
BUILD = "legacy.build_engine(builder, network)"
TYPED_NETWORK = "createNetworkV2 with kSTRONGLY_TYPED, or TensorRT 10 ignores the model's types"
LAYER_TYPES = "cast the tensors: the types are in the model"
INT8 = "UffParser(precision='int8', data=FOLDER), or convert with --precision int8 --data FOLDER"
NO_RNN = "a loop layer, or convert the model with trt-migrate"
NO_LIBRARY = "do not load it: FlattenConcat_TRT converts to standard ops"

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
    Rule(r"\b(?:trt|tensorrt)\.UffParser\b", "9", "migrate.legacy.UffParser()"),
    Rule(r"\b(?:trt|tensorrt)\.UffInputOrder\b", "9", "migrate.legacy.UffInputOrder"),
    Rule(r"\bcreate_uff_parser\b|\buffparser\b|\buff(?:_file)?_to_trt_engine\b", "9", "migrate.convert"),
    Rule(r"\btensorrt\.legacy\b|\butils\.(?:load_engine|write_engine_to_file)\b", "9", "migrate.Engine"),
    Rule(r"\bCaffeParser\b", "9", "export the Caffe model to ONNX"),
    Rule(r"\buff_required_version_\w+", "9", "drop it"),
    Rule(
        r"\.plugin_factory(?:_ext)?\b|\bIPluginFactory\w*", "8", "the plugin registry; the stock plugins need nothing"
    ),
    Rule(r"<builder>\.(?P<found>max_batch_size)\b", "10", "legacy.configure(builder, batch=n), for batches of 1 to n"),
    Rule(r"<engine>\.(?P<found>max_batch_size)\b", "10", "legacy.largest_batch(engine), with legacy.sample_shape"),
    Rule(r"<builder>\.(?P<found>max_workspace_size)\b", "8", f"legacy.configure(builder, workspace=n), and {BUILD}"),
    Rule(
        r"<config>\.(?P<found>max_workspace_size)\b",
        "10",
        "config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, n)",
    ),
    Rule(r"<builder>\.(?P<found>fp16_mode)\b", "8", f"legacy.configure(builder, fp16=True), and {BUILD}"),
    Rule(r"<builder>\.(?P<found>int8_mode)\b", "8", INT8),
    Rule(r"<builder>\.(?P<found>strict_type_constraints)\b", "8", "drop it: the types are in the model"),
    Rule(r"<builder>\.(?P<found>(?:min|average)_find_iterations)\b", "8", "config.avg_timing_iterations"),
    Rule(r"<builder>\.(?P<found>default_device_type|DLA_core|debug_sync|refittable)\b", "8", "set it on the config"),
    Rule(r"\.int8_calibrator\b|\bIInt8\w*Calibrator\w*|\bBuilderFlag\.INT8\b|\bset_calibration_profile\b", "11", INT8),
    Rule(r"\bBuilderFlag\.FP16\b|\b[gs]et_dynamic_range\b|\.dynamic_range\b", "11", PRECISION),
    Rule(r"\bBuilderFlag\.STRICT_TYPES\b|\.EXPLICIT_PRECISION\b", "10", "drop it: the types are in the model"),
    Rule(r"\b(?:OBEY|PREFER)_PRECISION_CONSTRAINTS\b|\b(?:re)?set_output_type\b", "11", LAYER_TYPES),
    Rule(r"\.(?P<found>precision)\s*=\s*(?:trt|tensorrt)\.", "11", LAYER_TYPES),
    Rule(r"\.build_cuda_engine\b", "8", BUILD),
    Rule(r"<builder>\.(?P<found>build_engine)\b", "10", "legacy.build_engine(builder, network, config)"),
    Rule(
        r"(?<![\w.])([\w.]+)[ \t]*=[ \t]*[\w.]+\.(?:build_serialized_network|build_plan)\b"
        r"(?:(?!\b\1[ \t]*=|\bdef\b)[\s\S]){0,2000}?\b(?P<found>\1\.serialize)\(",
        "10",
        "write it as it is: it is a plan already",
    ),
    Rule(r"\bplatform_has_(?:fast_fp16|fast_int8|tf32)\b", "11", "drop it; --precision auto measures"),
    Rule(r"(?<=Flag)\.EXPLICIT_BATCH\b", "11", "legacy.explicit_batch() gives the flags for any TensorRT"),
    Rule(r"\.min_timing_iterations\b", "10", "config.avg_timing_iterations"),
    Rule(r"\.algorithm_selector\b|\bIAlgorithmSelector\b", "11", "an editable timing cache"),
    Rule(r"\.num_bindings\b", "10", "engine.num_io_tensors"),
    Rule(r"\blen\(\s*<engine>\s*\)", "10", "engine.num_io_tensors"),
    Rule(r"\.get_binding_name\b", "10", "engine.get_tensor_name(index)"),
    Rule(r"\.get_binding_index\b", "10", "legacy.tensor_index(engine, name)"),
    Rule(r"\.get_binding_shape\b", "10", f"get_tensor_shape(name); {BATCH_AXIS}"),
    Rule(r"\.get_binding_dtype\b", "10", "engine.get_tensor_dtype(name)"),
    Rule(
        r"\.get_binding_(?:format(?:_desc)?|vectorized_dim|bytes_per_component|components_per_element)\b",
        "10",
        "the same call of get_tensor_..., with the tensor's name",
    ),
    Rule(r"\.binding_is_input\b", "10", "engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT"),
    Rule(r"\.is_(?:shape|execution)_binding\b", "10", "engine.is_shape_inference_io(name)"),
    Rule(r"<engine>\.(?P<found>get_location)\b", "10", "engine.get_tensor_location(name)"),
    Rule(r"\.get_profile_shape\b", "10", "engine.get_tensor_profile_shape(name, profile)"),
    Rule(r"\.get_profile_shape_input\b", "10", "engine.get_tensor_profile_values(profile, name)"),
    Rule(r"\.set_binding_shape\b", "10", "context.set_input_shape(name, shape)"),
    Rule(r"<context>\.(?P<found>set_shape_input)\b", "10", "context.set_tensor_address(name, host_address)"),
    Rule(r"\.active_optimization_profile(?=\s*=[^=])", "10", "context.set_optimization_profile_async(index, stream)"),
    Rule(
        r"\.has_implicit_batch_dimension\b", "10", "it is always false now; legacy.sample_shape goes with hides_batch"
    ),
    Rule(r"<context>\.(?P<found>execute)(?=\s*\()", "10", "legacy.run(context, batch_size, bindings)"),
    Rule(r"\.execute_async\b", "10", "legacy.enqueue(context, batch_size, bindings, stream_handle)"),
    Rule(r"\.execute_async_v2\b", "10", "set_tensor_address for each tensor, then execute_async_v3(stream)"),
    Rule(r"\.create_execution_context_without_device_memory\b", "11", "create_execution_context(USER_MANAGED)"),
    Rule(r"\.device_memory_size\b", "11", "engine.device_memory_size_v2"),
    Rule(r"\bplugin_creator_list\b", "11", "registry.all_creators"),
    Rule(r"\.get_plugin_creator\b", "11", "registry.get_creator"),
    Rule(r"\bDims(?:N?CHW)\b", "8", "trt.Dims3 or trt.Dims4"),
    Rule(r"\.add_fully_connected\b", "10", "network.add_matrix_multiply"),
    Rule(r"\.add_(?:convolution|deconvolution|pooling|padding)\b", "10", "the same call with _nd, as in stride_nd too"),
    Rule(r"\.add_rnn(?:_v2)?\b", "10", NO_RNN),
    Rule(r"\.add_plugin(?:_ext)?(?=\s*\([^()]*,)", "8", "network.add_plugin_v2; TensorRT-RTX has no plugins"),
    Rule(r"\.shutdown_protobuf_library\b", "10", "drop it"),
    Rule(
        r"\b(?:trt|tensorrt)\.__version__\s*(?:\[\s*0?\s*(?::\s*1\s*)?\]|(?=[<>]))",
        "10",
        'legacy.version(), which is numbers: as text, "10" comes before "7"',
    ),
    Rule(
        r"\bcreate_inference_graph\b|\bTrtGraphConverter(?:V2)?\b",
        "10",
        "trt-migrate convert, and migrate.Engine: TensorFlow's wheels lack TF-TRT from 2.18 on",
    ),
]
PYTHON_WITH_UFF = [
    Rule(
        r"(?<!legacy)\.create_network(?=\(\s*0?\s*\))",
        "10",
        "legacy.create_network(builder), which has a batch axis and keeps the model's types",
    )
]
PYTHON_OLD_PLUGIN = [
    Rule(r"(?:CDLL|LoadLibrary)\([^\n]*?(?P<found>libflattenconcat\.so)", "9", NO_LIBRARY),
    Rule(r"\b(\w+)[ \t]*=[^\n]*libflattenconcat\.so[\s\S]*?(?P<found>(?:CDLL|LoadLibrary)\(\1\b\)?)", "9", NO_LIBRARY),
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
    Rule(r"\bcreateNetwork(?=\s*\()", "8", TYPED_NETWORK),
    Rule(r"\bkEXPLICIT_BATCH\b", "11", "drop it: the batch is always explicit"),
    Rule(r"\bsetMaxBatchSize\b", "10", PROFILE),
    Rule(r"\bgetMaxBatchSize\b", "10", "the first size of getProfileShape(name, 0, kMAX)"),
    Rule(r"\bsetMaxWorkspaceSize\b", "10", "config->setMemoryPoolLimit(MemoryPoolType::kWORKSPACE, n)"),
    Rule(r"\bset(?:Fp16|Half2|Int8)Mode\b|\bsetStrictTypeConstraints\b", "8", PRECISION),
    Rule(r"\bkSTRICT_TYPES\b|\bkEXPLICIT_PRECISION\b", "10", "drop it: the types are in the model"),
    Rule(r"\bk(?:OBEY|PREFER)_PRECISION_CONSTRAINTS\b", "11", LAYER_TYPES),
    Rule(r"\bBuilderFlag::k(?:FP16|INT8)\b|\bsetDynamicRange\b", "11", PRECISION),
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
    Rule(r"\bDims(?:N?CHW)\b", "8", "Dims3 or Dims4"),
    Rule(r"\baddFullyConnected\b", "10", "addMatrixMultiply"),
    Rule(r"\bbuildEngineWithConfig\b", "10", "buildSerializedNetwork, then deserializeCudaEngine"),
    Rule(
        r"\bdeserializeCudaEngine(?=\s*\((?:(?:[^(),;]|\([^()]*\))+,){2})",
        "10",
        "drop the third argument, the factory",
    ),
    Rule(r"\badd(?:Convolution|Deconvolution|Pooling|Padding)\b", "10", "the same call with Nd"),
    Rule(r"\baddRNN(?:v2)?\b", "10", NO_RNN),
    Rule(r"\baddPlugin(?:Ext)?\b|\bIPluginExt\b|\bnvinfer1::IPlugin\b", "8", "IPluginV3, and addPluginV3"),
    Rule(r"\bsetOptimizationProfile\b", "10", "setOptimizationProfileAsync(index, stream)"),
    Rule(r"\bgetProfileDimensions\b", "10", "getProfileShape(name, profile, selector)"),
    Rule(
        r"\bgetBinding(?:Format(?:Desc)?|VectorizedDim|BytesPerComponent|ComponentsPerElement)\b",
        "10",
        "the same call of getTensor..., with the tensor's name",
    ),
    Rule(r"\bis(?:Shape|Execution)Binding\b", "10", "isShapeInferenceIO(name)"),
    Rule(r"\b(?:setInput|get)ShapeBinding\b", "10", "setTensorAddress(name, hostAddress)"),
    Rule(r"\bsetMin(?:Timing|Find)Iterations\b|\bsetAverageFindIterations\b", "10", "config->setAvgTimingIterations"),
    Rule(r"\bTensorFormat::k(?:NCHW|NC2HW2|NHWC8)\b|\bPluginFormat::kNCHW\b", "8", "kLINEAR, kCHW2 or kHWC8"),
    Rule(r"\bgetPluginCreator(?:List)?\b", "11", "getCreator or getAllCreators, which return IPluginCreatorInterface"),
    Rule(r"\bcreateExecutionContextWithoutDeviceMemory\b", "11", "createExecutionContext(kUSER_MANAGED)"),
    Rule(r"\bgetDeviceMemorySize\b", "11", "getDeviceMemorySizeV2()"),
    Rule(r"\b(?:set|I)AlgorithmSelector\b", "11", "an editable timing cache"),
]
CPP_WITH_TENSORRT = [
    Rule(r"\b\w+\s*->\s*destroy(?=\s*\(\s*\))", "10", "delete, unless it is a plugin or no object of TensorRT"),
    Rule(r"(?<=->)set(?:Stride|Padding|Dilation|KernelSize)\b", "10", "the same call with Nd, unless it is a slice's"),
    Rule(r"(?<=->)(?:re)?set(?:Precision|OutputType)\b", "11", LAYER_TYPES),
]
"""Common words, reported only in a file that names TensorRT's headers or namespaces."""
CPP_WITH_UFF = [
    Rule(r"\bcreateNetworkV2(?=\s*\(\s*0[uU]?\s*\))", "10", TYPED_NETWORK),
    Rule(r"(?<=->)parse(?=\s*\([^;]*?,\s*\*)", "9", f"parseFromFile; {ONNX_FILE}"),
]
PLUGINS = [
    Rule(
        r"\b(?:NMS|LReLU|Clip|BatchTilePlugin|SpecialSlice)_TRT\b",
        "11",
        "standard layers; in a converted model it has become those",
    )
]
"""Not reported where graphsurgeon names them."""
ANYWHERE = [
    Rule(r"\bNvUffParser\.h\b", "9", "NvOnnxParser.h"),
    Rule(r"(?<!\w)(?:-l|lib)?nvparsers\b", "9", "link nvonnxparser"),
    Rule(
        r"(?<!trt-migrate )\b(?:convert-to-uff\b|convert_to_uff\.py\b)",
        "9",
        "trt-migrate convert-to-uff, with the same flags",
    ),
    Rule(r"\b(?:uff-converter-tf|graphsurgeon-tf)\b", "9", "install trt-migrate from its source, as its README says"),
    Rule(r"\bNvCaffeParser\.h\b", "9", "export the Caffe model to ONNX, and include NvOnnxParser.h"),
    Rule(r"\bNvUtils\.h\b", "10", "drop it, and reshape the weights yourself"),
    Rule(r"(?:dlopen|LD_PRELOAD|--plugins)[^\n]*?(?P<found>libflattenconcat\.so)", "9", NO_LIBRARY),
    Rule(r"--uff(?==)", "10", "convert the model, and pass --onnx=BUNDLE/model.onnx --stronglyTyped --noTF32"),
    Rule(r"--uffInput\b", "10", "--shapes=NAME:NxCxHxW if the model takes a range; else drop it"),
    Rule(r"--uffNHWC\b", "10", "drop it, and convert without --io-layout uff"),
]
"""Looked for in strings too, and in every kind of file."""
TRTEXEC = [
    Rule(r"--output(?![\w-])", "10", "drop it: the outputs are in the model"),
    Rule(r"--maxBatch\b", "10", "--minShapes, --optShapes and --maxShapes"),
    Rule(r"--batch(?![\w-])", "10", "--shapes"),
    Rule(r"--workspace\b", "10", "--memPoolSize=workspace:NM, with the unit"),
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
